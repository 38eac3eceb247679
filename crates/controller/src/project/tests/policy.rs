use std::collections::BTreeSet;

use seine_api::crd;
use seine_model::Protocol::{Tcp, Udp};
use seine_model::policy::{Action, Direction, Log, Priority};
use seine_policy::{AppliedTo, GroupName, Peer, Placement, PolicySpec};

use super::*;
use crate::project::selector::no_pods;
use crate::project::{cluster_policy, missing_rule_names, namespaced_policy, unreadable_policy};

const APPLIED: &str = "priority: 1, appliedTo: [{podSelector: {}}]";

fn cluster(spec: &str) -> PolicySpec {
    cluster_policy(&with_spec(spec))
}

/// A ClusterNetworkPolicy and a NetworkPolicy with this spec.
fn both(spec: &str) -> [PolicySpec; 2] {
    [cluster(spec), namespaced_policy(&with_spec(spec))]
}

fn egress(rule: &str) -> String {
    format!("{APPLIED}, egress: [{{action: Drop, {rule}}}]")
}

fn group(namespace: Option<&str>) -> GroupName {
    GroupName {
        namespace: namespace.map(Into::into),
        name: "g".into(),
    }
}

fn names(policy: &PolicySpec) -> Vec<&str> {
    let rules = policy.rules.iter();
    rules.map(|rule| rule.name.as_deref().unwrap()).collect()
}

#[test]
fn the_tier_is_application_unless_named() {
    for (written, name) in [
        ("''", "application"),
        ("SecurityOps", "securityops"),
        ("Mine", "Mine"),
    ] {
        let policy = cluster(&format!("tier: {written}, priority: 2.5"));
        let (name, priority) = (name.into(), Priority::try_from(2.5).unwrap());
        assert_eq!(policy.placement, Placement::Tier { name, priority });
    }
}

#[test]
fn rules_keep_their_order_action_and_log() {
    let policy = cluster(&format!(
        "{APPLIED}, egress: [{{name: c, action: Pass, logLabel: unused}}, {{name: d, action: Drop}}],
        ingress: [{{name: b, action: Reject, enableLogging: true, logLabel: x}},
            {{name: a, action: Allow, enableLogging: true}}]"
    ));
    let log = |label: Option<&str>| {
        Some(Log {
            label: label.map(Into::into),
        })
    };
    assert_eq!(names(&policy), ["b", "a", "c", "d"]);
    assert_eq!(
        Vec::from_iter(
            policy
                .rules
                .iter()
                .map(|it| (it.direction, it.action, it.log.clone()))
        ),
        [
            (Direction::Ingress, Action::Reject, log(Some("x"))),
            (Direction::Ingress, Action::Allow, log(None)),
            (Direction::Egress, Action::Pass, None),
            (Direction::Egress, Action::Drop, None),
        ]
    );
    assert!(
        policy
            .rules
            .iter()
            .all(|it| it.peers.is_empty() && it.traffic.is_empty())
    );
    assert_eq!(*policy.defects, []);
}

#[test]
fn applied_to_is_read_in_the_policys_scope_at_either_level() {
    let account = AppliedTo::ServiceAccount(named("a", "b"));
    for (entry, expected) in [
        (
            "podSelector: {}",
            [across(all(), all()), in_shop(all())].map(AppliedTo::Pods),
        ),
        ("", [no_pods(), in_shop(all())].map(AppliedTo::Pods)),
        (
            "group: g",
            [None, Some("shop")].map(group).map(AppliedTo::Group),
        ),
        (
            "serviceAccount: {namespace: a, name: b}",
            [account.clone(), account],
        ),
    ] {
        let list = format!("appliedTo: [{{{entry}}}]");
        let of_policy = both(&format!("priority: 1, {list}"));
        let of_rule = both(&format!("priority: 1, ingress: [{{action: Drop, {list}}}]"));
        assert!(
            of_policy
                .iter()
                .chain(&of_rule)
                .all(|it| it.defects.is_empty())
        );
        let expected = expected.map(|entry| Box::from([entry]));
        assert_eq!(of_policy.map(|it| it.applied_to), expected);
        assert_eq!(of_rule.map(|it| it.rules[0].applied_to.clone()), expected);
    }
}

#[test]
fn peers_are_read_in_the_policys_scope() {
    let same = |peer: Peer| [peer.clone(), peer];
    for (rule, expected) in [
        (
            "to: [{podSelector: {}}]",
            [across(all(), all()), in_shop(all())].map(Peer::Pods),
        ),
        ("to: [{}]", [no_pods(), in_shop(all())].map(Peer::Pods)),
        (
            "to: [{group: g}]",
            [None, Some("shop")].map(group).map(Peer::Group),
        ),
        (
            "to: [{namespaceSelector: {matchLabels: {a: b}}, group: '', fqdn: '', scope: Cluster}]",
            same(Peer::Pods(across(label("a", "b"), all()))),
        ),
        (
            "to: [{namespaces: {match: Self}, podSelector: {matchLabels: {a: b}}}]",
            same(Peer::SameNamespace(label("a", "b"))),
        ),
        (
            "to: [{namespaces: {sameLabels: [b, x.io/a, b]}}]",
            same(Peer::SameLabels {
                keys: ["b".into(), "x.io/a".into()].into(),
                pods: all(),
            }),
        ),
        (
            "to: [{serviceAccount: {namespace: a, name: b}}]",
            same(Peer::ServiceAccount(named("a", "b"))),
        ),
        ("to: [{nodeSelector: {}}]", same(Peer::Nodes(all()))),
        (
            "to: [{ipBlock: {cidr: 10.0.0.1/8}, podSelector: {}}]",
            same(Peer::Block(block("10.0.0.0/8", &[]))),
        ),
        (
            "toServices: [{namespace: a, name: b}]",
            same(Peer::Service(named("a", "b"))),
        ),
        (
            "toServices: [{name: b}]",
            [named("", "b"), named("shop", "b")].map(Peer::Service),
        ),
        ("toServices: []", same(Peer::Pods(no_pods()))),
    ] {
        for (policy, expected) in both(&egress(rule)).into_iter().zip(expected) {
            assert_eq!(*policy.defects, [], "{rule}");
            assert_eq!(*policy.rules[0].peers, [expected], "{rule}");
        }
    }
}

#[test]
fn ports_and_protocols_are_alternatives() {
    let policy = cluster(&egress(
        "ports: [{}, {port: 0}, {port: 0, endPort: 9}, {protocol: UDP, port: dns, sourcePort: 5},
            {port: 7, sourcePort: 5, sourceEndPort: 65535}],
        protocols: [{icmp: {}}, {icmp: {icmpType: 8, icmpCode: 0}}]",
    ));
    let any = PortRange::ALL;
    let icmp = |kind, code| TrafficSpec::Traffic(Traffic::Icmp { kind, code });
    assert_eq!(
        *policy.rules[0].traffic,
        [
            ports(Tcp, Port::Range(any), any),
            ports(Tcp, Port::Range(any), any),
            ports(Tcp, Port::Range(range(0, 9)), any),
            ports(Udp, Port::Named("dns".into()), range(5, 5)),
            ports(Tcp, Port::Range(range(7, 7)), range(5, 65_535)),
            icmp(None, None),
            icmp(Some(8), Some(0)),
        ]
    );
}

#[test]
fn a_defective_peer_keeps_its_place_and_names_its_field() {
    let long = format!("podSelector: {{matchLabels: {{a: {}}}}}", "x".repeat(64));
    for (peer, field) in [
        ("fqdn: example.com", ".fqdn"),
        (
            "externalEntitySelector: {}, namespaceSelector: {}",
            ".externalEntitySelector",
        ),
        ("podSelector: {}, scope: ClusterSet", ".scope"),
        ("group: g, podSelector: {}", ""),
        ("serviceAccount: {name: a}, nodeSelector: {}", ""),
        ("nodeSelector: {}, ipBlock: {cidr: 10.0.0.0/8}", ""),
        ("namespaces: {match: Self}, namespaceSelector: {}", ""),
        ("namespaces: {sameLabels: []}", ".namespaces"),
        ("namespaces: {match: Self, sameLabels: [a]}", ".namespaces"),
        (
            "namespaces: {sameLabels: [a, 'a b']}",
            ".namespaces.sameLabels[1]",
        ),
        ("ipBlock: {}", ".ipBlock.cidr"),
        (
            "ipBlock: {cidr: 10.0.0.0/8, except: [11.0.0.0/16]}",
            ".ipBlock.except[0]",
        ),
        (
            "ipBlock: {cidr: 10.0.0.0/8, except: [10.0.0.0/8]}",
            ".ipBlock.except[0]",
        ),
        (
            "ipBlock: {cidr: '::/0', except: [10.0.0.0/8]}",
            ".ipBlock.except[0]",
        ),
        (
            "nodeSelector: {matchLabels: {A.io/b: c}}",
            ".nodeSelector.matchLabels",
        ),
        (
            "podSelector: {matchLabels: {a/b/c: d}}",
            ".podSelector.matchLabels",
        ),
        (&long, ".podSelector.matchLabels"),
        (
            "podSelector: {matchExpressions: [{key: a}]}",
            ".podSelector.matchExpressions[0]",
        ),
        (
            "podSelector: {matchExpressions: [{key: a, operator: NotIn}]}",
            ".podSelector.matchExpressions[0]",
        ),
        (
            "podSelector: {matchExpressions: [{key: a, operator: Exists, values: [b]}]}",
            ".podSelector.matchExpressions[0]",
        ),
        (
            "podSelector: {matchExpressions: [{operator: Exists}]}",
            ".podSelector.matchExpressions[0].key",
        ),
    ] {
        let policy = cluster(&egress(&format!("to: [{{group: g}}, {{{peer}}}]")));
        let peers = [Peer::Group(group(None)), Peer::Defective];
        assert_eq!(*policy.rules[0].peers, peers, "{peer}");
        assert_eq!(
            fields(&policy.defects),
            [format!("spec.egress[0].to[1]{field}")]
        );
    }
    for (rule, field) in [
        (
            "toServices: [{name: a, scope: ClusterSet}]",
            "toServices[0].scope",
        ),
        ("toServices: [{name: a}], to: [{group: g}]", "toServices"),
        ("toServices: [{name: a}], ports: [{}]", "toServices"),
    ] {
        let policy = cluster(&egress(rule));
        assert_eq!(*policy.rules[0].peers, [Peer::Defective], "{rule}");
        assert_eq!(fields(&policy.defects), [format!("spec.egress[0].{field}")]);
    }
}

#[test]
fn defective_traffic_keeps_its_place_and_names_its_field() {
    for (rule, field) in [
        ("ports: [{port: 65536}]", "ports[0]"),
        ("ports: [{port: -1}]", "ports[0]"),
        ("ports: [{port: ''}]", "ports[0]"),
        ("ports: [{endPort: 9}]", "ports[0]"),
        ("ports: [{port: web, endPort: 9}]", "ports[0]"),
        ("ports: [{port: 10, endPort: 9}]", "ports[0]"),
        ("ports: [{sourceEndPort: 9}]", "ports[0]"),
        ("ports: [{sourcePort: 10, sourceEndPort: 9}]", "ports[0]"),
        ("protocols: [{igmp: {}}]", "protocols[0].igmp"),
        ("protocols: [{}]", "protocols[0]"),
        (
            "protocols: [{icmp: {icmpType: 256}}]",
            "protocols[0].icmp.icmpType",
        ),
    ] {
        let policy = cluster(&egress(rule));
        assert_eq!(*policy.rules[0].traffic, [TrafficSpec::Defective], "{rule}");
        assert_eq!(fields(&policy.defects), [format!("spec.egress[0].{field}")]);
    }
}

#[test]
fn l7_protocols_make_the_whole_rule_defective() {
    let policy = cluster(&egress("l7Protocols: [{http: {}}]"));
    assert!(policy.rules[0].defective);
    assert_eq!(fields(&policy.defects), ["spec.egress[0].l7Protocols"]);
    assert!(!cluster(&egress("l7Protocols: []")).rules[0].defective);
}

#[test]
fn a_defective_applied_to_selects_no_pod_and_leaves_the_others() {
    for (entry, field) in [
        ("nodeSelector: {}", ".nodeSelector"),
        ("service: {name: a}", ".service"),
        ("externalEntitySelector: {}", ".externalEntitySelector"),
        ("group: g, podSelector: {}", ""),
        ("serviceAccount: {}, namespaceSelector: {}", ""),
        (
            "podSelector: {matchLabels: {'': a}}",
            ".podSelector.matchLabels",
        ),
    ] {
        let [_, policy] = both(&format!(
            "priority: 1, appliedTo: [{{{entry}}}, {{group: g}}]"
        ));
        assert_eq!(*policy.applied_to, [AppliedTo::Group(group(Some("shop")))]);
        assert_eq!(
            fields(&policy.defects),
            [format!("spec.appliedTo[0]{field}")]
        );
    }
}

#[test]
fn what_is_wrong_between_fields_is_a_defect() {
    let own = "{action: Drop, appliedTo: [{group: g}]}";
    let multicast = "{ipBlock: {cidr: 224.0.0.0/4}}";
    for (spec, expected) in [
        (String::new(), vec!["spec.priority", "spec.appliedTo"]),
        (
            "priority: 1, ingress: [{action: Drop}]".into(),
            vec!["spec.appliedTo"],
        ),
        (
            format!("{APPLIED}, egress: [{own}]"),
            vec!["spec.egress[0].appliedTo"],
        ),
        (
            format!("priority: 1, egress: [{own}], ingress: [{{action: Drop}}]"),
            vec!["spec.ingress[0].appliedTo"],
        ),
        (
            format!("{APPLIED}, tier: Baseline, ingress: [{{action: Pass}}]"),
            vec!["spec.ingress[0].action"],
        ),
        (
            format!("{APPLIED}, ingress: [{{}}]"),
            vec!["spec.ingress[0].action"],
        ),
        (
            egress(&format!("to: [{multicast}, {{podSelector: {{}}}}]")),
            vec![],
        ),
        (
            egress(&format!(
                "to: [{multicast}, {{ipBlock: {{cidr: 10.0.0.0/8}}}}]"
            )),
            vec!["spec.egress[0].to"],
        ),
        (
            format!("{APPLIED}, egress: [{{action: Reject, to: [{multicast}]}}]"),
            vec!["spec.egress[0].to"],
        ),
    ] {
        assert_eq!(fields(&cluster(&spec).defects), expected, "{spec}");
    }
}

#[test]
fn a_made_up_name_depends_on_its_rule_alone() {
    let first = cluster(&format!("{APPLIED}, ingress: [{{action: Allow}}]"));
    let second = cluster("ingress: [{action: Drop}, {action: Allow, name: '', from: []}]");
    // Were this to change, so would the ids of stored rules, and their counters.
    assert_eq!(names(&first), ["ingress-allow-5df98b4"]);
    assert_eq!(names(&second)[1], names(&first)[0]);
}

#[test]
fn duplicate_names_are_a_defect_and_become_distinct() {
    let policy = cluster(&format!(
        "{APPLIED}, ingress: [{{name: a, action: Drop}}, {{name: a, action: Allow}}],
        egress: [{{name: 'a#2', action: Drop}}, {{name: a, action: Drop}}, {{action: Drop}}, {{action: Drop}}]"
    ));
    assert_eq!(names(&policy)[..4], ["a", "a#3", "a#2", "a#4"]);
    assert_eq!(BTreeSet::from_iter(names(&policy)).len(), 6);
    assert_eq!(
        fields(&policy.defects),
        [
            "spec.ingress[1].name",
            "spec.egress[1].name",
            "spec.egress[3].name"
        ]
    );
}

#[test]
fn a_made_up_name_gives_way_to_a_different_rule_that_has_it() {
    let made_up = |spec: &str| {
        missing_rule_names(&read::<crd::PolicySpec>(spec))
            .remove(0)
            .2
    };
    let name = made_up("ingress: [{action: Drop}]");
    let beside = |rule: &str| {
        made_up(&format!(
            "ingress: [{{action: Drop}}, {{name: {name}, {rule}}}]"
        ))
    };
    assert_ne!(beside("action: Drop, enableLogging: true"), name);
    assert_eq!(beside("action: Drop"), name);
}

fn piecewise(spec: &str) -> PolicySpec {
    let metadata = with_spec::<crd::NetworkPolicy>("").metadata;
    unreadable_policy(&metadata, &read(&format!("{{{spec}}}")))
}

#[test]
fn a_policy_that_is_unreadable_outside_its_spec_is_enforced_as_written() {
    let spec = format!("tier: platform, {}", egress("to: [{group: g}]"));
    assert_eq!(piecewise(&spec), namespaced_policy(&with_spec(&spec)));
}

#[test]
fn an_unreadable_rule_is_defective_and_leaves_the_others() {
    let policy = piecewise(
        "priority: 1, appliedTo: [{podSelector: 7}, {group: g}],
        ingress: [{name: a, action: Allow, ports: [{protocol: QUIC}]}, {name: b, action: Shun}],
        egress: [{name: c, action: Reject, to: [{group: g}]},
            {name: d, action: Reject, to: [{group: g}], ports: 7}]",
    );
    assert_eq!(*policy.applied_to, [AppliedTo::Group(group(Some("shop")))]);
    let rules = policy.rules.iter();
    assert_eq!(
        Vec::from_iter(rules.map(|it| (it.action, it.defective, it.peers.len()))),
        [
            (Action::Allow, true, 0),
            (Action::Drop, true, 0),
            (Action::Reject, false, 1),
            (Action::Reject, true, 0),
        ]
    );
    assert_eq!(
        fields(&policy.defects),
        [
            "spec.ingress[0]",
            "spec.ingress[1]",
            "spec.egress[1]",
            "spec.appliedTo[0]",
            "spec.ingress[1].action"
        ]
    );
}
