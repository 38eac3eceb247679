//! Which source a marked packet leaves with, and what happens to the tunnel's packets.

use seine_model::wiring::EGRESS_REPLY_MARK;
use seine_model::{EgressIp, EgressMode, Tenure};

use super::{
    EGRESS, FAMILIES, Flow, SECOND, assert_silent, assert_sources, held, holder_and_pod, leased,
};
use crate::fixture::{NODE, Node, OUTSIDE, POD, exchange, ip};
use crate::marks::count_marked;

#[test]
fn local_and_remote_pods_leave_from_the_marks_address_with_or_without_masquerade() {
    let remote = ["10.244.2.2", "fd5e:244:2::2"];
    let (mut node, pod) = holder_and_pod();
    node.want_peer("10.244.2.0/24", "198.18.0.12");
    node.want_peer("fd5e:244:2::/64", "fd5e:18::12");
    for address in remote {
        pod.add_address(address, "eth0", "");
    }
    // A strict Node, and what kube-proxy does to packets that it wants masqueraded.
    node.sh("echo 1 > /proc/sys/net/ipv4/conf/eth0/rp_filter
         for p in iptables-nft ip6tables-nft; do
           $p -P FORWARD DROP; $p -A FORWARD -m conntrack --ctstate INVALID -j DROP
           $p -t nat -A POSTROUTING -o eth0 -j MASQUERADE --random-fully
         done");
    for (arp_ignore, masquerade) in [(0, node.row().masquerade), (1, None)] {
        node.sh(&format!(
            "echo {arp_ignore} > /proc/sys/net/ipv4/conf/all/arp_ignore"
        ));
        node.outside.sh("ip neigh flush all");
        node.row().masquerade = masquerade;
        node.converge();
        for family in FAMILIES {
            for source in [POD[family], remote[family]] {
                let server = node.outside.udp(OUTSIDE[family], 0);
                let seen = exchange(&pod.udp(source, 2000), &server);
                assert_eq!(seen, (ip(EGRESS[family]), 2000).into());
            }
        }
    }
}

#[test]
fn a_flow_follows_its_mark_from_packet_to_packet() {
    let (mut node, pod) = holder_and_pod();
    node.write_egress(SECOND, |family| leased(1022 + family, 300));
    let flows = Flow::both(&node, &pod, 0);
    for (marks, source) in [
        ([0, 0], NODE),
        ([1, 2], EGRESS),
        ([1022, 0x4000 | 1023], SECOND),
        ([0, 0], NODE),
        ([1, 2], EGRESS),
    ] {
        node.mark(marks);
        assert_sources(&flows, source);
    }
}

#[test]
fn source_ports_are_kept_unless_random_ones_are_asked_for_or_the_tunnel_has_the_port() {
    let (mut node, pod) = holder_and_pod();
    let kept = |node: &Node, port| Flow::both(node, &pod, port).map(|flow| flow.port() == port);
    for port in [123, 2000, 4788, 4790, 65535] {
        assert_eq!(kept(&node, port), [true; 2], "{port}");
    }
    assert_eq!(kept(&node, 4789), [false; 2]);
    assert_sources(&Flow::both(&node, &pod, 4789), EGRESS);

    node.row().egress = Some(EgressMode {
        fully_random_ports: true,
        ..EgressMode::default()
    });
    node.converge();
    for family in FAMILIES {
        assert!(!(30000..30004).all(|port| kept(&node, port)[family]));
    }
    assert_sources(&Flow::both(&node, &pod, 0), EGRESS);
}

#[test]
fn a_marked_packet_that_cannot_be_translated_is_counted_and_never_leaves() {
    let (node, pod) = holder_and_pod();
    let flows = Flow::both(&node, &pod, 0);
    node.mark([0, 0]);
    assert_sources(&flows, NODE);
    // With a wrong length, conntrack finds the packet invalid.
    let spoil = "nft add rule inet switch in iifname seine-gw0 udp length set 999";
    // No address, an address of the other family, and a good mark on a bad packet.
    let cases = [([7, 7], "true"), ([2, 1], "true"), ([1, 2], spoil)];
    for (earlier, (marks, harm)) in (0..).zip(cases) {
        node.mark(marks);
        node.sh(harm);
        flows.iter().for_each(Flow::send);
        node.expect_count("egress_untranslated", 2 * earlier + 2);
        flows.iter().for_each(|flow| assert_silent(&flow.server));
    }
    assert!(!node.tracked().contains("zone"), "{}", node.tracked());
}

#[test]
fn another_programs_notrack_does_not_keep_a_marked_packet_from_its_address() {
    let (node, pod) = holder_and_pod();
    node.sh("nft add rule inet switch in iifname seine-gw0 notrack");
    assert_sources(&Flow::both(&node, &pod, 0), EGRESS);
}

#[test]
fn a_flow_that_met_no_table_never_has_the_nodes_address_and_gets_its_own_back() {
    let (mut node, pod) = holder_and_pod();
    let flows = Flow::both(&node, &pod, 0);
    assert_sources(&flows, EGRESS);
    node.outside.sh(&format!(
        "ip route add {} via {}; ip route add {} via {}",
        POD[0], NODE[0], POD[1], NODE[1]
    ));
    node.sh("nft delete table inet seine");
    assert_sources(&flows, POD);
    node.converge();
    assert_sources(&flows, EGRESS);
}

#[test]
fn only_replies_to_an_egress_ip_enter_the_gateway_with_the_reply_mark() {
    let (node, pod) = holder_and_pod();
    let sees = |port: u16, mark| {
        for family in FAMILIES {
            let client = pod.udp(POD[family], port + family as u16);
            let was_seen = count_marked(&node, &client, mark);
            exchange(&client, &node.outside.udp(OUTSIDE[family], 0));
            assert!(was_seen(&node), "{client:?}");
        }
    };
    sees(2000, EGRESS_REPLY_MARK);
    node.mark([0, 0]);
    node.sh(&format!(
        "nft add rule inet switch in iifname eth0 meta mark set {EGRESS_REPLY_MARK}"
    ));
    sees(2002, 0);
}

#[test]
fn marks_mean_nothing_on_the_nodes_own_packets_or_with_egress_off() {
    let (mut node, pod) = holder_and_pod();
    node.sh(
        "nft 'add chain inet switch out { type filter hook output priority -500; }
                  add rule inet switch out meta mark set 1'",
    );
    for family in FAMILIES {
        let server = node.outside.udp(OUTSIDE[family], 0);
        assert_eq!(
            exchange(&node.netns.udp(NODE[family], 0), &server).ip(),
            ip(NODE[family])
        );
    }
    node.row().egress = None;
    node.converge();
    assert_sources(&Flow::both(&node, &pod, 0), NODE);
    assert!(!node.table().contains("chain egress"));
}

#[test]
fn a_static_address_is_translated_to_and_never_filtered() {
    let (mut node, pod) = holder_and_pod();
    node.write_egress(NODE, |family| held(3 + family, Tenure::Static));
    node.row().masquerade = None;
    node.converge();
    node.mark([3, 4]);
    assert_sources(&Flow::both(&node, &pod, 0), NODE);
    for family in FAMILIES {
        exchange(
            &node.outside.udp(OUTSIDE[family], 0),
            &node.netns.udp(NODE[family], 0),
        );
    }
}

#[test]
fn tunnel_packets_for_a_held_address_arrive_untracked_from_outside_and_from_the_node() {
    let (node, _pod) = holder_and_pod();
    // Frees the port for a socket that can say what arrives.
    node.sh("ip link set seine-tun0 down");
    for family in FAMILIES {
        let tunnel = node.netns.udp(EGRESS[family], 4789);
        for (host, source) in [
            (&node.outside, OUTSIDE),
            (&node.netns, NODE),
            (&node.netns, EGRESS),
        ] {
            host.udp(source[family], 0)
                .send_to(b"?", tunnel.local_addr().unwrap())
                .unwrap();
            assert_eq!(
                tunnel.recv_from(&mut [0; 8]).unwrap().1.ip(),
                ip(source[family])
            );
        }
    }
    assert!(!node.tracked().contains("port=4789 "), "{}", node.tracked());
}

#[test]
fn a_pod_cannot_reach_the_tunnel_port_of_any_egress_ip() {
    let (mut node, pod) = holder_and_pod();
    node.write_egress(OUTSIDE, |_| EgressIp::Elsewhere);
    node.write_egress(SECOND, |_| EgressIp::Ownerless);
    let servers = OUTSIDE.map(|address| node.outside.udp(address, 4789));
    for marks in [[0, 0], [1, 2]] {
        node.mark(marks);
        for family in FAMILIES {
            for target in [EGRESS, OUTSIDE, SECOND] {
                pod.udp(POD[family], 0)
                    .send_to(b"?", (ip(target[family]), 4789))
                    .unwrap();
            }
        }
    }
    node.expect_count("pods_to_tunnel_port", 12);
    servers.iter().for_each(assert_silent);
}
