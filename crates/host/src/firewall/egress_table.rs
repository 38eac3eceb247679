//! Keeps the Egress sets of the table `inet seine` as the rows want them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::egress_chains::NAT;
use super::egress_sets::{Change, Entries, Entry, Set, adopt, elements};
use super::egress_stuck::read_stuck;
use super::nftables::Nftables;
use super::script::Script;
use super::table::{SEINE, Table, commit};
use crate::Error;
use crate::netlink::TcpConnection;

#[derive(Debug)]
pub struct Record {
    entries: Entries,
    /// The sets are believed to hold the elements of `entries`, and no others.
    exact: bool,
}

/// `None` if there is no table.
pub fn read_egress(nftables: &mut Nftables) -> Result<Option<Entries>, Error> {
    Ok(read(nftables)?.map(|record| record.entries))
}

fn read(nftables: &mut Nftables) -> Result<Option<Record>, Error> {
    let (mut found, mut strays) = (BTreeSet::new(), false);
    for set in Set::ALL {
        for raw in nftables.elements(SEINE, set.name())? {
            let element = set.parse(&raw);
            strays |= element.is_none();
            found.extend(element);
        }
    }
    let entries = adopt(&found);
    let exact = !strays && elements(&entries) == found;
    // Last, so that a table that is deleted meanwhile does not pass for an empty one.
    Ok(nftables
        .has_table(SEINE)?
        .then_some(Record { entries, exact }))
}

impl Table {
    /// As last written or read.
    pub fn egress(&mut self) -> Result<&Entries, Error> {
        Ok(&self.record()?.entries)
    }

    pub fn has_egress_rules(&mut self) -> Result<bool, Error> {
        Ok(!self.nftables.rules(SEINE, Some(NAT))?.is_empty())
    }

    pub fn stuck_connections(&mut self) -> Result<Vec<TcpConnection>, Error> {
        read_stuck(&mut self.nftables)
    }

    /// Writes rows in one transaction, or in none if they change nothing.
    pub fn write_egress(&mut self, rows: &BTreeMap<IpAddr, Option<Entry>>) -> Result<(), Error> {
        let record = self.record()?;
        let mut entries = record.entries.clone();
        for (&address, entry) in rows {
            match entry {
                Some(entry) => entries.insert(address, *entry),
                None => entries.remove(&address),
            };
        }
        let (change, exact) = (Change::between(&record.entries, &entries), record.exact);
        if exact && change == Change::default() {
            return Ok(());
        }
        record.exact = false;
        match exact.then(|| self.commit_egress(Script::default(), &change)) {
            Some(Ok(())) => {}
            Some(Err(error @ Error::Stalled { .. })) => return Err(error),
            // The sets may not be as we left them.
            Some(Err(_)) | None => {
                let mut script = Script::default();
                script.flush_egress();
                self.commit_egress(script, &Change::between(&Entries::new(), &entries))?;
            }
        }
        self.egress = Some(Record {
            entries,
            exact: true,
        });
        Ok(())
    }

    /// Reads the sets afresh, completes the entries that they hold in part, and deletes elements
    /// that belong to none. If the table is gone the record stays, for the Node row to restore.
    pub fn resync_egress(&mut self) -> Result<&Entries, Error> {
        if let Some(record) = read(&mut self.nftables)? {
            self.egress = Some(record);
            self.write_egress(&BTreeMap::new())?;
        }
        self.egress()
    }

    /// Adds the recorded elements to a script that makes the table anew.
    pub(super) fn restore_egress(&mut self, script: &mut Script) -> Result<(), Error> {
        let change = Change::between(&Entries::new(), self.egress()?);
        script.change_egress(&change, self.nftables.generation()?);
        Ok(())
    }

    fn commit_egress(&mut self, mut script: Script, change: &Change) -> Result<(), Error> {
        script.change_egress(change, self.nftables.generation()?);
        commit(&script)
    }

    fn record(&mut self) -> Result<&mut Record, Error> {
        let record = match self.egress.take() {
            Some(record) => record,
            None => read(&mut self.nftables)?.unwrap_or(Record {
                entries: Entries::new(),
                exact: true,
            }),
        };
        Ok(self.egress.insert(record))
    }
}
