//! Between the model's types and those in the maps, which keep addresses and ports in network order.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use seine_datapath::Ends;
use seine_model::{Family, Frontend, PodCidr, Protocol};

use crate::skeleton::types;

impl From<IpAddr> for types::addr {
    fn from(address: IpAddr) -> Self {
        let octets = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let (words, _) = octets.as_chunks();
        Self {
            word: std::array::from_fn(|index| u32::from_ne_bytes(words[index])),
        }
    }
}

impl From<types::addr> for IpAddr {
    fn from(address: types::addr) -> Self {
        let bits = address
            .word
            .iter()
            .fold(0, |bits, word| bits << 32 | u128::from(u32::from_be(*word)));
        Ipv6Addr::from_bits(bits).to_canonical()
    }
}

/// The bits of a mapped address that come before the family's own.
fn mapping_bits(family: Family) -> u32 {
    match family {
        Family::V4 => 96,
        Family::V6 => 0,
    }
}

impl From<PodCidr> for types::prefix {
    fn from(cidr: PodCidr) -> Self {
        Self {
            length: mapping_bits(cidr.family()) + u32::from(cidr.net().prefix_len()),
            addr: cidr.net().addr().into(),
        }
    }
}

impl types::prefix {
    pub fn decode(self) -> Option<PodCidr> {
        let address = self.addr.into();
        let length = self.length.checked_sub(mapping_bits(Family::of(address)))?;
        IpNet::new(address, length.try_into().ok()?)
            .ok()?
            .try_into()
            .ok()
    }
}

/// The bits of a [`types::block`] that come before its address.
const BLOCK_FAMILY_BITS: u32 = u32::BITS;

impl From<IpNet> for types::block {
    fn from(net: IpNet) -> Self {
        let family = Family::of(net.addr());
        Self {
            length: BLOCK_FAMILY_BITS + mapping_bits(family) + u32::from(net.prefix_len()),
            ipv6: (family == Family::V6).into(),
            addr: net.addr().into(),
        }
    }
}

impl types::block {
    pub fn decode(self) -> Option<IpNet> {
        let address = match IpAddr::from(self.addr) {
            IpAddr::V4(mapped) if self.ipv6 != 0 => mapped.to_ipv6_mapped().into(),
            address => address,
        };
        let before = BLOCK_FAMILY_BITS + mapping_bits(Family::of(address));
        IpNet::new(address, self.length.checked_sub(before)?.try_into().ok()?).ok()
    }
}

pub fn socket(address: types::addr, port: u16) -> SocketAddr {
    SocketAddr::new(address.into(), u16::from_be(port))
}

impl From<Frontend> for types::frontend {
    fn from(frontend: Frontend) -> Self {
        Self {
            addr: frontend.address.ip().into(),
            port: frontend.address.port().to_be(),
            protocol: frontend.protocol.number(),
            zero: 0,
        }
    }
}

impl types::frontend {
    pub fn decode(self) -> Option<Frontend> {
        Some(Frontend {
            address: socket(self.addr, self.port),
            protocol: Protocol::from_number(self.protocol)?,
        })
    }
}

impl From<SocketAddr> for types::endpoint {
    fn from(endpoint: SocketAddr) -> Self {
        Self {
            addr: endpoint.ip().into(),
            port: endpoint.port().to_be(),
            host_bits: 0,
            zero: 0,
        }
    }
}

impl From<IpNet> for types::endpoint {
    fn from(range: IpNet) -> Self {
        Self {
            addr: range.network().into(),
            port: 0,
            host_bits: range.max_prefix_len() - range.prefix_len(),
            zero: 0,
        }
    }
}

impl From<types::flow> for Ends {
    fn from(flow: types::flow) -> Self {
        Self {
            source: socket(flow.src, flow.sport),
            destination: socket(flow.dst, flow.dport),
        }
    }
}
