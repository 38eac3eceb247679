//! The addresses under which the host hands Service traffic to the datapath.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::wiring::{ALIASES_V4, ALIASES_V6};
use crate::{Family, Frontend};

const PORT_BITS: u32 = 15;
const FIRST_PORT: u16 = 1 << PORT_BITS;

/// Stands for one [`Frontend`] between a Node's stack and its switch, and nowhere else.
///
/// A frontend's own address will not do. It may be one of the Node's, whose packets cannot be routed
/// away; a route would take all its ports; and kube-proxy rejects a ClusterIP that it has not
/// translated itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Alias(u32);

impl Alias {
    pub const COUNT: u32 = 1 << (32 - ALIASES_V4.prefix_len() as u32 + PORT_BITS);

    /// The first to try for a frontend. It depends on nothing else, so that an agent which finds no
    /// record of the aliases in use still gives nearly all frontends the same ones.
    pub fn preferred(frontend: Frontend) -> Self {
        let address = match frontend.address.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let [high, low] = frontend.address.port().to_be_bytes();
        let rest = [high, low, frontend.protocol.number()];
        // FNV-1a, as the standard hasher may change between releases.
        let bytes = address.octets().into_iter().chain(rest);
        let hash = bytes.fold(0x811c_9dc5_u32, |hash, byte| {
            (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
        });
        Self((hash ^ (hash / Self::COUNT)) % Self::COUNT)
    }

    /// The one to try if this is taken. It comes round after [`Self::COUNT`] steps.
    pub fn next(self) -> Self {
        Self((self.0 + 1) % Self::COUNT)
    }

    pub fn address(self, family: Family) -> SocketAddr {
        let host = self.0 >> PORT_BITS;
        let ip: IpAddr = match family {
            Family::V4 => Ipv4Addr::from_bits(ALIASES_V4.addr().to_bits() + host).into(),
            Family::V6 => {
                Ipv6Addr::from_bits(ALIASES_V6.addr().to_bits() + u128::from(host)).into()
            }
        };
        SocketAddr::new(ip, FIRST_PORT | self.0 as u16)
    }

    /// The inverse of [`Self::address`].
    pub fn at(address: SocketAddr) -> Option<Self> {
        let host = match address.ip() {
            IpAddr::V4(ip) if ALIASES_V4.contains(&ip) => {
                ip.to_bits() - ALIASES_V4.addr().to_bits()
            }
            IpAddr::V6(ip) if ALIASES_V6.contains(&ip) => {
                (ip.to_bits() - ALIASES_V6.addr().to_bits()) as u32
            }
            _ => return None,
        };
        let port = address.port().checked_sub(FIRST_PORT)?;
        Some(Self(host << PORT_BITS | u32::from(port)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::Protocol;

    #[test]
    fn every_alias_is_read_back_from_its_address_and_the_last_leads_to_the_first() {
        let mut alias = Alias(0);
        for _ in 0..Alias::COUNT {
            for family in Family::ALL {
                assert_eq!(Alias::at(alias.address(family)), Some(alias));
            }
            alias = alias.next();
        }
        assert_eq!(alias, Alias(0));
        for other in ["169.254.94.2:40000", "169.254.94.16:80", "[::]:40000"] {
            assert_eq!(Alias::at(other.parse().unwrap()), None, "{other}");
        }
    }

    #[test]
    fn neighbouring_frontends_seldom_prefer_the_same_alias() {
        let frontend = |number: u32| Frontend {
            address: (Ipv4Addr::from_bits(0x0a60_0000 + number), 80).into(),
            protocol: Protocol::Tcp,
        };
        let aliases = BTreeSet::from_iter((0..10_000).map(frontend).map(Alias::preferred));
        assert!(aliases.len() > 9_800, "{}", aliases.len());
    }
}
