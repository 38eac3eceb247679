//! One copy of the values that many Pods have in common.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use seine_model::policy::NamedPort;
use seine_policy::{Labels, Name};

/// A full pool starts afresh, so it keeps little alive. Replicas are listed side by side, and a
/// value that is forgotten costs only one more copy.
const CAPACITY: usize = 16_384;

thread_local! {
    static NAMES: RefCell<HashSet<Name>> = RefCell::default();
    static LABELS: RefCell<HashSet<Labels>> = RefCell::default();
    static PORTS: RefCell<HashSet<Arc<[NamedPort]>>> = RefCell::default();
}

fn share<K, T>(pool: &mut HashSet<T>, key: &K, make: impl FnOnce() -> T) -> T
where
    K: Hash + Eq + ?Sized,
    T: Hash + Eq + Clone + Borrow<K>,
{
    if let Some(known) = pool.get(key) {
        return known.clone();
    }
    if pool.len() >= CAPACITY {
        pool.clear();
    }
    let value = make();
    pool.insert(value.clone());
    value
}

pub fn name(text: &str) -> Name {
    NAMES.with_borrow_mut(|pool| share(pool, text, || text.into()))
}

pub fn labels(labels: &BTreeMap<String, String>) -> Labels {
    let labels = Labels::from_iter(labels.iter().map(|(key, value)| (name(key), name(value))));
    LABELS.with_borrow_mut(|pool| share(pool, &labels, || labels.clone()))
}

pub fn ports(ports: &[NamedPort]) -> Arc<[NamedPort]> {
    PORTS.with_borrow_mut(|pool| share(pool, ports, || ports.into()))
}
