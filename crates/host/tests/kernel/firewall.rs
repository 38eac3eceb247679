//! Seine's nftables table and its accepts in iptables, with real packets.

use std::fs;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use seine_model::{Kind, Masquerade, RowKey};

use crate::fixture::{NODE, Netns, Node, OUTSIDE, POD, assert_has, eventually, exchange, ip};

/// The source that `outside` sees when the Pod dials one of its addresses.
fn source(node: &Node, pod: &Netns, family: usize, dialled: &str) -> String {
    let server = node.outside.udp(dialled, 0);
    exchange(&pod.udp(POD[family], 0), &server).ip().to_string()
}

fn route_pods_back(node: &Node) {
    node.outside.sh(&format!(
        "ip route add 10.244.1.0/24 via {}; ip route add fd5e:244:1::/64 via {}",
        NODE[0], NODE[1]
    ));
}

#[test]
fn pods_are_masqueraded_to_the_outside_but_not_to_a_peers_pods() {
    let remote = ["10.244.2.2", "fd5e:244:2::2"];
    let mut node = Node::new();
    node.row().tunnel = None;
    node.want_peer("10.244.2.0/24", OUTSIDE[0]);
    node.want_peer("fd5e:244:2::/64", OUTSIDE[1]);
    node.converge();
    let pod = node.wired_pod();
    route_pods_back(&node);
    for family in [0, 1] {
        node.outside.add_address(remote[family], "lo", "");
        assert_eq!(source(&node, &pod, family, OUTSIDE[family]), NODE[family]);
        assert_eq!(source(&node, &pod, family, remote[family]), POD[family]);
    }
}

#[test]
fn without_masquerade_only_a_tunnel_peers_own_address_is_translated() {
    let mut node = Node::new();
    node.row().masquerade = None;
    node.converge();
    let pod = node.wired_pod();
    route_pods_back(&node);
    let sources = |node: &Node| [0, 1].map(|f| source(node, &pod, f, OUTSIDE[f]));
    assert_eq!(sources(&node), POD);

    node.want_peer("10.244.2.0/24", OUTSIDE[0]);
    node.want_peer("fd5e:244:2::/64", OUTSIDE[1]);
    node.converge();
    assert_eq!(sources(&node), NODE);

    node.row().tunnel = None;
    node.converge();
    assert_eq!(sources(&node), POD);
}

#[test]
fn connections_are_tracked_with_neither_masquerade_nor_a_tunnel() {
    let mut node = Node::new();
    (node.row().masquerade, node.row().tunnel) = (None, None);
    node.converge();
    exchange(
        &node.netns.udp(NODE[0], 0),
        &node.outside.udp(OUTSIDE[0], 0),
    );
    assert_ne!(node.netns.sysctl("netfilter/nf_conntrack_count"), "0");
}

#[test]
fn source_ports_are_kept_unless_random_ones_are_asked_for_or_the_tunnel_has_the_port() {
    let mut node = Node::written();
    let pod = node.wired_pod();
    let server = node.outside.udp(OUTSIDE[0], 0);
    let kept = |port| exchange(&pod.udp(POD[0], port), &server).port() == port;
    assert!((2000..2004).all(kept));
    assert!(!kept(4789));
    node.row().masquerade = Some(Masquerade {
        fully_random_ports: true,
    });
    node.converge();
    assert!(!(3000..3004).all(kept));
}

#[test]
fn the_tunnels_own_packets_are_not_tracked() {
    let node = Node::written();
    for family in [0, 1] {
        let (here, there) = (
            node.netns.udp(NODE[family], 0),
            node.outside.udp(OUTSIDE[family], 4789),
        );
        here.send_to(b"out", there.local_addr().unwrap()).unwrap();
        there.recv(&mut [0; 8]).unwrap();
        there.send_to(b"in", (ip(NODE[family]), 4789)).unwrap();
        exchange(&node.outside.udp(OUTSIDE[family], 7), &here);
    }
    let tracked = node.sh("conntrack -L -f ipv4; conntrack -L -f ipv6");
    assert!(
        tracked.contains("sport=7 ") && !tracked.contains("port=4789 "),
        "{tracked}"
    );
}

#[test]
fn a_pod_cannot_reach_the_tunnel_port_of_any_node() {
    let mut node = Node::written();
    let pod = node.wired_pod();
    let server = node.outside.udp(OUTSIDE[0], 4789);
    exchange(&pod.udp(POD[0], 0), &server);

    node.want_peer("10.244.2.0/24", OUTSIDE[0]);
    node.want_peer("fd5e:244:2::/64", OUTSIDE[1]);
    node.converge();
    for family in [0, 1] {
        for target in [NODE[family], OUTSIDE[family]] {
            pod.udp(POD[family], 0)
                .send_to(b"?", (ip(target), 4789))
                .unwrap();
        }
    }
    eventually("all four are counted", || {
        node.table().contains("packets 4 ")
    });
    server.set_nonblocking(true).unwrap();
    assert!(server.recv(&mut [0; 8]).is_err());
    // Counting is not drift, and a rewrite keeps the count.
    assert_eq!(node.resync(Kind::Node), []);
    node.apply(&[RowKey::Node]);
    assert_has(&node.table(), &["packets 4 "]);
}

#[test]
fn a_damaged_table_is_rebuilt_with_its_peers_by_the_node_row_alone() {
    let mut node = Node::written();
    node.want_peer("10.244.2.0/24", "198.18.0.12");
    node.want_peer("fd5e:244:2::/64", "fd5e:18::12");
    node.converge();
    let snapshot = |node: &Node| {
        (
            node.sh("nft list chain inet seine source_nat"),
            node.elements(),
        )
    };
    let before = snapshot(&node);
    let handle = "$(nft -a list chain inet seine source_nat | awk '/goto/ {print $NF; exit}')";
    for damage in [
        "nft delete table inet seine",
        "nft flush ruleset",
        "nft flush table inet seine",
        "nft flush chain inet seine tunnel_guard",
        &format!("nft delete rule inet seine source_nat handle {handle}"),
        &format!("nft replace rule inet seine source_nat handle {handle} accept"),
        "nft insert rule inet seine source_nat accept",
        "nft 'add chain inet seine early_in { policy drop; }'",
        "nft 'add chain inet seine extra { type filter hook input priority 0; policy drop; }'",
        "nft 'add table inet seine { flags dormant; }'",
        "nft 'flush table inet seine; delete set inet seine peer_nodes_v4'",
        "nft 'flush table inet seine; delete chain inet seine source_nat'
         nft 'add chain inet seine source_nat { type filter hook input priority 0; }'",
    ] {
        node.sh(damage);
        assert_eq!(node.resync(Kind::Node), [RowKey::Node], "{damage}");
        node.apply(&[RowKey::Node]);
        assert_eq!(snapshot(&node), before, "{damage}");
        let table = node.table();
        assert!(
            !table.contains("policy drop") && !table.contains("dormant"),
            "{table}"
        );
        assert_eq!(node.converge(), [], "{damage}");
    }
}

/// Another attempt would stall too, while all other rows wait.
#[test]
fn a_stalled_nft_fails_the_row_and_is_not_taken_for_a_damaged_table() {
    let mut node = Node::written();
    let (before, nft) = (node.table(), node.sh("command -v nft"));
    let folder = tempfile::tempdir().unwrap();
    let (program, runs) = (folder.path().join("nft"), folder.path().join("runs"));
    node.sh(&format!(
        "printf '#!/bin/sh\necho >>{runs:?}\nexec sleep infinity\n' >{program:?}; chmod +x {program:?}"
    ));
    let stall = || {
        // For this thread and its children alone.
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let (none, private) = (None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE);
        mount(none, "/", none, private, none).unwrap();
        mount(Some(&program), &*nft, none, MsFlags::MS_BIND, none).unwrap();
        node.refusal(RowKey::Node)
    };
    let refusal = std::thread::scope(|scope| scope.spawn(stall).join().unwrap());
    assert_has(&refusal, &["nft"]);
    assert_eq!(fs::read_to_string(runs).unwrap(), "\n");
    assert_eq!(node.table(), before);
    node.converge();
}

#[test]
fn no_iptables_table_is_made_or_loaded() {
    let node = Node::new();
    let loaded = "cat /proc/net/ip_tables_names /proc/net/ip6_tables_names 2>/dev/null || true";
    let (before, mut node) = (node.sh(loaded), node);
    node.converge();
    assert_eq!(node.sh("nft list tables"), "table inet seine");
    assert_eq!(node.sh(loaded), before);
}

#[test]
fn the_gateway_is_accepted_after_the_operators_rules_wherever_forward_drops() {
    for (program, family) in [
        ("iptables-nft", 0),
        ("ip6tables-nft", 1),
        ("iptables-legacy", 0),
        ("ip6tables-legacy", 1),
    ] {
        let mut node = Node::written();
        let pod = node.wired_pod();
        let rules = |node: &Node| node.sh(&format!("{program} -w -S FORWARD"));
        node.sh(&format!(
            "{program} -w -A INPUT -i lo; {program} -w -A FORWARD -i theirs -j DROP"
        ));
        assert_eq!(node.converge(), [], "{program}");

        node.sh(&format!("{program} -w -P FORWARD DROP"));
        assert_eq!(node.converge(), [RowKey::Node], "{program}");
        assert_eq!(source(&node, &pod, family, OUTSIDE[family]), NODE[family]);
        let wanted = "-P FORWARD DROP\n-A FORWARD -i theirs -j DROP\n\
             -A FORWARD -i seine-gw0 -m comment --comment \"seine: accept from seine-gw0\" -j ACCEPT\n\
             -A FORWARD -o seine-gw0 -m comment --comment \"seine: accept to seine-gw0\" -j ACCEPT";
        assert_eq!(rules(&node), wanted);

        node.restart();
        node.converge();
        assert_eq!(rules(&node), wanted);

        node.row().gateway = "gw1".parse().unwrap();
        node.converge();
        assert_eq!(rules(&node), wanted.replace("seine-gw0", "gw1"));

        node.sh(&format!("{program} -w -P FORWARD ACCEPT"));
        node.converge();
        assert_eq!(
            rules(&node),
            "-P FORWARD ACCEPT\n-A FORWARD -i theirs -j DROP"
        );
    }
}
