//! Decides the status of policies and groups, and when to write it. No I/O but in `writer`.
//!
//! A standby is told of objects and spans too, so that it knows on taking over which Nodes an edit
//! has left with old rules.

mod ledger;
mod listing;
mod outbox;
mod render;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, mem};

use seine_api::crd::{Condition, GroupStatus, Phase, PolicyStatus};
use seine_model::policy::PolicyName;
use seine_policy::{GroupName, GroupStanding};
use serde::Serialize;

use self::ledger::Ledger;
use self::outbox::{Due, Outbox};
pub(crate) use self::render::{condition, dated};
pub(crate) use self::writer::write;

/// How long a new leader waits for Nodes to report before it rewrites what it found.
const GRACE: Duration = Duration::from_secs(6);
/// Mere progress waits this long, and is usually overtaken by the result.
const PROGRESS_DELAY: Duration = Duration::from_millis(250);

/// An object that has a status.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subject {
    Policy(PolicyName),
    Group(GroupName),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Policy(name) => name.fmt(f),
            Self::Group(GroupName { namespace, name }) => match namespace {
                Some(namespace) => write!(f, "Group:{namespace}/{name}"),
                None => write!(f, "ClusterGroup:{name}"),
            },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Status {
    Policy(PolicyStatus),
    Group(GroupStatus),
}

/// What the API server has of a subject.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// Its `resourceVersion`.
    pub version: String,
    pub generation: i64,
    pub status: Option<Status>,
}

impl Stored {
    fn policy_status(&self) -> Option<&PolicyStatus> {
        match &self.status {
            Some(Status::Policy(status)) => Some(status),
            _ => None,
        }
    }

    /// The policy's status, if that is about its present generation.
    fn current(&self) -> Option<&PolicyStatus> {
        self.policy_status()
            .filter(|status| status.observed_generation == Some(self.generation))
    }

    fn conditions(&self) -> &[Condition] {
        match &self.status {
            Some(Status::Policy(status)) => &status.conditions,
            Some(Status::Group(status)) => &status.conditions,
            None => &[],
        }
    }
}

/// To be made only if the object still has `version`. So a status never lands on a later
/// generation, on a new object of the same name, or over another leader's.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub subject: Subject,
    pub version: String,
    pub status: Status,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Written {
        version: String,
    },
    /// The object changed or went, as the watch will tell.
    Outdated,
    Failed(String),
}

#[derive(Default)]
pub(crate) struct Statuses {
    pub ledger: Ledger,
    groups: HashMap<GroupName, GroupStanding>,
    outbox: Outbox,
    dirty: HashSet<Subject>,
    leading: bool,
    /// The generations whose status a new leader found written, and leaves alone for now.
    inherited: HashMap<PolicyName, i64>,
    grace_ends: Option<Instant>,
}

impl Statuses {
    pub fn observe(&mut self, subject: Subject, stored: Option<Stored>) {
        self.outbox.observe(&subject, stored);
        self.dirty.insert(subject);
    }

    pub fn set_group_standing(&mut self, name: GroupName, standing: Option<GroupStanding>) {
        match standing {
            Some(standing) => self.groups.insert(name.clone(), standing),
            None => self.groups.remove(&name),
        };
        self.dirty.insert(Subject::Group(name));
    }

    /// This is the only time at which a leader believes a stored status.
    pub fn lead(&mut self, now: Instant) {
        self.leading = true;
        self.grace_ends = Some(now + GRACE);
        self.dirty.extend(self.outbox.subjects().cloned());
        for subject in &self.dirty {
            let (Subject::Policy(name), Some(stored)) = (subject, self.outbox.stored(subject))
            else {
                continue;
            };
            let (Some(status), Some(verdict)) = (stored.current(), self.ledger.verdict(name))
            else {
                continue;
            };
            self.inherited.insert(name.clone(), stored.generation);
            let (realized, desired) =
                (status.current_nodes_realized, status.desired_nodes_realized);
            // It said nothing of a Node that has joined since.
            let grown = desired < Some(verdict.standing.span.len() as i64);
            match status.phase {
                Some(Phase::Realized) => {
                    self.ledger.presume_none_lingering(name);
                    if !grown {
                        self.ledger.presume_realized(name);
                    }
                }
                Some(Phase::Realizing) if realized == desired => {
                    self.ledger.presume_lingering(name)
                }
                _ => {}
            }
        }
    }

    /// Every stream must have ended.
    pub fn stand_by(&mut self) {
        self.leading = false;
        self.grace_ends = None;
        self.inherited.clear();
        self.ledger.forget_reports();
        self.outbox.cancel_all();
    }

    /// The writes to start now. Each must be answered with [`Self::landed`].
    pub fn take_writes(&mut self, now: Instant, wall: SystemTime) -> Vec<Write> {
        let mut changed = self.ledger.take_changed();
        if self.grace_ends.take_if(|end| *end <= now).is_some() {
            changed.extend(mem::take(&mut self.inherited).into_keys());
        }
        self.dirty.extend(changed.into_iter().map(Subject::Policy));
        for subject in mem::take(&mut self.dirty) {
            if !self.leading {
                self.follow_leader(&subject);
            } else if let Some((status, due)) = self.wanted(&subject, now, wall) {
                self.outbox.want(&subject, status, due);
            } else {
                self.outbox.cancel(&subject);
            }
        }
        std::iter::from_fn(|| self.outbox.take(now)).collect()
    }

    pub fn landed(&mut self, write: Write, outcome: Outcome, now: Instant) {
        self.dirty.insert(write.subject.clone());
        self.outbox.landed(write, outcome, now);
    }

    /// When time alone gives [`Self::take_writes`] something to do.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let write = self.outbox.next_due().map(|due| match due {
            Due::First => now,
            Due::At(at) => at,
        });
        write.into_iter().chain(self.grace_ends).min()
    }

    fn follow_leader(&mut self, subject: &Subject) {
        let status = self.outbox.stored(subject).and_then(Stored::current);
        if let (Subject::Policy(name), Some(status)) = (subject, status)
            && status.phase == Some(Phase::Realized)
        {
            self.ledger.presume_none_lingering(name);
        }
    }

    fn wanted(&self, subject: &Subject, now: Instant, wall: SystemTime) -> Option<(Status, Due)> {
        let stored = self.outbox.stored(subject)?;
        let name = match subject {
            Subject::Policy(name) => name,
            Subject::Group(name) => {
                let status = render::group(self.groups.get(name)?, stored.conditions(), wall);
                return Some((Status::Group(status), Due::At(now)));
            }
        };
        let verdict = self.ledger.verdict(name)?;
        let inherited = self.inherited.get(name) == Some(&stored.generation);
        if inherited && verdict.unheard && stored.current().is_some() {
            return None;
        }
        let status = render::policy(&verdict, stored.conditions(), wall);
        let old_phase = stored.policy_status().and_then(|status| status.phase);
        let due = match (old_phase, status.phase) {
            (None | Some(Phase::Realizing), Some(Phase::Realizing)) => {
                Due::At(now + PROGRESS_DELAY)
            }
            // Someone may be about to rely on it.
            (Some(Phase::Realized), new) if new != old_phase => Due::First,
            _ => Due::At(now),
        };
        Some((Status::Policy(status), due))
    }
}
