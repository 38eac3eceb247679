//! Failover and random faults at every size, with figures.

use std::time::Duration;

use crate::network::Network;
use crate::seeds;
use crate::world::{SECOND, World};

fn median_and_maximum(mut times: Vec<Duration>) -> [Duration; 2] {
    times.sort_unstable();
    [times[times.len() / 2], times[times.len() - 1]]
}

/// Datagrams that a Node sends each second meanwhile: the mean, and the busiest Node's.
fn load(world: &mut World, during: impl FnOnce(&mut World)) -> [f64; 2] {
    world.sent.fill(0);
    let start = world.now;
    during(world);
    let mean = world.sent.iter().sum::<u64>() as f64 / world.sent.len() as f64;
    let busiest = *world.sent.iter().max().unwrap() as f64;
    [mean, busiest].map(|it| it / (world.now - start).as_secs_f64())
}

fn world(nodes: usize, seed: u64) -> World {
    World::new(nodes, nodes.max(20), seed)
}

/// Cuts the power of one owner after another, and brings each back.
fn failover(nodes: usize, cuts: u64) {
    let mut world = world(nodes, 0).ready();
    world.probes = 0;
    let [idle, busiest] = load(&mut world, |world| world.run(2 * SECOND));
    assert_eq!(world.probes, 0);
    let (addresses, mut gaps, mut spreads) = (world.addresses(), Vec::new(), Vec::new());
    for _ in seeds(cuts) {
        let pause = world.between(0..500);
        world.run(pause);
        let address = *world.random.choice(&addresses).unwrap();
        let owner = world.server(address).unwrap();
        let own = addresses
            .iter()
            .filter(|it| world.server(**it) == Some(owner));
        let own = Vec::from_iter(own.copied());
        world.takes = 0;
        world.power_off(owner);
        let gap = world.run_until(SECOND / 100, |world| {
            let unserved = own.iter().find(|it| world.server(**it).is_none());
            unserved.map_or(Ok(()), |it| Err(format!("{it} is not served")))
        });
        gaps.push(gap);
        spreads.push(gap + world.settle());
        world.start(owner);
        world.settle();
        assert_eq!((world.takes, world.overlaps), (2 * own.len() as u64, 0));
    }
    let (count, [median, maximum]) = (gaps.len(), median_and_maximum(gaps));
    let [_, spread] = median_and_maximum(spreads);
    println!(
        "{nodes} Nodes, {count} cuts: gap median {median:.2?}, maximum {maximum:.2?}; all know in {spread:.1?}; \
         idle datagrams/s per Node {idle:.0}, busiest {busiest:.0}"
    );
    assert!(median < SECOND && maximum < 2 * SECOND);
    assert!(idle < 30.0 && busiest < 100.0);
}

fn fault(world: &mut World, longest_pause: u64) {
    let nodes = world.nodes.len();
    let [node, other] = [(); 2].map(|()| world.random.usize(..nodes));
    match world.random.u8(..12) {
        0 => world.network.loss_percent = world.random.u8(..30),
        1 => world.network.deaf.extend([node]),
        2 => world.network.mute.extend([node]),
        3 => world
            .network
            .broken
            .extend((0..nodes).step_by(2).map(|to| (node, to))),
        4 => world.network.island = (node.min(other)..=node.max(other)).collect(),
        5 | 6 => {
            let time = world.between(0..longest_pause);
            world.pause(node, time);
        }
        7 => world.kill(node),
        8 => world.power_off(node),
        9 => world.start(node),
        10 => {
            world.nodes[node].cordoned ^= true;
            world.nodes[other].capacity = world.random.u8(..12);
            world.publish();
        }
        _ => world.network = Network::default(),
    }
}

/// `faults` at random moments within `seconds`. Then the network heals, and some Nodes stay off.
fn chaos(nodes: usize, runs: u64, faults: u64, seconds: u64) {
    let (mut times, mut mean, mut busiest) = (Vec::new(), 0f64, 0f64);
    for seed in seeds(runs) {
        let mut world = world(nodes, seed);
        world.network.loss_percent = 5;
        world.boot();
        let rates = load(&mut world, |world| {
            let end = world.now + SECOND * seconds as u32;
            for _ in 0..faults {
                let left = end.saturating_duration_since(world.now);
                fault(world, left.as_millis() as u64 + 1);
                let wait = world.between(0..2000 * seconds / faults);
                world.run(wait.min(left));
            }
            world.run(end - world.now);
            world.network = Network::default();
            for node in 0..nodes {
                match (world.agent(node).is_some(), node > 0 && world.random.bool()) {
                    (true, _) => {}
                    (false, true) => world.power_off(node),
                    (false, false) => world.start(node),
                }
            }
            // By then all have the last plan.
            world.run(SECOND / 2);
            times.push(SECOND / 2 + world.settle());
        });
        (mean, busiest) = (mean.max(rates[0]), busiest.max(rates[1]));
        world.takes = 0;
        world.run(if nodes > 100 { 2 * SECOND } else { 35 * SECOND });
        assert_eq!(
            (world.is_settled(), world.takes),
            (Ok(()), 0),
            "seed {seed}"
        );
    }
    let (count, [median, maximum]) = (times.len(), median_and_maximum(times));
    println!(
        "{nodes} Nodes, {count} runs of {faults} faults in {seconds} s: settled in median {median:.1?}, \
         maximum {maximum:.1?}; worst run's datagrams/s per Node {mean:.0}, busiest {busiest:.0}"
    );
    assert!(mean < 150.0);
}

#[test]
fn failover_takes_under_a_second_in_small_clusters() {
    failover(3, 20);
    failover(10, 20);
    failover(100, 5);
}

#[test]
fn failover_takes_under_a_second_at_a_thousand_nodes() {
    failover(1000, 1);
}

#[test]
fn random_faults_end_in_one_owner_per_address_in_small_clusters() {
    chaos(3, 30, 20, 60);
    chaos(10, 8, 20, 60);
    chaos(100, 1, 30, 30);
}

#[test]
fn random_faults_end_in_one_owner_per_address_at_a_thousand_nodes() {
    chaos(1000, 1, 30, 6);
}
