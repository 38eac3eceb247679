//! What Egress keeps of Node objects. The peers feature fills it from its own watch.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use seine_api::egress::MAX_IPS_ANNOTATION;
use seine_api::project::shared;
use seine_kubernetes::Change;
use seine_model::{DualStack, Family};
use seine_policy::Labels;

use super::listing::Listing;
use crate::peers::{self, NodeInfo};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeFacts {
    pub labels: Labels,
    pub cordoned: bool,
    /// The annotation: a number, or else its text.
    pub max_ips: Option<Result<u32, Box<str>>>,
    pub transport: DualStack<IpAddr>,
    /// Those of its transport addresses that a Peer row names, where this Node has their family.
    pub tunnel_ends: DualStack<IpAddr>,
    /// All that the object lists.
    pub addresses: Box<[IpAddr]>,
}

impl NodeFacts {
    pub fn new(node: &Node, info: &NodeInfo, published_transport: bool) -> Self {
        let transport = info.transport(published_transport);
        let listed = node.status.iter().flat_map(|it| it.addresses.iter());
        let mut addresses: Vec<_> = listed
            .flatten()
            .filter_map(|entry| peers::address(&entry.address))
            .chain(info.transport_addresses.iter())
            .collect();
        addresses.sort_unstable();
        addresses.dedup();
        let spec = node.spec.as_ref();
        let max_ips = node.annotations().get(MAX_IPS_ANNOTATION);
        let has_pods = |address: &IpAddr| info.pod_cidrs.get(Family::of(*address)).is_some();
        Self {
            labels: shared::labels(node.labels()),
            cordoned: spec.is_some_and(|spec| spec.unschedulable == Some(true)),
            max_ips: max_ips.map(|text| text.parse().map_err(|_| text.as_str().into())),
            transport,
            tunnel_ends: transport.iter().filter(has_pods).collect(),
            addresses: addresses.into(),
        }
    }
}

impl Listing<NodeFacts> {
    /// As [`Self::apply`], and says once what is wrong with a Node.
    pub fn follow(&mut self, changes: Vec<Change<NodeFacts>>) -> bool {
        for Change { name, now } in &changes {
            let max_ips = now.as_ref().and_then(|node| node.max_ips.as_ref());
            let before = self.get(name).and_then(|node| node.max_ips.as_ref());
            if let Some(Err(value)) = max_ips.filter(|_| max_ips != before) {
                tracing::warn!(node = %name, ?value, "ignoring {MAX_IPS_ANNOTATION}: it must be a whole number, 0 or more");
            }
        }
        self.apply(changes)
    }
}
