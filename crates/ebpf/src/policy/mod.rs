//! Policy rows: compiled to the entries that `bpf/policy_types.h` describes, and committed whole.
//!
//! The [`compiler`] is pure. It sorts links into profiles ([`subjects`]) and members into
//! [`cohorts`], and keeps a [`plan`] of the [`classes`], pairs and [`tables`] of the profiles for
//! which there is [`capacity`]. What changes in the plan is [`installed`] by one transaction. At
//! the start, after a failed write and when the plan overflows, it is made afresh and compared with
//! the kernel ([`adoption`]).

mod adoption;
mod capacity;
mod classes;
mod cohorts;
mod compiler;
mod counters;
mod digest;
mod installed;
mod journal;
mod key;
mod plan;
mod ports;
mod prefix;
mod rules;
mod store;
mod subjects;
mod tables;
#[cfg(test)]
mod tests;
mod verdict;

use std::collections::BTreeMap;
use std::mem;

use seine_datapath::{RuleCounts, TableUse};
use seine_model::policy::{Direction, PolicyRows, RuleId, Subject};
use seine_model::{Failure, RowKey, WriteError};

use self::adoption::Found;
use self::compiler::{Compiler, Overflow, Refused};
use self::digest::{NONE, PROFILE_OPEN};
use self::installed::Installed;
use self::key::Key;
use self::store::{Maps, Store};
use crate::Error;
use crate::skeleton::SwitchMaps;

pub struct Policies<S = Maps> {
    store: S,
    capacity: u32,
    /// As of the last transaction that was finished.
    entries: usize,
    state: State,
}

enum State {
    /// The maps are as an earlier agent left them, and its policy stays in force.
    Inherited,
    /// A transaction failed, at a step that is not known.
    Unknown,
    Synced(Box<Synced>),
}

struct Synced {
    compiler: Compiler,
    installed: Installed,
}

impl Policies {
    /// Writes nothing, so what an earlier agent installed stays in force.
    pub fn open(maps: &SwitchMaps<'_>, capacity: u32) -> Result<Self, Error> {
        let store = Maps::open(maps)?;
        Ok(Self {
            entries: store.entries()?,
            store,
            capacity,
            state: State::Inherited,
        })
    }

    pub fn rule_counts(&self) -> Result<BTreeMap<RuleId, RuleCounts>, Error> {
        self.store.rule_counts()
    }
}

impl<S: Store> Policies<S> {
    pub fn table_use(&self) -> TableUse {
        TableUse {
            entries: self.entries as u32,
            capacity: self.capacity,
        }
    }

    /// Puts the `changed` rows in force together. Returns the subjects that are refused, changed or not.
    /// Those have been written all the same.
    ///
    /// An agent that fails open adds Pods before it knows any policy. Until the first
    /// [`Self::resync`] or row of another kind, such subjects are written and all else is left.
    pub fn write(&mut self, rows: &PolicyRows, changed: &[RowKey]) -> Result<Vec<Failure>, Error> {
        let only_subjects = || changed.iter().all(|row| matches!(row, RowKey::Subject(_)));
        match mem::replace(&mut self.state, State::Unknown) {
            State::Synced(synced) => self.update(synced, rows, changed),
            State::Inherited if rows.policies.is_empty() && only_subjects() => {
                self.state = State::Inherited;
                self.amend(rows, changed)
            }
            State::Inherited | State::Unknown => {
                self.start_over(Compiler::new(rows, self.capacity), None)
            }
        }?;
        Ok(self.refused())
    }

    /// Makes the maps match all of `rows`, and returns the subjects that are refused.
    pub fn resync(&mut self, rows: &PolicyRows) -> Result<Vec<RowKey>, Error> {
        self.state = State::Unknown;
        self.start_over(Compiler::new(rows, self.capacity), None)?;
        Ok(self.refused().iter().map(|failure| failure.row).collect())
    }

    fn update(
        &mut self,
        mut synced: Box<Synced>,
        rows: &PolicyRows,
        changed: &[RowKey],
    ) -> Result<(), Error> {
        match synced.compiler.update(rows, changed) {
            Ok(changes) => {
                synced.installed.commit(&mut self.store, changes)?;
                self.keep(synced);
                Ok(())
            }
            Err(overflow) => {
                drop(synced.installed);
                self.start_over(synced.compiler, Some(overflow))
            }
        }
    }

    fn start_over(
        &mut self,
        mut compiler: Compiler,
        overflow: Option<Overflow>,
    ) -> Result<(), Error> {
        let found = Found::from(self.store.read()?);
        let wanted = compiler.start_over(overflow, || found.profiles());
        let installed = found.replace(&mut self.store, wanted)?;
        self.keep(Box::new(Synced {
            compiler,
            installed,
        }));
        Ok(())
    }

    /// Writes subjects to which no rule applies.
    fn amend(&mut self, rows: &PolicyRows, changed: &[RowKey]) -> Result<(), Error> {
        let mut entries = Vec::new();
        for row in changed {
            if let RowKey::Subject(link) = row {
                let value = match rows.subjects.get(link) {
                    Some(Subject::Selected(_)) => PROFILE_OPEN,
                    Some(Subject::Isolated) | None => NONE,
                };
                entries.extend(Direction::ALL.map(|it| (Key::subject(*link, it), value)));
            }
        }
        Found::from(self.store.read()?).amend(&mut self.store, entries.into_iter())
    }

    fn keep(&mut self, synced: Box<Synced>) {
        self.entries = synced.compiler.entries();
        self.state = State::Synced(synced);
    }

    fn refused(&self) -> Vec<Failure> {
        let State::Synced(synced) = &self.state else {
            return Vec::new();
        };
        let failure = |refused: Refused| Failure {
            row: RowKey::Subject(refused.link),
            error: WriteError::from(Error::PolicyFull {
                direction: refused.direction,
                needed: refused.needed,
                capacity: self.capacity,
            }),
        };
        synced.compiler.refused().into_iter().map(failure).collect()
    }
}
