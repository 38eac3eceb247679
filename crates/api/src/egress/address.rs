//! The addresses that a packet can leave the cluster from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::project::field::{Field, quoted};

const fn v4(first: Ipv4Addr, prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(first), prefix)
}

const fn v6(first: Ipv6Addr, prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(first), prefix)
}

#[rustfmt::skip]
const NO_SOURCE: [(IpNet, &str); 10] = [
    (v4(Ipv4Addr::UNSPECIFIED, 32), "the unspecified address"),
    (v4(Ipv4Addr::new(127, 0, 0, 0), 8), "a loopback address"),
    (v4(Ipv4Addr::new(169, 254, 0, 0), 16), "a link-local address"),
    (v4(Ipv4Addr::new(224, 0, 0, 0), 4), "a multicast address"),
    (v4(Ipv4Addr::BROADCAST, 32), "the broadcast address"),
    (v6(Ipv6Addr::UNSPECIFIED, 128), "the unspecified address"),
    (v6(Ipv6Addr::LOCALHOST, 128), "a loopback address"),
    (v6(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(), 96), "an IPv4-mapped address"),
    (v6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10), "a link-local address"),
    (v6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0), 8), "a multicast address"),
];

pub fn parse(text: &str, field: Field) -> Option<IpAddr> {
    text.parse().ok().or_else(|| {
        field.refuse(format!(
            "{} is not an IP address: write one such as 192.0.2.10 or 2001:db8::10",
            quoted(text)
        ))
    })
}

pub fn source(text: &str, field: Field) -> Option<IpAddr> {
    parse(text, field).filter(|address| are_sources(*address, *address, field))
}

/// Whether all from `first` to `last` are. It reports the lowest that is not.
pub fn are_sources(first: IpAddr, last: IpAddr, field: Field) -> bool {
    let mut blocks = NO_SOURCE.iter();
    let found = blocks.find(|(net, _)| net.network() <= last && first <= net.broadcast());
    if let Some((net, what)) = found {
        field.report(format!(
            "{} is {what}, which cannot be a source: use addresses that the Nodes' network routes",
            first.max(net.network())
        ));
    }
    found.is_none()
}
