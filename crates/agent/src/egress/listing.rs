//! The projections of all objects of one kind, which tell a real change from a heartbeat.

use std::collections::BTreeMap;

use seine_kubernetes::{Change, ObjectName};

#[derive(Debug)]
pub struct Listing<P>(Option<BTreeMap<ObjectName, P>>);

impl<P> Default for Listing<P> {
    fn default() -> Self {
        Self(None)
    }
}

impl<P: PartialEq> Listing<P> {
    /// `None` before the first list.
    pub fn all(&self) -> Option<&BTreeMap<ObjectName, P>> {
        self.0.as_ref()
    }

    pub fn get(&self, name: &ObjectName) -> Option<&P> {
        self.0.as_ref()?.get(name)
    }

    /// Takes a batch of a watch. Returns whether it was the first, or changed anything.
    pub fn apply(&mut self, changes: impl IntoIterator<Item = Change<P>>) -> bool {
        let mut changed = self.0.is_none();
        let all = self.0.get_or_insert_default();
        for Change { name, now } in changes {
            changed |= all.get(&name) != now.as_ref();
            match now {
                Some(now) => all.insert(name, now),
                None => all.remove(&name),
            };
        }
        changed
    }
}
