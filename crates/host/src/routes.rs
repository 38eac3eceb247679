//! Which routes Seine wants in the Node's main table, and how it knows its own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use seine_model::{Family, NodeNetwork, Peer, PodCidr};

use crate::Error;
use crate::netlink::{NextHop, Route, Rtnetlink};

/// Marks our routes and pool addresses. No routing daemon has registered this number.
pub const PROTOCOL: u8 = 94;

const NEXT_HOP_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 94, 1);
const NEXT_HOP_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0x5e, 1);

pub fn installed(netlink: &mut Rtnetlink) -> Result<Vec<Route>, Error> {
    let mut routes = netlink.routes(Family::V4, Some(PROTOCOL))?;
    routes.extend(netlink.routes(Family::V6, Some(PROTOCOL))?);
    routes.retain(|route| route.table == libc::RT_TABLE_MAIN);
    Ok(routes)
}

/// Names our route to `cidr`, wherever it leads.
pub fn to(cidr: PodCidr) -> Route {
    Route::new(cidr.net(), NextHop::Other, PROTOCOL)
}

/// Nothing holds the next hop, and the gateway never asks for it. It is there so that all Pods
/// share one neighbour entry, and so that none counts as a neighbour to send redirects to.
pub fn through_gateway(cidr: PodCidr, gateway: u32, source: IpAddr) -> Route {
    let next_hop = match cidr.family() {
        Family::V4 => NEXT_HOP_V4.into(),
        Family::V6 => NEXT_HOP_V6.into(),
    };
    Route {
        next_hop: NextHop::Via(next_hop, gateway),
        source: Some(source),
        ..to(cidr)
    }
}

/// The route that a Peer row needs, if any.
pub fn for_peer(
    netlink: &mut Rtnetlink,
    node: &NodeNetwork,
    gateway: u32,
    cidr: PodCidr,
    peer: Peer,
) -> Result<Option<Route>, Error> {
    let Some(local) = node.pod_cidrs.get(cidr.family()) else {
        return Ok(None);
    };
    if node.tunnel.is_some() {
        return Ok(Some(through_gateway(cidr, gateway, local.gateway())));
    }
    if Family::of(peer.address) != cidr.family() {
        return Ok(None);
    }
    Ok(match netlink.next_hop(peer.address)? {
        NextHop::Direct(link) => Some(Route {
            next_hop: NextHop::Via(peer.address, link),
            ..to(cidr)
        }),
        // Beyond a router, the underlay has to know the way to the Pods.
        _ => None,
    })
}
