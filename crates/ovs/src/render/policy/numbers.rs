//! The short numbers that stand for rules in registers and in connections' entries.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use seine_model::policy::RuleId;

use crate::pipeline::reg;

/// Never zero, which is no rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Number(pub u32);

const COUNT: u64 = (1 << reg::RULE.width) - 1;

impl From<Number> for u128 {
    fn from(number: Number) -> Self {
        number.0.into()
    }
}

/// Shared with those who read counts and logs.
#[derive(Clone, Default)]
pub struct Numbers(Arc<Mutex<Both>>);

#[derive(Default)]
struct Both {
    by_rule: BTreeMap<RuleId, Number>,
    by_number: BTreeMap<Number, RuleId>,
}

impl Numbers {
    fn lock(&self) -> MutexGuard<'_, Both> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn rule(&self, number: Number) -> Option<RuleId> {
        self.lock().by_number.get(&number).copied()
    }

    pub fn all(&self) -> BTreeMap<RuleId, Number> {
        self.lock().by_rule.clone()
    }

    pub(super) fn adopt(&self, rule: RuleId, number: Number) {
        let mut both = self.lock();
        if !both.by_rule.contains_key(&rule) && !both.by_number.contains_key(&number) {
            both.by_rule.insert(rule, number);
            both.by_number.insert(number, rule);
        }
    }

    /// A number follows from the rule's id, so that of a rule that has gone is seldom given out while
    /// open connections still name it. There are more numbers than rules can be placed.
    pub(super) fn take(&self, rule: RuleId) -> Number {
        let mut both = self.lock();
        if let Some(number) = both.by_rule.get(&rule) {
            return *number;
        }
        let tried = (0..COUNT).map(|step| Number(1 + ((rule.0 % COUNT + step) % COUNT) as u32));
        let mut free = tried.filter(|number| !both.by_number.contains_key(number));
        let number = free.next().unwrap_or(Number(1));
        both.by_rule.insert(rule, number);
        both.by_number.insert(number, rule);
        number
    }

    pub(super) fn retain(&self, keep: impl Fn(RuleId) -> bool) {
        let mut both = self.lock();
        both.by_rule.retain(|rule, _| keep(*rule));
        both.by_number.retain(|_, rule| keep(*rule));
    }
}
