//! What does not fit is isolated, costs the others nothing, and comes back when it fits.

use super::probe::Decided;
use super::random::Random;
use super::*;

fn failed(failures: &[Failure]) -> Vec<RowKey> {
    failures.iter().map(|failure| failure.row).collect()
}

fn subjects<const N: usize>(pods: [u8; N]) -> [RowKey; N] {
    pods.map(|pod| RowKey::Subject(link(pod)))
}

fn peers_of(pod: u8) -> u64 {
    100 + u64::from(pod)
}

/// The `number`th peer of a Pod.
fn peer(pod: u8, number: u32) -> u32 {
    u32::from(pod) << 16 | number
}

fn peers(pod: u8, count: u32) -> impl Iterator<Item = Update> {
    (0..count).map(move |number| host(peer(pod, number), [peers_of(pod)]))
}

/// A Pod with a policy and peers of its own, which need `entries` together.
fn tenant(number: u8, entries: u32) -> impl Iterator<Item = Update> {
    let id = number.into();
    let rows = [
        pod(number, id),
        rules(id, [deny(id, Some(peers_of(number)), 80)]),
    ];
    rows.into_iter().chain(peers(number, entries - 2))
}

#[test]
fn a_pod_whose_peers_outgrow_the_capacity_is_isolated_until_they_shrink() {
    let mut node = Node::new(100, tenant(1, 60).chain(tenant(2, 10)));
    assert_eq!(node.write(peers(2, 38)), []);
    assert_eq!(node.tries().entries(), 100);

    let failures = node.write(peers(2, 39));
    assert_eq!(failed(&failures), subjects([2]));
    assert_eq!(
        failures[0].error.to_string(),
        "its Ingress rules do not fit, so the Pod is isolated in that direction: at least 101 \
         entries are needed and ebpf.maxPolicyEntries is 100; raise it"
    );
    assert_eq!(node.tries().judge(&dial(2, 1, 81)), Decided::Isolated);
    let out = Probe {
        direction: Direction::Egress,
        ..dial(2, 1, 81)
    };
    node.assert_obeys(&[out, dial(1, peer(1, 0), 80), dial(1, 1, 80)], "others");
    assert_eq!(node.tries().entries(), 60);
    assert_eq!(node.write([]), failures);
    assert_eq!(node.resync(), subjects([2]));

    assert_eq!(node.write([no_host(peer(2, 0))]), []);
    node.assert_as_from_scratch("shrunk");
}

#[test]
fn a_pod_whose_ports_outgrow_the_capacity_is_isolated_until_they_shrink() {
    let ports = |count| rules(2, (0..count).map(|port| deny(2, None, port)));
    let mut node = Node::new(100, tenant(1, 60).chain([pod(2, 2), pod(3, 2), ports(10)]));
    assert_eq!(failed(&node.write([ports(40)])), subjects([2, 3]));
    assert_eq!(failed(&node.write([ports(5_000)])), subjects([2, 3]));
    assert_eq!(node.tries().entries(), 60);
    assert_eq!(node.write([ports(39)]), []);
    node.assert_as_from_scratch("shrunk");
}

#[test]
fn room_that_is_freed_elsewhere_admits_a_pod() {
    let mut node = Node::new(100, tenant(1, 60));
    assert_eq!(failed(&node.write(tenant(2, 43))), subjects([2]));
    for number in 0..2 {
        assert_eq!(
            failed(&node.write([no_host(peer(1, number))])),
            subjects([2])
        );
    }
    assert_eq!(node.write([no_host(peer(1, 2))]), []);
    node.assert_as_from_scratch("freed");
}

#[test]
fn of_those_that_grew_the_costliest_is_refused() {
    let mut node = Node::new(100, tenant(1, 50).chain(tenant(2, 10)).chain(tenant(3, 10)));
    let failures = node.write(peers(2, 38).chain(peers(3, 18)));
    assert_eq!(failed(&failures), subjects([2]));
}

#[test]
fn a_pod_that_changes_without_growing_is_kept_before_a_smaller_one_that_grows() {
    let mut node = Node::new(100, tenant(1, 80).chain(tenant(2, 10)));
    let swap = [no_host(peer(1, 0)), host(1, [peers_of(1)])];
    assert_eq!(failed(&node.write(peers(2, 30).chain(swap))), subjects([2]));
}

#[test]
fn after_a_restart_what_the_kernel_has_is_kept() {
    let mut node = Node::new(100, tenant(1, 80).chain(tenant(2, 10))).restarted();
    node.edit(peers(2, 30).chain(tenant(3, 25)));
    assert_eq!(node.resync(), subjects([2, 3]));

    node = node.restarted();
    node.edit(peers(1, 90));
    assert_eq!(node.resync(), subjects([2, 3]));
    node.assert_obeys(&[dial(1, peer(1, 89), 80)], "grown");
}

#[test]
fn a_refused_pod_splits_no_class_of_another_and_adds_no_block_to_it() {
    let mut node = Node::new(100, tenant(1, 60).chain([block(0, 8, [peers_of(1)])]));
    let before = node.tries().held();
    let own = |number: u32| 1_000 + u64::from(number);
    let hosts = (0..58).map(|number| host(peer(1, number), [peers_of(1), own(number)]));
    let blocks = (58..200).map(|number| block(number << 8, 24, [own(number)]));
    let denied = rules(2, (0..200).map(|number| deny(2, Some(own(number)), 80)));
    let failures = node.write(hosts.chain(blocks).chain([pod(2, 2), denied]));
    assert_eq!(failed(&failures), subjects([2]));

    let mut log = node.take_log();
    log.retain(|write| !matches!(write, Write::Counter(_)));
    // The second Pod's egress, which is open.
    assert!(matches!(log[..], [Write::Entry(..), Write::Commit(_)]));
    node.write([
        Update::Subject(link(2), None),
        Update::Policy(PolicyId(2), None),
    ]);
    assert_eq!(node.tries().held(), before);
}

#[test]
fn a_pod_that_is_still_too_big_is_not_tried_again() {
    let mut node = Node::new(100, tenant(1, 60));
    let failures = node.write(tenant(2, 70).chain(tenant(3, 200)));
    assert_eq!(failed(&failures), subjects([2, 3]));
    // The need in the error is that of the last try, and most of these change it.
    for update in tenant(4, 5).chain(peers(2, 72)).chain(peers(3, 202)) {
        assert_eq!(node.write([update]), failures);
    }
    assert_eq!(node.write([no_host(peer(1, 0)), pod(2, 2)]), failures);
    assert_eq!(node.write([Update::Subject(link(4), None)]), failures);
}

/// The need that the error gives.
fn needed(failures: &[Failure]) -> usize {
    let error = failures[0].error.to_string();
    let mut numbers = error.split(' ').filter_map(|word| word.parse().ok());
    numbers.next().unwrap()
}

#[test]
fn a_cross_product_is_abandoned_near_the_capacity() {
    let own = |number: u16| 100 + u64::from(number);
    let hosts = (0..2_000).map(|number| host(number.into(), [5, own(number)]));
    let both = |port| {
        [
            deny(1, Some(5), port),
            deny(1, Some(own(port)), 10_000 + port),
        ]
    };
    let classes_by_ports = hosts.chain([rules(1, (0..2_000).flat_map(both))]);

    let from_port = |port| Rule {
        traffic: [tcp(PortRange::ALL, PortRange::one(port))].into(),
        rank: Rank::Isolation,
        ..deny(1, None, port)
    };
    let both = |port| [from_port(port), deny(1, None, 10_000 + port)];
    let sources_by_ports = rules(1, (0..2_000).flat_map(both));

    for rows in [classes_by_ports.collect(), vec![sources_by_ports]] {
        let mut node = Node::new(5_000, [pod(1, 1)]);
        let failures = node.write(rows);
        assert!((5_001..20_000).contains(&needed(&failures)), "{failures:?}");
        assert_eq!(node.tries().entries(), 0);
    }
}

#[test]
fn rules_that_take_millions_of_steps_to_make_a_few_entries_are_refused() {
    let thirty_prefixes = tcp(PortRange::new(1, 65_534).unwrap(), PortRange::ALL);
    let repeated = |times| {
        let rule = Rule {
            traffic: vec![thirty_prefixes.clone(); times].into(),
            ..deny(1, None, 1)
        };
        rules(1, [rule])
    };
    let mut node = Node::new(100, [pod(1, 1), repeated(1_000)]);
    assert_eq!(node.tries().entries(), 31);
    assert_eq!(failed(&node.write([repeated(200_000)])), subjects([1]));
}

#[test]
fn under_random_edits_a_pod_is_refused_only_if_it_does_not_fit_and_the_others_obey() {
    let (mut refusals, mut recoveries) = (0, 0);
    for seed in 600..640 {
        let mut random = Random::new(seed);
        let capacity = random.0.u32(10..120);
        let mut node = Node::new(capacity, random.rows());
        let mut last = Vec::new();
        for step in 0..20 {
            let context = format!("seed {seed}, step {step}");
            let refused = failed(&node.write(random.edits()));
            let entries = node.tries().entries();
            assert!(entries <= capacity as usize, "{context}");
            assert_eq!(node.policies.table_use().entries as usize, entries);
            for probe in random.probes(20) {
                let is_excused = refused.contains(&RowKey::Subject(probe.link))
                    && node.tries().judge(&probe) == Decided::Isolated;
                if !is_excused {
                    node.assert_obeys(&[probe], &context);
                }
            }

            // A new agent keeps what is installed and tries all the rest afresh.
            let mut restarted = node.restarted();
            assert_eq!(restarted.resync(), refused, "{context}");
            assert_eq!(restarted.take_log().len(), 0, "{context}");
            refusals += refused.len();
            recoveries += usize::from(refused.is_empty() && !last.is_empty());
            last = refused;
        }
    }
    assert!(
        refusals > 100 && recoveries > 20,
        "{refusals}, {recoveries}"
    );
}
