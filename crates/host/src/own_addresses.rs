//! Which local addresses are the Node's own, to serve ports at.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::Family;

use crate::Error;
use crate::egress::is_pool_address;
use crate::netlink::Rtnetlink;

/// kube-proxy in IPVS mode makes every Service's address local, by putting it on this link.
pub const IPVS_LINK: &str = "kube-ipvs0";

/// Where the chain `port_mappings` applies.
pub struct OwnAddresses {
    assigned: BTreeSet<IpAddr>,
    /// Local by a route alone, as some clouds deliver a load balancer's address.
    routed: Vec<IpNet>,
}

impl OwnAddresses {
    pub fn read(netlink: &mut Rtnetlink) -> Result<Self, Error> {
        let mut routed = Vec::new();
        if netlink.link(IPVS_LINK)?.is_none() {
            for family in Family::ALL {
                routed.extend(netlink.local_ranges(family)?);
            }
            let addresses = netlink.addresses(None)?;
            let held = BTreeSet::from_iter(addresses.iter().map(|a| IpNet::from(a.net.addr())));
            routed.retain(|range| !held.contains(range));
        }
        let assigned = list(netlink)?;
        Ok(Self { assigned, routed })
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        address.is_loopback()
            || self.assigned.contains(&address)
            || self.routed.iter().any(|range| range.contains(&address))
    }
}

/// Not those of pools or of Services, and none that is link-local in IPv6.
fn list(netlink: &mut Rtnetlink) -> Result<BTreeSet<IpAddr>, Error> {
    let ipvs = netlink.link(IPVS_LINK)?.map(|link| link.index);
    let mut addresses = netlink.addresses(None)?;
    addresses.retain(|address| {
        let link_local = address.is_link_local() && address.net.addr().is_ipv6();
        Some(address.link) != ipvs && !is_pool_address(address) && !link_local
    });
    Ok(addresses.iter().map(|address| address.net.addr()).collect())
}

/// `None` where the routing table can tell, which needs no agent to follow a change.
pub fn beside_ipvs(netlink: &mut Rtnetlink) -> Result<Option<BTreeSet<IpAddr>>, Error> {
    netlink.link(IPVS_LINK)?.map(|_| list(netlink)).transpose()
}
