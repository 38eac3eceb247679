//! Peer rows: the route to another Node's Pods, and its elements in the firewall's sets.

use std::collections::{BTreeMap, BTreeSet};

use seine_model::{DesiredState, Family, NodeNetwork, Peer, PodCidr};

use crate::firewall::Table;
use crate::netlink::Rtnetlink;
use crate::{Error, routes};

/// Returns the rows that failed, or an error that fails them all.
pub fn apply(
    netlink: &mut Rtnetlink,
    table: &mut Table,
    state: &DesiredState,
    rows: &[PodCidr],
) -> Result<BTreeMap<PodCidr, Error>, Error> {
    let node = state.node.as_ref().ok_or(Error::NoNode)?;
    let mut errors = BTreeMap::new();
    // A refused row is written as absent, so that nothing of its earlier value stays.
    let mut wanted = BTreeMap::new();
    for &cidr in rows {
        let mut peer = state.peers.get(&cidr).copied();
        if let Some(Err(error)) = peer.map(|peer| admit(node, cidr, peer)) {
            errors.insert(cidr, error);
            peer = None;
        }
        wanted.insert(cidr, peer);
    }

    // A CIDR is in the set for as long as it has a route, so its traffic is never masqueraded.
    wanted.retain(|&cidr, peer| {
        if peer.is_some() || is_local(node, cidr) {
            return true;
        }
        let deleted = netlink.delete_route(&routes::to(cidr));
        deleted.map_err(|error| errors.insert(cidr, error)).is_ok()
    });
    for (cidr, other) in table.write_peers(&wanted)? {
        wanted.remove(&cidr);
        errors.insert(cidr, Error::Overlap { cidr, other });
    }

    let kept = wanted.iter().filter_map(|(c, peer)| Some((*c, (*peer)?)));
    if kept.clone().next().is_some() {
        let gateway = netlink.existing_link(node.gateway.as_str())?.index;
        for (cidr, peer) in kept {
            let written = match routes::for_peer(netlink, node, gateway, cidr, peer) {
                Ok(Some(route)) => netlink.replace_route(&route),
                Ok(None) => netlink.delete_route(&routes::to(cidr)),
                Err(error) => Err(error),
            };
            errors.extend(written.err().map(|error| (cidr, error)));
        }
    }
    Ok(errors)
}

pub fn resync(
    netlink: &mut Rtnetlink,
    table: &mut Table,
    state: &DesiredState,
) -> Result<BTreeSet<PodCidr>, Error> {
    let node = state.node.as_ref().ok_or(Error::NoNode)?;
    let mut dirty = table.resync_peers(&state.peers)?;

    let mut installed = BTreeMap::new();
    for route in routes::installed(netlink)? {
        match PodCidr::try_from(route.destination) {
            _ if Family::ALL
                .map(routes::internal_range)
                .contains(&route.destination) => {}
            Ok(cidr) if is_local(node, cidr) => {}
            Ok(cidr) if route.metric == routes::to(cidr).metric => {
                installed.insert(cidr, route);
            }
            _ => netlink.delete_route(&route)?,
        }
    }
    let gateway = netlink.existing_link(node.gateway.as_str())?.index;
    for (&cidr, &peer) in &state.peers {
        let found = installed.remove(&cidr);
        let wanted = admit(node, cidr, peer)
            .and_then(|()| routes::for_peer(netlink, node, gateway, cidr, peer));
        if !wanted.is_ok_and(|wanted| wanted == found) {
            dirty.insert(cidr);
        }
    }
    dirty.extend(installed.into_keys());
    Ok(dirty)
}

/// Refuses a row whose route would take the Node's own Pods, or its way to the peer.
pub fn admit(node: &NodeNetwork, cidr: PodCidr, peer: Peer) -> Result<(), Error> {
    if let Some(other) = node.pod_cidrs.iter().find(|local| local.overlaps(cidr)) {
        return Err(Error::Overlap { cidr, other });
    }
    let mut transport = node.transport.addresses.iter().chain([peer.address]);
    match transport.find(|address| cidr.net().contains(address)) {
        Some(address) => Err(Error::CoversTransport { cidr, address }),
        None => Ok(()),
    }
}

/// The route to a local CIDR belongs to the Node row.
fn is_local(node: &NodeNetwork, cidr: PodCidr) -> bool {
    node.pod_cidrs.get(cidr.family()) == Some(cidr)
}
