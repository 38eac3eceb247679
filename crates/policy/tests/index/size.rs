//! Policies whose lists multiply to more than the controller should hold.

use seine_model::policy::Action::{self, Allow, Drop, Reject};
use seine_model::policy::Direction::Egress;
use seine_model::policy::{Peers, Traffic};
use seine_policy::{GroupSpec, Peer, Problem, RuleSpec};

use crate::build::*;
use crate::world::World;

/// It would make four million groups.
fn huge(action: Action) -> RuleSpec {
    let peers = (0..2000).map(|n| Peer::Pods(within("x", &format!("n={n}"))));
    let ports = (0..2000).map(|n| port_named(&format!("p{n}")));
    egress(action, &Vec::from_iter(peers), &Vec::from_iter(ports))
}

fn small(action: Action) -> RuleSpec {
    egress(action, &[Peer::Pods(within("y", ""))], &[])
}

/// The action of each rule on a Node, and whether it matches everything.
fn rules_of_failed(policy: Written) -> Vec<(Action, bool)> {
    let world = World::with(policy.clone());
    let Some(Problem::Defects(defects)) = world.problem(&policy) else {
        panic!("the policy is not Failed");
    };
    assert_eq!(defects[0].field, "spec.egress[1].to");
    let rules = world.view("node1").policies[&policy.spec.id].rules.iter();
    rules
        .map(|it| {
            (
                it.action,
                it.peers == Peers::Any && *it.traffic == [Traffic::Any],
            )
        })
        .collect()
}

#[test]
fn a_policy_that_is_too_large_keeps_its_first_rules_and_loses_no_deny() {
    let with = |last| {
        let policy = antrea("x/p", "application", 1.0, within("x", ""));
        rules_of_failed(policy.rules([small(Allow), huge(Allow), small(last)]))
    };
    assert_eq!(with(Reject), [(Allow, false), (Drop, true)]);
    assert_eq!(with(Allow), [(Allow, false)]);
}

#[test]
fn a_kubernetes_policy_that_is_too_large_still_isolates() {
    let policy = kubernetes("x/p", "", &[Egress]).rules([small(Allow), huge(Allow)]);
    assert_eq!(rules_of_failed(policy), [(Allow, false), (Drop, true)]);
}

/// With every repeat taken it would be over the limit.
#[test]
fn groups_that_repeat_each_other_count_once() {
    let parents = Vec::from_iter((0..10).map(|n| format!("parent{n}")));
    let peers = parents.iter().cycle().take(100);
    let peers = Vec::from_iter(peers.map(|it| Peer::Group(group(it))));
    let rules = [egress(Drop, &peers, &[])];
    let policy = antrea("x/p", "application", 1.0, within("x", "")).rules(rules);
    let mut world = World::with(antrea("x/p", "application", 1.0, within("x", "")));
    world.group("child", GroupSpec::Pods(within("y", "")));
    for parent in &parents {
        world.group(
            parent,
            GroupSpec::Children(vec!["child".into(); 3000].into()),
        );
    }
    world.put(policy.clone());
    assert_eq!(world.problem(&policy), None);
    assert_eq!(world.tcp("x/a", "y/a", 80), Drop);
    assert_eq!(world.tcp("x/a", "z/a", 80), Allow);
}
