//! The destinations that are in the cluster, or that the operator excepts, and so leave by no Egress.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::{DualStack, Family, Update};

use super::nodes::NodeFacts;

#[derive(Default)]
pub struct Exemptions(BTreeSet<IpNet>);

impl Exemptions {
    /// Returns the rows that change, additions first. An address within a range needs no row.
    pub fn set(
        &mut self,
        ranges: impl Iterator<Item = IpNet>,
        addresses: impl Iterator<Item = IpAddr>,
    ) -> Vec<Update> {
        let ranges = BTreeSet::from_iter(ranges.map(|range| range.trunc()));
        let alone = addresses.filter(|it| !ranges.iter().any(|range| range.contains(it)));
        let now = BTreeSet::from_iter(alone.map(IpNet::from).chain(ranges.iter().copied()));
        let added = now.difference(&self.0).map(|net| (net, true));
        let removed = self.0.difference(&now).map(|net| (net, false));
        let updates = added.chain(removed);
        let updates = updates.map(|(net, wanted)| Update::Exemption(*net, wanted));
        let updates = updates.collect();
        self.0 = now;
        updates
    }
}

/// A Node's addresses that the datapath does not know as a Node's already.
pub fn of_node(node: &NodeFacts, own_transport: DualStack<IpAddr>) -> impl Iterator<Item = IpAddr> {
    node.addresses.iter().copied().filter(move |address| {
        let family = Family::of(*address);
        own_transport.get(family).and(node.tunnel_ends.get(family)) != Some(*address)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(exemptions: &mut Exemptions, ranges: &[&str], addresses: &[&str]) -> Vec<String> {
        let ranges = ranges.iter().map(|it| it.parse().unwrap());
        let updates = exemptions.set(ranges, addresses.iter().map(|it| it.parse().unwrap()));
        let describe = |update| match update {
            Update::Exemption(net, true) => format!("+{net}"),
            Update::Exemption(net, false) => format!("-{net}"),
            other => panic!("{other:?}"),
        };
        updates.into_iter().map(describe).collect()
    }

    #[test]
    fn an_address_has_a_row_only_while_no_range_holds_it() {
        let (all, addresses) = (&mut Exemptions::default(), ["10.96.0.10", "fd5e::1"]);
        let first = set(all, &["10.96.0.1/16"], &addresses);
        assert_eq!(first, ["+10.96.0.0/16", "+fd5e::1/128"]);
        assert!(set(all, &["10.96.0.0/16"], &addresses).is_empty());
        let last = set(all, &[], &addresses);
        assert_eq!(last, ["+10.96.0.10/32", "-10.96.0.0/16"]);
    }

    #[test]
    fn a_transport_address_is_exempted_only_where_no_peer_row_names_it() {
        let [v4, other, v6] = ["198.18.0.2", "198.19.0.2", "fd5e::2"].map(|it| it.parse().unwrap());
        let node = NodeFacts {
            tunnel_ends: [v4, v6].into_iter().collect(),
            addresses: [v4, other, v6].into(),
            ..NodeFacts::default()
        };
        let from = |own: &[IpAddr]| Vec::from_iter(of_node(&node, own.iter().copied().collect()));
        assert_eq!(from(&[v4, v6]), [other]);
        assert_eq!(from(&[v4]), [other, v6]);
    }
}
