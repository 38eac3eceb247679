//! The containers that keep the index small: named rows with 32-bit keys, sets by key, and a pool.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use super::ordered::Ordered;

/// Hashing is much of the index's work, and this is several times as fast as the standard hasher.
pub type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
pub type HashSet<T> = std::collections::HashSet<T, foldhash::fast::RandomState>;

/// A row's place in a [`Table`]. It is used again once the row is removed, and depends on the
/// order of arrival, so it must not show in any result.
pub trait Key: Copy {
    fn at(place: usize) -> Self;
    fn place(self) -> usize;
}

macro_rules! keys {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u32);

        impl Key for $name {
            fn at(place: usize) -> Self {
                Self(place.try_into().expect("memory runs out before keys do"))
            }

            fn place(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

keys!(
    NamespaceKey,
    NodeKey,
    PodKey,
    SetKey,
    PeersKey,
    PolicyKey,
    FollowerKey
);

pub struct Table<N, K, V> {
    keys: HashMap<N, K>,
    rows: Vec<Option<(N, V)>>,
    free: Vec<K>,
}

const IN_USE: &str = "no key outlives its row";

impl<N: Clone + Eq + Hash, K: Key, V> Table<N, K, V> {
    pub fn key(&self, name: &N) -> Option<K> {
        self.keys.get(name).copied()
    }

    pub fn get(&self, name: &N) -> Option<&V> {
        Some(&self[self.key(name)?])
    }

    pub fn name(&self, key: K) -> &N {
        &self.rows[key.place()].as_ref().expect(IN_USE).0
    }

    /// In no particular order.
    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.keys.values().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn key_or_insert(&mut self, name: &N, row: impl FnOnce() -> V) -> K {
        *self.keys.entry(name.clone()).or_insert_with(|| {
            let key = self.free.pop().unwrap_or_else(|| {
                self.rows.push(None);
                K::at(self.rows.len() - 1)
            });
            self.rows[key.place()] = Some((name.clone(), row()));
            key
        })
    }

    pub fn remove(&mut self, key: K) -> V {
        let (name, row) = self.rows[key.place()].take().expect(IN_USE);
        self.keys.remove(&name);
        self.free.push(key);
        row
    }
}

impl<N, K: Key, V> Index<K> for Table<N, K, V> {
    type Output = V;

    fn index(&self, key: K) -> &V {
        &self.rows[key.place()].as_ref().expect(IN_USE).1
    }
}

impl<N, K: Key, V> IndexMut<K> for Table<N, K, V> {
    fn index_mut(&mut self, key: K) -> &mut V {
        &mut self.rows[key.place()].as_mut().expect(IN_USE).1
    }
}

impl<N, K, V> Default for Table<N, K, V> {
    fn default() -> Self {
        Self {
            keys: HashMap::default(),
            rows: Vec::new(),
            free: Vec::new(),
        }
    }
}

impl<N: fmt::Debug, K, V: fmt::Debug> fmt::Debug for Table<N, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.rows.iter().flatten()).finish()
    }
}

/// A set of values for each key. An empty one takes no room.
#[derive(Debug)]
pub struct Postings<K, V>(HashMap<K, Ordered<V>>);

impl<K: Eq + Hash, V: Ord + Clone> Postings<K, V> {
    /// In ascending order.
    pub fn get(&self, key: &K) -> impl Iterator<Item = V> + use<'_, K, V> {
        self.0.get(key).into_iter().flat_map(Ordered::iter).cloned()
    }

    pub fn contains(&self, key: &K, value: &V) -> bool {
        self.0.get(key).is_some_and(|values| values.contains(value))
    }

    pub fn count(&self, key: &K) -> usize {
        self.0.get(key).map_or(0, Ordered::len)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.0.entry(key).or_default().insert(value);
    }

    /// Whether it was there.
    pub fn remove(&mut self, key: &K, value: &V) -> bool {
        let Some(values) = self.0.get_mut(key) else {
            return false;
        };
        let removed = values.remove(value);
        if values.is_empty() {
            self.0.remove(key);
        }
        removed
    }
}

impl<K, V> Default for Postings<K, V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

/// [`Postings`] for the rows of a table, which need no hashing.
pub struct Links<K, V>(Vec<Ordered<V>>, PhantomData<K>);

impl<K: Key, V: Ord + Copy> Links<K, V> {
    /// In ascending order.
    pub fn get(&self, key: K) -> impl Iterator<Item = V> {
        self.0
            .get(key.place())
            .into_iter()
            .flat_map(Ordered::iter)
            .copied()
    }

    pub fn insert(&mut self, key: K, value: V) {
        if self.0.len() <= key.place() {
            self.0.resize_with(key.place() + 1, Ordered::default);
        }
        self.0[key.place()].insert(value);
    }

    /// Whether it was there.
    pub fn remove(&mut self, key: K, value: V) -> bool {
        let values = self.0.get_mut(key.place());
        values.is_some_and(|values| values.remove(&value))
    }
}

impl<K, V: Ord + fmt::Debug> fmt::Debug for Links<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_use = self
            .0
            .iter()
            .enumerate()
            .filter(|(_, values)| !values.is_empty());
        f.debug_map().entries(in_use).finish()
    }
}

impl<K, V> Default for Links<K, V> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

/// How often each value is in use. It keeps the first copy, for later users to share.
#[derive(Debug)]
pub struct Uses<T>(HashMap<T, u32>);

impl<T: Clone + Eq + Hash> Uses<T> {
    /// Whether this is the first use.
    pub fn add(&mut self, value: T) -> bool {
        let uses = self.0.entry(value).or_default();
        *uses += 1;
        *uses == 1
    }

    /// Adds a use, and makes `value` the copy that the others have.
    pub fn share(&mut self, value: &mut T) {
        let entry = self.0.entry(value.clone());
        *value = entry.key().clone();
        *entry.or_default() += 1;
    }

    /// Whether this was the last use.
    pub fn remove(&mut self, value: T) -> bool {
        match self.0.entry(value) {
            Entry::Occupied(uses) if *uses.get() == 1 => {
                uses.remove();
                true
            }
            entry => {
                entry.and_modify(|uses| *uses -= 1);
                false
            }
        }
    }

    pub fn contains(&self, value: &T) -> bool {
        self.0.contains_key(value)
    }

    /// In no particular order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &T> {
        self.0.keys()
    }
}

impl<T> Default for Uses<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

/// Adds what the set lacks and removes what it has, so that a change and its reverse leave nothing.
pub fn flip<T: Ord>(set: &mut BTreeSet<T>, value: T) {
    if !set.remove(&value) {
        set.insert(value);
    }
}
