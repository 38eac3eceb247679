//! An ordered set for the many that are small: a tree's least node is a cache miss and a hundred bytes.

use std::collections::BTreeSet;

use smallvec::SmallVec;

/// Beyond this, inserting into a list costs more than a tree does.
const LONGEST_LIST: usize = 64;

#[derive(Debug)]
pub enum Ordered<T> {
    List(SmallVec<[T; 4]>),
    Tree(BTreeSet<T>),
}

impl<T: Ord> Ordered<T> {
    pub fn len(&self) -> usize {
        match self {
            Self::List(list) => list.len(),
            Self::Tree(tree) => tree.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn contains(&self, value: &T) -> bool {
        match self {
            Self::List(list) => list.binary_search(value).is_ok(),
            Self::Tree(tree) => tree.contains(value),
        }
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let (list, tree) = match self {
            Self::List(list) => (&list[..], None),
            Self::Tree(tree) => (&[][..], Some(tree.iter())),
        };
        list.iter().chain(tree.into_iter().flatten())
    }

    /// Those that are no less than `first`, in ascending order.
    pub fn onwards(&self, first: T) -> impl Iterator<Item = &T> {
        let (list, tree) = match self {
            Self::List(list) => (&list[list.partition_point(|value| *value < first)..], None),
            Self::Tree(tree) => (&[][..], Some(tree.range(first..))),
        };
        list.iter().chain(tree.into_iter().flatten())
    }

    pub fn insert(&mut self, value: T) {
        match self {
            Self::List(list) => match list.binary_search(&value) {
                Ok(_) => {}
                Err(at) if list.len() < LONGEST_LIST => list.insert(at, value),
                Err(_) => *self = Self::Tree(list.drain(..).chain([value]).collect()),
            },
            Self::Tree(tree) => drop(tree.insert(value)),
        }
    }

    /// Whether it was there.
    pub fn remove(&mut self, value: &T) -> bool {
        let removed = match self {
            Self::List(list) => list.binary_search(value).map(|at| list.remove(at)).is_ok(),
            Self::Tree(tree) => tree.remove(value),
        };
        if self.is_empty() {
            *self = Self::default();
        }
        removed
    }
}

impl<T> Default for Ordered<T> {
    fn default() -> Self {
        Self::List(SmallVec::new())
    }
}

impl<T: Ord> FromIterator<T> for Ordered<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut set = Self::default();
        values.into_iter().for_each(|value| set.insert(value));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_tree_as_it_grows_past_a_list_and_empties_again() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut set, mut tree) = (Ordered::default(), BTreeSet::new());
        for step in 0..6000 {
            let value = random.u8(..150);
            if step % 2000 < 300 {
                set.insert(value);
                tree.insert(value);
            } else {
                assert_eq!(set.remove(&value), tree.remove(&value));
            }
            let probe = random.u8(..150);
            assert_eq!(
                (set.len(), set.contains(&probe)),
                (tree.len(), tree.contains(&probe))
            );
            assert!(set.iter().eq(&tree) && set.onwards(probe).eq(tree.range(probe..)));
        }
    }
}
