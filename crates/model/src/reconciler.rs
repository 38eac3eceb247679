//! The difference between what is wanted and what is installed, and the pass that closes it.
//!
//! An update only marks a row dirty. A restart and the repair of drift are the same act: a resync,
//! which asks the writers what differs and marks that.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, Instant};

use crate::{DesiredState, Failure, Kind, RowKey, Update, WriteError, Writer};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);

/// A row is written to the host first, whose links the datapath attaches to, and removed in reverse.
/// For Services it is the other way round, because the host steers their traffic to the datapath.
pub struct Writers<'a> {
    pub host: &'a mut dyn Writer,
    pub datapath: &'a mut dyn Writer,
}

/// What one pass did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Written(RowKey),
    Failed {
        failure: Failure,
        attempts: u32,
    },
    ResyncFailed {
        kind: Kind,
        error: WriteError,
        attempts: u32,
    },
}

/// How far one kind of row has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Its sources have said that the wanted rows are complete.
    pub in_sync: bool,
    /// It has been compared with the kernel, unless it is written piecemeal, and every row tried.
    pub caught_up: bool,
    pub wanted: usize,
    /// Rows that wait for a write, the failed ones included.
    pub dirty: usize,
    pub failed: usize,
}

#[derive(Clone, Copy, Debug)]
struct Retry {
    attempts: u32,
    due: Instant,
}

impl Retry {
    fn after(last: Option<Self>, now: Instant) -> Self {
        let attempts = last.map_or(0, |retry| retry.attempts);
        let delay = crate::doubling(FIRST_RETRY, SLOWEST_RETRY, attempts);
        Self {
            attempts: attempts.saturating_add(1),
            due: now + delay,
        }
    }
}

#[derive(Debug, Default)]
enum Resync {
    #[default]
    Wanted,
    Failed(Retry, WriteError),
    Done,
}

#[derive(Debug, Default)]
struct Backlog {
    in_sync: bool,
    /// Whether rows are written although the kind is not in sync.
    piecemeal: bool,
    /// Whether the first resync has begun.
    compared: bool,
    caught_up: bool,
    resync: Resync,
    /// Rows to write as soon as they fit in a batch.
    queued: BTreeSet<RowKey>,
    /// Rows whose last write failed.
    failed: BTreeMap<RowKey, (Retry, WriteError)>,
    /// Where a full batch ended. The next goes on from there, so that busy rows starve no others.
    resume: Option<RowKey>,
    /// When batches last began at the first row. `None` while one batch takes all.
    round_began: Option<Instant>,
    tried_through: Option<Instant>,
}

/// How many rows of a kind one pass takes, so that a Pod never waits for all of a large backlog.
fn batch_size(kind: Kind) -> usize {
    match kind {
        // Each batch costs the host an `nft` process and a walk of the conntrack table.
        Kind::Service => 2048,
        _ => 256,
    }
}

impl Backlog {
    fn next_batch(&mut self, size: usize, now: Instant) -> BTreeSet<RowKey> {
        let from = self.resume.unwrap_or(RowKey::Node);
        let mut in_turn = self
            .queued
            .range(from..)
            .chain(self.queued.range(..from))
            .copied();
        let mut batch: BTreeSet<_> = in_turn.by_ref().take(size).collect();
        self.resume = in_turn.next();
        match self.resume {
            None => (self.round_began, self.tried_through) = (None, Some(now)),
            Some(next) if next < from => self.tried_through = self.round_began.replace(now),
            Some(_) => _ = self.round_began.get_or_insert(now),
        }
        for row in &batch {
            self.queued.remove(row);
        }
        batch.extend(self.retries(now).take(size));
        batch
    }

    /// Every dirty row, if any is due.
    fn transaction(&mut self, now: Instant) -> BTreeSet<RowKey> {
        let mut batch = mem::take(&mut self.queued);
        if !batch.is_empty() || self.retries(now).next().is_some() {
            batch.extend(self.failed.keys());
        }
        batch
    }

    fn retries(&self, now: Instant) -> impl Iterator<Item = RowKey> {
        let failed = self.failed.iter();
        failed.filter_map(move |(row, (retry, _))| (retry.due <= now).then_some(*row))
    }
}

#[derive(Debug, Default)]
pub struct Reconciler {
    state: DesiredState,
    backlogs: [Backlog; Kind::ALL.len()],
    /// The other kinds need the Node's links. They do not wait for later changes to that row.
    node_written: bool,
}

impl Reconciler {
    pub fn state(&self) -> &DesiredState {
        &self.state
    }

    pub fn update(&mut self, update: Update) {
        let row = update.key();
        // The first resync finds what differs, so a restart does not write again what is right. The
        // Node's row is written in any case, because the others wait for that.
        let backlog = self.backlog(row.kind());
        let left_to_resync = !backlog.compared && !backlog.piecemeal && row != RowKey::Node;
        if self.state.update(update) && !left_to_resync {
            self.rewrite(row);
        }
    }

    /// Has a row written without delay, even if it is unchanged or waiting for a retry.
    pub fn rewrite(&mut self, row: RowKey) {
        self.backlog_mut(row.kind()).queued.insert(row);
    }

    /// Declares the wanted rows of a kind complete. Until then none is written or removed.
    pub fn mark_in_sync(&mut self, kind: Kind) {
        self.backlog_mut(kind).in_sync = true;
    }

    /// Has later updates of a kind written while it is not in sync. The kernel's other rows of that
    /// kind stay as they are until it is.
    pub fn write_piecemeal(&mut self, kind: Kind) {
        self.backlog_mut(kind).piecemeal = true;
    }

    /// Has a kind compared with the kernel in the next pass.
    pub fn resync(&mut self, kind: Kind) {
        let resync = &mut self.backlog_mut(kind).resync;
        if matches!(resync, Resync::Done) {
            *resync = Resync::Wanted;
        }
    }

    /// Has every kind compared in the next pass, also one that waits to be tried again.
    pub fn resync_all_now(&mut self) {
        for kind in Kind::ALL {
            self.backlog_mut(kind).resync = Resync::Wanted;
        }
    }

    pub fn progress(&self, kind: Kind) -> Progress {
        let backlog = self.backlog(kind);
        let waiting = backlog
            .failed
            .keys()
            .filter(|row| !backlog.queued.contains(row));
        Progress {
            in_sync: backlog.in_sync,
            caught_up: backlog.caught_up,
            wanted: self.state.count(kind),
            dirty: backlog.queued.len() + waiting.count(),
            failed: backlog.failed.len(),
        }
    }

    /// Whether a row waits for a write. None does before its kind's first resync.
    pub fn is_dirty(&self, row: RowKey) -> bool {
        let backlog = self.backlog(row.kind());
        backlog.queued.contains(&row) || backlog.failed.contains_key(&row)
    }

    /// Every row that was dirty before this time has been tried since. It moves on even while rows
    /// change faster than they are written. Policy has none.
    pub fn tried_through(&self, kind: Kind) -> Option<Instant> {
        self.backlog(kind).tried_through
    }

    /// Whether the last resync that was asked for has succeeded.
    pub fn is_compared(&self, kind: Kind) -> bool {
        matches!(self.backlog(kind).resync, Resync::Done)
    }

    /// The rows whose last write failed, or why the kind as a whole could not be resynced. `None`
    /// while the kind is held back.
    pub fn failures(&self, kind: Kind) -> Option<Result<BTreeMap<RowKey, WriteError>, WriteError>> {
        let backlog = self.backlog(kind);
        let failed = backlog.failed.iter();
        self.may_write(kind).then(|| match &backlog.resync {
            Resync::Failed(_, error) => Err(error.clone()),
            _ => Ok(failed.map(|(row, (_, why))| (*row, why.clone())).collect()),
        })
    }

    /// When [`Self::pass`] next has work, if nothing else is updated.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let due = |backlog: &Backlog| {
            let resync = match backlog.resync {
                Resync::Wanted => backlog.in_sync.then_some(now),
                Resync::Failed(retry, _) => Some(retry.due),
                Resync::Done => None,
            };
            let queued = (!backlog.queued.is_empty()).then_some(now);
            let retries = backlog.failed.values().map(|(retry, _)| retry.due);
            retries.chain(resync).chain(queued).min()
        };
        let open = Kind::ALL.into_iter().filter(|kind| self.may_write(*kind));
        open.filter_map(|kind| due(self.backlog(kind))).min()
    }

    /// Writes a batch of each kind that is due, in dependency order.
    pub fn pass(&mut self, writers: &mut Writers<'_>, now: Instant) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        for kind in Kind::ALL {
            if !self.may_write(kind) {
                continue;
            }
            outcomes.extend(self.compare(kind, writers, now));
            self.write(kind, writers, now, &mut outcomes);
            let backlog = self.backlog_mut(kind);
            let compared = matches!(backlog.resync, Resync::Done) || !backlog.in_sync;
            let tried = backlog.queued.is_empty() || backlog.tried_through.is_some();
            backlog.caught_up |= compared && tried;
        }
        outcomes
    }

    fn may_write(&self, kind: Kind) -> bool {
        let backlog = self.backlog(kind);
        (backlog.in_sync || backlog.piecemeal)
            && match kind {
                Kind::Node => self.state.node.is_some(),
                // A starting agent must renew its addresses even if the API server is away.
                Kind::Egress => self.node_written || !backlog.in_sync,
                _ => self.node_written,
            }
    }

    fn compare(&mut self, kind: Kind, writers: &mut Writers<'_>, now: Instant) -> Option<Outcome> {
        let backlog = self.backlog(kind);
        // Policy is written only on top of a resync, so a change to it is a reason to try again.
        let urged = kind == Kind::Policy && !backlog.queued.is_empty();
        let last = match backlog.resync {
            Resync::Wanted if backlog.in_sync => None,
            Resync::Failed(retry, _) if urged || retry.due <= now => Some(retry),
            _ => return None,
        };
        let results = [
            writers.datapath.resync(&self.state, kind),
            writers.host.resync(&self.state, kind),
        ];
        let backlog = self.backlog_mut(kind);
        backlog.compared = true;
        backlog.resync = Resync::Done;
        if !backlog.caught_up {
            // Only a round that begins now takes in all that this finds.
            (backlog.resume, backlog.round_began, backlog.tried_through) = (None, None, None);
        }
        let mut outcome = None;
        for result in results {
            match result {
                // A failed row keeps its backoff: its own half-made write may be the drift.
                Ok(rows) => backlog.queued.extend(
                    rows.into_iter()
                        .filter(|row| !backlog.failed.contains_key(row)),
                ),
                Err(error) => {
                    let retry = Retry::after(last, now);
                    backlog.resync = Resync::Failed(retry, error.clone());
                    outcome = Some(Outcome::ResyncFailed {
                        kind,
                        error,
                        attempts: retry.attempts,
                    });
                }
            }
        }
        if kind == Kind::Policy && outcome.is_some() {
            // A few rows on top of unknown others could allow too much. The next resync finds them.
            backlog.queued.clear();
            backlog.failed.clear();
        }
        outcome
    }

    fn write(
        &mut self,
        kind: Kind,
        writers: &mut Writers<'_>,
        now: Instant,
        outcomes: &mut Vec<Outcome>,
    ) {
        let mut errors = BTreeMap::new();
        let mut batch;
        if kind == Kind::Policy {
            batch = self.backlog_mut(kind).transaction(now);
            let rows = batch.iter().copied().collect();
            self.apply([writers.host, writers.datapath], rows, &mut errors);
            batch.extend(errors.keys());
        } else {
            batch = self.backlog_mut(kind).next_batch(batch_size(kind), now);
            // Removals go first: they free the addresses and the room that the others may need.
            let (kept, removed) = batch.iter().partition(|row| self.state.contains(row));
            if kind == Kind::Service {
                self.apply([writers.host, writers.datapath], removed, &mut errors);
                self.apply([writers.datapath, writers.host], kept, &mut errors);
            } else {
                self.apply([writers.datapath, writers.host], removed, &mut errors);
                self.apply([writers.host, writers.datapath], kept, &mut errors);
            }
        }

        for row in batch {
            let failed = &mut self.backlog_mut(kind).failed;
            let last = failed.remove(&row).map(|(retry, _)| retry);
            if let Some(error) = errors.remove(&row) {
                let retry = Retry::after(last, now);
                failed.insert(row, (retry, error.clone()));
                outcomes.push(Outcome::Failed {
                    failure: Failure { row, error },
                    attempts: retry.attempts,
                });
                continue;
            }
            outcomes.push(Outcome::Written(row));
            if row == RowKey::Node {
                self.node_written = true;
                // A new gateway has lost its routes, and a new mode changes how peers are reached.
                self.resync(Kind::Peer);
                self.resync(Kind::Egress);
            }
        }
    }

    /// Gives `rows` to each writer in turn. A row that fails goes no further.
    fn apply(
        &self,
        order: [&mut dyn Writer; 2],
        mut rows: Vec<RowKey>,
        errors: &mut BTreeMap<RowKey, WriteError>,
    ) {
        for writer in order {
            if rows.is_empty() {
                return;
            }
            let failures = writer.apply(&self.state, &rows);
            errors.extend(
                failures
                    .into_iter()
                    .map(|failure| (failure.row, failure.error)),
            );
            rows.retain(|row| !errors.contains_key(row));
        }
    }

    fn backlog(&self, kind: Kind) -> &Backlog {
        &self.backlogs[kind as usize]
    }

    fn backlog_mut(&mut self, kind: Kind) -> &mut Backlog {
        &mut self.backlogs[kind as usize]
    }
}
