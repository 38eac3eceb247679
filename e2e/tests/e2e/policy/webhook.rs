//! Objects for tests that need no grid, and the state of the webhooks.

use anyhow::{Result, bail, ensure};
use seine_e2e::{Admission, Api, Cluster, eventually};
use serde_json::json;

pub const CLUSTER_POLICY: &str = "ClusterNetworkPolicy";
pub const POLICY: &str = "NetworkPolicy";
/// The least that a policy needs. It applies to no Pod.
pub const IDLE: &str = "priority: 1, appliedTo: [{podSelector: {matchLabels: {app: none}}}]";
pub const VALIDATING: &str = "validatingwebhookconfiguration/seine";
pub const MUTATING: &str = "mutatingwebhookconfiguration/seine";

/// An object of `crd.antrea.io`, in the Namespace `default` if its kind has one. `spec` is what
/// goes between the braces.
pub fn object(kind: &str, name: &str, spec: &str) -> String {
    let namespace = match kind {
        POLICY | "Group" => "namespace: default, ",
        _ => "",
    };
    let head = format!("apiVersion: crd.antrea.io/v1beta1\nkind: {kind}");
    format!("---\n{head}\nmetadata: {{{namespace}name: {name}}}\nspec: {{{spec}}}\n")
}

/// Fails unless `result` is an error that says `cause`.
pub fn refused<T>(result: Result<T>, cause: &str) -> Result<()> {
    let Err(error) = result else {
        bail!("it was accepted, and should be refused with {cause:?}");
    };
    let message = format!("{error:#}");
    ensure!(message.contains(cause), "{message:?} lacks {cause:?}");
    Ok(())
}

/// Only the validating webhook refuses it, and that is called after the mutating one.
fn ask(api: &Api) -> Result<Admission> {
    let spec = format!("{IDLE}, tier: nowhere");
    api.dry_run(&object(CLUSTER_POLICY, "probe", &spec))
}

/// Checks that both webhooks answer now.
pub fn answers(api: &Api) -> Result<()> {
    match ask(api)? {
        Admission::RefusedByWebhook(message) if message.contains("there is no Tier") => Ok(()),
        other => bail!("{other:?}"),
    }
}

/// Runs `work` while the validating webhook is not configured, as before Seine was installed.
pub fn without_validation<T>(cluster: &Cluster, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let api = Api::connect(cluster)?;
    let mut configuration = cluster.get(VALIDATING)?;
    cluster.kubectl(&format!("delete {VALIDATING}"))?;
    eventually("the webhook to be left out", || match ask(&api)? {
        Admission::Admitted(_) => Ok(()),
        other => bail!("{other:?}"),
    })?;
    let value = work()?;

    // Helm knows its objects by these.
    let old = configuration["metadata"].take();
    configuration["metadata"] =
        json!({"name": old["name"], "labels": old["labels"], "annotations": old["annotations"]});
    let create = ["create", "--validate=false", "--filename=-"];
    let kubectl = cluster.lab.kubectl();
    kubectl.run_with_input(create, &configuration.to_string())?;
    eventually("the webhook to be back", || answers(&api))?;
    Ok(value)
}
