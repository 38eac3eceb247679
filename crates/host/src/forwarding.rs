//! Turns IP forwarding on, without costing the Node its advertised IPv6 routes.

use std::collections::BTreeSet;

use netlink_packet_route::address::AddressFlags;
use netlink_packet_route::route::RouteProtocol;
use seine_model::{Family, NodeNetwork};

use crate::Error;
use crate::egress::is_pool_address;
use crate::mode::Mode;
use crate::netlink::Rtnetlink;
use crate::sysctl::Sysctl;

pub fn ensure(netlink: &mut Rtnetlink, mode: Mode, node: &NodeNetwork) -> Result<(), Error> {
    for family in node.pod_cidrs.iter().map(|cidr| cidr.family()) {
        let all = Sysctl::of(family, "all", "forwarding");
        if family == Family::V6 && !all.is(1)? {
            keep_router_advertisements(netlink, mode)?;
        }
        all.ensure(mode, 1)?;
        Sysctl::of(family, node.gateway.as_str(), "forwarding").ensure(mode, 1)?;
    }
    Ok(())
}

/// With `accept_ra=1`, forwarding makes a link drop its advertised routes and ignore new ones.
fn keep_router_advertisements(netlink: &mut Rtnetlink, mode: Mode) -> Result<(), Error> {
    let routes = netlink.routes(Family::V6, Some(RouteProtocol::Ra.into()))?;
    let mut advertised: BTreeSet<u32> = routes.iter().filter_map(|r| r.next_hop.link()).collect();
    let expiring = netlink.addresses(None)?.into_iter().filter(|address| {
        address.net.addr().is_ipv6()
            && !address.flags.contains(AddressFlags::Permanent)
            && !is_pool_address(address)
    });
    advertised.extend(expiring.map(|address| address.link));

    for index in advertised {
        let Some(link) = netlink.link_at(index)? else {
            continue;
        };
        let accept = Sysctl::of(Family::V6, &link.name, "accept_ra");
        if accept.is(1)? {
            accept.ensure(mode, 2)?;
        }
    }
    Ok(())
}
