//! What the stored objects say: which pools work, who has which address, and where Pods leave.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use seine_api::egress::Ranges;
use seine_model::{DualStack, Exit, Family};
use seine_policy::Name;

use super::objects::{Egress, Pool};

#[derive(Debug, Default)]
pub struct Cluster {
    pub egresses: BTreeMap<Name, Egress>,
    pub pools: BTreeMap<Name, Pool>,
    /// They bar new grants only. A kubelet may report the Egress IPs that its Node holds.
    pub nodes: HashMap<Name, Vec<IpAddr>>,
}

/// Why an Egress has no address that it may use. It is the message of the condition.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("{0}")]
    Defective(String),
    #[error("spec.externalIPPool: ExternalIPPool {0} does not exist: create it")]
    PoolMissing(Name),
    #[error("ExternalIPPool {0} cannot be used: {1}")]
    PoolDefective(Name, String),
    #[error(
        "ExternalIPPool {0} cannot be used: spec.ipRanges: they overlap those of the older \
        ExternalIPPool {1}: create one of them anew with other ranges"
    )]
    PoolOverlaps(Name, Name),
    #[error("ExternalIPPool {0} has no free address: add a range to it, or delete an Egress")]
    PoolFull(Name),
    #[error("spec.egressIP: {0} is not in ExternalIPPool {1}: add it there, or remove this field")]
    Outside(IpAddr, Name),
    #[error("spec.egressIP: Egress {1} has {0}: choose another address")]
    Taken(IpAddr, Name),
    #[error("spec.egressIP: {0} is the address of Node {1}: choose another address")]
    OfNode(IpAddr, Name),
    #[error("{REFUSED}: {0}")]
    Refused(String),
}

pub const REFUSED: &str = "cannot store the allocation";

pub struct Standing<'a> {
    pub cluster: &'a Cluster,
    pub oldest_first: Vec<(&'a Name, &'a Egress)>,
    pools: HashMap<&'a Name, Result<&'a Ranges, Obstacle>>,
    /// The Egress with the best proof that it was given each address. It keeps the address from
    /// others until that proof is removed, even if its spec has moved on: an edit may be undone.
    pub keepers: BTreeMap<IpAddr, &'a Name>,
}

impl<'a> Standing<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let mut oldest_first = Vec::from_iter(&cluster.egresses);
        oldest_first.sort_by_key(|(_, egress)| egress.created);
        Self {
            cluster,
            pools: usable_pools(&cluster.pools),
            keepers: keepers(&oldest_first),
            oldest_first,
        }
    }

    pub fn ranges(&self, pool: &Name) -> Result<&'a Ranges, Obstacle> {
        let found = self.pools.get(pool).cloned();
        found.unwrap_or_else(|| Err(Obstacle::PoolMissing(pool.clone())))
    }

    /// The keeper, if that still asks a pool for the address.
    pub fn holder(&self, address: IpAddr) -> Option<&'a Name> {
        let keeper = self.keepers.get(&address).copied()?;
        self.cluster.egresses[keeper]
            .claims(address)
            .then_some(keeper)
    }

    /// What stands in its way, other than the want of a grant.
    pub fn obstacle(&self, name: &Name, egress: &Egress) -> Option<Obstacle> {
        if let Some(defect) = &egress.defect {
            return Some(Obstacle::Defective(defect.clone()));
        }
        if let Some(pool) = &egress.pool {
            match (self.ranges(pool), egress.address) {
                (Err(obstacle), _) => return Some(obstacle),
                (Ok(ranges), Some(address)) if !ranges.contains(address) => {
                    return Some(Obstacle::Outside(address, pool.clone()));
                }
                _ => {}
            }
        }
        let address = egress.address?;
        let other = self.holder(address).filter(|holder| *holder != name)?;
        Some(Obstacle::Taken(address, other.clone()))
    }

    pub fn projection(&self, name: &Name, egress: &Egress) -> seine_policy::Egress {
        seine_policy::Egress {
            created: egress.created,
            applied_to: egress.applied_to.clone(),
            exits: self.exits(name, egress),
        }
    }

    pub fn exits(&self, name: &Name, egress: &Egress) -> DualStack<Exit> {
        let obstacle = self.obstacle(name, egress);
        let ranges = egress.pool.as_ref().and_then(|it| self.ranges(it).ok());
        let closed = Exit::Closed;
        match (egress.address, obstacle, ranges) {
            (Some(address), None, _)
                if egress.pool.is_none() || self.holder(address) == Some(name) =>
            {
                DualStack::from_iter([Exit::Address(address)])
            }
            (Some(address), Some(Obstacle::Outside(..)), Some(ranges)) => {
                let families = ranges.families().chain([Family::of(address)]);
                families.map(closed).collect()
            }
            (Some(address), ..) => DualStack::from_iter([closed(Family::of(address))]),
            (None, _, Some(ranges)) if ranges.size() > 0 => ranges.families().map(closed).collect(),
            (None, ..) => Family::ALL.map(closed).into_iter().collect(),
        }
    }
}

fn usable_pools(pools: &BTreeMap<Name, Pool>) -> HashMap<&Name, Result<&Ranges, Obstacle>> {
    let mut oldest_first = Vec::from_iter(pools);
    oldest_first.sort_by_key(|(_, pool)| pool.created);
    let mut usable = Vec::<(&Name, &Ranges)>::new();
    let judged = oldest_first.into_iter().map(|(name, pool)| {
        let verdict = match &pool.ranges {
            Err(defect) => Err(Obstacle::PoolDefective(name.clone(), defect.clone())),
            Ok(ranges) => match usable.iter().find(|(_, older)| older.overlaps(ranges)) {
                Some((older, _)) => Err(Obstacle::PoolOverlaps(name.clone(), Name::clone(older))),
                None => Ok(ranges),
            },
        };
        usable.extend(verdict.iter().map(|ranges| (name, *ranges)));
        (name, verdict)
    });
    judged.collect()
}

/// The fields are in order of weight.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Proof {
    granted: bool,
    claimed: bool,
    vouched: bool,
}

fn keepers<'a>(oldest_first: &[(&'a Name, &Egress)]) -> BTreeMap<IpAddr, &'a Name> {
    let mut best = BTreeMap::new();
    for (name, egress) in oldest_first {
        for address in egress.granted().into_iter().chain(egress.vouched) {
            let proof = Proof {
                granted: egress.granted() == Some(address),
                claimed: egress.claims(address),
                vouched: egress.vouched == Some(address),
            };
            let keeper = best.entry(address).or_insert((proof, *name));
            if proof > keeper.0 {
                *keeper = (proof, *name);
            }
        }
    }
    BTreeMap::from_iter(best.into_iter().map(|(address, (_, name))| (address, name)))
}
