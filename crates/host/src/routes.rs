//! Which routes Seine wants in the Node's main table, and how it knows its own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use seine_model::wiring::{ALIASES_V4, ALIASES_V6};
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

/// Holds the aliases and the turnaround address, which lies in the half before them.
pub fn internal_range(family: Family) -> IpNet {
    let aliases: IpNet = match family {
        Family::V4 => ALIASES_V4.into(),
        Family::V6 => ALIASES_V6.into(),
    };
    IpNet::new_assert(aliases.addr(), aliases.prefix_len() - 1).trunc()
}

/// Names our route to `cidr`, wherever it leads.
pub fn to(cidr: PodCidr) -> Route {
    Route::new(cidr.net(), NextHop::Other, PROTOCOL)
}

/// Nothing holds the next hop, and the gateway never asks for it. It is there so that all Pods
/// share one neighbour entry, and so that none counts as a neighbour to send redirects to.
pub fn through_gateway(destination: IpNet, gateway: u32, source: IpAddr) -> Route {
    let next_hop = match Family::of(destination.addr()) {
        Family::V4 => NEXT_HOP_V4.into(),
        Family::V6 => NEXT_HOP_V6.into(),
    };
    Route {
        source: Some(source),
        ..Route::new(destination, NextHop::Via(next_hop, gateway), PROTOCOL)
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
        return Ok(Some(through_gateway(cidr.net(), gateway, local.gateway())));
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

#[cfg(test)]
mod tests {
    use seine_model::wiring::{TURNAROUND_V4, TURNAROUND_V6};

    use super::*;

    #[test]
    fn the_internal_range_holds_the_aliases_and_the_turnaround_address() {
        let [v4, v6] = Family::ALL.map(internal_range);
        assert!(v4.contains(&IpNet::from(ALIASES_V4)) && v4.contains(&IpAddr::from(TURNAROUND_V4)));
        assert!(v6.contains(&IpNet::from(ALIASES_V6)) && v6.contains(&IpAddr::from(TURNAROUND_V6)));
    }
}
