//! What each object's status is, what it should be, and which to write next.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem;
use std::time::{Duration, Instant};

use seine_model::doubling;

use super::{Outcome, Status, Stored, Subject, Write};

const WRITES_AT_ONCE: usize = 16;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    /// Ahead of all that waits.
    First,
    At(Instant),
}

#[derive(Default)]
pub struct Outbox {
    slots: HashMap<Subject, Slot>,
    queue: BTreeSet<(Due, Subject)>,
    in_flight: HashSet<Subject>,
}

struct Slot {
    stored: Stored,
    /// Versions that our own writes replaced, and that the watch may have yet to deliver.
    superseded: Vec<String>,
    wanted: Option<(Due, Status)>,
    trouble: Option<Trouble>,
}

struct Trouble {
    failures: u32,
    retry_at: Instant,
    error: Option<String>,
}

impl Outbox {
    pub fn stored(&self, subject: &Subject) -> Option<&Stored> {
        self.slots.get(subject).map(|slot| &slot.stored)
    }

    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.slots.keys()
    }

    pub fn all(&self) -> impl Iterator<Item = (&Subject, &Stored)> {
        (self.slots.iter()).map(|(subject, slot)| (subject, &slot.stored))
    }

    /// Takes in what the watch delivered.
    pub fn observe(&mut self, subject: &Subject, stored: Option<Stored>) {
        let Some(stored) = stored else {
            self.cancel(subject);
            self.slots.remove(subject);
            return;
        };
        let Some(slot) = self.slots.get_mut(subject) else {
            let slot = Slot {
                stored,
                superseded: Vec::new(),
                wanted: None,
                trouble: None,
            };
            self.slots.insert(subject.clone(), slot);
            return;
        };
        if slot.superseded.contains(&stored.version) {
            return;
        }
        slot.superseded.clear();
        if slot.stored.version != stored.version {
            slot.stored = stored;
            slot.trouble = None;
        }
    }

    /// A write that already waits keeps its place, so a run of changes cannot put it off for ever.
    pub fn want(&mut self, subject: &Subject, status: Status, due: Due) {
        let earlier = self.cancel(subject);
        let Some(slot) = self.slots.get_mut(subject) else {
            return;
        };
        // What is in flight is looked at again when it lands.
        if slot.stored.status.as_ref() == Some(&status) || self.in_flight.contains(subject) {
            return;
        }
        let due = earlier.map_or(due, |earlier| earlier.min(due));
        let retry = slot.trouble.as_ref();
        let due = retry.map_or(due, |trouble| due.max(Due::At(trouble.retry_at)));
        slot.wanted = Some((due, status));
        self.queue.insert((due, subject.clone()));
    }

    pub fn cancel(&mut self, subject: &Subject) -> Option<Due> {
        let (due, _) = self.slots.get_mut(subject)?.wanted.take()?;
        self.queue.remove(&(due, subject.clone()));
        Some(due)
    }

    pub fn cancel_all(&mut self) {
        for (_, subject) in mem::take(&mut self.queue) {
            self.cancel(&subject);
        }
    }

    pub fn take(&mut self, now: Instant) -> Option<Write> {
        self.next_due().filter(|due| *due <= Due::At(now))?;
        let (_, subject) = self.queue.pop_first()?;
        let slot = self.slots.get_mut(&subject)?;
        let (_, status) = slot.wanted.take()?;
        self.in_flight.insert(subject.clone());
        Some(Write {
            subject,
            version: slot.stored.version.clone(),
            status,
        })
    }

    /// `None` if nothing can be written until something else happens.
    pub fn next_due(&self) -> Option<Due> {
        let (due, _) = self.queue.first()?;
        (self.in_flight.len() < WRITES_AT_ONCE).then_some(*due)
    }

    pub fn landed(&mut self, write: Write, outcome: Outcome, now: Instant) {
        self.in_flight.remove(&write.subject);
        let Some(slot) = self.slots.get_mut(&write.subject) else {
            return;
        };
        let unmoved = slot.stored.version == write.version;
        let error = match outcome {
            Outcome::Written { version } => {
                if unmoved && version != write.version {
                    slot.superseded.push(write.version);
                }
                if unmoved || slot.stored.version == version {
                    slot.stored.version = version;
                    slot.stored.status = Some(write.status);
                }
                slot.trouble = None;
                return;
            }
            Outcome::Outdated => None,
            Outcome::Failed(error) => Some(error),
        };
        if !unmoved {
            return;
        }
        let last = slot.trouble.take();
        if let Some(error) = &error
            && last.as_ref().and_then(|last| last.error.as_ref()) != Some(error)
        {
            let object = write.subject;
            tracing::warn!(%object, %error, "cannot write the status; will retry");
        }
        let failures = last.map_or(0, |last| last.failures);
        slot.trouble = Some(Trouble {
            failures: failures.saturating_add(1),
            retry_at: now + doubling(FIRST_PAUSE, LONGEST_PAUSE, failures),
            error,
        });
    }
}
