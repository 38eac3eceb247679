//! The names behind an event's ids. An event is read after it happened, so what has gone is kept
//! for a while.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use seine_datapath::Judged;
use seine_model::PodLink;
use seine_model::policy::{Delta, Policy, Rule, RuleId, View};

use super::line::{RuleColumns, qualified};

const KEPT_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Names {
    /// Only those that are logged.
    rules: Recent<RuleId, Arc<RuleColumns>>,
    pods: Recent<PodLink, Arc<str>>,
}

impl Names {
    pub fn of(&self, packet: &Judged) -> (Option<Arc<RuleColumns>>, Option<Arc<str>>) {
        (self.rules.get(packet.rule), self.pods.get(packet.subject))
    }

    /// Takes in a change that is about to be made to `view`.
    pub fn follow(&mut self, view: &View, delta: &Delta, now: Instant) {
        for (id, policy) in &delta.policies {
            let mut kept = HashSet::new();
            for (policy, rule) in policy.iter().flat_map(logged) {
                if kept.insert(rule.id) {
                    self.set_rule(policy, rule);
                }
            }
            for (_, rule) in view.policies.get(id).into_iter().flat_map(logged) {
                if !kept.contains(&rule.id) {
                    self.rules.retire(rule.id, now);
                }
            }
        }
    }

    /// Takes in the rules of an earlier agent's view, as ones that have just gone.
    pub fn recall(&mut self, view: &View, now: Instant) {
        for (policy, rule) in view.policies.values().flat_map(logged) {
            if self.rules.get(rule.id).is_none() {
                self.set_rule(policy, rule);
                self.rules.retire(rule.id, now);
            }
        }
    }

    pub fn set_pod(&mut self, link: PodLink, namespace: &str, name: &str) {
        self.pods.set(link, qualified(namespace, name).into());
    }

    pub fn retire_pod(&mut self, link: PodLink, now: Instant) {
        self.pods.retire(link, now);
    }

    fn set_rule(&mut self, policy: &Policy, rule: &Rule) {
        let columns = RuleColumns::new(&policy.name, rule);
        self.rules.set(rule.id, Arc::new(columns));
    }
}

fn logged(policy: &Arc<Policy>) -> impl Iterator<Item = (&Policy, &Rule)> {
    let rules = policy.rules.iter().filter(|rule| rule.log.is_some());
    rules.map(|rule| (&**policy, rule))
}

/// A map that forgets a retired entry when another is retired long after, and so needs no timer.
struct Recent<K, V> {
    /// Each with when it was retired.
    entries: HashMap<K, (V, Option<Instant>)>,
    retired: VecDeque<(Instant, K)>,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self {
            entries: HashMap::new(),
            retired: VecDeque::new(),
        }
    }
}

impl<K: Copy + Eq + Hash, V: Clone> Recent<K, V> {
    fn get(&self, key: K) -> Option<V> {
        self.entries.get(&key).map(|(value, _)| value.clone())
    }

    fn set(&mut self, key: K, value: V) {
        self.entries.insert(key, (value, None));
    }

    fn retire(&mut self, key: K, now: Instant) {
        if let Some((_, retired @ None)) = self.entries.get_mut(&key) {
            *retired = Some(now);
            self.retired.push_back((now, key));
        }
        while let Some((then, key)) = self
            .retired
            .pop_front_if(|(then, _)| now > *then + KEPT_FOR)
        {
            if self
                .entries
                .get(&key)
                .is_some_and(|(_, at)| *at == Some(then))
            {
                self.entries.remove(&key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use seine_model::policy::PolicyId;

    use super::*;
    use crate::policy::log::line::tests::packet;
    use crate::policy::samples::view;

    fn without(id: u64) -> Delta {
        let mut delta = Delta::default();
        delta.policies.insert(PolicyId(id), None);
        delta
    }

    #[test]
    fn a_rule_that_has_gone_is_named_for_a_while() {
        let (mut names, start) = (Names::default(), Instant::now());
        names.follow(
            &View::default(),
            &View::default().changes_to(&view()),
            start,
        );
        names.follow(&view(), &without(1), start);
        assert!(names.of(&packet(6)).0.is_some());
        names.follow(&view(), &without(2), start + 2 * KEPT_FOR);
        assert!(names.of(&packet(6)).0.is_none());
    }

    #[test]
    fn a_recalled_rule_is_named_before_the_view_is_in_and_stays_if_that_has_it() {
        let (mut names, start) = (Names::default(), Instant::now());
        names.recall(&view(), start);
        assert!(names.of(&packet(6)).0.is_some());
        names.follow(
            &View::default(),
            &View::default().changes_to(&view()),
            start,
        );
        names.follow(&view(), &without(2), start + 2 * KEPT_FOR);
        assert!(names.of(&packet(6)).0.is_some());
    }
}
