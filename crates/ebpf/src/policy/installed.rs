//! What the kernel is known to hold, and the transaction that changes it.
//!
//! Until the one write that commits, every lookup gives what it gave before, and from then on what
//! it will give afterwards. So a transaction may be cut short anywhere.

use std::collections::{BTreeMap, BTreeSet};

use super::compiler::Changes;
use super::counters::Counters;
use super::digest::NONE;
use super::key::Key;
use super::store::{Store, Write};
use crate::Error;
use crate::skeleton::types::policy_entry;

pub struct Installed {
    pub revision: u64,
    /// The value that holds at `revision`. A transaction that was cut short leaves some [`NONE`].
    pub index: BTreeMap<Key, u64>,
    /// Entries of a revision that was never committed. The next commit would put them in force.
    pub uncommitted: BTreeSet<Key>,
    pub counters: Counters,
}

struct Step {
    key: Key,
    before: u64,
    after: u64,
    is_removal: bool,
}

impl Installed {
    /// After an error this no longer describes the kernel.
    pub fn commit(&mut self, store: &mut impl Store, changes: Changes) -> Result<(), Error> {
        for (table, content) in changes.new_tables {
            for (prefix, entry) in content {
                store.write(Write::Port(prefix.key(table), entry))?;
            }
        }
        self.counters
            .add(store, &changes.new_rules, &changes.old_rules);

        let steps = self.advance(changes.entries);
        let revision = self.revision.saturating_add(1);
        for step in &steps {
            let entry = policy_entry {
                before: step.before,
                after: step.after,
                revision,
            };
            store.write(Write::Entry(step.key.into(), entry))?;
        }
        if !steps.is_empty() {
            store.write(Write::Commit(revision))?;
            self.revision = revision;
            self.uncommitted.clear();
        }

        for step in steps.iter().filter(|step| step.is_removal) {
            store.write(Write::RemoveEntry(step.key.into()))?;
        }
        for (table, prefixes) in changes.old_tables {
            for prefix in prefixes {
                store.write(Write::RemovePort(prefix.key(table)))?;
            }
        }
        self.counters.remove(store, &changes.old_rules)
    }

    /// Brings `index` to the new values, and returns the entries that differ.
    fn advance(&mut self, entries: Vec<(Key, u64)>) -> Vec<Step> {
        let step = |(key, after)| {
            let old = self.index.get(&key).copied();
            let new = (after != NONE).then_some(after);
            (old != new || self.uncommitted.contains(&key)).then(|| Step {
                key,
                before: old.unwrap_or_else(|| self.without(key)),
                after,
                is_removal: new.is_none(),
            })
        };
        let mut steps: Vec<_> = entries.into_iter().filter_map(step).collect();
        for step in &steps {
            match step.is_removal {
                true => self.index.remove(&step.key),
                false => self.index.insert(step.key, step.after),
            };
        }
        for step in steps.iter_mut().filter(|step| step.is_removal) {
            step.after = self.without(step.key);
        }
        steps
    }

    /// What a lookup gives where `key` has no entry. A block's entry hides those around it, so on
    /// the side of the commit where it should not exist, it must say what they say.
    fn without(&self, key: Key) -> u64 {
        let enclosing = key.is_block().then(|| key.enclosing(&self.index));
        enclosing.flatten().unwrap_or(NONE)
    }
}
