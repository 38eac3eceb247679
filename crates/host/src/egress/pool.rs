//! Pool addresses as the kernel holds them: their form, their lifetimes, and how Seine knows its own.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use netlink_packet_route::address::AddressFlags;

use crate::netlink::{Address, Lifetime, Rtnetlink};
use crate::routes;

pub fn is_pool_address(address: &Address) -> bool {
    address.protocol == routes::PROTOCOL
}

/// `None` once less is left than the kernel can be asked for.
pub fn lifetime(until: Option<Instant>, now: Instant) -> Option<Lifetime> {
    let Some(until) = until else {
        return Some(Lifetime::Forever);
    };
    let seconds = until.saturating_duration_since(now).as_secs();
    (seconds > 0).then(|| Lifetime::Seconds(seconds.try_into().unwrap_or(u32::MAX)))
}

/// The earliest time at which an address that was read with this lifetime lapses.
pub fn lapses(lifetime: Lifetime, read_at: Instant) -> Option<Instant> {
    match lifetime {
        Lifetime::Seconds(seconds) => {
            Some(read_at + Duration::from_secs(seconds.saturating_sub(1).into()))
        }
        Lifetime::Forever => None,
    }
}

/// Whether what was read is what a write would give, but for the rounding of each.
pub fn lasts_as_wanted(found: Lifetime, wanted: Lifetime) -> bool {
    match (found, wanted) {
        (Lifetime::Seconds(found), Lifetime::Seconds(wanted)) => found.abs_diff(wanted) <= 2,
        _ => found == wanted,
    }
}

/// The Node must not choose it as a source. IPv6 avoids what is deprecated; IPv4 takes an address
/// whose subnet has the next hop, or else the link's first.
pub fn address(link: u32, ip: IpAddr, lifetime: Lifetime) -> Address {
    let mut address = Address::new(link, ip.into());
    if ip.is_ipv6() {
        address.flags |= AddressFlags::Deprecated | AddressFlags::Noprefixroute;
    }
    Address {
        protocol: routes::PROTOCOL,
        lifetime,
        ..address
    }
}

/// The pool addresses of the links that one batch of renewals asks about, each link read once.
#[derive(Default)]
pub struct Present(BTreeMap<u32, BTreeSet<IpAddr>>);

impl Present {
    /// False also if the link cannot be read.
    pub fn has(&mut self, netlink: &mut Rtnetlink, link: u32, ip: IpAddr) -> bool {
        let read = || {
            let listing = Listing(netlink.addresses(Some(link)).unwrap_or_default());
            listing.pool_addresses().map(|a| a.net.addr()).collect()
        };
        self.0.entry(link).or_insert_with(read).contains(&ip)
    }
}

/// The addresses of all links, in the kernel's order.
pub struct Listing(pub Vec<Address>);

impl Listing {
    pub fn pool_addresses(&self) -> impl Iterator<Item = &Address> {
        self.0.iter().filter(|address| is_pool_address(address))
    }

    pub fn ours(&self, ip: IpAddr) -> impl Iterator<Item = &Address> {
        self.pool_addresses().filter(move |a| a.net.addr() == ip)
    }

    pub fn foreign(&self, ip: IpAddr) -> Option<&Address> {
        self.0
            .iter()
            .find(|a| a.net.addr() == ip && !is_pool_address(a))
    }

    /// Whether a pool address is on `link`, and behind the link's own IPv4 address. That one moves
    /// to the end of the list whenever it is added again, as a DHCP client may do.
    pub fn is_in_place(&self, address: &Address, link: u32) -> bool {
        let rival = |a: &Address| {
            a.link == link && a.global && a.net.addr().is_ipv4() && !is_pool_address(a)
        };
        let ahead = || {
            let position = self.0.iter().position(|a| a == address);
            position < self.0.iter().position(rival)
        };
        address.link == link && (address.net.addr().is_ipv6() || !ahead())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lifetime_is_rounded_down_and_never_zero() {
        let now = Instant::now();
        let after = |millis| lifetime(Some(now + Duration::from_millis(millis)), now);
        assert_eq!(after(29_999), Some(Lifetime::Seconds(29)));
        assert_eq!(after(1_000), Some(Lifetime::Seconds(1)));
        assert_eq!(after(999), None);
        assert_eq!(lifetime(Some(now), now + Duration::from_secs(5)), None);
        assert_eq!(lifetime(None, now), Some(Lifetime::Forever));
    }
}
