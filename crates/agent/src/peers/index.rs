//! Turns the other Nodes into Peer rows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;

use seine_model::{NodeNetwork, Peer, PodCidr, Update};

use super::node::NodeInfo;
use seine_kubernetes::{Change, ObjectName};

pub struct Index {
    local_name: ObjectName,
    /// Whether the config chooses the transport, so that Nodes publish their addresses on it.
    published_transport: bool,
    nodes: HashMap<ObjectName, NodeInfo>,
    /// A CIDR can pass to a new Node before the old one is gone.
    claims: BTreeMap<PodCidr, BTreeSet<ObjectName>>,
    dirty: BTreeSet<PodCidr>,
}

impl Index {
    pub fn new(local_name: ObjectName, published_transport: bool) -> Self {
        Self {
            local_name,
            published_transport,
            nodes: HashMap::new(),
            claims: BTreeMap::new(),
            dirty: BTreeSet::new(),
        }
    }

    pub fn local(&self) -> Option<&NodeInfo> {
        self.nodes.get(&self.local_name)
    }

    pub fn apply(&mut self, Change { name, now }: Change<NodeInfo>) {
        if self.nodes.get(&name) == now.as_ref() {
            return;
        }
        for cidr in self
            .nodes
            .remove(&name)
            .iter()
            .flat_map(|old| old.pod_cidrs.iter())
        {
            let claimants = self.claims.entry(cidr).or_default();
            claimants.remove(&name);
            if claimants.is_empty() {
                self.claims.remove(&cidr);
            }
            self.dirty.insert(cidr);
        }
        let Some(node) = now else { return };
        for cidr in node.pod_cidrs.iter().filter(|_| name != self.local_name) {
            self.claims.entry(cidr).or_default().insert(name.clone());
            self.dirty.insert(cidr);
        }
        self.nodes.insert(name, node);
    }

    /// For when this Node's row has changed, which every Peer row is derived from.
    pub fn invalidate(&mut self) {
        self.dirty.extend(self.claims.keys());
    }

    pub fn take_updates(&mut self, local: &NodeNetwork) -> Vec<Update> {
        let dirty = mem::take(&mut self.dirty);
        dirty
            .into_iter()
            .map(|cidr| Update::Peer(cidr, self.row(cidr, local)))
            .collect()
    }

    fn row(&self, cidr: PodCidr, local: &NodeNetwork) -> Option<Peer> {
        let claimants = self
            .claims
            .get(&cidr)?
            .iter()
            .filter_map(|name| self.nodes.get_key_value(name));
        let (name, node) = claimants.max_by_key(|(_, node)| node.created)?;
        if local.pod_cidrs.iter().any(|own| own.overlaps(cidr)) {
            tracing::warn!(node = %name, %cidr, "ignoring a Pod CIDR that overlaps this Node's");
            return None;
        }

        let addresses = node.transport(self.published_transport);
        let shared = |family| {
            local
                .transport
                .addresses
                .get(family)
                .and(addresses.get(family))
        };
        let address =
            shared(cidr.family()).or_else(|| local.tunnel.and(shared(cidr.family().other())));
        if address.is_none() && !addresses.is_empty() {
            tracing::warn!(node = %name, %cidr, "cannot reach a Pod CIDR: no usable IP family in common");
        }
        Some(Peer { address: address? })
    }
}

#[cfg(test)]
mod tests {
    use seine_model::DesiredState;

    use super::*;
    use crate::peers::network::tests::build;

    struct Bed {
        index: Index,
        local: NodeNetwork,
        state: DesiredState,
    }

    impl Bed {
        fn new(config: &str) -> Self {
            Self {
                index: Index::new(
                    ObjectName::new(None, "local"),
                    config.contains("transportInterface"),
                ),
                local: build(
                    config,
                    &["10.244.0.0/24", "fd5e:244::/64"],
                    &["198.18.0.1", "fd5e::1"],
                    1500,
                )
                .unwrap(),
                state: DesiredState::default(),
            }
        }

        fn set(&mut self, name: &str, now: Option<NodeInfo>) -> Vec<String> {
            self.index.apply(Change {
                name: ObjectName::new(None, name),
                now,
            });
            for update in self.index.take_updates(&self.local) {
                self.state.update(update);
            }
            self.state
                .peers
                .iter()
                .map(|(cidr, peer)| format!("{cidr} via {}", peer.address))
                .collect()
        }
    }

    fn node(created: i64, cidrs: &[&str], addresses: &[&str]) -> Option<NodeInfo> {
        Some(NodeInfo {
            created,
            pod_cidrs: cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect(),
            addresses: addresses
                .iter()
                .map(|address| address.parse().unwrap())
                .collect(),
            ..NodeInfo::default()
        })
    }

    #[test]
    fn the_newer_node_has_a_cidr_that_two_claim_and_deleting_the_older_changes_nothing() {
        let mut bed = Bed::new("");
        bed.set("new", node(2, &["10.244.1.0/24"], &["198.18.0.3"]));
        let rows = ["10.244.1.0/24 via 198.18.0.3"];
        assert_eq!(
            bed.set("old", node(1, &["10.244.1.0/24"], &["198.18.0.2"])),
            rows
        );
        assert_eq!(bed.set("old", None), rows);
        assert!(bed.set("new", None).is_empty());
    }

    #[test]
    fn only_a_tunnel_carries_one_family_over_the_other() {
        let peer = node(1, &["10.244.1.0/24", "fd5e:244:1::/64"], &["198.18.0.2"]);
        let rows = [
            "10.244.1.0/24 via 198.18.0.2",
            "fd5e:244:1::/64 via 198.18.0.2",
        ];
        assert_eq!(Bed::new("").set("peer", peer.clone()), rows);
        assert_eq!(
            Bed::new("trafficEncapMode: noEncap").set("peer", peer),
            rows[..1]
        );
    }

    #[test]
    fn no_row_takes_over_this_nodes_own_range() {
        let mut bed = Bed::new("");
        assert!(
            bed.set("local", node(1, &["10.244.0.0/24"], &["198.18.0.1"]))
                .is_empty()
        );
        assert!(
            bed.set("inside", node(2, &["10.244.0.0/25"], &["198.18.0.2"]))
                .is_empty()
        );
        assert!(
            bed.set("around", node(2, &["10.244.0.0/16"], &["198.18.0.3"]))
                .is_empty()
        );
    }

    #[test]
    fn a_published_transport_counts_only_while_the_config_chooses_one() {
        let mut peer = node(1, &["10.244.1.0/24"], &["198.18.0.2"]).unwrap();
        peer.transport_addresses = ["198.19.0.2".parse().unwrap()].into_iter().collect();
        assert_eq!(
            Bed::new("transportInterface: eth0").set("peer", Some(peer.clone())),
            ["10.244.1.0/24 via 198.19.0.2"]
        );
        assert_eq!(
            Bed::new("").set("peer", Some(peer)),
            ["10.244.1.0/24 via 198.18.0.2"]
        );
    }

    #[test]
    fn a_heartbeat_yields_no_update() {
        let mut bed = Bed::new("");
        let now = node(1, &["10.244.1.0/24"], &["198.18.0.2"]);
        bed.set("peer", now.clone());
        bed.index.apply(Change {
            name: ObjectName::new(None, "peer"),
            now,
        });
        assert_eq!(bed.index.take_updates(&bed.local), []);
    }
}
