//! What a Node is sent, and what it is spared.

use std::collections::BTreeSet;

use seine_model::Protocol::Tcp;
use seine_model::policy::Action::{Allow, Drop};
use seine_model::policy::Direction::Ingress;
use seine_model::policy::{Peers, View};
use seine_policy::{Input, Name, Peer};

use crate::build::*;
use crate::world::{World, id, node};

/// For each Node with a delta: how many policies, members and Pods it has.
fn sent(world: &World) -> Vec<(&str, [usize; 3])> {
    let deltas = world.deltas.iter();
    deltas
        .map(|(node, d)| (&**node, [d.policies.len(), d.members.len(), d.pods.len()]))
        .collect()
}

fn members(view: &View) -> Vec<String> {
    view.members.keys().map(ToString::to_string).collect()
}

/// On node1 alone.
fn from_clients(name: &str) -> Written {
    let rule = ingress(Allow, &[Peer::Pods(across("", "role=client"))], &[]);
    kubernetes(name, "pod=a", &[Ingress]).rules([rule])
}

#[test]
fn other_nodes_hear_only_that_the_cluster_has_a_first_or_no_policy() {
    let mut world = World::with(from_clients("x/p"));
    assert_eq!(sent(&world), [("node1", [1, 0, 1]), ("node2", [0, 0, 0])]);
    assert!(world.view("node2").restricted);
    world.put(from_clients("y/p"));
    assert_eq!(sent(&world), [("node1", [1, 0, 1])]);
    for name in ["x/p", "y/p"] {
        world.put(Input::Policy(from_clients(name).name, None));
    }
    assert!(!world.view("node2").restricted);
}

#[test]
fn a_peers_label_travels_as_its_addresses_and_an_idle_label_not_at_all() {
    let mut world = World::with(from_clients("x/p"));
    world.pod("y/b", |pod| pod.labels = labels("role=client"));
    assert_eq!(sent(&world), [("node1", [0, 2, 0])]);
    assert_eq!(
        members(world.view("node1")),
        ["10.0.2.3/32", "fd00:0:0:2::3/128"]
    );
    world.pod("y/b", |pod| pod.labels = labels("role=client idle=yes"));
    assert_eq!(sent(&world), []);
}

#[test]
fn a_further_selected_pod_travels_without_the_policy() {
    let mut world = World::with(from_clients("x/p"));
    world.pod("x/c", |pod| pod.labels = labels("pod=a"));
    assert_eq!(sent(&world), [("node1", [0, 0, 1])]);
    world.put(Input::Pod(name("x/a"), None));
    assert_eq!(sent(&world), [("node1", [0, 0, 1])]);
    world.put(Input::Pod(name("x/c"), None));
    assert_eq!(sent(&world), [("node1", [1, 0, 1])]);
}

#[test]
fn a_named_ports_number_travels_as_endpoints() {
    let rule = egress(Drop, &[], &[port_named("http")]);
    let mut world = World::with(antrea("p", "platform", 1.0, within("x", "pod=a")).rules([rule]));
    world.pod("y/b", |pod| pod.ports = [http(Tcp, 81)].into());
    assert_eq!(sent(&world), [("node1", [0, 2, 0]), ("node2", [0, 0, 1])]);
}

#[test]
fn a_new_generation_travels_without_members_or_pods() {
    let mut policy = from_clients("x/p");
    let mut world = World::with(policy.clone());
    world.pod("y/b", |pod| pod.labels = labels("role=client"));
    policy.spec.generation = 2;
    world.put(policy);
    assert_eq!(sent(&world), [("node1", [1, 0, 0])]);
}

#[test]
fn equal_selectors_share_a_group_whose_id_never_changes() {
    let mut world = World::with(from_clients("x/p"));
    world.pod("y/b", |pod| pod.labels = labels("role=client"));
    world.put(from_clients("y/p"));
    assert_eq!(sent(&world), [("node1", [1, 0, 1])]);
    let groups = world.view("node1").members.values().next().unwrap();
    assert_eq!(
        Vec::from_iter(groups.iter().map(|id| id.to_string())),
        ["0cf600e3d63bae89"]
    );
}

#[test]
fn selectors_that_differ_only_in_form_or_place_do_not_share_a_group() {
    let selectors = [
        "a=b", "a!=b", "a", "!a", "ab", "a b", "a=b,c", "a=bc", "a=b c",
    ];
    let peers = selectors.into_iter().flat_map(|text| {
        let pods = [across(text, ""), across("", text), within("a", text)];
        pods.map(Peer::Pods)
            .into_iter()
            .chain([Peer::Nodes(selector(text))])
    });
    let others = [
        Peer::ServiceAccount(name("a/b")),
        Peer::Service(name("a/b")),
    ];
    let peers = Vec::from_iter(peers.chain(others));
    let policy = antrea("p", "platform", 1.0, across("", "")).rules([egress(Drop, &peers, &[])]);
    let world = World::with(policy.clone());
    let rule = &world.view("node1").policies[&policy.spec.id].rules[0];
    assert!(matches!(&rule.peers, Peers::In(groups) if groups.len() == peers.len()));
}

#[test]
fn all_blocks_of_a_rule_are_one_group_of_the_fewest_prefixes() {
    let blocks = [
        block("10.0.0.0/24", &["10.0.0.64/26"]),
        block("10.0.0.128/26", &[]),
        block("255.255.255.254/32", &[]),
        block("255.255.255.255/32", &[]),
        block("::/1", &[]),
        block("8000::/1", &[]),
        block("172.16.0.0/24", &["172.16.0.0/12", "::/0"]),
    ];
    let rule = ingress(Allow, &blocks.map(Peer::Block), &[]);
    let world = World::with(kubernetes("x/p", "", &[Ingress]).rules([rule]));
    let view = world.view("node1");
    let expected = ["10.0.0.0/26", "10.0.0.128/25", "255.255.255.254/31", "::/0"];
    assert_eq!(members(view), expected);
    let groups = view.members.values().flat_map(|groups| groups.iter());
    assert_eq!(BTreeSet::from_iter(groups).len(), 1);
}

#[test]
fn self_gives_a_node_rules_for_its_own_pods_namespaces_only() {
    let rule = ingress(Drop, &[Peer::SameNamespace(selector(""))], &[]);
    let policy = antrea("p", "platform", 1.0, across("", "")).rules([rule]);
    let mut world = World::with(policy.clone());
    world.namespace("w", "");
    world.pod("w/a", |pod| pod.addresses = addresses("10.0.1.9"));
    assert_eq!(sent(&world), [("node1", [1, 1, 1])]);
    let rules = |node| world.view(node).policies[&policy.spec.id].rules.len();
    assert_eq!(["node1", "node2"].map(rules), [4, 3]);
    world.pod("w/b", |pod| pod.addresses = addresses("10.0.1.10"));
    assert_eq!(sent(&world), [("node1", [0, 1, 1])]);
}

#[test]
fn a_policy_without_rules_still_reaches_every_node_of_its_span() {
    let policy = antrea("p", "platform", 1.0, within("x", ""));
    let mut world = World::with(policy.clone());
    assert_eq!(sent(&world), [("node1", [1, 0, 0]), ("node2", [1, 0, 0])]);
    assert!(
        world.view("node1").pods[&id("x/a")]
            .selection
            .groups
            .is_empty()
    );

    let span = |world: &World| Vec::from_iter(world.index.standing(&policy.name).unwrap().span);
    world.put(Input::Node("node1".into(), None));
    assert_eq!((span(&world), sent(&world)), (vec!["node2".into()], vec![]));
    world.put(node(1));
    assert_eq!(span(&world), ["node1", "node2"].map(Name::from));
}

#[test]
fn updates_are_unseen_until_they_settle_and_untaken_ones_do_not_pile_up() {
    let (mut index, node) = (World::new().index, Name::from("node1"));
    let before = index.follow(&node);
    let mut sizes = BTreeSet::new();
    for n in 10..60 {
        let rule = ingress(
            Allow,
            &[Peer::Block(block(&format!("10.1.{n}.0/24"), &[]))],
            &[],
        );
        index.update(kubernetes("x/p", "", &[Ingress]).rules([rule]).into());
        if n == 10 {
            assert_eq!(index.follow(&node), before);
        }
        assert!(index.settle().nodes.contains(&node));
        sizes.insert(format!("{index:?}").matches("10.1.").count());
    }
    assert_eq!(sizes.len(), 1, "it kept blocks that were never sent");
    index.update(Input::Policy(kubernetes("x/p", "", &[]).name, None));
    assert!(index.settle().nodes.is_empty());
    assert_eq!(index.take_delta(&node), None);
}
