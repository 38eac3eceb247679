//! What the agent keeps of a Node object.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use seine_model::{DualStack, PodCidr};

pub const TRANSPORT_ANNOTATION: &str = "node.antrea.io/transport-addresses";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeInfo {
    /// In seconds since 1970.
    pub created: i64,
    pub pod_cidrs: DualStack<PodCidr>,
    /// For each family the internal address, or else the external one.
    pub addresses: DualStack<IpAddr>,
    /// What its agent published, where the transport is chosen by the config.
    pub transport_addresses: DualStack<IpAddr>,
    pub zone: Option<Box<str>>,
    /// It is being deleted, or the cluster autoscaler is about to do that.
    pub leaving: bool,
}

impl NodeInfo {
    /// Where other Nodes reach it. `published` is whether the config chooses the transport.
    pub fn transport(&self, published: bool) -> DualStack<IpAddr> {
        match published && !self.transport_addresses.is_empty() {
            true => self.transport_addresses,
            false => self.addresses,
        }
    }
}

impl From<&Node> for NodeInfo {
    fn from(node: &Node) -> Self {
        let cidrs = node
            .spec
            .iter()
            .flat_map(|spec| spec.pod_cidrs.iter().flatten().chain(&spec.pod_cidr));
        let pod_cidr = |text: &String| {
            let cidr = text.parse::<PodCidr>();
            cidr.inspect_err(
                |error| tracing::warn!(node = node.name_any(), %error, "ignoring a Pod CIDR"),
            )
            .ok()
        };
        let of_type = |wanted: &'static str| {
            let listed = node
                .status
                .iter()
                .flat_map(|status| status.addresses.iter().flatten());
            listed
                .filter(move |entry| entry.type_ == wanted)
                .filter_map(|entry| address(&entry.address))
        };
        let mut taints = node.spec.iter().flat_map(|it| it.taints.iter().flatten());
        let published = node.annotations().get(TRANSPORT_ANNOTATION);
        Self {
            created: node
                .creation_timestamp()
                .map_or(0, |time| time.0.as_second()),
            pod_cidrs: cidrs.filter_map(pod_cidr).collect(),
            addresses: of_type("InternalIP").chain(of_type("ExternalIP")).collect(),
            transport_addresses: published
                .into_iter()
                .flat_map(|list| list.split(','))
                .filter_map(address)
                .collect(),
            zone: node
                .labels()
                .get(ZONE_LABEL)
                .filter(|zone| !zone.is_empty())
                .map(|zone| zone.as_str().into()),
            leaving: node.metadata.deletion_timestamp.is_some()
                || taints.any(|taint| taint.key == AUTOSCALER_TAINT),
        }
    }
}

pub fn address(text: &str) -> Option<IpAddr> {
    let address = text.trim().parse::<IpAddr>().ok()?.to_canonical();
    (!address.is_unspecified() && !address.is_loopback() && !address.is_multicast())
        .then_some(address)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_is_leaving_when_it_is_deleted_or_tainted_for_that_but_not_when_cordoned() {
        let leaving = |node| NodeInfo::from(&serde_json::from_value::<Node>(node).unwrap()).leaving;
        let tainted = |key| json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}});
        assert!(leaving(tainted(AUTOSCALER_TAINT)));
        assert!(!leaving(tainted("node.kubernetes.io/unschedulable")));
        let metadata = json!({"deletionTimestamp": "2001-01-01T00:00:00Z"});
        assert!(leaving(json!({"metadata": metadata})));
    }

    #[test]
    fn internal_addresses_come_first_and_bad_values_are_passed_over() {
        let node: Node = serde_json::from_value(json!({
            "metadata": {"name": "a", "annotations": {TRANSPORT_ANNOTATION: "x, 198.19.0.1,,::"}},
            "spec": {"podCIDR": "10.244.0.0/32", "podCIDRs": ["10.244.0.0/32", "fd5e:244::/64"]},
            "status": {"addresses": [
                {"type": "ExternalIP", "address": "198.18.1.1"},
                {"type": "ExternalIP", "address": "fd5e::1"},
                {"type": "Hostname", "address": "198.18.2.2"},
                {"type": "InternalIP", "address": "198.18.0.1"},
            ]},
        }))
        .unwrap();
        let info = NodeInfo::from(&node);
        assert_eq!(info.pod_cidrs.to_string(), "fd5e:244::/64");
        assert_eq!(info.addresses.to_string(), "198.18.0.1,fd5e::1");
        assert_eq!(info.transport_addresses.to_string(), "198.19.0.1");
    }

    #[test]
    fn any_annotation_gives_only_addresses_that_a_node_can_have() {
        for text in seine_damage::text("198.19.0.1, 127.0.0.1,224.0.0.1,ff02::1,fd5e::1", 2000) {
            let node = json!({"metadata": {"annotations": {TRANSPORT_ANNOTATION: text}}});
            let info = NodeInfo::from(&serde_json::from_value::<Node>(node).unwrap());
            let mut addresses = info.transport_addresses.iter();
            assert!(
                addresses.all(|it| !it.is_loopback() && !it.is_multicast()),
                "{text}"
            );
        }
    }
}
