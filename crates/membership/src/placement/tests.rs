use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use super::*;
use crate::{Node, Pool};

struct Cluster {
    nodes: BTreeMap<String, Node>,
    pool: Pool,
    health: BTreeMap<String, Health>,
}

fn name(index: usize) -> String {
    format!("node{index}")
}

impl Cluster {
    fn new(nodes: usize, addresses: u32) -> Self {
        let node = Node {
            addresses: [IpAddr::from([198, 18, 0, 1])].into_iter().collect(),
            cordoned: false,
            capacity: 255,
        };
        let address = |it: u32| (Ipv4Addr::from_bits(0xc613_0000 + it).into(), it.into());
        Self {
            nodes: (0..nodes).map(|it| (name(it), node.clone())).collect(),
            pool: Pool {
                nodes: (0..nodes).map(name).collect(),
                addresses: (0..addresses).map(address).collect(),
            },
            health: BTreeMap::new(),
        }
    }

    fn node(&mut self, index: usize) -> &mut Node {
        self.nodes.get_mut(&name(index)).unwrap()
    }

    fn placement(&self) -> Placement {
        let health = |name| self.health.get(name).copied().unwrap_or_default();
        let plan = Plan::new(self.nodes.clone(), vec![self.pool.clone()]);
        Placement::new(plan, self.nodes.keys().map(health).collect())
    }

    /// The oldest address first.
    fn owners(&self) -> Vec<Result<String, NoOwner>> {
        let Placement { plan, owners, .. } = self.placement();
        let name = |index: Index| plan.members()[index].name.clone();
        owners.into_iter().map(|owner| owner.map(name)).collect()
    }

    fn share(&self, index: usize) -> usize {
        let owner = Ok(name(index));
        self.owners().iter().filter(|it| **it == owner).count()
    }
}

#[test]
fn addresses_spread_evenly() {
    let cluster = Cluster::new(10, 1500);
    for share in (0..10).map(|index| cluster.share(index)) {
        assert!((110..=190).contains(&share), "{share}");
    }
}

/// Agents of two releases run side by side during an upgrade.
#[test]
fn the_ring_is_the_same_in_every_release() {
    let owners = Cluster::new(5, 12).placement().owners;
    assert_eq!(owners, [4, 2, 2, 0, 3, 0, 4, 1, 4, 2, 3, 2].map(Ok));
}

#[test]
fn a_node_that_leaves_in_any_way_moves_only_its_own_and_each_to_its_successor() {
    let ways: [fn(&mut Cluster, usize); 6] = [
        |cluster, it| assert!(cluster.nodes.remove(&name(it)).is_some()),
        |cluster, it| assert!(cluster.pool.nodes.remove(&name(it))),
        |cluster, it| cluster.node(it).cordoned = true,
        |cluster, it| cluster.node(it).capacity = 0,
        |cluster, it| cluster.health.extend([(name(it), Health::Gone)]),
        |cluster, it| cluster.health.extend([(name(it), Health::Lapsed)]),
    ];
    for (leaver, leave) in ways.into_iter().enumerate() {
        let mut cluster = Cluster::new(8, 400);
        let before = cluster.placement();
        leave(&mut cluster, leaver);
        let slots = before.plan.slots().iter().zip(&before.owners);
        let expected = slots.map(|(slot, owner)| match owner.unwrap() {
            owner if owner == leaver => Ok(name(before.successor(slot, &[owner]).unwrap())),
            owner => Ok(name(owner)),
        });
        assert_eq!(cluster.owners(), Vec::from_iter(expected));
    }
}

#[test]
fn limits_hold_and_a_death_displaces_nothing() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut cluster = Cluster::new(5, random.u32(1..30));
        for index in 0..5 {
            cluster.node(index).capacity = random.u8(..8);
            cluster.node(index).cordoned = random.bool();
        }
        let before = cluster.owners();
        let room: usize = cluster
            .nodes
            .values()
            .map(|it| usize::from(it.capacity))
            .sum();
        for (age, owner) in before.iter().enumerate() {
            assert_eq!(owner.is_ok(), age < room, "seed {seed}");
        }
        cluster.health.insert(name(0), Health::Gone);
        for (before, after) in before.iter().zip(cluster.owners()) {
            assert_eq!(*before != after, *before == Ok(name(0)), "seed {seed}");
        }
        for index in 0..5 {
            assert!(cluster.share(index) <= cluster.node(index).capacity.into());
        }
    }
}

#[test]
fn a_cordoned_node_is_better_than_a_lapsed_one_and_that_is_better_than_none() {
    let mut cluster = Cluster::new(2, 10);
    cluster.node(0).cordoned = true;
    cluster.health.insert(name(1), Health::Lapsed);
    assert_eq!(cluster.share(0), 10);
    cluster.health.insert(name(0), Health::Gone);
    assert_eq!(cluster.share(1), 10);
}

#[test]
fn an_address_without_an_owner_has_a_reason() {
    let mut cluster = Cluster::new(1, 1);
    cluster.node(0).capacity = 0;
    assert_eq!(cluster.owners(), [Err(NoOwner::AllFull)]);
    cluster.health.insert(name(0), Health::Gone);
    assert_eq!(cluster.owners(), [Err(NoOwner::NoneAlive)]);
    cluster.node(0).addresses = [IpAddr::from([1u8; 16])].into_iter().collect();
    assert_eq!(cluster.owners(), [Err(NoOwner::NoneSelected)]);
}

#[test]
fn each_owner_has_two_watchers_however_many_addresses_it_has() {
    let placement = Cluster::new(20, 3000).placement();
    let mut watched = Vec::from_iter((0..20).flat_map(|it| placement.watched_by(it)));
    watched.sort_unstable();
    assert_eq!(watched, Vec::from_iter((0..20).flat_map(|it| [it; 2])));
}
