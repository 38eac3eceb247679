//! The record of what the peer sets hold, and the changes that rows make to it. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use seine_model::{Peer, PodCidr};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Elements {
    pub cidrs: BTreeSet<PodCidr>,
    pub nodes: BTreeSet<IpAddr>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub deleted: Elements,
    pub added: Elements,
}

#[derive(Debug, Default)]
pub struct PeerSets {
    /// The CIDRs, none overlapping, each with its Node's address once that is known to be there.
    cidrs: BTreeMap<PodCidr, Option<IpAddr>>,
    /// The addresses, each with the number of CIDRs that need it.
    nodes: BTreeMap<IpAddr, usize>,
}

impl PeerSets {
    /// From what the kernel holds, which does not say whose address is whose.
    pub fn adopt(found: &Elements, address_of: impl Fn(PodCidr) -> Option<IpAddr>) -> Self {
        let mut sets = Self::default();
        sets.nodes.extend(found.nodes.iter().map(|node| (*node, 0)));
        for &cidr in &found.cidrs {
            let address = address_of(cidr).filter(|address| found.nodes.contains(address));
            sets.cidrs.insert(cidr, address);
            if let Some(users) = address.and_then(|address| sets.nodes.get_mut(&address)) {
                *users += 1;
            }
        }
        sets
    }

    pub fn address_of(&self, cidr: PodCidr) -> Option<IpAddr> {
        *self.cidrs.get(&cidr)?
    }

    /// Returns the change, and each row that is left out with the CIDR that it overlaps.
    pub fn update(
        &mut self,
        rows: impl Iterator<Item = (PodCidr, Option<Peer>)> + Clone,
    ) -> (Change, Vec<(PodCidr, PodCidr)>) {
        let mut change = Change::default();
        let mut refused = Vec::new();
        let mut released = Vec::new();
        for (cidr, _) in rows.clone().filter(|(_, peer)| peer.is_none()) {
            if let Some(address) = self.cidrs.remove(&cidr) {
                change.deleted.cidrs.insert(cidr);
                released.extend(address);
            }
        }
        for (cidr, peer) in rows.filter_map(|(cidr, peer)| Some((cidr, peer?))) {
            if let Some(other) = self.overlapped_by(cidr) {
                refused.push((cidr, other));
                continue;
            }
            match self.cidrs.insert(cidr, Some(peer.address)) {
                Some(old) => released.extend(old),
                None => change.added.cidrs.extend([cidr]),
            }
            *self.nodes.entry(peer.address).or_insert_with(|| {
                change.added.nodes.insert(peer.address);
                0
            }) += 1;
        }
        // Last, so that an address that passes from one row to another stays in the set.
        for address in released {
            match self.nodes.get_mut(&address) {
                Some(users) if *users > 1 => *users -= 1,
                _ => {
                    self.nodes.remove(&address);
                    change.deleted.nodes.insert(address);
                }
            }
        }
        (change, refused)
    }

    /// What would make sets that hold `found` match this record.
    pub fn change_from(&self, found: &Elements) -> Change {
        let held = Elements {
            cidrs: self.cidrs.keys().copied().collect(),
            nodes: self.nodes.keys().copied().collect(),
        };
        let minus = |a: &Elements, b: &Elements| Elements {
            cidrs: &a.cidrs - &b.cidrs,
            nodes: &a.nodes - &b.nodes,
        };
        Change {
            deleted: minus(found, &held),
            added: minus(&held, found),
        }
    }

    /// The CIDRs are disjoint and sorted, so only the two neighbours can overlap.
    fn overlapped_by(&self, cidr: PodCidr) -> Option<PodCidr> {
        let before = self.cidrs.range(..cidr).next_back();
        let after = self.cidrs.range(cidr..).next();
        let mut neighbours = before.into_iter().chain(after).map(|(other, _)| *other);
        neighbours.find(|other| *other != cidr && other.overlaps(cidr))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn cidr(text: &str) -> PodCidr {
        text.parse().unwrap()
    }

    fn update(sets: &mut PeerSets, rows: &[(&str, Option<&str>)]) -> (Change, Vec<PodCidr>) {
        let peer = |address: &str| Peer {
            address: address.parse().unwrap(),
        };
        let (change, refused) = sets.update(rows.iter().map(|(c, a)| (cidr(c), a.map(peer))));
        (change, refused.into_iter().map(|(cidr, _)| cidr).collect())
    }

    #[test]
    fn an_address_stays_while_any_row_needs_it() {
        let mut sets = PeerSets::default();
        let node = Some("198.18.0.12");
        update(&mut sets, &[("10.244.2.0/24", node), ("fd5e:2::/64", node)]);
        let (change, _) = update(&mut sets, &[("fd5e:2::/64", None)]);
        assert!(change.deleted.nodes.is_empty());
        let moved = [("10.244.2.0/24", None), ("10.244.3.0/24", node)];
        let (change, _) = update(&mut sets, &moved);
        assert!(change.deleted.nodes.is_empty() && change.added.nodes.is_empty());
        let (change, _) = update(&mut sets, &[("10.244.3.0/24", None)]);
        assert_eq!(change.deleted.nodes.len(), 1);
    }

    #[test]
    fn a_row_that_is_already_there_changes_nothing() {
        let mut sets = PeerSets::default();
        let rows = [("10.244.2.0/24", Some("198.18.0.12"))];
        update(&mut sets, &rows);
        assert_eq!(update(&mut sets, &rows), (Change::default(), vec![]));
    }

    #[test]
    fn the_cidr_that_came_first_wins_an_overlap() {
        let node = Some("198.18.0.12");
        for (other, overlaps) in [
            ("10.244.0.0/16", true),
            ("10.244.2.0/23", true),
            ("10.244.2.0/25", true),
            ("10.244.2.252/30", true),
            ("10.244.1.0/24", false),
            ("10.244.3.0/24", false),
        ] {
            let mut sets = PeerSets::default();
            update(&mut sets, &[("10.244.2.0/24", node)]);
            let (_, refused) = update(&mut sets, &[(other, node)]);
            assert_eq!(refused == [cidr(other)], overlaps, "{other}");
            let (_, refused) = update(&mut sets, &[(other, node), ("10.244.2.0/24", None)]);
            assert_eq!(refused, [], "{other}");
        }
    }

    fn rows() -> impl Strategy<Value = BTreeMap<PodCidr, Option<Peer>>> {
        let key = (0..8, 21..26).prop_map(|(n, length)| cidr(&format!("10.244.{n}.0/{length}")));
        let peer = (0..3u8).prop_map(|n| Peer {
            address: [198, 18, 0, n].into(),
        });
        prop::collection::btree_map(key, prop::option::of(peer), 0..6)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn changes_add_up_to_the_accepted_rows(batches in prop::collection::vec(rows(), 1..12)) {
            let (mut sets, mut held) = (PeerSets::default(), Elements::default());
            let mut accepted = BTreeMap::new();
            for mut batch in batches {
                let (change, refused) = sets.update(batch.iter().map(|(c, p)| (*c, *p)));
                prop_assert_eq!(&change, &sets.change_from(&held));
                batch.retain(|cidr, _| refused.iter().all(|(other, _)| other != cidr));
                accepted.extend(batch);
                accepted.retain(|_, peer| peer.is_some());
                held.cidrs = accepted.keys().copied().collect();
                held.nodes = accepted.values().flatten().map(|peer| peer.address).collect();
                prop_assert_eq!(sets.change_from(&held), Change::default());
                for a in &held.cidrs {
                    prop_assert!(held.cidrs.iter().all(|b| a == b || !a.overlaps(*b)));
                }
            }
        }
    }
}
