//! Installing Seine's chart, which is embedded in the lab, with Helm.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::error::Context;
use crate::{Datapath, KubeProxy, Lab, Result, files, image, process, tools};

const FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/chart.rs"));

fn helm(lab: &Lab) -> Result<Command> {
    let mut helm = tools::command("helm")?;
    helm.env("KUBECONFIG", lab.kubeconfig())
        .env("KUBECACHEDIR", lab.site.path("cache"))
        .env("HELM_NAMESPACE", "kube-system")
        .env_remove("HELM_KUBECONTEXT")
        .current_dir(lab.site.dir());
    Ok(helm)
}

const PROXY_ALL: &str = "antreaProxy.proxyAll=true";

/// The lab's own values, then those of `up`, then `extra`. The last one wins.
fn values(lab: &Lab, extra: &[&str]) -> Vec<String> {
    let mut values = vec![
        format!("agentImage.tag={}", image::VERSION),
        "agentImage.pullPolicy=Never".into(),
        "nodePortLocal.enable=true".into(),
    ];
    if lab.options.datapath == Datapath::Ovs {
        // It works on every kernel, with the module or without.
        values.extend(["datapath=ovs".into(), "ovsDatapathType=netdev".into()]);
    }
    if lab.options.nodes == 1 {
        values.push("controller.replicas=1".into());
    }
    let family = lab.options.ip_family;
    let keys = family.pick("serviceCIDR", "serviceCIDRv6");
    for (key, range) in keys.iter().zip(family.service_ranges()) {
        values.push(format!("{key}={range}"));
    }
    let given = lab.options.set.iter().map(String::as_str);
    let given = given.chain(extra.iter().copied());
    let is_alone = lab.options.kube_proxy == KubeProxy::Off;
    if is_alone {
        values.push(PROXY_ALL.into());
    }
    let asks_for_all = given.clone().any(|value| value.contains(PROXY_ALL));
    if is_alone || asks_for_all && lab.options.datapath == Datapath::Ovs {
        values.push(format!("kubeAPIServerOverride={}", family.api_url()));
    }
    let all = values.iter().map(String::as_str).chain(given);
    all.map(|value| format!("--set={value}")).collect()
}

/// Writes the chart out and renders it, so that a bad value is found before anything starts.
pub fn unpack(lab: &Lab, other: Option<&Path>) -> Result<()> {
    let folder = lab.site.path("chart");
    files::remove_tree(&folder)?;
    match other {
        Some(other) => files::symlink(other, &folder)?,
        None => (FILES.iter())
            .try_for_each(|(name, content)| files::write(folder.join(name), content))?,
    }
    process::run(
        helm(lab)?
            .args(["template", "seine", "./chart"])
            .args(values(lab, &[])),
        "",
    )?;
    Ok(())
}

pub fn install(lab: &Lab, extra: &[&str]) -> Result<()> {
    let mut upgrade = helm(lab)?;
    upgrade.args(["upgrade", "--install", "--reset-values", "seine", "./chart"]);
    // Helm 4 would refuse to overwrite a field that was edited with kubectl.
    if !process::run(helm(lab)?.args(["version", "--short"]), "")?.starts_with("v3.") {
        upgrade.arg("--server-side=false");
    }
    process::run(upgrade.args(values(lab, extra)), "")?;
    Ok(())
}

pub fn roll_back(lab: &Lab, revision: u32) -> Result<()> {
    process::run(
        helm(lab)?.args(["rollback", "seine", &revision.to_string()]),
        "",
    )
    .map(drop)
}

/// The values of the installed release, defaults included.
pub fn installed_values(lab: &Lab) -> Result<Value> {
    let text = process::run(
        helm(lab)?.args(["get", "values", "seine", "--all", "--output=json"]),
        "",
    )?;
    serde_json::from_str(&text).could_not("parse Helm's values")
}

/// Whether a release with these values serves the policies of `crd.antrea.io`.
pub fn has_policies(values: &Value) -> bool {
    values["featureGates"]["AntreaPolicy"] != false
}
