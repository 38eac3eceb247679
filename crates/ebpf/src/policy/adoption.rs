//! Takes over whatever the maps hold: another agent's policy, half a transaction, or drift.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::compiler::Changes;
use super::counters::Counters;
use super::digest::{ClassId, NONE, ProfileId, TableId};
use super::installed::Installed;
use super::key::Key;
use super::ports::Content;
use super::prefix::Prefix;
use super::store::{Snapshot, Store, Write};
use crate::Error;
use crate::map::Plain;
use crate::skeleton::types::port_key;

pub struct Found {
    installed: Installed,
    /// Any of these may be incomplete.
    tables: BTreeMap<TableId, Content>,
    /// Keys that no agent wrote.
    strays: Vec<port_key>,
}

impl From<Snapshot> for Found {
    fn from(snapshot: Snapshot) -> Self {
        let mut uncommitted = BTreeSet::new();
        let index = snapshot.index.into_iter().map(|(key, entry)| {
            let key = Key::from(key);
            if entry.revision <= snapshot.revision {
                return (key, entry.after);
            }
            uncommitted.insert(key);
            (key, entry.before)
        });
        let index = index.collect();

        let mut tables: BTreeMap<_, Content> = BTreeMap::new();
        let mut strays = Vec::new();
        for (key, entry) in snapshot.ports {
            match Prefix::decode(key) {
                Some((table, prefix)) => tables
                    .entry(table)
                    .or_insert_with(|| Content::with_capacity(1))
                    .push((prefix, entry)),
                None => strays.push(key),
            }
        }
        Self {
            installed: Installed {
                revision: snapshot.revision,
                index,
                uncommitted,
                counters: Counters::new(snapshot.counters),
            },
            tables,
            strays,
        }
    }
}

impl Found {
    /// The profiles that subjects have, each with the number of entries that it leads to.
    pub fn profiles(&self) -> HashMap<ProfileId, usize> {
        let mut profiles = HashMap::new();
        let mut members: HashMap<ClassId, usize> = HashMap::new();
        let mut pairs: HashMap<ProfileId, Vec<(ClassId, TableId)>> = HashMap::new();
        for (key, &value) in self.installed.index.iter().filter(|(_, it)| **it != NONE) {
            match key.as_pair() {
                Some((profile, class)) => pairs.entry(profile).or_default().push((class, value)),
                None if key.is_subject() => drop(profiles.insert(value, 0)),
                None => *members.entry(value).or_default() += 1,
            }
        }
        for (profile, size) in &mut profiles {
            let mut tables = Vec::new();
            for (class, table) in pairs.remove(profile).unwrap_or_default() {
                *size += 1 + members.get(&class).unwrap_or(&0);
                tables.push(table);
            }
            let mut seen = HashSet::new();
            while let Some(table) = tables.pop() {
                if let Some(content) = self.tables.get(&table)
                    && seen.insert(table)
                {
                    *size += content.len();
                    tables.extend(content.iter().map(|(_, entry)| entry.by_source));
                }
            }
        }
        profiles
    }

    /// Sets `entries` with one transaction, and leaves all else in force.
    pub fn amend(
        mut self,
        store: &mut impl Store,
        entries: impl Iterator<Item = (Key, u64)>,
    ) -> Result<(), Error> {
        let Installed {
            index, uncommitted, ..
        } = &self.installed;
        let in_force = |key: &Key| (*key, index.get(key).copied().unwrap_or(NONE));
        let mut wanted = BTreeMap::from_iter(uncommitted.iter().map(in_force));
        wanted.extend(entries);
        let changes = Changes {
            entries: wanted.into_iter().collect(),
            ..Changes::default()
        };
        self.installed.commit(store, changes)
    }

    /// Makes the maps hold `wanted` and nothing else, with one transaction.
    pub fn replace(
        mut self,
        store: &mut impl Store,
        mut wanted: Changes,
    ) -> Result<Installed, Error> {
        for (table, content) in &mut wanted.new_tables {
            let found = self.tables.remove(table).unwrap_or_default();
            let mut found = BTreeMap::from_iter(found);
            content.retain(|(prefix, entry)| {
                (found.remove(prefix)).is_none_or(|found| found.bytes() != entry.bytes())
            });
            self.strays
                .extend(found.into_keys().map(|prefix| prefix.key(*table)));
        }
        // First, because a table must be right before anything leads to it.
        for key in self.strays {
            store.write(Write::RemovePort(key))?;
        }
        let prefixes = |content: Content| content.iter().map(|(prefix, _)| *prefix).collect();
        wanted.old_tables = (self.tables.into_iter())
            .map(|(table, content)| (table, prefixes(content)))
            .collect();

        let mut installed = self.installed;
        let unwanted: Vec<_> = (installed.index.keys())
            .filter(|key| (wanted.entries.binary_search_by_key(key, |(key, _)| key)).is_err())
            .map(|key| (*key, NONE))
            .collect();
        wanted.entries.extend(unwanted);
        wanted.old_rules = installed.counters.other_than(&wanted.new_rules);
        installed.commit(store, wanted)?;
        Ok(installed)
    }
}
