//! Decides what to tell the controller of each policy, and when. No I/O.
//!
//! Changes are numbered as their transactions are. A policy is reported once its generation has
//! been both tried on the kernel and saved, so no restart can take back what was reported.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use seine_api::protocol::{Realization, Report};
use seine_model::policy::{Delta, GroupId, Peers, Policy, PolicyId, View};
use seine_model::{RowKey, WriteError};

use super::index::Index;
use crate::reconcile::Enforcement;

#[derive(Default)]
pub struct Reporter {
    enforcement: Enforcement,
    /// The last change whose save was tried.
    saved: u64,
    /// The policies to report, each with the change that it waits for.
    owed: BTreeMap<PolicyId, u64>,
    /// The snapshot that a complete report is owed for.
    snapshot: Option<u64>,
    /// The groups whose members may not be in the kernel, each with its last change.
    unsure: BTreeMap<GroupId, u64>,
    failures: BTreeMap<PolicyId, String>,
    reported: BTreeMap<PolicyId, Realization>,
}

impl Reporter {
    pub fn enforcement(&self) -> &Enforcement {
        &self.enforcement
    }

    /// Notes a change that is about to be made to `view`.
    pub fn expect(&mut self, number: u64, view: &View, delta: &Delta) {
        for (id, now) in &delta.policies {
            // Pods and Namespaces change a policy's rules too, and may never pause.
            let both = view.policies.get(id).zip(now.as_ref());
            let awaited = self.owed.entry(*id).or_insert(number);
            if both.is_none_or(|(before, now)| before.generation != now.generation) {
                *awaited = number;
            }
        }
        for (member, now) in &delta.members {
            let sides = [view.members.get(member), now.as_ref()];
            let [before, now] = sides.map(|groups| groups.map_or(&[][..], |groups| groups));
            for (these, those) in [(before, now), (now, before)] {
                let moved = these.iter().filter(|id| those.binary_search(id).is_err());
                self.unsure.extend(moved.map(|id| (*id, number)));
            }
        }
    }

    /// Makes the next report a complete one, and holds it back until that change is in.
    pub fn restart(&mut self, snapshot: u64) {
        self.snapshot = Some(snapshot);
    }

    pub fn saved(&mut self, through: u64) {
        self.saved = through;
    }

    pub fn enforced(&mut self, enforcement: Enforcement, index: &Index) {
        self.enforcement = enforcement;
        if self.members_failure().is_none() {
            let through = self.enforcement.through;
            self.unsure.retain(|_, number| *number > through);
        }
        let failures = self.blame(index);
        for id in failures.keys().chain(self.failures.keys()) {
            if failures.get(id) != self.failures.get(id) {
                self.owed.entry(*id).or_default();
            }
        }
        self.failures = failures;
    }

    /// What has become true since the last call.
    pub fn take(&mut self, view: &View) -> Option<Report> {
        let through = self.enforcement.through;
        let done = through.min(self.saved);
        if let Some(snapshot) = self.snapshot {
            // To leave a policy out of a complete report is to say that its rules are out.
            let leaving = |id, number| number > through && !view.policies.contains_key(id);
            let mut awaited = self.owed.iter().filter(|(_, number)| **number > done);
            if through < snapshot
                || awaited.any(|(id, number)| *number <= snapshot || leaving(id, *number))
            {
                return None;
            }
        }
        let mut policies = BTreeMap::new();
        for (id, _) in self.owed.extract_if(.., |_, number| *number <= done) {
            let failure = self.failures.get(&id).cloned();
            let last = self.reported.remove(&id);
            let generation = match view.policies.get(&id) {
                Some(policy) => Some(policy.generation),
                // A policy whose removal failed is still there.
                None => failure.as_ref().and(last).map(|last| last.generation),
            };
            let now = generation.map(|generation| Realization {
                generation,
                failure,
            });
            self.reported.extend(now.clone().map(|now| (id, now)));
            policies.insert(id, now);
        }
        let complete = self.snapshot.take().is_some();
        if complete {
            let all = self.reported.iter();
            policies = all.map(|(id, now)| (*id, Some(now.clone()))).collect();
        }
        (complete || !policies.is_empty()).then_some(Report { complete, policies })
    }

    fn members_failure(&self) -> Option<&WriteError> {
        match &self.enforcement.failures {
            Err(error) => Some(error),
            Ok(rows) => {
                let mut rows = rows.iter();
                rows.find_map(|(row, error)| matches!(row, RowKey::Member(_)).then_some(error))
            }
        }
    }

    /// Why each policy that is not in force is not.
    fn blame(&self, index: &Index) -> BTreeMap<PolicyId, String> {
        let policies = &index.view().policies;
        let rows = match &self.enforcement.failures {
            Ok(rows) if rows.is_empty() => return BTreeMap::new(),
            Ok(rows) => rows,
            Err(error) => {
                let all = policies.keys().chain(self.reported.keys());
                return all.map(|id| (*id, error.to_string())).collect();
            }
        };
        let mut failures = BTreeMap::new();
        let mut pods = Vec::new();
        for (row, error) in rows {
            match row {
                RowKey::Policy(id) => drop(failures.insert(*id, error.to_string())),
                RowKey::Subject(link) => pods.extend(index.pod_at(*link).map(|pod| (pod, error))),
                _ => {}
            }
        }
        let members = self.members_failure();
        for (id, policy) in policies {
            let subject = pods.iter().find(|(pod, _)| {
                let mut rules = policy.rules.iter();
                rules.any(|rule| pod.selection.is_subject_to(rule))
            });
            if let Some((pod, error)) = subject {
                failures.insert(*id, format!("Pod {}/{}: {error}", pod.namespace, pod.name));
            } else if let Some(error) = members.filter(|_| self.has_unsure_peers(policy)) {
                failures.entry(*id).or_insert_with(|| error.to_string());
            }
        }
        failures
    }

    fn has_unsure_peers(&self, policy: &Policy) -> bool {
        policy.rules.iter().any(|rule| match &rule.peers {
            Peers::Any => false,
            Peers::In(groups) => groups.iter().any(|id| self.unsure.contains_key(id)),
        })
    }
}
