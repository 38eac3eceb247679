//! Which Pod an address belongs to.

use seine_model::policy::Action::{self, Allow, Drop};
use seine_model::policy::Direction::Ingress;
use seine_policy::{Input, Peer};

use crate::build::*;
use crate::world::{World, id, node};

const ADDRESS: &str = "10.0.1.9";

/// x/b accepts only y/trusted, which is on node1 and shows `ADDRESS`.
fn world() -> World {
    let rule = ingress(Allow, &[Peer::Pods(across("", "pod=trusted"))], &[]);
    let mut world = World::with(kubernetes("x/p", "pod=b", &[Ingress]).rules([rule]));
    world.pod("y/trusted", |pod| pod.addresses = addresses(ADDRESS));
    assert_eq!(from(&world, ADDRESS), Allow);
    world
}

fn from(world: &World, address: &str) -> Action {
    world.tcp(address, "x/b", 80)
}

fn attach(node: &str, pod: &str, text: &str) -> Input {
    Input::Attachments {
        node: node.into(),
        complete: false,
        pods: [(id(pod), addresses(text))].into(),
    }
}

#[test]
fn a_shared_address_goes_to_a_pod_that_stays_and_then_to_the_newest() {
    let mut world = world();
    world.pod("y/other", |pod| {
        pod.addresses = addresses(ADDRESS);
        pod.created = 1;
    });
    assert_eq!(from(&world, ADDRESS), Drop);
    assert!(
        world.view("node1").pods[&id("y/trusted")]
            .addresses
            .is_empty()
    );
    world.pod("y/other", |pod| pod.terminating = true);
    assert_eq!(from(&world, ADDRESS), Allow);
}

#[test]
fn deleting_a_pod_revokes_nothing_from_the_present_owner() {
    let mut world = world();
    world.pod("z/old", |pod| {
        pod.labels = labels("pod=trusted");
        pod.addresses = addresses(ADDRESS);
        pod.created = -1;
    });
    world.put(Input::Pod(name("z/old"), None));
    assert!(!world.deltas.contains_key("node2"));
    assert_eq!(from(&world, ADDRESS), Allow);
}

#[test]
fn an_attachment_overrides_the_pods_status_until_its_sandbox_is_gone() {
    let mut world = world();
    let both = |world: &World| [ADDRESS, "10.0.1.10"].map(|address| from(world, address));
    world.put(attach("node1", "y/trusted", "10.0.1.10"));
    assert_eq!(both(&world), [Drop, Allow]);
    world.put(attach("node1", "y/trusted", ""));
    assert_eq!(both(&world), [Allow, Drop]);
}

#[test]
fn an_attachment_takes_the_address_from_any_status_even_before_its_pod_is_known() {
    let mut world = world();
    world.put(attach("node1", "y/new", ADDRESS));
    assert_eq!(from(&world, ADDRESS), Drop);
    world.pod("y/new", |pod| pod.terminating = true);
    assert_eq!(from(&world, ADDRESS), Drop);
    assert_eq!(
        world.view("node1").pods[&id("y/new")].addresses,
        addresses(ADDRESS)
    );

    // A complete list withdraws whatever it leaves out.
    world.put(Input::Attachments {
        node: "node1".into(),
        complete: true,
        pods: [].into(),
    });
    assert_eq!(from(&world, ADDRESS), Allow);
}

#[test]
fn an_agent_is_believed_only_about_its_own_pods_and_cidrs() {
    let mut world = world();
    for input in [
        attach("node2", "y/trusted", "10.0.2.9"),
        attach("node2", "y/b", ADDRESS),
        attach("node1", "y/trusted", "203.0.113.1"),
    ] {
        world.put(input);
        assert!(world.deltas.is_empty());
    }
    let actions = [ADDRESS, "10.0.2.9", "203.0.113.1"].map(|address| from(&world, address));
    assert_eq!(actions, [Allow, Drop, Drop]);
}

#[test]
fn attachments_count_only_while_their_node_exists() {
    let mut world = world();
    world.put(attach("node1", "y/trusted", "10.0.1.10"));
    world.put(Input::Node("node1".into(), None));
    assert_eq!(from(&world, "10.0.1.10"), Drop);
    world.put(node(1));
    assert_eq!(from(&world, "10.0.1.10"), Allow);
}

#[test]
fn a_pod_is_in_no_view_and_no_group_until_its_namespace_is_known() {
    let mut world = world();
    world.pod("late/trusted", |pod| pod.addresses = addresses("10.0.1.10"));
    assert!(world.deltas.is_empty());
    assert_eq!(from(&world, "10.0.1.10"), Drop);
    world.namespace("late", "");
    assert!(world.view("node1").pods.contains_key(&id("late/trusted")));
    assert_eq!(from(&world, "10.0.1.10"), Allow);
}
