//! NetworkPolicy as Kubernetes specifies it.

use seine_model::Protocol::{Sctp, Tcp, Udp};
use seine_model::policy::Action::{Allow, Drop};
use seine_model::policy::Direction::{Egress, Ingress};
use seine_model::policy::{Log, RuleId};
use seine_policy::{Input, Namespace, Peer, TrafficSpec};

use crate::build::*;
use crate::world::World;

fn into_xa(peers: &[Peer], traffic: &[TrafficSpec]) -> World {
    World::with(kubernetes("x/p", "pod=a", &[Ingress]).rules([ingress(Allow, peers, traffic)]))
}

fn out_of_xa(peers: &[Peer], traffic: &[TrafficSpec]) -> World {
    World::with(kubernetes("x/p", "pod=a", &[Egress]).rules([egress(Allow, peers, traffic)]))
}

#[test]
fn a_policy_isolates_only_its_pods_and_only_in_its_directions() {
    let world = World::with(kubernetes("x/p", "pod=a", &[Ingress]));
    assert_eq!(world.clients("x/a"), "");
    assert_eq!(world.servers("x/a"), "x/b y/a y/b z/a z/b");
    assert_eq!(world.clients("y/a"), "x/a x/b y/b z/a z/b");
}

#[test]
fn a_rule_for_a_direction_outside_the_policy_types_allows_nothing() {
    let mut world = World::with(kubernetes("x/deny", "", &[Egress]));
    world.put(kubernetes("x/p", "", &[Ingress]).rules([egress(Allow, &[], &[])]));
    assert_eq!(world.servers("x/a"), "");
}

#[test]
fn policies_add_up_and_both_ends_must_allow() {
    let mut world = into_xa(&[Peer::Pods(within("x", ""))], &[]);
    let from_y = ingress(Allow, &[Peer::Pods(across("ns=y", ""))], &[]);
    world.put(kubernetes("x/q", "", &[Ingress]).rules([from_y]));
    assert_eq!(world.clients("x/a"), "x/b y/a y/b");
    world.put(kubernetes("y/deny", "pod=b", &[Egress]));
    assert_eq!(world.clients("x/a"), "x/b y/a");
}

#[test]
fn selectors_of_one_peer_intersect_and_peers_unite() {
    let one = into_xa(&[Peer::Pods(across("ns=y", "pod=b"))], &[]);
    assert_eq!(one.clients("x/a"), "y/b");
    let two = [across("ns=y", ""), within("x", "pod=b")].map(Peer::Pods);
    assert_eq!(into_xa(&two, &[]).clients("x/a"), "x/b y/a y/b");
}

#[test]
fn not_in_and_does_not_exist_select_objects_without_the_key() {
    for (namespaces, clients) in [
        ("env!=test", "x/b z/a z/b"),
        ("!env", "x/b"),
        ("env", "y/a y/b z/a z/b"),
        ("env=test,other", "y/a y/b"),
    ] {
        let mut world = into_xa(&[Peer::Pods(across(namespaces, ""))], &[]);
        world.namespace("y", "env=test");
        world.namespace("z", "env=prod");
        assert_eq!(world.clients("x/a"), clients, "{namespaces}");
    }
}

#[test]
fn no_peer_is_everyone_but_an_empty_selector_is_only_pods() {
    assert_eq!(into_xa(&[], &[]).tcp("203.0.113.1", "x/a", 80), Allow);
    let pods = into_xa(&[Peer::Pods(across("", ""))], &[]);
    assert_eq!(pods.tcp("203.0.113.1", "x/a", 80), Drop);
    assert_eq!(pods.clients("x/a"), "x/b y/a y/b z/a z/b");
}

#[test]
fn a_block_and_its_exceptions_hold_for_pods_too_and_for_one_family() {
    let peer = Peer::Block(block("0.0.0.0/0", &["10.0.2.0/24", "10.0.1.3/32"]));
    let world = into_xa(&[peer], &[]);
    assert_eq!(world.clients("x/a"), "z/a");
    for (from, action) in [
        ("0.0.0.0", Allow),
        ("10.0.1.255", Allow),
        ("10.0.2.255", Drop),
        ("10.0.3.0", Allow),
        ("255.255.255.255", Allow),
        ("2001:db8::1", Drop),
    ] {
        assert_eq!(world.tcp(from, "x/a", 80), action, "{from}");
    }
}

#[test]
fn an_exception_denies_nothing_that_another_peer_allows() {
    let peers = [
        Peer::Block(block("10.0.0.0/16", &["10.0.2.0/24"])),
        Peer::Block(block("10.0.2.4/32", &[])),
        Peer::Pods(within("x", "")),
    ];
    assert_eq!(into_xa(&peers, &[]).clients("x/a"), "x/b y/a z/a z/b");
}

#[test]
fn a_range_includes_both_ends_and_holds_for_one_protocol() {
    let world = into_xa(&[], &[ports(Sctp, 32_000, 32_768)]);
    let sctp = [31_999, 32_000, 32_768, 32_769].map(|port| world.over(132, "y/b", "x/a", port));
    assert_eq!(sctp, [Drop, Allow, Allow, Drop]);
    assert_eq!(world.tcp("y/b", "x/a", 32_000), Drop);
    assert_eq!(world.over(1, "y/b", "x/a", 0), Drop);
}

#[test]
fn a_named_port_of_an_ingress_rule_is_the_receivers() {
    let mut world = into_xa(&[], &[port_named("http")]);
    world.pod("y/b", |pod| pod.ports = [http(Tcp, 80)].into());
    assert_eq!(world.tcp("y/b", "x/a", 80), Drop);
    world.pod("x/a", |pod| {
        pod.ports = [http(Tcp, 81), http(Udp, 80)].into()
    });
    assert_eq!([80, 81].map(|p| world.tcp("y/b", "x/a", p)), [Drop, Allow]);
}

#[test]
fn a_named_port_of_an_egress_rule_is_each_destinations_own() {
    for (peers, servers) in [
        (vec![], "y/a y/b"),
        (vec![Peer::Pods(across("", "pod=a"))], "y/a"),
        (
            vec![Peer::Block(block("10.0.0.0/8", &["10.0.1.0/24"]))],
            "y/b",
        ),
    ] {
        let mut world = out_of_xa(&peers, &[port_named("http")]);
        world.pod("y/a", |pod| pod.ports = [http(Tcp, 80)].into());
        // Two containers may declare the same port.
        world.pod("y/b", |pod| {
            pod.ports = [http(Tcp, 80), http(Tcp, 80)].into()
        });
        world.pod("z/a", |pod| pod.ports = [http(Tcp, 81)].into());
        world.pod("z/b", |pod| pod.ports = [http(Udp, 80)].into());
        assert_eq!(world.servers("x/a"), servers);
        assert_eq!(world.tcp("x/a", "y/a", 81), Drop);
        assert_eq!(world.tcp("x/a", "10.9.9.9", 80), Drop);
    }
}

#[test]
fn a_namespace_turns_on_logging_for_rules_and_for_isolation() {
    let rules = [81, 80].map(|port| ingress(Allow, &[], &[ports(Tcp, port, port)]));
    let policy = kubernetes("x/p", "", &[Ingress]).rules(rules);
    let ids = ["1", "isolation"].map(|key| RuleId::of(policy.spec.id, Ingress, key));
    let mut world = World::with(policy);
    for logging in [true, false] {
        let labels = labels("");
        world.put(Input::Namespace(
            "x".into(),
            Some(Namespace { labels, logging }),
        ));
        let decided = [80, 82].map(|port| {
            let judgement = world.judge(&world.connection("y/b", "x/a", port));
            judgement.ingress.decided.map(|rule| (rule.id, rule.log))
        });
        assert_eq!(
            decided,
            ids.map(|id| Some((id, logging.then(Log::default))))
        );
    }
}
