//! The Node row's links and sysctls.

use seine_model::{Kind, RowKey, TunnelKind};

use crate::fixture::{NODE, Netns, Node, OUTSIDE, POD, assert_has, cidr, eventually, exchange, ip};

#[test]
fn the_gateway_and_the_tunnel_are_made_as_the_row_says() {
    let mut node = Node::new();
    node.row().tx_checksum_offload = false;
    assert_eq!(node.converge(), [RowKey::Node]);

    let gateway = node.sh("ip addr show seine-gw0");
    assert_has(
        &gateway,
        &[
            "@seine-sw0",
            "NOARP",
            "state UP",
            "mtu 1450",
            "02:5e:10:e0:00:01",
        ],
    );
    assert_has(&gateway, &["10.244.1.1/24", "fd5e:244:1::1/64", "nodad"]);
    assert_has(&node.sh("ethtool -k seine-gw0"), &["tx-checksumming: off"]);
    assert_has(
        &node.sh("ip link show seine-sw0"),
        &["mtu 65535", "state UP"],
    );
    let tunnel = node.sh("ip -d link show seine-tun0");
    assert_has(
        &tunnel,
        &[
            "vxlan external",
            "dstport 4789",
            "nolearning",
            "mtu 1450",
            ",UP",
        ],
    );
    for link in ["seine-sw0", "seine-tun0"] {
        let shown = node.sh(&format!("ip addr show {link}"));
        assert!(
            shown.contains("02:5e:10:e0:00:02") && !shown.contains("inet"),
            "{shown}"
        );
    }
    for (name, value) in [
        ("ipv4/ip_forward", "1"),
        ("ipv6/conf/all/forwarding", "1"),
        ("ipv6/conf/eth0/accept_ra", "1"),
        ("ipv4/conf/seine-gw0/rp_filter", "2"),
        ("ipv4/conf/seine-gw0/send_redirects", "0"),
    ] {
        assert_eq!(node.netns.sysctl(name), value, "{name}");
    }
}

#[test]
fn a_restart_changes_nothing_even_before_the_peers_are_known() {
    let mut node = Node::written();
    node.want_peer("10.244.2.0/24", "198.18.0.12");
    node.want_peer("fd5e:244:2::/64", "198.18.0.12");
    node.converge();
    let pod = node.wired_pod();
    let (client, server) = (pod.udp(POD[0], 0), node.outside.udp(OUTSIDE[0], 0));
    let seen = exchange(&client, &server);
    let snapshot = |node: &Node| (node.sh("ip addr"), node.routes(), node.table());
    let before = snapshot(&node);

    node.restart();
    let peers = std::mem::take(&mut node.state.peers);
    node.apply(&[RowKey::Node]);
    assert_eq!(snapshot(&node), before);
    node.state.peers = peers;
    assert_eq!(node.converge(), []);

    server.send_to(b"still there", seen).unwrap();
    assert_eq!(client.recv(&mut [0; 16]).unwrap(), 11);
}

#[test]
fn damage_to_the_node_row_is_found_and_undone() {
    let mut node = Node::written();
    node.want_peer("10.244.2.0/24", "198.18.0.12");
    node.want_peer("fd5e:244:2::/64", "198.18.0.12");
    node.converge();
    let snapshot = |node: &Node| (node.sh("ip -br addr | sort"), node.routes());
    let before = snapshot(&node);
    for damage in [
        "ip link del seine-gw0",
        "ip link del seine-tun0",
        "ip link set seine-gw0 down",
        "ip link set seine-sw0 down",
        "ip link set seine-tun0 down",
        "ip link set seine-gw0 down; ip link set seine-gw0 name other",
        "ip link set seine-sw0 down; ip link set seine-sw0 name other",
        "ip link set seine-gw0 mtu 1000",
        "ip link set seine-gw0 arp on",
        "ip link set seine-gw0 address 02:00:00:00:00:09",
        "ip addr flush dev seine-gw0",
        "ip addr add 10.244.1.9/24 dev seine-gw0",
        "ip addr add 10.244.9.1/24 dev seine-tun0",
        "ip route del 10.244.1.0/24",
        "ip -6 route flush proto 94",
        "ethtool -K seine-gw0 tx off",
        "echo 0 > /proc/sys/net/ipv4/ip_forward",
        "echo 1 > /proc/sys/net/ipv4/conf/seine-gw0/rp_filter",
        "echo 0 > /proc/sys/net/ipv6/conf/all/disable_ipv6",
    ] {
        node.sh(damage);
        assert_eq!(node.converge().first(), Some(&RowKey::Node), "{damage}");
        assert_eq!(snapshot(&node), before, "{damage}");
    }
}

#[test]
fn a_new_name_and_pod_cidr_keep_the_gateway_and_leave_nothing_of_the_old() {
    let mut node = Node::written();
    let index = node.netns.index("seine-gw0");
    node.row().gateway = "antrea-gw0".parse().unwrap();
    node.row().pod_cidrs = [cidr("10.244.7.0/25")].into_iter().collect();
    node.converge();
    assert_eq!(node.netns.index("antrea-gw0"), index);
    assert!(
        node.sh("ip -br addr show antrea-gw0")
            .ends_with("UP             10.244.7.1/25")
    );
    assert_eq!(
        node.routes(),
        "10.244.7.0/25 via 169.254.94.1 dev antrea-gw0 src 10.244.7.1 onlink"
    );
    assert!(!node.table().contains("seine-gw0"));
}

#[test]
fn a_gateway_name_that_is_taken_is_refused_and_no_link_is_touched() {
    let mut node = Node::written();
    let before = node.sh("ip addr");
    for name in ["eth0", "seine-tun0", "seine-sw0"] {
        node.row().gateway = name.parse().unwrap();
        assert_has(&node.refusal(RowKey::Node), &[name, "hostGateway"]);
        assert_eq!(node.sh("ip addr"), before);
    }
}

#[test]
fn the_tunnel_is_replaced_only_for_a_new_port_and_goes_with_the_row() {
    let mut node = Node::written();
    let index = node.netns.index("seine-tun0");
    node.row().mtu = 8950.try_into().unwrap();
    node.row().tunnel.as_mut().unwrap().checksum = true;
    node.converge();
    assert_eq!(node.netns.index("seine-tun0"), index);

    node.row().tunnel.as_mut().unwrap().port = 8472;
    node.converge();
    assert_has(
        &node.sh("ip -d link show seine-tun0"),
        &["dstport 8472", "mtu 8950", ",UP"],
    );
    assert_has(&node.sh("ss -Hnlu"), &["0.0.0.0:8472", "[::]:8472"]);

    node.row().tunnel = None;
    node.converge();
    assert!(!node.sh("ip link").contains("seine-tun"));
    assert!(!node.table().contains("chain tunnel"));
}

#[test]
fn a_port_in_use_is_named_and_the_working_tunnel_stays() {
    let mut node = Node::written();
    let _process = node.netns.udp(NODE[0], 8472);
    node.sh("ip link add other type vxlan external dstport 8473");
    let before = (node.sh("ip addr"), node.table());
    for port in [8472, 8473] {
        node.row().tunnel.as_mut().unwrap().port = port;
        assert_has(
            &node.refusal(RowKey::Node),
            &[&format!("port {port} is in use")],
        );
        assert_eq!((node.sh("ip addr"), node.table()), before);
    }
}

#[test]
fn geneve_is_made_where_the_kernel_has_it_and_otherwise_the_working_tunnel_stays() {
    let mut node = Node::written();
    let supported = node
        .outside
        .succeeds("ip link add probe type geneve external");
    let before = node.sh("ip addr");
    node.row().tunnel.as_mut().unwrap().kind = TunnelKind::Geneve;
    if supported {
        node.converge();
        assert_has(
            &node.sh("ip -d link show seine-tun0"),
            &["geneve external", ",UP"],
        );
    } else {
        assert_has(
            &node.refusal(RowKey::Node),
            &["tunnelType is geneve", "load the geneve"],
        );
        assert_eq!(node.sh("ip addr"), before);
    }
}

#[test]
fn an_advertised_default_route_survives_forwarding() {
    let mut node = Node::new();
    node.outside.run(|| {
        use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
        use std::os::fd::AsRawFd;

        let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::IcmpV6);
        let raw = socket::socket(AddressFamily::Inet6, SockType::Raw, flags, protocol).unwrap();
        socket::setsockopt(&raw, socket::sockopt::Ipv6MulticastHops, &255).unwrap();
        let eth0 = nix::net::if_::if_nametoindex("eth0").unwrap();
        let all_nodes = std::net::SocketAddrV6::new("ff02::1".parse().unwrap(), 0, 0, eth0);
        // A router advertisement with a lifetime of 1800 s.
        let advertisement = [134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
        let to = socket::SockaddrIn6::from(all_nodes);
        socket::sendto(raw.as_raw_fd(), &advertisement, &to, MsgFlags::empty()).unwrap();
    });
    let advertised = |node: &Node| node.sh("ip -6 route show default").contains("proto ra");
    eventually("the route is learnt", || advertised(&node));
    node.converge();
    assert_eq!(node.netns.sysctl("ipv6/conf/eth0/accept_ra"), "2");
    assert!(advertised(&node));
}

#[test]
fn an_ipv4_node_needs_no_ipv6() {
    let mut node = Node::new();
    node.sh("cd /proc/sys/net/ipv6/conf; echo 1 > all/disable_ipv6; echo 1 > default/disable_ipv6");
    node.row().pod_cidrs = [cidr("10.244.1.0/24")].into_iter().collect();
    // Below 1280 a link has no IPv6 sysctls, as on a kernel with no IPv6.
    node.row().mtu = 1200.try_into().unwrap();
    node.want_peer("fd5e:244:2::/64", "198.18.0.12");
    node.converge();
    let pod = Netns::new();
    let row = node.want_pod(1, &POD[..1], pod.sandbox());
    node.apply(&[row]);
    assert_eq!(node.netns.sysctl("ipv6/conf/all/forwarding"), "0");
    assert_eq!(node.routes().lines().count(), 1);
    assert_eq!(node.resync(Kind::Node), []);
}

#[test]
fn the_node_reaches_pods_from_the_gateway_address_through_one_neighbour_entry() {
    let mut node = Node::written();
    let pod = node.wired_pod();
    for (any, address, gateway) in [
        ("0.0.0.0", POD[0], "10.244.1.1"),
        ("::", POD[1], "fd5e:244:1::1"),
    ] {
        let seen = exchange(&node.netns.udp(any, 0), &pod.udp(address, 0));
        assert_eq!(seen.ip(), ip(gateway));
        let neighbours = node.sh("ip neigh show nud all dev seine-gw0");
        assert!(!neighbours.contains(address), "{neighbours}");
    }
}

#[test]
fn what_goes_back_into_the_gateway_causes_no_redirect() {
    let mut node = Node::written();
    let pod = node.wired_pod();
    pod.sh("ip route replace 10.244.1.3 via 10.244.1.1");
    node.sh("echo 1 > /proc/sys/net/ipv4/conf/all/send_redirects");
    pod.sh("echo 0 > /proc/sys/net/ipv4/ip_forward");
    pod.udp(POD[0], 0).send_to(b"?", "10.244.1.3:9").unwrap();
    let counter = |name: &str| node.sh(&format!("nstat -asz {name} | awk 'NR==2 {{print $2}}'"));
    eventually("it is forwarded", || counter("IpForwDatagrams") == "1");
    assert_eq!(counter("IcmpOutRedirects"), "0");
}
