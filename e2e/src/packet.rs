//! Packets that no ordinary socket would send.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use etherparse::{
    IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, IpFragOffset, IpHeaders,
    IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, PacketBuilder, PacketBuilderStep,
};
use socket2::{Protocol, Socket, Type};

use crate::Stack;

const TTL: u8 = 64;

/// The size of the IP and UDP headers of a datagram to `to`.
pub fn udp_overhead(to: SocketAddr) -> usize {
    if to.is_ipv4() { 28 } else { 48 }
}

fn ip(from: SocketAddr, to: SocketAddr) -> Result<PacketBuilderStep<IpHeaders>> {
    Ok(match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), TTL),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), TTL),
        _ => bail!("{from} and {to} are of different families"),
    })
}

pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Result<Vec<u8>> {
    let mut packet = Vec::new();
    ip(from, to)?
        .udp(from.port(), to.port())
        .write(&mut packet, payload)?;
    Ok(packet)
}

pub fn syn(from: SocketAddr, to: SocketAddr) -> Result<Vec<u8>> {
    let mut packet = Vec::new();
    let segment = ip(from, to)?.tcp(from.port(), to.port(), fastrand::u32(..), 1024);
    segment.syn().write(&mut packet, &[])?;
    Ok(packet)
}

pub fn reset(from: SocketAddr, to: SocketAddr, sequence: u32) -> Result<Vec<u8>> {
    let mut packet = Vec::new();
    let segment = ip(from, to)?.tcp(from.port(), to.port(), sequence, 0);
    segment.rst().write(&mut packet, &[])?;
    Ok(packet)
}

/// The ICMP part of a ping. The kernel fills in the checksum for IPv6.
pub fn echo_request(id: u16, ipv6: bool) -> Vec<u8> {
    let echo = IcmpEchoHeader { id, seq: 1 };
    if ipv6 {
        Icmpv6Header::new(Icmpv6Type::EchoRequest(echo))
            .to_bytes()
            .to_vec()
    } else {
        Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &[])
            .to_bytes()
            .to_vec()
    }
}

/// What a raw socket received, less the header that it has in IPv4.
pub fn raw_payload(received: &[u8], ipv6: bool) -> &[u8] {
    let words = if ipv6 { 0 } else { received[0] & 0x0f };
    &received[4 * usize::from(words)..]
}

/// A datagram as fragments that fit any link, in order.
pub fn fragments(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
    const SIZE: usize = 1200;
    let whole = udp(from, to, payload)?;
    let datagram = &whole[udp_overhead(to) - 8..];
    // Zero would let the kernel pick another for each fragment.
    let id = fastrand::u16(1..);
    let fragment = |(index, piece): (usize, &[u8])| {
        let offset = IpFragOffset::try_new(u16::try_from(index * SIZE / 8)?)?;
        let more = (index + 1) * SIZE < datagram.len();
        let mut packet = Vec::new();
        if to.is_ipv4() {
            let (mut header, _) = Ipv4Header::from_slice(&whole)?;
            header.set_payload_len(piece.len())?;
            header.identification = id;
            header.dont_fragment = false;
            header.more_fragments = more;
            header.fragment_offset = offset;
            header.write(&mut packet)?;
        } else {
            let (mut header, _) = Ipv6Header::from_slice(&whole)?;
            header.set_payload_length(Ipv6FragmentHeader::LEN + piece.len())?;
            header.next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
            header.write(&mut packet)?;
            Ipv6FragmentHeader::new(IpNumber::UDP, offset, more, id.into()).write(&mut packet)?;
        }
        packet.extend(piece);
        Ok(packet)
    };
    datagram.chunks(SIZE).enumerate().map(fragment).collect()
}

/// The UDP payload with which a Node would tunnel `packet`.
pub fn vxlan(packet: &[u8]) -> Vec<u8> {
    let header = [0x08, 0, 0, 0, 0, 0, 1, 0];
    let mac = [0x02, 0x5e, 0x10, 0xe0, 0x00, 0x01];
    let ether_type = if packet[0] >> 4 == 4 {
        [0x08, 0x00]
    } else {
        [0x86, 0xdd]
    };
    [&header[..], &mac, &mac, &ether_type, packet].concat()
}

/// Sends a whole IP packet the way that `to` is routed.
pub fn send(from: &Stack, to: SocketAddr, packet: &[u8]) -> io::Result<()> {
    let socket = from.socket(to, Type::RAW, Some(libc::IPPROTO_RAW.into()))?;
    socket.send_to(packet, &SocketAddr::new(to.ip(), 0).into())?;
    Ok(())
}

/// Sends and receives the payloads of one IP protocol, between a stack and one other address.
pub struct Raw {
    socket: Socket,
    ipv4: bool,
}

impl Raw {
    pub fn open(stack: &Stack, peer: SocketAddr, protocol: Protocol) -> io::Result<Self> {
        let socket = stack.socket(peer, Type::RAW, Some(protocol))?;
        socket.connect(&SocketAddr::new(peer.ip(), 0).into())?;
        Ok(Self {
            socket,
            ipv4: peer.is_ipv4(),
        })
    }

    pub fn send(&self, payload: &[u8]) -> io::Result<()> {
        self.socket.send(payload).map(drop)
    }

    /// The next payload that passes `test`.
    pub fn receive(&self, test: impl Fn(&[u8]) -> bool) -> Result<Vec<u8>> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let length = (&self.socket).read(&mut buffer)?;
            let payload = raw_payload(&buffer[..length], !self.ipv4);
            if test(payload) {
                return Ok(payload.into());
            }
        }
    }
}
