//! Policy is the old one or the new one, whole, after every write and wherever an agent stops.

use super::probe::Decided;
use super::random::Random;
use super::*;
use crate::policy::store::Store;
use crate::skeleton::types::{policy_entry, policy_key, port_key};

fn verdicts(tries: &Tries, probes: &[Probe]) -> Vec<Decided> {
    probes.iter().map(|probe| tries.judge(probe)).collect()
}

/// Replays the node's writes on `tries`. Up to the commit the verdicts must be those that `tries`
/// gave at first, and from then on those of the node's rows.
#[track_caller]
fn assert_atomic(mut tries: Tries, node: &mut Node, probes: &[Probe], context: &str) {
    tries.writes_left = usize::MAX;
    let mut expected = verdicts(&tries, probes);
    let mut commits = 0;
    for write in node.take_log() {
        if let Write::Commit(_) = write {
            commits += 1;
            expected = Vec::from_iter(probes.iter().map(|it| it.scan(&node.state.policy)));
        }
        tries.write(write).unwrap();
        assert_eq!(verdicts(&tries, probes), expected, "{context}: {write:?}");
    }
    assert!(commits <= 1, "{context}");
}

#[test]
fn every_write_leaves_the_old_verdicts_until_the_commit_and_the_new_after_it() {
    for seed in 200..215 {
        let mut random = Random::new(seed);
        let mut node = Node::new(ROOMY, random.rows());
        for step in 0..5 {
            let (before, probes) = (node.tries().clone(), random.probes(30));
            assert_eq!(node.write(random.edits()), []);
            let context = format!("seed {seed}, step {step}");
            assert_atomic(before, &mut node, &probes, &context);
            node.assert_obeys(&probes, &context);
        }
    }
}

#[test]
fn blocks_that_come_and_go_within_others_hide_nothing_at_any_write() {
    let denied = (0..4).map(|group| deny(1, Some(group), group as u16));
    let mut node = Node::new(ROOMY, [pod(1, 1), rules(1, denied)]);
    let from = |from| (0..4).map(move |port| dial(1, from, port));
    let probes: Vec<_> = (0..8).flat_map(|half| from(half * 2)).collect();
    let mut random = Random::new(0);
    for step in 0..60 {
        let edits = (0..3).map(|_| {
            let free_bits = random.0.u8(1..=4);
            let first = random.0.u32(..16) >> free_bits << free_bits;
            match block(first, 32 - free_bits, [random.0.u64(..5)]) {
                Update::Member(member, _) if random.0.bool() => Update::Member(member, None),
                update => update,
            }
        });
        let before = node.tries().clone();
        assert_eq!(node.write(edits), []);
        assert_atomic(before, &mut node, &probes, &format!("step {step}"));
    }
}

#[test]
fn a_transaction_that_is_cut_at_any_write_is_put_right_by_the_next() {
    for seed in 300..306 {
        let mut random = Random::new(seed);
        let (rows, edits, probes) = (random.rows(), random.rows(), random.probes(30));
        let mut whole = Node::new(ROOMY, rows.clone());
        whole.write(edits[..6].to_vec());

        for cut in 0..whole.take_log().len() {
            let context = format!("seed {seed}, cut {cut}");
            let mut node = Node::new(ROOMY, rows.clone());
            let (old_rows, old_revision) = (node.state.clone(), node.tries().revision);
            node.tries_mut().writes_left = cut;
            node.write(edits[..6].to_vec());
            let mut left = node.restarted();
            if left.tries().revision == old_revision {
                left.state = old_rows.clone();
            }
            left.assert_obeys(&probes, &context);

            // The rows may have gone back or on by then, and it may be another agent that writes.
            match cut % 3 {
                0 => node.state = old_rows,
                1 => drop(node.edit(edits[6..9].to_vec())),
                _ => {}
            }
            node.take_log();
            node.tries_mut().writes_left = usize::MAX;
            if cut % 2 == 0 {
                node = node.restarted();
                node.resync();
            } else {
                let changed = Vec::from_iter(edits.iter().map(Update::key));
                assert_eq!(
                    node.policies.write(&node.state.policy, &changed).unwrap(),
                    []
                );
            }
            let few = &probes[cut % 10 * 3..][..3];
            assert_atomic(left.tries().clone(), &mut node, few, &context);
            node.assert_as_from_scratch(&context);
        }
    }
}

#[test]
fn a_write_that_the_kernel_refuses_fails_all_its_rows_with_the_cause() {
    let mut node = Node::new(ROOMY, []);
    node.tries_mut().writes_left = 2;
    let rows = [pod(1, 1), host(1, [2]), rules(1, [deny(1, Some(2), 80)])];
    let failures = node.write(rows.clone());
    let failed: Vec<_> = failures.iter().map(|failure| failure.row).collect();
    assert_eq!(failed, rows.each_ref().map(Update::key));
    assert!(failures[0].error.to_string().contains("allocate memory"));
}

#[test]
fn a_resync_repairs_entries_that_were_removed_changed_or_added() {
    for seed in 400..430 {
        let mut random = Random::new(seed);
        let mut node = Node::new(ROOMY, random.rows());
        let tries = node.tries_mut();
        for (key, entry) in tries.index.entries() {
            let other = policy_entry {
                before: 7,
                after: 8,
                revision: random.0.u64(..3),
            };
            let length = random.0.u32(..160);
            match random.0.u8(..8) {
                0 => tries.index.remove(&key),
                1 => tries.index.set(key, other),
                2 => tries.index.set(policy_key { length, ..key }, entry),
                _ => {}
            }
        }
        for (key, entry) in tries.ports.entries() {
            let length = random.0.u32(56..=96);
            match random.0.u8(..8) {
                0 => tries.ports.remove(&key),
                1 => tries.ports.set(key, Default::default()),
                2 => tries.ports.set(port_key { length, ..key }, entry),
                _ => {}
            }
        }
        tries.counters.pop_first();
        tries.counters.insert(RuleId(999));
        tries.revision = random.0.u64(..3);

        assert_eq!(node.resync(), []);
        node.assert_as_from_scratch(&format!("seed {seed}"));
    }
}

#[test]
fn a_pod_that_is_added_before_any_policy_is_known_leaves_the_inherited_policy_in_force() {
    let rows = [pod(1, 1), host(1, [2]), rules(1, [deny(1, Some(2), 80)])];
    let mut earlier = Node::new(ROOMY, rows);
    let (old_rows, probe) = (earlier.state.clone(), dial(1, 1, 80));
    // It dies before it has committed this.
    earlier.tries_mut().writes_left = 1;
    earlier.write([no_host(1)]);

    let mut node = earlier.restarted();
    node.state = DesiredState::default();
    let open = Subject::Selected(Selection::default());
    for subject in [Some(open), None] {
        assert_eq!(node.write([Update::Subject(link(2), subject)]), []);
        node.assert_obeys(&[dial(2, 1, 80)], "the new Pod");
        assert_eq!(node.tries().judge(&probe), probe.scan(&old_rows.policy));
    }
    node.resync();
    assert_eq!(node.tries().held(), Tries::default().held());
}

#[test]
fn a_counter_is_there_before_its_rule_and_goes_after_it() {
    let [old, kept, new] = [1, 2, 3].map(|port| deny(1, None, port));
    let mut node = Node::new(ROOMY, [pod(1, 1), rules(1, [old.clone(), kept.clone()])]);
    node.write([rules(1, [kept, new.clone()])]);
    let mut log = node.take_log();
    log.retain(|it| {
        matches!(
            it,
            Write::Counter(_) | Write::Commit(_) | Write::RemoveCounter(_)
        )
    });
    assert!(
        matches!(log[..], [Write::Counter(added), Write::Commit(_), Write::RemoveCounter(removed)]
            if (added, removed) == (new.id, old.id)),
        "{log:?}"
    );
}

#[test]
fn a_rule_with_no_room_for_its_counter_is_enforced_and_gets_one_when_there_is() {
    let mut node = Node::new(ROOMY, [pod(1, 1), rules(1, [deny(1, None, 80)])]);
    node.tries_mut().room_for_counters = 1;
    let late = deny(1, None, 81);
    assert_eq!(node.write([rules(2, [late.clone()])]), []);
    node.assert_obeys(&[dial(1, 1, 81)], "uncounted");
    assert_eq!(node.write([Update::Policy(PolicyId(1), None)]), []);
    assert_eq!(node.tries().counters, [late.id].into());
}
