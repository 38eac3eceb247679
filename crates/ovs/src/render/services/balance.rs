//! The select groups that spread connections over a list of endpoints.
//!
//! `dp_hash` lets one cached flow serve many connections, but deals out 256 hash values at most, and
//! nested groups would all see the same value. So it is even for short lists only. The others use
//! `hash`, which costs each connection an upcall. That is even only among buckets of equal weight.

use std::iter;
use std::net::SocketAddr;

use super::Error;
use super::layout::{FRONTENDS, HASHED, PICKED};
use super::numbers::{Number, digest};
use crate::openflow::{Action, Bucket, Group, GroupId, Selection};
use crate::pipeline::reg;
use crate::render::{Owner, Part, Topic};

/// The most endpoints for `dp_hash`. Each then has 16 hash values or more, or all have equally many.
const SHORT: usize = 16;
/// The fewest hash values that Open vSwitch gives a group.
const FEWEST_VALUES: usize = 16;
/// The most endpoints in a group. A bucket takes up to 88 bytes of a message's 65,535.
const LEAF: usize = 512;
const MOST_LEAVES: usize = 512;
/// A root has a leaf in as many buckets as the leaf's size deserves: about so many, within a total.
const BUCKETS_PER_LEAF: usize = 64;
const ROOT: usize = 1024;

/// A group's id is a row's number, one bit for its list, and these. The root or only group has zero.
const PLACE_BITS: u32 = 10;
pub const HASHER: GroupId = GroupId(Number::COUNT << (1 + PLACE_BITS));

const IN_DATAPATH: Selection = Selection::InDatapath { seed: 0 };

pub struct Balancer {
    /// They load an endpoint, and go on to [`PICKED`].
    pub actions: Vec<Action>,
    pub groups: Vec<Group>,
}

impl Balancer {
    /// There is at least one endpoint. `cached` allows a choice that cached flows repeat.
    pub fn new(
        row: Number,
        local: bool,
        endpoints: &[SocketAddr],
        cached: bool,
    ) -> Result<Self, Error> {
        let root = GroupId((row.get() << 1 | u32::from(local)) << PLACE_BITS);
        let groups = match endpoints {
            [only] => {
                let (actions, groups) = (pick(*only), Vec::new());
                return Ok(Self { actions, groups });
            }
            _ if cached && endpoints.len() <= SHORT => vec![short(root, endpoints)],
            _ if endpoints.len() <= LEAF => vec![leaf(root, endpoints)],
            _ => tree(root, endpoints)?,
        };
        let actions = vec![Action::Group(root)];
        Ok(Self { actions, groups })
    }

    pub fn needs_hash(&self) -> bool {
        self.groups.iter().any(|it| it.selection == IN_DATAPATH)
    }
}

/// Has the datapath hash the packet, and looks its frontend up again.
///
/// The first `dp_hash` group that a packet meets recirculates it. If that were the row's own, a
/// cached flow could lead to a group that has been deleted, or past a check that has been added.
/// This one is never deleted.
pub fn hasher() -> (Owner, Option<Part>) {
    let actions = vec![Action::set(HASHED, true), FRONTENDS.call()];
    let group = Group {
        id: HASHER,
        selection: IN_DATAPATH,
        buckets: vec![Bucket { weight: 1, actions }],
    };
    let part = Part {
        groups: vec![group],
        ..Part::default()
    };
    (Owner::Piece(Topic::Services, 0), Some(part))
}

fn pick(endpoint: SocketAddr) -> Vec<Action> {
    vec![
        Action::set_address(reg::SERVER, endpoint.ip()),
        Action::set(reg::SERVER_PORT, endpoint.port()),
        PICKED.call(),
    ]
}

/// Each weight is a count of hash values. Open vSwitch uses just enough values for the lightest
/// bucket to have one, so a bucket of weight 1 is split off to get them all.
fn short(id: GroupId, endpoints: &[SocketAddr]) -> Group {
    let count = endpoints.len();
    let values = match count.is_power_of_two() {
        true => count,
        false => (count * FEWEST_VALUES).next_power_of_two(),
    };
    let bucket = |(index, endpoint): (usize, &SocketAddr)| Bucket {
        weight: (values / count + usize::from(index < values % count)) as u16,
        actions: pick(*endpoint),
    };
    let mut buckets = Vec::from_iter(endpoints.iter().enumerate().map(bucket));
    if let Some(first) = buckets.first_mut().filter(|first| first.weight > 1) {
        first.weight -= 1;
        let actions = first.actions.clone();
        buckets.push(Bucket { weight: 1, actions });
    }
    Group {
        id,
        selection: IN_DATAPATH,
        buckets,
    }
}

fn leaf(id: GroupId, endpoints: &[SocketAddr]) -> Group {
    in_daemon(id, 0, endpoints.iter().copied().map(pick))
}

fn in_daemon(id: GroupId, seed: u32, choices: impl Iterator<Item = Vec<Action>>) -> Group {
    let bucket = |actions| Bucket { weight: 1, actions };
    Group {
        id,
        selection: Selection::InDaemon { seed },
        buckets: choices.map(bucket).collect(),
    }
}

/// An endpoint's digest says which leaf has it, so that it comes and goes without moving the others.
fn tree(root: GroupId, endpoints: &[SocketAddr]) -> Result<Vec<Group>, Error> {
    let digests = Vec::from_iter(endpoints.iter().map(digest));
    let deal = |count: usize| {
        let mut leaves = vec![Vec::new(); count];
        for (endpoint, digest) in endpoints.iter().zip(&digests) {
            leaves[(digest % count as u64) as usize].push(*endpoint);
        }
        leaves
    };
    let leaves = (1..=MOST_LEAVES.ilog2())
        .map(|bits| deal(1 << bits))
        .find(|leaves| leaves.iter().all(|leaf| leaf.len() <= LEAF))
        .ok_or(Error::TooManyEndpoints(endpoints.len()))?;

    let total = ROOT.min(leaves.len() * BUCKETS_PER_LEAF);
    let (mut groups, mut choices) = (Vec::new(), Vec::new());
    for (place, members) in (1..).zip(&leaves).filter(|(_, it)| !it.is_empty()) {
        let id = GroupId(root.0 + place);
        let share = (members.len() * total + endpoints.len() / 2) / endpoints.len();
        choices.extend(iter::repeat_n(vec![Action::Group(id)], share.max(1)));
        groups.push(leaf(id, members));
    }
    groups.push(in_daemon(root, 1, choices.into_iter()));
    Ok(groups)
}
