//! What steering and `route_localnet` must not open.

use std::io::{Read, Write};

use seine_model::EgressMode;
use socket2::{Domain, Socket, Type};

use super::*;
use crate::egress::{EGRESS, leased};
use crate::fixture::{assert_silent, exchange};

#[test]
fn nobody_can_dial_an_alias_or_the_turnaround_address_or_pass_for_one() {
    let mut bed = Bed::new();
    let mut dropped = 0;
    for family in FAMILIES {
        let switch = bed.serve(udp(CLUSTER_IP[family], 53), 1);
        let turnaround = bind(&bed.pod, (TURNAROUND[family], 0).into());
        // The stand-in holds the first address, and would not send to it through the gateway.
        let unheld = at(["169.254.94.17", "fd5e:10e0:5e5e::11"][family], 40_000);
        bed.pods(family).send_to(b"?", unheld).unwrap();
        for server in [&switch, &turnaround] {
            let address = server.local_addr().unwrap();
            bed.outsider(family).send_to(b"?", address).unwrap();
            let refusal = bed.own(family).send_to(b"?", address).unwrap_err();
            assert_eq!(refusal.raw_os_error(), Some(libc::EPERM));
        }
        add_address(&bed.node.outside, TURNAROUND[family]);
        let (impostor, server) = (
            bind(&bed.node.outside, (TURNAROUND[family], 0).into()),
            bed.own(family),
        );
        impostor
            .send_to(b"?", server.local_addr().unwrap())
            .unwrap();
        dropped += 6;
        bed.node.expect_count("internal_address_misused", dropped);
        [switch, turnaround, server].iter().for_each(assert_silent);
    }
}

#[test]
fn a_reply_whose_connection_is_forgotten_does_not_leave_under_its_alias() {
    let mut bed = Bed::new();
    for (family, dropped) in [(0, 1), (1, 2)] {
        let frontend = udp(CLUSTER_IP[family], 53);
        let (switch, client) = (bed.serve(frontend, 1), bed.outsider(family));
        let seen = exchange_at(&client, frontend.address, &switch);
        bed.node.sh("conntrack -F");
        switch.send_to(b"late", seen).unwrap();
        bed.node.expect_count("service_untracked", dropped);
        assert_silent(&client);
        assert_eq!(exchange_at(&client, frontend.address, &switch), seen);
    }
}

#[test]
fn only_the_node_reaches_what_is_at_its_loopback_address() {
    let mut bed = Bed::new();
    let node_port = bed.serve(udp(ANY[0], 30_000), 1);
    bed.serve_node_ports_at(LOOPBACK, true);
    bed.set_host_ports(&[(udp(LOOPBACK, 8080), 80)]);
    let (mapped, private) = (bed.pod.udp(POD[0], 80), bed.node.netns.udp(LOOPBACK, 81));
    bed.node.outside.sh("ip addr del 127.0.0.1/8 dev lo");
    for (netns, client) in [
        (&bed.pod, bed.pods(0)),
        (&bed.node.outside, bed.outsider(0)),
    ] {
        netns.sh("echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet");
        for port in [81, 8080, 30_000] {
            client.send_to(b"?", at(LOOPBACK, port)).unwrap();
        }
        // It follows them on the same path.
        exchange(&client, &bed.own(0));
    }
    add_address(&bed.pod, ip("127.0.0.2"));
    let (impostor, server) = (bed.pod.udp("127.0.0.2", 0), bed.own(0));
    impostor
        .send_to(b"?", server.local_addr().unwrap())
        .unwrap();
    bed.node.expect_count("gateway_to_loopback", 4);
    for server in [&node_port, &mapped, &private, &server] {
        assert_silent(server);
    }
    exchange_at(
        &bed.node.netns.udp(LOOPBACK, 0),
        at(LOOPBACK, 8080),
        &mapped,
    );
}

#[test]
fn a_pool_address_serves_no_port_mapping() {
    let mut bed = Bed::new();
    bed.node.row().egress = Some(EgressMode::default());
    bed.node.want_egress(EGRESS, |f| leased(1 + f, 300));
    bed.node.converge();
    bed.set_host_ports(&ANY.map(|any| (udp(any, 8080), 80)));
    for (family, dropped) in [(0, 2), (1, 4)] {
        let (pod, dialled) = (bed.pod.udp(POD[family], 80), at(EGRESS[family], 8080));
        bed.outsider(family).send_to(b"?", dialled).unwrap();
        let client = bed.own(family);
        client.send_to(b"?", dialled).unwrap();
        bed.node.expect_count("egress_unsolicited", dropped);
        assert_silent(&pod);
        exchange_at(&client, at(NODE[family], 8080), &pod);
    }
}

#[test]
fn a_host_ip_that_is_not_the_nodes_takes_nobodys_traffic() {
    let mut bed = Bed::new();
    bed.set_host_ports(&OUTSIDE.map(|address| (udp(address, 53), 53)));
    for family in FAMILIES {
        let server = bed.node.outside.udp(OUTSIDE[family], 53);
        exchange(&bed.own(family), &server);
        exchange(&bed.pods(family), &server);
    }
}

#[test]
fn no_translation_leads_to_the_tunnel_port() {
    let mut bed = Bed::new();
    for (family, dropped) in [(0, 2), (1, 4)] {
        let (ours, tunnel) = (udp(ANY[family], 30_000), at(NODE[family], 4789));
        bed.want_service(ours, 1);
        bed.serve_on_host(ours, tunnel, None);
        translate_as_kube_proxy(&bed.node, udp(NODE[family], 30_001), tunnel);
        for port in [30_000, 30_001] {
            bed.outsider(family)
                .send_to(b"?", at(NODE[family], port))
                .unwrap();
        }
        bed.node.expect_count("pods_to_tunnel_port", dropped);
    }
}

#[test]
fn a_segment_that_conntrack_finds_invalid_reaches_no_stack_that_would_reset_its_connection() {
    let mut bed = Bed::new();
    let row = bed.want_service(tcp(ANY[0], 30_000), 1);
    bed.node.apply(&[row]);
    bed.set_host_ports(&[(tcp(ANY[1], 8080), 80)]);
    bed.set_local_port(tcp(ANY[0], 61_000), Some(80));
    let cases = [
        (at(NODE[0], 30_000), alias_address(1, 0)),
        (at(NODE[1], 8080), at(POD[1], 80)),
        (at(NODE[0], 61_000), at(POD[0], 80)),
    ];
    let mut dropped = 0;
    for (dialled, server) in cases {
        let ends = connect(&bed.node.outside, dialled, &listen(&bed.pod, server));
        for (from, netns) in [&bed.node.outside, &bed.pod].into_iter().enumerate() {
            send_invalid_segment(netns, &ends[from]);
            dropped += 1;
            bed.node.expect_count("service_untracked", dropped);
            (&ends[from]).write_all(b"?").unwrap();
            (&ends[1 - from]).read_exact(&mut [0]).unwrap();
        }
    }
}

/// With the connection's addresses and ports, and both SYN and FIN.
fn send_invalid_segment(netns: &Netns, connection: &TcpStream) {
    let (from, to) = (
        connection.local_addr().unwrap(),
        connection.peer_addr().unwrap(),
    );
    let mut header = etherparse::TcpHeader::new(from.port(), to.port(), 0, 0);
    (header.syn, header.fin) = (true, true);
    let open = || {
        Socket::new(
            Domain::for_address(to),
            Type::RAW,
            Some(libc::IPPROTO_TCP.into()),
        )
    };
    let socket = netns.run(open).unwrap();
    let [from, to] = [from, to].map(|end| SocketAddr::new(end.ip(), 0).into());
    socket.bind(&from).unwrap();
    socket.send_to(&header.to_bytes(), &to).unwrap();
}

#[test]
fn a_late_reply_to_a_service_client_lands_on_no_node_port_local_backend() {
    let mut bed = Bed::new();
    for family in FAMILIES {
        bed.set_local_port(udp(ANY[family], 61_000), Some(80));
        bed.assert_untranslated(&bed.pods(family), at(GATEWAY[family], 61_000));
        let client = bind(&bed.pod, (TURNAROUND[family], 61_000).into());
        let seen = exchange(&client, &bed.own(family));
        assert!(
            seen.ip() == ip(NODE[family]) && seen.port() < 61_000,
            "{seen}"
        );
    }
}
