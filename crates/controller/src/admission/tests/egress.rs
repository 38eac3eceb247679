use super::*;
use crate::egress::FIELD_MANAGER;
use crate::egress::grant::{ANNOTATION, Grant};

const POOL: &str = "ExternalIPPool";
const HELD: &str = "externalIPPool: p, egressIP: 192.0.2.10";

fn ranges(first: u8, last: u8) -> String {
    format!("ipRanges: [{{start: 192.0.2.{first}, end: 192.0.2.{last}}}]")
}

/// In a cluster where pool `p` has .10 to .20, Egress `held` has .10, and `fixed` the static .11.
fn answer(request: &Request) -> Result<(), String> {
    let pools = others(&[("junk", "ipRanges: 7"), ("p", &ranges(10, 20))]);
    let egresses = others(&[("held", HELD), ("fixed", "egressIP: 192.0.2.11")]);
    let verdict = Validator::new(ON, "seine").judge(request);
    let verdict = verdict.and_then(|question| match question {
        None => Ok(()),
        Some(Question::RangesFit(growth)) => pools.iter().try_for_each(|it| growth.avoids(it)),
        Some(Question::AddressFits(claim)) => {
            pools.iter().try_for_each(|it| claim.is_within(it))?;
            egresses.iter().try_for_each(|it| claim.avoids(it))
        }
        Some(other) => panic!("{other:?}"),
    });
    verdict.map_err(|refusal| refusal.to_string())
}

#[track_caller]
fn expect(request: &Request, words: Option<&str>) {
    match (answer(request), words) {
        (Ok(()), None) => {}
        (Err(message), Some(words)) if message.contains(words) => {}
        (answer, _) => panic!("{answer:?} for {:?}", request.object),
    }
}

#[test]
fn a_pool_may_grow_into_free_addresses_and_never_shrinks() {
    let subnet = "subnetInfo: {gateway: 192.0.2.1, prefixLength: 24}";
    let cidr = "ipRanges: [{cidr: 192.0.2.16/30}]";
    for (name, old, new, words) in [
        ("q", None, ranges(21, 30), None),
        ("q", None, ranges(20, 30), Some("first at 192.0.2.20")),
        ("q", None, cidr.into(), Some("first at 192.0.2.17")),
        ("q", None, ranges(9, 1), Some("ipRanges[0]")),
        (
            "q",
            None,
            format!("{}, {subnet}", ranges(30, 40)),
            Some("subnetInfo"),
        ),
        ("q", Some(ranges(21, 30)), ranges(20, 30), Some("overlap")),
        ("q", Some(ranges(20, 30)), ranges(20, 31), None),
        ("q", Some(ranges(9, 1)), ranges(1, 9), None),
        ("p", Some(ranges(10, 20)), ranges(5, 25), None),
        ("p", Some(ranges(10, 20)), ranges(11, 25), Some("shrink")),
        (
            "p",
            Some(ranges(10, 20)),
            "ipRanges: []".into(),
            Some("shrink"),
        ),
        ("p", Some(cidr.into()), ranges(17, 18), None),
    ] {
        expect(&request(POOL, name, old.as_deref(), Some(&new)), words);
    }
}

#[test]
fn an_egress_may_newly_ask_only_for_a_free_address_of_its_pool() {
    let from = |pool, last| format!("externalIPPool: {pool}, egressIP: 192.0.2.{last}");
    let fixed = |last| format!("egressIP: 192.0.2.{last}");
    let edited = |spec| format!("{spec}, appliedTo: {{podSelector: {{}}}}");
    for (name, old, new, words) in [
        ("e", None, "externalIPPool: p".into(), None),
        ("e", None, from("p", 20), None),
        ("e", None, from("later", 99), None),
        ("e", None, from("p", 21), Some("21 is not an address of")),
        ("e", None, from("p", 10), Some("another Egress has")),
        ("e", None, from("p", 11), Some("another Egress has")),
        ("e", None, fixed(10), Some("another Egress has")),
        ("e", None, fixed(11), None),
        ("e", Some(from("p", 21)), edited(from("p", 21)), None),
        ("e", Some(from("q", 21)), from("p", 21), Some("is not an")),
        ("held", Some(HELD.into()), fixed(10), None),
    ] {
        expect(&request("Egress", name, old.as_deref(), Some(&new)), words);
    }
}

#[test]
fn what_is_wrong_or_not_supported_is_refused_by_name() {
    let bandwidth = "externalIPPool: p, bandwidth: {rate: 1M, burst: 1M}";
    let selector = "egressIP: 192.0.2.1, appliedTo: {podSelector: {matchLabels: {'a b': c}}}";
    for (spec, field) in [
        ("", "spec.egressIP"),
        ("egressIP: 127.0.0.1", "spec.egressIP"),
        (bandwidth, "spec.bandwidth"),
        ("egressIPs: [192.0.2.1]", "spec.egressIPs"),
        ("externalIPPools: [p]", "spec.externalIPPools"),
        (selector, "spec.appliedTo.podSelector"),
    ] {
        expect(&request("Egress", "e", None, Some(spec)), Some(field));
    }
    let stored = bandwidth.replace("Pool: p", "Pool: q");
    expect(
        &request("Egress", "e", Some(&stored), Some(bandwidth)),
        None,
    );
}

#[test]
fn each_gate_refuses_its_own_kinds_only() {
    let validator = |antrea_policy, egress| {
        Validator::new(
            Gates {
                antrea_policy,
                egress,
            },
            "seine",
        )
    };
    for (kind, spec) in [("Egress", "externalIPPool: p"), (POOL, &ranges(1, 2))] {
        let create = request(kind, "e", None, Some(spec));
        assert_eq!(
            validator(true, false).judge(&create),
            Err(Refusal::EgressOff)
        );
        assert!(validator(false, true).judge(&create).is_ok());
    }
    let policy = request(POLICY, "p", None, Some(APPLIED));
    assert_eq!(validator(true, false).judge(&policy), Ok(None));
}

fn grant(last: u8, automatic: bool) -> Grant {
    let (uid, address) = ("u".into(), [192, 0, 2, last].into());
    Grant {
        uid,
        address,
        automatic,
    }
}

/// An update of an Egress whose spec was `old`, after the mutating webhook.
fn mutated(old: (&str, Option<Grant>), new: (&str, Option<Grant>), manager: &str) -> Request {
    let mut request = request("Egress", "held", Some(old.0), Some(new.0));
    request.options = serde_json::from_value(json!({"fieldManager": manager})).unwrap();
    for (object, grant) in [
        (&mut request.old_object, old.1),
        (&mut request.object, new.1),
    ] {
        let metadata = &mut object.as_mut().unwrap().metadata;
        metadata.uid = Some("u".into());
        metadata.annotations = grant.map(|it| [(ANNOTATION.into(), it.encode())].into());
    }
    let patch = mutation::respond(&request).patch.unwrap_or(b"[]".into());
    let patch: json_patch::Patch = serde_json::from_slice(&patch).unwrap();
    let mut object = json!(request.object);
    json_patch::patch(&mut object, &patch).unwrap();
    request.object = serde_json::from_value(object).unwrap();
    request
}

#[test]
fn only_the_controller_changes_an_allocation() {
    let (any, other) = ("externalIPPool: p", "externalIPPool: q");
    let (chosen, asked) = (|| Some(grant(10, true)), || Some(grant(10, false)));
    let (kept, user) = (Some("192.0.2.10"), "kubectl");
    for (old, new, manager, expected) in [
        (chosen(), (any, None), user, (kept, chosen())),
        (asked(), (any, asked()), user, (kept, chosen())),
        (asked(), (HELD, None), user, (kept, asked())),
        (
            asked(),
            (HELD, Some(grant(12, true))),
            user,
            (kept, asked()),
        ),
        (None, (HELD, chosen()), user, (kept, None)),
        (chosen(), (other, None), user, (None, chosen())),
        (chosen(), (any, None), FIELD_MANAGER, (None, None)),
        (None, (HELD, asked()), FIELD_MANAGER, (kept, asked())),
    ] {
        let object = mutated((HELD, old), new, manager).object.unwrap();
        let address = object.data["spec"]["egressIP"].as_str();
        assert_eq!((address, Grant::of(&object.metadata)), expected);
    }
}

#[test]
fn an_address_that_the_controller_chose_does_not_bar_a_change_of_pool() {
    let [old, new] = ["q", "p"].map(|pool| format!("externalIPPool: {pool}, egressIP: 192.0.2.50"));
    for (automatic, words) in [(true, None), (false, Some("is not an address of"))] {
        let old = (old.as_str(), Some(grant(50, automatic)));
        expect(&mutated(old, (&new, None), "kubectl"), words);
    }
}
