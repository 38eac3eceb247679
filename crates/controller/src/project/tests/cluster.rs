use std::sync::Arc;

use seine_model::policy::PodId;

use super::{label, read, with_spec};
use crate::project::{namespace, node, pod, service, tier};

fn texts(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|it| it.to_string()).collect()
}

#[test]
fn a_namespace_logs_when_its_annotation_is_true() {
    for (value, logging) in [
        ("true", true),
        ("1", true),
        ("false", false),
        ("yes", false),
    ] {
        let annotations = format!("{{networkpolicy.antrea.io/enable-logging: '{value}'}}");
        let object = format!("metadata: {{labels: {{a: b}}, annotations: {annotations}}}");
        let projected = namespace(&read(&object));
        assert_eq!(projected.logging, logging, "{value}");
        assert_eq!(projected.labels, [("a", "b")].into_iter().collect());
    }
    assert!(!namespace(&read("metadata: {}")).logging);
}

#[test]
fn only_a_bound_unfinished_pod_off_the_host_network_counts() {
    for (spec, phase, counts) in [
        ("nodeName: one", "Pending", true),
        ("nodeName: one, hostNetwork: false", "Running", true),
        ("nodeName: one, hostNetwork: true", "Running", false),
        ("nodeName: ''", "Pending", false),
        ("hostNetwork: false", "Pending", false),
        ("nodeName: one", "Succeeded", false),
        ("nodeName: one", "Failed", false),
    ] {
        let object = format!("{{spec: {{{spec}}}, status: {{phase: {phase}}}}}");
        assert_eq!(pod(&read(&object)).is_some(), counts, "{object}");
    }
}

#[test]
fn a_static_pod_is_known_by_its_mirror_annotation() {
    for (annotations, uid) in [("", "u"), ("kubernetes.io/config.mirror: hash", "hash")] {
        let metadata =
            format!("{{namespace: shop, name: web, uid: u, annotations: {{{annotations}}}}}");
        let object = format!("{{metadata: {metadata}, spec: {{nodeName: one}}}}");
        assert_eq!(
            pod(&read(&object)).unwrap().id,
            PodId::of("shop", "web", uid)
        );
    }
}

const POD: &str = "
metadata:
  labels: {app: web}
  creationTimestamp: '1970-01-01T00:01:00Z'
  deletionTimestamp: '1970-01-01T00:02:00Z'
spec:
  nodeName: one
  serviceAccountName: till
  containers:
  - ports: [{name: web, containerPort: 80}, {containerPort: 81}]
  - ports: [{name: web, containerPort: 80}, {name: dns, containerPort: 53, protocol: UDP}]
  initContainers:
  - ports: [{name: setup, containerPort: 1}]
  - {restartPolicy: Always, ports: [{name: mesh, containerPort: 15001}]}
status: {podIP: 'fd00::5', podIPs: [{ip: 'fd00::5'}, {ip: 10.0.0.05}]}";

#[test]
fn a_pod_has_the_named_ports_of_its_containers_and_sidecars() {
    let pod = pod(&read(POD)).unwrap();
    let ports = pod.ports.iter();
    let ports = ports.map(|it| format!("{} {}/{}", it.name, it.number, it.protocol));
    assert_eq!(texts(ports), ["dns 53/UDP", "mesh 15001/TCP", "web 80/TCP"]);
    assert_eq!(pod.addresses.to_string(), "10.0.0.5,fd00::5");
    assert_eq!((&*pod.node, &*pod.service_account), ("one", "till"));
    assert_eq!((pod.created, pod.terminating), (60, true));
}

#[test]
fn replicas_share_their_strings() {
    let [a, b] = [POD; 2].map(|object| pod(&read(object)).unwrap());
    assert!(Arc::ptr_eq(&a.node, &b.node) && Arc::ptr_eq(&a.ports, &b.ports));
    let [a, b] = [&a, &b].map(|pod| pod.labels.get("app").unwrap());
    assert!(std::ptr::eq(a, b));
}

#[test]
fn a_node_has_its_own_and_its_transport_addresses() {
    let node = node(&read(
        "
metadata: {annotations: {node.antrea.io/transport-addresses: '10.9.0.1, fd09::1,junk,10.0.0.1'}}
spec: {podCIDR: 10.244.1.0/24, podCIDRs: [10.244.1.0/24, 'fd00:1::/64']}
status:
  addresses:
  - {type: InternalIP, address: 10.0.0.1}
  - {type: ExternalIP, address: 192.0.2.1}
  - {type: Hostname, address: 10.7.7.7}",
    ));
    let addresses = ["10.0.0.1", "10.9.0.1", "192.0.2.1", "fd09::1"];
    assert_eq!(texts(node.addresses), addresses);
    assert_eq!(node.pod_cidrs.to_string(), "10.244.1.0/24,fd00:1::/64");
}

#[test]
fn a_service_has_each_port_of_each_cluster_ip() {
    let web = Some(label("app", "web"));
    for (spec, selector, frontends) in [
        (
            "selector: {app: web}, clusterIPs: [10.96.0.1, 'fd96::1']",
            web.clone(),
            vec!["10.96.0.1:53/UDP", "[fd96::1]:53/UDP"],
        ),
        (
            "selector: {}, clusterIP: 10.96.0.1",
            None,
            vec!["10.96.0.1:53/UDP"],
        ),
        ("selector: {app: web}, clusterIP: None", web, vec![]),
        ("selector: {app: web}, type: ExternalName", None, vec![]),
    ] {
        let service = service(&with_spec(&format!(
            "{spec}, ports: [{{port: 53, protocol: UDP}}]"
        )));
        assert_eq!(service.selector, selector, "{spec}");
        assert_eq!(texts(service.frontends), frontends, "{spec}");
    }
}

#[test]
fn a_tier_without_a_spec_comes_first_as_in_antrea() {
    assert_eq!(tier(&with_spec("priority: 17")), 17);
    assert_eq!(tier(&read("metadata: {}")), 0);
}
