//! Network policy, and the packets that its tests have in common.

pub mod changes;
pub mod counters;
pub mod gateway;
pub mod icmp;
pub mod order;
pub mod reference;
pub mod reject;

use std::net::SocketAddr;

use super::bed::packet::{ACK, Packet, SYN};
use super::sctp;

type Make = fn(SocketAddr, SocketAddr) -> Packet;

/// The first packet of each protocol that has ports.
const OPENERS: [Make; 3] = [syn, datagram, init];

pub(super) fn syn(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::tcp(from, to, SYN, 100, 0)
}

pub(super) fn syn_ack(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::tcp(from, to, SYN | ACK, 500, 101)
}

pub(super) fn ack(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::tcp(from, to, ACK, 101, 501)
}

/// The server's.
pub(super) fn ack_back(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::tcp(from, to, ACK, 501, 101)
}

pub(super) fn datagram(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::udp(from, to, b"datagram")
}

pub(super) fn init(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::sctp(from, to, 0, &sctp::init(7))
}

/// Both ends have one tag.
pub(super) fn init_ack(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::sctp(from, to, 7, &sctp::init_ack(7))
}

/// Of a protocol without ports.
fn portless(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet {
        source: from.ip(),
        destination: to.ip(),
        protocol: 253,
        payload: b"portless".into(),
    }
}

fn icmp(kind: u8, code: u8, id: u16) -> impl Fn(SocketAddr, SocketAddr) -> Packet + Copy {
    move |from, to| {
        let body = [id.to_be_bytes(), [0, 1]].concat();
        Packet::icmp(from.ip(), to.ip(), kind, code, &body)
    }
}

/// The types of an echo request and of its reply.
fn echo_types(address: SocketAddr) -> (u8, u8) {
    if address.is_ipv4() {
        (8, 0)
    } else {
        (128, 129)
    }
}
