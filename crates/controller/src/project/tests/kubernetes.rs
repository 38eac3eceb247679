use seine_model::Protocol::{Sctp, Tcp, Udp};
use seine_model::policy::Direction::{Egress, Ingress};
use seine_model::policy::{Action, PolicyId, Port, PortRange};
use seine_policy::{AppliedTo, Operator, Peer, Placement, PolicySpec, TrafficSpec};

use super::*;
use crate::project::kubernetes_policy;

fn project(spec: &str) -> PolicySpec {
    kubernetes_policy(&with_spec(spec))
}

#[test]
fn policy_types_decide_what_is_isolated_and_which_rules_count() {
    for (spec, ingress, egress, rules) in [
        ("podSelector: {}", true, false, vec![]),
        ("egress: []", true, false, vec![]),
        ("egress: [{}]", true, true, vec![Egress]),
        ("policyTypes: [], ingress: [{}]", true, false, vec![Ingress]),
        ("policyTypes: [Egress], ingress: [{}]", false, true, vec![]),
        (
            "policyTypes: [Ingress], ingress: [{}], egress: [{}]",
            true,
            false,
            vec![Ingress],
        ),
        ("policyTypes: [Egress, Ingress]", true, true, vec![]),
    ] {
        let policy = project(spec);
        assert_eq!(
            policy.placement,
            Placement::Kubernetes { ingress, egress },
            "{spec}"
        );
        assert_eq!(
            Vec::from_iter(policy.rules.iter().map(|it| it.direction)),
            rules
        );
        assert_eq!(*policy.applied_to, [AppliedTo::Pods(in_shop(all()))]);
        assert_eq!((policy.id, policy.generation), (PolicyId::of("u"), 3));
    }
}

#[test]
fn empty_lists_match_everything() {
    for rule in ["{}", "{from: [], ports: []}"] {
        let rule = &project(&format!("ingress: [{rule}]")).rules[0];
        assert!(rule.peers.is_empty() && rule.traffic.is_empty());
        assert_eq!(
            (rule.action, &rule.name, &rule.log),
            (Action::Allow, &None, &None)
        );
    }
}

#[test]
fn an_absent_namespace_selector_is_home_and_an_empty_one_is_everywhere() {
    for (peer, expected) in [
        ("podSelector: {}", Peer::Pods(in_shop(all()))),
        ("namespaceSelector: {}", Peer::Pods(across(all(), all()))),
        (
            "namespaceSelector: {matchLabels: {a: b}}, podSelector: {matchLabels: {c: d}}",
            Peer::Pods(across(label("a", "b"), label("c", "d"))),
        ),
        (
            "ipBlock: {cidr: 10.1.2.3/8, except: [10.1.2.3/16]}",
            Peer::Block(block("10.0.0.0/8", &["10.1.0.0/16"])),
        ),
        ("", Peer::Defective),
        ("ipBlock: {cidr: junk}", Peer::Defective),
        (
            "ipBlock: {cidr: 10.0.0.0/8}, podSelector: {}",
            Peer::Defective,
        ),
        (
            "podSelector: {matchExpressions: [{key: a, operator: Gt}]}",
            Peer::Defective,
        ),
    ] {
        let policy = project(&format!("egress: [{{to: [{{{peer}}}]}}]"));
        assert_eq!(
            policy.defects.is_empty(),
            expected != Peer::Defective,
            "{peer}"
        );
        assert_eq!(*policy.rules[0].peers, [expected], "{peer}");
    }
}

#[test]
fn ports_default_to_all_of_tcp() {
    let to = |protocol, port| ports(protocol, port, PortRange::ALL);
    for (port, expected) in [
        ("", to(Tcp, Port::Range(PortRange::ALL))),
        (
            "protocol: SCTP, port: 9",
            to(Sctp, Port::Range(range(9, 9))),
        ),
        ("port: 80, endPort: 90", to(Tcp, Port::Range(range(80, 90)))),
        (
            "protocol: UDP, port: dns",
            to(Udp, Port::Named("dns".into())),
        ),
        ("protocol: GRE", TrafficSpec::Defective),
    ] {
        let policy = project(&format!("ingress: [{{ports: [{{{port}}}]}}]"));
        assert_eq!(*policy.rules[0].traffic, [expected], "{port}");
    }
}

#[test]
fn a_value_that_no_label_can_have_does_not_end_isolation() {
    let policy = project(
        "podSelector: {matchExpressions: [{key: a, operator: NotIn, values: ['no good']},
            {key: b, operator: Exists}, {key: c, operator: DoesNotExist}]}",
    );
    let [AppliedTo::Pods(selected)] = &*policy.applied_to else {
        panic!("{policy:?}");
    };
    let operators = selected.pods.requirements().iter();
    let not_in = Operator::NotIn(["no good"].into_iter().collect());
    assert_eq!(
        Vec::from_iter(operators.map(|it| it.operator.clone())),
        [not_in, Operator::Exists, Operator::DoesNotExist]
    );
    assert_eq!(*policy.defects, []);
}
