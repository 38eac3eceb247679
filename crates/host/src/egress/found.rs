//! What an earlier agent left of Egress in the kernel.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use seine_model::{EgressMark, InterfaceName};

use super::pool::{self, Listing};
use crate::Error;
use crate::firewall::{Nftables, read_egress};
use crate::netlink::Rtnetlink;

/// Has a mark, a lease or both. With a mark alone it is static, or a pool address that has lapsed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FoundEgressIp {
    pub mark: Option<EgressMark>,
    pub pool: Option<FoundLease>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoundLease {
    pub interface: InterfaceName,
    /// Up to a second before the kernel's own deadline, never after it. `None` is for ever.
    pub until: Option<Instant>,
}

pub fn find(
    netlink: &mut Rtnetlink,
    nftables: &mut Nftables,
) -> Result<Option<BTreeMap<IpAddr, FoundEgressIp>>, Error> {
    let Some(entries) = read_egress(nftables)? else {
        return Ok(None);
    };
    let mut found = BTreeMap::<_, FoundEgressIp>::new();
    for (address, entry) in entries {
        if let Some(mark) = entry.mark() {
            found.entry(address).or_default().mark = Some(mark);
        }
    }
    let now = Instant::now();
    for address in Listing(netlink.addresses(None)?).pool_addresses() {
        let link = netlink.link_at(address.link)?;
        if let Some(interface) = link.and_then(|link| link.name.parse().ok()) {
            let until = pool::lapses(address.lifetime, now);
            found.entry(address.net.addr()).or_default().pool =
                Some(FoundLease { interface, until });
        }
    }
    Ok(Some(found))
}
