//! The handle through which features give rows to the one loop that writes to the kernel.

mod writer;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use seine_datapath::{Counters, Datapath};
use seine_model::{
    EgressIp, Frontend, Kind, NodeNetwork, PodPort, Progress, Reconciler, RowKey, Update,
    WriteError,
};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{oneshot, watch};

pub use self::writer::Loop;
use crate::service_progress::{self, Receipt, ServiceProgress};

/// Each kind's progress, in the order of [`Kind::ALL`].
pub type AllProgress = [Progress; Kind::ALL.len()];

/// For each kind, since when the kernel has lacked some of its rows.
type Behind = [Option<Instant>; Kind::ALL.len()];
type Inspection = Box<dyn FnOnce(&Reconciler, &mut dyn Datapath) + Send>;
type Written = mpsc::Sender<Result<(), WriteError>>;
type Reader = oneshot::Sender<Result<Arc<Counters>, WriteError>>;

/// Policy rows that take effect together.
pub struct Transaction {
    /// Higher than that of the one before.
    pub number: u64,
    pub updates: Vec<Update>,
    /// Whether all wanted rows have now been sent. Until then the kernel's others are left alone.
    pub in_sync: bool,
}

/// What has become of the policy rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enforcement {
    /// The transactions up to this number have been tried.
    pub through: u64,
    /// The rows that are not in the kernel, or why none can be relied on.
    pub failures: Result<BTreeMap<RowKey, WriteError>, WriteError>,
}

impl Default for Enforcement {
    fn default() -> Self {
        Self {
            through: 0,
            failures: Ok(BTreeMap::new()),
        }
    }
}

impl Enforcement {
    pub fn failure(&self, row: RowKey) -> Option<&WriteError> {
        let failures = self.failures.as_ref();
        failures.map_or_else(Some, |rows| rows.get(&row))
    }
}

/// An attempt to write the row of an Egress IP.
#[derive(Clone, Debug)]
pub struct EgressOutcome {
    pub address: IpAddr,
    /// As it was tried. A later one may be on its way.
    pub row: Option<EgressIp>,
    /// An error comes with the number of attempts so far.
    pub result: Result<(), (WriteError, u32)>,
}

type EgressObserver = Box<dyn FnMut(EgressOutcome) + Send>;

/// An attempt to write a row of NodePortLocal.
pub struct LocalPortOutcome {
    pub port: Frontend,
    /// As it was tried. A later one may be on its way.
    pub row: Option<PodPort>,
    pub written: bool,
}

enum Message {
    FollowLocalPorts(UnboundedSender<LocalPortOutcome>),
    Rewrite(Vec<Update>),
    FollowEgress(EgressObserver),
    Update(Vec<Update>),
    Policy(Transaction),
    Expire,
    Write(Update, Written),
    Receipt(service_progress::Request),
    InSync(Kind),
    Resync(Kind),
    ResyncAllNow,
    Counters(Reader),
    Inspect(Inspection),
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
    services_settled: watch::Receiver<Option<Instant>>,
    down_since: watch::Receiver<Option<Instant>>,
    behind: watch::Receiver<Behind>,
    /// Of the passes that wrote something.
    pub pass_seconds: Histogram,
}

pub struct Inbox {
    messages: mpsc::Receiver<Message>,
    node: watch::Sender<Option<NodeNetwork>>,
    progress: watch::Sender<AllProgress>,
    services: ServiceProgress,
    down_since: watch::Sender<Option<Instant>>,
    behind: watch::Sender<Behind>,
    pass_seconds: Histogram,
}

pub fn channel() -> (Rows, Inbox) {
    let (sender, receiver) = mpsc::channel();
    let inbox = Inbox {
        messages: receiver,
        node: watch::Sender::default(),
        progress: watch::Sender::default(),
        services: ServiceProgress::default(),
        down_since: watch::Sender::default(),
        behind: watch::Sender::new([Some(Instant::now()); Kind::ALL.len()]),
        pass_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 8)),
    };
    (
        Rows {
            messages: sender,
            node: inbox.node.subscribe(),
            progress: inbox.progress.subscribe(),
            services_settled: inbox.services.settled(),
            down_since: inbox.down_since.subscribe(),
            behind: inbox.behind.subscribe(),
            pass_seconds: inbox.pass_seconds.clone(),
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

    /// The outcome goes to the observer that [`Loop::new`] was given.
    pub fn transact(&self, transaction: Transaction) {
        self.send(Message::Policy(transaction));
    }

    /// Has later Egress rows written even before that kind is in sync. `observer` runs on the
    /// loop's thread.
    pub fn follow_egress(&self, observer: impl FnMut(EgressOutcome) + Send + 'static) {
        self.send(Message::FollowEgress(Box::new(observer)));
    }

    pub fn follow_local_ports(&self, follower: UnboundedSender<LocalPortOutcome>) {
        self.send(Message::FollowLocalPorts(follower));
    }

    /// As [`Self::update`], but each row is tried, and so has an outcome, even if it is right already.
    pub fn rewrite(&self, updates: impl IntoIterator<Item = Update>) {
        let updates = Vec::from_iter(updates);
        if !updates.is_empty() {
            self.send(Message::Rewrite(updates));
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

    /// For these Service rows as they have been sent so far.
    pub fn receipt(&self, rows: Vec<Frontend>) -> Receipt {
        let (request, receipt) = service_progress::request(rows);
        self.send(Message::Receipt(request));
        receipt
    }

    /// See [`ServiceProgress::settled`].
    pub fn services_settled(&self) -> watch::Receiver<Option<Instant>> {
        self.services_settled.clone()
    }

    /// Declares that every wanted row of this kind has been sent.
    pub fn in_sync(&self, kind: Kind) {
        self.send(Message::InSync(kind));
    }

    pub fn resync(&self, kind: Kind) {
        self.send(Message::Resync(kind));
    }

    pub fn resync_all_now(&self) {
        self.send(Message::ResyncAllNow);
    }

    pub async fn counters(&self) -> Result<Arc<Counters>, WriteError> {
        let (read, counters) = oneshot::channel();
        self.send(Message::Counters(read));
        counters.await?
    }

    /// As [`Self::counters`], with the open connections counted afresh, which reads them all.
    pub async fn current_counters(&self) -> Result<Arc<Counters>, WriteError> {
        self.send(Message::Expire);
        self.counters().await
    }

    /// Runs `job` between two passes, so all rows wait for it.
    pub async fn inspect<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Reconciler, &mut dyn Datapath) -> T + Send + 'static,
    ) -> Result<T, WriteError> {
        let (done, result) = oneshot::channel();
        self.send(Message::Inspect(Box::new(|reconciler, datapath| {
            // The caller may have stopped waiting.
            if !done.is_closed() {
                let _ = done.send(job(reconciler, datapath));
            }
        })));
        Ok(result.await?)
    }

    pub fn stop_watching(&self) {
        self.send(Message::Inspect(Box::new(|_, datapath| {
            if let Err(error) = datapath.watch(false) {
                tracing::debug!(%error, "the datapath's reports go on until its next resync");
            }
        })));
    }

    /// For how long the kernel has lacked rows of each kind, without a break.
    pub fn lag(&self) -> [Duration; Kind::ALL.len()] {
        (self.behind.borrow()).map(|since| since.map_or(Duration::ZERO, |it| it.elapsed()))
    }

    /// For how long the datapath has not forwarded, if it does not. It is known a few seconds late.
    pub fn outage(&self) -> Option<Duration> {
        self.down_since.borrow().map(|since| since.elapsed())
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
