//! Pod rows, and what the observer says of them.

use seine_model::{Kind, RowKey, Sandbox};

use crate::fixture::{LINK, Netns, Node, OUTSIDE, POD, assert_has, exchange, ips, link};

fn node_with_pod() -> (Node, Netns, RowKey) {
    let (mut node, pod) = (Node::written(), Netns::new());
    let row = node.want_pod(1, &POD, pod.sandbox());
    node.apply(&[row]);
    (node, pod, row)
}

#[test]
fn a_pod_gets_its_addresses_and_routes_and_the_nodes_end_gets_none() {
    let (mut node, pod) = (Node::written(), Netns::new());
    pod.sh("echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6");
    node.row().tx_checksum_offload = false;
    let row = node.want_pod(1, &POD, pod.sandbox());
    node.apply(&[row]);

    let inside = pod.sh("ip addr show eth0; ip route; ip -6 route; ethtool -k eth0");
    assert_has(
        &inside,
        &[
            "state UP",
            "mtu 1450",
            "0a:00:00:00:00:01",
            "tx-checksumming: off",
        ],
    );
    assert_has(
        &inside,
        &["10.244.1.2/24", "fd5e:244:1::2/64 scope global nodad"],
    );
    assert_has(
        &inside,
        &["default via 10.244.1.1", "default via fd5e:244:1::1"],
    );
    let outside = node.sh(&format!("ip addr show {LINK}"));
    assert_has(&outside, &["state UP", "mtu 1450", "02:5e:10:e0:00:02"]);
    assert!(!outside.contains("inet"), "{outside}");
    assert_eq!(node.observer.pod_links().unwrap(), [(link(1), ips(&POD))]);
}

#[test]
fn a_pod_can_use_its_addresses_the_moment_its_row_is_written() {
    let mut node = Node::written();
    for id in 1..=20 {
        let pod = Netns::new();
        pod.sh("ip link set lo up");
        let row = node.want_pod(id, &POD, pod.sandbox());
        node.apply(&[row]);
        for address in POD {
            exchange(&pod.udp(address, 0), &pod.udp(address, 0));
        }
    }
}

#[test]
fn a_complete_link_is_left_alone_and_an_incomplete_one_is_made_again() {
    let (mut node, _pod, row) = node_with_pod();
    let index = node.netns.index(LINK);
    node.restart();
    node.apply(&[row]);
    assert_eq!(node.netns.index(LINK), index);

    node.sh(&format!("ip link set {LINK} alias ''"));
    assert_eq!(node.observer.pod_links().unwrap(), []);
    node.apply(&[row]);
    assert_ne!(node.netns.index(LINK), index);
    assert_eq!(node.observer.pod_links().unwrap().len(), 1);
}

#[test]
fn a_link_that_vanished_is_not_made_again() {
    let (mut node, _pod, row) = node_with_pod();
    node.sh(&format!("ip link del {LINK}"));
    assert_eq!(node.resync(Kind::Pod), []);
    node.state.pods.get_mut(&link(1)).unwrap().sandbox = None;
    node.apply(&[row]);
    assert!(!node.sh("ip link").contains(LINK));
}

#[test]
fn unwanted_links_are_removed_whether_complete_or_not() {
    let (mut node, pod, row) = node_with_pod();
    node.sh(&format!("ip link add {} type veth peer name half", link(2)));
    node.state.pods.clear();
    assert_eq!(node.converge(), [row, RowKey::Pod(link(2))]);
    node.apply(&[row]);
    assert!(!pod.sh("ip link").contains("eth0"));
}

#[test]
fn an_interface_that_the_sandbox_already_has_is_untouched() {
    let (mut node, pod, _) = node_with_pod();
    let index = pod.index("eth0");
    let second = node.want_pod(2, &["10.244.1.3"], pod.sandbox());
    assert_has(
        &node.refusal(second),
        &["already has an interface named eth0"],
    );
    assert_eq!(pod.index("eth0"), index);
    node.observer
        .check_pod(link(1), &ips(&POD), &pod.sandbox())
        .unwrap();
    assert!(!node.sh("ip link").contains(&link(2).to_string()));
}

#[test]
fn a_second_interface_does_not_take_the_default_route() {
    let (mut node, pod, _) = node_with_pod();
    let sandbox = Sandbox {
        interface: "net1".parse().unwrap(),
        ..pod.sandbox()
    };
    let addresses = ["10.244.1.3", "fd5e:244:1::3"];
    let second = node.want_pod(2, &addresses, sandbox.clone());
    node.apply(&[second]);
    node.observer
        .check_pod(link(2), &ips(&addresses), &sandbox)
        .unwrap();
    for outside in OUTSIDE {
        assert_has(&pod.sh(&format!("ip route get {outside}")), &["dev eth0"]);
    }
}

#[test]
fn a_failure_halfway_leaves_no_link() {
    let (mut node, pod) = (Node::written(), Netns::new());
    // The sandbox holds the gateway's address, so the kernel refuses the IPv6 default route.
    pod.sh("ip link set lo up; ip addr add fd5e:244:1::1 dev lo nodad");
    let row = node.want_pod(1, &POD, pod.sandbox());
    assert_has(
        &node.refusal(row),
        &["default route via fd5e:244:1::1", "local address"],
    );
    assert!(!node.sh("ip link").contains(LINK) && !pod.sh("ip link").contains("eth0"));
}

#[test]
fn a_bad_sandbox_or_address_is_refused_by_name() {
    let (mut node, pod) = (Node::written(), Netns::new());
    let folder = tempfile::tempdir().unwrap();
    let [file, pipe, missing] = ["file", "pipe", "missing"].map(|name| folder.path().join(name));
    std::fs::write(&file, "").unwrap();
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for (netns, complaint) in [
        (file, "is not a network namespace"),
        (pipe, "is not a network namespace"),
        (folder.path().into(), "is not a network namespace"),
        ("/proc/self/ns/uts".into(), "is not a network namespace"),
        (missing, "No such file"),
        (node.netns.path(), "the Node's own network namespace"),
    ] {
        let row = node.want_pod(
            1,
            &POD,
            Sandbox {
                netns,
                ..pod.sandbox()
            },
        );
        assert_has(&node.refusal(row), &[complaint]);
    }
    let row = node.want_pod(1, &["10.244.2.2"], pod.sandbox());
    assert_has(&node.refusal(row), &["10.244.2.2 is not a Pod address"]);
    assert!(!node.sh("ip link").contains(LINK));
}

#[test]
fn a_check_names_what_is_wrong() {
    let mut node = Node::written();
    let down = format!("ip link set {LINK} down");
    for (inside, outside, complaint) in [
        ("ip link del eth0", "", "does not exist"),
        ("ip link set eth0 down", "", "eth0 is down"),
        ("", &down, "seine0000000001 is down"),
        (
            "ip link set eth0 down; ip link set eth0 name x",
            "",
            "no interface eth0",
        ),
        (
            "ip link set eth0 down; ip link set eth0 name x; ip link add eth0 type veth peer name y",
            "",
            "not its other end",
        ),
        (
            "ip link set eth0 address 02:00:00:00:00:09",
            "",
            "lacks the MAC",
        ),
        (
            "ip addr del fd5e:244:1::2/64 dev eth0",
            "",
            "lacks the address fd5e:244:1::2",
        ),
        ("ip route del default", "", "no IPv4 default route"),
        ("ip -6 route del default", "", "no IPv6 default route"),
    ] {
        let pod = Netns::new();
        let row = node.want_pod(1, &POD, pod.sandbox());
        node.apply(&[row]);
        let check = || node.observer.check_pod(link(1), &ips(&POD), &pod.sandbox());
        check().unwrap();
        pod.sh(inside);
        node.sh(outside);
        assert_has(&check().unwrap_err().to_string(), &[complaint]);
        node.state.pods.clear();
        node.apply(&[row]);
    }
}
