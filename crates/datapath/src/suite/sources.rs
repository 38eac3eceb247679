//! A Pod may use only its own address, and only Nodes may use the tunnel.

use std::net::{IpAddr, SocketAddr};

use seine_model::wiring::{PORT_MAC, TUNNEL_VNI};
use seine_model::{Family, MacAddr, TunnelKind};

use super::Backend;
use super::bed::packet::{Packet, SYN, noise};
use super::bed::wire::{ethertype_of, frame};
use super::bed::{Bed, Node, Plan, Stack, cases, families};
use crate::DropReason;

pub fn a_pod_cannot_send_under_any_other_address(backend: Backend) {
    let bed = Bed::new(backend);
    let node = &bed.nodes[0];
    let (neighbour, pods) = bed.pods();
    let liar = node.pod();
    let wire = liar.tap();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let ways = bed.ways_to(server.address);
        // The neighbour's flows exist, so the lies match connections.
        let port = neighbour.unused(family);
        let honest = ways.map(|dialled| neighbour.udp_from(port, dialled));
        for socket in &honest {
            server.echo(socket, b"honest");
        }
        let overheard = pod.tap();

        let others = [
            node.gateway(family),
            node.address(family),
            bed.outside.address(family),
        ];
        for claimed in others.into_iter().chain([port.ip()]) {
            let from = SocketAddr::new(claimed, port.port());
            for to in ways {
                wire.send(&Packet::udp(from, to, b"lie"));
                wire.send(&Packet::tcp(from, to, SYN, 1, 0));
                for fragment in Packet::udp(from, to, &noise(2000)).fragments(1, 1024) {
                    wire.send_ip(&fragment);
                }
            }
            wire.send(&Packet::udp(server.address, from, b"reply").port_unreachable(claimed));
            node.assert_drops(&[(DropReason::SpoofedSource, 9)]);
        }
        assert_eq!(overheard.drain(), []);
        server.echo(&honest[0], b"still");
    }
    bed.assert_no_drops();
}

pub fn a_pod_cannot_send_errors_about_anothers_connection(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let meddler = bed.nodes[0].pod();
    let wire = meddler.tap();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let socket = client.udp(server.address);
        let from = server.echo(&socket, b"before");
        let quoted = Packet::udp(from, server.address, b"before");
        wire.send(&quoted.port_unreachable(meddler.address(family)));
        bed.nodes[0].assert_drops(&[(DropReason::NoConnection, 1)]);
        server.echo(&socket, b"after");
    }
}

pub fn an_ipv4_address_inside_an_ipv6_header_is_dropped(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let wire = client.tap();
    let mapped = |stack: &Stack| match stack.address(Family::V4) {
        IpAddr::V4(address) => SocketAddr::from((address.to_ipv6_mapped(), 80)),
        IpAddr::V6(_) => unreachable!(),
    };
    for pod in &pods {
        let overheard = pod.tap();
        for (from, to) in [
            (mapped(&client), mapped(pod)),
            (mapped(&client), pod.unused(Family::V6)),
            (client.unused(Family::V6), mapped(pod)),
        ] {
            wire.send(&Packet::udp(from, to, b"disguised"));
        }
        bed.nodes[0].assert_drops(&[(DropReason::Malformed, 3)]);
        assert_eq!(overheard.drain(), []);
    }
}

/// Wraps `packet` by hand, as `sender`'s tunnel device would.
pub(super) fn send_through_tunnel(
    sender: &Stack,
    node: &Node,
    outer: IpAddr,
    vni: u32,
    packet: &Packet,
) {
    let tunnel = node.network.tunnel.unwrap();
    let start = match tunnel.kind {
        TunnelKind::Vxlan => [8, 0, 0, 0],
        TunnelKind::Geneve => [0, 0, 0x65, 0x58],
    };
    let ip = packet.bytes();
    let inner = frame(
        MacAddr(PORT_MAC.0.map(|byte| byte ^ 4)),
        ethertype_of(&ip),
        &ip,
    );
    let socket = sender.udp((outer, tunnel.port).into());
    socket
        .send(&[&start, &(vni << 8).to_be_bytes(), &inner[..]].concat())
        .unwrap();
}

pub fn only_a_node_may_use_the_tunnel_and_only_to_reach_pods(backend: Backend) {
    for outer in families() {
        let plan = Plan {
            tunnel: Some(outer),
            ..Plan::default()
        };
        let bed = Bed::with(backend, plan);
        let (node, peer) = (&bed.nodes[0], &bed.nodes[1]);
        let (pod, remote, outer) = (node.pod(), peer.pod(), node.address(outer));
        for family in families() {
            let server = pod.serve(family);
            let from = remote.unused(family);
            let saying = |data: &[u8]| Packet::udp(from, server.address, data);

            send_through_tunnel(peer, node, outer, TUNNEL_VNI, &saying(b"first"));
            assert_eq!(server.receives(b"first"), from);

            send_through_tunnel(&bed.outside, node, outer, TUNNEL_VNI, &saying(b"stranger"));
            send_through_tunnel(peer, node, outer, TUNNEL_VNI + 7, &saying(b"other network"));
            node.assert_drops(&[(DropReason::UnknownTunnelPeer, 2)]);

            // It would be masqueraded as its Node, which is a peer.
            send_through_tunnel(&remote, node, outer, TUNNEL_VNI, &saying(b"from a Pod"));

            for beyond in [bed.outside.unused(family), remote.unused(family)] {
                send_through_tunnel(
                    peer,
                    node,
                    outer,
                    TUNNEL_VNI,
                    &Packet::udp(from, beyond, b"relay"),
                );
            }
            node.assert_drops(&[(DropReason::NoRoute, 2)]);

            send_through_tunnel(peer, node, outer, TUNNEL_VNI, &saying(b"last"));
            server.receives(b"last");
            server.assert_untouched();
        }
        bed.assert_no_drops();
    }
}
