//! Writes follow the change, and entries add up where they could multiply.

use super::random::Random;
use super::*;

/// How many writes there were of each kind, counters aside.
#[derive(Debug, Default, PartialEq)]
struct Writes {
    entries: usize,
    ports: usize,
    commits: usize,
    removals: usize,
}

fn writes(node: &mut Node, updates: impl IntoIterator<Item = Update>) -> Writes {
    assert_eq!(node.write(updates), []);
    let mut writes = Writes::default();
    for write in node.take_log() {
        match write {
            Write::Entry(..) => writes.entries += 1,
            Write::Port(..) => writes.ports += 1,
            Write::Commit(_) => writes.commits += 1,
            Write::RemoveEntry(_) | Write::RemovePort(_) => writes.removals += 1,
            Write::Counter(_) | Write::RemoveCounter(_) => {}
        }
    }
    writes
}

fn committed(entries: usize, ports: usize, removals: usize) -> Writes {
    Writes {
        entries,
        ports,
        commits: 1,
        removals,
    }
}

fn of_first_pod() -> impl Iterator<Item = Rule> {
    (10..20).map(|group| deny(1, Some(group), group as u16))
}

/// Two Pods with a policy each, and a host in each of the first one's ten groups.
fn busy_node() -> Node {
    let rows = [
        pod(1, 1),
        pod(2, 2),
        rules(1, of_first_pod()),
        rules(2, [deny(2, Some(10), 443), deny(2, None, 22)]),
    ];
    let hosts = (10..20).map(|group| host(group as u32, [group]));
    Node::new(ROOMY, rows.into_iter().chain(hosts))
}

#[test]
fn a_member_that_joins_a_known_class_is_one_entry() {
    let mut node = busy_node();
    assert_eq!(writes(&mut node, [host(99, [10])]), committed(1, 0, 0));
    assert_eq!(writes(&mut node, [host(99, [11])]), committed(1, 0, 0));
    assert_eq!(writes(&mut node, [no_host(99)]), committed(1, 0, 1));
}

#[test]
fn a_new_class_adds_only_its_own_pairs() {
    let mut node = busy_node();
    // The member and a pair for each Pod. The second Pod has the table already.
    assert_eq!(writes(&mut node, [host(99, [10, 11])]), committed(3, 2, 0));
}

#[test]
fn a_subject_with_a_known_profile_is_two_entries() {
    let mut node = busy_node();
    assert_eq!(writes(&mut node, [pod(3, 1)]), committed(2, 0, 0));
}

#[test]
fn an_edit_of_one_rule_replaces_one_table() {
    let mut node = busy_node();
    let edited = of_first_pod().skip(1).chain([deny(1, Some(10), 8080)]);
    assert_eq!(writes(&mut node, [rules(1, edited)]), committed(1, 1, 1));
}

#[test]
fn rows_that_change_no_verdict_write_nothing() {
    let mut node = busy_node();
    let mut reordered: Vec<_> = of_first_pod().collect();
    reordered.reverse();
    let rows = [
        rules(1, reordered),
        rules(3, [deny(3, Some(30), 80)]),
        pod(1, 1),
        host(10, [10, 30]),
        host(99, [30]),
    ];
    assert_eq!(writes(&mut node, rows), Writes::default());
}

#[test]
fn an_agent_that_restarts_with_the_same_rows_writes_nothing() {
    for seed in 500..530 {
        let mut random = Random::new(seed);
        let mut node = Node::new(ROOMY, random.rows());
        node.write(random.edits());
        let mut node = node.restarted();
        node.resync();
        assert_eq!(node.take_log().len(), 0, "seed {seed}");
    }
}

/// A Pod with 10,000 rules, each for its own port. The first `blocks` have their own block too.
fn many_rules(blocks: u16) -> Vec<Update> {
    let group = |port: u16| 100 + u64::from(port);
    let denied = (0..10_000).map(|port| deny(1, (port < blocks).then(|| group(port)), port));
    let members = (0..blocks).map(|port| block(u32::from(port) << 8, 24, [group(port)]));
    members.chain([pod(1, 1), rules(1, denied)]).collect()
}

#[test]
fn peers_and_ports_add_up() {
    for (blocks, entries) in [(0, 10_001), (5_000, 20_001), (10_000, 30_000)] {
        let node = Node::new(ROOMY, many_rules(blocks));
        assert_eq!(node.tries().entries(), entries);
        let probes = [(7, 7), (8, 7), (9_999, 9_999), (7, 10_000)];
        let probes = probes.map(|(block, port)| dial(1, block << 8, port));
        node.assert_obeys(&probes, &format!("{blocks} blocks"));
    }
}

#[test]
fn classes_with_the_same_rules_share_a_table_that_is_built_once() {
    let rule = Rule {
        peers: Peers::In(groups(0..5_000)),
        traffic: Box::from_iter((0..5_000).map(|port| tcp(PortRange::one(port), PortRange::ALL))),
        ..deny(1, None, 1)
    };
    let hosts = (0..5_000).map(|number| host(number, [number.into()]));
    let node = Node::new(ROOMY, hosts.chain([pod(1, 1), rules(1, [rule])]));
    assert_eq!(node.tries().entries(), 15_000);
}

#[test]
fn a_block_of_many_groups_around_many_others_is_no_cross_product() {
    let rule = Rule {
        peers: Peers::In(groups(0..10_000)),
        ..deny(1, None, 80)
    };
    let inner = (0..5_000).map(|number| block(number << 8, 24, [number.into()]));
    let rows = [pod(1, 1), rules(1, [rule]), block(0, 8, 5_000..10_000)];
    let node = Node::new(ROOMY, inner.chain(rows));
    assert_eq!(node.tries().entries(), 2 * 5_001 + 1);
}
