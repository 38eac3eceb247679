//! Egress IP rows: their elements in the firewall, pool addresses, and tracked connections.
//!
//! A pool address is on its link only while the firewall translates to it, and when it arrives no
//! connection of an earlier holding is left.

mod connections;
mod found;
mod plan;
mod pool;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Instant;

use netlink_packet_route::link::LinkFlags;
use seine_model::{DesiredState, EgressMark, WriteError};

pub use found::{FoundEgressIp, FoundLease, find};
pub use pool::is_pool_address;

use self::plan::{Place, Plan};
use self::pool::{Listing, Present};
use crate::error::Context;
use crate::firewall::{Entries, Entry, Table};
use crate::netlink::{Address, Rtnetlink};
use crate::{Error, links};

#[derive(Debug, Default)]
pub struct Egress {
    leases: BTreeMap<IpAddr, Lease>,
    /// No connection of a former holding is tracked. Unknown at first: an agent can die at any time.
    swept: bool,
}

/// A pool address as this process last wrote it.
#[derive(Debug)]
struct Lease {
    interface: String,
    link: u32,
    until: Option<Instant>,
    /// A resync found the kernel different, so a renewal must look before it writes.
    doubted: bool,
}

impl Lease {
    /// If so, no other Node can have had the address since it was written.
    fn runs(&self) -> bool {
        pool::lifetime(self.until, Instant::now()).is_some()
    }
}

impl Egress {
    /// Returns the rows that failed.
    pub fn apply(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
        rows: &[IpAddr],
    ) -> BTreeMap<IpAddr, WriteError> {
        let mut rows = rows.to_vec();
        let mut present = Present::default();
        rows.retain(|address| {
            self.renew(netlink, table, &mut present, state, *address)
                .is_none()
        });
        if rows.is_empty() {
            return BTreeMap::new();
        }
        match self.write(netlink, table, state, &rows) {
            Ok(errors) => errors
                .into_iter()
                .map(|(row, error)| (row, error.into()))
                .collect(),
            Err(error) => rows.into_iter().map(|row| (row, (&error).into())).collect(),
        }
    }

    /// Writes a row whose lifetime is all that has changed. `None` if there is more to do.
    fn renew(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        present: &mut Present,
        state: &DesiredState,
        address: IpAddr,
    ) -> Option<()> {
        let row = plan::row(state, address)?;
        let (interface, until) = plan::lease(row)?;
        let lease = self.leases.get_mut(&address)?;
        let same = lease.interface == interface.as_str()
            && table.egress().ok()?.get(&address) == Some(&plan::entry(row));
        // Someone may have put their own address in its place, and a write would make that ours.
        if !same || lease.doubted || !lease.runs() || !present.has(netlink, lease.link, address) {
            return None;
        }
        let lifetime = pool::lifetime(until, Instant::now())?;
        netlink
            .replace_address(&pool::address(lease.link, address, lifetime))
            .ok()?;
        lease.until = until;
        Some(())
    }

    /// Returns the rows that failed, or an error that fails them all.
    fn write(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
        rows: &[IpAddr],
    ) -> Result<BTreeMap<IpAddr, Error>, Error> {
        let listing = Listing(netlink.addresses(None)?);
        let before = table.egress()?.clone();
        let Plan {
            entries,
            mut places,
            refused: mut errors,
        } = Plan::new(netlink, &listing, &before, state, rows.iter().copied())?;
        let now = Instant::now();
        places.retain(|_, place| pool::lifetime(place.until, now).is_some());

        let (mut staying, mut fresh) = (BTreeSet::new(), BTreeMap::new());
        for (&address, entry) in &entries {
            let place = places.get(&address);
            let mut unbroken = self
                .leases
                .remove(&address)
                .is_some_and(|lease| lease.runs());
            for found in listing.ours(address) {
                unbroken = true;
                if place.is_some_and(|place| listing.is_in_place(found, place.link.index)) {
                    staying.insert(address);
                } else {
                    netlink.delete_address(found)?;
                }
            }
            if place.is_some() && !unbroken {
                fresh.extend(entry.and_then(Entry::mark).map(|mark| (mark, address)));
            }
        }

        if entries.values().any(Option::is_some) && !table.has_egress_rules()? {
            return Err(Error::NoEgressRules);
        }
        // A takeover waits for the walk only if its mark or its address may have a past here.
        let has_past = |(mark, address)| {
            !self.swept
                || mark_of(&before, address).is_some()
                || before
                    .values()
                    .any(|entry| entry.mark().as_ref() == Some(mark))
        };
        let sweep_first = fresh.iter().any(has_past);
        self.swept &= entries.iter().all(|(address, entry)| {
            mark_of(&before, address).is_none_or(|old| entry.and_then(Entry::mark) == Some(old))
        });
        table.write_egress(&entries)?;
        if sweep_first {
            self.swept = connections::sweep(table.egress()?, &fresh.into_keys().collect());
        }

        let mut added = Vec::new();
        for (&address, place) in &places {
            match self.put(netlink, address, place, staying.contains(&address)) {
                Ok(written) => added.extend(written.filter(|_| has_carrier(place))),
                Err(error) => errors.extend([(address, error)]),
            }
        }
        // The caller announces them next.
        for address in added {
            let waited = links::wait_until_local(netlink, &address);
            errors.extend(waited.err().map(|error| (address.net.addr(), error)));
        }

        if !self.swept && !sweep_first {
            self.swept = connections::sweep(table.egress()?, &BTreeSet::new());
        }
        Ok(errors)
    }

    /// Returns the address, unless its time ran out while the firewall was written.
    fn put(
        &mut self,
        netlink: &mut Rtnetlink,
        ip: IpAddr,
        Place { link, until }: &Place,
        is_there: bool,
    ) -> Result<Option<Address>, Error> {
        let Some(lifetime) = pool::lifetime(*until, Instant::now()) else {
            return Ok(None);
        };
        let address = pool::address(link.index, ip, lifetime);
        let written = match is_there {
            true => netlink.replace_address(&address),
            false => netlink.add_address(&address),
        };
        written.to(format_args!("add address {ip} to {}", link.name))?;
        let lease = Lease {
            interface: link.name.clone(),
            link: link.index,
            until: *until,
            doubted: false,
        };
        self.leases.insert(ip, lease);
        Ok(Some(address))
    }

    pub fn resync(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
    ) -> Result<BTreeSet<IpAddr>, Error> {
        let believed = table.egress()?.clone();
        if believed.values().any(|entry| entry.mark().is_some()) {
            connections::free_stuck(table);
        }
        let written = table.resync_egress()?;
        let listing = Listing(netlink.addresses(None)?);
        let now = Instant::now();
        self.swept &= believed == *written;

        let mut dirty: BTreeSet<_> = listing.pool_addresses().map(|a| a.net.addr()).collect();
        dirty.extend(state.egress_ips.keys().chain(written.keys()));
        let plan = Plan::new(netlink, &listing, written, state, dirty.iter().copied())?;
        dirty.retain(|address| {
            let place = plan.places.get(address);
            let wanted = place.and_then(|p| Some((p.link.index, pool::lifetime(p.until, now)?)));
            let in_order = match (Vec::from_iter(listing.ours(*address)).as_slice(), wanted) {
                ([], None) => true,
                ([found], Some((link, lifetime))) => {
                    listing.is_in_place(found, link)
                        && pool::lasts_as_wanted(found.lifetime, lifetime)
                }
                _ => false,
            };
            !in_order
                || plan.refused.contains_key(address)
                || plan.entries[address].as_ref() != written.get(address)
        });
        for (address, lease) in &mut self.leases {
            lease.doubted |= dirty.contains(address);
        }

        // Done now, it will not delay a takeover. With dirty rows, the sets are not yet the truth.
        let on = state
            .node
            .as_ref()
            .is_some_and(|node| node.egress.is_some());
        if on && !self.swept && dirty.is_empty() {
            self.swept = connections::sweep(written, &BTreeSet::new());
        }
        Ok(dirty)
    }

    pub fn remove_addresses(&mut self, netlink: &mut Rtnetlink) -> Result<(), Error> {
        self.leases.clear();
        let listing = Listing(netlink.addresses(None)?);
        listing
            .pool_addresses()
            .try_for_each(|address| netlink.delete_address(address))
    }
}

fn mark_of(entries: &Entries, address: &IpAddr) -> Option<EgressMark> {
    entries.get(address)?.mark()
}

/// Without one, an IPv6 address may not come into use however long we wait.
fn has_carrier(place: &Place) -> bool {
    place
        .link
        .flags
        .contains(LinkFlags::Up | LinkFlags::LowerUp)
}
