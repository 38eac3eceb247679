//! NodePorts, external IPs and load balancers.

use seine_model::{External, Outside};

use super::*;

pub const PROXY_ALL: &str = "antreaProxy: {proxyAll: true}";
const NODE_PORT: &str = "0.0.0.0:30080/TCP";
const CLUSTER_IP: &str = "10.96.0.1:80/TCP";
const BALANCER: &str = "198.18.5.1:80/TCP";
const EXTERNAL_IP: &str = "198.18.6.1:80/TCP";

/// A LoadBalancer Service with all four kinds of frontend, and `more` in its spec.
fn balanced(more: Value) -> Value {
    let mut spec = json!({
        "type": "LoadBalancer",
        "clusterIP": "10.96.0.1",
        "externalIPs": ["198.18.6.1"],
        "ports": [{"port": 80, "nodePort": 30080}],
    });
    for (key, value) in more.as_object().unwrap() {
        spec[key] = value.clone();
    }
    json!({"spec": spec, "status": {"loadBalancer": {"ingress": [{"ip": "198.18.5.1"}]}}})
}

fn local() -> Value {
    balanced(json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}))
}

fn claiming(cluster_ip: &str, external_ips: &[&str], year: u32) -> Option<Value> {
    let mut spec = spec(cluster_ip);
    spec["externalIPs"] = json!(external_ips);
    let created = format!("{year}-01-01T00:00:00Z");
    Some(json!({"metadata": {"creationTimestamp": created}, "spec": spec}))
}

fn bed(config: &str, service: Value) -> Bed {
    let mut bed = Bed::new(config);
    bed.object("web", Some(service));
    bed
}

fn on(node: &str, address: &str) -> Value {
    json!({"nodeName": node, "addresses": [address]})
}

fn with(mut endpoint: Value, key: &str, value: Value) -> Value {
    endpoint[key] = value;
    endpoint
}

fn keys(updates: Vec<Update>) -> Vec<String> {
    let key = |update: &Update| update.key().to_string().replace("service ", "");
    updates.iter().map(key).collect()
}

impl Bed {
    fn frontends(&self) -> Vec<String> {
        Vec::from_iter(self.state.services.keys().map(ToString::to_string))
    }

    fn row(&self, frontend: &str) -> &seine_model::Service {
        let mut rows = self.state.services.iter();
        rows.find(|(it, _)| it.to_string() == frontend).unwrap().1
    }

    fn external(&self, frontend: &str) -> &External {
        self.row(frontend).external.as_ref().unwrap()
    }

    fn endpoints(&mut self, endpoints: &[Value]) -> Vec<Update> {
        self.slice("web-1", Some(slice_of("web", json!(endpoints))))
    }

    fn inside(&self, frontend: &str) -> String {
        let row = self.row(frontend);
        format!("{:?} {:?}", &*row.endpoints, row.when_empty)
    }

    fn outside(&self, frontend: &str) -> String {
        match &self.external(frontend).outside {
            Outside::Local {
                endpoints,
                when_empty,
            } => format!("{:?} {when_empty:?}", &**endpoints),
            other => format!("{other:?}"),
        }
    }

    fn sources(&self, frontend: &str) -> Option<String> {
        let sources = self.external(frontend).sources.as_ref();
        sources.map(|sources| format!("{sources:?}"))
    }

    fn owner(&self, frontend: &str) -> String {
        self.external(frontend).cluster_ip.ip().to_string()
    }
}

#[test]
fn only_proxy_all_gives_more_than_the_cluster_ip() {
    let plain = bed("", local());
    assert_eq!(plain.frontends(), [CLUSTER_IP]);
    assert!(plain.checks.is_empty());

    let all = bed(PROXY_ALL, balanced(json!({"sessionAffinity": "ClientIP"})));
    assert_eq!(
        all.frontends(),
        [NODE_PORT, CLUSTER_IP, BALANCER, EXTERNAL_IP]
    );
    assert_eq!(all.row(CLUSTER_IP).external, None);
    for frontend in [NODE_PORT, BALANCER, EXTERNAL_IP] {
        let expected = External {
            cluster_ip: "10.96.0.1:80".parse().unwrap(),
            outside: Outside::Cluster,
            sources: None,
        };
        assert_eq!(all.external(frontend), &expected);
        assert!(all.row(frontend).affinity.is_some());
    }
}

#[test]
fn a_balancer_that_is_a_proxy_or_a_name_or_switched_off_gets_no_row() {
    let mut service = balanced(json!({"externalIPs": [], "ports": [{"port": 80}]}));
    service["status"]["loadBalancer"]["ingress"] = json!([
        {"ip": "198.18.5.1", "ipMode": "VIP"},
        {"ip": "198.18.5.2", "ipMode": "Proxy"},
        {"hostname": "lb.example"},
        {"ip": ""},
    ]);
    assert_eq!(
        bed(PROXY_ALL, service.clone()).frontends(),
        [CLUSTER_IP, BALANCER]
    );
    let off = "antreaProxy: {proxyAll: true, proxyLoadBalancerIPs: false}";
    assert_eq!(bed(off, service).frontends(), [CLUSTER_IP]);
}

#[test]
fn a_service_is_exposed_only_in_the_families_that_it_is_served_in() {
    let service = |cluster_ips: &[&str]| {
        let external_ips = ["198.18.6.1", "fd5e:6::1"];
        balanced(json!({"clusterIP": null, "clusterIPs": cluster_ips, "externalIPs": external_ips}))
    };
    let v6 = [
        "[::]:30080/TCP",
        "[fd5e:6::1]:80/TCP",
        "[fd5e:96::1]:80/TCP",
    ];
    assert_eq!(bed(PROXY_ALL, service(&["fd5e:96::1"])).frontends(), v6);

    let dual = service(&["10.96.0.1", "fd5e:96::1"]);
    let both = bed(PROXY_ALL, dual.clone());
    assert_eq!(both.frontends().len(), 7);
    assert_eq!(both.owner(v6[0]), "fd5e:96::1");
    let skip = "antreaProxy: {proxyAll: true, skipServices: [10.96.0.1]}";
    assert_eq!(bed(skip, dual).frontends(), v6);
    assert!(bed(PROXY_ALL, service(&["None"])).frontends().is_empty());
}

#[test]
fn clients_in_the_cluster_get_every_endpoint_at_an_external_address() {
    let mut service = local();
    service["spec"]["internalTrafficPolicy"] = json!("Local");
    let mut bed = bed(PROXY_ALL, service);
    bed.endpoints(&[on("other", "10.244.2.2")]);
    assert_eq!(bed.inside(CLUSTER_IP), "[] Drop");
    for frontend in [NODE_PORT, BALANCER, EXTERNAL_IP] {
        assert_eq!(bed.inside(frontend), "[10.244.2.2:8080] Refuse");
        assert_eq!(bed.outside(frontend), "[] Drop");
    }
    bed.endpoints(&[]);
    assert_eq!(bed.outside(NODE_PORT), "[] Refuse");
}

#[test]
fn a_local_policy_drains_apart_from_the_cluster_and_ignores_hints() {
    let mut bed = bed(PROXY_ALL, local());
    let (here, there) = (on("node", "10.244.1.2"), on("other", "10.244.2.2"));
    let old = with(on("node", "10.244.1.3"), "conditions", draining());
    bed.endpoints(&[old.clone(), there.clone()]);
    assert_eq!(bed.inside(NODE_PORT), "[10.244.2.2:8080] Refuse");
    assert_eq!(bed.outside(NODE_PORT), "[10.244.1.3:8080] Refuse");
    assert!(bed.checks[&31000].endpoints.is_empty());

    let zoned = |endpoint, zone| with(endpoint, "hints", hints(zone, None)["hints"].clone());
    bed.endpoints(&[old, zoned(here, "there"), zoned(there, "here")]);
    assert_eq!(bed.inside(NODE_PORT), "[10.244.2.2:8080] Refuse");
    assert_eq!(bed.outside(NODE_PORT), "[10.244.1.2:8080] Refuse");
    assert_eq!(
        format!("{:?}", bed.checks[&31000].endpoints),
        "{10.244.1.2}"
    );
}

#[test]
fn the_host_takes_outside_clients_to_the_one_local_endpoint_on_its_network() {
    let mut bed = bed(PROXY_ALL, local());
    bed.endpoints(&[on("node", NODE), on("other", "198.18.0.12")]);
    assert_eq!(bed.outside(BALANCER), "Host(198.18.0.11:8080)");
    bed.hold("198.18.0.21");
    assert_eq!(bed.outside(BALANCER), "[198.18.0.11:8080] Refuse");
    bed.hold(NODE);
    bed.endpoints(&[on("node", NODE), on("node", "10.244.1.2")]);
    assert_eq!(
        bed.outside(BALANCER),
        "[10.244.1.2:8080, 198.18.0.11:8080] Refuse"
    );
}

#[test]
fn source_ranges_guard_the_balancers_address_alone_and_fail_closed() {
    let sources = |ranges: &[&str]| {
        let service = balanced(json!({"loadBalancerSourceRanges": ranges}));
        let bed = bed(PROXY_ALL, service);
        assert_eq!(bed.sources(NODE_PORT).or(bed.sources(EXTERNAL_IP)), None);
        bed.sources(BALANCER)
    };
    assert_eq!(sources(&[]), None);
    assert_eq!(sources(&["10.0.0.0/8", "0.0.0.0/0"]), None);
    assert_eq!(
        sources(&["10.1.0.0/16", " 10.0.0.7/8 ", "10.0.0.0/9", "9.0.0.1/32"]).unwrap(),
        "[9.0.0.1/32, 10.0.0.0/8]"
    );
    assert_eq!(sources(&["junk", "10.0.0.0/8"]).unwrap(), "[10.0.0.0/8]");
    for closed in ["junk", "", "10.0.0.1", "10.0.0.0/33", "::/0"] {
        assert_eq!(sources(&[closed]).unwrap(), "[]", "{closed:?}");
    }
}

#[test]
fn the_balancers_own_address_is_admitted_while_the_nodes_is() {
    let service = balanced(json!({"loadBalancerSourceRanges": ["198.18.0.0/28"]}));
    let mut bed = bed(PROXY_ALL, service);
    assert_eq!(
        bed.sources(BALANCER).unwrap(),
        "[198.18.0.0/28, 198.18.5.1/32]"
    );
    bed.locate("here", "198.18.0.21");
    assert_eq!(bed.sources(BALANCER).unwrap(), "[198.18.0.0/28]");
}

#[test]
fn a_cluster_ip_beats_a_balancer_which_beats_an_external_ip_and_then_the_older_wins() {
    let mut bed = Bed::new(PROXY_ALL);
    let wanted = ["10.96.0.1", "198.18.5.1"];
    bed.object("a-newer", claiming("10.96.0.2", &wanted, 2002));
    bed.object("b-older", claiming("10.96.0.3", &wanted, 2001));
    assert_eq!(bed.owner(BALANCER), "10.96.0.3");

    let mut web = balanced(json!({"loadBalancerSourceRanges": ["10.0.0.0/8"]}));
    web["metadata"] = json!({"creationTimestamp": "2003-01-01T00:00:00Z"});
    web["status"]["loadBalancer"]["ingress"] = json!([{"ip": "198.18.5.1"}, {"ip": "10.96.0.2"}]);
    bed.object("web", Some(web));
    assert_eq!(bed.owner(BALANCER), "10.96.0.1");
    assert_eq!(bed.sources(BALANCER).unwrap(), "[10.0.0.0/8]");
    assert_eq!(bed.row(CLUSTER_IP).external, None);
    assert_eq!(bed.row("10.96.0.2:80/TCP").external, None);

    bed.object("web", None);
    bed.object("b-older", None);
    assert_eq!(bed.owner(BALANCER), "10.96.0.2");
}

#[test]
fn an_external_ip_cannot_take_an_address_that_is_left_to_others() {
    let mut proxied = balanced(json!({}));
    proxied["status"]["loadBalancer"]["ingress"][0]["ipMode"] = json!("Proxy");
    for (keys, service, kept) in [
        ("", proxied, &["198.18.5.1"][..]),
        ("proxyLoadBalancerIPs: false", local(), &["198.18.5.1"]),
        (
            "skipServices: [ns/web]",
            local(),
            &["198.18.5.1", "10.96.0.1"],
        ),
    ] {
        let mut bed = bed(
            &format!("antreaProxy:\n  proxyAll: true\n  {keys}"),
            service,
        );
        let before = bed.frontends().len();
        bed.object("rival", claiming("10.96.0.2", kept, 1960));
        assert_eq!(bed.frontends().len(), before + 1, "{keys}");
        bed.object("web", None);
        assert_eq!(bed.owner(BALANCER), "10.96.0.2");
    }
}

#[test]
fn a_balancers_address_keeps_its_ranges_if_the_service_lists_it_as_an_external_ip() {
    let more = json!({"externalIPs": ["198.18.5.1"], "loadBalancerSourceRanges": ["10.0.0.0/8"]});
    let off = "antreaProxy: {proxyAll: true, proxyLoadBalancerIPs: false}";
    for config in [PROXY_ALL, off] {
        let bed = bed(config, balanced(more.clone()));
        assert_eq!(bed.sources(BALANCER).unwrap(), "[10.0.0.0/8]");
    }
}

#[test]
fn addresses_that_mean_something_else_to_the_node_get_no_row() {
    let special = [
        "0.0.0.0",
        "127.0.0.1",
        "::ffff:127.0.0.1",
        "169.254.0.1",
        "169.254.94.2",
        "169.254.94.17",
        "224.0.0.1",
        "255.255.255.255",
        "::",
        "::1",
        "fe80::1",
        "ff02::1",
        "fd5e:10e0:5e5e::2",
        "fd5e:10e0:5e5e::11",
        "junk",
    ];
    let cluster_ips = ["10.96.0.1", "fd5e:96::1"];
    let more = json!({"clusterIPs": cluster_ips, "externalIPs": special, "ports": [{"port": 80}]});
    let mut service = balanced(more);
    service["status"]["loadBalancer"]["ingress"] = json!(special.map(|ip| json!({"ip": ip})));
    assert_eq!(
        bed(PROXY_ALL, service).frontends(),
        [CLUSTER_IP, "[fd5e:96::1]:80/TCP"]
    );
}

#[test]
fn one_services_external_ips_cannot_fill_the_tables() {
    let ips = Vec::from_iter((0..200).map(|number| format!("198.18.6.{number}")));
    let ports = Vec::from_iter((80..144).map(|port| json!({"port": port})));
    let service = balanced(json!({"externalIPs": ips, "ports": ports}));
    let mut bed = bed(PROXY_ALL, service);
    let mut external_ips = |endpoints: usize| {
        let endpoint = |number| on("node", &format!("10.244.{}.{}", number / 256, number % 256));
        bed.endpoints(&Vec::from_iter((0..endpoints).map(endpoint)));
        assert_eq!(bed.row(BALANCER).endpoints.len(), endpoints);
        bed.state.services.len() / 64 - 2
    };
    assert_eq!([2, 256, 1025, 64].map(&mut external_ips), [16, 4, 1, 16]);
}

#[test]
fn source_ranges_beyond_the_limit_admit_nobody() {
    let ranges = Vec::from_iter((0..200).map(|number| format!("10.0.{number}.0/24")));
    let ports = Vec::from_iter((1..=512).map(|port| json!({"port": port})));
    let service = balanced(json!({"loadBalancerSourceRanges": ranges, "ports": ports}));
    let bed = bed(PROXY_ALL, service);
    assert_eq!(bed.external(BALANCER).sources.as_ref().unwrap().len(), 128);
}

#[test]
fn egress_exempts_a_balancers_address_only_while_another_proxy_has_its_service() {
    let left = |keys: &str| {
        let bed = Bed::new(&format!("antreaProxy:\n  proxyAll: true\n  {keys}"));
        format!("{:?}", bed.split("web", local()).left.unwrap_or_default())
    };
    assert_eq!(left(""), "[]");
    assert_eq!(left("proxyLoadBalancerIPs: false"), "[]");
    assert_eq!(left("skipServices: [ns/web]"), "[10.96.0.1, 198.18.5.1]");
}

#[test]
fn a_health_port_counts_each_ready_local_address_once_and_goes_with_the_policy() {
    let mut service = local();
    service["spec"]["ports"] = json!([
        {"name": "a", "port": 80, "nodePort": 30080},
        {"name": "b", "port": 81},
    ]);
    let mut bed = bed(PROXY_ALL, service);
    let mut slice = slice_of(
        "web",
        json!([on("node", "10.244.1.2"), on("other", "10.244.2.2")]),
    );
    slice["ports"] = json!([{"name": "a", "port": 1}, {"name": "b", "port": 2}]);
    bed.slice("web-1", Some(slice.clone()));
    bed.slice("web-2", Some(slice));
    let check = &bed.checks[&31000];
    assert_eq!(format!("{:?}", check.endpoints), "{10.244.1.2}");
    assert_eq!(
        Vec::from_iter(check.rows.iter().map(ToString::to_string)),
        [BALANCER, NODE_PORT, "198.18.5.1:81/TCP"]
    );
    bed.object("web", Some(balanced(json!({"healthCheckNodePort": 31000}))));
    assert!(bed.checks.is_empty());

    for keys in [
        "disableServiceHealthCheckServer: true",
        "skipServices: [ns/web]",
    ] {
        let config = format!("antreaProxy: {{proxyAll: true, {keys}}}");
        assert!(self::bed(&config, local()).checks.is_empty(), "{keys}");
    }
}

#[test]
fn a_change_among_many_services_touches_only_the_rows_that_it_can_alter() {
    let mut bed = bed(PROXY_ALL, local());
    for number in 2..100 {
        let mut spec = spec(&format!("10.96.0.{number}"));
        spec["ports"][0]["nodePort"] = json!(32000 + number);
        bed.service(&format!("s{number}"), json!({}), Some(spec));
    }
    let own = [NODE_PORT, CLUSTER_IP, BALANCER, EXTERNAL_IP];
    assert_eq!(keys(bed.endpoints(&[on("node", "10.244.1.2")])), own);
    assert_eq!(keys(bed.hold("198.18.0.21")), own);
    assert_eq!(bed.hold("198.18.0.21"), []);
    assert_eq!(bed.object("web", Some(local())), []);
}

#[test]
fn what_is_kept_for_every_service_stays_small() {
    let plain = json!({"spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 80, "nodePort": 1}]}});
    let own = Bed::new(PROXY_ALL).split("web", plain).own.unwrap();
    assert_eq!(own.exposure, None);
    assert!(size_of::<service::ServiceInfo>() <= 80);
    assert!(size_of::<claims::Claim>() <= 72);
}
