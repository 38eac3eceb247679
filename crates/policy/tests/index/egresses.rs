//! Which Egress a Pod leaves by, and what a change to one sends.

use seine_model::Exit;
use seine_model::Family::{V4, V6};
use seine_model::policy::Direction::Ingress;
use seine_policy::{Egress, Input, PodSelector};

use crate::build::*;
use crate::world::{World, id};

fn at(address: &str) -> Exit {
    Exit::Address(address.parse().unwrap())
}

fn put(world: &mut World, name: &str, created: i64, pods: PodSelector, exits: &[Exit]) {
    let egress = Egress {
        created,
        applied_to: Some(pods),
        exits: exits.iter().copied().collect(),
    };
    world.put(Input::Egress(name.into(), Some(egress)));
}

fn delete(world: &mut World, name: &str) {
    world.put(Input::Egress(name.into(), None));
}

/// For each Node with a delta, how many Pods it has.
fn sent(world: &World) -> Vec<(&str, usize)> {
    let deltas = world.deltas.iter();
    deltas.map(|(node, d)| (&**node, d.pods.len())).collect()
}

#[test]
fn the_oldest_wins_and_then_the_lesser_name() {
    let (first, second, third) = (at("192.0.2.3"), at("192.0.2.2"), at("192.0.2.1"));
    let mut world = World::new();
    put(&mut world, "b", 2, across("", ""), &[third]);
    put(&mut world, "z", 1, across("ns=x", "pod=a"), &[first]);
    put(&mut world, "a", 2, across("ns=x", ""), &[second]);
    let exits = ["x/a", "x/b", "y/a"].map(|pod| world.exits(pod));
    assert_eq!(exits, [[first], [second], [third]]);

    for (name, left) in [("z", vec![second]), ("a", vec![third]), ("b", vec![])] {
        delete(&mut world, name);
        assert_eq!(world.exits("x/a"), left);
    }
}

#[test]
fn each_family_has_its_own_winner_and_a_closed_exit_counts() {
    let mut world = World::new();
    let both = [at("192.0.2.1"), at("2001:db8::1")];
    put(&mut world, "young", 2, across("", ""), &both);
    for (old, expected) in [
        (Exit::Closed(V4), [Exit::Closed(V4), both[1]]),
        (Exit::Closed(V6), [both[0], Exit::Closed(V6)]),
    ] {
        put(&mut world, "old", 1, across("", ""), &[old]);
        assert_eq!(world.exits("x/a"), expected);
    }
}

#[test]
fn any_egress_restricts_every_node_even_if_it_selects_nothing() {
    let restricted = |world: &World| ["node1", "node2"].map(|node| world.view(node).restricted);
    let egress = Egress {
        created: 0,
        applied_to: None,
        exits: [Exit::Closed(V4)].into_iter().collect(),
    };
    let mut world = World::with(Input::Egress("e".into(), Some(egress)));
    assert_eq!(restricted(&world), [true; 2]);
    assert_eq!(world.exits("x/a"), []);

    let policy = kubernetes("x/p", "", &[Ingress]);
    world.put(policy.clone());
    world.put(Input::Policy(policy.name, None));
    assert_eq!(restricted(&world), [true; 2]);
    delete(&mut world, "e");
    assert_eq!(restricted(&world), [false; 2]);
}

#[test]
fn a_relabelled_pod_goes_from_one_exit_to_the_other_in_one_delta() {
    let (red, blue) = (at("192.0.2.1"), at("192.0.2.2"));
    let mut world = World::new();
    put(&mut world, "red", 1, across("", "team=red"), &[red]);
    put(&mut world, "blue", 1, across("", "team=blue"), &[blue]);
    for (text, exit) in [("team=red", red), ("team=blue", blue)] {
        world.pod("x/a", |pod| pod.labels = labels(text));
        assert_eq!(sent(&world), [("node1", 1)]);
        assert_eq!(world.exits("x/a"), [exit]);
    }
}

#[test]
fn only_the_pods_whose_exits_change_are_sent() {
    let mut world = World::new();
    let (one, other) = ([at("192.0.2.1")], [at("192.0.2.2")]);
    put(&mut world, "old", 1, across("", "pod=a"), &one);
    put(&mut world, "hidden", 2, across("ns=x", "pod=a"), &other);
    assert_eq!(sent(&world), []);
    put(&mut world, "old", 1, across("ns!=z", "pod=a"), &one);
    assert_eq!(sent(&world), [("node1", 1)]);
    put(&mut world, "old", 1, across("ns!=z", "pod=a"), &other);
    assert_eq!(sent(&world), [("node1", 2)]);
}

#[test]
fn a_policy_and_an_egress_with_one_selector_do_not_disturb_each_other() {
    let exit = [at("192.0.2.1")];
    let policy = kubernetes("x/p", "", &[Ingress]);
    let mut world = World::with(policy.clone());
    put(&mut world, "e", 1, within("x", ""), &exit);
    world.put(Input::Policy(policy.name.clone(), None));
    assert_eq!(world.exits("x/a"), exit);
    let groups = &world.view("node1").pods[&id("x/a")].selection.groups;
    assert!(groups.is_empty());

    world.put(policy);
    delete(&mut world, "e");
    assert_eq!(world.clients("x/a"), "");
}
