//! Datagrams between Nodes that fit their link and not the gateway. `outside` is the other Node.

use super::*;
use crate::fixture::assert_has;

#[test]
fn an_ipv6_peer_can_lower_the_mtu_to_other_hosts_but_not_to_itself() {
    let mut bed = Bed::new();
    bed.node.want_peer("fd5e:244:2::/64", OUTSIDE[1]);
    bed.node.converge();
    let far = "fd5e:19::1";
    bed.node.outside.sh(&format!(
        "echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
         ip link add narrow up mtu 1400 type veth peer name end; ip link set end up
         ip route add {far} dev narrow
         nft 'add table inet peer
              add chain inet peer in {{ type nat hook prerouting priority -100; }}
              add rule inet peer in udp dport 8080 dnat ip6 to {far}'"
    ));
    let route = |to| bed.node.sh(&format!("ip route get {to}"));
    let client = bed.own(1);
    client.send_to(&[0; 1452], at(OUTSIDE[1], 8080)).unwrap();
    bed.node.expect_count("peer_too_big", 1);
    assert!(!route(OUTSIDE[1]).contains("mtu"));
    client.send_to(&[0; 1452], at(far, 9)).unwrap();
    eventually("the MTU is learnt", || route(far).contains("mtu"));
    assert_has(&route(far), &["mtu 1400"]);
}
