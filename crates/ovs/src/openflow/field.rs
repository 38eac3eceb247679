//! The fields of a packet and of its metadata, and ranges of their bits.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use seine_model::{Family, Protocol};

/// In the order in which a match lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Field {
    InPort,
    EthType,
    IpProtocol,
    ConjunctionId,
    CtState,
    CtMark,
    CtLabel,
    CtProtocol,
    CtSource(Family),
    CtDestination(Family),
    /// For ICMP, the type.
    CtSourcePort,
    /// For ICMP, the code.
    CtDestinationPort,
    Register(u8),
    WideRegister(u8),
    Metadata,
    PacketMark,
    TunnelId,
    TunnelSource(Family),
    TunnelDestination(Family),
    EthSource,
    EthDestination,
    VlanTci,
    ArpOperation,
    ArpSenderAddress,
    ArpTargetAddress,
    ArpSenderMac,
    ArpTargetMac,
    Source(Family),
    Destination(Family),
    /// Bit 0 is set in any fragment, and bit 1 in all but the first.
    Fragment,
    Ttl,
    SourcePort(Protocol),
    DestinationPort(Protocol),
    TcpFlags,
    IcmpType(Family),
    IcmpCode(Family),
    NdTarget,
    NdSourceMac,
    NdTargetMac,
}

/// How `ovs-ofctl` wants a field's value written.
#[derive(Clone, Copy)]
enum Notation {
    Decimal,
    Hexadecimal,
    Mac,
    Address(Family),
    Fragment,
}

impl Field {
    /// Its name without a register's number, its width and its notation.
    const fn describe(self) -> (&'static str, u8, Notation) {
        use Family::{V4, V6};
        use Notation::{Address, Decimal, Hexadecimal, Mac};
        match self {
            Self::InPort => ("in_port", 16, Decimal),
            Self::EthType => ("eth_type", 16, Hexadecimal),
            Self::IpProtocol => ("ip_proto", 8, Decimal),
            Self::ConjunctionId => ("conj_id", 32, Decimal),
            Self::CtState => ("ct_state", 32, Hexadecimal),
            Self::CtMark => ("ct_mark", 32, Hexadecimal),
            Self::CtLabel => ("ct_label", 128, Hexadecimal),
            Self::CtProtocol => ("ct_nw_proto", 8, Decimal),
            Self::CtSource(V4) => ("ct_nw_src", 32, Address(V4)),
            Self::CtSource(V6) => ("ct_ipv6_src", 128, Address(V6)),
            Self::CtDestination(V4) => ("ct_nw_dst", 32, Address(V4)),
            Self::CtDestination(V6) => ("ct_ipv6_dst", 128, Address(V6)),
            Self::CtSourcePort => ("ct_tp_src", 16, Decimal),
            Self::CtDestinationPort => ("ct_tp_dst", 16, Decimal),
            Self::Register(_) => ("reg", 32, Hexadecimal),
            Self::WideRegister(_) => ("xxreg", 128, Hexadecimal),
            Self::Metadata => ("metadata", 64, Hexadecimal),
            Self::PacketMark => ("pkt_mark", 32, Hexadecimal),
            Self::TunnelId => ("tun_id", 64, Hexadecimal),
            Self::TunnelSource(V4) => ("tun_src", 32, Address(V4)),
            Self::TunnelSource(V6) => ("tun_ipv6_src", 128, Address(V6)),
            Self::TunnelDestination(V4) => ("tun_dst", 32, Address(V4)),
            Self::TunnelDestination(V6) => ("tun_ipv6_dst", 128, Address(V6)),
            Self::EthSource => ("eth_src", 48, Mac),
            Self::EthDestination => ("eth_dst", 48, Mac),
            Self::VlanTci => ("vlan_tci", 16, Hexadecimal),
            Self::ArpOperation => ("arp_op", 16, Decimal),
            Self::ArpSenderAddress => ("arp_spa", 32, Address(V4)),
            Self::ArpTargetAddress => ("arp_tpa", 32, Address(V4)),
            Self::ArpSenderMac => ("arp_sha", 48, Mac),
            Self::ArpTargetMac => ("arp_tha", 48, Mac),
            Self::Source(V4) => ("ip_src", 32, Address(V4)),
            Self::Source(V6) => ("ipv6_src", 128, Address(V6)),
            Self::Destination(V4) => ("ip_dst", 32, Address(V4)),
            Self::Destination(V6) => ("ipv6_dst", 128, Address(V6)),
            Self::Fragment => ("ip_frag", 2, Notation::Fragment),
            Self::Ttl => ("nw_ttl", 8, Decimal),
            Self::SourcePort(Protocol::Tcp) => ("tcp_src", 16, Decimal),
            Self::SourcePort(Protocol::Udp) => ("udp_src", 16, Decimal),
            Self::SourcePort(Protocol::Sctp) => ("sctp_src", 16, Decimal),
            Self::DestinationPort(Protocol::Tcp) => ("tcp_dst", 16, Decimal),
            Self::DestinationPort(Protocol::Udp) => ("udp_dst", 16, Decimal),
            Self::DestinationPort(Protocol::Sctp) => ("sctp_dst", 16, Decimal),
            Self::TcpFlags => ("tcp_flags", 12, Hexadecimal),
            Self::IcmpType(V4) => ("icmp_type", 8, Decimal),
            Self::IcmpType(V6) => ("icmpv6_type", 8, Decimal),
            Self::IcmpCode(V4) => ("icmp_code", 8, Decimal),
            Self::IcmpCode(V6) => ("icmpv6_code", 8, Decimal),
            Self::NdTarget => ("nd_target", 128, Address(V6)),
            Self::NdSourceMac => ("nd_sll", 48, Mac),
            Self::NdTargetMac => ("nd_tll", 48, Mac),
        }
    }

    pub const fn all(self) -> Bits {
        self.bits(0, self.describe().1)
    }

    pub const fn bits(self, offset: u8, width: u8) -> Bits {
        assert!(width > 0 && offset + width <= self.describe().1);
        Bits {
            field: self,
            offset,
            width,
        }
    }

    /// Writes `value`, and `mask` unless that is the whole field.
    pub(super) fn write(self, f: &mut fmt::Formatter<'_>, value: u128, mask: u128) -> fmt::Result {
        let (whole, notation) = (mask == self.all().mask(), self.describe().2);
        match (notation, whole) {
            (Notation::Fragment, _) => f.write_str(match (value, mask) {
                (0, 2) => "not_later",
                (0, _) => "no",
                (1, 1) => "yes",
                (1, _) => "first",
                _ => "later",
            }),
            (_, true) => notation.write(f, value),
            (Notation::Decimal, false) => write!(f, "{value:#x}/{mask:#x}"),
            (_, false) => {
                notation.write(f, value)?;
                f.write_str("/")?;
                notation.write(f, mask)
            }
        }
    }
}

impl Notation {
    fn write(self, f: &mut fmt::Formatter<'_>, value: u128) -> fmt::Result {
        match self {
            Self::Decimal | Self::Fragment => write!(f, "{value}"),
            Self::Hexadecimal => write!(f, "{value:#x}"),
            Self::Address(Family::V4) => write!(f, "{}", Ipv4Addr::from_bits(value as u32)),
            Self::Address(Family::V6) => write!(f, "{}", Ipv6Addr::from_bits(value)),
            Self::Mac => {
                let [.., a, b, c, d, e, g] = value.to_be_bytes();
                write!(f, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{g:02x}")
            }
        }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.describe().0)?;
        match self {
            Self::Register(number) | Self::WideRegister(number) => write!(f, "{number}"),
            _ => Ok(()),
        }
    }
}

/// Neighbouring bits of one field. Bit 0 is the least significant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bits {
    pub field: Field,
    pub offset: u8,
    pub width: u8,
}

impl Bits {
    /// A part of these.
    pub const fn bits(self, offset: u8, width: u8) -> Self {
        assert!(offset + width <= self.width);
        self.field.bits(self.offset + offset, width)
    }

    /// The same bits of another field.
    pub const fn of(self, field: Field) -> Self {
        field.bits(self.offset, self.width)
    }

    /// The bits of a wide register that hold an address: an IPv4 one has the lowest 32.
    pub const fn address(self, family: Family) -> Self {
        match family {
            Family::V4 => self.bits(0, 32),
            Family::V6 => self,
        }
    }

    pub const fn mask(self) -> u128 {
        (u128::MAX >> (128 - self.width)) << self.offset
    }

    /// What these bits are in a value of their whole field.
    pub const fn read(self, whole: u128) -> u128 {
        (whole & self.mask()) >> self.offset
    }

    /// `value` where these bits are in their field.
    pub const fn place(self, value: u128) -> u128 {
        (value << self.offset) & self.mask()
    }
}

impl From<Field> for Bits {
    fn from(field: Field) -> Self {
        field.all()
    }
}

impl fmt::Display for Bits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { field, offset, .. } = self;
        match self.width {
            _ if *self == field.all() => write!(f, "{field}[]"),
            1 => write!(f, "{field}[{offset}]"),
            width => write!(f, "{field}[{offset}..{}]", offset + width - 1),
        }
    }
}

pub fn number_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
