//! The number by which a row's flows and groups are known.

use std::collections::{BTreeMap, BTreeSet};

use seine_model::Frontend;
use serde::{Deserialize, Serialize};

use super::layout::ROW;
use crate::openflow;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Number(u32);

impl Number {
    pub const COUNT: u32 = 1 << ROW.width;

    /// It depends on nothing else, so that most rows have the same number on every Node.
    pub fn preferred(frontend: Frontend) -> Self {
        Self((digest(frontend) % u64::from(Self::COUNT)) as u32)
    }

    pub fn get(self) -> u32 {
        self.0
    }
}

/// The same in every release.
pub fn digest(value: impl ToString) -> u64 {
    openflow::digest(&value.to_string())
}

#[derive(Default)]
pub struct Numbers {
    of_row: BTreeMap<Frontend, Number>,
    taken: BTreeSet<Number>,
}

impl Numbers {
    /// `None` once all are taken.
    pub fn of(&mut self, frontend: Frontend) -> Option<Number> {
        if let Some(number) = self.of_row.get(&frontend) {
            return Some(*number);
        }
        let first = Number::preferred(frontend).0;
        let mut all = (first..Number::COUNT).chain(0..first).map(Number);
        let number = all.find(|number| !self.taken.contains(number))?;
        self.adopt(frontend, number);
        Some(number)
    }

    /// Does nothing if the row has a number, or cannot have this one.
    pub fn adopt(&mut self, frontend: Frontend, number: Number) {
        let is_wanted = number.0 < Number::COUNT && !self.of_row.contains_key(&frontend);
        if is_wanted && self.taken.insert(number) {
            self.of_row.insert(frontend, number);
        }
    }

    pub fn release(&mut self, frontend: Frontend) {
        if let Some(number) = self.of_row.remove(&frontend) {
            self.taken.remove(&number);
        }
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&Frontend) -> bool) {
        self.of_row.retain(|frontend, _| is_wanted(frontend));
        self.taken = self.of_row.values().copied().collect();
    }
}
