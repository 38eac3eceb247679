use seine_policy::GroupSpec::{self, Blocks, Children, Empty, Nodes, Pods, Service};

use super::*;
use crate::project::{cluster_group, group};

#[test]
fn a_group_stays_in_its_namespace_unless_it_selects_others() {
    let both = |spec: GroupSpec| (spec.clone(), spec);
    for (spec, expected) in [
        (
            "podSelector: {}",
            (Pods(across(all(), all())), Pods(in_shop(all()))),
        ),
        ("", (Empty, Pods(in_shop(all())))),
        (
            "namespaceSelector: {matchLabels: {a: null}}",
            both(Pods(across(label("a", ""), all()))),
        ),
        ("nodeSelector: {}", both(Nodes(all()))),
        (
            "ipBlocks: [{cidr: 'fd00::/8', except: ['fd01::/16']}]",
            both(Blocks([block("fd00::/8", &["fd01::/16"])].into())),
        ),
        (
            "serviceReference: {namespace: a, name: b}",
            both(Service(named("a", "b"))),
        ),
        ("childGroups: [a]", both(Children(["a".into()].into()))),
        ("childGroups: []", both(Empty)),
        ("ipBlocks: []", both(Empty)),
    ] {
        let found = (cluster_group(&with_spec(spec)), group(&with_spec(spec)));
        assert_eq!(found, expected, "{spec}");
    }
}

#[test]
fn a_defective_group_names_the_field() {
    for (spec, field) in [
        (
            "externalEntitySelector: {}, namespaceSelector: {}",
            "spec.externalEntitySelector",
        ),
        ("podSelector: {}, childGroups: [a]", "spec"),
        ("namespaceSelector: {}, nodeSelector: {}", "spec"),
        (
            "podSelector: {matchLabels: {a: 1}}",
            "spec.podSelector.matchLabels",
        ),
        (
            "ipBlocks: [{cidr: 10.0.0.0/8}, {}]",
            "spec.ipBlocks[1].cidr",
        ),
        (
            "ipBlocks: [{cidr: 10.0.0.0/8}, {cidr: 224.0.0.0/4}]",
            "spec.ipBlocks",
        ),
    ] {
        let found = group(&with_spec(spec));
        assert!(
            matches!(&found, GroupSpec::Defective(defect) if defect.field == field),
            "{spec}: {found:?}"
        );
    }
}
