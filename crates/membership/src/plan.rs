//! Which Nodes may hold which addresses, and the hash ring that orders them.
//!
//! Agents of different releases must agree, so the hashes here are part of the protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use seine_model::{DualStack, Family};
use serde::{Deserialize, Serialize};

/// Of each Node on the ring. Shares then differ by about a tenth.
const POINTS: u64 = 128;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// Where it gossips. It holds pool addresses only of these families.
    pub addresses: DualStack<IpAddr>,
    pub cordoned: bool,
    /// The most addresses that it holds, of all pools together.
    pub capacity: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    /// The names of the Nodes that it selects.
    pub nodes: BTreeSet<String>,
    /// Those in use, with when their Egress was created. Where room is short, the older come first.
    pub addresses: BTreeMap<IpAddr, i64>,
}

/// The hash of a Node's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(pub u64);

/// A position in [`Plan::members`].
pub type Index = usize;

#[derive(Debug)]
pub struct Member {
    pub id: NodeId,
    pub name: String,
    pub node: Node,
}

#[derive(Debug)]
pub struct Slot {
    pub address: IpAddr,
    /// In order: the selected Nodes that have the address's family.
    pub candidates: Arc<[Index]>,
    /// Its owner while all Nodes are alive.
    pub home: Option<Index>,
    /// Its place on the ring.
    start: usize,
}

/// What every agent derives from the cluster's objects. Cheap to clone.
#[derive(Clone, Debug, Default)]
pub struct Plan(Arc<Tables>);

#[derive(Debug, Default)]
struct Tables {
    members: Vec<Member>,
    by_id: BTreeMap<NodeId, Index>,
    /// A pool's ring is this one without the Nodes that the pool does not select.
    ring: Vec<(u64, Index)>,
    slots: Vec<Slot>,
    by_address: BTreeMap<IpAddr, usize>,
}

impl NodeId {
    pub fn of(name: &str) -> Self {
        Self(hash(name.as_bytes()))
    }
}

/// SplitMix64's output function.
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

fn hash(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |sum, byte| mix(sum ^ u64::from(*byte)))
}

impl Plan {
    /// An address that is in two pools counts for the first.
    pub fn new(nodes: BTreeMap<String, Node>, pools: Vec<Pool>) -> Self {
        let members = Vec::from_iter(nodes.into_iter().map(|(name, node)| Member {
            id: NodeId::of(&name),
            name,
            node,
        }));
        let mut wanted = BTreeMap::new();
        let mut on_ring = BTreeSet::<Index>::new();
        for pool in &pools {
            let index = |name| members.binary_search_by(|it| it.name.cmp(name)).ok();
            for family in Family::ALL {
                let has_family = |it: &Index| members[*it].node.addresses.get(family).is_some();
                let candidates = pool.nodes.iter().filter_map(index).filter(has_family);
                let candidates = Arc::<[Index]>::from_iter(candidates);
                on_ring.extend(candidates.iter());
                for (&address, &created) in &pool.addresses {
                    if Family::of(address) == family {
                        wanted
                            .entry(address)
                            .or_insert((created, candidates.clone()));
                    }
                }
            }
        }
        let points = |index: Index| {
            let NodeId(id) = members[index].id;
            (0..POINTS).map(move |point| (mix(id.wrapping_add(point)), index))
        };
        let mut ring = Vec::from_iter(on_ring.into_iter().flat_map(points));
        ring.sort_unstable();

        let mut tables = Tables {
            by_id: members.iter().map(|it| it.id).zip(0..).collect(),
            members,
            ring,
            ..Tables::default()
        };
        let mut wanted = Vec::from_iter(wanted);
        wanted.sort_by_key(|(_, (created, _))| *created);
        let mut load = vec![0; tables.members.len()];
        for (address, (_, candidates)) in wanted {
            tables.add(address, candidates, &mut load);
        }
        Self(Arc::new(tables))
    }

    /// By name.
    pub(crate) fn members(&self) -> &[Member] {
        &self.0.members
    }

    pub(crate) fn index(&self, id: NodeId) -> Option<Index> {
        self.0.by_id.get(&id).copied()
    }

    /// The oldest first.
    pub(crate) fn slots(&self) -> &[Slot] {
        &self.0.slots
    }

    /// Its position in [`Self::slots`].
    pub(crate) fn position(&self, address: IpAddr) -> Option<usize> {
        self.0.by_address.get(&address).copied()
    }

    /// The first Node along the ring that is `fit` and has room, and if possible is not cordoned.
    pub(crate) fn choose(
        &self,
        slot: &Slot,
        load: &[u8],
        fit: impl Fn(Index) -> bool,
    ) -> Option<Index> {
        self.0.choose(slot, load, fit)
    }
}

impl Tables {
    fn add(&mut self, address: IpAddr, candidates: Arc<[Index]>, load: &mut [u8]) {
        let point = match address {
            IpAddr::V4(ip) => hash(&ip.octets()),
            IpAddr::V6(ip) => hash(&ip.octets()),
        };
        let mut slot = Slot {
            address,
            candidates,
            home: None,
            start: self.ring.partition_point(|(at, _)| *at < point),
        };
        slot.home = self.choose(&slot, load, |_| true);
        if let Some(home) = slot.home {
            load[home] += 1;
        }
        self.by_address.insert(address, self.slots.len());
        self.slots.push(slot);
    }

    fn choose(&self, slot: &Slot, load: &[u8], fit: impl Fn(Index) -> bool) -> Option<Index> {
        [false, true].into_iter().find_map(|cordoned| {
            let suits = |index: &Index| {
                let node = &self.members[*index].node;
                node.cordoned == cordoned && load[*index] < node.capacity && fit(*index)
            };
            // The ring is far longer than this list, so it is not walked in vain.
            slot.candidates.iter().find(|it| suits(it))?;
            let (before, after) = self.ring.split_at(slot.start);
            let mut walk = after.iter().chain(before).map(|(_, index)| *index);
            walk.find(|it| suits(it) && slot.candidates.binary_search(it).is_ok())
        })
    }
}
