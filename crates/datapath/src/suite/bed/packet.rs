//! IP packets that a test builds and checks by itself, checksums included.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpFragOffset, IpSlice, Ipv4Header, Ipv6Header, TcpHeader};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const SCTP: u8 = 132;
const ICMP: u8 = 1;
const ICMPV6: u8 = 58;
pub const IPV6_FRAGMENT: u8 = 44;
pub const IPV6_DESTINATION_OPTIONS: u8 = 60;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

pub fn icmp_protocol(address: IpAddr) -> u8 {
    if address.is_ipv4() { ICMP } else { ICMPV6 }
}

/// The same bytes for the same length.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub payload: Vec<u8>,
}

impl Packet {
    fn with_ports(from: SocketAddr, to: SocketAddr, protocol: u8, rest: &[&[u8]]) -> Self {
        let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()];
        let packet = Self {
            source: from.ip(),
            destination: to.ip(),
            protocol,
            payload: [ports.concat(), rest.concat()].concat(),
        };
        packet.with_checksum()
    }

    pub fn udp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Self {
        let length = u16::try_from(8 + data.len()).unwrap().to_be_bytes();
        Self::with_ports(from, to, UDP, &[&length, &[0; 2], data])
    }

    pub fn tcp(from: SocketAddr, to: SocketAddr, flags: u8, seq: u32, ack: u32) -> Self {
        let rest = [5 << 4, flags, 0xff, 0xff, 0, 0, 0, 0];
        let (seq, ack) = (seq.to_be_bytes(), ack.to_be_bytes());
        Self::with_ports(from, to, TCP, &[&seq, &ack, &rest])
    }

    pub fn sctp(from: SocketAddr, to: SocketAddr, tag: u32, chunks: &[u8]) -> Self {
        Self::with_ports(from, to, SCTP, &[&tag.to_be_bytes(), &[0; 4], chunks])
    }

    /// `body` is all that follows the checksum.
    pub fn icmp(source: IpAddr, destination: IpAddr, kind: u8, code: u8, body: &[u8]) -> Self {
        let packet = Self {
            source,
            destination,
            protocol: icmp_protocol(source),
            payload: [&[kind, code, 0, 0], body].concat(),
        };
        packet.with_checksum()
    }

    /// What `sender` says if nothing listens on this packet's port.
    pub fn port_unreachable(&self, sender: IpAddr) -> Self {
        let (kind, code) = if sender.is_ipv4() { (3, 3) } else { (1, 4) };
        let body = [vec![0; 4], self.bytes()].concat();
        Self::icmp(sender, self.source, kind, code, &body)
    }

    pub fn with_checksum(mut self) -> Self {
        let field = match self.protocol {
            TCP => 16..18,
            UDP => 6..8,
            SCTP => 8..12,
            _ => 2..4,
        };
        self.payload[field.clone()].fill(0);
        let mut sum = Sum16BitWords::new();
        if self.protocol != ICMP {
            sum = sum
                .add_slice(&octets(self.source))
                .add_slice(&octets(self.destination))
                .add_2bytes([0, self.protocol])
                .add_2bytes((self.payload.len() as u16).to_be_bytes());
        }
        sum = sum.add_slice(&self.payload);
        let checksum: &[u8] = match self.protocol {
            SCTP => &crc32c(&self.payload).to_le_bytes(),
            UDP => &sum.to_ones_complement_with_no_zero().to_ne_bytes(),
            _ => &sum.ones_complement().to_ne_bytes(),
        };
        self.payload[field].copy_from_slice(checksum);
        self
    }

    #[track_caller]
    pub fn assert_checksum(&self) {
        assert_eq!(*self, self.clone().with_checksum(), "wrong checksum");
    }

    fn port(&self, offset: usize) -> u16 {
        u16::from_be_bytes([self.payload[offset], self.payload[offset + 1]])
    }

    pub fn from(&self) -> SocketAddr {
        SocketAddr::new(self.source, self.port(0))
    }

    pub fn to(&self) -> SocketAddr {
        SocketAddr::new(self.destination, self.port(2))
    }

    pub fn tcp_header(&self) -> TcpHeader {
        TcpHeader::from_slice(&self.payload).unwrap().0
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.assemble(self.protocol, &self.payload, |_| ())
    }

    /// With IPv4 options, or an IPv6 header of destination options, that mean nothing.
    pub fn bytes_with_padding_options(&self) -> Vec<u8> {
        if self.source.is_ipv4() {
            return self.bytes_with_ipv4_options(&[1; 40]);
        }
        self.behind_extension(IPV6_DESTINATION_OPTIONS, [1, 4, 0, 0, 0, 0])
            .bytes()
    }

    pub fn bytes_with_ipv4_options(&self, options: &[u8]) -> Vec<u8> {
        self.assemble(self.protocol, &self.payload, |header| {
            header.options = options.try_into().unwrap();
            header.total_len += options.len() as u16;
        })
    }

    pub fn behind_extension(&self, kind: u8, body: [u8; 6]) -> Self {
        Self {
            protocol: kind,
            payload: [&[self.protocol, 0], &body[..], &self.payload].concat(),
            ..*self
        }
    }

    /// Each but the last carries `size` bytes, which must be a multiple of eight.
    pub fn fragments(&self, id: u16, size: usize) -> Vec<Vec<u8>> {
        let fragment = |(index, part): (usize, &[u8])| {
            let offset = (index * size) as u16;
            let more = (index + 1) * size < self.payload.len();
            if self.source.is_ipv4() {
                return self.assemble(self.protocol, part, |header| {
                    header.identification = id;
                    header.more_fragments = more;
                    header.fragment_offset = IpFragOffset::try_new(offset / 8).unwrap();
                });
            }
            let place = (offset | u16::from(more)).to_be_bytes();
            let id = u32::from(id).to_be_bytes();
            let payload = [&[self.protocol, 0], &place[..], &id, part].concat();
            self.assemble(IPV6_FRAGMENT, &payload, |_| ())
        };
        self.payload
            .chunks(size)
            .enumerate()
            .map(fragment)
            .collect()
    }

    fn assemble(&self, next: u8, payload: &[u8], edit: impl FnOnce(&mut Ipv4Header)) -> Vec<u8> {
        let length = payload.len().try_into().unwrap();
        let header = match (self.source, self.destination) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut header =
                    Ipv4Header::new(length, 64, next.into(), from.octets(), to.octets()).unwrap();
                header.dont_fragment = false;
                edit(&mut header);
                header.header_checksum = header.calc_header_checksum();
                header.to_bytes().to_vec()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let header = Ipv6Header {
                    payload_length: length,
                    next_header: next.into(),
                    // Neighbour discovery accepts no less.
                    hop_limit: 255,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                header.to_bytes().to_vec()
            }
            _ => panic!("{self:?} mixes families"),
        };
        [&header, payload].concat()
    }

    /// Skips options and extension headers. The IP header must be sound.
    #[track_caller]
    pub fn parse(bytes: &[u8]) -> Self {
        let ip = IpSlice::from_slice(bytes).unwrap();
        if let Some(header) = ip.ipv4().map(|ip| ip.header().to_header()) {
            assert_eq!(header.header_checksum, header.calc_header_checksum());
        }
        Self {
            source: ip.source_addr(),
            destination: ip.destination_addr(),
            protocol: ip.payload().ip_number.0,
            payload: ip.payload().payload.to_vec(),
        }
    }
}

/// Where an IP packet's payload starts in its datagram, and whether it ends that.
pub(super) fn place_of_fragment(ip: &[u8]) -> (usize, bool) {
    let word = |at: usize| usize::from(u16::from_be_bytes([ip[at], ip[at + 1]]));
    match (ip[0] >> 4, ip[6]) {
        (4, _) => (8 * (word(6) & 0x1fff), word(6) & 0x2000 == 0),
        (_, IPV6_FRAGMENT) => (word(42) & !7, word(42) & 1 == 0),
        _ => (0, true),
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    !bytes
        .iter()
        .fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))
}

#[cfg(test)]
mod tests {
    #[test]
    fn crc32c_gives_the_standard_check_value() {
        assert_eq!(super::crc32c(b"123456789"), 0xe306_9283);
    }
}
