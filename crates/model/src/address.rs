//! IP families, values that exist once per family, and a Node's Pod CIDR.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Exit;

use crate::numeric::{self, bits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::V4 => Self::V6,
            Self::V6 => Self::V4,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

/// At most one value for each family. Collecting into it keeps the first of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DualStack<T> {
    v4: Option<T>,
    v6: Option<T>,
}

impl<T> Default for DualStack<T> {
    fn default() -> Self {
        Self { v4: None, v6: None }
    }
}

impl<T: Copy> DualStack<T> {
    pub fn get(&self, family: Family) -> Option<T> {
        match family {
            Family::V4 => self.v4,
            Family::V6 => self.v6,
        }
    }

    /// The values, IPv4 first.
    pub fn iter(&self) -> impl Iterator<Item = T> + use<T> {
        self.v4.into_iter().chain(self.v6)
    }

    pub fn is_empty(&self) -> bool {
        self.v4.is_none() && self.v6.is_none()
    }

    fn first_of_each(values: impl IntoIterator<Item = T>, family: impl Fn(T) -> Family) -> Self {
        let mut both = Self::default();
        for value in values {
            match family(value) {
                Family::V4 => both.v4.get_or_insert(value),
                Family::V6 => both.v6.get_or_insert(value),
            };
        }
        both
    }
}

impl FromIterator<IpAddr> for DualStack<IpAddr> {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(addresses: I) -> Self {
        Self::first_of_each(addresses, Family::of)
    }
}

impl FromIterator<PodCidr> for DualStack<PodCidr> {
    fn from_iter<I: IntoIterator<Item = PodCidr>>(cidrs: I) -> Self {
        Self::first_of_each(cidrs, PodCidr::family)
    }
}

impl FromIterator<Exit> for DualStack<Exit> {
    fn from_iter<I: IntoIterator<Item = Exit>>(exits: I) -> Self {
        Self::first_of_each(exits, Exit::family)
    }
}

impl<T: Copy + fmt::Display> fmt::Display for DualStack<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, value) in self.iter().enumerate() {
            write!(f, "{}{value}", if index == 0 { "" } else { "," })?;
        }
        Ok(())
    }
}

/// A Node's range of Pod addresses, with room for the gateway and at least one Pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodCidr(IpNet);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPodCidr {
    #[error("{0:?} is not a CIDR")]
    Malformed(String),
    #[error("Pod CIDR {0} is too small for a gateway and a Pod")]
    TooSmall(IpNet),
    #[error("Pod CIDR {0} would take the place of the default route")]
    Everything(IpNet),
}

impl PodCidr {
    pub fn net(self) -> IpNet {
        self.0
    }

    pub fn family(self) -> Family {
        Family::of(self.0.addr())
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0.contains(&other.0) || other.0.contains(&self.0)
    }

    /// The first address of the range, which the Node holds.
    pub fn gateway(self) -> IpAddr {
        self.at(1)
    }

    /// How many Pods fit: all but the network, the gateway and IPv4's broadcast address.
    pub fn capacity(self) -> u128 {
        let last = u128::MAX >> (128 - (self.0.max_prefix_len() - self.0.prefix_len()));
        match self.family() {
            Family::V4 => last - 2,
            Family::V6 => last - 1,
        }
    }

    /// The address of the Pod with this index. Indexes wrap around at [`Self::capacity`].
    pub fn pod_address(self, index: u128) -> IpAddr {
        self.at(2 + index % self.capacity())
    }

    /// The inverse of [`Self::pod_address`], or `None` for an address that no Pod may have.
    pub fn pod_index(self, address: IpAddr) -> Option<u128> {
        if !self.0.contains(&address) {
            return None;
        }
        let index = (bits(address) - bits(self.0.addr())).checked_sub(2)?;
        (index < self.capacity()).then_some(index)
    }

    fn at(self, offset: u128) -> IpAddr {
        numeric::address(self.family(), bits(self.0.addr()) + offset)
    }
}

impl TryFrom<IpNet> for PodCidr {
    type Error = InvalidPodCidr;

    fn try_from(net: IpNet) -> Result<Self, Self::Error> {
        if net.prefix_len() == 0 {
            Err(InvalidPodCidr::Everything(net))
        } else if net.max_prefix_len() - net.prefix_len() < 2 {
            Err(InvalidPodCidr::TooSmall(net))
        } else {
            Ok(Self(net.trunc()))
        }
    }
}

impl FromStr for PodCidr {
    type Err = InvalidPodCidr;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<IpNet>()
            .map_err(|_| InvalidPodCidr::Malformed(text.to_owned()))?
            .try_into()
    }
}

impl fmt::Display for PodCidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cidr(text: &str) -> PodCidr {
        text.parse().unwrap()
    }

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn pods_get_neither_the_network_the_gateway_nor_the_broadcast_address() {
        let range = cidr("10.244.1.16/28");
        assert_eq!(range.gateway(), ip("10.244.1.17"));
        assert_eq!(range.capacity(), 13);
        assert_eq!(range.pod_address(0), ip("10.244.1.18"));
        assert_eq!(range.pod_address(12), ip("10.244.1.30"));
        assert_eq!(range.pod_address(13), ip("10.244.1.18"));
        for other in [
            "10.244.1.16",
            "10.244.1.17",
            "10.244.1.31",
            "10.244.1.32",
            "::2",
        ] {
            assert_eq!(range.pod_index(ip(other)), None, "{other}");
        }
        assert_eq!(range.pod_index(ip("10.244.1.30")), Some(12));
    }

    #[test]
    fn ipv6_has_no_broadcast_address() {
        let range = cidr("fd00:1::/126");
        assert_eq!(range.capacity(), 2);
        assert_eq!(range.pod_address(1), ip("fd00:1::3"));
        assert_eq!(cidr("fd00:1::/64").capacity(), (1 << 64) - 2);
    }

    #[test]
    fn a_range_that_cannot_serve_pods_is_refused() {
        for text in ["10.0.0.0/31", "fd00::/127", "0.0.0.0/0", "::/0", "10.0.0.0"] {
            assert!(text.parse::<PodCidr>().is_err(), "{text}");
        }
    }

    #[test]
    fn dual_stack_keeps_the_first_of_each_family() {
        let both: DualStack<IpAddr> = ["fd00::1", "10.0.0.1", "10.0.0.2"]
            .map(ip)
            .into_iter()
            .collect();
        assert_eq!(both.to_string(), "10.0.0.1,fd00::1");
    }
}
