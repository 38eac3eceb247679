//! The next step of each Egress, as if no other write were under way.
//!
//! An address is only ever granted to a version that does not have one yet, and is the one in its
//! spec if there is one. So a version alone tells what a write to it may grant. To move is two steps.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use seine_api::crd::PoolStatus;
use seine_policy::Name;

use super::objects::Egress;
use super::standing::{Obstacle, Standing};
use super::vacancy::{Freed, candidates};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Grant {
        address: IpAddr,
        automatic: bool,
    },
    /// Remove the grant, and leave the spec alone.
    Disown,
    /// Remove the grant, and the address that the controller chose.
    Withdraw,
    /// Only the condition is left to write. A static Egress that works has none.
    Report(Option<Result<IpAddr, Obstacle>>),
}

/// For each Egress, the addresses of writes to its present version that may have landed, or yet may.
pub type Offers = HashMap<Name, BTreeSet<IpAddr>>;

/// Oldest first.
pub fn steps<'a>(
    standing: &'a Standing<'a>,
    offers: &'a Offers,
    freed: &'a Freed,
) -> Vec<(&'a Name, &'a Egress, Step)> {
    let egresses = || standing.oldest_first.iter().copied();
    let statics = egresses().filter(|(_, egress)| egress.pool.is_none());
    let nodes = standing.cluster.nodes.iter();
    let mut planner = Planner {
        standing,
        offers,
        freed,
        named: egresses().filter_map(|(_, it)| it.address).collect(),
        offered: offers.values().flatten().copied().collect(),
        statics: first_users(statics.filter_map(|(name, it)| Some((it.address?, name)))),
        nodes: first_users(nodes.flat_map(|(name, all)| all.iter().map(move |it| (*it, name)))),
        promised: HashMap::new(),
        vacancies: HashMap::new(),
    };
    Vec::from_iter(egresses().map(|(name, egress)| (name, egress, planner.step(name, egress))))
}

/// By name, so that a message does not depend on the order of a map.
fn first_users<'a>(uses: impl Iterator<Item = (IpAddr, &'a Name)>) -> HashMap<IpAddr, &'a Name> {
    let mut users = HashMap::new();
    for (address, name) in uses {
        let first = users.entry(address).or_insert(name);
        *first = name.min(first);
    }
    users
}

pub fn usage(standing: &Standing, pool: &Name) -> PoolStatus {
    let Ok(ranges) = standing.ranges(pool) else {
        return PoolStatus::new(0, 0);
    };
    let kept = ranges.spans().flat_map(|span| standing.keepers.range(span));
    let held = kept.filter(|(address, _)| standing.holder(**address).is_some());
    PoolStatus::new(ranges.size(), held.count())
}

struct Planner<'a> {
    standing: &'a Standing<'a>,
    offers: &'a Offers,
    freed: &'a Freed,
    /// In the spec of any Egress, rightly or not.
    named: HashSet<IpAddr>,
    offered: HashSet<IpAddr>,
    statics: HashMap<IpAddr, &'a Name>,
    nodes: HashMap<IpAddr, &'a Name>,
    /// Asked for by an older Egress, whose step is to get it.
    promised: HashMap<IpAddr, &'a Name>,
    vacancies: HashMap<&'a Name, Box<dyn Iterator<Item = IpAddr> + 'a>>,
}

impl<'a> Planner<'a> {
    fn step(&mut self, name: &'a Name, egress: &'a Egress) -> Step {
        let obstacle = self.standing.obstacle(name, egress);
        let wait = |obstacle: Option<Obstacle>| match egress.grant {
            Some(_) => Step::Disown,
            None => Step::Report(obstacle.map(Err)),
        };
        let Some(pool) = &egress.pool else {
            return wait(obstacle);
        };
        let grant = |address, automatic| Step::Grant { address, automatic };
        let Some(address) = egress.address else {
            return match obstacle {
                // A grant stays, so that a cleared address comes back with its pool.
                Some(obstacle) => Step::Report(Some(Err(obstacle))),
                None => match self.choose(name, egress, pool) {
                    Some(address) => grant(address, true),
                    None => wait(Some(Obstacle::PoolFull(pool.clone()))),
                },
            };
        };

        let holds = self.standing.holder(address) == Some(name);
        match egress.grant.as_ref().filter(|it| it.address == address) {
            Some(grant) => match obstacle {
                Some(Obstacle::Outside(..) | Obstacle::Taken(..)) if grant.automatic => {
                    Step::Withdraw
                }
                _ if !holds => Step::Disown,
                _ => Step::Report(Some(obstacle.map_or(Ok(address), Err))),
            },
            // Only its status says so. Who chose the address is not known.
            None if holds => grant(address, false),
            None => match obstacle.or_else(|| self.rival(name, address)) {
                Some(obstacle) => wait(Some(obstacle)),
                None => {
                    self.promised.insert(address, name);
                    grant(address, false)
                }
            },
        }
    }

    fn rival(&self, name: &Name, address: IpAddr) -> Option<Obstacle> {
        let keeper = self.standing.keepers.get(&address);
        let egress = (keeper.filter(|keeper| **keeper != name))
            .or(self.statics.get(&address))
            .or(self.promised.get(&address));
        let node = self.nodes.get(&address);
        (egress.map(|it| Obstacle::Taken(address, Name::clone(it))))
            .or(node.map(|it| Obstacle::OfNode(address, Name::clone(it))))
    }

    /// The address that it had, else the one that it was offered, else the pool's next.
    fn choose(&mut self, name: &Name, egress: &Egress, pool: &'a Name) -> Option<IpAddr> {
        let ranges = self.standing.ranges(pool).ok()?;
        let keepers = &self.standing.keepers;
        let mut former = egress.granted().into_iter().chain(egress.vouched);
        let former = former.find(|it| {
            keepers.get(it) == Some(&name) && ranges.contains(*it) && !self.statics.contains_key(it)
        });
        let is_free = |it: &IpAddr| {
            !(self.named.contains(it) || keepers.contains_key(it) || self.nodes.contains_key(it))
        };
        let mut offers = self.offers.get(name).into_iter().flatten().copied();
        former
            .or_else(|| offers.find(|it| ranges.contains(*it) && is_free(it)))
            .or_else(|| {
                let start = || Box::new(candidates(ranges, keepers, self.freed).fuse()) as _;
                let vacancies = self.vacancies.entry(pool).or_insert_with(start);
                vacancies.find(|it| is_free(it) && !self.offered.contains(it))
            })
    }
}
