//! Antrea's policies as it documents them, and what becomes of rules with defects.

use seine_model::Protocol::Tcp;
use seine_model::policy::Action::{self, Allow, Drop, Pass, Reject};
use seine_model::policy::Direction::Ingress;
use seine_model::policy::{Port, PortRange, Traffic};
use seine_policy::reference::Connection;
use seine_policy::{AppliedTo, Input, Peer, Problem, RuleSpec, TrafficSpec};

use crate::build::*;
use crate::world::World;

/// For all connections to any Pod.
fn blanket(name: &str, tier: &str, priority: f64, action: Action) -> Written {
    antrea(name, tier, priority, across("", "")).rules([ingress(action, &[], &[])])
}

fn everywhere(rules: impl IntoIterator<Item = RuleSpec>) -> World {
    World::with(antrea("p", "application", 5.0, across("", "")).rules(rules))
}

fn probe(world: &World) -> Action {
    world.tcp("y/b", "x/a", 80)
}

#[test]
fn the_order_is_tiers_then_priorities_then_kubernetes_then_baseline() {
    let mut world = World::new();
    world.put(Input::Tier("mine".into(), Some(10)));
    let allow_all = kubernetes("x/k", "", &[Ingress]).rules([ingress(Allow, &[], &[])]);
    let namespaced = antrea("x/n", "application", 1.5, within("x", ""));
    // Each overrules all before it.
    for (policy, action) in [
        (blanket("a", "baseline", 1.0, Reject), Reject),
        (kubernetes("x/deny", "", &[Ingress]), Drop),
        (allow_all, Allow),
        (blanket("b", "application", 2.0, Drop), Drop),
        (namespaced.rules([ingress(Allow, &[], &[])]), Allow),
        (blanket("c", "application", 1.0, Reject), Reject),
        (blanket("d", "platform", 10.0, Allow), Allow),
        (blanket("e", "networkops", 20.0, Drop), Drop),
        (blanket("f", "securityops", 30.0, Allow), Allow),
        (blanket("g", "emergency", 40.0, Drop), Drop),
        (blanket("h", "mine", 10_000.0, Allow), Allow),
    ] {
        world.put(policy.clone());
        assert_eq!(probe(&world), action, "{}", policy.name);
    }
}

#[test]
fn the_first_matching_rule_of_a_policy_decides() {
    let world = everywhere([
        ingress(Allow, &[], &[ports(Tcp, 80, 80)]),
        ingress(Reject, &[], &[ports(Tcp, 80, 81)]),
    ]);
    let actions = [80, 81, 82].map(|port| world.tcp("y/b", "x/a", port));
    assert_eq!(actions, [Allow, Reject, Allow]);
}

#[test]
fn the_stricter_action_wins_a_tie() {
    for (one, other) in [(Allow, Drop), (Drop, Allow), (Pass, Drop), (Drop, Reject)] {
        let mut world = World::with(blanket("a", "platform", 1.0, one));
        world.put(blanket("b", "platform", 1.0, other));
        assert_eq!(probe(&world), Drop);
    }
}

#[test]
fn a_pass_skips_later_tiers_but_not_kubernetes_or_baseline() {
    let mut world = World::with(blanket("a", "securityops", 1.0, Pass));
    world.put(blanket("b", "application", 1.0, Drop));
    let verdict = world.judge(&world.connection("y/b", "x/a", 80)).ingress;
    assert_eq!(&*verdict.passed.unwrap().policy.name, "a");
    assert_eq!(verdict.decided, None);
    world.put(blanket("c", "baseline", 1.0, Reject));
    assert_eq!(probe(&world), Reject);
    world.put(kubernetes("x/deny", "", &[Ingress]));
    assert_eq!(probe(&world), Drop);
}

#[test]
fn a_rule_may_have_pods_of_its_own_and_reaches_only_their_nodes() {
    let rule = |action, pods| RuleSpec {
        applied_to: [AppliedTo::Pods(within("x", pods))].into(),
        ..ingress(action, &[], &[])
    };
    let policy = blanket("p", "application", 1.0, Drop).applied_to(&[]);
    let world = World::with(policy.rules([rule(Drop, "pod=a"), rule(Reject, "pod=b")]));
    let actions = ["x/a", "x/b", "y/a"].map(|to| world.tcp("z/a", to, 80));
    assert_eq!(actions, [Drop, Reject, Allow]);
    for node in ["node1", "node2"] {
        let mut policies = world.view(node).policies.values();
        assert_eq!(policies.next().unwrap().rules.len(), 1);
    }
}

#[test]
fn self_is_the_namespace_of_each_selected_pod() {
    let own = Peer::SameNamespace(selector(""));
    let mut world = everywhere([ingress(Allow, &[own], &[]), ingress(Drop, &[], &[])]);
    let clients = ["x/a", "y/b", "z/a"].map(|pod| world.clients(pod));
    assert_eq!(clients, ["x/b", "y/a", "z/b"]);

    let from_a = ingress(Drop, &[Peer::SameNamespace(selector("pod=a"))], &[]);
    world.put(antrea("q", "securityops", 1.0, across("", "pod=b")).rules([from_a]));
    assert_eq!(["y/a", "y/b"].map(|pod| world.clients(pod)), ["y/b", ""]);
}

fn by_labels(keys: &[&str], action: Action, otherwise: Action) -> World {
    let same = Peer::SameLabels {
        keys: keys.iter().map(|&key| key.into()).collect(),
        pods: selector(""),
    };
    let mut world = everywhere([ingress(action, &[same], &[]), ingress(otherwise, &[], &[])]);
    world.namespace("x", "org=sales region=west");
    world.namespace("y", "org=sales region=east");
    world
}

#[test]
fn same_labels_joins_namespaces_that_agree_on_every_key() {
    assert_eq!(
        by_labels(&["org"], Allow, Drop).clients("x/a"),
        "x/b y/a y/b"
    );
    let mut world = by_labels(&["org", "region"], Allow, Drop);
    assert_eq!(world.clients("x/a"), "x/b");
    world.namespace("x", "org=sales region=east");
    assert_eq!(world.clients("x/a"), "x/b y/a y/b");
}

#[test]
fn same_labels_follows_a_namespace_to_a_value_that_no_other_has() {
    let mut world = by_labels(&["org"], Allow, Drop);
    world.namespace("z", "org=support");
    assert_eq!(world.clients("z/a"), "z/b");
}

/// Antrea's manual says that the whole policy is void there, but its controller does this.
#[test]
fn without_a_key_same_labels_matches_nothing_and_other_rules_still_apply() {
    assert_eq!(by_labels(&["org"], Allow, Drop).clients("z/a"), "");
    let world = by_labels(&["org"], Drop, Allow);
    assert_eq!(world.clients("z/a"), "x/a x/b y/a y/b z/b");
}

#[test]
fn a_service_account_is_known_by_namespace_and_name() {
    let rule = egress(Drop, &[Peer::ServiceAccount(name("y/robot"))], &[]);
    let policy = blanket("p", "application", 1.0, Drop).rules([rule]);
    let mut world = World::with(policy.applied_to(&[AppliedTo::ServiceAccount(name("x/robot"))]));
    for pod in ["x/a", "y/b", "z/b"] {
        world.pod(pod, |pod| pod.service_account = "robot".into());
    }
    assert_eq!(world.servers("x/a"), "x/b y/a z/a z/b");
    assert_eq!(world.clients("y/b"), "x/b y/a z/a z/b");
}

#[test]
fn a_node_is_its_addresses_and_gateways_but_not_its_pods() {
    let world = everywhere([egress(Drop, &[Peer::Nodes(selector("node=2"))], &[])]);
    let ends = [
        "192.168.0.2",
        "10.0.2.1",
        "fd00:0:0:2::1",
        "192.168.0.1",
        "y/b",
    ];
    let actions = ends.map(|to| world.tcp("x/a", to, 80));
    assert_eq!(actions, [Drop, Drop, Drop, Allow, Allow]);
}

#[test]
fn to_services_matches_what_was_dialled_and_other_peers_the_endpoint() {
    let mut world = everywhere([
        egress(Reject, &[Peer::Service(name("y/web"))], &[]),
        egress(Drop, &[Peer::Block(block("10.96.0.0/12", &[]))], &[]),
        egress(Drop, &[Peer::Pods(within("y", ""))], &[ports(Tcp, 81, 81)]),
    ]);
    world.service("y/web", Some("pod=b"));
    for (dialled, port, action) in [
        ("10.96.0.1:80", 80, Reject),
        ("10.0.2.3:80", 80, Allow),
        ("10.96.0.1:81", 80, Allow),
        ("10.96.0.1:82", 81, Drop),
    ] {
        let mut connection = world.connection("x/a", "y/b", port);
        connection.dialled = dialled.parse().unwrap();
        assert_eq!(world.judge(&connection).action(), action, "{dialled}");
    }
}

#[test]
fn source_ports_narrow_a_rule_with_a_named_port_too() {
    let traffic = TrafficSpec::Traffic(Traffic::Ports {
        protocol: Tcp,
        destination: Port::Named("http".into()),
        source: PortRange::new(999, 1000).unwrap(),
    });
    let mut world = everywhere([egress(Drop, &[], &[traffic])]);
    world.pod("y/b", |pod| pod.ports = [http(Tcp, 80)].into());
    let actions = [998, 999, 1000, 1001].map(|port| {
        let mut connection = world.connection("x/a", "y/b", 80);
        connection.source.set_port(port);
        world.judge(&connection).action()
    });
    assert_eq!(actions, [Allow, Drop, Drop, Allow]);
}

#[test]
fn icmp_is_matched_by_type_and_code_in_either_family() {
    let icmp = |kind, code| [TrafficSpec::Traffic(Traffic::Icmp { kind, code })];
    let world = everywhere([
        egress(Allow, &[], &icmp(Some(8), Some(0))),
        egress(Reject, &[], &icmp(Some(8), None)),
        egress(Drop, &[], &icmp(None, None)),
    ]);
    for (to, protocol, icmp_type, icmp_code, action) in [
        ("y/b", 1, 8, 0, Allow),
        ("y/b", 1, 8, 1, Reject),
        ("y/b", 1, 13, 0, Drop),
        ("2001:db8::1", 58, 128, 0, Drop),
        ("y/b", 6, 13, 0, Allow),
    ] {
        let connection = Connection {
            protocol,
            icmp_type,
            icmp_code,
            ..world.connection("x/a", to, 0)
        };
        assert_eq!(world.judge(&connection).action(), action, "{connection:?}");
    }
}

#[test]
fn a_defect_matches_nothing_in_an_allow_and_leaves_the_rest_of_it() {
    let peers = [Peer::Defective, Peer::Pods(within("y", ""))];
    let traffic = [TrafficSpec::Defective, ports(Tcp, 80, 80)];
    let void = RuleSpec {
        defective: true,
        ..ingress(Allow, &[], &[])
    };
    let only_defects = ingress(Allow, &peers[..1], &[]);
    let rules = [void, only_defects, ingress(Allow, &peers, &traffic)];
    let world = everywhere(rules.into_iter().chain([ingress(Drop, &[], &[])]));
    assert_eq!(world.clients("x/a"), "y/a y/b");
    assert_eq!(world.tcp("y/b", "x/a", 81), Drop);
}

#[test]
fn a_defect_matches_everything_in_a_denial_and_makes_a_pass_a_drop() {
    for (written, enforced) in [(Drop, Drop), (Reject, Reject), (Pass, Drop)] {
        let world = everywhere([ingress(written, &[Peer::Defective], &[ports(Tcp, 80, 80)])]);
        let actions = [80, 81].map(|port| world.tcp("203.0.113.1", "x/a", port));
        assert_eq!(actions, [enforced, Allow]);

        let from_y = [Peer::Pods(within("y", ""))];
        let world = everywhere([ingress(written, &from_y, &[TrafficSpec::Defective])]);
        let actions = ["y/b", "z/b"].map(|from| world.over(253, from, "x/a", 0));
        assert_eq!(actions, [enforced, Allow]);
    }
}

#[test]
fn a_pass_in_the_baseline_is_a_drop() {
    assert_eq!(
        probe(&World::with(blanket("p", "baseline", 1.0, Pass))),
        Drop
    );
}

#[test]
fn a_policy_fails_closed_until_its_tier_exists() {
    let rules = [ingress(Allow, &[], &[]), ingress(Reject, &[], &[])];
    let policy = blanket("p", "mine", 1.0, Allow).rules(rules);
    let mut world = World::with(policy.clone());
    assert_eq!(probe(&world), Reject);
    let Some(Problem::Defects(defects)) = world.problem(&policy) else {
        panic!("the policy is not Failed");
    };
    assert_eq!(defects[0].field, "spec.tier");
    assert!(defects[0].reason.contains("\"mine\""));

    world.put(Input::Tier("mine".into(), Some(10)));
    assert_eq!((probe(&world), world.problem(&policy)), (Allow, None));
}
