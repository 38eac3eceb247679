//! What becomes of connections when an address comes, goes and comes back.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use seine_model::{EgressIp, Kind, RowKey};

use super::{
    EGRESS, FAMILIES, Flow, SECOND, assert_silent, assert_sources, holder_and_pod, leased, pooled,
};
use crate::fixture::{NODE, Netns, Node, OUTSIDE, PATIENCE, POD, eventually, ip};
use crate::monitor::Reports;

fn connect(node: &Node, pod: &Netns, family: usize) -> (TcpStream, TcpStream) {
    let listener = node
        .outside
        .run(|| TcpListener::bind((ip(OUTSIDE[family]), 0)).unwrap());
    let address = listener.local_addr().unwrap();
    let client = pod.run(|| TcpStream::connect_timeout(&address, PATIENCE).unwrap());
    let (server, seen) = listener.accept().unwrap();
    assert_eq!(seen.ip(), ip(EGRESS[family]));
    for end in [&client, &server] {
        end.set_read_timeout(Some(PATIENCE)).unwrap();
        end.set_nodelay(true).unwrap();
    }
    (client, server)
}

#[track_caller]
fn pass(mut from: &TcpStream, mut to: &TcpStream) {
    from.write_all(&[0; 1000]).unwrap();
    to.read_exact(&mut [0; 1000]).unwrap();
}

fn zoned(node: &Node) -> usize {
    node.tracked().matches("zone-orig").count()
}

/// Leaves the Node as a new holder finds itself.
fn lose_and_regain(node: &mut Node) {
    node.write_egress(EGRESS, |_| EgressIp::Elsewhere);
    assert_eq!(zoned(node), 0);
    node.write_egress(EGRESS, |family| leased(1 + family, 300));
}

#[test]
fn a_new_holder_picks_tcp_up_from_the_pods_next_packet_though_the_peer_speaks_first() {
    for family in FAMILIES {
        let (mut node, pod) = holder_and_pod();
        let (mut client, mut server) = connect(&node, &pod, family);
        lose_and_regain(&mut node);
        server.write_all(b"early").unwrap();
        eventually("it is dropped", || node.count("egress_unsolicited") > 0);
        assert!(!node.tracked().contains("tcp"), "{}", node.tracked());
        pass(&client, &server);
        client.read_exact(&mut [0; 5]).unwrap();
    }
}

#[test]
fn an_early_udp_reply_draws_no_error_and_leaves_the_port_to_the_pod() {
    let (mut node, pod) = holder_and_pod();
    let flows = Flow::both(&node, &pod, 2000);
    assert_sources(&flows, EGRESS);
    lose_and_regain(&mut node);
    for (flow, address) in flows.iter().zip(EGRESS) {
        flow.server.connect((ip(address), 2000)).unwrap();
        flow.server.send(b"early").unwrap();
    }
    node.expect_count("egress_unsolicited", 2);
    for flow in &flows {
        assert_silent(&flow.server);
        assert_eq!(flow.port(), 2000);
    }
}

#[test]
fn a_pool_address_answers_ping_and_nothing_else_not_even_a_node_port() {
    let (node, pod) = holder_and_pod();
    node.sh(&format!(
        "nft 'add table inet proxy
              add chain inet proxy in {{ type nat hook prerouting priority -100; }}
              add rule inet proxy in udp dport 30000 dnat ip to {}
              add rule inet proxy in udp dport 30000 dnat ip6 to {}'",
        POD[0], POD[1]
    ));
    for family in FAMILIES {
        node.outside
            .sh(&format!("busybox ping -c1 -W20 {}", EGRESS[family]));
        let (client, backend) = (
            node.outside.udp(OUTSIDE[family], 0),
            pod.udp(POD[family], 30000),
        );
        for (address, text) in [(EGRESS, &b"no"[..]), (NODE, b"yes")] {
            client.send_to(text, (ip(address[family]), 30000)).unwrap();
        }
        assert_eq!(backend.recv(&mut [0; 8]).unwrap(), 3);
    }
    node.expect_count("egress_unsolicited", 2);
}

#[test]
fn tcp_survives_coming_back_to_a_holder_that_missed_part_of_it() {
    for family in FAMILIES {
        let (mut node, pod) = holder_and_pod();
        // As kube-proxy has it.
        node.sh("for p in iptables-nft ip6tables-nft; do
               $p -I FORWARD -m conntrack --ctstate INVALID -j DROP; done");
        let (mut client, mut server) = connect(&node, &pod, family);
        pass(&client, &server);
        // Stands in for another Node: it translates, and this one's conntrack sees nothing.
        let (ip, pod, egress) = (["ip", "ip6"][family], POD[family], EGRESS[family]);
        node.sh(&format!(
            "nft 'add table inet detour
                  add chain inet detour in {{ type filter hook prerouting priority -450; }}
                  add rule inet detour in meta l4proto tcp notrack meta mark set 0
                  add rule inet detour in meta l4proto tcp {ip} daddr {egress} {ip} daddr set {pod}
                  add chain inet detour out {{ type filter hook postrouting priority 400; }}
                  add rule inet detour out meta l4proto tcp {ip} saddr {pod} {ip} saddr set {egress}'"
        ));
        for _ in 0..300 {
            pass(&client, &server);
            pass(&server, &client);
        }
        node.sh("nft delete table inet detour");
        let mut reports = Reports::open(&node);
        client.write_all(b"back").unwrap();
        assert_eq!(reports.next().kinds, [Kind::Egress]);
        server.set_nonblocking(true).unwrap();
        let stuck = server.peek(&mut [0]).unwrap_err();
        assert_eq!(stuck.kind(), ErrorKind::WouldBlock);
        server.set_nonblocking(false).unwrap();

        assert_eq!(node.resync(Kind::Egress), []);
        server.read_exact(&mut [0; 4]).unwrap();
        for _ in 0..300 {
            pass(&client, &server);
            pass(&server, &client);
        }
        assert_eq!(
            node.netns.sysctl("netfilter/nf_conntrack_tcp_be_liberal"),
            "0"
        );
    }
}

#[test]
fn a_reused_mark_meets_no_stale_entry_and_other_entries_stay() {
    let (mut node, pod) = holder_and_pod();
    let (flows, others) = (Flow::both(&node, &pod, 2000), Flow::both(&node, &pod, 2001));
    node.mark([0, 0]);
    assert_sources(&others, NODE);
    node.mark([1, 2]);
    assert_sources(&flows, EGRESS);

    let old = node.want_egress(EGRESS, |_| EgressIp::Elsewhere);
    let new = node.want_egress(SECOND, |family| leased(1 + family, 300));
    node.apply(&[old, new].concat());
    assert_eq!(node.tracked().matches("sport=2001 ").count(), 2);
    assert_sources(&flows, SECOND);

    // Under another mark the flows need their ports back.
    node.write_egress(SECOND, |family| leased(2 - family, 300));
    node.mark([2, 1]);
    assert_eq!(flows.map(|flow| flow.port()), [2000; 2]);
}

#[test]
fn an_address_that_comes_back_after_a_lapse_meets_no_stale_entry() {
    let (mut node, pod) = holder_and_pod();
    assert_sources(&Flow::both(&node, &pod, 0), EGRESS);
    node.write_egress(EGRESS, |family| leased(1 + family, 2));
    eventually("they lapse", || EGRESS.map(|a| node.address(a)) == ["", ""]);
    assert_eq!(zoned(&node), 2);
    node.write_egress(EGRESS, |family| leased(1 + family, 300));
    assert_eq!(zoned(&node), 0);

    assert_sources(&Flow::both(&node, &pod, 0), EGRESS);
    node.write_egress(EGRESS, |family| pooled(1 + family, Some(Instant::now())));
    node.restart();
    node.write_egress(EGRESS, |family| leased(1 + family, 300));
    assert_eq!(zoned(&node), 0);
}

#[test]
fn entries_that_a_dying_agent_left_are_deleted_by_the_next() {
    let (mut node, pod) = holder_and_pod();
    assert_sources(&Flow::both(&node, &pod, 0), EGRESS);
    node.sh("for s in ips pool pairs; do for v in v4 v6; do echo flush set inet seine egress_${s}_$v; done; done | nft -f -
             for m in sources_v4 sources_v6 zones; do echo flush map inet seine egress_$m; done | nft -f -
             ip addr del 198.18.0.200/32 dev eth0; ip addr del fd5e:18::200/128 dev eth0");
    node.state.egress_ips.clear();
    node.restart();
    assert_eq!(node.converge(), [RowKey::Node]);
    assert_eq!(zoned(&node), 0);
}

#[test]
fn renewals_restarts_repairs_and_other_addresses_disturb_no_connection() {
    let (mut node, pod) = holder_and_pod();
    let flows = Flow::both(&node, &pod, 2000);
    assert_sources(&flows, EGRESS);
    // Only an entry that is still there lets the peer speak first.
    let check = |after: &str| {
        for (flow, address) in flows.iter().zip(EGRESS) {
            flow.server
                .send_to(b"!", SocketAddr::new(ip(address), 2000))
                .unwrap();
            flow.client.recv(&mut [0; 8]).expect(after);
        }
    };
    node.write_egress(EGRESS, |family| leased(1 + family, 200));
    check("a renewal");
    node.restart();
    assert_eq!(node.converge(), [RowKey::Node]);
    node.write_egress(EGRESS, |family| leased(1 + family, 300));
    check("a restart");
    node.write_egress(SECOND, |family| leased(3 + family, 300));
    node.write_egress(SECOND, |_| EgressIp::Elsewhere);
    check("another address");
    for damage in [
        "ip addr del 198.18.0.200/32 dev eth0; ip addr del fd5e:18::200/128 dev eth0",
        "nft flush map inet seine egress_sources_v4",
        "nft delete table inet seine",
    ] {
        node.sh(damage);
        assert_ne!(node.converge(), []);
        check(damage);
    }
}
