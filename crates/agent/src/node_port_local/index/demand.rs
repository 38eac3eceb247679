//! What the Services ask of one Pod, and what of that it cannot have.

use std::collections::BTreeSet;
use std::fmt;

use super::Shortage;
use crate::node_port_local::objects::{PodInfo, Selection, Target};

/// So that one Pod can neither take a Node's whole range, nor need a larger annotation than the API
/// server stores.
const MOST_TARGETS: usize = 256;
/// An Event's message has at most 1,024 characters.
const TARGETS_NAMED: usize = 8;

#[derive(Clone)]
pub struct Demand {
    /// The lowest ports, in order.
    pub targets: Vec<Target>,
    pub excess: Option<Lack>,
}

/// The ports of one Pod that have no port of the Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lack {
    first: Vec<Target>,
    pub count: usize,
    /// That of the first.
    pub shortage: Shortage,
}

impl Demand {
    pub fn of<'a>(pod: &PodInfo, selections: impl Iterator<Item = &'a Selection>) -> Self {
        let all: BTreeSet<_> = selections.flat_map(|it| it.targets(pod)).collect();
        let mut all = all.into_iter();
        let targets = all.by_ref().take(MOST_TARGETS).collect();
        let excess = all.map(|target| Lack::of(target, Shortage::TooMany));
        Self {
            targets,
            excess: excess.reduce(Lack::and),
        }
    }
}

impl Lack {
    pub fn of(target: Target, shortage: Shortage) -> Self {
        Self {
            first: vec![target],
            count: 1,
            shortage,
        }
    }

    pub fn and(mut self, other: Self) -> Self {
        self.first.extend(other.first);
        self.first.truncate(TARGETS_NAMED);
        self.count += other.count;
        self
    }
}

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NodePortLocal has no port of the Node for")?;
        for (place, target) in self.first.iter().enumerate() {
            let comma = if place == 0 { "" } else { "," };
            let Target {
                port,
                protocol,
                family,
            } = target;
            write!(f, "{comma} {port}/{protocol} over {family}")?;
        }
        if self.count > self.first.len() {
            write!(f, " and {} more", self.count - self.first.len())?;
        }
        match &self.shortage {
            Shortage::RangeFull(range) => {
                let (first, last) = (range.first(), range.last());
                write!(f, ": nodePortLocal.portRange {first}-{last} is full")
            }
            Shortage::CannotReserve(why) => write!(f, ": cannot reserve one: {why}"),
            Shortage::TooMany => write!(f, ": a Pod gets at most {MOST_TARGETS}"),
        }
    }
}
