//! Reads a packet that the switch did not forward, and makes the IP packet that answers it.

use std::net::{IpAddr, Ipv6Addr};

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::icmpv6::{DestUnreachableCode, NeighborAdvertisementHeader};
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, IpNumber, LaxIpSlice, PacketBuilder, PacketBuilderStep,
    TcpHeaderSlice,
};
use seine_model::wiring::GATEWAY_MAC;

const HOPS: u8 = 64;
/// Neighbour discovery is accepted with no other.
const ON_LINK: u8 = 255;
/// The bytes that an ICMP error quotes: the headers, and enough of SCTP for an INIT's tag.
const QUOTED: usize = 88;

const SCTP_INIT: u8 = 1;
const SCTP_ABORT: u8 = 6;
/// The ABORT has its receiver's own tag.
const SCTP_REFLECTED: u8 = 1;

pub struct Packet<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpNumber,
    /// As its header has it.
    pub length: u32,
    whole: &'a [u8],
    /// Empty in a later fragment.
    transport: &'a [u8],
    /// Of the transport's header and data, also where only the start was read.
    transport_length: u32,
}

impl<'a> Packet<'a> {
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let (ip, _) = LaxIpSlice::from_slice(bytes).ok()?;
        let (length, is_later) = match &ip {
            LaxIpSlice::Ipv4(it) => {
                let header = it.header();
                let is_later = header.fragments_offset().value() != 0;
                (u32::from(header.total_len()), is_later)
            }
            LaxIpSlice::Ipv6(it) => {
                let is_later = it.extensions().clone().into_iter().any(|extension| {
                    matches!(extension, etherparse::Ipv6ExtensionSlice::Fragment(it)
                        if it.fragment_offset().value() != 0)
                });
                (40 + u32::from(it.header().payload_length()), is_later)
            }
        };
        let whole = bytes.get(..length as usize).unwrap_or(bytes);
        let payload = ip.payload();
        let headers = whole.len().saturating_sub(payload.payload.len());
        Some(Self {
            source: ip.source_addr(),
            destination: ip.destination_addr(),
            protocol: payload.ip_number,
            length,
            whole,
            transport: if is_later { &[] } else { payload.payload },
            transport_length: length.saturating_sub(headers as u32),
        })
    }

    /// The source's and the destination's, for a protocol that has them.
    pub fn ports(&self) -> Option<(u16, u16)> {
        let [a, b, c, d] = *self.transport.first_chunk()?;
        let has_ports = [IpNumber::TCP, IpNumber::UDP, IpNumber::SCTP].contains(&self.protocol);
        has_ports.then_some((u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
    }

    /// As a host does that has nothing at the port.
    pub fn refuse(&self) -> Option<Vec<u8>> {
        match self.protocol {
            IpNumber::TCP => self.reset(),
            IpNumber::SCTP => self.abort(),
            _ => self.error(DestUnreachableHeader::Port, DestUnreachableCode::Port),
        }
    }

    pub fn prohibit(&self) -> Option<Vec<u8>> {
        match self.protocol {
            IpNumber::TCP => self.reset(),
            _ => self.error(
                DestUnreachableHeader::HostProhibited,
                DestUnreachableCode::Prohibited,
            ),
        }
    }

    /// Answers a solicitation with the gateway's hardware address.
    pub fn advertise(&self, router: bool) -> Option<Vec<u8>> {
        const TARGET_MAC: [u8; 2] = [2, 1];
        let target: [u8; 16] = *self.transport.get(8..)?.first_chunk()?;
        let header = NeighborAdvertisementHeader {
            router,
            solicited: true,
            r#override: true,
        };
        let builder = self.back(Ipv6Addr::from(target).into(), ON_LINK)?;
        let builder = builder.icmpv6(Icmpv6Type::NeighborAdvertisement(header));
        let body = [&target[..], &TARGET_MAC, &GATEWAY_MAC.0].concat();
        let mut packet = Vec::new();
        builder.write(&mut packet, &body).ok().map(|()| packet)
    }

    fn back(&self, from: IpAddr, hops: u8) -> Option<PacketBuilderStep<IpHeaders>> {
        match (from, self.source) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                Some(PacketBuilder::ipv4(from.octets(), to.octets(), hops))
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                Some(PacketBuilder::ipv6(from.octets(), to.octets(), hops))
            }
            _ => None,
        }
    }

    /// As RFC 9293 has it for a connection that does not exist.
    fn reset(&self) -> Option<Vec<u8>> {
        let tcp = TcpHeaderSlice::from_slice(self.transport).ok();
        let tcp = tcp.filter(|tcp| !tcp.rst())?;
        let (from, to) = (tcp.destination_port(), tcp.source_port());
        let back = self.back(self.destination, HOPS)?;
        let builder = match tcp.ack() {
            true => back.tcp(from, to, tcp.acknowledgment_number(), 0),
            false => {
                let data = (self.transport_length).saturating_sub(tcp.slice().len() as u32);
                let taken = data + u32::from(tcp.syn()) + u32::from(tcp.fin());
                (back.tcp(from, to, 0, 0)).ack(tcp.sequence_number().wrapping_add(taken))
            }
        };
        let mut packet = Vec::new();
        builder.rst().write(&mut packet, &[]).ok().map(|()| packet)
    }

    /// As RFC 9260 has it for a packet out of the blue.
    fn abort(&self) -> Option<Vec<u8>> {
        let (from, to) = self.ports()?;
        let (tag, flags) = match *self.transport.get(12)? {
            SCTP_ABORT => return None,
            SCTP_INIT => (self.transport.get(16..20)?, 0),
            _ => (self.transport.get(4..8)?, SCTP_REFLECTED),
        };
        let (ports, chunk) = ([to, from].map(u16::to_be_bytes), [SCTP_ABORT, flags, 0, 4]);
        let mut sctp = [ports.as_flattened(), tag, &[0; 4], &chunk].concat();
        let sum = crc32c(&sctp).to_le_bytes();
        sctp.get_mut(8..12)?.copy_from_slice(&sum);
        let mut packet = Vec::new();
        let back = self.back(self.destination, HOPS)?;
        back.write(&mut packet, IpNumber::SCTP, &sctp).ok()?;
        Some(packet)
    }

    fn error(&self, v4: DestUnreachableHeader, v6: DestUnreachableCode) -> Option<Vec<u8>> {
        let is_error = match (self.protocol, *self.transport.first()?) {
            (IpNumber::ICMP, kind) => [3, 4, 5, 11, 12].contains(&kind),
            (IpNumber::IPV6_ICMP, kind) => kind < 128,
            _ => false,
        };
        let back = self.back(self.destination, HOPS).filter(|_| !is_error)?;
        let (quote, mut packet) = (self.whole.get(..QUOTED).unwrap_or(self.whole), Vec::new());
        let written = match self.source {
            IpAddr::V4(_) => {
                (back.icmpv4(Icmpv4Type::DestinationUnreachable(v4))).write(&mut packet, quote)
            }
            IpAddr::V6(_) => {
                (back.icmpv6(Icmpv6Type::DestinationUnreachable(v6))).write(&mut packet, quote)
            }
        };
        written.ok().map(|()| packet)
    }
}

/// Bit by bit, for the 16 bytes of an ABORT.
fn crc32c(bytes: &[u8]) -> u32 {
    let bit = |sum: u32, _| sum >> 1 ^ if sum & 1 == 1 { 0x82f6_3b78 } else { 0 };
    !(bytes.iter()).fold(!0, |sum, byte| (0..8).fold(sum ^ u32::from(*byte), bit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_crc32c() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
    }

    #[test]
    fn any_damaged_packet_gets_a_readable_answer_or_none() {
        let mut random = fastrand::Rng::with_seed(11);
        let mut answered = 0;
        for _ in 0..20_000 {
            let ip = match random.bool() {
                true => PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 9),
                false => PacketBuilder::ipv6([0xfd; 16], [0xfc; 16], 9),
            };
            let protocol = random.choice([1, 6, 17, 44, 58, 132, 253]).unwrap();
            let body = Vec::from_iter((0..random.usize(..80)).map(|_| random.u8(..)));
            let mut bytes = Vec::new();
            ip.write(&mut bytes, IpNumber(protocol), &body).unwrap();
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            bytes.truncate(random.usize(..2 * bytes.len()));

            let Some(packet) = Packet::read(&bytes) else {
                continue;
            };
            let answers = [packet.refuse(), packet.prohibit(), packet.advertise(true)];
            for answer in answers.into_iter().flatten() {
                assert_eq!(Packet::read(&answer).unwrap().destination, packet.source);
                answered += 1;
            }
        }
        assert!(answered > 10_000);
    }
}
