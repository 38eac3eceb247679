//! What membership promises, one fault at a time.

use std::net::IpAddr;
use std::time::Duration;

use seine_membership::{KEY_GRACE, LEASE, Local, MemberState};

use crate::network::Network;
use crate::seeds;
use crate::world::{SECOND, World, key, mac, name};

/// Settled clusters of three, each with one of its addresses and that address's owner.
fn clusters(count: u64) -> impl Iterator<Item = (World, IpAddr, usize)> {
    seeds(count).map(|seed| {
        let mut world = World::new(3, 8, seed).ready();
        let phase = world.between(0..5000);
        world.run(phase);
        let address = world.addresses()[0];
        let owner = world.server(address).unwrap();
        (world, address, owner)
    })
}

fn state(world: &World, viewer: usize, node: usize) -> MemberState {
    world.agent(viewer).unwrap().members().nth(node).unwrap().1
}

/// The longest time without a server, until `node` is that.
fn gap_until_served_by(
    world: &mut World,
    address: IpAddr,
    node: impl Fn(usize) -> bool,
) -> Duration {
    let (start, mut served) = (world.now, world.now);
    let mut longest = Duration::ZERO;
    loop {
        assert!(world.now < start + 2 * LEASE, "seed {}", world.seed);
        world.run(SECOND / 100);
        if let Some(server) = world.server(address) {
            (longest, served) = (longest.max(world.now - served), world.now);
            if node(server) {
                return longest;
            }
        }
    }
}

#[track_caller]
fn nothing_has_moved(world: &mut World) {
    world.settle();
    assert_eq!(world.takes, 0, "seed {}", world.seed);
}

#[test]
fn a_silent_agents_node_keeps_its_addresses_until_they_lapse() {
    for (mut world, address, owner) in clusters(10) {
        world.pause(owner, 45 * SECOND);
        world.run(10 * SECOND);
        assert_eq!(state(&world, (owner + 1) % 3, owner), MemberState::Silent);
        world.run(13 * SECOND);
        assert_eq!(state(&world, (owner + 1) % 3, owner), MemberState::Lapsed);
        assert_eq!((world.server(address), world.takes), (Some(owner), 0));
        assert!(gap_until_served_by(&mut world, address, |it| it != owner) < SECOND);
        assert!(gap_until_served_by(&mut world, address, |it| it == owner) < SECOND / 5);
        world.settle();
        assert_eq!(world.overlaps, 0);
    }
}

#[test]
fn two_nodes_never_hold_an_address_whenever_its_owner_wakes_or_restarts() {
    for (mut world, _, owner) in clusters(60) {
        let time = world.between(18_000..36_000);
        world.pause(owner, time);
        world.run(time - SECOND / 1000);
        if world.random.bool() {
            world.start(owner);
        }
        world.run(10 * SECOND);
        world.settle();
        assert_eq!(world.overlaps, 0, "seed {}", world.seed);
    }
}

#[test]
fn nothing_moves_when_agents_restart_in_turn_or_together() {
    for (mut world, ..) in clusters(10) {
        for nodes in [0..1, 1..2, 2..3, 0..3] {
            nodes.clone().for_each(|node| world.kill(node));
            let time = world.between(0..20_000);
            world.run(time);
            nodes.for_each(|node| world.start(node));
            world.run(3 * SECOND);
        }
        world.run(LEASE);
        nothing_has_moved(&mut world);
    }
}

#[test]
fn nothing_moves_when_agents_starve_and_the_link_loses_packets() {
    for (mut world, ..) in clusters(4) {
        world.network.loss_percent = 5;
        for _ in 0..60 {
            for node in 0..3 {
                let time = world.between(0..4800);
                world.pause(node, time);
            }
            world.run(5 * SECOND);
        }
        nothing_has_moved(&mut world);
    }
}

#[test]
fn nothing_moves_when_only_the_path_from_one_node_to_another_breaks() {
    for (mut world, _, owner) in clusters(6) {
        world.network.broken.insert((owner, (owner + 1) % 3));
        world.run(2 * LEASE);
        nothing_has_moved(&mut world);
    }
}

#[test]
fn nothing_moves_when_a_firewall_blocks_the_port() {
    for (mut world, ..) in clusters(4) {
        world.network.blocks_udp = true;
        world.run(3 * LEASE);
        world.network = Network::default();
        nothing_has_moved(&mut world);
    }
}

#[test]
fn without_gossip_a_new_or_orphaned_address_still_gets_one_holder() {
    for (mut world, address, owner) in clusters(20) {
        world.network.blocks_udp = true;
        world.run(LEASE);
        let new = IpAddr::from([198, 19, 255, 1]);
        world.pool.addresses.insert(new, 100);
        world.publish();
        world.run(5 * SECOND);
        assert_eq!(world.holders(new), [world.server(new).unwrap()]);
        world.power_off(owner);
        world.run(5 * SECOND);
        assert_eq!(world.holders(address), [world.server(address).unwrap()]);
    }
}

#[test]
fn an_isolated_node_that_returns_without_its_agent_loses_its_addresses() {
    for (mut world, _, owner) in clusters(3) {
        world.network.island.insert(owner);
        world.run(10 * SECOND);
        world.kill(owner);
        world.network = Network::default();
        world.run(LEASE + 4 * SECOND);
        for address in world.addresses() {
            assert_eq!(world.holders(address), [world.server(address).unwrap()]);
        }
    }
}

#[test]
fn an_isolated_node_rejoins_and_each_owner_announces_again() {
    for (mut world, address, owner) in clusters(10) {
        let before = world.learnt.clone();
        world.network.island.insert(owner);
        world.run(LEASE + 15 * SECOND);
        assert_eq!(state(&world, owner, (owner + 1) % 3), MemberState::Gone);
        assert_eq!(world.holders(address).len(), 2);
        world.learnt.clear();
        world.network = Network::default();
        assert!(world.settle() < 5 * SECOND);
        assert_eq!(world.learnt, before);
    }
}

#[test]
fn the_return_of_an_isolated_node_moves_only_its_own_addresses() {
    for seed in seeds(3) {
        let mut world = World::new(20, 60, seed).ready();
        world.network.island.insert(0);
        world.run(LEASE);
        (world.network, world.takes) = (Network::default(), 0);
        nothing_has_moved(&mut world);
    }
}

#[test]
fn an_owner_that_dies_with_its_successor_is_replaced() {
    for seed in seeds(10) {
        let mut world = World::new(10, 1, seed).ready();
        let address = world.addresses()[0];
        let owner = world.server(address).unwrap();
        world.power_off(owner);
        world.settle();
        let successor = world.server(address).unwrap();
        world.start(owner);
        world.settle();
        world.power_off(owner);
        world.power_off(successor);
        assert!(gap_until_served_by(&mut world, address, |_| true) < 3 * SECOND);
    }
}

#[test]
fn a_planned_move_is_quick_and_waits_for_the_new_owner() {
    for (mut world, address, owner) in clusters(10) {
        world.nodes[owner].cordoned = true;
        world.publish();
        assert!(gap_until_served_by(&mut world, address, |it| it != owner) < SECOND / 5);
        world.settle();

        world.pause(owner, 10 * SECOND);
        world.nodes[owner].cordoned = false;
        world.publish();
        assert!(gap_until_served_by(&mut world, address, |it| it == owner) < SECOND / 5);
        world.settle();
        assert_eq!(world.overlaps, 0);
    }
}

#[test]
fn a_node_that_is_no_longer_selected_lets_go_though_nobody_accepts() {
    for (mut world, address, owner) in clusters(2) {
        (1..3).for_each(|it| world.kill((owner + it) % 3));
        world.pool.nodes.remove(&name(owner));
        world.publish();
        world.run(6 * SECOND);
        assert_eq!(world.holders(address), [0; 0]);
    }
}

#[test]
fn an_address_has_a_lifetime_only_while_another_node_could_take_it() {
    for (mut world, address, owner) in clusters(3) {
        let expires = |world: &mut World| {
            world.run(5 * SECOND);
            world.lease(address, owner).unwrap().until.is_some()
        };
        let [second, third] = [1, 2].map(|it| (owner + it) % 3);
        world.pool.nodes.remove(&name(third));
        world.publish();
        assert!(expires(&mut world));
        world.power_off(second);
        assert!(!expires(&mut world));
        world.start(second);
        assert!(expires(&mut world));
        world.pool.nodes.remove(&name(second));
        world.publish();
        assert!(!expires(&mut world));
        world.kill(owner);
        world.run(2 * LEASE);
        assert_eq!(world.server(address), Some(owner));
    }
}

#[test]
fn an_address_that_another_host_has_is_reported_and_not_taken() {
    let mut world = World::new(2, 1, 0);
    let address = world.addresses()[0];
    world.pool.nodes.remove(&name(1));
    world.boot();
    world.kill(1);
    world.power_off(0);
    world.plant(address, 1, true);
    world.start(0);
    world.run(5 * SECOND);
    let local = world.agent(0).unwrap().ownership(address).unwrap().local;
    assert_eq!(
        (local, world.holders(address)),
        (Local::Blocked(mac(1)), vec![1])
    );
    world.plant(address, 1, false);
    world.run(SECOND);
    assert_eq!(world.server(address), Some(0));
}

#[test]
fn a_node_on_another_subnet_is_never_found_gone_and_lapses() {
    let mut world = World::new(3, 8, 0);
    world.subnet = "192.0.2.0/24";
    let mut world = world.ready();
    let address = world.addresses()[0];
    let owner = world.server(address).unwrap();
    world.power_off(owner);
    assert!(gap_until_served_by(&mut world, address, |_| true) < 23 * SECOND);
    world.run(LEASE);
    assert_eq!(state(&world, (owner + 1) % 3, owner), MemberState::Lapsed);
}

#[test]
fn a_key_is_replaced_without_a_partition_and_is_then_refused() {
    let stays_settled = |world: &mut World, time: Duration| {
        for _ in 0..time.as_secs() {
            world.run(SECOND);
            assert_eq!(world.is_settled(), Ok(()));
        }
    };
    let mut world = World::new(3, 8, 0).ready();
    world.keys = key("b");
    (0..2).for_each(|node| world.give_keys(node, key("b")));
    stays_settled(&mut world, LEASE);
    world.start(0);
    stays_settled(&mut world, LEASE);
    world.give_keys(2, key("b"));
    stays_settled(&mut world, KEY_GRACE + LEASE);
    assert_eq!(world.takes, 0);

    world.give_keys(2, key("a"));
    world.run(KEY_GRACE + LEASE);
    assert_eq!(state(&world, 0, 2), MemberState::Lapsed);
}

#[test]
fn whoever_has_the_key_can_speak_as_another_agent() {
    for (mut world, address, owner) in clusters(2) {
        let viewer = (owner + 1) % 3;
        world.power_off(owner);
        world.settle();
        for (letter, is_believed) in [("b", false), ("a", true)] {
            world.forget_keys(owner);
            world.keys = key(letter);
            world.start(owner);
            world.run(LEASE);
            let is_alive = state(&world, viewer, owner) == MemberState::Alive;
            assert_eq!(is_alive, is_believed);
        }
        world.settle();
        assert_eq!(world.server(address), Some(owner));
    }
}

#[test]
fn without_a_key_an_agent_takes_nothing_and_judges_nobody() {
    let mut world = World::new(3, 8, 0);
    world.keys.clear();
    world.boot();
    world.run(LEASE);
    assert_eq!((world.takes, state(&world, 0, 1)), (0, MemberState::Alive));
    (0..3).for_each(|node| world.give_keys(node, key("a")));
    world.settle();
}

#[test]
fn a_seed_decides_everything() {
    let run = || {
        let mut world = World::new(5, 8, 7).ready();
        world.network.loss_percent = 30;
        world.run(LEASE);
        (world.sent, world.probes, world.learnt)
    };
    assert_eq!(run(), run());
}
