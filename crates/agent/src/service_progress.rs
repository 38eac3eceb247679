//! How far the kernel is behind the Service rows. The loop keeps this, for the health checks.

use std::collections::BTreeSet;
use std::time::Instant;

use seine_model::{DesiredState, Failure, Frontend, Kind, Reconciler, RowKey, WriteError, Writer};
use tokio::sync::{oneshot, watch};

/// Comes when some rows are in the kernel. Dropping it ends the wait.
pub struct Receipt(oneshot::Receiver<()>);

pub struct Request {
    rows: Vec<Frontend>,
    written: oneshot::Sender<()>,
}

pub fn request(rows: Vec<Frontend>) -> (Request, Receipt) {
    let (written, receipt) = oneshot::channel();
    (Request { rows, written }, Receipt(receipt))
}

impl Request {
    pub fn grant(self) {
        // The Service may have changed again.
        let _ = self.written.send(());
    }
}

impl Receipt {
    /// True once only.
    pub fn has_come(&mut self) -> bool {
        self.0.try_recv().is_ok()
    }
}

#[derive(Default)]
pub struct ServiceProgress {
    requests: Vec<Request>,
    /// The rows whose last write the host refused. Those that the datapath refuses do not make the
    /// Node unhealthy: a Service that does not fit fails on every Node, and all would lose their
    /// traffic together.
    refused_by_host: BTreeSet<RowKey>,
    settled: watch::Sender<Option<Instant>>,
}

impl ServiceProgress {
    /// The kernel has had every change to a Service row from before this time. The loop moves it on
    /// every few seconds, so it stands still if the loop does. `None` until every row has been tried.
    pub fn settled(&self) -> watch::Receiver<Option<Instant>> {
        self.settled.subscribe()
    }

    pub fn add(&mut self, request: Request) {
        self.requests.push(request);
    }

    /// The host as a pass should use it.
    pub fn watching<'a>(&'a mut self, host: &'a mut dyn Writer) -> Watched<'a> {
        let refused = &mut self.refused_by_host;
        Watched { host, refused }
    }

    pub fn after_pass(&mut self, reconciler: &Reconciler) {
        self.requests.retain(|it| !it.written.is_closed());
        let caught_up = reconciler.progress(Kind::Service).caught_up;
        let compared = reconciler.is_compared(Kind::Service);
        if caught_up || compared {
            // Each row counts once it has been written, though it may be dirty again by the last.
            let written = self.requests.extract_if(.., |request| {
                (request.rows).retain(|row| reconciler.is_dirty(RowKey::Service(*row)));
                request.rows.is_empty()
            });
            written.for_each(Request::grant);
        }
        let is_sound = compared && self.refused_by_host.is_empty();
        if caught_up
            && (is_sound || self.settled.borrow().is_none())
            && let Some(time) = reconciler.tried_through(Kind::Service)
        {
            self.settled.send_replace(Some(time));
        }
    }
}

pub struct Watched<'a> {
    host: &'a mut dyn Writer,
    refused: &'a mut BTreeSet<RowKey>,
}

impl Writer for Watched<'_> {
    fn apply(&mut self, state: &DesiredState, rows: &[RowKey]) -> Vec<Failure> {
        let failures = self.host.apply(state, rows);
        for row in rows {
            self.refused.remove(row);
        }
        let refused = failures.iter().map(|failure| failure.row);
        (self.refused).extend(refused.filter(|row| row.kind() == Kind::Service));
        failures
    }

    fn resync(&mut self, state: &DesiredState, kind: Kind) -> Result<Vec<RowKey>, WriteError> {
        self.host.resync(state, kind)
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::time::Duration;

    use seine_model::{Family, Protocol, Service, Update, Writers};

    use super::*;
    use crate::peers::network::tests::build;

    /// Takes every row but one, and writes nowhere.
    #[derive(Default)]
    struct Refusing {
        row: Option<RowKey>,
        unreadable: bool,
    }

    impl Writer for Refusing {
        fn apply(&mut self, _: &DesiredState, rows: &[RowKey]) -> Vec<Failure> {
            let refused = self.row.filter(|row| rows.contains(row));
            let error = io::Error::other("refused").into();
            Vec::from_iter(refused.map(|row| Failure { row, error }))
        }

        fn resync(&mut self, _: &DesiredState, _: Kind) -> Result<Vec<RowKey>, WriteError> {
            match self.unreadable {
                true => Err(io::Error::other("unreadable").into()),
                false => Ok(Vec::new()),
            }
        }
    }

    struct Bed {
        progress: ServiceProgress,
        reconciler: Reconciler,
        host: Refusing,
        datapath: Refusing,
        now: Instant,
    }

    fn frontend(port: u16) -> Frontend {
        Frontend::on_node(Family::V4, port, Protocol::Tcp)
    }

    impl Bed {
        fn new() -> Self {
            let mut reconciler = Reconciler::default();
            let node = build("", &["10.244.0.0/24"], &["198.18.0.1"], 1500).unwrap();
            reconciler.update(Update::Node(Box::new(node)));
            reconciler.mark_in_sync(Kind::Node);
            Self {
                progress: ServiceProgress::default(),
                reconciler,
                host: Refusing::default(),
                datapath: Refusing::default(),
                now: Instant::now(),
            }
        }

        fn in_sync() -> Self {
            let mut bed = Self::new();
            bed.reconciler.mark_in_sync(Kind::Service);
            assert!(bed.settles());
            bed
        }

        fn want(&mut self, port: u16) -> Receipt {
            let row = Update::Service(frontend(port), Some(Service::default()));
            self.reconciler.update(row);
            let (request, receipt) = request(vec![frontend(port)]);
            self.progress.add(request);
            receipt
        }

        /// Runs a pass, late enough for any retry.
        fn settles(&mut self) -> bool {
            self.now += Duration::from_mins(1);
            let mut writers = Writers {
                host: &mut self.progress.watching(&mut self.host),
                datapath: &mut self.datapath,
            };
            self.reconciler.pass(&mut writers, self.now);
            self.progress.after_pass(&self.reconciler);
            *self.progress.settled().borrow() == Some(self.now)
        }
    }

    #[test]
    fn nothing_counts_as_written_before_the_kernel_has_been_compared() {
        let mut bed = Bed::new();
        let mut receipt = bed.want(1);
        assert!(!bed.settles() && !receipt.has_come());
        bed.reconciler.mark_in_sync(Kind::Service);
        bed.host.unreadable = true;
        assert!(!bed.settles() && !receipt.has_come());
        bed.host.unreadable = false;
        assert!(bed.settles() && receipt.has_come());

        bed.host.unreadable = true;
        bed.reconciler.resync(Kind::Service);
        assert!(!bed.settles());
    }

    #[test]
    fn rows_that_change_faster_than_they_are_written_are_no_more_than_two_rounds_behind() {
        let mut bed = Bed::new();
        let ports = 1..=8000;
        ports.clone().for_each(|port| drop(bed.want(port)));
        bed.reconciler.mark_in_sync(Kind::Service);
        let (request, mut receipt) = request(ports.clone().map(frontend).collect());
        bed.progress.add(request);
        for pass in 1..30 {
            for port in ports.clone() {
                bed.reconciler.rewrite(RowKey::Service(frontend(port)));
            }
            assert!(!bed.settles());
            let lag = bed.progress.settled.borrow().map(|time| bed.now - time);
            assert_eq!(lag.is_some(), pass >= 4, "{pass}");
            assert!(lag <= Some(Duration::from_mins(8)), "{pass}: {lag:?}");
            assert_eq!(receipt.has_come(), pass == 4, "{pass}");
        }
    }

    #[test]
    fn a_row_that_does_not_fit_holds_back_only_its_own_receipt() {
        let mut bed = Bed::in_sync();
        bed.datapath.row = Some(RowKey::Service(frontend(1)));
        let (mut large, mut other) = (bed.want(1), bed.want(2));
        assert!(bed.settles() && !large.has_come() && other.has_come());
        bed.datapath.row = None;
        assert!(bed.settles() && large.has_come());
    }

    #[test]
    fn the_node_is_behind_while_the_host_refuses_a_row_or_rows_wait_their_turn() {
        let mut bed = Bed::in_sync();
        bed.host.row = Some(RowKey::Service(frontend(1)));
        bed.want(1);
        assert!(!bed.settles() && !bed.settles());
        assert!(bed.progress.requests.is_empty());
        bed.host.row = None;
        assert!(bed.settles());

        (2..3200).for_each(|port| drop(bed.want(port)));
        assert!(!bed.settles() && bed.settles());
    }
}
