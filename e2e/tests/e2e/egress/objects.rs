//! Egresses and pools as text, and their status.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use seine_e2e::{Cluster, eventually};
use serde_json::{Value, json};

pub const ALLOCATED: &str = "IPAllocated";
pub const ASSIGNED: &str = "IPAssigned";

fn document(kind: &str, name: &str, spec: Value) -> String {
    let object = json!({
        "apiVersion": "crd.antrea.io/v1beta1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    });
    format!("---\n{object}\n")
}

pub fn pool(name: &str, ranges: Value, nodes: Value) -> String {
    let spec = json!({"ipRanges": ranges, "nodeSelector": nodes});
    document("ExternalIPPool", name, spec)
}

/// A pool that no Node serves, so that its ranges need not be on the lab's link.
pub fn unserved_pool(name: &str, ranges: Value) -> String {
    pool(name, ranges, json!({"matchLabels": {"serves": "none"}}))
}

/// The Pods that an Egress applies to.
#[derive(Clone, Copy)]
pub enum Pods<'a> {
    /// Those with this value of the label `app`.
    App(&'a str),
    /// Every Pod of the Namespace `default`, for a test that runs alone.
    All,
    None,
}

pub fn egress(name: &str, pods: Pods, mut spec: Value) -> String {
    let app = |app| json!({"podSelector": {"matchLabels": {"app": app}}});
    let default = json!({"matchLabels": {"kubernetes.io/metadata.name": "default"}});
    spec["appliedTo"] = match pods {
        Pods::App(name) => app(name),
        Pods::All => json!({"namespaceSelector": default}),
        Pods::None => app("none"),
    };
    document("Egress", name, spec)
}

/// The condition of that type, if it has that status. One that is false must say why.
pub fn condition<'a>(egress: &'a Value, kind: &str, holds: bool) -> Result<&'a Value> {
    let status = &egress["status"];
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    let wanted = if holds { "True" } else { "False" };
    let found = conditions.find(|it| it["type"] == kind && it["status"] == wanted);
    let found = found.with_context(|| format!("the status is {status}"))?;
    let says = |field| found[field].as_str().is_some_and(|text| !text.is_empty());
    ensure!(holds || (says("reason") && says("message")), "{found}");
    Ok(found)
}

/// Waits until the condition is false with a message that has `cause`, and no Node is named.
pub fn explains(cluster: &Cluster, name: &str, kind: &str, cause: &str) -> Result<()> {
    eventually(&format!("{kind} of {name} to say {cause:?}"), || {
        let egress = cluster.get(&format!("egress/{name}"))?;
        let message = condition(&egress, kind, false)?["message"].to_string();
        ensure!(message.contains(cause), "it says {message}");
        let node = egress["status"]["egressNode"].as_str().unwrap_or_default();
        ensure!(node.is_empty(), "the status names {node}");
        Ok(())
    })
}

/// Waits until the controller has given the Egress an address.
pub fn allocated(cluster: &Cluster, name: &str) -> Result<IpAddr> {
    eventually(&format!("an address for {name}"), || {
        let mut egress = cluster.get(&format!("egress/{name}"))?;
        condition(&egress, ALLOCATED, true)?;
        Ok(serde_json::from_value(egress["spec"]["egressIP"].take())?)
    })
}

/// Waits until the pool's status has these counts.
pub fn usage_reaches(cluster: &Cluster, pool: &str, used: u64, total: u64) -> Result<()> {
    eventually(&format!("{pool} to use {used} of {total}"), || {
        let usage = &cluster.get(&format!("externalippool/{pool}"))?["status"]["usage"];
        ensure!(*usage == json!({"used": used, "total": total}), "{usage}");
        Ok(())
    })
}
