//! The entries say what the rules say, and depend on the rows alone.

use super::probe::Decided;
use super::random::Random;
use super::*;
use crate::policy::prefix::Prefix;

#[test]
fn the_entries_give_the_verdict_of_a_scan_of_the_rules() {
    let (mut probed, mut decided) = (0, 0);
    for seed in 0..60 {
        let mut random = Random::new(seed);
        let mut node = Node::new(ROOMY, random.rows());
        for step in 0..6 {
            let probes = random.probes(100);
            node.assert_obeys(&probes, &format!("seed {seed}, step {step}"));
            probed += probes.len();
            decided += (probes.iter().map(|probe| probe.scan(&node.state.policy)))
                .filter(
                    |it| matches!(it, Decided::By { tiered, later } if tiered.or(*later).is_some()),
                )
                .count();
            assert_eq!(node.write(random.edits()), []);
        }
    }
    assert!(decided > probed / 5, "{decided} of {probed} met a rule");
}

#[test]
fn edits_leave_the_entries_that_a_fresh_start_makes_and_no_others() {
    for seed in 100..140 {
        let mut random = Random::new(seed);
        let mut node = Node::new(ROOMY, random.rows());
        for step in 0..15 {
            assert_eq!(node.write(random.edits()), []);
            node.assert_as_from_scratch(&format!("seed {seed}, step {step}"));
        }

        let rows = node.state.policy.clone();
        let members = rows.members.keys().map(|it| Update::Member(*it, None));
        let policies = rows.policies.keys().map(|it| Update::Policy(*it, None));
        let subjects = rows.subjects.keys().map(|it| Update::Subject(*it, None));
        assert_eq!(node.write(members.chain(policies).chain(subjects)), []);
        assert_eq!(node.tries().held(), Tries::default().held(), "seed {seed}");
    }
}

#[test]
fn the_prefixes_of_a_range_hold_each_of_its_ports_once_and_no_other() {
    for (first, last) in [(0, 65_535), (1, 65_534), (80, 80), (65_535, 65_535), (7, 9)] {
        let range = PortRange::new(first, last).unwrap();
        let prefixes: Vec<_> = Prefix::split(6, range).collect();
        assert!(prefixes.len() <= 30);
        for port in 0..=u16::MAX {
            let one = Prefix::split(6, PortRange::one(port)).next().unwrap();
            let holders = prefixes.iter().filter(|it| it.covers(one)).count();
            assert_eq!(holders, range.contains(port).into(), "{port} in {range:?}");
        }
    }
}

#[test]
fn a_block_is_in_the_groups_of_all_the_blocks_around_it() {
    let around = |length: u8| 100 + u64::from(length);
    let denied = (8..32).map(|length| deny(1, Some(around(length)), length.into()));
    let mut node = Node::new(ROOMY, [pod(1, 1), rules(1, denied)]);
    let from_each = |port| (0..25).map(move |bit| dial(1, 1 << bit >> 1, port));
    let probes: Vec<_> = (8..32).flat_map(from_each).collect();

    let mut lengths: Vec<u8> = (8..32).collect();
    Random::new(0).0.shuffle(&mut lengths);
    for length in lengths {
        assert_eq!(node.write([block(0, length, [around(length)])]), []);
        node.assert_obeys(&probes, &format!("after /{length}"));
    }
    node.assert_as_from_scratch("nested");
}
