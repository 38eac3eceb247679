//! Keeps an entry in `rule_counts` for each rule, as far as there is room.

use std::collections::{BTreeSet, HashSet};

use seine_model::WriteError;
use seine_model::policy::RuleId;

use super::store::{Store, Write};
use crate::Error;

pub struct Counters {
    present: HashSet<RuleId>,
    missing: BTreeSet<RuleId>,
    /// Whether the log has been told of the missing ones.
    reported: bool,
}

impl Counters {
    pub fn new(present: Vec<RuleId>) -> Self {
        Self {
            present: present.into_iter().collect(),
            missing: BTreeSet::new(),
            reported: false,
        }
    }

    pub fn other_than(&self, rules: &[RuleId]) -> Vec<RuleId> {
        let rules: HashSet<_> = rules.iter().copied().collect();
        let mut others = Vec::from_iter(self.present.difference(&rules).copied());
        others.sort_unstable();
        others
    }

    /// Before the commit, so that a rule's first packet is counted.
    pub fn add(&mut self, store: &mut impl Store, new: &[RuleId], old: &[RuleId]) {
        for rule in old {
            self.missing.remove(rule);
        }
        let absent = new.iter().filter(|rule| !self.present.contains(rule));
        self.missing.extend(absent);
        // `remove` tries again when it has made room, and reports what is still wrong then.
        self.fill(store).ok();
    }

    /// After the commit.
    pub fn remove(&mut self, store: &mut impl Store, old: &[RuleId]) -> Result<(), Error> {
        for rule in old {
            if self.present.remove(rule) {
                store.write(Write::RemoveCounter(*rule))?;
            }
        }
        match self.fill(store) {
            Ok(()) => self.reported = false,
            Err(_) if self.reported => {}
            Err(error) => {
                self.reported = true;
                let (rules, error) = (self.missing.len(), WriteError::from(error));
                tracing::warn!(rules, %error, "some rules are enforced but not counted");
            }
        }
        Ok(())
    }

    fn fill(&mut self, store: &mut impl Store) -> Result<(), Error> {
        while let Some(&rule) = self.missing.first() {
            store.write(Write::Counter(rule))?;
            self.missing.remove(&rule);
            self.present.insert(rule);
        }
        Ok(())
    }
}
