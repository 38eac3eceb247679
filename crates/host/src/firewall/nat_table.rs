//! Keeps the sets of Services and of port mappings in the table `inet seine`.

use std::mem;

use super::nat_sets::{Change, Element, Elements, Group, Role, Set, digest};
use super::nftables::Nftables;
use super::script::Script;
use super::table::{SEINE, Table, commit};
use crate::Error;

/// What a group's sets should hold: what the first look found, and every change written since.
/// Damage is repaired from this, so repair needs no rows, and loses nothing while they are not in sync.
#[derive(Debug)]
pub struct Record {
    elements: Elements,
    digest: u32,
    /// The sets are believed to hold just that.
    exact: bool,
    /// A generation of nftables at which they were seen to.
    verified: Option<u32>,
    /// What commits have touched or tried to, until someone takes it.
    touched: Elements,
}

/// What some sets hold.
#[derive(Debug, Default)]
pub struct Found {
    pub elements: Elements,
    /// There are also elements that no row could have put there.
    pub strays: bool,
    /// A set is missing, as when the table is.
    pub incomplete: bool,
}

pub fn read_sets(nftables: &mut Nftables, roles: &[Role]) -> Result<Found, Error> {
    let mut found = Found::default();
    for set in Set::of(roles) {
        let elements = nftables.set(SEINE, &set.to_string())?;
        found.incomplete |= elements.is_none();
        for raw in elements.into_iter().flatten() {
            let element = set.parse(&raw);
            found.strays |= element.is_none();
            found.elements.extend(element);
        }
    }
    Ok(found)
}

/// As the last commit left it.
pub fn read_digest(nftables: &mut Nftables, group: Group) -> Result<u32, Error> {
    let elements = nftables.elements(SEINE, group.digest_set())?;
    let numbers = elements.iter().filter_map(|e| e.key.first_chunk().copied());
    Ok(numbers.map(u32::from_ne_bytes).fold(0, u32::wrapping_add))
}

impl Table {
    pub fn nat(&mut self, group: Group) -> Result<&Elements, Error> {
        Ok(&self.nat_record(group)?.elements)
    }

    /// In the order of [`Group::ALL`].
    pub fn nat_groups(&mut self) -> Result<[&Elements; 2], Error> {
        static NONE: Elements = Elements::new();
        for group in Group::ALL {
            self.nat_record(group)?;
        }
        let records = self.nat.each_ref();
        Ok(records.map(|record| record.as_ref().map_or(&NONE, |record| &record.elements)))
    }

    /// One transaction, or none if nothing changes.
    pub fn write_nat(&mut self, group: Group, change: Change) -> Result<(), Error> {
        let record = self.nat_record(group)?;
        if change.is_empty() {
            return match record.exact {
                true => Ok(()),
                false => self.repair_nat(group),
            };
        }
        let sum = record.digest.wrapping_add(digest(&change.added));
        let sum = sum.wrapping_sub(digest(&change.deleted));
        let exact = mem::take(&mut record.exact);
        let mut script = Script::default();
        script.change_nat(&change);
        match exact.then(|| self.commit_nat(group, script, &change, sum)) {
            Some(Ok(())) => {}
            Some(Err(error @ Error::Stalled { .. })) => return Err(error),
            // The sets may not be as we left them.
            Some(Err(_)) | None => {
                let mut wanted = self.nat(group)?.clone();
                change.apply_to(&mut wanted);
                let found = read_sets(&mut self.nftables, group.roles())?;
                self.overwrite_nat(group, found, &wanted)?;
            }
        }
        let record = self.nat_record(group)?;
        change.apply_to(&mut record.elements);
        (record.digest, record.exact) = (sum, true);
        Ok(())
    }

    /// Undoes what others did to the sets. If one is gone, it is for the Node row to restore.
    pub fn repair_nat(&mut self, group: Group) -> Result<(), Error> {
        let generation = Some(self.nftables.generation()?);
        let record = self.nat_record(group)?;
        if record.exact && record.verified == generation {
            return Ok(());
        }
        record.exact = false;
        let found = read_sets(&mut self.nftables, group.roles())?;
        if found.incomplete {
            return Ok(());
        }
        let stored = read_digest(&mut self.nftables, group)?;
        let record = self.nat_record(group)?;
        if found.strays || found.elements != record.elements || stored != record.digest {
            let wanted = record.elements.clone();
            self.overwrite_nat(group, found, &wanted)?;
        }
        let record = self.nat_record(group)?;
        (record.exact, record.verified) = (true, generation);
        Ok(())
    }

    /// The elements that were added or deleted since the last call, or may have been.
    pub fn take_touched(&mut self) -> Elements {
        let records = self.nat.iter_mut().flatten();
        records.flat_map(|r| mem::take(&mut r.touched)).collect()
    }

    /// Noted by the transactions that removed them, so that an agent's death cannot lose them.
    pub fn retired(&mut self) -> Result<Elements, Error> {
        Ok(read_sets(&mut self.nftables, &[Role::Retired])?.elements)
    }

    pub fn clear_retired(&mut self) -> Result<(), Error> {
        let mut script = Script::default();
        script.flush_nat(&[Role::Retired]);
        commit(&script)
    }

    /// Adds the recorded elements to a script that makes the table anew.
    pub(super) fn restore_nat(&mut self, script: &mut Script) -> Result<(), Error> {
        for group in Group::ALL {
            let record = self.nat_record(group)?;
            script.add_nat(&record.elements);
            script.set_digest(group, record.digest);
        }
        script.add_nat(&self.retired()?);
        Ok(())
    }

    fn overwrite_nat(
        &mut self,
        group: Group,
        found: Found,
        wanted: &Elements,
    ) -> Result<(), Error> {
        let change = Change::between(&found.elements, wanted);
        let mut script = Script::default();
        if found.strays {
            script.flush_nat(group.roles());
            script.add_nat(wanted);
        } else {
            script.change_nat(&change);
        }
        self.commit_nat(group, script, &change, digest(wanted))
    }

    /// `script` makes `change`.
    fn commit_nat(
        &mut self,
        group: Group,
        mut script: Script,
        change: &Change,
        digest: u32,
    ) -> Result<(), Error> {
        let touched = &mut self.nat_record(group)?.touched;
        touched.extend(change.deleted.iter().chain(&change.added));
        let retired = change.deleted.iter().copied().filter_map(Element::retired);
        script.add_nat(&retired.collect());
        script.set_digest(group, digest);
        commit(&script)
    }

    fn nat_record(&mut self, group: Group) -> Result<&mut Record, Error> {
        let record = match self.nat[group as usize].take() {
            Some(record) => record,
            None => {
                let found = read_sets(&mut self.nftables, group.roles())?;
                Record {
                    digest: digest(&found.elements),
                    elements: found.elements,
                    exact: !found.strays,
                    verified: None,
                    touched: Elements::new(),
                }
            }
        };
        Ok(self.nat[group as usize].insert(record))
    }
}
