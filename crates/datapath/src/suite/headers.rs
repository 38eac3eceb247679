//! Packets that are cut short, contradict themselves, or have unusual headers.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use nix::libc;
use seine_model::policy::{Action, Direction, Rule};
use seine_model::{Family, Service};
use socket2::{Socket, Type};

use super::Backend;
use super::bed::packet::{ACK, IPV6_DESTINATION_OPTIONS, IPV6_FRAGMENT, Packet, SYN, noise};
use super::bed::policy::{default_deny, port};
use super::bed::wire::{ETHERTYPE_ARP, ETHERTYPE_IPV4, ETHERTYPE_IPV6, ethertype_of};
use super::bed::{Bed, cases};
use super::bed::{Node, Pod};
use crate::DropReason;
use crate::suite::Difference;

const IPV6_HOP_BY_HOP: u8 = 0;
const IPV6_ROUTING: u8 = 43;
const BURST: usize = 50;
const PADDING: [u8; 6] = [1, 4, 0, 0, 0, 0];

/// Asserts drops for a reason. What a backend may let through, the client's policy denies.
fn dropper(node: &Node, client: &Pod) -> impl Fn(DropReason, u64) {
    let is_loose = node.backend.has(Difference::LooseHeaders);
    if is_loose {
        node.govern(client, &[default_deny(Direction::Egress)]);
    }
    move |reason, count| match is_loose {
        // Reading them waits for the switch. The caller checks that nothing has arrived.
        true => drop(node.counters()),
        false => node.assert_drops(&[(reason, count)]),
    }
}

pub fn a_packet_cut_short_anywhere_is_dropped_and_counted(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let wire = client.tap();
    let assert_dropped = dropper(&bed.nodes[0], &client);
    for (family, pod) in cases(&pods) {
        let overheard = pod.tap();
        let from = client.unused(family);
        for to in bed.ways_to(pod.unused(family)) {
            let echo = if family == Family::V4 { 8 } else { 128 };
            for packet in [
                Packet::tcp(from, to, SYN, 1, 0),
                Packet::udp(from, to, b""),
                Packet::sctp(from, to, 1, b""),
                Packet::icmp(from.ip(), to.ip(), echo, 0, &[0; 4]),
                Packet::udp(to, from, b"").port_unreachable(from.ip()),
            ] {
                // The frame ends early, and then the IP packet does, in a frame that goes on.
                let bytes = packet.bytes();
                for length in 1..bytes.len() {
                    wire.send_ip(&bytes[..length]);
                }
                for length in 0..packet.payload.len() {
                    let (payload, rest) = packet.payload.split_at(length);
                    let short = Packet {
                        payload: payload.into(),
                        ..packet
                    };
                    wire.send_ip(&[&short.bytes(), rest].concat());
                }
                let sent = bytes.len() - 1 + packet.payload.len();
                assert_dropped(DropReason::Malformed, sent as u64);
            }
        }
        assert_eq!(overheard.drain(), []);
    }
    assert_eq!(bed.nodes[0].connections(), []);
}

pub fn headers_that_cannot_be_trusted_are_dropped_and_counted(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let (wire, overheard) = (client.tap(), pods[0].tap());
    let assert_dropped = dropper(node, &client);
    let [v4, v6] = Family::ALL
        .map(|family| Packet::tcp(client.unused(family), pods[0].unused(family), SYN, 1, 0));
    let with = |packet: &Packet, offset: usize, byte| {
        let mut bytes = packet.bytes();
        bytes[offset] = byte;
        bytes
    };
    let fragment = |packet: &Packet| packet.behind_extension(IPV6_FRAGMENT, [0; 6]);

    let malformed = [
        ("IPv4 header too short", with(&v4, 0, 0x44)),
        ("IPv4 header too long", with(&v4, 0, 0x4f)),
        ("IPv4 length inside the header", with(&v4, 3, 19)),
        ("IPv4 length zero", with(&v4, 3, 0)),
        (
            "IPv4 option of no length",
            v4.bytes_with_ipv4_options(&[7, 0, 0, 0]),
        ),
        (
            "IPv4 option too long",
            v4.bytes_with_ipv4_options(&[7, 9, 0, 0]),
        ),
        ("TCP header too short", with(&v4, 32, 0x40)),
        ("TCP header too long", with(&v6, 52, 0xf0)),
        ("TCP header in two fragments", v4.fragments(1, 8).remove(0)),
        ("the same in IPv6", v6.fragments(1, 16).remove(0)),
        ("two fragment headers", fragment(&fragment(&v6)).bytes()),
        (
            "extension header too long",
            with(
                &v6.behind_extension(IPV6_DESTINATION_OPTIONS, PADDING),
                41,
                200,
            ),
        ),
    ];
    let many = (0..30).fold(v6.clone(), |packet, _| {
        packet.behind_extension(IPV6_DESTINATION_OPTIONS, PADDING)
    });
    let unsupported = [
        (
            "loose source route",
            v4.bytes_with_ipv4_options(&[1, 131, 7, 4, 10, 244, 1, 1]),
        ),
        (
            "strict source route",
            v4.bytes_with_ipv4_options(&[137, 7, 4, 10, 244, 1, 1, 0]),
        ),
        (
            "routing header",
            v6.behind_extension(IPV6_ROUTING, [0; 6]).bytes(),
        ),
        ("endless extension headers", many.bytes()),
    ];
    for (reason, packets) in [
        (DropReason::Malformed, &malformed[..]),
        (DropReason::Unsupported, &unsupported),
    ] {
        for (name, bytes) in packets {
            println!("{name}");
            wire.send_ip(bytes);
            assert_dropped(reason, 1);
        }
    }

    wire.send_frame(ETHERTYPE_IPV4, &v6.bytes());
    wire.send_frame(ETHERTYPE_IPV6, &v4.bytes());
    wire.send_frame(ETHERTYPE_ARP, &[0, 1, 8, 0]);
    wire.send_frame(ETHERTYPE_ARP, &[0; 28]);
    assert_dropped(DropReason::Malformed, 4);

    let (vlan, experimental) = (0x8100, 0x88b5);
    wire.send_frame(vlan, &[&[0, 5, 8, 0], &v4.bytes()[..]].concat());
    wire.send_frame(experimental, &noise(100));
    assert_dropped(DropReason::Unsupported, 2);
    assert_eq!(overheard.drain(), []);
}

pub fn options_extension_headers_and_frame_padding_pass_through_a_service(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let near = client.take_over();
    for (family, pod) in cases(&pods) {
        let far = pod.take_over();
        let (from, endpoint) = (client.unused(family), pod.unused(family));
        let dialled = bed.expose(&[endpoint]);
        let mut dressings: Vec<fn(&Packet) -> Vec<u8>> =
            vec![Packet::bytes_with_padding_options, |packet| {
                [packet.bytes(), vec![0xaa; 9]].concat()
            }];
        if family == Family::V6 {
            dressings.push(|packet| {
                let whole = packet.behind_extension(IPV6_DESTINATION_OPTIONS, PADDING);
                let whole = whole.behind_extension(IPV6_FRAGMENT, [0; 6]);
                whole.behind_extension(IPV6_HOP_BY_HOP, PADDING).bytes()
            });
        }
        let packets = |to| {
            let sctp = Packet::sctp(from, to, 0, &super::sctp::init(1));
            [
                Packet::tcp(from, to, SYN, 1, 0),
                Packet::udp(from, to, b"odd"),
                sctp,
            ]
        };
        for dress in dressings {
            for (sent, expected) in packets(dialled).iter().zip(packets(endpoint)) {
                near.send_ip(&dress(sent));
                assert_eq!(far.receive(), expected);
            }
        }
    }
    bed.assert_no_drops();
}

/// Has the kernel put padding between the IP header and TCP's.
fn pad_headers(socket: &Socket, family: Family) {
    let (level, name, padding) = match family {
        Family::V4 => (libc::IPPROTO_IP, libc::IP_OPTIONS, vec![1_u8; 40]),
        Family::V6 => {
            let header = [&[0, 1], &PADDING[..], &[30, 6], &[0; 6]].concat();
            (libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS, header)
        }
    };
    let (value, length) = (padding.as_ptr().cast(), padding.len() as u32);
    // SAFETY: the kernel reads `length` bytes of `padding`, during the call.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, length) };
    assert_eq!(result, 0);
}

/// Unlike a packet made by hand, the kernel's leaves its checksum to the device.
pub fn a_socket_with_options_is_served_and_refused_like_any_other(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let dialled = bed.expose(&[server.address]);
        let dial = || {
            let socket = client.socket(client.unused(family), Type::STREAM, None);
            pad_headers(&socket, family);
            socket.connect(&dialled.into()).map(|()| socket.into())
        };
        server.accept(dial().unwrap()).transfer(100_000);
        bed.set_service(dialled, Some(Service::default()));
        assert_eq!(dial().unwrap_err().kind(), ErrorKind::ConnectionRefused);
        bed.nodes[0].assert_drops(&[(DropReason::NoEndpoint, 1)]);
    }
}

pub fn random_damage_never_stops_the_switch(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let sender = bed.nodes[0].pod();
    let wire = sender.take_over();
    let mut random = fastrand::Rng::with_seed(1);
    for (family, pod) in cases(&pods) {
        let from = sender.unused(family);
        let empty = bed.cluster_ip(family);
        bed.set_service(empty, Some(Service::default()));
        let mut samples = Vec::new();
        for to in [bed.expose(&[pod.unused(family)]), empty] {
            let udp = Packet::udp(from, to, &noise(40));
            samples.extend(udp.fragments(1, 16));
            samples.extend([
                udp.bytes_with_padding_options(),
                Packet::tcp(from, to, SYN, 1, 0).bytes(),
                Packet::sctp(from, to, 0, &super::sctp::init(1)).bytes(),
                Packet::udp(to, from, b"reply")
                    .port_unreachable(from.ip())
                    .bytes(),
            ]);
        }
        let (overheard, marker) = (pod.tap(), Packet::udp(from, pod.unused(family), b"marker"));
        for (sample, number) in samples.iter().cycle().zip(1..=backend.times(5000)) {
            let mut bytes = sample.clone();
            for _ in 0..random.usize(1..4) {
                let offset = random.usize(..bytes.len());
                bytes[offset] ^= 1 << random.u8(..8);
            }
            wire.send_frame(ethertype_of(sample), &bytes);
            // No more at once than a queue on the way holds.
            if number % BURST == 0 {
                wire.send(&marker);
                overheard.receive_until(&marker);
            }
        }
        let server = pod.serve(family);
        client.reach(bed.expose(&[server.address]), &server);
    }
    for node in &bed.nodes {
        assert_eq!(node.new_drops().get(&DropReason::Internal), None);
    }
}

/// Behind random IPv4 options, or a random chain of IPv6 extension headers.
fn dressed(packet: &Packet, random: &mut fastrand::Rng) -> Vec<u8> {
    const EXTENSIONS: [u8; 8] = [0, 43, 44, 51, 60, 135, 139, 140];
    if packet.source.is_ipv4() {
        let length = 4 * random.usize(..=10);
        let options = (0..length).map(|_| [0, 1, 1, 1, 4, 7, 68, 131, 148][random.usize(..9)]);
        return packet.bytes_with_ipv4_options(&Vec::from_iter(options));
    }
    let chain = (0..random.usize(..10)).fold(packet.clone(), |inner, _| {
        let body = [PADDING, [0; 6], [0, random.u8(..), 0, 0, 0, 1]][random.usize(..3)];
        inner.behind_extension(EXTENSIONS[random.usize(..EXTENSIONS.len())], body)
    });
    chain.bytes()
}

pub fn no_damaged_or_disguised_packet_gets_past_policy(backend: Backend) {
    // Every bit of one differs from the other's, and no damage here flips more than three.
    const OPEN: u16 = 0xaaaa;
    const SHUT: u16 = 0x5555;
    let bed = Bed::new(backend);
    let mut random = fastrand::Rng::with_seed(2);
    bed.each_path(|path| {
        let open = Rule {
            traffic: port(OPEN),
            ..path.rule(Action::Allow)
        };
        path.govern(&[open, path.rule(Action::Drop)]);
        let (from, shut) = (path.from, SocketAddr::new(path.endpoint.ip(), SHUT));
        let to = if path.is_direct() {
            shut
        } else {
            bed.expose(&[shut])
        };
        let marker = Packet::udp(from, SocketAddr::new(shut.ip(), OPEN), b"marker");
        let udp = Packet::udp(from, to, &[0x55; 40]);
        let samples = [
            Packet::tcp(from, to, SYN, 1, 0),
            Packet::tcp(from, to, ACK, 1, 1),
            Packet::sctp(from, to, 0, &super::sctp::init(1)),
            Packet::udp(to, from, b"reply").port_unreachable(from.ip()),
            udp.clone(),
        ];
        for burst in 0..backend.times(500).div_ceil(BURST) {
            for number in 0..BURST {
                let sample = &samples[random.usize(..samples.len())];
                let mut bytes = match random.u8(..4) {
                    0 => sample.bytes(),
                    1 => udp
                        .fragments((burst * BURST + number / 4) as u16, 16)
                        .swap_remove(random.usize(..3)),
                    _ => dressed(sample, &mut random),
                };
                let ethertype = ethertype_of(&bytes);
                for _ in 0..random.usize(..4) {
                    let offset = random.usize(..bytes.len());
                    bytes[offset] ^= 1 << random.u8(..8);
                }
                bytes.truncate(random.usize(1..8 * bytes.len()));
                path.near.send_frame(ethertype, &bytes);
            }
            path.near.send(&marker);
            assert_eq!(path.far.receive(), marker);
        }
        // Which reason each has is not the point, and damage can turn one to the sender itself.
        bed.nodes.iter().for_each(Node::forget_drops);
        path.near.discard();
    });
}
