//! How marks and tunnel addresses cross the switch's edge.
//!
//! The kernel's datapath has both in a packet's metadata. The userspace datapath reads frames from
//! a socket, which tells neither. There they travel in the frame's hardware addresses, and an
//! adapter on each of the two links moves them.
//!
//! | Link | `eth_src` | `eth_dst` |
//! |---|---|---|
//! | Gateway | | The mark, in the lower 32 bits |
//! | Tunnel | The outer source's [`name`] | The network identifier in the first byte, then the outer destination's name |

pub mod adapter;

use std::net::IpAddr;

use seine_model::wiring::{AGENT_DUCT, DUCTS, GATEWAY_MAC, Needs, PORT_MAC};
use seine_model::{Family, MacAddr};
use sha2::{Digest, Sha256};

use crate::openflow::{Action, Bits, Field, Match, number_of};
use crate::pipeline::reg;

const MARK: Bits = Field::EthDestination.bits(0, 32);
const OUTER_SOURCE: Bits = Field::EthSource.bits(0, 40);
const OUTER_DESTINATION: Bits = Field::EthDestination.bits(0, 40);
const NETWORK: Bits = Field::EthDestination.bits(40, 8);

const LOADED_SOURCE: Bits = reg::ADDRESS;
const LOADED_DESTINATION: Bits = reg::SERVER;

/// The value of `ovsDatapathType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatapathType {
    /// The kernel's module.
    System,
    /// `ovs-vswitchd` forwards every packet itself.
    Netdev,
}

/// An address in 40 bits. The adapter has a map for those of IPv6, and names one that it lacks zero.
pub fn name(address: IpAddr) -> u64 {
    match address {
        IpAddr::V4(address) => 4 << 32 | u64::from(address.to_bits()),
        IpAddr::V6(address) => {
            let d = Sha256::digest(address.octets());
            u64::from_be_bytes([0, 0, 0, d[0] | 0x80, d[1], d[2], d[3], d[4]])
        }
    }
}

/// Copies a tunnel packet's outer addresses to where the kernel datapath's flows match them.
///
/// The kernel refuses to cache a flow that depends on the outer fields of both families, as that of
/// every packet would if one table matched both.
pub fn load_outer(family: Family) -> [Action; 3] {
    let (source, destination) = (
        Field::TunnelSource(family),
        Field::TunnelDestination(family),
    );
    [
        Action::copy(source, LOADED_SOURCE.address(family)),
        Action::copy(destination, LOADED_DESTINATION.address(family)),
        Action::set(reg::OUTER_V6, family == Family::V6),
    ]
}

/// [`load_outer`] has found that the packet is not of this family.
pub fn lacks_outer(family: Family) -> Match {
    (Match::any().is(LOADED_SOURCE, 0_u8)).is(reg::OUTER_V6, family == Family::V6)
}

fn loaded(bits: Bits, address: IpAddr) -> Match {
    (Match::any().is(bits, number_of(address))).is(reg::OUTER_V6, address.is_ipv6())
}

pub fn mac_number(MacAddr([a, b, c, d, e, f]): MacAddr) -> u64 {
    u64::from_be_bytes([0, 0, a, b, c, d, e, f])
}

pub fn set_mac(field: Field, mac: MacAddr) -> Action {
    Action::set(field, mac_number(mac))
}

impl DatapathType {
    /// What the host must be opened with.
    pub fn needs(self) -> Needs {
        match self {
            Self::System => Needs {
                tunnel_device: false,
                offloads: true,
                answers_neighbours: false,
                ducts: &[AGENT_DUCT],
            },
            Self::Netdev => Needs {
                tunnel_device: true,
                offloads: false,
                answers_neighbours: false,
                ducts: &DUCTS,
            },
        }
    }

    /// A packet from the gateway has these bits of its mark so.
    pub(crate) fn marked(self, value: u32, mask: u32) -> Match {
        match self {
            Self::System => Match::any().masked(Field::PacketMark, value, mask),
            Self::Netdev => Match::any().masked(MARK, value, mask),
        }
    }

    pub(crate) fn outer_source_is(self, address: IpAddr) -> Match {
        match self {
            Self::System => loaded(LOADED_SOURCE, address),
            Self::Netdev => Match::any().is(OUTER_SOURCE, name(address)),
        }
    }

    pub(crate) fn outer_destination_is(self, address: IpAddr) -> Match {
        match self {
            Self::System => loaded(LOADED_DESTINATION, address),
            Self::Netdev => Match::any().is(OUTER_DESTINATION, name(address)),
        }
    }

    pub(crate) fn network_is(self, vni: u32) -> Match {
        match self {
            Self::System => Match::any().is(Field::TunnelId, vni),
            Self::Netdev => Match::any().is(NETWORK, vni),
        }
    }

    /// Readies a packet for the gateway's port.
    pub(crate) fn for_gateway(self, mark: u32) -> Vec<Action> {
        match self {
            Self::System => vec![
                set_mac(Field::EthSource, PORT_MAC),
                set_mac(Field::EthDestination, GATEWAY_MAC),
                Action::set(Field::PacketMark, mark),
            ],
            Self::Netdev => vec![Action::set(Field::EthDestination, mark)],
        }
    }

    /// Readies a packet for the tunnel's port, apart from its outer source.
    pub(crate) fn for_tunnel(self, destination: IpAddr, vni: u32) -> Vec<Action> {
        match self {
            Self::System => vec![
                set_mac(Field::EthSource, GATEWAY_MAC),
                set_mac(Field::EthDestination, GATEWAY_MAC),
                Action::set(Field::PacketMark, 0_u8),
                Action::set(Field::TunnelId, vni),
                Action::set_address(
                    Field::TunnelDestination(Family::of(destination)),
                    destination,
                ),
            ],
            Self::Netdev => {
                let both = NETWORK.place(vni.into()) | u128::from(name(destination));
                vec![Action::set(Field::EthDestination, both)]
            }
        }
    }

    pub(crate) fn set_outer_source(self, address: IpAddr) -> Action {
        match self {
            Self::System => Action::set_address(Field::TunnelSource(Family::of(address)), address),
            Self::Netdev => Action::set(Field::EthSource, name(address)),
        }
    }
}
