//! The one loop that writes to the kernel, and the handle through which features give it rows.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use seine_datapath::{Condition, Counters, Datapath};
use seine_host::Host;
use seine_model::{
    EgressIp, Failure, Frontend, Kind, NodeNetwork, Outcome, PodPort, Progress, Reconciler, RowKey,
    Update, WriteError, Writers,
};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{oneshot, watch};

use crate::Error;
use crate::service_progress::{self, Receipt, ServiceProgress};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);
/// A Node that cannot be set up at all, say for lack of a kernel module, is better shown as a
/// failing container with its reason than as one that never turns ready.
const FIRST_NODE_ATTEMPTS: u32 = 5;

/// Each kind's progress, in the order of [`Kind::ALL`].
pub type AllProgress = [Progress; Kind::ALL.len()];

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
}

pub struct Inbox {
    messages: mpsc::Receiver<Message>,
    node: watch::Sender<Option<NodeNetwork>>,
    progress: watch::Sender<AllProgress>,
    services: ServiceProgress,
    down_since: watch::Sender<Option<Instant>>,
}

pub fn channel() -> (Rows, Inbox) {
    let (sender, receiver) = mpsc::channel();
    let inbox = Inbox {
        messages: receiver,
        node: watch::Sender::default(),
        progress: watch::Sender::default(),
        services: ServiceProgress::default(),
        down_since: watch::Sender::default(),
    };
    (
        Rows {
            messages: sender,
            node: inbox.node.subscribe(),
            progress: inbox.progress.subscribe(),
            services_settled: inbox.services.settled(),
            down_since: inbox.down_since.subscribe(),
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

pub struct Loop {
    inbox: Inbox,
    reconciler: Reconciler,
    host: Host,
    datapath: Box<dyn Datapath>,
    waiting: HashMap<RowKey, Vec<Written>>,
    readers: Vec<Reader>,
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
            let mut outcomes = self.reconciler.pass(&mut writers, Instant::now());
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
            self.inbox
                .progress
                .send_replace(Kind::ALL.map(|kind| self.reconciler.progress(kind)));
            self.expire_if_due();
            self.answer_readers();
        }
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
