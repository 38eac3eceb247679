//! What the Node that holds an Egress IP relays, and with which mark.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use seine_model::wiring::TUNNEL_VNI;
use seine_model::{EgressIp, Family, Tenure};

use super::egress_ips;
use crate::suite::Backend;
use crate::suite::Difference;
use crate::suite::bed::egress::{from_pool, held};
use crate::suite::bed::packet::{Packet, noise};
use crate::suite::bed::{
    Bed, Node, Plan, Stack, address_commands, cases, eventually, families, read_datagram,
};
use crate::suite::icmp_errors::host_behind_a_narrow_link;
use crate::suite::sources::send_through_tunnel;
use crate::{ConnectionLimits, DropReason, EGRESS_VNI};

pub fn a_holder_relays_only_from_a_nodes_own_pods_to_the_outside(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let (holder, peer, addresses) = (&bed.nodes[0], &bed.nodes[1], egress_ips(0));
    bed.assign(addresses, holder, 1);
    let (local, remote) = (holder.pod(), peer.pod());
    for family in families() {
        let (egress_ip, transport) = (addresses.get(family).unwrap(), holder.address(family));
        let (server, inside) = (bed.outside.serve(family), local.serve(family));
        let from = remote.unused(family);
        let send = |sender: &Stack, outer, vni, from, to| {
            send_through_tunnel(sender, holder, outer, vni, &Packet::udp(from, to, b"hello"));
        };
        // The connection exists, so some of what follows matches it.
        send(peer, egress_ip, EGRESS_VNI, from, server.address);
        assert_eq!(server.receives(b"hello").ip(), egress_ip);

        let gateway = holder.tap_gateway();
        send(&bed.outside, egress_ip, EGRESS_VNI, from, server.address);
        send(peer, egress_ip, TUNNEL_VNI, from, server.address);
        holder.assert_drops(&[(DropReason::UnknownTunnelPeer, 2)]);
        send(peer, transport, EGRESS_VNI, from, server.address);
        holder.assert_drops(&[(DropReason::NoEgressOwner, 1)]);
        for claimed in [local.unused(family), peer.unused(family)] {
            send(peer, egress_ip, EGRESS_VNI, claimed, server.address);
        }
        holder.assert_drops(&[(DropReason::SpoofedSource, 2)]);

        let cidr = holder.network.pod_cidrs.get(family).unwrap();
        let own = [cidr.gateway(), cidr.pod_address(200)].map(|ip| SocketAddr::new(ip, 80));
        for to in [inside.address, remote.unused(family), own[0], own[1]] {
            send(peer, egress_ip, EGRESS_VNI, from, to);
        }
        send(peer, transport, TUNNEL_VNI, from, server.address);
        holder.assert_drops(&[(DropReason::NoRoute, 5)]);
        // A reply that nobody asked for.
        send(peer, transport, EGRESS_VNI, server.address, inside.address);
        holder.assert_drops(&[(DropReason::NoConnection, 1)]);

        assert_eq!(gateway.drain(), []);
        inside.assert_untouched();
    }

    // It would be the holder's link, and not the Pod's Node's.
    let (from, to) = (
        remote.unused(Family::V4),
        "169.254.20.1:80".parse().unwrap(),
    );
    let (egress_ip, packet) = (
        addresses.get(Family::V4).unwrap(),
        Packet::udp(from, to, b"hello"),
    );
    send_through_tunnel(peer, holder, egress_ip, EGRESS_VNI, &packet);
    holder.assert_drops(&[(DropReason::NoRoute, 1)]);

    holder.edit_network(|network| network.egress = None);
    send_through_tunnel(
        peer,
        holder,
        holder.address(Family::V4),
        EGRESS_VNI,
        &packet,
    );
    holder.assert_drops(&[(DropReason::UnknownTunnelPeer, 1)]);
}

pub fn every_packet_has_the_mark_that_its_address_has_now(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let (holder, addresses) = (&bed.nodes[0], egress_ips(0));
    // Static, so that packets still arrive when the row is gone.
    holder.ip(&address_commands("add", "eth0", addresses));
    let mut marks = (1..).step_by(2);
    for node in &bed.nodes {
        let client = node.pod_leaving_by(addresses);
        let wire = client.take_over();
        for family in families() {
            let (from, server) = (client.unused(family), bed.outside.serve(family));
            let data = noise(4000);
            let fragments = |id| Packet::udp(from, server.address, &data).fragments(id, 1200);
            let send = |fragment: &Vec<u8>| wire.send_ip(fragment);
            let reply = Packet::udp(server.address, from, b"reply");
            for mark in marks.by_ref().take(2) {
                holder.apply(held(addresses, mark, &Tenure::Static));
                holder.insist_on_marks(mark);
                fragments(1).iter().for_each(send);
                let seen = server.receives(&data);
                assert_eq!(Some(seen.ip()), addresses.get(family));
                fragments(2).iter().rev().for_each(send);
                assert_eq!(server.receives(&data), seen);

                // Only a connected socket is told of errors.
                server.udp.connect(seen).unwrap();
                server.udp.send(b"reply").unwrap();
                let arrived = wire.receive();
                assert_eq!((arrived.from(), arrived.to()), (reply.from(), reply.to()));
                wire.send(&reply.port_unreachable(from.ip()));
                let error = read_datagram(&server.udp).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
            }

            // The row goes in the middle of a datagram.
            let gateway = holder.tap_gateway();
            send(&fragments(3)[0]);
            let is_held = backend.has(Difference::Reassembles);
            if !is_held {
                gateway.receive();
            }
            holder.set_egress_ips(addresses, None);
            fragments(3)[1..].iter().for_each(send);
            wire.send(&Packet::udp(from, server.address, b"late"));
            wire.send(&reply.port_unreachable(from.ip()));
            holder.assert_drops(&[(DropReason::NoEgressOwner, 5 + u64::from(is_held))]);
            assert_eq!(gateway.drain(), []);
        }
    }
    bed.assert_no_drops();
}

pub fn tcp_survives_each_move_of_its_egress_ip(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(3));
    let (node, addresses) = (&bed.nodes[0], egress_ips(0));
    bed.assign(addresses, &bed.nodes[1], 1);
    let client = node.pod_leaving_by(addresses);
    let mut open = Vec::new();
    for family in Family::ALL {
        let server = bed.outside.serve(family);
        for dialled in bed.ways_to(server.address) {
            open.push(client.connect(dialled, &server));
        }
    }
    for (next, mark) in [2, 0, 1, 0].into_iter().zip((3..).step_by(2)) {
        println!("to Node {next}");
        bed.assign(addresses, &bed.nodes[next], mark);
        open.iter().for_each(|stream| stream.transfer(100_000));
    }
    bed.assert_no_drops();

    // It also outlasts a time with no owner, though the Service could not take it up again.
    node.set_egress_ips(addresses, Some(EgressIp::Ownerless));
    for stream in &open {
        (&stream.client).write_all(b"!").unwrap();
    }
    let dropped = || node.new_drops().get(&DropReason::NoEgressOwner).copied();
    eventually("they are dropped", || dropped() >= Some(open.len() as u64));
    bed.assign(addresses, &bed.nodes[2], 1);
    for stream in &open {
        (&stream.server).read_exact(&mut [0]).unwrap();
        stream.talk();
    }
}

pub fn a_flow_that_the_holders_switch_forgot_keeps_its_address_and_port(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let (node, holder, addresses) = (&bed.nodes[0], &bed.nodes[1], egress_ips(0));
    holder.restart(backend, forgetful());
    holder.apply(held(addresses, 1, &from_pool()));
    holder.insist_on_marks(1);
    let client = node.pod_leaving_by(addresses);
    let flows = Family::ALL.map(|family| {
        let server = bed.outside.serve(family);
        let socket = client.udp(server.address);
        (server.echo(&socket, b"before"), socket, server)
    });
    wait_until_forgotten(holder);
    for (seen, socket, server) in flows {
        server.udp.send_to(b"still there?", seen).unwrap();
        assert_eq!(read_datagram(&socket).unwrap().0, b"still there?");
        assert_eq!(server.echo(&socket, b"after"), seen);
    }
    bed.assert_no_drops();
}

pub fn a_late_reply_opens_no_way_round_the_pods_exit(backend: Backend) {
    let plan = Plan {
        limits: forgetful(),
        ..Plan::with_egress(2)
    };
    let (bed, addresses) = (Bed::with(backend, plan), egress_ips(0));
    bed.assign(addresses, &bed.nodes[0], 1);
    let clients = Vec::from_iter(bed.nodes.iter().map(|it| it.pod_leaving_by(addresses)));
    let flows = Vec::from_iter(cases(&clients).map(|(family, client)| {
        let server = bed.outside.serve(family);
        let socket = client.udp(server.address);
        socket.send(b"before").unwrap();
        (server.receives(b"before"), socket, server)
    }));
    bed.nodes.iter().for_each(wait_until_forgotten);
    for ((seen, socket, server), node) in flows.into_iter().zip(bed.nodes.iter().cycle()) {
        server.udp.send_to(b"late", seen).unwrap();
        node.assert_drops(&[(DropReason::NoConnection, 1)]);
        socket.send(b"after").unwrap();
        assert_eq!(server.receives(b"after"), seen);
    }
}

/// The switch forgets a UDP flow long before the host does.
fn forgetful() -> ConnectionLimits {
    ConnectionLimits {
        udp_idle: Duration::from_secs(1),
        ..Plan::default().limits
    }
}

fn wait_until_forgotten(node: &Node) {
    eventually("the switch has forgotten", || {
        node.expire();
        node.connections().is_empty()
    });
}

pub fn both_ends_find_the_mtu_of_the_path_through_an_egress_ip(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let far = host_behind_a_narrow_link(&bed);
    let told = |host: &Stack, family| match family {
        Family::V4 => host.statistic("InDestUnreachs"),
        Family::V6 => host.statistic("Icmp6InPktTooBigs"),
    };
    for (node, number) in bed.nodes.iter().zip(0..) {
        // A new address, of whose path `outside` knows nothing.
        let addresses = egress_ips(number);
        bed.assign(addresses, &bed.nodes[0], 1 + 2 * u32::from(number));
        for family in families() {
            let (client, server) = (node.pod_leaving_by(addresses), far.serve(family));
            let stream = client.connect(bed.expose(&[server.address]), &server);
            stream.transfer(1 << 20);
            assert_ne!(told(&client, family), 0);

            // The Pod claims to take more than the tunnel does.
            let (outside, gateway) = (bed.outside.address(family), node.gateway(family));
            client.ip(&format!("route add {outside} via {gateway} advmss 1460"));
            let (server, before) = (bed.outside.serve(family), told(&bed.outside, family));
            client.connect(server.address, &server).transfer(1 << 20);
            assert!(told(&bed.outside, family) > before);
        }
    }
    bed.assert_no_drops();
}
