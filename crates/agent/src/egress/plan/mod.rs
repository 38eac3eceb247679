//! From the cluster's objects to which Nodes may hold which addresses. No I/O, and nothing of this
//! Node's but its subnets, so that the agents on one link come to the same result.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use seine_api::egress::{Pool, Wish};
use seine_kubernetes::ObjectName;
use seine_membership as membership;
use serde::{Deserialize, Serialize};

use super::nodes::NodeFacts;
use super::objects::Claim;

/// What a [`membership::Plan`] is made of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub nodes: BTreeMap<String, membership::Node>,
    /// Those that have an address in use.
    pub pools: Vec<membership::Pool>,
}

impl Layout {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let pools = self.pools.iter();
        pools.flat_map(|pool| pool.addresses.keys().copied())
    }

    pub fn allows(&self, node: &str, address: IpAddr) -> bool {
        let mut pools = self.pools.iter();
        pools.any(|pool| pool.addresses.contains_key(&address) && pool.nodes.contains(node))
    }

    pub fn plan(&self) -> membership::Plan {
        membership::Plan::new(self.nodes.clone(), self.pools.clone())
    }
}

/// The address that an Egress has the use of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Static(IpAddr),
    Pool(IpAddr),
    /// A pool gave it, and it is the network or broadcast address of this subnet.
    Reserved(IpAddr, IpNet),
    Unallocated,
}

pub struct Objects<'a> {
    pub claims: &'a BTreeMap<ObjectName, Claim>,
    pub pools: &'a BTreeMap<ObjectName, Pool>,
    pub nodes: &'a BTreeMap<ObjectName, NodeFacts>,
    /// Of the transport's link.
    pub subnets: &'a [IpNet],
}

/// What has become of an address that membership does not place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whereabouts {
    Here,
    Elsewhere,
    Nowhere,
}

impl Objects<'_> {
    /// `capacity` is that of a Node without the annotation.
    pub fn resolve(&self, capacity: u8) -> (Layout, BTreeMap<ObjectName, Source>) {
        let mut by_age = Vec::from_iter(self.claims);
        by_age.sort_by_key(|(_, claim)| claim.created);
        let mut pools = BTreeMap::<_, membership::Pool>::new();
        let (mut sources, mut taken) = (BTreeMap::new(), BTreeSet::new());
        for (name, claim) in by_age {
            let source = match &claim.wish {
                Some(Wish::Static(address)) => Source::Static(*address),
                Some(Wish::Pool {
                    pool,
                    address: Some(address),
                }) => match self.pools.get_key_value(&ObjectName::new(None, pool)) {
                    // Two ask for one address until the controller has refused one of them.
                    Some((name, pool))
                        if pool.ranges.contains(*address) && taken.insert(address) =>
                    {
                        if let Some(subnet) = self.subnet_reserving(*address) {
                            Source::Reserved(*address, subnet)
                        } else {
                            let used = pools.entry(name).or_insert_with(|| self.unused(pool));
                            used.addresses.insert(*address, claim.created);
                            Source::Pool(*address)
                        }
                    }
                    _ => Source::Unallocated,
                },
                _ => Source::Unallocated,
            };
            sources.insert(name.clone(), source);
        }
        let nodes = self.nodes.iter();
        let nodes = nodes.map(|(name, node)| (name.to_string(), member(node, capacity)));
        let layout = Layout {
            nodes: nodes.collect(),
            pools: pools.into_values().collect(),
        };
        (layout, sources)
    }

    /// Only a status can say that no Node holds an address. That is believed only where it decides
    /// something, which is with `fallback`, and only if all Egresses that share the address agree.
    pub fn statics(
        &self,
        local: &BTreeSet<IpAddr>,
        fallback: bool,
    ) -> BTreeMap<IpAddr, Whereabouts> {
        let mut statics = BTreeMap::new();
        for claim in self.claims.values() {
            let Some(Wish::Static(address)) = claim.wish else {
                continue;
            };
            let found = statics.entry(address).or_insert(Whereabouts::Nowhere);
            if local.contains(&address) {
                *found = Whereabouts::Here;
            } else if !(fallback && claim.unheld) {
                *found = Whereabouts::Elsewhere;
            }
        }
        statics
    }

    /// No host answers a probe for such an address, so it would pass for free.
    fn subnet_reserving(&self, address: IpAddr) -> Option<IpNet> {
        self.subnets.iter().copied().find(|subnet| {
            subnet.max_prefix_len() - subnet.prefix_len() > 1
                && (address == subnet.network()
                    || address.is_ipv4() && address == subnet.broadcast())
        })
    }

    fn unused(&self, pool: &Pool) -> membership::Pool {
        let nodes = self.nodes.iter();
        let selected = nodes.filter(|(_, node)| pool.nodes.matches(&node.labels));
        membership::Pool {
            nodes: selected.map(|(name, _)| name.to_string()).collect(),
            addresses: BTreeMap::new(),
        }
    }
}

fn member(node: &NodeFacts, capacity: u8) -> membership::Node {
    membership::Node {
        addresses: node.transport,
        cordoned: node.cordoned,
        capacity: match node.max_ips {
            Some(Ok(limit)) => limit.try_into().unwrap_or(u8::MAX),
            _ => capacity,
        },
    }
}

#[cfg(test)]
mod tests;
