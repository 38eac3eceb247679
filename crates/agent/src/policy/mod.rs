//! Network policy: turns the controller's view into rows, and reports what has become of them.
//!
//! The link, CNI calls, the loop and the saver each do their step on their own thread, under one
//! lock. Rows are sent under it too, so that they reach the loop in order.

mod gate;
mod index;
mod listing;
pub mod log;
mod report;
#[cfg(test)]
pub mod samples;

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use seine_api::protocol::{Attachments, Batch, FromAgent};
use seine_model::policy::{Delta, View};
use seine_model::{PodLink, Update};
use tokio::sync::Notify;
use tracing::{info, warn};

use crate::link::Follower;
use crate::reconcile::{Enforcement, Rows, Transaction};
use crate::saved::{self, SavedView, Unusable};
pub use gate::NotAdmitted;
use index::Index;
pub use index::{AddressAdvice, Identity, Occupant};
pub use listing::{Figures, GroupUse};
use log::Names;
use report::Reporter;

/// How long a starting agent waits for a controller before it turns to the saved view.
const FALLBACK_AFTER: Duration = Duration::from_secs(5);

pub struct Feature {
    state: Mutex<State>,
    /// For threads that wait for the view, the stream or the kernel.
    changed: Condvar,
    /// For the link, when there may be something to send.
    news: Notify,
    rows: Rows,
    saved: SavedView,
    /// Log lines that could not be written.
    unlogged: AtomicU64,
}

struct State {
    index: Index,
    reporter: Reporter,
    names: Names,
    /// The number of the last transaction.
    number: u64,
    stream: Stream,
    /// Why the saved view was of no use, once it has been turned to.
    no_fallback: Option<String>,
}

enum Stream {
    Up { told: Attachments },
    Down { reason: String },
}

impl Feature {
    pub fn new(fail_open: bool, rows: Rows, saved: SavedView) -> Self {
        let reason = "the agent has just started".to_owned();
        Self {
            state: Mutex::new(State {
                index: Index::new(fail_open),
                reporter: Reporter::default(),
                names: Names::default(),
                number: 0,
                stream: Stream::Down { reason },
                no_fallback: None,
            }),
            changed: Condvar::new(),
            news: Notify::new(),
            rows,
            saved,
            unlogged: AtomicU64::new(0),
        }
    }

    /// Turns to the saved view unless a controller has answered by then.
    pub async fn fall_back(&self) {
        let saved = self.saved.read();
        if let Ok(view) = &saved {
            // Even a stale view names most of what was logged while no agent ran.
            self.state().names.recall(view, Instant::now());
        }
        let saved = saved.and_then(|view| self.saved.check_current().map(|()| view));
        tokio::time::sleep(FALLBACK_AFTER).await;
        let mut state = self.state();
        if !state.index.has_view() {
            self.go_without_controller(&mut state, saved);
        }
    }

    /// Saves the view whenever that is due. It blocks.
    pub fn keep_saved(&self) -> Infallible {
        loop {
            let through = self.saved.save(|| {
                let state = self.state();
                (state.index.view().clone(), state.number)
            });
            self.state().reporter.saved(through);
            self.news.notify_one();
        }
    }

    /// For an orderly stop. It blocks, but not for long.
    pub fn flush(&self) {
        self.saved.flush();
    }

    pub fn enforced(&self, enforcement: Enforcement) {
        let state = &mut *self.state();
        state.reporter.enforced(enforcement, &state.index);
        self.changed.notify_all();
        self.news.notify_one();
    }

    /// Why the view is missing or may be out of date.
    pub fn outage(&self) -> String {
        self.state().outage()
    }

    fn go_without_controller(&self, state: &mut State, saved: Result<View, Unusable>) {
        match saved {
            Ok(view) => {
                let (reason, policies) = (state.outage(), view.policies.len());
                warn!(%reason, policies, "using the saved view until a controller answers");
                self.apply(state, View::default().changes_to(&view));
                state.reporter.saved(state.number);
            }
            Err(unusable) => {
                let path = self.saved.path().display();
                state.no_fallback = Some(format!("the saved view {path} {unusable}"));
                let reason = state.outage();
                if state.index.fail_open() {
                    warn!(%reason, "running Pods keep their policies and Egress, and by failOpen new Pods have neither");
                    self.send(state, Vec::new());
                } else {
                    warn!(%reason, "running Pods keep their policies and Egress, and new Pods wait");
                }
                self.changed.notify_all();
            }
        }
    }

    fn take(&self, state: &mut State, batch: Batch) {
        let (delta, snapshot) = match batch {
            Batch::Snapshot(view) => (state.index.view().changes_to(&view), true),
            Batch::Delta(delta) => (delta, false),
        };
        let patience = match state.index.has_view() {
            true => saved::patience(state.index.view(), &delta),
            // Nothing is known of the file, and even an empty view is worth having.
            false => Some(Duration::ZERO),
        };
        if let Some(patience) = patience {
            self.saved.outdate(patience);
        }
        self.apply(state, delta);
        if snapshot {
            state.reporter.restart(state.number);
            let view = state.index.view();
            let (policies, pods) = (view.policies.len(), view.pods.len());
            info!(policies, pods, "took a snapshot from the controller");
        }
    }

    fn apply(&self, state: &mut State, delta: Delta) {
        let (view, now) = (state.index.view(), Instant::now());
        state.reporter.expect(state.number + 1, view, &delta);
        state.names.follow(view, &delta, now);
        let updates = state.index.apply(delta);
        for update in &updates {
            if let Update::Subject(link, _) = update {
                state.name(*link);
            }
        }
        self.send(state, updates);
        self.changed.notify_all();
    }

    /// Sends even no rows, so that the loop answers for the number.
    fn send(&self, state: &mut State, updates: Vec<Update>) {
        state.number += 1;
        self.rows.transact(Transaction {
            number: state.number,
            updates,
            in_sync: state.index.has_view(),
        });
    }

    fn count_unlogged(&self, lines: usize) {
        self.unlogged.fetch_add(lines as u64, Ordering::Relaxed);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn is_connected(&self) -> bool {
        matches!(self.stream, Stream::Up { .. })
    }

    fn outage(&self) -> String {
        let Stream::Down { reason } = &self.stream else {
            return "the controller has only just answered".to_owned();
        };
        match self.no_fallback.as_ref().filter(|_| !self.index.has_view()) {
            Some(saved) => format!("no controller answers ({reason}), and {saved}"),
            None => format!("no controller answers ({reason})"),
        }
    }

    fn name(&mut self, link: PodLink) {
        if let Some((namespace, name)) = self.index.name_at(link) {
            self.names.set_pod(link, namespace, name);
        }
    }

    /// Attachments go first: a Pod's start waits for them.
    fn outgoing(&mut self) -> Option<FromAgent> {
        let Stream::Up { told } = &mut self.stream else {
            return None;
        };
        let now = self.index.attachments();
        let gone = told.keys().filter(|pod| !now.contains_key(pod));
        let new = now.iter().filter(|(pod, now)| told.get(pod) != Some(now));
        let changed: Attachments = gone
            .map(|pod| (*pod, Default::default()))
            .chain(new.map(|(pod, addresses)| (*pod, *addresses)))
            .collect();
        *told = now;
        match changed.is_empty() {
            false => Some(FromAgent::Attachments(changed)),
            true => self.reporter.take(self.index.view()).map(FromAgent::Report),
        }
    }
}

impl Follower for Feature {
    fn attachments(&self) -> Attachments {
        self.state().index.attachments()
    }

    fn connected(&self, told: Attachments, snapshot: View) {
        let mut state = self.state();
        state.stream = Stream::Up { told };
        self.take(&mut state, Batch::Snapshot(snapshot));
    }

    fn received(&self, batch: Batch) {
        self.take(&mut self.state(), batch);
    }

    async fn next_message(&self) -> FromAgent {
        loop {
            if let Some(message) = self.state().outgoing() {
                return message;
            }
            self.news.notified().await;
        }
    }

    fn disconnected(&self, reason: String) {
        self.state().stream = Stream::Down { reason };
        self.changed.notify_all();
    }
}
