//! Which controller leads, and whether the controllers serve.

use std::collections::BTreeSet;
use std::net::IpAddr;

use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::component::{Component, Components, Instance};
use crate::{Error, Lab, Node, Result};

const DEFAULT_TIERS: [&str; 6] = [
    "emergency",
    "securityops",
    "networkops",
    "platform",
    "application",
    "baseline",
];

/// A controller whose process runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Controller {
    /// Its Pod in `kube-system`, and its name in the Lease.
    pub pod: String,
    pub node: Node,
    /// As the caller sees it.
    pub pid: Pid,
}

pub fn running(lab: &Lab, components: &Components) -> Vec<Controller> {
    let with_process = |instance: &Instance| {
        let node = instance.node?;
        Some(Controller {
            pod: instance.pod.clone(),
            node,
            pid: Component::Controller.pid(lab, node).ok()?,
        })
    };
    components
        .all(Component::Controller)
        .filter_map(with_process)
        .collect()
}

pub fn leader(lab: &Lab, components: &Components) -> Result<Controller> {
    let lease = lab
        .kubectl()
        .json(["get", "--namespace=kube-system", "lease/seine-controller"])?;
    running(lab, components)
        .into_iter()
        .find(|controller| lease["spec"]["holderIdentity"] == controller.pod)
        .ok_or_else(|| Error::Failed("no running controller holds the Lease".into()))
}

/// Fails unless one controller leads, and the API server will reach whichever it picks.
pub fn check_serving(lab: &Lab, components: &Components) -> Result<()> {
    let kubectl = lab.kubectl();
    let mut addresses = BTreeSet::new();
    for controller in components.all(Component::Controller) {
        let Some(node) = controller.node else {
            continue;
        };
        // The Pod's status lags behind a kill or a reboot.
        let Instance { pod, api_port, .. } = controller;
        let path =
            format!("/api/v1/namespaces/kube-system/pods/https:{pod}:{api_port}/proxy/readyz");
        kubectl.run(["get", "--request-timeout=5s", "--raw", &path])?;
        addresses.insert(lab.addresses(node)?[0]);
    }
    let slices = kubectl.items([
        "get",
        "--namespace=kube-system",
        "endpointslices",
        "--selector=kubernetes.io/service-name=seine",
    ])?;
    let endpoints: BTreeSet<IpAddr> = slices
        .iter()
        .flat_map(|slice| slice["endpoints"].as_array().into_iter().flatten())
        .filter(|endpoint| endpoint["conditions"]["ready"] == true)
        .filter_map(|endpoint| endpoint["addresses"][0].as_str()?.parse().ok())
        .collect();
    if endpoints != addresses {
        return Err(Error::Failed(format!(
            "the controllers are at {addresses:?}, and their Service leads to {endpoints:?}"
        )));
    }
    leader(lab, components).map(drop)
}

/// Fails unless a policy could be applied now, in any default Tier.
pub fn check_admission(lab: &Lab) -> Result<()> {
    let kubectl = lab.kubectl();
    let tiers = kubectl.items(["get", "tiers.crd.antrea.io"])?;
    let exists = |name: &str| {
        tiers
            .iter()
            .any(|tier: &Value| tier["metadata"]["name"] == name)
    };
    if let Some(missing) = DEFAULT_TIERS.into_iter().find(|name| !exists(name)) {
        return Err(Error::Failed(format!("there is no Tier {missing}")));
    }
    let policy = json!({
        "apiVersion": "crd.antrea.io/v1beta1",
        "kind": "ClusterNetworkPolicy",
        "metadata": {"generateName": "dry-run-"},
        "spec": {"priority": 1, "appliedTo": [{"podSelector": {}}]},
    });
    let path = "/apis/crd.antrea.io/v1beta1/clusternetworkpolicies?dryRun=All";
    kubectl.run_with_input(
        ["create", "--raw", path, "--filename=-"],
        &policy.to_string(),
    )?;
    Ok(())
}
