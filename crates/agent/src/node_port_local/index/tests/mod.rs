mod random;
mod world;

use serde_json::{Value, json};

use super::*;
use world::{World, frontend};

fn pod(ports: Value) -> Value {
    json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "c", "ports": ports}]}})
}

fn web() -> Value {
    pod(json!([]))
}

fn service(ports: Value) -> Value {
    json!({
        "metadata": {"annotations": {"nodeportlocal.antrea.io/enabled": "true"}},
        "spec": {"selector": {"app": "web"}, "ipFamilies": ["IPv4"], "ports": ports},
    })
}

fn http() -> Value {
    service(json!([{"port": 80, "targetPort": 8080}]))
}

fn with(mut object: Value, part: &str, key: &str, value: Value) -> Value {
    object[part][key] = value;
    object
}

/// A range of `size` ports, and these Pods running behind one Service.
fn serving(size: u16, pods: &[&str]) -> World {
    let mut world = World::new(size);
    world.set_service("http", Some(http()));
    for name in pods {
        world.run(name, web());
    }
    world
}

#[test]
fn each_target_gets_one_port_however_many_services_name_it() {
    let mut world = serving(9, &[]);
    let ports = json!([
        {"port": 1, "targetPort": "http"},
        {"port": 2, "targetPort": "dns", "protocol": "UDP"},
        {"port": 3, "targetPort": "dns"},
        {"port": 4, "targetPort": "setup"},
        {"port": 5, "targetPort": 5, "protocol": "SCTP"},
    ]);
    let both = json!(["IPv6", "IPv4"]);
    world.set_service(
        "all",
        Some(with(service(ports), "spec", "ipFamilies", both)),
    );
    let init = json!([
        {"name": "once", "ports": [{"name": "setup", "containerPort": 9}]},
        {"name": "sidecar", "restartPolicy": "Always",
         "ports": [{"name": "dns", "containerPort": 53, "protocol": "UDP"}]},
    ]);
    let main = pod(json!([{"name": "http", "containerPort": 8080}]));
    world.run("a", with(main, "spec", "initContainers", init));
    let expected = [
        "198.18.0.1:61000/tcp 8080",
        "198.18.0.1:61000/udp 53",
        "fd5e::1:61000/tcp 8080",
        "fd5e::1:61000/udp 53",
    ];
    assert_eq!(world.published("a"), expected);
    world.set_service("all", None);
    world.converge();
    assert_eq!(world.published("a"), expected[..1]);
}

#[test]
fn only_an_annotated_cluster_ip_or_load_balancer_with_a_selector_counts() {
    let enabled = |value| json!({"nodeportlocal.antrea.io/enabled": value});
    let mut world = serving(9, &["a"]);
    for (part, key, value, counts) in [
        ("spec", "type", json!("NodePort"), false),
        ("spec", "type", json!("LoadBalancer"), true),
        ("spec", "type", json!("ExternalName"), false),
        ("spec", "clusterIP", json!("None"), true),
        ("spec", "selector", json!({}), false),
        ("spec", "selector", json!({"app": "web", "x": ""}), false),
        ("metadata", "annotations", enabled("True"), false),
    ] {
        world.set_service("http", Some(with(http(), part, key, value.clone())));
        world.converge();
        assert_eq!(world.annotation("a").is_some(), counts, "{key}: {value}");
        assert_eq!(world.kernel.len(), usize::from(counts));
    }
    world.set_service("other/http", Some(http()));
    world.converge();
    assert_eq!(world.annotation("a"), None);
}

#[test]
fn the_annotation_names_the_external_address_and_follows_it() {
    let mut world = serving(9, &["a"]);
    world.set_node(&[("InternalIP", "198.18.0.1"), ("ExternalIP", "198.19.0.1")]);
    world.converge();
    assert_eq!(world.published("a"), ["198.19.0.1:61000/tcp 8080"]);
}

#[test]
fn a_terminating_pod_keeps_its_port_and_a_finished_one_does_not() {
    let mut world = serving(9, &["a"]);
    let time = json!("2026-01-01T00:00:00Z");
    world.set_pod(
        "a",
        Some(with(web(), "metadata", "deletionTimestamp", time)),
    );
    world.converge();
    assert_eq!(world.ports("a"), [61000]);
    world.set_pod("a", Some(with(web(), "status", "phase", json!("Failed"))));
    world.converge();
    assert_eq!(world.annotation("a"), None);
    assert!(world.kernel.is_empty() && world.sockets.bound.is_empty());
}

#[test]
fn a_host_port_or_the_hosts_network_needs_no_port_of_the_range() {
    let mut world = serving(9, &[]);
    let host = with(web(), "spec", "hostNetwork", json!(true));
    let addresses = json!([{"ip": "198.18.0.1"}]);
    world.set_pod("host", Some(with(host, "status", "podIPs", addresses)));
    for (name, host_port) in [("mapped", "0.0.0.0:81"), ("private", "127.0.0.1:82")] {
        world.set_pod(name, Some(web()));
        world.start_sandbox(name, &[(host_port, 8080)]);
    }
    world.converge();
    let ports = ["host", "mapped", "private"].map(|name| world.ports(name));
    assert_eq!(ports, [[8080], [81], [61000]]);
}

#[test]
fn a_static_pod_is_matched_by_its_hash_and_a_namesake_is_not_matched() {
    let mut world = serving(9, &["a"]);
    let mirror = json!({"kubernetes.io/config.mirror": "hash"});
    world.run("static", with(web(), "metadata", "annotations", mirror));
    assert_eq!(world.ports("static"), [61001]);

    world.set_pod("a", Some(with(web(), "metadata", "uid", json!("newer"))));
    world.converge();
    assert_eq!(world.annotation("a"), None);
    assert_eq!(world.kernel.len(), 1);
}

#[test]
fn a_port_is_published_only_once_its_row_is_in() {
    let mut world = serving(9, &[]);
    world.refused_rows.insert(frontend(61000));
    world.run("a", web());
    world.run("b", web());
    assert_eq!((world.ports("a"), world.ports("b")), (vec![], vec![61001]));
    world.refused_rows.clear();
    world.converge();
    assert_eq!(world.ports("a"), [61000]);
}

#[test]
fn a_port_closes_at_once_and_is_not_reused_until_it_has_been_withdrawn() {
    let mut world = serving(1, &["a"]);
    world.refused_pods.insert("a".into());
    world.set_pod("a", Some(with(web(), "metadata", "labels", json!({}))));
    world.run("b", web());
    assert!(world.kernel.is_empty());
    assert_eq!((world.ports("a"), world.ports("b")), (vec![61000], vec![]));
    world.refused_pods.clear();
    world.converge();
    assert_eq!((world.ports("a"), world.ports("b")), (vec![], vec![61000]));
}

#[test]
fn edits_by_hand_are_undone() {
    let mut world = serving(9, &["a"]);
    world.run("bystander", with(web(), "metadata", "labels", json!({})));
    let right = world.annotation("a");
    let moved = right.as_ref().map(|text| text.replace("61000", "61005"));
    for edit in [None, Some("{".to_owned()), moved] {
        world.edit("a", edit.clone());
        world.edit("bystander", edit);
        world.converge();
        assert_eq!(world.annotation("a"), right);
        assert_eq!(world.annotation("bystander"), None);
    }
}

#[test]
fn a_freed_port_is_the_last_to_be_reused_even_after_a_restart() {
    let mut world = serving(4, &["a", "b", "c"]);
    for name in ["b", "a"] {
        world.set_pod(name, None);
        world.converge();
    }
    world.restart();
    for (name, port) in [("d", 61003), ("e", 61001), ("f", 61000)] {
        world.run(name, web());
        assert_eq!(world.ports(name), [port]);
    }
}

#[test]
fn a_full_range_warns_once_and_recovers() {
    let mut world = serving(2, &[]);
    world.sockets.foreign.insert(frontend(61000));
    for name in ["a", "b", "c"] {
        world.run(name, web());
    }
    let message = "NodePortLocal has no port of the Node for 8080/TCP over IPv4: \
                   nodePortLocal.portRange 61000-61001 is full";
    assert_eq!(
        world.events,
        [format!("b: {message}"), format!("c: {message}")]
    );
    let figures = |ports, lacking| Figures { ports, lacking };
    assert_eq!(world.index.figures(), figures(1, 2));

    world.set_pod("a", None);
    world.converge();
    assert_eq!(world.ports("b"), [61001]);
    world.sockets.foreign.clear();
    world.index.retry_lacking();
    world.converge();
    assert_eq!(world.ports("c"), [61000]);
    assert_eq!(
        (world.index.figures(), world.events.len()),
        (figures(2, 0), 2)
    );
}

#[test]
fn host_ports_and_node_ports_are_avoided_and_displace_a_port() {
    let mut world = serving(9, &["a"]);
    let ports = json!([{"port": 80, "nodePort": 61001}, {"port": 80, "nodePort": 61004, "protocol": "UDP"}]);
    let spec = json!({"type": "LoadBalancer", "ports": ports, "healthCheckNodePort": 61002});
    world.set_service("balancer", Some(json!({"spec": spec})));
    world.set_pod(
        "pending",
        Some(pod(json!([{"containerPort": 1, "hostPort": 61003}]))),
    );
    world.converge();
    assert_eq!(world.ports("a"), [61000]);
    world.start_sandbox("pending", &[("198.18.0.1:61000", 1)]);
    world.converge();
    assert_eq!(
        (world.ports("a"), world.ports("pending")),
        (vec![61004], vec![61005])
    );
    assert!(!world.sockets.bound.contains(&frontend(61000)));
}

#[test]
fn only_a_port_that_would_take_a_load_balancers_packets_displaces_one() {
    let claimant =
        |host_ip| pod(json!([{"containerPort": 1, "hostPort": 61000, "hostIP": host_ip}]));
    let external = |ip| json!({"spec": {"externalIPs": [ip], "ports": [{"port": 61000}]}});
    let mut world = serving(9, &["a"]);
    world.set_pod("loopback", Some(claimant("127.0.0.1")));
    world.start_sandbox("loopback", &[("127.0.0.1:61000", 1)]);
    world.set_pod("ipv6", Some(claimant("::")));
    world.serves_host_ports = false;
    world.set_pod("unserved", Some(claimant("")));
    world.set_service("external", Some(external("198.19.0.1")));
    world.converge();
    assert_eq!(world.ports("a"), [61000]);

    world.set_node(&[("ExternalIP", "198.19.0.1")]);
    world.converge();
    assert!(!world.kernel.contains_key(&frontend(61000)));
    assert_eq!(world.ports("a"), [61002]);
}

#[test]
fn one_pod_gets_its_lowest_256_ports_and_is_told_of_the_rest() {
    let mut world = serving(300, &["a"]);
    let ports = (9001..=9300).map(|port| json!({"port": port}));
    world.set_service("many", Some(service(ports.collect())));
    world.converge();
    let published = world.published("a");
    assert_eq!(published.len(), 256);
    assert_eq!(published[0], "198.18.0.1:61000/tcp 8080");
    assert_eq!(world.index.figures().lacking, 45);
    let [event] = &world.events[..] else {
        panic!("{:?}", world.events);
    };
    assert!(
        event.ends_with("9263/TCP over IPv4 and 37 more: a Pod gets at most 256"),
        "{event}"
    );
    world.index.retry_lacking();
    assert!(world.index.dirty.is_empty());
}

#[test]
fn a_copied_annotation_gets_no_port_of_another_node_or_of_a_deleted_pod() {
    for (text, with_file) in [("198.18.0.1", true), ("198.18.0.2", false)] {
        let mut world = serving(9, &["a"]);
        let copy = world
            .annotation("a")
            .map(|it| it.replace("198.18.0.1", text));
        world.set_pod("a", None);
        world.set_pod("copy", Some(web()));
        world.start_sandbox("copy", &[]);
        world.edit("copy", copy);
        if !with_file {
            world.file = Default::default();
        }
        world.restart();
        world.converge();
        assert_eq!(world.ports("copy"), [61001]);
    }
}

#[test]
fn a_pod_keeps_its_port_through_a_new_sandbox_and_a_reboot() {
    let mut world = serving(9, &["b", "a"]);
    let newer = world.start_sandbox("b", &[]);
    world.converge();
    assert_eq!(world.kernel[&frontend(61000)].pod, newer);

    world.reboot();
    world.converge();
    assert_eq!(world.annotation("b"), None);
    world.run("c", web());
    world.start_sandbox("a", &[]);
    world.start_sandbox("b", &[]);
    world.converge();
    let ports = ["b", "a", "c"].map(|name| world.ports(name));
    assert_eq!(ports, [[61000], [61001], [61002]]);
}

#[test]
fn the_file_the_kernel_and_the_annotations_each_suffice_in_that_order() {
    for lost in 0..3 {
        let mut world = serving(9, &["b", "a"]);
        let swapped = [("a", world.annotation("b")), ("b", world.annotation("a"))];
        if lost < 2 {
            swapped
                .into_iter()
                .for_each(|(pod, text)| world.edit(pod, text));
        }
        if lost > 0 {
            world.file = Default::default();
        }
        if lost != 1 {
            world.kernel.clear();
        }
        world.restart();
        world.converge();
        assert_eq!([world.ports("b"), world.ports("a")], [[61000], [61001]]);
    }
}

#[test]
fn a_restart_writes_no_annotation_even_if_the_record_of_sandboxes_is_lost() {
    let mut world = serving(9, &["b", "a"]);
    world.lose_records();
    world.converge();
    let (kernel, writes) = (world.kernel.clone(), world.writes);
    assert_eq!(kernel.len(), 2);
    world.file = Default::default();
    world.restart();
    world.converge();
    assert_eq!((&world.kernel, world.writes), (&kernel, writes));
}

#[test]
fn a_port_that_a_process_took_meanwhile_or_that_left_the_range_is_replaced() {
    let mut world = serving(4, &["a", "b"]);
    world.sockets.foreign.insert(frontend(61000));
    world.restart();
    world.converge();
    assert_eq!([world.ports("a"), world.ports("b")], [[61002], [61001]]);

    world.sockets.foreign.clear();
    world.range = PortRange::new(61000, 61001).unwrap();
    world.restart();
    world.converge();
    assert_eq!([world.ports("a"), world.ports("b")], [[61000], [61001]]);
    assert_eq!(world.kernel.len(), 2);
}

#[test]
fn a_service_dirties_only_the_pods_that_it_selects() {
    let mut world = serving(9, &["a"]);
    let others = with(http(), "spec", "selector", json!({"app": "db"}));
    world.set_service("db", Some(others));
    world.set_service("other/http", Some(http()));
    world.set_service("http", Some(http()));
    assert!(world.index.dirty.is_empty());
}
