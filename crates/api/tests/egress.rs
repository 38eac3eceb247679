//! What the controller and the agents make of Egresses and pools.

#![cfg(test)]

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use seine_api::crd::{EgressSpec, ExternalIpPoolSpec, PoolStatus};
use seine_api::egress::{self, Defects, Pool, Ranges, Wish};
use seine_model::Family;
use seine_policy::{Labels, Namespaces};
use serde_json::{Value, json};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// From words such as `192.0.2.0/28` and `192.0.2.1-192.0.2.9`.
fn entries(text: &str) -> Value {
    let entry = |word: &str| match word.split_once('-') {
        Some((start, end)) => json!({"start": start, "end": end}),
        None => json!({"cidr": word}),
    };
    text.split_whitespace().map(entry).collect()
}

fn pool(spec: Value) -> ExternalIpPoolSpec {
    serde_json::from_value(spec).unwrap()
}

fn ranges(text: &str) -> Result<Ranges, Defects> {
    Ranges::try_from(&pool(json!({"ipRanges": entries(text)})))
}

fn spec(spec: Value) -> EgressSpec {
    serde_json::from_value(spec).unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(read: Result<T, Defects>, field: &str, cause: &str) {
    let message = read.unwrap_err().to_string();
    assert!(
        message.starts_with(&format!("spec.{field}: ")) && message.contains(cause),
        "expected {field} and {cause:?} in {message:?}"
    );
}

#[test]
fn a_cidr_loses_its_ends_and_a_pair_of_addresses_keeps_them() {
    for (written, usable) in [
        ("192.0.2.0/30", "192.0.2.1-192.0.2.2"),
        ("192.0.2.77/24", "192.0.2.1-192.0.2.254"),
        ("2001:db8::/127", "2001:db8::1-2001:db8::1"),
        ("192.0.2.255-192.0.3.0", "192.0.2.255-192.0.3.0"),
    ] {
        let (first, last) = usable.split_once('-').unwrap();
        let spans = Vec::from_iter(ranges(written).unwrap().spans());
        assert_eq!(spans, [ip(first)..=ip(last)]);
    }
}

#[test]
fn a_cidr_with_nothing_between_its_ends_adds_nothing_and_spoils_nothing() {
    let stored = ranges("192.0.2.0/28 192.0.2.77/32 192.0.2.80/31 2001:db8::1/128");
    assert_eq!(stored, ranges("192.0.2.0/28"));
    assert_eq!(stored.unwrap().size(), 14);
}

#[test]
fn a_huge_range_is_one_span_and_its_total_saturates() {
    let huge = ranges("2000::/3").unwrap();
    assert_eq!((huge.spans().count(), huge.size()), (1, (1 << 125) - 1));
    assert!(!huge.contains(ip("2000::")) && huge.contains(ip("2000::1")));
    assert!(huge.contains(ip("3fff:ffff:ffff:ffff:ffff:ffff:ffff:ffff")));
    let status = json!(PoolStatus::new(huge.size(), 0));
    assert_eq!(status, json!({"usage": {"total": i64::MAX, "used": 0}}));
}

#[test]
fn a_bad_range_is_refused_with_its_place_and_cause() {
    for (text, field, cause) in [
        ("192.0.2.9-192.0.2.1", "[0]", "swap them"),
        ("192.0.2.1-2001:db8::1", "[0]", "different IP families"),
        ("192.0.2.1-", "[0]", "both start and end"),
        ("192.0.2.1-nine", "[0].end", "not an IP address"),
        ("192.0.02.1-192.0.2.9", "[0].start", "not an IP address"),
        ("192.0.2.1", "[0].cidr", "not a CIDR"),
        ("192.0.02.0/24", "[0].cidr", "not a CIDR"),
        ("0.0.0.0/0", "[0]", "0.0.0.0 is the unspecified"),
        ("::/0", "[0]", ":: is the unspecified"),
        ("126.0.0.1-128.0.0.1", "[0]", "127.0.0.0 is a loopback"),
        ("192.0.2.0/24 fe80::/64", "[1]", "link-local"),
        ("192.0.2.0/28 192.0.2.0/28", "[1]", "another range"),
        ("192.0.2.3-192.0.2.5 192.0.2.0/30", "[0]", "192.0.2.3 is in"),
    ] {
        assert_refused(ranges(text), &format!("ipRanges{field}"), cause);
    }
    let both = json!({"ipRanges": [{"cidr": "192.0.2.0/28", "start": "192.0.2.1"}]});
    assert_refused(Ranges::try_from(&pool(both)), "ipRanges[0]", "either");
}

#[test]
fn many_defects_still_make_a_short_message() {
    let defects = ranges(&"nonsense ".repeat(1000)).unwrap_err();
    assert_eq!(defects.0.len(), 1000);
    let message = defects.to_string();
    assert!(message.len() < 500 && message.ends_with("and 997 more"));
}

#[test]
fn what_cannot_be_a_source_is_refused_in_an_egress_and_in_a_pool() {
    for (address, cause) in [
        ("0.0.0.0", "unspecified"),
        ("::", "unspecified"),
        ("127.255.255.255", "loopback"),
        ("::1", "loopback"),
        ("224.0.0.0", "multicast"),
        ("ff02::1", "multicast"),
        ("169.254.0.1", "link-local"),
        ("febf::1", "link-local"),
        ("::ffff:192.0.2.1", "IPv4-mapped"),
        ("255.255.255.255", "broadcast"),
    ] {
        let wish = Wish::try_from(&spec(json!({"egressIP": address})));
        assert_refused(wish, "egressIP", cause);
        let range = ranges(&format!("{address}-{address}"));
        assert_refused(range, "ipRanges[0]", cause);
    }
}

#[test]
fn a_pool_with_a_subnet_has_addresses_but_cannot_be_used() {
    let subnet = json!({"gateway": "192.0.2.1", "prefixLength": 24});
    let spec = pool(json!({"ipRanges": entries("192.0.2.0/30"), "subnetInfo": subnet}));
    assert_eq!(Ranges::try_from(&spec), ranges("192.0.2.2-192.0.2.2"));
    assert_refused(Pool::try_from(&spec), "subnetInfo", "does not support");
}

#[test]
fn a_pool_selects_nodes_by_label_and_all_by_default() {
    let read = |selector| Pool::try_from(&pool(json!({"nodeSelector": selector})));
    let (edge, other) = (Labels::from_iter([("edge", "")]), Labels::default());
    let nodes = read(json!({"matchLabels": {"edge": ""}})).unwrap().nodes;
    assert!(nodes.matches(&edge) && !nodes.matches(&other));
    assert!(read(json!({})).unwrap().nodes.matches(&other));
    let broken = read(json!({"matchExpressions": [{"key": "edge", "operator": "In"}]}));
    assert_refused(broken, "nodeSelector.matchExpressions[0]", "need values");
}

#[test]
fn an_egress_wishes_for_a_static_address_or_one_of_a_pool() {
    let wish = |written| Wish::try_from(&spec(written));
    let address = ip("2001:db8::1");
    let of_pool = |address| {
        let pool = "p".into();
        Ok(Wish::Pool { pool, address })
    };
    let alone = json!({"egressIP": "2001:DB8:0::1", "egressIPs": []});
    assert_eq!(wish(alone), Ok(Wish::Static(address)));
    assert_eq!(wish(json!({"externalIPPool": "p"})), of_pool(None));
    let both = json!({"externalIPPool": "p", "egressIP": address});
    assert_eq!(wish(both), of_pool(Some(address)));

    assert_refused(wish(json!({})), "egressIP", "or both");
    let bad = json!({"externalIPPool": "p", "egressIP": "192.0.2"});
    assert_refused(wish(bad), "egressIP", "not an IP address");
    for (field, value) in [
        ("bandwidth", json!({"rate": "1M", "burst": "2M"})),
        ("egressIPs", json!(["192.0.2.1"])),
        ("externalIPPools", json!(["p"])),
    ] {
        let cause = format!("does not support {field}");
        assert_refused(wish(json!({field: value})), field, &cause);
        let beside = json!({field: value, "externalIPPool": "p"});
        assert_refused(wish(beside), field, &cause);
    }
}

#[test]
fn an_egress_selects_in_every_namespace_unless_it_has_no_selector() {
    let read = |written| egress::applied_to(&spec(json!({"appliedTo": written})));
    let all = read(json!({"podSelector": {}})).unwrap();
    assert_eq!(all.namespaces, Namespaces::Matching(Default::default()));
    let none = read(json!({})).unwrap();
    assert_eq!(none.namespaces, Namespaces::Named("".into()));
    let broken = read(json!({"podSelector": {"matchLabels": {"a b": "c"}}}));
    assert_refused(broken, "appliedTo.podSelector.matchLabels", "label key");
}

/// The random pools lie in this many addresses of each family, so that they often meet.
const WINDOW: u8 = 32;

fn address(v6: bool, host: u8) -> IpAddr {
    match v6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).into(),
        false => Ipv4Addr::new(192, 0, 2, host).into(),
    }
}

/// A range, with its addresses listed one by one.
#[derive(Clone, Debug)]
struct Listed {
    text: String,
    all: Vec<IpAddr>,
    usable: Vec<IpAddr>,
}

fn listed() -> impl Strategy<Value = Listed> {
    let choices = (any::<bool>(), any::<bool>(), 0..WINDOW, 0..6u8);
    choices.prop_map(|(v6, is_cidr, host, more)| {
        let list = |first, last| Vec::from_iter((first..=last).map(|host| address(v6, host)));
        let start = address(v6, host);
        if !is_cidr {
            let last = (host + more).min(WINDOW - 1);
            return Listed {
                text: format!("{start}-{}", address(v6, last)),
                all: list(host, last),
                usable: list(host, last),
            };
        }
        let bits = 2 + more % 3;
        let (first, last) = (host >> bits << bits, host | ((1 << bits) - 1));
        Listed {
            text: format!("{start}/{}", if v6 { 128 } else { 32 } - bits),
            all: list(first, last),
            usable: list(first + 1, if v6 { last } else { last - 1 }),
        }
    })
}

fn text_of(entries: &[Listed]) -> String {
    Vec::from_iter(entries.iter().map(|entry| entry.text.as_str())).join(" ")
}

/// A sound pool, and its addresses.
fn sound() -> impl Strategy<Value = (Ranges, BTreeSet<IpAddr>)> {
    let gateway = prop::option::of((any::<bool>(), 0..WINDOW));
    (prop::collection::vec(listed(), 0..8), gateway).prop_map(|(mut all, gateway)| {
        let mut taken = BTreeSet::new();
        all.retain(|entry| entry.all.iter().all(|address| taken.insert(*address)));
        let gateway = gateway.map(|(v6, host)| address(v6, host));
        let subnet = gateway.map(|gateway| json!({"gateway": gateway}));
        let spec = pool(json!({"ipRanges": entries(&text_of(&all)), "subnetInfo": subnet}));
        let usable = all.into_iter().flat_map(|entry| entry.usable);
        let usable = usable.filter(|address| Some(*address) != gateway);
        (Ranges::try_from(&spec).unwrap(), usable.collect())
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn ranges_are_the_set_of_their_addresses((read, set) in sound()) {
        let spanned = read.spans().flat_map(|span| set.range(span));
        prop_assert_eq!(Vec::from_iter(spanned), Vec::from_iter(&set));
        prop_assert_eq!(read.size(), set.len() as u128);
        for host in 0..=WINDOW {
            for address in [address(false, host), address(true, host)] {
                prop_assert_eq!(read.contains(address), set.contains(&address));
            }
        }
        let families = BTreeSet::from_iter(set.iter().map(|address| Family::of(*address)));
        prop_assert_eq!(Vec::from_iter(read.families()), Vec::from_iter(families));

        let singly = String::from_iter(set.iter().rev().map(|it| format!("{it}-{it} ")));
        prop_assert_eq!(ranges(&singly), Ok(read));
    }

    #[test]
    fn two_pools_compare_as_their_sets_do((a, in_a) in sound(), (b, in_b) in sound()) {
        prop_assert_eq!(a.first_shared(&b), in_a.intersection(&in_b).next().copied());
        prop_assert_eq!(a.overlaps(&b), !in_a.is_disjoint(&in_b));
        prop_assert_eq!(a.covers(&b), in_a.is_superset(&in_b));

        let joined = String::from_iter(in_a.union(&in_b).map(|it| format!("{it}-{it} ")));
        let joined = ranges(&joined).unwrap();
        prop_assert!(joined.covers(&a) && joined.covers(&b));
        prop_assert_eq!(a.covers(&joined), in_a.is_superset(&in_b));
    }

    #[test]
    fn a_pool_is_refused_just_if_it_lists_an_address_twice(all in prop::collection::vec(listed(), 0..6)) {
        let mut seen = BTreeSet::new();
        let once = all.iter().flat_map(|entry| &entry.all).all(|it| seen.insert(it));
        prop_assert_eq!(ranges(&text_of(&all)).is_ok(), once);
    }

    #[test]
    fn any_range_is_refused_with_a_reason_or_has_only_sources(
        (start, end) in (any::<IpAddr>(), any::<IpAddr>()),
        prefix in 0..=130u8,
    ) {
        let hollow = prefix >= if start.is_ipv4() { 31 } else { 128 };
        for (text, empty) in [(format!("{start}-{end}"), false), (format!("{start}/{prefix}"), hollow)] {
            match ranges(&text) {
                Ok(read) => {
                    prop_assert_eq!(read.size() == 0, empty);
                    for end in read.spans().flat_map(|span| [*span.start(), *span.end()]) {
                        prop_assert!(!end.is_loopback() && !end.is_multicast() && !end.is_unspecified());
                        prop_assert_eq!(end.to_canonical(), end);
                    }
                }
                Err(defects) => prop_assert!(!defects.0.is_empty()),
            }
        }
    }
}
