//! Who reaches whom without a Service, and under which address.

use std::net::SocketAddr;

use seine_model::{Family, NodeNetwork, Update};

use super::Backend;
use super::bed::packet::{Packet, noise};
use super::bed::{Bed, Plan, address_commands, cases, families, underlay};
use crate::DropReason;

fn everyone_reaches_everyone(bed: &Bed) {
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        assert_eq!(
            client.reach(server.address, &server),
            client.address(family)
        );
        client.connect(server.address, &server).transfer(1 << 20);
        client.ping(pod.address(family), 56);

        for node in &bed.nodes {
            node.reach(server.address, &server);
            node.ping(pod.address(family), 56);
            for address in [node.gateway(family), node.address(family)] {
                let server = node.serve_at((address, node.unused(family).port()).into());
                pod.reach(server.address, &server);
                pod.ping(address, 56);
            }
        }
    }
    bed.assert_no_drops();
}

pub fn pods_and_nodes_reach_each_other_through_an_ipv4_tunnel(backend: Backend) {
    everyone_reaches_everyone(&Bed::new(backend));
}

pub fn pods_and_nodes_reach_each_other_through_an_ipv6_tunnel(backend: Backend) {
    let plan = Plan {
        tunnel: Some(Family::V6),
        ..Plan::default()
    };
    everyone_reaches_everyone(&Bed::with(backend, plan));
}

pub fn pods_and_nodes_reach_each_other_without_a_tunnel(backend: Backend) {
    let plan = Plan {
        tunnel: None,
        ..Plan::default()
    };
    everyone_reaches_everyone(&Bed::with(backend, plan));
}

pub fn pods_and_nodes_reach_each_other_without_masquerade(backend: Backend) {
    let plan = Plan {
        masquerade: false,
        tunnel_checksum: true,
        ..Plan::default()
    };
    everyone_reaches_everyone(&Bed::with(backend, plan));
}

pub fn a_pod_reaches_outside_under_its_nodes_address(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, pod) = (&bed.nodes[0], bed.nodes[0].pod());
    for family in families() {
        let server = bed.outside.serve(family);
        assert_eq!(pod.reach(server.address, &server), node.address(family));
        pod.connect(server.address, &server).transfer(1 << 20);
        pod.ping(server.address.ip(), 56);
    }
    bed.assert_no_drops();
}

pub fn a_pod_answers_a_nodes_own_address_the_way_it_was_asked(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, (_, pods)) = (&bed.nodes[0], bed.pods());
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let seen = node.reach_from(node.unused(family), server.address, &server);
        assert_eq!(seen, node.address(family));
    }
    bed.assert_no_drops();
}

pub fn a_protocol_without_ports_passes_both_ways(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let near = client.take_over();
    for (family, pod) in cases(&pods) {
        let far = pod.take_over();
        let (here, there) = (client.address(family), pod.address(family));
        for (from, to, source, destination) in
            [(&near, &far, here, there), (&far, &near, there, here)]
        {
            let packet = Packet {
                source,
                destination,
                protocol: 253,
                payload: noise(3),
            };
            from.send(&packet);
            assert_eq!(to.receive(), packet);
        }
    }
    bed.assert_no_drops();
}

pub fn packets_of_the_pods_mtu_pass_whole_on_any_underlay(backend: Backend) {
    for (underlay_mtu, tunnel, tx_checksum_offload) in [
        (1400, Some(Family::V4), true),
        (1400, Some(Family::V6), false),
        (9000, Some(Family::V4), false),
        (9000, None, true),
    ] {
        let plan = Plan {
            underlay_mtu,
            tunnel,
            tx_checksum_offload,
            ..Plan::default()
        };
        println!("{plan:?}");
        let bed = Bed::with(backend, plan);
        let (client, pods) = bed.pods();
        for (family, pod) in cases(&pods) {
            let headers = if family == Family::V4 { 28 } else { 48 };
            let size = bed.nodes[0].network.mtu.get() as usize - headers;
            client.ping(pod.address(family), size);
            let server = pod.serve(family);
            for dialled in bed.ways_to(server.address) {
                server.echo(&client.udp(dialled), &noise(size));
                client.connect(dialled, &server).transfer(200_000);
            }
        }
        let pods = pods.iter().chain([&client]).map(|pod| &**pod);
        for stack in pods.chain(bed.nodes.iter().map(|node| &**node)) {
            for name in ["FragCreates", "Ip6FragCreates", "TCPSynRetrans"] {
                assert_eq!(stack.statistic(name), 0, "{name} of {}", stack.addresses);
            }
        }
        bed.assert_no_drops();
    }
}

pub fn connections_follow_a_node_to_its_new_address(backend: Backend) {
    for outer in families() {
        let plan = Plan {
            tunnel: Some(outer),
            ..Plan::default()
        };
        let bed = Bed::with(backend, plan);
        let (stayer, mover) = (&bed.nodes[0], &bed.nodes[1]);
        let (here, there) = (stayer.pod(), mover.pod());
        let mut open = Vec::new();
        for family in Family::ALL {
            for (client, pod) in [(&here, &there), (&there, &here)] {
                let server = pod.serve(family);
                let dialled = bed.expose(&[server.address]);
                let socket = client.udp(dialled);
                server.echo(&socket, b"before");
                open.push((client.connect(dialled, &server), socket, server));
            }
        }

        let mut network = mover.network.clone();
        network.transport.addresses = underlay(50);
        mover.ip(&address_commands("delete", "eth0", mover.addresses));
        mover.ip(&address_commands("add", "eth0", underlay(50)));
        mover.apply([Update::Node(network.into())]);
        stayer.apply(bed.peer_rows(mover, Some(underlay(50))));

        for (stream, socket, server) in open {
            stream.reversed().talk();
            server.echo(&socket, b"after");
        }
    }
}

pub fn a_removed_node_is_neither_heard_nor_sent_to(backend: Backend) {
    let plan = Plan {
        nodes: 3,
        ..Plan::default()
    };
    let bed = Bed::with(backend, plan);
    let (node, leaver) = (&bed.nodes[0], &bed.nodes[1]);
    let (client, pods) = bed.pods();
    for family in families() {
        let (gone, kept) = (pods[1].serve(family), pods[2].serve(family));
        let socket = client.udp(gone.address);
        let seen = gone.echo(&socket, b"before");

        node.apply(bed.peer_rows(leaver, None));
        socket.send(b"lost").unwrap();
        gone.udp.send_to(b"lost", seen).unwrap();
        node.assert_drops(&[(DropReason::UnknownTunnelPeer, 1)]);
        client.reach(kept.address, &kept);

        node.apply(bed.peer_rows(leaver, Some(leaver.addresses)));
        gone.echo(&socket, b"after");
    }
    bed.assert_no_drops();
}

pub fn pods_stay_connected_when_the_tunnel_goes_or_is_made_anew(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let servers = Family::ALL.map(|family| pods[1].serve(family));
    let streams = servers
        .each_ref()
        .map(|server| client.connect(server.address, server));
    let first = bed.nodes[0].network.tunnel.unwrap();
    let moved = seine_model::Tunnel {
        port: 7000,
        ..first
    };
    for tunnel in [Some(moved), None, Some(first)] {
        println!("{tunnel:?}");
        for (node, other) in bed.nodes.iter().zip(bed.nodes.iter().rev()) {
            let network = NodeNetwork {
                tunnel,
                ..node.network.clone()
            };
            let peers = other.network.pod_cidrs.iter().map(|cidr| {
                let address = other.address(cidr.family());
                Update::Peer(cidr, Some(seine_model::Peer { address }))
            });
            node.apply(peers.chain([Update::Node(network.into())]));
        }
        for (stream, server) in streams.iter().zip(&servers) {
            stream.talk();
            client.reach(server.address, server);
        }
    }
}

pub fn an_address_that_no_pod_has_is_dropped_and_counted(backend: Backend) {
    let bed = Bed::new(backend);
    let client = bed.nodes[0].pod();
    let wire = client.tap();
    for family in families() {
        for node in &bed.nodes {
            let cidr = node.network.pod_cidrs.get(family).unwrap();
            let vacant = SocketAddr::new(cidr.pod_address(200), 80);
            wire.send(&Packet::udp(client.unused(family), vacant, b"anyone"));
            node.assert_drops(&[(DropReason::NoRoute, 1)]);
            bed.nodes[0].udp(vacant).send(b"anyone").unwrap();
            node.assert_drops(&[(DropReason::NoRoute, 1)]);
        }
    }
    bed.assert_no_drops();
}

pub fn a_pod_that_takes_over_an_address_inherits_no_connection(backend: Backend) {
    let bed = Bed::new(backend);
    let peer = bed.nodes[0].pod();
    for node in &bed.nodes {
        for family in families() {
            let old = node.pod();
            let (port, direct_port) = (old.unused(family), old.unused(family));
            let server = peer.serve(family);
            let dialled = bed.expose(&[server.address]);
            server.echo(&old.udp_from(port, dialled), b"old");
            server.echo(&old.udp_from(direct_port, server.address), b"old");
            node.remove(&old);

            let new = node.pod_at(old.addresses);
            let heir = new.serve_at(port);
            server.udp.send_to(b"late", port).unwrap();
            assert_eq!(heir.receives(b"late"), server.address);
            let seen = server.echo(&new.udp_from(direct_port, server.address), b"new");
            assert_eq!(seen, direct_port);
            peer.reach(port, &heir);
        }
    }
    bed.assert_no_drops();
}
