//! What Egress IP rows ask of the kernel, and which of them must be refused.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use nix::errno::Errno;
use seine_model::{DesiredState, EgressIp, InterfaceName, Tenure};

use super::pool::Listing;
use crate::Error;
use crate::firewall::{Entries, Entry, Holding};
use crate::netlink::{Link, Rtnetlink};

/// With Egress turned off, no row counts.
pub fn row(state: &DesiredState, address: IpAddr) -> Option<&EgressIp> {
    let off = state
        .node
        .as_ref()
        .is_some_and(|node| node.egress.is_none());
    state.egress_ips.get(&address).filter(|_| !off)
}

pub fn entry(row: &EgressIp) -> Entry {
    match row {
        EgressIp::Held { mark, tenure } => Entry::Held(Holding {
            mark: *mark,
            from_pool: *tenure != Tenure::Static,
        }),
        EgressIp::Elsewhere | EgressIp::Ownerless => Entry::Known,
    }
}

pub fn lease(row: &EgressIp) -> Option<(&InterfaceName, Option<Instant>)> {
    match row {
        EgressIp::Held {
            tenure: Tenure::Pool { interface, until },
            ..
        } => Some((interface, *until)),
        _ => None,
    }
}

pub struct Place {
    pub link: Link,
    pub until: Option<Instant>,
}

#[derive(Default)]
pub struct Plan {
    /// A refused row is planned as held elsewhere, so that nothing of its earlier value stays.
    pub entries: BTreeMap<IpAddr, Option<Entry>>,
    pub places: BTreeMap<IpAddr, Place>,
    pub refused: BTreeMap<IpAddr, Error>,
}

impl Plan {
    pub fn new(
        netlink: &mut Rtnetlink,
        listing: &Listing,
        written: &Entries,
        state: &DesiredState,
        rows: impl Iterator<Item = IpAddr>,
    ) -> Result<Self, Error> {
        let mut plan = Self::default();
        let mut links = BTreeMap::new();
        for address in rows {
            let row = row(state, address);
            plan.entries.insert(address, row.map(entry));
            let Some((interface, until)) = row.and_then(lease) else {
                continue;
            };
            let name = interface.as_str();
            if !links.contains_key(name) {
                links.insert(name, netlink.link(name)?);
            }
            if let Some(foreign) = listing.foreign(address) {
                let link = netlink.link_at(foreign.link)?;
                let link = link.map_or_else(|| "a link".into(), |link| link.name);
                plan.refuse(address, Error::AddressTaken { address, link });
            } else if let Some(link) = links[name].clone() {
                plan.places.insert(address, Place { link, until });
            } else {
                let action = format_args!("add address {address} to {name}");
                plan.refuse(address, Error::system(action, Errno::ENODEV.desc()));
            }
        }
        plan.refuse_shared_marks(written);
        Ok(plan)
    }

    /// A mark stays with the address that has it, unless this plan takes it from there.
    fn refuse_shared_marks(&mut self, written: &Entries) {
        let mut holders = BTreeMap::new();
        for (address, entry) in written {
            let planned = self.entries.get(address).copied().unwrap_or(Some(*entry));
            let kept = entry
                .mark()
                .filter(|mark| planned.and_then(Entry::mark) == Some(*mark));
            holders.extend(kept.map(|mark| (mark, *address)));
        }
        for (address, entry) in self.entries.clone() {
            if let Some(mark) = entry.and_then(Entry::mark) {
                let other = *holders.entry(mark).or_insert(address);
                if other != address {
                    self.refuse(address, Error::MarkTaken { mark, other });
                }
            }
        }
    }

    fn refuse(&mut self, address: IpAddr, why: Error) {
        self.entries.insert(address, Some(Entry::Known));
        self.places.remove(&address);
        self.refused.insert(address, why);
    }
}
