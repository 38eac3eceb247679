//! From objects, as the API server sends them, to the plan.

use k8s_openapi::api::core::v1::Node;
use seine_api::crd::ExternalIpPoolSpec;
use seine_api::egress::MAX_IPS_ANNOTATION;
use seine_kubernetes::Change;
use serde_json::{Value, from_value, json};

use super::*;
use crate::egress::{Listing, objects};
use crate::peers::NodeInfo;

#[derive(Default)]
struct Bed {
    claims: BTreeMap<ObjectName, Claim>,
    pools: BTreeMap<ObjectName, Pool>,
    nodes: BTreeMap<ObjectName, NodeFacts>,
    subnets: Vec<IpNet>,
}

fn name(name: &str) -> ObjectName {
    ObjectName::new(None, name)
}

fn ip(host: u8) -> IpAddr {
    [198, 18, 9, host].into()
}

fn facts(node: Value) -> NodeFacts {
    let node: Node = from_value(node).unwrap();
    NodeFacts::new(&node, &NodeInfo::from(&node), false)
}

fn condition(type_: &str, status: &str) -> Value {
    json!({"conditions": [{"type": type_, "status": status}]})
}

impl Bed {
    fn with_pool() -> Self {
        let mut bed = Self::default();
        let ranges = json!([{"start": ip(1), "end": ip(9)}]);
        let spec = json!({"ipRanges": ranges, "nodeSelector": {"matchLabels": {"edge": ""}}});
        let spec: ExternalIpPoolSpec = from_value(spec).unwrap();
        bed.pools.insert(name("edge"), (&spec).try_into().unwrap());
        bed
    }

    fn egress(&mut self, key: &str, second: u8, spec: Value, status: Value) {
        let metadata = json!({"creationTimestamp": format!("2026-01-01T00:00:{second:02}Z")});
        let object = json!({"metadata": metadata, "spec": spec, "status": status});
        let (claim, _) = objects::egress(from_value(object).unwrap());
        self.claims.insert(name(key), claim);
    }

    fn objects(&self) -> Objects<'_> {
        Objects {
            claims: &self.claims,
            pools: &self.pools,
            nodes: &self.nodes,
            subnets: &self.subnets,
        }
    }
}

#[test]
fn only_an_address_that_its_egress_may_use_is_planned() {
    let mut bed = Bed::with_pool();
    let spec = |pool, host| json!({"externalIPPool": pool, "egressIP": ip(host)});
    let mut shaped = spec("edge", 4);
    shaped["bandwidth"] = json!({"rate": "1M", "burst": "1M"});
    bed.egress("good", 0, spec("edge", 1), json!({}));
    bed.egress("a-later-twin", 1, spec("edge", 1), json!({}));
    bed.egress(
        "refused",
        0,
        spec("edge", 2),
        condition("IPAllocated", "False"),
    );
    bed.egress("poolless", 0, spec("missing", 3), json!({}));
    bed.egress("shaped", 0, shaped, json!({}));
    bed.egress("outside", 0, spec("edge", 10), json!({}));
    bed.egress("waiting", 0, json!({"externalIPPool": "edge"}), json!({}));

    let (layout, mut sources) = bed.objects().resolve(255);
    assert_eq!(Vec::from_iter(layout.addresses()), [ip(1)]);
    assert_eq!(sources.remove(&name("good")), Some(Source::Pool(ip(1))));
    assert_eq!(
        Vec::from_iter(sources.into_values()),
        [Source::Unallocated; 6]
    );
}

#[test]
fn a_node_counts_with_its_labels_its_cordon_and_a_limit_that_is_a_number() {
    let mut bed = Bed::with_pool();
    bed.egress(
        "web",
        0,
        json!({"externalIPPool": "edge", "egressIP": ip(1)}),
        json!({}),
    );
    for (key, label, limit) in [("a", "edge", "0"), ("b", "edge", "999"), ("c", "x", "-1")] {
        let metadata = json!({"labels": {label: ""}, "annotations": {MAX_IPS_ANNOTATION: limit}});
        let node = json!({"metadata": metadata, "spec": {"unschedulable": key == "b"}});
        bed.nodes.insert(name(key), facts(node));
    }
    let (layout, _) = bed.objects().resolve(7);
    assert_eq!(Vec::from_iter(&layout.pools[0].nodes), ["a", "b"]);
    let nodes = layout.nodes.values().map(|it| (it.capacity, it.cordoned));
    assert_eq!(Vec::from_iter(nodes), [(0, false), (255, true), (7, false)]);
}

#[test]
fn a_heartbeat_is_no_change() {
    let beat = |time: &str, second_address: &str| {
        let addresses = ["198.18.0.1", second_address];
        let status = json!({
            "addresses": addresses.map(|it| json!({"type": "InternalIP", "address": it})),
            "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": time}],
        });
        let node = json!({"metadata": {"resourceVersion": time}, "status": status});
        let (name, now) = (name("a"), Some(facts(node)));
        vec![Change { name, now }]
    };
    let mut nodes = Listing::default();
    assert!(nodes.follow(beat("2026-01-01T00:00:00Z", "198.19.0.1")));
    assert!(!nodes.follow(beat("2026-01-01T00:05:00Z", "198.19.0.1")));
    assert!(nodes.follow(beat("2026-01-01T00:05:00Z", "198.19.0.2")));
}

#[test]
fn a_static_address_is_nowhere_only_with_fallback_and_if_every_status_says_so() {
    let mut bed = Bed::default();
    let (spec, unheld) = (json!({"egressIP": ip(1)}), condition("IPAssigned", "False"));
    let found = |bed: &Bed, local: &[IpAddr], fallback| {
        let local = local.iter().copied().collect();
        bed.objects().statics(&local, fallback)[&ip(1)]
    };
    bed.egress("b", 0, spec.clone(), unheld);
    assert_eq!(found(&bed, &[], true), Whereabouts::Nowhere);
    assert_eq!(found(&bed, &[], false), Whereabouts::Elsewhere);
    assert_eq!(found(&bed, &[ip(1)], true), Whereabouts::Here);
    bed.egress("a", 0, spec, json!({}));
    assert_eq!(found(&bed, &[], true), Whereabouts::Elsewhere);
}

#[test]
fn the_network_and_broadcast_addresses_of_the_link_are_not_planned() {
    let mut bed = Bed::with_pool();
    bed.subnets = Vec::from(["198.18.9.4/30", "198.18.9.8/31"].map(|it| it.parse().unwrap()));
    for host in 4..=8 {
        let spec = json!({"externalIPPool": "edge", "egressIP": ip(host)});
        bed.egress(&format!("e{host}"), 0, spec, json!({}));
    }
    let (layout, sources) = bed.objects().resolve(255);
    assert_eq!(Vec::from_iter(layout.addresses()), [5, 6, 8].map(ip));
    assert_eq!(
        sources[&name("e7")],
        Source::Reserved(ip(7), bed.subnets[0])
    );
}
