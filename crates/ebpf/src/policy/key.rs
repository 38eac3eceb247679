//! The keys of `policy_index`, in an order that puts a prefix right before those inside it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::policy::{Direction, Member};
use seine_model::{Frontend, PodLink};

use super::digest::{ClassId, ProfileId};
use crate::skeleton::types::{policy_constant, policy_direction, policy_key, policy_space};

const KEY_BITS: u8 = policy_constant::POLICY_KEY_BITS.0 as u8;
const HEAD_BITS: u8 = u32::BITS as u8;

/// Bits beyond `length` are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// Space, variant and port.
    head: u32,
    /// Two halves, because a `u128`'s alignment would make every key a third larger.
    body: (u64, u64),
    length: u8,
}

impl Key {
    pub const LEAST: Self = Self {
        head: 0,
        body: (0, 0),
        length: 0,
    };

    fn new(space: policy_space, variant: u8, port: u16, body: u128) -> Self {
        Self {
            head: space.0 << 24 | u32::from(variant) << 16 | u32::from(port),
            body: halves(body),
            length: KEY_BITS,
        }
    }

    pub fn subject(link: PodLink, direction: Direction) -> Self {
        let direction = match direction {
            Direction::Ingress => policy_direction::POLICY_INGRESS,
            Direction::Egress => policy_direction::POLICY_EGRESS,
        };
        let mut bytes = [0; 16];
        bytes[..6].copy_from_slice(&link.pod_mac().0);
        let body = u128::from_be_bytes(bytes);
        Self::new(policy_space::POLICY_SUBJECT, direction.0 as u8, 0, body)
    }

    pub fn pair(profile: ProfileId, class: ClassId) -> Self {
        Self {
            body: (profile.to_be(), class.to_be()),
            ..Self::new(policy_space::POLICY_PAIR, 0, 0, 0)
        }
    }

    /// `None` for an IPv6 member that is spelled as a mapped IPv4 address. It matches no packet,
    /// and must not take the key of that IPv4 address.
    pub fn member(member: Member) -> Option<Self> {
        match member {
            Member::Addresses(net) if net.prefix_len() < net.max_prefix_len() => {
                Some(Self::block(net))
            }
            Member::Addresses(net) => {
                let body = address_bits(net.addr())?;
                Some(Self::new(policy_space::POLICY_HOST, 0, 0, body))
            }
            Member::Endpoint(frontend) => Self::frontend(policy_space::POLICY_ENDPOINT, frontend),
            Member::Service(frontend) => Self::frontend(policy_space::POLICY_SERVICE, frontend),
        }
    }

    fn block(net: IpNet) -> Self {
        let (family, address) = match net {
            IpNet::V4(net) => (4, net.addr().to_ipv6_mapped()),
            IpNet::V6(net) => (6, net.addr()),
        };
        Self::new(policy_space::POLICY_BLOCK, family, 0, address.to_bits())
            .cut(KEY_BITS - (net.max_prefix_len() - net.prefix_len()))
    }

    fn frontend(space: policy_space, frontend: Frontend) -> Option<Self> {
        let Frontend { address, protocol } = frontend;
        let body = address_bits(address.ip())?;
        Some(Self::new(space, protocol.number(), address.port(), body))
    }

    fn is_in(self, space: policy_space) -> bool {
        self.head >> 24 == space.0
    }

    pub fn is_subject(self) -> bool {
        self.is_in(policy_space::POLICY_SUBJECT)
    }

    pub fn is_block(self) -> bool {
        self.is_in(policy_space::POLICY_BLOCK)
    }

    pub fn as_pair(self) -> Option<(ProfileId, ClassId)> {
        self.is_in(policy_space::POLICY_PAIR)
            .then(|| (u64::from_be(self.body.0), u64::from_be(self.body.1)))
    }

    pub fn covers(self, other: Self) -> bool {
        self.length <= other.length && other.cut(self.length) == self
    }

    /// The value of the longest of the keys of `entries` that cover this one and are not it.
    pub fn enclosing<V: Copy>(self, entries: &BTreeMap<Self, V>) -> Option<V> {
        let mut sought = self.cut(self.length.checked_sub(1)?);
        loop {
            // Whatever covers `sought` comes before it, and so covers all that lies between.
            let (nearest, value) = entries.range(..=sought).next_back()?;
            if nearest.covers(sought) {
                return Some(*value);
            }
            if nearest.head != sought.head {
                return None;
            }
            let shared = (nearest.bits() ^ sought.bits()).leading_zeros() as u8;
            sought = sought.cut(HEAD_BITS + shared);
        }
    }

    fn bits(self) -> u128 {
        u128::from(self.body.0) << 64 | u128::from(self.body.1)
    }

    fn cut(self, length: u8) -> Self {
        let head_mask = !u32::MAX.unbounded_shr(length.into());
        let body_mask = !u128::MAX.unbounded_shr(length.saturating_sub(HEAD_BITS).into());
        Self {
            head: self.head & head_mask,
            body: halves(self.bits() & body_mask),
            length,
        }
    }
}

fn halves(bits: u128) -> (u64, u64) {
    ((bits >> 64) as u64, bits as u64)
}

fn address_bits(address: IpAddr) -> Option<u128> {
    match address {
        IpAddr::V4(address) => Some(address.to_ipv6_mapped().to_bits()),
        IpAddr::V6(address) if address.to_ipv4_mapped().is_some() => None,
        IpAddr::V6(address) => Some(address.to_bits()),
    }
}

impl From<Key> for policy_key {
    fn from(key: Key) -> Self {
        Self {
            length: key.length.into(),
            space: (key.head >> 24) as u8,
            variant: (key.head >> 16) as u8,
            port: (key.head as u16).to_be(),
            bytes: key.bits().to_be_bytes(),
        }
    }
}

impl From<policy_key> for Key {
    fn from(key: policy_key) -> Self {
        let space = policy_space(key.space.into());
        let body = u128::from_be_bytes(key.bytes);
        Self::new(space, key.variant, u16::from_be(key.port), body)
            .cut(key.length.min(KEY_BITS.into()) as u8)
    }
}
