//! When a connection leaves the table, and when it must not.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use super::Backend;
use super::bed::packet::{ACK, FIN, Packet, RST, SYN, TCP};
use super::bed::wire::Wire;
use super::bed::{Bed, Node, Plan, Stream, cases, eventually};
use crate::suite::Difference;
use crate::{Connection, ConnectionLimits, ConnectionState, Table};

const IGNORE_TCP: &str = "table inet deaf {
    chain input { type filter hook input priority 0; meta l4proto tcp drop; }
}";

fn connection_of(node: &Node, client: SocketAddr) -> Option<Connection> {
    let mut all = node.connections().into_iter();
    all.find(|one| one.protocol == TCP && one.dialled.source == client)
}

fn state_of(node: &Node, client: SocketAddr) -> Option<ConnectionState> {
    connection_of(node, client).map(|one| one.state)
}

/// Whether a connection has the whole idle timeout ahead of it, and not some minutes or an hour.
fn is_lasting(node: &Node, client: SocketAddr) -> bool {
    connection_of(node, client).unwrap().expires_in > Duration::from_secs(3600)
}

fn bed_with_a_day_of_idle_time(backend: Backend) -> Bed {
    let mut plan = Plan::default();
    plan.limits.tcp_idle = Duration::from_secs(86_400);
    Bed::with(backend, plan)
}

/// The sequence number that this wire's end would send next, as the other end acknowledged it.
fn next_sequence(wire: &Wire) -> u32 {
    wire.drain()
        .last()
        .unwrap()
        .tcp_header()
        .acknowledgment_number
}

pub fn segments_outside_the_window_do_not_end_a_connection(backend: Backend) {
    let bed = bed_with_a_day_of_idle_time(backend);
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let dialled = bed.expose(&[server.address]);
        for distance in [1 << 30, 3 << 30, 1 << 24] {
            let stream = client.connect(dialled, &server);
            let from = stream.client.local_addr().unwrap();
            let (near, far) = (client.tap(), pod.tap());
            stream.talk();
            // So that the last word is acknowledged too.
            (&stream.client).write_all(b".").unwrap();
            (&stream.server).read_exact(&mut [0]).unwrap();
            let (sent, answered) = (next_sequence(&near), next_sequence(&far));

            eventually("all is acknowledged", || is_lasting(&bed.nodes[0], from));

            for flags in [FIN | ACK, SYN, SYN | ACK, ACK, RST, RST | ACK] {
                for (wire, other, ends, seq, ack) in [
                    (&near, &far, (from, dialled), sent, answered),
                    (&far, &near, (server.address, from), answered, sent),
                ] {
                    let seq = seq.wrapping_add(distance);
                    wire.send(&Packet::tcp(ends.0, ends.1, flags, seq, ack));
                    while other.receive().tcp_header().sequence_number != seq {}
                    let state = state_of(&bed.nodes[0], from);
                    assert_eq!(
                        state,
                        Some(ConnectionState::Established),
                        "flags {flags:#x}"
                    );
                    assert!(is_lasting(&bed.nodes[0], from), "flags {flags:#x}");
                }
            }
            stream.talk();

            // Nor do they keep it from ending.
            match distance {
                0x100_0000 => stream.abort(),
                _ => stream.close(),
            }
            eventually("it is closed", || {
                state_of(&bed.nodes[0], from) != Some(ConnectionState::Established)
            });
        }
    }
    bed.assert_no_drops();
}

pub fn a_connection_whose_peer_has_vanished_does_not_last(backend: Backend) {
    let bed = bed_with_a_day_of_idle_time(backend);
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let mut stream = client.connect(bed.expose(&[server.address]), &server);
        let from = stream.client.local_addr().unwrap();
        eventually("all is acknowledged", || is_lasting(&bed.nodes[0], from));

        pod.nft(IGNORE_TCP);
        stream.client.write_all(b".").unwrap();
        eventually("its time is short", || !is_lasting(&bed.nodes[0], from));

        pod.nft("delete table inet deaf");
        stream.server.read_exact(&mut [0]).unwrap();
        eventually("it lasts again", || is_lasting(&bed.nodes[0], from));
    }
}

pub fn segments_that_the_switch_never_saw_do_not_keep_a_connection_from_ending(backend: Backend) {
    let bed = bed_with_a_day_of_idle_time(backend);
    let (client, pods) = bed.pods();
    for ((family, pod), port) in cases(&pods).zip(4000..) {
        let from = SocketAddr::new(client.address(family), port);
        let to = pod.unused(family);
        [&client, pod].iter().for_each(|end| end.nft(IGNORE_TCP));
        let (near, far) = (client.tap(), pod.tap());
        let exchange = |segments: &[(bool, u8, u32, u32)]| {
            for &(forward, flags, seq, ack) in segments {
                let (wire, other, ends) = if forward {
                    (&near, &far, (from, to))
                } else {
                    (&far, &near, (to, from))
                };
                wire.send(&Packet::tcp(ends.0, ends.1, flags, seq, ack));
                while other.receive().tcp_header().sequence_number != seq {}
            }
        };
        // The client's numbers wrap around, and both ends skip some at once.
        let start = u32::MAX - 10;
        exchange(&[
            (true, SYN, start, 0),
            (false, SYN | ACK, 100, start + 1),
            (true, ACK, start + 1, 101),
        ]);
        exchange(&[(true, ACK, 5000, 9000), (false, ACK, 9000, 5000)]);
        assert!(is_lasting(&bed.nodes[0], from));
        exchange(&[
            (true, FIN | ACK, 7000, 9000),
            (false, FIN | ACK, 9000, 7001),
            (true, ACK, 7001, 9001),
        ]);
        assert_eq!(state_of(&bed.nodes[0], from), Some(ConnectionState::Closed));

        // What arrives after the table has forgotten a connection does not bring it back for long.
        let late = SocketAddr::new(from.ip(), port + 100);
        near.send(&Packet::tcp(late, to, ACK, 1, 2));
        far.receive();
        far.send(&Packet::tcp(to, late, ACK, 2, 1));
        near.receive();
        assert!(!is_lasting(&bed.nodes[0], late));
    }
}

pub fn a_half_closed_connection_stays_established(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let mut stream = client.connect(bed.expose(&[server.address]), &server);
        stream.client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(stream.server.read(&mut [0]).unwrap(), 0);
        stream.server.write_all(b".").unwrap();
        stream.client.read_exact(&mut [0]).unwrap();
        let state = state_of(&bed.nodes[0], stream.client.local_addr().unwrap());
        assert_eq!(state, Some(ConnectionState::Established));
    }
}

pub fn connections_that_end_in_any_way_leave_the_table_soon(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let ends: [fn(Stream); 5] = [
        Stream::abort,
        Stream::close,
        |stream| stream.reversed().abort(),
        |stream| stream.reversed().close(),
        |stream| {
            (&stream.client).write_all(b"never read").unwrap();
            stream.server.peek(&mut [0]).unwrap();
        },
    ];
    let mut kept = Vec::new();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let ways = bed.ways_to(server.address);
        kept.push(client.connect(ways[1], &server));
        for (dialled, end) in ways
            .iter()
            .cycle()
            .zip(ends.iter().cycle())
            .take(backend.times(2500))
        {
            end(client.connect(*dialled, &server));
        }
        for closed in bed.ways_to(pod.unused(family)) {
            client.dial(closed).unwrap_err();
        }
    }
    for (node, open) in bed.nodes.iter().zip([4, 2]) {
        eventually("only the open connections are left", || {
            node.expire();
            match backend.has(Difference::NoEviction) {
                true => node.connections().len() == open as usize,
                false => node.counters().tables[&Table::Connections].entries == open,
            }
        });
        assert_eq!(node.connections().len(), open as usize);
    }
    kept.iter().for_each(Stream::talk);
}

pub fn an_idle_connection_times_out_and_then_never_hangs(backend: Backend) {
    const IDLE: Duration = Duration::from_secs(3);
    let limits = ConnectionLimits {
        tcp_idle: IDLE,
        udp_idle: IDLE,
        ..Plan::default().limits
    };
    let plan = Plan {
        limits,
        ..Plan::default()
    };
    let bed = Bed::with(backend, plan);
    let (client, pods) = bed.pods();
    let servers = Vec::from_iter(cases(&pods).map(|(family, pod)| pod.serve(family)));
    let ways = Vec::from_iter(servers.iter().map(|server| bed.ways_to(server.address)));
    let mut idle = Vec::new();
    let start = Instant::now();
    for (server, [direct, translated]) in servers.iter().zip(&ways) {
        let socket = client.udp(*translated);
        server.echo(&socket, b"before");
        let streams =
            [direct, direct, translated, translated].map(|to| client.connect(*to, server));
        idle.push((server, socket, streams));
    }
    let busy = [0, 3].map(|index| client.connect(ways[index][1], &servers[index]));

    eventually("only the busy connections are left", || {
        busy.iter().for_each(Stream::talk);
        bed.nodes.iter().for_each(Node::expire);
        bed.nodes[0].connections().len() + bed.nodes[1].connections().len() == 3
    });
    assert!(start.elapsed() >= IDLE);

    for (server, socket, [direct, pushed, translated, translated_pushed]) in idle {
        println!("with {}", server.address);
        server.echo(&socket, b"after");
        direct.talk();
        pushed.reversed().talk();
        // Until the sweep, a switch may drop what the endpoint sends.
        let pushed = (!backend.has(Difference::NoEviction)).then_some(translated_pushed.server);
        for mut writer in [translated.client].into_iter().chain(pushed) {
            writer.write_all(b"anyone").unwrap();
            let error = writer.read(&mut [0]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
    }
    busy.iter().for_each(Stream::talk);
}

pub fn the_connections_of_a_removed_pod_leave_the_table(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let node = &bed.nodes[0];
    let streams = cases(&pods).map(|(family, pod)| {
        let server = pod.serve(family);
        client.connect(bed.expose(&[server.address]), &server)
    });
    let _open = Vec::from_iter(streams);
    for (removed, left) in [(&pods[0], 2), (&client, 0)] {
        node.remove(removed);
        node.expire();
        assert_eq!(node.connections().len(), left);
    }
}
