//! Connections that would look alike to their server, and the way that each one's replies take.

use std::net::{SocketAddr, UdpSocket};

use socket2::Type;

use super::Backend;
use super::bed::{Bed, Node, Pod, Server, cases, eventually, families, read_datagram};
use crate::suite::Difference;

/// From one source port, by UDP and by TCP: all at once, then one after the other.
fn dial_each_from_one_port(client: &Pod, from: SocketAddr, ways: &[SocketAddr], server: &Server) {
    let socket = UdpSocket::from(client.socket(from, Type::DGRAM, None));
    for dialled in ways.iter().chain(ways) {
        let name = dialled.to_string().into_bytes();
        socket.send_to(&name, dialled).unwrap();
        let seen = server.receives(&name);
        assert_eq!(seen.ip(), from.ip());
        assert_eq!(seen.port() < 1024, from.port() < 1024);
        server.udp.send_to(&name, seen).unwrap();
        assert_eq!(read_datagram(&socket).unwrap(), (name, *dialled));
    }

    let connect = |dialled: &SocketAddr| server.accept(client.dial_from(from, *dialled).unwrap());
    let streams: Vec<_> = ways.iter().map(connect).collect();
    streams.iter().for_each(|stream| stream.talk());
    streams.into_iter().for_each(|stream| stream.abort());
    for dialled in ways.iter().rev().chain(ways) {
        connect(dialled).abort();
    }
}

pub fn one_source_port_reaches_one_backend_by_every_way(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let [direct, first] = bed.ways_to(server.address);
        let second = bed.expose(&[direct]);
        let trusted = SocketAddr::new(client.address(family), 700);
        dial_each_from_one_port(
            &client,
            client.unused(family),
            &[first, second, direct],
            &server,
        );
        dial_each_from_one_port(&client, trusted, &[direct, first, second], &server);
    }
    assert_eq!(client.statistic("TCPSynRetrans"), 0);
    bed.assert_no_drops();
}

pub fn a_source_port_is_used_again_after_an_orderly_close(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let [direct, first] = bed.ways_to(server.address);
        let from = client.unused(family);
        for dialled in [first, first, bed.expose(&[direct]), direct, direct, first] {
            // The server closes first, so it is the one that lingers in TIME-WAIT.
            let mut stream = None;
            eventually("the client's port is free", || {
                stream = client.dial_from(from, dialled).ok();
                stream.is_some()
            });
            server.accept(stream.unwrap()).reversed().close();
        }
    }
    bed.assert_no_drops();
}

pub fn a_hairpin_does_not_disturb_the_nodes_own_connection(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, pod) = (&bed.nodes[0], bed.nodes[0].pod());
    for family in families() {
        let server = pod.serve(family);
        let dialled = bed.expose(&[server.address]);
        let from = pod.unused(family);
        let gateway = SocketAddr::new(node.gateway(family), from.port());
        let hairpin = server.accept(pod.dial_from(from, dialled).unwrap());
        let probe = server.accept(node.dial_from(gateway, server.address).unwrap());
        hairpin.talk();
        probe.talk();
    }
    bed.assert_no_drops();
}

/// What kube-proxy does for an address that the switch does not know.
pub(super) fn translate_on(node: &Node, dialled: SocketAddr, endpoint: SocketAddr) {
    translate_in("prerouting", node, dialled, endpoint);
}

pub(super) fn translate_in(hook: &str, node: &Node, dialled: SocketAddr, endpoint: SocketAddr) {
    let ip = if dialled.is_ipv4() { "ip" } else { "ip6" };
    node.nft(&format!(
        "add table inet proxy
         add chain inet proxy {hook} {{ type nat hook {hook} priority -100; }}
         add rule inet proxy {hook} {ip} daddr {} meta l4proto {{ tcp, udp }} th dport {} \
         dnat {ip} to {endpoint}",
        dialled.ip(),
        dialled.port(),
    ));
}

pub fn a_connection_that_the_node_translated_returns_by_the_gateway(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        let (server, proxied) = (pod.serve(family), bed.cluster_ip(family));
        translate_on(&bed.nodes[0], proxied, server.address);
        assert_eq!(client.reach(proxied, &server), client.address(family));
        client.connect(proxied, &server).transfer(1 << 20);

        let [direct, ours] = bed.ways_to(server.address);
        for mut ways in [vec![proxied, direct, ours], vec![direct, ours, proxied]] {
            // What the Node has translated looks just like the direct connection.
            ways.retain(|way| *way != direct || !backend.has(Difference::OneConnectionPerTuple));
            dial_each_from_one_port(&client, client.unused(family), &ways, &server);
        }
    }
    bed.assert_no_drops();
}

pub fn a_client_outside_keeps_its_address_and_gets_its_replies(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, (_, pods)) = (&bed.nodes[0], bed.pods());
    for (family, pod) in cases(&pods) {
        let (server, node_port) = (pod.serve(family), node.unused(family));
        translate_on(node, node_port, server.address);
        assert_eq!(
            bed.outside.reach(node_port, &server),
            bed.outside.address(family)
        );
        bed.outside.connect(node_port, &server).transfer(1 << 20);
    }
    bed.assert_no_drops();
}
