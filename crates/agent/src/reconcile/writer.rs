//! The one loop that writes to the kernel.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use seine_datapath::{Condition, Datapath};
use seine_host::Host;
use seine_model::{Failure, Kind, Outcome, Reconciler, RowKey, WriteError, Writers};
use tokio::sync::mpsc::UnboundedSender;

use super::{
    EgressObserver, EgressOutcome, Enforcement, Inbox, Inspection, LocalPortOutcome, Message,
    Reader, Written,
};
use crate::Error;

const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);
/// A Node that cannot be set up at all, say for lack of a kernel module, is better shown as a
/// failing container with its reason than as one that never turns ready.
const FIRST_NODE_ATTEMPTS: u32 = 5;

pub struct Loop {
    inbox: Inbox,
    reconciler: Reconciler,
    host: Host,
    datapath: Box<dyn Datapath>,
    waiting: HashMap<RowKey, Vec<Written>>,
    readers: Vec<Reader>,
    inspections: Vec<Inspection>,
    next_expiry: Instant,
    /// The number of the last policy transaction received.
    transaction: u64,
    /// As `observer` was last told.
    enforcement: Enforcement,
    observer: Box<dyn FnMut(Enforcement) + Send>,
    egress_observer: Option<EgressObserver>,
    port_follower: Option<UnboundedSender<LocalPortOutcome>>,
}

impl Loop {
    /// `observer` runs on the loop's thread, whenever it has news.
    pub fn new(
        inbox: Inbox,
        host: Host,
        datapath: Box<dyn Datapath>,
        observer: impl FnMut(Enforcement) + Send + 'static,
    ) -> Self {
        Self {
            inbox,
            reconciler: Reconciler::default(),
            host,
            datapath,
            waiting: HashMap::new(),
            readers: Vec::new(),
            inspections: Vec::new(),
            next_expiry: Instant::now(),
            transaction: 0,
            enforcement: Enforcement::default(),
            observer: Box::new(observer),
            egress_observer: None,
            port_follower: None,
        }
    }

    pub fn run(mut self) -> Result<Infallible, Error> {
        loop {
            let due = self.reconciler.next_due(Instant::now());
            self.receive(due.map_or(self.next_expiry, |due| due.min(self.next_expiry)))?;

            let mut writers = Writers {
                host: &mut self.inbox.services.watching(&mut self.host),
                datapath: self.datapath.as_mut(),
            };
            let start = Instant::now();
            let mut outcomes = self.reconciler.pass(&mut writers, start);
            if !outcomes.is_empty() {
                (self.inbox.pass_seconds).observe(start.elapsed().as_secs_f64());
            }
            self.inbox.services.after_pass(&self.reconciler);
            let condition = self.datapath.condition();
            self.inbox.down_since.send_modify(|since| {
                let is_down = condition != Condition::Forwarding;
                *since = is_down.then(|| since.unwrap_or_else(Instant::now));
            });
            if condition != Condition::Waiting {
                self.report_enforcement();
            }
            // A refused transaction fails all its rows for one reason, which is worth one line.
            outcomes.dedup_by(|a, b| policy_error(a).is_some_and(|a| Some(a) == policy_error(b)));
            for outcome in outcomes {
                self.report(outcome)?;
            }
            self.report_progress(start);
            self.expire_if_due();
            self.answer_readers();
            for inspection in self.inspections.drain(..) {
                inspection(&self.reconciler, self.datapath.as_mut());
            }
        }
    }

    fn report_progress(&self, start: Instant) {
        let all = Kind::ALL.map(|kind| self.reconciler.progress(kind));
        self.inbox.progress.send_replace(all);
        self.inbox.behind.send_modify(|behind| {
            for (since, progress) in behind.iter_mut().zip(all) {
                let is_behind = progress.dirty > 0 || !progress.caught_up;
                *since = is_behind.then(|| since.unwrap_or(start));
            }
        });
    }

    fn expire_if_due(&mut self) {
        let now = Instant::now();
        if now >= self.next_expiry {
            self.next_expiry = now + EXPIRY_INTERVAL;
            if let Err(error) = self.datapath.expire() {
                tracing::warn!(%error, "cannot expire connections");
            }
        }
    }

    /// One read serves them all, since it takes as long as there are rules.
    fn answer_readers(&mut self) {
        if self.readers.is_empty() {
            return;
        }
        let counters = self.datapath.counters().map(Arc::new);
        for reader in self.readers.drain(..) {
            // The reader may have stopped waiting.
            let _ = reader.send(counters.clone());
        }
    }

    /// Waits for a message or the deadline, then takes all that are there. It answers none: anyone
    /// may ask for metrics, and two who asked again at once would keep it from ever returning.
    fn receive(&mut self, deadline: Instant) -> Result<(), Error> {
        let first = match self
            .inbox
            .messages
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            Ok(message) => message,
            Err(RecvTimeoutError::Timeout) => return Ok(()),
            Err(RecvTimeoutError::Disconnected) => return Err(Error::Stopped("main")),
        };
        for message in std::iter::once(first).chain(self.inbox.messages.try_iter()) {
            match message {
                Message::Update(updates) => updates
                    .into_iter()
                    .for_each(|update| self.reconciler.update(update)),
                Message::Policy(transaction) => {
                    match transaction.in_sync {
                        true => self.reconciler.mark_in_sync(Kind::Policy),
                        false => self.reconciler.write_piecemeal(Kind::Policy),
                    }
                    for update in transaction.updates {
                        self.reconciler.update(update);
                    }
                    self.transaction = transaction.number;
                }
                Message::FollowEgress(observer) => {
                    self.reconciler.write_piecemeal(Kind::Egress);
                    self.egress_observer = Some(observer);
                }
                Message::FollowLocalPorts(follower) => self.port_follower = Some(follower),
                Message::Rewrite(updates) => {
                    for update in updates {
                        self.reconciler.rewrite(update.key());
                        self.reconciler.update(update);
                    }
                }
                Message::Expire => self.next_expiry = Instant::now(),
                Message::Write(update, written) => {
                    let row = update.key();
                    self.reconciler.update(update);
                    self.reconciler.rewrite(row);
                    self.waiting.entry(row).or_default().push(written);
                }
                Message::Receipt(request) => self.inbox.services.add(request),
                Message::InSync(kind) => self.reconciler.mark_in_sync(kind),
                Message::Resync(kind) => self.reconciler.resync(kind),
                Message::ResyncAllNow => self.reconciler.resync_all_now(),
                Message::Counters(reader) => self.readers.push(reader),
                Message::Inspect(inspection) => self.inspections.push(inspection),
            }
        }
        Ok(())
    }

    /// A pass tries every dirty policy row, so it answers for all the transactions before it.
    fn report_enforcement(&mut self) {
        let Some(failures) = self.reconciler.failures(Kind::Policy) else {
            return;
        };
        let through = self.transaction;
        let now = Enforcement { through, failures };
        if now != self.enforcement {
            self.enforcement = now.clone();
            (self.observer)(now);
        }
    }

    fn report(&mut self, outcome: Outcome) -> Result<(), Error> {
        let (row, result) = match outcome {
            Outcome::Written(row) => {
                tracing::debug!(%row, "written");
                if row == RowKey::Node {
                    self.inbox
                        .node
                        .send_replace(self.reconciler.state().node.clone());
                }
                (row, Ok(()))
            }
            Outcome::Failed {
                failure: Failure { row, error },
                attempts,
            } => {
                if row == RowKey::Node
                    && attempts >= FIRST_NODE_ATTEMPTS
                    && self.inbox.node.borrow().is_none()
                {
                    return Err(Error::NodeNetwork(error));
                }
                if attempts.is_power_of_two() {
                    tracing::warn!(%row, %error, attempts, "cannot write to the kernel; will retry");
                }
                (row, Err((error, attempts)))
            }
            Outcome::ResyncFailed {
                kind,
                error,
                attempts,
            } => {
                if attempts.is_power_of_two() {
                    tracing::warn!(kind = kind.name(), %error, attempts, "cannot resync with the kernel; will retry");
                }
                return Ok(());
            }
        };
        if let (RowKey::EgressIp(address), Some(observer)) = (row, &mut self.egress_observer) {
            observer(EgressOutcome {
                address,
                row: self.reconciler.state().egress_ips.get(&address).cloned(),
                result: result.clone(),
            });
        }
        if let (RowKey::LocalPort(port), Some(follower)) = (row, &self.port_follower) {
            // The follower ends only with the process.
            let _ = follower.send(LocalPortOutcome {
                port,
                row: self.reconciler.state().local_ports.get(&port).copied(),
                written: result.is_ok(),
            });
        }
        let result = result.map_err(|(error, _)| error);
        for written in self.waiting.remove(&row).into_iter().flatten() {
            // The writer may have stopped waiting.
            let _ = written.send(result.clone());
        }
        Ok(())
    }
}

fn policy_error(outcome: &Outcome) -> Option<&WriteError> {
    match outcome {
        Outcome::Failed { failure, .. } if failure.row.kind() == Kind::Policy => {
            Some(&failure.error)
        }
        _ => None,
    }
}
