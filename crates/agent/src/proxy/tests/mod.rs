//! From Services and EndpointSlices, as the API server sends them, to rows.

mod exposed;
mod histories;

use std::collections::BTreeMap;

use seine_api::config::AgentConfig;
use seine_model::{DesiredState, Update, WhenEmpty};
use serde_json::{Value, json};

use super::health::Check;
use super::*;
use seine_kubernetes::{Change, ObjectName};

const NODE: &str = "198.18.0.11";

struct Bed {
    config: ProxyConfig,
    index: Index,
    aliases: Aliases,
    state: DesiredState,
    checks: BTreeMap<u16, Check>,
}

impl Bed {
    fn new(config: &str) -> Self {
        let config = AgentConfig::parse(config.as_bytes())
            .unwrap()
            .proxy
            .unwrap();
        let mut bed = Self {
            config,
            index: Index::default(),
            aliases: Aliases::new(BTreeMap::new()),
            state: DesiredState::default(),
            checks: BTreeMap::new(),
        };
        bed.locate("here", NODE);
        bed.hold(NODE);
        bed
    }

    /// Sets the Node's object.
    fn locate(&mut self, zone: &str, address: &str) -> Vec<Update> {
        self.index.set_location(Location {
            zone: Some(zone.into()),
            addresses: [address.parse::<IpAddr>().unwrap()].into_iter().collect(),
            leaving: false,
        });
        self.flush()
    }

    /// Sets the one address on the Node's links.
    fn hold(&mut self, address: &str) -> Vec<Update> {
        let address = address.parse().unwrap();
        self.index.set_host_addresses([address].into());
        self.flush()
    }

    fn service(&mut self, name: &str, labels: Value, spec: Option<Value>) -> Vec<Update> {
        let object = spec.map(|spec| json!({"metadata": {"labels": labels}, "spec": spec}));
        self.object(name, object)
    }

    fn object(&mut self, name: &str, service: Option<Value>) -> Vec<Update> {
        let now = service.and_then(|service| self.split(name, service).own);
        self.index.set_service(Change {
            name: ObjectName::new(Some("ns"), name),
            now,
        });
        self.flush()
    }

    fn split(&self, name: &str, mut service: Value) -> service::Split {
        service["metadata"]["namespace"] = json!("ns");
        service["metadata"]["name"] = json!(name);
        service::split(serde_json::from_value(service).unwrap(), &self.config)
    }

    fn slice(&mut self, name: &str, slice: Option<Value>) -> Vec<Update> {
        let object = slice.map(|slice| serde_json::from_value(slice).unwrap());
        let now =
            object.and_then(|object| slice::project(object, "node", self.config.prefer_same_node));
        self.index.set_slice(Change {
            name: ObjectName::new(Some("ns"), name),
            now,
        });
        self.flush()
    }

    fn flush(&mut self) -> Vec<Update> {
        let mut updates = self.index.take_updates();
        if self.config.all.is_some() {
            self.aliases.assign(&mut updates, Instant::now());
        }
        for (port, check) in self.index.take_checks() {
            self.checks.remove(&port);
            self.checks.extend(check.map(|check| (port, check)));
        }
        for update in &updates {
            self.state.update(update.clone());
        }
        updates
    }

    fn rows(&self) -> Vec<String> {
        let row = |(frontend, service): (_, &seine_model::Service)| {
            format!("{frontend} {:?}", &*service.endpoints)
        };
        self.state.services.iter().map(row).collect()
    }
}

fn spec(cluster_ip: &str) -> Value {
    json!({"clusterIP": cluster_ip, "ports": [{"port": 80}]})
}

fn slice_of(service: &str, endpoints: Value) -> Value {
    json!({
        "metadata": {"namespace": "ns", "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": 8080}],
        "endpoints": endpoints,
    })
}

/// Numbers the endpoints from 1, and returns the numbers of those chosen.
fn chosen_with(config: &str, policy: &str, mut endpoints: Value) -> (Vec<u8>, WhenEmpty) {
    for (index, endpoint) in endpoints.as_array_mut().unwrap().iter_mut().enumerate() {
        endpoint["addresses"] = json!([format!("10.244.0.{}", index + 1)]);
    }
    let mut spec = spec("10.96.0.1");
    spec["internalTrafficPolicy"] = json!(policy);
    let mut bed = Bed::new(config);
    bed.service("web", json!({}), Some(spec));
    bed.slice("web-1", Some(slice_of("web", endpoints)));
    let row = bed.state.services.values().next().unwrap();
    let number = |endpoint: &std::net::SocketAddr| {
        endpoint
            .ip()
            .to_string()
            .rsplit('.')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    (row.endpoints.iter().map(number).collect(), row.when_empty)
}

fn chosen(endpoints: Value) -> Vec<u8> {
    chosen_with("", "Cluster", endpoints).0
}

fn draining() -> Value {
    json!({"ready": false, "serving": true, "terminating": true})
}

fn hints(zone: &str, node: Option<&str>) -> Value {
    json!({"hints": {"forZones": [{"name": zone}], "forNodes": node.map(|name| json!([{"name": name}]))}})
}

#[test]
fn terminating_endpoints_serve_only_when_none_is_ready() {
    let stopped = json!({"conditions": {"ready": false, "serving": false, "terminating": true}});
    let starting = json!({"conditions": {"ready": false}});
    assert_eq!(
        chosen(json!([{"conditions": draining()}, {}, stopped, starting])),
        [2]
    );
    assert_eq!(
        chosen(json!([{"conditions": draining()}, stopped, starting])),
        [1]
    );
    assert_eq!(
        chosen_with("", "Cluster", json!([stopped, starting])),
        (vec![], WhenEmpty::Refuse)
    );
}

#[test]
fn a_local_policy_never_leaves_the_node() {
    let local = |endpoints| chosen_with("", "Local", endpoints);
    assert_eq!(
        local(json!([{"nodeName": "other"}, {"nodeName": "node"}])).0,
        [2]
    );
    assert_eq!(
        local(json!([{"nodeName": "other"}, {"nodeName": "node", "conditions": draining()}])).0,
        [2]
    );
    assert_eq!(
        local(json!([{"nodeName": "other"}, {}])),
        (vec![], WhenEmpty::Drop)
    );
    assert_eq!(local(json!([])), (vec![], WhenEmpty::Refuse));
}

#[test]
fn zone_hints_count_only_when_all_have_them_and_one_is_for_this_zone() {
    assert_eq!(
        chosen(json!([hints("there", None), hints("here", None)])),
        [2]
    );
    assert_eq!(
        chosen(json!([hints("there", None), hints("here", None), {}])),
        [1, 2, 3]
    );
    assert_eq!(
        chosen(json!([hints("there", None), hints("far", None)])),
        [1, 2]
    );
    assert_eq!(
        chosen(json!([hints("there", None), hints("here", None), {"conditions": draining()}])),
        [2]
    );
}

#[test]
fn node_hints_come_before_zone_hints_unless_their_gate_is_off() {
    let endpoints = json!([
        hints("there", Some("a")),
        hints("here", Some("b")),
        hints("here", Some("node"))
    ]);
    assert_eq!(chosen(endpoints.clone()), [3]);
    assert_eq!(
        chosen_with(
            "featureGates: {PreferSameTrafficDistribution: false}",
            "Cluster",
            endpoints
        )
        .0,
        [2, 3]
    );
    assert_eq!(
        chosen(json!([hints("there", Some("a")), hints("here", Some("b"))])),
        [2]
    );
}

#[test]
fn ports_match_by_name_and_protocol_and_endpoints_by_family() {
    let mut bed = Bed::new("");
    let ports = json!([{"name": "a", "port": 53}, {"name": "b", "port": 53, "protocol": "UDP"}]);
    bed.service(
        "dns",
        json!({}),
        Some(json!({"clusterIPs": ["fd5e:96::a", "10.96.0.10"], "ports": ports})),
    );
    let mut slice = slice_of(
        "dns",
        json!([{"addresses": ["10.244.0.1", "10.244.0.2"]}, {"addresses": ["junk"]}]),
    );
    slice["ports"] = json!([{"name": "b", "port": 5353, "protocol": "UDP"}, {"name": "a", "port": 1, "protocol": "SCTP"}]);
    bed.slice("dns-1", Some(slice.clone()));
    bed.slice("dns-2", Some(slice));
    assert_eq!(
        bed.rows(),
        [
            "10.96.0.10:53/TCP []",
            "10.96.0.10:53/UDP [10.244.0.1:5353]",
            "[fd5e:96::a]:53/TCP []",
            "[fd5e:96::a]:53/UDP []"
        ]
    );
}

#[test]
fn affinity_keeps_its_whole_range_and_has_kubernetes_default() {
    for (timeout, seconds) in [
        (json!(1), 1),
        (json!(86_400), 86_400),
        (json!(null), 10_800),
    ] {
        let mut spec = spec("10.96.0.1");
        spec["sessionAffinity"] = json!("ClientIP");
        spec["sessionAffinityConfig"] = json!({"clientIP": {"timeoutSeconds": timeout}});
        let mut bed = Bed::new("");
        bed.service("web", json!({}), Some(spec));
        let row = bed.state.services.values().next().unwrap();
        assert_eq!(row.affinity.unwrap().seconds(), seconds);
    }
}

#[test]
fn services_that_are_not_ours_get_no_row() {
    let mut bed = Bed::new("antreaProxy: {skipServices: [ns/skipped, 10.96.0.5]}");
    let other_proxy = json!({"service.kubernetes.io/service-proxy-name": "other"});
    bed.service("headless", json!({}), Some(spec("None")));
    bed.service(
        "name",
        json!({}),
        Some(json!({"type": "ExternalName", "ports": [{"port": 80}]})),
    );
    bed.service("other", other_proxy.clone(), Some(spec("10.96.0.3")));
    bed.service("skipped", json!({}), Some(spec("10.96.0.4")));
    bed.service("by-address", json!({}), Some(spec("10.96.0.5")));
    assert_eq!(bed.rows(), [""; 0]);

    let mut bed = Bed::new("antreaProxy: {serviceProxyName: other}");
    bed.service("plain", json!({}), Some(spec("10.96.0.2")));
    bed.service("other", other_proxy, Some(spec("10.96.0.3")));
    assert_eq!(bed.rows(), ["10.96.0.3:80/TCP []"]);
}

#[test]
fn one_endpoint_changing_touches_its_service_alone() {
    let mut bed = Bed::new("");
    for number in 1..100 {
        bed.service(
            &format!("s{number}"),
            json!({}),
            Some(spec(&format!("10.96.0.{number}"))),
        );
    }
    let slice = slice_of("s7", json!([{"addresses": ["10.244.0.1"]}]));
    let updates = bed.slice("s7-1", Some(slice.clone()));
    assert_eq!(
        updates
            .iter()
            .map(|update| update.key().to_string())
            .collect::<Vec<_>>(),
        ["service 10.96.0.7:80/TCP"]
    );
    assert_eq!(bed.slice("s7-1", Some(slice)), []);
}

#[test]
fn every_cluster_ip_is_either_served_or_left_to_another_proxy() {
    let config = Bed::new("antreaProxy: {skipServices: [ns/skipped, 'fd5e:96::1']}").config;
    let left = |name: &str, labels: Value, cluster_ips: &[&str]| {
        let metadata = json!({"namespace": "ns", "name": name, "labels": labels});
        let object = json!({"metadata": metadata, "spec": {"clusterIPs": cluster_ips}});
        let split = service::split(serde_json::from_value(object).unwrap(), &config);
        split
            .left
            .map(|left| Vec::from_iter(left.iter().map(ToString::to_string)).join(","))
    };
    let (both, others) = (
        ["10.96.0.1", "fd5e:96::1"],
        json!({"service.kubernetes.io/service-proxy-name": "x"}),
    );
    assert_eq!(left("web", json!({}), &both[..1]), None);
    assert_eq!(left("skipped", json!({}), &["None"]), None);
    assert_eq!(left("web", json!({}), &both).unwrap(), both[1]);
    assert_eq!(left("skipped", json!({}), &both).unwrap(), both.join(","));
    assert_eq!(left("web", others, &both[..1]).unwrap(), both[0]);
}

#[test]
fn a_load_balancers_address_is_left_to_kube_proxy_and_an_external_ip_is_not_trusted() {
    let ingress =
        json!([{"ip": "198.18.5.1"}, {"ip": "198.18.5.2", "ipMode": "Proxy"}, {"hostname": "lb"}]);
    let object = json!({
        "metadata": {"namespace": "ns", "name": "web"},
        "spec": {"clusterIP": "10.96.0.1", "externalIPs": ["198.18.5.3"]},
        "status": {"loadBalancer": {"ingress": ingress}},
    });
    let split = service::split(
        serde_json::from_value(object).unwrap(),
        &Bed::new("{}").config,
    );
    assert_eq!(split.left, Some(vec![[198, 18, 5, 1].into()]));
}
