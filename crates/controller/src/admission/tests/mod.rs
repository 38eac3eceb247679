mod egress;

use std::collections::BTreeSet;

use seine_api::crd;
use seine_policy::DEFAULT_TIERS;
use serde_json::{Value, json};

use super::question::{self, Other, Question};
use super::validation::Verdict;
use super::*;

const ON: Gates = Gates {
    antrea_policy: true,
    egress: true,
};
const POLICY: &str = "ClusterNetworkPolicy";
const APPLIED: &str = "priority: 1, appliedTo: [{podSelector: {}}]";

fn object(name: &str, spec: &str) -> Value {
    let spec: Value = serde_saphyr::from_str(&format!("{{{spec}}}")).unwrap();
    json!({"metadata": {"name": name}, "spec": spec})
}

/// From the spec `old` to the spec `new`.
fn request(kind: &str, name: &str, old: Option<&str>, new: Option<&str>) -> Request {
    let operation = match (old, new) {
        (None, _) => "CREATE",
        (_, None) => "DELETE",
        _ => "UPDATE",
    };
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "7", "operation": operation, "namespace": "shop", "userInfo": {"username": "ann"},
        "kind": {"group": "crd.antrea.io", "version": "v1beta1", "kind": kind},
        "resource": {"group": "crd.antrea.io", "version": "v1beta1", "resource": "any"},
        "object": new.map(|spec| object(name, spec)),
        "oldObject": old.map(|spec| object(name, spec)),
    }});
    decode(review.to_string().as_bytes()).unwrap()
}

fn judge(kind: &str, name: &str, old: Option<&str>, new: Option<&str>) -> Verdict {
    Validator::new(ON, "seine").judge(&request(kind, name, old, new))
}

fn others<S: DeserializeOwned>(objects: &[(&str, &str)]) -> Vec<Other<S>> {
    let objects = objects.iter().map(|(name, spec)| object(name, spec));
    serde_json::from_value(objects.collect()).unwrap()
}

#[test]
fn what_is_no_review_gets_an_error() {
    let empty = r#"{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}"#;
    for body in ["", "[]", "{\"request\": 1}", empty] {
        assert!(decode(body.as_bytes()).is_err(), "{body}");
    }
}

#[test]
fn only_a_newly_named_custom_tier_is_looked_up() {
    let spec = |tier| format!("{APPLIED}, tier: '{tier}'");
    let edited = format!("{}, ingress: [{{action: Drop}}]", spec("mine"));
    let asks = || Some(Question::TierExists("mine".into()));
    for (old, new, expected) in [
        (None, spec(""), None),
        (None, spec("baseline"), None),
        (None, spec("NetworkOps"), None),
        (None, spec("mine"), asks()),
        (Some(spec("platform")), spec("mine"), asks()),
        (Some(spec("mine")), edited, None),
    ] {
        for kind in [POLICY, "NetworkPolicy"] {
            let verdict = judge(kind, "p", old.as_deref(), Some(&new));
            assert_eq!(verdict.unwrap(), expected, "{new}");
        }
    }
}

#[test]
fn only_a_defect_that_the_request_adds_is_refused() {
    let fqdn = "{name: f, action: Drop, to: [{fqdn: a.example}]}";
    let twins = "{action: Allow}, {action: Allow}";
    let spec = |rules: &str| format!("{APPLIED}, egress: [{rules}]");
    for (old, new, refused) in [
        (None, fqdn.into(), Some("[0].to[0].fqdn")),
        (Some(""), fqdn.into(), Some("[0].to[0].fqdn")),
        (Some(fqdn), String::new(), None),
        (Some(fqdn), format!("{{action: Allow}}, {fqdn}"), None),
        (
            Some(fqdn),
            fqdn.replace("name: f", "name: g, ports: [{}]"),
            None,
        ),
        (
            Some(fqdn),
            fqdn.replace("a.example", "b.example"),
            Some("[0].to[0].fqdn"),
        ),
        (
            Some(fqdn),
            fqdn.replace("}]", "}, {fqdn: a.example}]"),
            Some("[0].to[1].fqdn"),
        ),
        (
            Some(fqdn),
            fqdn.replace("}]", ", scope: ClusterSet}]"),
            Some("[0].to[0].scope"),
        ),
        (None, twins.into(), Some("[1].name")),
        (Some(twins), format!("{{action: Drop}}, {twins}"), None),
    ] {
        let found = match judge(POLICY, "p", old.map(spec).as_deref(), Some(&spec(&new))) {
            Ok(None) => Vec::new(),
            Err(Refusal::Defects(defects)) => defects.into_iter().map(|it| it.field).collect(),
            other => panic!("{other:?}"),
        };
        let expected = Vec::from_iter(refused.map(|field| format!("spec.egress{field}")));
        assert_eq!(found, expected, "{old:?} to {new}");
    }
}

#[test]
fn a_refusal_names_the_first_fields_and_counts_the_rest() {
    let peers = ["{fqdn: a.example}"; 12].join(", ");
    let spec = format!("{APPLIED}, egress: [{{action: Drop, to: [{peers}]}}]");
    let message = judge(POLICY, "p", None, Some(&spec))
        .unwrap_err()
        .to_string();
    let first = "spec.egress[0].to[0].fqdn: Seine does not support fqdn yet: select";
    assert!(
        message.starts_with(first) && message.ends_with("; and 2 more"),
        "{message}"
    );
}

#[test]
fn a_tier_keeps_its_priority_and_clear_of_the_default_ones() {
    use Refusal::*;
    let fits = |priority| {
        Ok(Some(Question::TierFits {
            name: "mine".into(),
            priority,
        }))
    };
    let (first, described) = (Some("priority: 50"), Some("priority: 50, description: x"));
    for (name, old, new, expected) in [
        ("mine", None, Some("priority: 0"), fits(0)),
        ("mine", None, Some("priority: 249"), fits(249)),
        ("mine", None, first, Err(ReservedPriority)),
        ("mine", None, Some("priority: 251"), Err(ReservedPriority)),
        ("platform", None, Some("priority: 7"), Err(DefaultTierName)),
        ("mine", first, described, Ok(None)),
        ("mine", first, Some("priority: 7"), Err(ChangedPriority)),
        ("emergency", first, first, Ok(None)),
        ("emergency", first, described, Ok(None)),
        (
            "emergency",
            first,
            Some("priority: 7"),
            Err(ChangedPriority),
        ),
        ("emergency", first, None, Err(DeletedDefaultTier)),
        (
            "mine",
            first,
            None,
            Ok(Some(Question::TierUnused("mine".into()))),
        ),
    ] {
        assert_eq!(
            judge("Tier", name, old, new),
            expected,
            "{name}: {old:?} to {new:?}"
        );
    }
}

#[test]
fn the_default_tiers_can_be_created_and_the_controller_can_restore_them() {
    let definitions = json!(crd::definitions()).to_string();
    for (name, priority) in DEFAULT_TIERS {
        let spec = format!("priority: {priority}");
        assert_eq!(judge("Tier", name, None, Some(&spec)), Ok(None));
        assert!(
            definitions.contains(&format!("'{name}': {priority}")),
            "the CEL lacks {name}"
        );

        let mut request = request("Tier", name, Some("priority: 5"), Some(&spec));
        request.user_info.username = Some("system:serviceaccount:seine:seine-controller".into());
        assert_eq!(Validator::new(ON, "seine").judge(&request), Ok(None));
        let stranger = Validator::new(ON, "elsewhere").judge(&request);
        assert_eq!(stranger, Err(Refusal::ChangedPriority));
    }
}

#[test]
fn a_new_tier_needs_a_free_priority_and_room() {
    let custom = Vec::from_iter((1..=14).map(|n| (format!("t{n}"), format!("priority: {n}"))));
    let mut specs = vec![("platform", "priority: 200")];
    specs.extend(custom.iter().map(|(name, spec)| (&**name, &**spec)));
    let full = others(&specs);
    for (name, priority, tiers, expected) in [
        ("new", 20, &full[..14], Ok(())),
        ("new", 1, &full[..14], Err(Refusal::TakenPriority(1))),
        ("new", 20, &full[..], Err(Refusal::TooManyTiers)),
        ("t1", 1, &full[..], Ok(())),
    ] {
        assert_eq!(question::tier_fits(name, priority, tiers), expected);
    }
    assert_eq!(question::tier_exists(&"t3".into(), &full), Ok(()));
    assert!(question::tier_exists(&"T3".into(), &full).is_err());
}

#[test]
fn a_tier_is_in_use_by_the_policies_that_name_it() {
    let policies = others(&[("a", "tier: mine"), ("mine", "tier: other"), ("c", "")]);
    let found = Vec::from_iter(policies.iter().map(|it| question::tier_unused("mine", it)));
    assert_eq!(found, [Err(Refusal::TierInUse), Ok(()), Ok(())]);
}

#[test]
fn only_children_that_a_group_gains_are_looked_up() {
    let asks = |namespace: Option<&str>| {
        Ok(Some(Question::GroupNests {
            namespace: namespace.map(Into::into),
            name: "g".into(),
            added: ["b".into()].into(),
        }))
    };
    for (kind, old, new, expected) in [
        ("Group", None, "podSelector: {}", Ok(None)),
        ("Group", None, "childGroups: [b]", asks(Some("shop"))),
        (
            "ClusterGroup",
            Some("childGroups: [a]"),
            "childGroups: [a, b]",
            asks(None),
        ),
        (
            "Group",
            Some("childGroups: [g, b]"),
            "childGroups: [g]",
            Ok(None),
        ),
        (
            "Group",
            Some("childGroups: [b]"),
            "childGroups: [g]",
            Err(Refusal::OwnChild),
        ),
    ] {
        assert_eq!(judge(kind, "g", old, Some(new)), expected, "{new}");
    }
    let unsupported = judge("Group", "g", None, Some("externalEntitySelector: {}"));
    assert!(matches!(unsupported, Err(Refusal::Defects(_))));
}

#[test]
fn groups_nest_one_level_in_either_order_of_creation() {
    let added = BTreeSet::from(["child".into()]);
    let too_deep = || Err(Refusal::ChildHasChildren("child".into()));
    for (other, expected) in [
        (("child", "podSelector: {}"), Ok(())),
        (("child", "childGroups: []"), Ok(())),
        (("sibling", "childGroups: [child]"), Ok(())),
        (("child", "childGroups: [leaf]"), too_deep()),
        (("child", "childGroups: [g]"), too_deep()),
        (("parent", "childGroups: [g]"), Err(Refusal::HasParent)),
        // Its own stored version, which the request replaces.
        (("g", "childGroups: [g]"), Ok(())),
    ] {
        let found = question::group_nests("g", &added, &others(&[other])[0]);
        assert_eq!(found, expected, "{other:?}");
    }
}

#[test]
fn with_the_gate_off_objects_can_only_go() {
    let off = Validator::new(
        Gates {
            antrea_policy: false,
            ..ON
        },
        "seine",
    );
    for kind in [POLICY, "NetworkPolicy", "Tier", "ClusterGroup", "Group"] {
        let request = |old, new| request(kind, "application", old, new);
        assert_eq!(off.judge(&request(None, Some(""))), Err(Refusal::GateOff));
        assert_eq!(off.judge(&request(Some(""), None)), Ok(None));

        let mut update = request(Some(""), Some(""));
        assert_eq!(off.judge(&update), Err(Refusal::GateOff));
        let stored = &mut update.old_object.as_mut().unwrap().metadata;
        stored.deletion_timestamp = serde_json::from_value(json!("2026-01-01T00:00:00Z")).unwrap();
        assert_eq!(off.judge(&update), Ok(None));
    }
}

#[test]
fn the_tier_and_rule_names_are_filled_in_where_a_policy_lacks_them() {
    let bare =
        "ingress: [{name: a, action: Drop}, {action: Drop}], egress: [{name: '', action: Pass}]";
    let all = vec![
        "/spec/tier application",
        "/spec/ingress/1/name ingress-drop-",
        "/spec/egress/0/name egress-pass-",
    ];
    for (kind, old, new, expected) in [
        (POLICY, None, bare, all.clone()),
        ("NetworkPolicy", Some(""), bare, all),
        (POLICY, Some(bare), bare, vec![]),
        (POLICY, None, "tier: mine", vec![]),
        (POLICY, None, "ingress: [{action: allow}]", vec![]),
        ("Tier", None, "priority: 1", vec![]),
    ] {
        let response = mutation::respond(&request(kind, "p", old, Some(new)));
        assert!(response.allowed && response.uid == "7");
        let patch = response.patch.unwrap_or(b"[]".into());
        let patch: Vec<Value> = serde_json::from_slice(&patch).unwrap();
        assert_eq!(patch.len(), expected.len(), "{new}");
        for (operation, expected) in patch.iter().zip(expected) {
            let found = ["op", "path", "value"].map(|key| operation[key].as_str().unwrap());
            assert!(
                found.join(" ").starts_with(&format!("add {expected}")),
                "{found:?}"
            );
        }
    }
}

#[test]
fn any_review_is_refused_or_gets_an_answer_for_its_uid() {
    let rule = "{name: a, action: Allow, from: [{ipBlock: {cidr: 10.0.0.0/8}}], ports: [{port: 1, endPort: 2}]}";
    let specs = [
        (POLICY, format!("{APPLIED}, tier: own, ingress: [{rule}]")),
        (
            "Egress",
            "appliedTo: {}, egressIP: 192.0.2.1, externalIPPool: a".to_owned(),
        ),
        (
            "ExternalIPPool",
            "ipRanges: [{start: '::1', end: '::9'}], nodeSelector: {}".to_owned(),
        ),
    ];
    for (kind, spec) in specs {
        let request = request(kind, "a", Some(&spec), Some(&spec));
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        let damaged = seine_damage::json(review, 1000).map(|it| it.to_string());
        let requests = Vec::from_iter(damaged.filter_map(|it| decode(it.as_bytes()).ok()));
        assert!(requests.len() > 200, "{}", requests.len());
        for request in requests {
            drop(Validator::new(ON, "seine").judge(&request));
            assert_eq!(mutation::respond(&request).uid, request.uid);
        }
    }
}
