//! The bits of a packet's mark that the host and the datapath share.

use std::net::UdpSocket;

use nix::sys::socket::{setsockopt, sockopt};
use seine_model::wiring::{FROM_NODE_MARK, UNJUDGED_MARK};

use crate::fixture::{NODE, Node, OUTSIDE, POD, eventually, exchange, ip};

/// kube-proxy's, for masquerade.
const FOREIGN_MARK: u32 = 0x4000;

/// Counts the datagrams to the server that have just this mark after routing. The result says
/// whether there was exactly one.
pub fn count_marked(node: &Node, server: &UdpSocket, mark: u32) -> impl Fn(&Node) -> bool + use<> {
    let port = server.local_addr().unwrap().port();
    let table = format!("inet seen{port}");
    node.sh(&format!(
        "nft -f - <<END
table {table} {{
  chain last {{
    type filter hook postrouting priority 500; udp dport {port} meta mark {mark} counter
  }}
}}
END"
    ));
    move |node| {
        node.sh(&format!("nft list table {table}"))
            .contains("packets 1 ")
    }
}

#[test]
fn only_the_nodes_own_packets_to_its_pods_are_marked_and_other_bits_stay() {
    let mut node = Node::written();
    let pod = node.wired_pod();
    node.outside.sh(&format!(
        "ip route add 10.244.1.0/24 via {}; ip route add fd5e:244:1::/64 via {}",
        NODE[0], NODE[1]
    ));
    node.sh(&format!(
        "nft 'add table inet other
              add chain inet other in {{ type filter hook prerouting priority 0; }}
              add rule inet other in iifname eth0 meta mark set {}'",
        FROM_NODE_MARK | FOREIGN_MARK
    ));
    for (family, gateway) in ["10.244.1.1", "fd5e:244:1::1"].into_iter().enumerate() {
        let own = node.netns.udp(NODE[family], 0);
        setsockopt(&own, sockopt::Mark, &FOREIGN_MARK).unwrap();
        let forwarded = node.outside.udp(OUTSIDE[family], 0);
        let port = 7000 + 10 * family as u16;
        for (client, server, mark) in [
            (&own, pod.udp(POD[family], port), FROM_NODE_MARK),
            (&own, node.outside.udp(OUTSIDE[family], port + 1), 0),
            (&own, node.netns.udp(gateway, port + 2), 0),
            (&forwarded, pod.udp(POD[family], port + 3), 0),
        ] {
            let was_seen = count_marked(&node, &server, mark | FOREIGN_MARK);
            exchange(client, &server);
            assert!(was_seen(&node), "{client:?} to {server:?}");
        }
    }
}

#[test]
fn an_unjudged_packet_reaches_neither_the_node_nor_outside() {
    let mut node = Node::written();
    let pod = node.wired_pod();
    node.sh(&format!(
        "nft 'add table inet switch
              add chain inet switch in {{ type filter hook prerouting priority -500; }}
              add rule inet switch in iifname seine-gw0 udp dport 7000 meta mark set {UNJUDGED_MARK}'"
    ));
    let mut servers = Vec::new();
    for family in [0, 1] {
        for (host, address) in [
            (&node.netns, NODE[family]),
            (&node.outside, OUTSIDE[family]),
        ] {
            servers.push(host.udp(address, 7000));
            let client = pod.udp(POD[family], 0);
            client.send_to(b"?", (ip(address), 7000)).unwrap();
            exchange(&client, &host.udp(address, 0));
        }
    }
    eventually("all four are counted", || {
        node.sh("nft list counter inet seine denied_by_egress_policy")
            .contains("packets 4 ")
    });
    for server in servers {
        server.set_nonblocking(true).unwrap();
        assert!(server.recv(&mut [0; 8]).is_err());
    }
}
