//! ClusterGroups and Groups.

use seine_model::policy::Action::{Allow, Drop};
use seine_policy::{AppliedTo, GroupSpec, GroupStanding, Peer, Problem};

use crate::build::*;
use crate::world::World;

fn children(names: &[&str]) -> GroupSpec {
    GroupSpec::Children(names.iter().map(|&name| name.into()).collect())
}

fn drop_from(name: &str) -> Written {
    let rule = ingress(Drop, &[Peer::Group(group(name))], &[]);
    antrea("p", "application", 1.0, within("x", "pod=a")).rules([rule])
}

fn isolate(policy: &str, name: &str) -> Written {
    let policy = antrea(policy, "application", 1.0, within("x", ""));
    let policy = policy.applied_to(&[AppliedTo::Group(group(name))]);
    policy.rules([ingress(Drop, &[], &[])])
}

fn failed_fields(world: &World, policy: &Written) -> Vec<String> {
    match world.problem(policy) {
        Some(Problem::Defects(defects)) => defects.into_iter().map(|d| d.field).collect(),
        other => panic!("the policy is not Failed: {other:?}"),
    }
}

#[test]
fn a_parent_unites_those_of_its_children_that_exist() {
    let mut world = World::with(drop_from("parent"));
    assert_eq!(world.clients("x/a"), "x/b y/a y/b z/a z/b");
    world.group("parent", children(&["pods", "blocks", "missing"]));
    world.group("pods", GroupSpec::Pods(across("ns=y", "")));
    world.group(
        "blocks",
        GroupSpec::Blocks([block("10.0.2.4/32", &[])].into()),
    );
    // Of another scope.
    world.group("x/missing", GroupSpec::Pods(within("x", "")));
    assert_eq!(world.clients("x/a"), "x/b z/a");
    assert_eq!(world.problem(&drop_from("parent")), None);
}

#[test]
fn a_service_reference_follows_the_services_selector() {
    let mut world = World::with(drop_from("web"));
    world.group("web", GroupSpec::Service(name("y/web")));
    for (selector, clients) in [
        (Some("pod=a"), "x/b y/b z/a z/b"),
        (Some("pod=b"), "x/b y/a z/a z/b"),
        (None, "x/b y/a y/b z/a z/b"),
    ] {
        world.service("y/web", selector);
        assert_eq!(world.clients("x/a"), clients);
    }
}

#[test]
fn groups_that_are_each_others_child_fail_the_policy_and_lose_no_drop() {
    let mut world = World::with(drop_from("one"));
    world.group("pods", GroupSpec::Pods(across("", "")));
    world.group("one", children(&["pods", "other"]));
    world.group("other", children(&["one"]));
    assert_eq!(world.tcp("203.0.113.1", "x/a", 80), Drop);
    assert_eq!(
        failed_fields(&world, &drop_from("one")),
        ["spec.ingress[0].from"]
    );
    let standing = world.index.group_standing(&group("one"));
    assert_eq!(standing, Some(GroupStanding::NestedTooDeep("other".into())));

    world.group("other", GroupSpec::Empty);
    assert_eq!(world.clients("x/a"), "");
    assert_ne!(world.tcp("203.0.113.1", "x/a", 80), Drop);
    let standing = world.index.group_standing(&group("one"));
    assert_eq!(standing, Some(GroupStanding::Computed));
}

#[test]
fn a_defective_child_makes_its_parent_a_defective_peer() {
    let mut world = World::with(drop_from("parent"));
    world.group("parent", children(&["child"]));
    world.group("child", GroupSpec::Defective(defect()));
    assert_eq!(world.tcp("203.0.113.1", "x/a", 80), Drop);
    assert_eq!(
        failed_fields(&world, &drop_from("parent")),
        ["spec.ingress[0].from"]
    );
    let standing = |name| world.index.group_standing(&group(name));
    assert_eq!(standing("child"), Some(GroupStanding::Defective(defect())));
    assert!(matches!(
        standing("parent"),
        Some(GroupStanding::Defective(_))
    ));
}

#[test]
fn a_policy_is_applied_to_a_groups_pods_and_never_to_its_blocks_or_nodes() {
    let policy = isolate("p", "parent");
    let mut world = World::with(policy.clone());
    world.group("parent", children(&["pods", "other"]));
    world.group("pods", GroupSpec::Pods(across("ns=y", "")));
    world.group(
        "other",
        GroupSpec::Blocks([block("10.0.0.0/8", &[])].into()),
    );
    assert_eq!(world.servers("x/a"), "x/b z/a z/b");
    assert_eq!(world.problem(&policy), None);

    world.group("other", GroupSpec::Nodes(selector("")));
    assert_eq!(world.servers("x/a"), "x/b z/a z/b");
    assert_eq!(failed_fields(&world, &policy), ["spec.appliedTo"]);
}

#[test]
fn a_defective_child_does_not_lift_a_policy_from_its_siblings_pods() {
    let policy = isolate("p", "parent");
    let mut world = World::with(policy.clone());
    world.group("parent", children(&["machines", "pods"]));
    world.group("machines", GroupSpec::Defective(defect()));
    world.group("pods", GroupSpec::Pods(across("ns=y", "")));
    assert_eq!(world.servers("x/a"), "x/b z/a z/b");
    assert_eq!(failed_fields(&world, &policy), ["spec.appliedTo"]);
}

#[test]
fn a_namespaces_policy_is_not_applied_to_a_group_that_could_reach_beyond_it() {
    let policy = isolate("x/p", "x/g");
    let mut world = World::with(policy.clone());
    world.service("y/web", Some(""));
    world.group("x/wide", GroupSpec::Pods(across("", "")));
    for spec in [
        GroupSpec::Pods(across("ns=x", "")),
        GroupSpec::Service(name("y/web")),
        children(&["wide"]),
    ] {
        world.group("x/g", spec);
        assert_eq!(world.servers("z/a"), "x/a x/b y/a y/b z/b");
        let pending = Problem::AppliedToUnsupportedGroup(group("x/g"));
        assert_eq!(world.problem(&policy), Some(pending));
    }
    world.group("x/g", GroupSpec::Pods(within("x", "")));
    assert_eq!(world.tcp("z/a", "x/a", 80), Drop);
    assert_eq!(world.tcp("z/a", "y/a", 80), Allow);
    assert_eq!(world.problem(&policy), None);
}
