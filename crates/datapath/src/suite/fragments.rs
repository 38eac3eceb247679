//! Datagrams that come in pieces, in any order.

use std::net::SocketAddr;

use seine_model::{Family, Service, WhenEmpty};

use super::Backend;
use super::bed::packet::{Packet, noise};
use super::bed::wire::Wire;
use super::bed::{Bed, Plan, addresses_of, cases, eventually, families, read_datagram};
use crate::DropReason;
use crate::suite::Difference;

#[derive(Clone, Copy, Debug)]
enum Order {
    Forward,
    Reversed,
    Shuffled,
}

fn send(wire: &Wire, packet: &Packet, id: u16, order: Order) {
    let mut fragments = packet.fragments(id, 1200);
    match order {
        Order::Forward => {}
        Order::Reversed => fragments.reverse(),
        Order::Shuffled => fastrand::Rng::with_seed(id.into()).shuffle(&mut fragments),
    }
    fragments.iter().for_each(|fragment| wire.send_ip(fragment));
}

/// Of a datagram that is to pass in fragments of 1,200 bytes or more.
fn at_most(backend: Backend, size: usize) -> usize {
    match backend.has(Difference::FewFragments) {
        true => size.min(31 * 1200),
        false => size,
    }
}

pub fn datagrams_of_every_size_near_the_mtu_and_far_above_return_whole(backend: Backend) {
    for tunnel in [Some(Family::V4), None] {
        let plan = Plan {
            tunnel,
            ..Plan::default()
        };
        let bed = Bed::with(backend, plan);
        let mtu = bed.nodes[0].network.mtu.get() as usize;
        let (client, pods) = bed.pods();
        for (family, pod) in cases(&pods) {
            client.ping(pod.address(family), 20_000);
            for server in [pod.serve(family), bed.nodes[0].serve(family)] {
                for dialled in bed.ways_to(server.address) {
                    let socket = client.udp(dialled);
                    for size in (mtu - 70..mtu + 10).chain([4000, 60_000, 65_507]) {
                        server.echo(&socket, &noise(at_most(backend, size)));
                    }
                }
            }
        }
        bed.assert_no_drops();
    }
}

pub fn fragments_may_come_in_any_order_and_use_one_id_again(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let wire = client.tap();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let answering = pod.tap();
        for dialled in bed.ways_to(server.address) {
            for order in [
                Order::Reversed,
                Order::Forward,
                Order::Shuffled,
                Order::Reversed,
            ] {
                for size in [4000, at_most(backend, 60_000)] {
                    println!("{size} bytes to {dialled}, {order:?}");
                    let (from, data) = (client.unused(family), noise(size));
                    let socket = client.udp_from(from, dialled);
                    send(&wire, &Packet::udp(from, dialled, &data), 7, order);
                    assert_eq!(server.receives(&data), from);
                    send(
                        &answering,
                        &Packet::udp(server.address, from, &data),
                        7,
                        order,
                    );
                    assert!(read_datagram(&socket).unwrap().0 == data);
                }
            }
        }
    }
    bed.assert_no_drops();
}

pub fn interleaved_datagrams_each_reach_their_own_endpoint(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let wire = client.tap();
    for family in families() {
        let servers = [0, 1, 1].map(|node| pods[node].serve(family));
        let dialled = bed.expose(&addresses_of(&servers));
        // Linux gives a datagram up once 64 other fragments have come between two of its own.
        let sources: Vec<_> = (0..12).map(|_| client.unused(family)).collect();
        let data = |from: SocketAddr| noise(usize::from(from.port()) / 2);
        let mut fragments: Vec<_> = sources
            .iter()
            .flat_map(|&from| Packet::udp(from, dialled, &data(from)).fragments(from.port(), 1024))
            .collect();
        fastrand::Rng::with_seed(1).shuffle(&mut fragments);
        fragments.iter().for_each(|fragment| wire.send_ip(fragment));

        let mut arrived = Vec::new();
        eventually("all have arrived", || {
            for server in &servers {
                server.udp.set_nonblocking(true).unwrap();
                while let Ok((found, from)) = read_datagram(&server.udp) {
                    assert!(found == data(from));
                    arrived.push(from);
                }
            }
            arrived.len() >= sources.len()
        });
        arrived.sort();
        assert_eq!(arrived, sources);
    }
    bed.assert_no_drops();
}

pub fn no_fragment_passes_unless_the_first_one_does(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let wire = client.tap();
    for (family, pod) in cases(&pods) {
        // A frontend on the Pod's own address, so that a fragment without ports could reach it.
        let (server, denied) = (pod.serve(family), pod.unused(family));
        let silent = Service {
            when_empty: WhenEmpty::Drop,
            ..Service::default()
        };
        bed.set_service(denied, Some(silent));
        let overheard = pod.tap();
        let from = client.unused(family);
        for (id, order) in [
            (1, Order::Forward),
            (2, Order::Reversed),
            (3, Order::Shuffled),
        ] {
            send(&wire, &Packet::udp(from, denied, &noise(4000)), id, order);
        }
        let last = Packet::udp(from, server.address, b"last");
        wire.send(&last);
        assert_eq!(overheard.receive(), last);
        assert_eq!(overheard.drain(), []);
    }
}

pub fn orphans_are_counted_and_do_not_keep_other_fragments_out(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let wire = client.tap();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        // Only so many fragments can wait while one Node asks for the other's hardware address.
        client.reach(server.address, &server);
        let packet = Packet::udp(client.unused(family), server.address, &noise(2000));
        let orphans = || node.dropped(DropReason::OrphanFragment);
        let before = orphans();
        for id in 0..if backend.has(Difference::Reassembles) {
            200
        } else {
            2000
        } {
            wire.send_ip(&packet.fragments(id, 1200)[1]);
            // A switch that reads from a socket would lose a longer burst.
            if id % 20 == 19 {
                client.reach(server.address, &server);
            }
        }
        if !backend.has(Difference::Reassembles) {
            eventually("orphans are counted", || orphans() > before);
        }

        let data = noise(at_most(backend, 60_000));
        send(
            &wire,
            &Packet::udp(packet.from(), server.address, &data),
            5000,
            Order::Reversed,
        );
        server.receives(&data);
    }
    let mut others = node.new_drops();
    others.remove(&DropReason::OrphanFragment);
    assert_eq!(others, [].into());
}
