//! Which values differ from what they were at the last transaction.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem;

/// A value that changes and changes back leaves no trace, so neither does a profile that was tried
/// and did not fit.
pub struct Journal<K>(BTreeMap<K, u64>);

impl<K> Default for Journal<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Journal<K> {
    pub fn note(&mut self, key: K, old: u64, new: u64) {
        match self.0.entry(key) {
            Entry::Vacant(entry) if old != new => {
                entry.insert(old);
            }
            Entry::Occupied(entry) if *entry.get() == new => {
                entry.remove();
            }
            _ => {}
        }
    }

    pub fn take(&mut self) -> impl Iterator<Item = K> + use<K> {
        mem::take(&mut self.0).into_keys()
    }
}
