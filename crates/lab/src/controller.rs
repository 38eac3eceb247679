//! Which controller leads, and whether the controllers serve.

use std::collections::BTreeSet;
use std::net::IpAddr;

use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::component::{Component, Components, Instance};
use crate::{Error, Lab, Node, Result, api};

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
    let lease = api::get(
        lab,
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/seine-controller",
    )?;
    running(lab, components)
        .into_iter()
        .find(|controller| lease["spec"]["holderIdentity"] == controller.pod)
        .ok_or_else(|| Error::Failed("no running controller holds the Lease".into()))
}

/// Fails unless one controller leads, and the API server will reach whichever it picks.
pub fn check_serving(lab: &Lab, components: &Components) -> Result<()> {
    let mut addresses = BTreeSet::new();
    for controller in components.all(Component::Controller) {
        let Some(node) = controller.node else {
            continue;
        };
        // The Pod's status lags behind a kill or a reboot.
        let Instance { pod, api_port, .. } = controller;
        let path =
            format!("/api/v1/namespaces/kube-system/pods/https:{pod}:{api_port}/proxy/readyz");
        api::check(lab, &path)?;
        addresses.insert(lab.addresses(node)?[0]);
    }
    let slices = api::list(
        lab,
        "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices\
         ?labelSelector=kubernetes.io/service-name=seine",
    )?;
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
    let tiers = api::list(lab, "/apis/crd.antrea.io/v1beta1/tiers")?;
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
    api::create(lab, path, &policy)
}
