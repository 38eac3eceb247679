//! Each ServiceAccount can do what its component needs, and no more.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use seine_e2e::Setup::Dual;
use seine_e2e::{Cluster, Suite};
use serde_json::{Value, json};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual],
        the_agent_follows_objects_and_writes_only_status_and_events,
    );
    suite.shared(
        &[Dual],
        the_controller_writes_only_status_allocations_and_its_own_objects,
    );
}

/// What the agent may do in every Namespace.
pub fn of_agent(cluster: &Cluster) -> Result<Vec<String>> {
    granted(cluster, "seine-agent", "default")
}

pub fn of_controller(cluster: &Cluster) -> Result<Vec<String>> {
    granted(cluster, "seine-controller", "default")
}

/// Whether only Egress needs the right.
pub fn is_for_egress(right: &str) -> bool {
    let resources = [" egresses", " externalippools", " servicecidrs"];
    resources.iter().any(|resource| right.contains(resource))
}

/// What it may do beyond what any ServiceAccount may, each as `VERB RESOURCE[.antrea][:NAME]`, sorted.
fn granted(cluster: &Cluster, account: &str, namespace: &str) -> Result<Vec<String>> {
    let anyone = of(cluster, "nobody", namespace)?;
    let own = of(cluster, account, namespace)?;
    Ok(own.difference(&anyone).cloned().collect())
}

/// What it may do in Seine's Namespace only.
fn at_home(cluster: &Cluster, account: &str) -> Result<Vec<String>> {
    let everywhere = granted(cluster, account, "default")?;
    let mut rights = granted(cluster, account, "kube-system")?;
    rights.retain(|right| !everywhere.contains(right));
    Ok(rights)
}

/// Each of the verbs with each of the resources, sorted.
fn rights(rules: &[(&str, &str)]) -> Vec<String> {
    let mut rights = BTreeSet::new();
    for (verbs, resources) in rules {
        for verb in verbs.split(' ') {
            let resources = resources.split_whitespace();
            rights.extend(resources.map(|resource| format!("{verb} {resource}")));
        }
    }
    rights.into_iter().collect()
}

fn of(cluster: &Cluster, account: &str, namespace: &str) -> Result<BTreeSet<String>> {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    });
    let user = format!("--as=system:serviceaccount:kube-system:{account}");
    let create = [
        "create",
        &user,
        "--validate=false",
        "--filename=-",
        "--output=json",
    ];
    let answer = cluster
        .lab
        .kubectl()
        .run_with_input(create, &review.to_string())?;
    let answer: Value = serde_json::from_str(&answer)?;

    let mut allowed = BTreeSet::new();
    for (rules, objects) in [
        ("resourceRules", "resources"),
        ("nonResourceRules", "nonResourceURLs"),
    ] {
        for rule in answer["status"][rules].as_array().context("no rules")? {
            let list = |field: &str| serde_json::from_value::<Vec<String>>(rule[field].clone());
            let antrea = rule["apiGroups"] == json!(["crd.antrea.io"]);
            let group = if antrea { ".antrea" } else { "" };
            let names = list("resourceNames").map(|names| format!(":{}", names.join(",")));
            let names = names.unwrap_or_default();
            for verb in list("verbs")? {
                for object in list(objects)? {
                    allowed.insert(format!("{verb} {object}{group}{names}"));
                }
            }
        }
    }
    Ok(allowed)
}

fn the_agent_follows_objects_and_writes_only_status_and_events(cluster: &Cluster) -> Result<()> {
    let everywhere = rights(&[
        ("list watch", "endpointslices nodes servicecidrs services"),
        ("list watch", "egresses.antrea externalippools.antrea"),
        ("patch", "egresses/status.antrea"),
        ("create", "events"),
        ("get create update", "antreaagentinfos.antrea"),
        // The lab has NodePortLocal on.
        ("list watch", "pods"),
        ("patch", "pods/status"),
    ]);
    assert_eq!(of_agent(cluster)?, everywhere);
    let own = rights(&[(
        "list watch",
        "configmaps:seine-ca secrets:seine-memberlist-keys",
    )]);
    assert_eq!(at_home(cluster, "seine-agent")?, own);
    Ok(())
}

fn the_controller_writes_only_status_allocations_and_its_own_objects(
    cluster: &Cluster,
) -> Result<()> {
    let everywhere = rights(&[
        (
            "list watch",
            "namespaces networkpolicies nodes pods services",
        ),
        (
            "list watch",
            "clusternetworkpolicies.antrea networkpolicies.antrea tiers.antrea",
        ),
        ("list watch", "clustergroups.antrea groups.antrea"),
        (
            "patch",
            "clusternetworkpolicies/status.antrea networkpolicies/status.antrea",
        ),
        ("patch", "clustergroups/status.antrea groups/status.antrea"),
        ("list watch", "egresses.antrea externalippools.antrea"),
        (
            "patch",
            "egresses.antrea egresses/status.antrea externalippools/status.antrea",
        ),
        ("create", "events tiers.antrea tokenreviews"),
        ("get create update", "antreacontrollerinfos.antrea"),
        (
            "get list watch patch",
            "mutatingwebhookconfigurations:seine validatingwebhookconfigurations:seine",
        ),
    ]);
    assert_eq!(of_controller(cluster)?, everywhere);
    let own = rights(&[
        ("get", "pods"),
        ("create", "configmaps leases secrets"),
        (
            "get list watch update",
            "configmaps:seine-ca leases:seine-controller secrets:seine-ca",
        ),
        ("get list watch update", "secrets:seine-memberlist-keys"),
    ]);
    assert_eq!(at_home(cluster, "seine-controller")?, own);
    Ok(())
}
