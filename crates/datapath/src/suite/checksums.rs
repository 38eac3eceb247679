//! Checksums, computed again by the test. With offload on, a veth would hide a wrong one.

use seine_model::{Family, Service};

use super::Backend;
use super::bed::packet::{ACK, Packet, RST, SYN, noise};
use super::bed::{Bed, Plan, cases, families};
use crate::DropReason;

pub fn the_kernels_packets_stay_right_with_offload_off(backend: Backend) {
    let plan = Plan {
        tx_checksum_offload: false,
        ..Plan::default()
    };
    let bed = Bed::with(backend, plan);
    let (client, pods) = bed.pods();
    let mtu = bed.nodes[0].network.mtu.get() as usize;
    for family in families() {
        let hosts = pods.iter().chain([&client]).map(|pod| &**pod);
        for host in hosts.chain([&*bed.nodes[0]]) {
            println!("to {}", host.address(family));
            let wires = [&client, &pods[0], &pods[1]].map(|pod| pod.tap());
            let (server, from) = (host.serve(family), client.unused(family));
            // From one port, so that it is translated too.
            for dialled in [(); 2].map(|()| bed.expose(&[server.address])) {
                let socket = client.udp_from(from, dialled);
                for size in [0, 1, 2, 1001] {
                    server.echo(&socket, &noise(size));
                }
                server
                    .accept(client.dial_from(from, dialled).unwrap())
                    .transfer(20_001);
            }
            let mut packets = Vec::from_iter(wires.iter().flat_map(|wire| wire.drain()));
            // The tunnel device joins segments that it has verified, and leaves the whole unsummed.
            packets.retain(|packet| packet.bytes().len() <= mtu);
            assert!(packets.len() > 30);
            packets.iter().for_each(|packet| packet.assert_checksum());
        }
    }
    bed.assert_no_drops();
}

pub fn udp_never_gains_or_loses_its_checksum(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let near = client.take_over();
    for (family, pod) in cases(&pods) {
        let far = pod.take_over();
        let (from, endpoint) = (client.unused(family), pod.unused(family));
        let dialled = bed.expose(&[endpoint]);

        // Data that makes the sum zero, which is sent as all ones: before translation, and after.
        for target in [dialled, endpoint] {
            let data = &Packet::udp(from, target, &[0; 2]).payload[6..8];
            assert_eq!(Packet::udp(from, target, data).payload[6..8], [0xff; 2]);
            near.send(&Packet::udp(from, dialled, data));
            assert_eq!(far.receive(), Packet::udp(from, endpoint, data));
        }

        if family == Family::V4 {
            let unsummed = |to| {
                let mut packet = Packet::udp(from, to, b"unsummed");
                packet.payload[6..8].fill(0);
                packet
            };
            near.send(&unsummed(dialled));
            assert_eq!(far.receive(), unsummed(endpoint));
        }
    }
    bed.assert_no_drops();
}

pub fn the_switchs_own_refusals_are_right_to_the_byte(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, client) = (&bed.nodes[0], bed.nodes[0].pod());
    let wire = client.take_over();
    for family in families() {
        let (from, dialled) = (client.unused(family), bed.cluster_ip(family));
        bed.set_service(dialled, Some(Service::default()));
        let reset = |sent: Packet| {
            wire.send(&sent);
            let answer = wire.receive();
            answer.assert_checksum();
            assert_eq!((answer.from(), answer.to()), (dialled, from));
            let tcp = answer.tcp_header();
            (
                answer.payload[13],
                tcp.sequence_number,
                tcp.acknowledgment_number,
            )
        };
        assert_eq!(
            reset(Packet::tcp(from, dialled, SYN, u32::MAX, 0)),
            (RST | ACK, 0, 0)
        );
        node.assert_drops(&[(DropReason::NoEndpoint, 1)]);
        assert_eq!(reset(Packet::tcp(from, dialled, ACK, 5, 77)), (RST, 77, 0));
        // A reset is never answered.
        wire.send(&Packet::tcp(from, dialled, RST, 5, 0));
        node.assert_drops(&[(DropReason::NoConnection, 2)]);

        for size in (0..100).chain([1300]) {
            let sent = Packet::udp(from, dialled, &noise(size));
            wire.send(&sent);
            let answer = wire.receive();
            let mut expected = sent.port_unreachable(dialled.ip());
            let shortest = expected.payload.len() - size;
            expected
                .payload
                .truncate(answer.payload.len().max(shortest));
            assert_eq!(answer, expected.with_checksum());
        }
        node.assert_drops(&[(DropReason::NoEndpoint, 101)]);
    }
}
