//! Whatever the order of changes, the result is that of an agent which starts afterwards.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed};

use super::exposed::PROXY_ALL;
use super::*;

/// Few, so that Services contend for them in every role.
const ADDRESSES: &[&str] = &["10.96.0.1", "10.96.0.2", "198.18.5.1", "198.18.5.2"];
const NODE_ADDRESSES: &[&str] = &[NODE, "198.18.0.21"];
const ZONES: &[&str] = &["here", "there"];
const POLICIES: &[&str] = &["Cluster", "Local"];

#[derive(Clone, Debug)]
enum Step {
    Service(u8, Option<Value>),
    Slice(u8, Option<Value>),
    Locate(&'static str, &'static str),
    Hold(&'static str),
}

prop_compose! {
    fn service()(
        (cluster_ip, dual, port, node_port) in
            (select(&ADDRESSES[..2]), any::<bool>(), 80..82u16, prop::option::of(30000..30002u16)),
        (internal, external, health_port) in (select(POLICIES), select(POLICIES), 31000..31002u16),
        external_ips in subsequence(ADDRESSES, 0..3),
        (balancer, mode) in (prop::option::of(select(ADDRESSES)), select(&["VIP", "Proxy"][..])),
        ranges in subsequence(&["198.18.0.0/28", "fd5e::/16"][..], 0..2),
        (year, foreign) in (2001..2003, prop::bool::weighted(0.15)),
    ) -> Value {
        let cluster_ips = [cluster_ip, "fd5e:96::1"];
        json!({
            "metadata": {
                "creationTimestamp": format!("{year}-01-01T00:00:00Z"),
                "labels": foreign.then(|| json!({"service.kubernetes.io/service-proxy-name": "x"})),
            },
            "spec": {
                "type": "LoadBalancer",
                "clusterIPs": cluster_ips[..=usize::from(dual)],
                "ports": [{"port": port, "nodePort": node_port}],
                "internalTrafficPolicy": internal,
                "externalTrafficPolicy": external,
                "healthCheckNodePort": health_port,
                "externalIPs": external_ips,
                "loadBalancerSourceRanges": ranges,
            },
            "status": {"loadBalancer": {"ingress": [{"ip": balancer, "ipMode": mode}]}},
        })
    }
}

prop_compose! {
    fn endpoint()(
        address in select(&["10.244.0.1", "10.244.0.2", "10.244.0.3", NODE, "198.18.0.21"][..]),
        (ready, node, zone) in (any::<bool>(), select(&["node", "other"][..]), select(ZONES)),
    ) -> Value {
        let mut endpoint = hints(zone, None);
        endpoint["addresses"] = json!([address]);
        endpoint["conditions"] = if ready { json!({}) } else { draining() };
        endpoint["nodeName"] = json!(node);
        endpoint
    }
}

fn step() -> impl Strategy<Value = Step> {
    let slice = (0..3u8, prop::collection::vec(endpoint(), 0..4))
        .prop_map(|(service, endpoints)| slice_of(&service.to_string(), json!(endpoints)));
    prop_oneof![
        4 => (0..3u8, prop::option::weighted(0.8, service())).prop_map(|(name, it)| Step::Service(name, it)),
        4 => (0..4u8, prop::option::weighted(0.8, slice)).prop_map(|(name, it)| Step::Slice(name, it)),
        1 => (select(ZONES), select(NODE_ADDRESSES)).prop_map(|(zone, ip)| Step::Locate(zone, ip)),
        1 => select(NODE_ADDRESSES).prop_map(Step::Hold),
    ]
}

fn take(bed: &mut Bed, step: Step) {
    match step {
        Step::Service(name, service) => bed.object(&name.to_string(), service),
        Step::Slice(name, slice) => bed.slice(&name.to_string(), slice),
        Step::Locate(zone, address) => bed.locate(zone, address),
        Step::Hold(address) => bed.hold(address),
    };
}

/// The last step for each object, Services last, so that every row is computed from the end state.
fn outcome(steps: &[Step]) -> impl Iterator<Item = Step> {
    let object = |step: &Step| match step {
        Step::Locate(..) => (0, 0),
        Step::Hold(_) => (1, 0),
        Step::Slice(name, _) => (2, *name),
        Step::Service(name, _) => (3, *name),
    };
    BTreeMap::from_iter(steps.iter().map(|step| (object(step), step.clone()))).into_values()
}

fn aliases(bed: &Bed) -> BTreeMap<seine_model::Frontend, seine_model::Alias> {
    let rows = bed.state.services.iter();
    rows.map(|(it, row)| (*it, row.alias.unwrap())).collect()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_history_gives_the_rows_and_checks_of_its_last_state(
        config in prop_oneof![1 => Just(""), 3 => Just(PROXY_ALL)],
        steps in prop::collection::vec(step(), 0..30),
    ) {
        let (mut long, mut short) = (Bed::new(config), Bed::new(config));
        outcome(&steps).for_each(|step| take(&mut short, step));
        steps.into_iter().for_each(|step| take(&mut long, step));
        prop_assert_eq!(long.state, short.state);
        prop_assert_eq!(long.checks, short.checks);
    }

    #[test]
    fn a_frontend_keeps_its_alias_and_no_other_ever_gets_it(
        steps in prop::collection::vec(step(), 0..30),
    ) {
        let mut first = Bed::new(PROXY_ALL);
        outcome(&steps).for_each(|step| take(&mut first, step));
        // Each frontend is found with the alias that another prefers.
        let found = aliases(&first);
        let shifted = found.values().cycle().skip(1).copied();
        let mut ever = BTreeMap::from_iter(found.keys().copied().step_by(2).zip(shifted));

        let mut bed = Bed::new(PROXY_ALL);
        bed.aliases = Aliases::new(ever.clone());
        for step in steps {
            take(&mut bed, step);
            for (frontend, alias) in aliases(&bed) {
                prop_assert_eq!(*ever.entry(frontend).or_insert(alias), alias);
            }
        }
        prop_assert_eq!(BTreeSet::from_iter(ever.values()).len(), ever.len());
    }
}
