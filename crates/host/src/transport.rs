//! Finds the link and addresses that carry traffic between Nodes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::address::AddressFlags;
use seine_model::wiring::GATEWAY_MAC;
use seine_model::{DualStack, Family, InterfaceName, Mtu, Transport, TransportSelector};

use crate::egress::is_pool_address;
use crate::netlink::{Address, Link, NextHop, Rtnetlink};
use crate::own_addresses::IPVS_LINK;
use crate::{Error, links};

/// A link that is not ours, and its usable addresses, the best first.
struct Candidate {
    link: Link,
    addresses: Vec<IpAddr>,
}

pub fn find(netlink: &mut Rtnetlink, selector: &TransportSelector) -> Result<Transport, Error> {
    let candidates = candidates(netlink)?;
    let (link, addresses) = match selector {
        TransportSelector::NodeAddresses(wanted) => {
            holding(&candidates, wanted).ok_or_else(|| {
                Error::NoTransport(format!(
                    "no link holds any of the Node's addresses [{wanted}]"
                ))
            })?
        }
        TransportSelector::Interface(name) => {
            let refused = |why| Error::NoTransport(format!("transportInterface {name} {why}"));
            let link = netlink.link(name.as_str())?;
            let link = link.ok_or_else(|| refused("does not exist"))?;
            let found = candidates.iter().find(|c| c.link.index == link.index);
            let found = found.ok_or_else(|| refused("has no usable address, or is Seine's own"))?;
            (&found.link, found.addresses.iter().copied().collect())
        }
        TransportSelector::Cidrs(cidrs) => within(&candidates, cidrs).ok_or_else(|| {
            let cidrs: Vec<_> = cidrs.iter().map(IpNet::to_string).collect();
            Error::NoTransport(format!(
                "no link has an address in transportInterfaceCIDRs [{}]",
                cidrs.join(",")
            ))
        })?,
    };
    let link = match link.is_loopback() {
        true => way_out(netlink, &candidates, &addresses)?.unwrap_or_else(|| link.clone()),
        false => link.clone(),
    };
    let unusable = |why: &dyn std::error::Error| {
        Error::NoTransport(format!("link {:?} cannot be used: {why}", link.name))
    };
    Ok(Transport {
        interface: link.name.parse().map_err(|error| unusable(&error))?,
        addresses,
        mtu: Mtu::try_from(link.mtu.min(u16::MAX.into())).map_err(|error| unusable(&error))?,
    })
}

/// Every address that could be chosen.
pub fn usable_addresses(netlink: &mut Rtnetlink) -> Result<BTreeSet<IpAddr>, Error> {
    let candidates = candidates(netlink)?.into_iter();
    Ok(candidates
        .flat_map(|candidate| candidate.addresses)
        .collect())
}

pub fn subnets(netlink: &mut Rtnetlink, interface: &InterfaceName) -> Result<Vec<IpNet>, Error> {
    let Some(link) = netlink.link(interface.as_str())? else {
        return Ok(Vec::new());
    };
    let mut addresses = netlink.addresses(Some(link.index))?;
    addresses.retain(|a| !a.is_link_local() && a.net.prefix_len() < a.net.max_prefix_len());
    let mut subnets: BTreeSet<_> = addresses.iter().map(|a| a.net.trunc()).collect();
    // DHCPv6 gives single addresses, and leaves it to a route to say who the neighbours are.
    for family in Family::ALL {
        let mut routes = netlink.routes(family, None)?;
        routes.retain(|route| {
            route.table == libc::RT_TABLE_MAIN
                && route.next_hop == NextHop::Direct(link.index)
                && !route.is_default()
                && !matches!(route.destination.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local())
        });
        subnets.extend(routes.iter().map(|route| route.destination));
    }
    Ok(subnets.into_iter().collect())
}

fn is_ours(link: &Link) -> bool {
    links::is_switch_side(&link.name) || link.mac == Some(GATEWAY_MAC)
}

/// In the order of their indexes, with those that are down last.
fn candidates(netlink: &mut Rtnetlink) -> Result<Vec<Candidate>, Error> {
    let mut addresses = netlink.addresses(None)?;
    addresses.retain(|address| {
        let unproven = AddressFlags::Tentative | AddressFlags::Dadfailed;
        !address.is_link_local()
            && !address.net.addr().is_loopback()
            && !address.flags.intersects(unproven)
            && !is_pool_address(address)
    });
    // Deprecated, temporary and single-host addresses tend to come and go.
    addresses.sort_by_key(|Address { net, flags, .. }| {
        (
            flags.contains(AddressFlags::Deprecated),
            flags.contains(AddressFlags::Secondary),
            net.prefix_len() == net.max_prefix_len(),
        )
    });
    let mut links = netlink.links()?;
    links.sort_by_key(|link| (!link.is_up(), link.index));
    links.retain(|link| !is_ours(link) && link.name != IPVS_LINK);
    let candidates = links.into_iter().map(|link| {
        let held = addresses
            .iter()
            .filter(|address| address.link == link.index);
        let addresses = held.map(|address| address.net.addr()).collect();
        Candidate { link, addresses }
    });
    Ok(candidates.filter(|c| !c.addresses.is_empty()).collect())
}

/// Of several links, the one with the smallest MTU: what fits that fits them all.
fn holding<'a>(
    candidates: &'a [Candidate],
    wanted: &DualStack<IpAddr>,
) -> Option<(&'a Link, DualStack<IpAddr>)> {
    let link = candidates
        .iter()
        .filter(|c| wanted.iter().any(|address| c.addresses.contains(&address)))
        .map(|c| &c.link)
        .min_by_key(|link| (!link.is_up(), link.is_loopback(), link.mtu))?;
    let held = |address: &IpAddr| candidates.iter().any(|c| c.addresses.contains(address));
    Some((link, wanted.iter().filter(held).collect()))
}

fn within<'a>(
    candidates: &'a [Candidate],
    cidrs: &[IpNet],
) -> Option<(&'a Link, DualStack<IpAddr>)> {
    candidates.iter().find_map(|candidate| {
        let addresses = candidate.addresses.iter().copied();
        let inside: DualStack<IpAddr> = addresses
            .filter(|address| cidrs.iter().any(|cidr| cidr.contains(address)))
            .collect();
        (!inside.is_empty()).then_some((&candidate.link, inside))
    })
}

/// For addresses on the loopback, whose MTU says nothing: the narrowest link with a default route,
/// or else the narrowest with an address.
fn way_out(
    netlink: &mut Rtnetlink,
    candidates: &[Candidate],
    addresses: &DualStack<IpAddr>,
) -> Result<Option<Link>, Error> {
    let mut links = Vec::new();
    for address in addresses.iter() {
        for route in netlink.routes(Family::of(address), None)? {
            if let Some(index) = route.next_hop.link()
                && route.is_default()
                && route.table == libc::RT_TABLE_MAIN
            {
                links.extend(netlink.link_at(index)?);
            }
        }
    }
    let usable = |link: &Link| link.is_up() && !link.is_loopback() && !is_ours(link);
    if !links.iter().any(usable) {
        links.extend(candidates.iter().map(|candidate| candidate.link.clone()));
    }
    Ok(links.into_iter().filter(usable).min_by_key(|link| link.mtu))
}
