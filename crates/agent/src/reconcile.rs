//! The one loop that writes to the kernel, and the handle through which features give it rows.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use seine_datapath::{Counters, Datapath};
use seine_host::Host;
use seine_model::{
    Failure, Kind, NodeNetwork, Outcome, Progress, Reconciler, RowKey, Update, WriteError, Writers,
};
use tokio::sync::{oneshot, watch};

use crate::Error;

const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);
/// A Node that cannot be set up at all, say for lack of a kernel module, is better shown as a
/// failing container with its reason than as one that never turns ready.
const FIRST_NODE_ATTEMPTS: u32 = 5;

/// Each kind's progress, in the order of [`Kind::ALL`].
pub type AllProgress = [Progress; Kind::ALL.len()];

type Written = mpsc::Sender<Result<(), WriteError>>;

enum Message {
    Update(Vec<Update>),
    Write(Update, Written),
    InSync(Kind),
    Resync(Kind),
    Counters(oneshot::Sender<Result<Counters, WriteError>>),
}

#[derive(Debug, thiserror::Error)]
pub enum RowError {
    #[error("{0}")]
    Failed(WriteError),
    #[error("timed out waiting for the agent to write to the kernel")]
    TimedOut,
}

/// Messages take effect in the order in which they are sent.
#[derive(Clone)]
pub struct Rows {
    messages: mpsc::Sender<Message>,
    node: watch::Receiver<Option<NodeNetwork>>,
    progress: watch::Receiver<AllProgress>,
}

pub struct Inbox {
    messages: mpsc::Receiver<Message>,
    node: watch::Sender<Option<NodeNetwork>>,
    progress: watch::Sender<AllProgress>,
}

pub fn channel() -> (Rows, Inbox) {
    let (sender, receiver) = mpsc::channel();
    let inbox = Inbox {
        messages: receiver,
        node: watch::Sender::default(),
        progress: watch::Sender::default(),
    };
    (
        Rows {
            messages: sender,
            node: inbox.node.subscribe(),
            progress: inbox.progress.subscribe(),
        },
        inbox,
    )
}

impl Rows {
    pub fn update(&self, updates: impl IntoIterator<Item = Update>) {
        let updates = Vec::from_iter(updates);
        if !updates.is_empty() {
            self.send(Message::Update(updates));
        }
    }

    /// Updates a row and blocks until it is in the kernel. One that fails stays wanted.
    pub fn write(&self, update: Update, timeout: Duration) -> Result<(), RowError> {
        let (written, outcome) = mpsc::channel();
        self.send(Message::Write(update, written));
        outcome
            .recv_timeout(timeout)
            .map_err(|_| RowError::TimedOut)?
            .map_err(RowError::Failed)
    }

    /// Declares that every wanted row of this kind has been sent.
    pub fn in_sync(&self, kind: Kind) {
        self.send(Message::InSync(kind));
    }

    pub fn resync(&self, kind: Kind) {
        self.send(Message::Resync(kind));
    }

    pub async fn counters(&self) -> Result<Counters, WriteError> {
        let (read, counters) = oneshot::channel();
        self.send(Message::Counters(read));
        counters.await?
    }

    /// The Node's row as it was last written.
    pub fn installed_node(&self) -> watch::Receiver<Option<NodeNetwork>> {
        self.node.clone()
    }

    pub fn progress(&self) -> watch::Receiver<AllProgress> {
        self.progress.clone()
    }

    /// This fails only once the loop has ended, which ends the process.
    fn send(&self, message: Message) {
        let _ = self.messages.send(message);
    }
}

pub struct Loop {
    inbox: Inbox,
    reconciler: Reconciler,
    host: Host,
    datapath: Box<dyn Datapath>,
    waiting: HashMap<RowKey, Vec<Written>>,
}

impl Loop {
    pub fn new(inbox: Inbox, host: Host, datapath: Box<dyn Datapath>) -> Self {
        Self {
            inbox,
            reconciler: Reconciler::default(),
            host,
            datapath,
            waiting: HashMap::new(),
        }
    }

    pub fn run(mut self) -> Result<Infallible, Error> {
        let mut next_expiry = Instant::now();
        loop {
            let now = Instant::now();
            if now >= next_expiry {
                if let Err(error) = self.datapath.expire() {
                    tracing::warn!(%error, "cannot expire connections");
                }
                next_expiry = now + EXPIRY_INTERVAL;
            }
            self.receive(
                self.reconciler
                    .next_due(now)
                    .map_or(next_expiry, |due| due.min(next_expiry)),
            )?;

            let mut writers = Writers {
                host: &mut self.host,
                datapath: self.datapath.as_mut(),
            };
            for outcome in self.reconciler.pass(&mut writers, Instant::now()) {
                self.report(outcome)?;
            }
            self.inbox
                .progress
                .send_replace(Kind::ALL.map(|kind| self.reconciler.progress(kind)));
        }
    }

    /// Waits for a message or the deadline, then takes all that are there.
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
                Message::Write(update, written) => {
                    let row = update.key();
                    self.reconciler.update(update);
                    self.reconciler.rewrite(row);
                    self.waiting.entry(row).or_default().push(written);
                }
                Message::InSync(kind) => self.reconciler.mark_in_sync(kind),
                Message::Resync(kind) => self.reconciler.resync(kind),
                Message::Counters(read) => drop(read.send(self.datapath.counters())),
            }
        }
        Ok(())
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
                (row, Err(error))
            }
            Outcome::ResyncFailed {
                kind,
                error,
                attempts,
            } => {
                if attempts.is_power_of_two() {
                    tracing::warn!(kind = kind.name(), %error, attempts, "cannot read the kernel; will retry");
                }
                return Ok(());
            }
        };
        for written in self.waiting.remove(&row).into_iter().flatten() {
            // The writer may have stopped waiting.
            let _ = written.send(result.clone());
        }
        Ok(())
    }
}
