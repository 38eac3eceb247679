//! Faults at random on a running lab, under churn and under probes that judge every packet.
//!
//! A run is a series of rounds. In each, a few faults overlap, and then the lab must recover. The
//! seed fixes the faults and what the churn tries; the machine decides how they interleave.

mod audit;
mod barrier;
mod census;
mod churn;
mod connections;
mod delays;
mod disk;
mod faults;
mod flows;
mod kernel;
mod plan;
mod policy;
mod probes;
mod record;
mod streams;
mod watches;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use self::barrier::Barriers;
use self::census::Census;
use self::churn::Churn;
use self::delays::Delays;
use self::plan::{Kind, Plan};
use self::policy::History;
use self::record::Record;
pub use self::record::{Check, Report};
use crate::component::Components;
use crate::egress::{self, Egresses};
use crate::namespace::finish;
use crate::wait::PATIENCE;
use crate::workload::Workload;
use crate::{Error, Host, Lab, Node, Result, chart, interrupt, wait_for};

/// What the threads of a run share.
struct Run<'a> {
    lab: &'a Lab,
    namespace: &'a str,
    record: &'a Record<'a>,
    /// Empty where the release has no Egress.
    egress_ips: Vec<std::net::IpAddr>,
    history: History,
    ways: Vec<connections::Way>,
    census: Census,
    barriers: Barriers,
    /// For each Node, a count that is odd from a cut or a reboot until the lab has recovered.
    outages: BTreeMap<Node, AtomicU32>,
    is_churning: AtomicBool,
    is_probing: AtomicBool,
}

impl Run<'_> {
    /// `None` during an outage. Two equal values mean that there was none between them.
    fn healthy_since(&self, node: Node) -> Option<u32> {
        let count = self.outages.get(&node)?.load(Ordering::SeqCst);
        count.is_multiple_of(2).then_some(count)
    }

    fn begin_outage(&self, node: Node) {
        self.outages[&node].fetch_or(1, Ordering::SeqCst);
    }

    fn is_probing(&self) -> bool {
        self.is_probing.load(Ordering::Relaxed)
    }

    /// Waits until Seine is ready, the policy is Realized and every connection can be made.
    /// Returns what it waited for longest.
    fn recover(&self) -> Result<Option<String>> {
        let mut delays = Delays::new();
        let ready = wait_for("Seine's Pods", PATIENCE, || {
            let unready = Components::fetch(self.lab).map(|it| it.unready(self.lab));
            delays.note(unready.and_then(|why| why.map_or(Ok(()), |it| Err(Error::Failed(it)))))
        });
        // This says more of a failure.
        self.lab.wait_ready().and(ready)?;
        delays.charge("the Service seine, the Lease, admission or a Node is not ready".into());
        let (begun, barrier) = (Instant::now(), self.barriers.next(self));
        wait_for("the run's Pods", PATIENCE, || delays.note(barrier.send()))?;
        wait_for("the lab to recover", PATIENCE, || {
            delays.note(barrier.require_passed())?;
            delays.note(self.history.require_realized_since(begun))?;
            delays.note(connections::require_all_paths(self))
        })?;
        for count in self.outages.values() {
            count.fetch_add(count.load(Ordering::SeqCst) % 2, Ordering::SeqCst);
        }
        Ok(delays.longest())
    }

    fn play(&self, mut plan: Plan, length: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < length && self.record.is_clean() {
            interrupt::check()?;
            let (round, leader) = (plan.round(), self.lab.leader().map(|it| it.node).ok());
            let restarts_api = round.iter().any(|it| it.kind == Kind::RestartApiServer);
            thread::scope(|scope| {
                let strike = |blow| scope.spawn(move || faults::strike(self, blow, leader));
                let threads = Vec::from_iter(round.into_iter().map(strike));
                threads.into_iter().try_for_each(finish)
            })?;
            let ended = Instant::now();
            let followed = match restarts_api {
                true => faults::restart_controller_manager(self.lab),
                false => Ok(()),
            };
            match followed.and_then(|()| self.recover()) {
                Ok(delay) => self.record.recovered(ended.elapsed(), delay),
                Err(error) => self.record.fail(Check::Recovery, error),
            }
        }
        Ok(())
    }

    /// Returns with the churn and the probes stopped.
    fn endure(&self, plan: Plan, length: Duration, churn: &mut Churn<'_>) -> Result<()> {
        thread::scope(|scope| {
            let stop = Stop(self);
            let census = scope.spawn(|| census::keep(self, scope));
            let realized = scope.spawn(|| policy::follow(self));
            let outside = scope.spawn(|| probes::watch_outside(self));
            self.recover()?;
            connections::start(self, scope);
            let churning = scope.spawn(|| churn.run(self));
            let played = self.play(plan, length);
            self.is_churning.store(false, Ordering::Relaxed);
            finish(churning);
            let played = played.and_then(|()| match self.record.is_clean() {
                true => self.recover().map(drop),
                false => Ok(()),
            });
            drop(stop);
            played.and([census, realized, outside].into_iter().try_for_each(finish))
        })
    }
}

/// Ends the threads on any way out.
struct Stop<'a>(&'a Run<'a>);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.is_churning.store(false, Ordering::Relaxed);
        self.0.is_probing.store(false, Ordering::Relaxed);
    }
}

fn require_fit(lab: &Lab, values: &Value) -> Result<()> {
    let lack = match () {
        () if lab.nodes().len() < 2 => "two Nodes",
        () if !chart::has_policies(values) => "the AntreaPolicy gate",
        () if values["networkPolicy"]["failOpen"] == true => "networkPolicy.failOpen off",
        () if values["egress"]["fallbackToNodeIP"] == true => "egress.fallbackToNodeIP off",
        () => return Ok(()),
    };
    Err(Error::Invalid(format!("chaos needs a lab with {lack}")))
}

/// Goes on for `length`, or until a check fails. `say` hears of each fault as it happens.
///
/// An error means that the run could not be made. The agents and controllers are restarted at its end.
pub fn run(lab: &Lab, seed: u64, length: Duration, say: &(dyn Fn(&str) + Sync)) -> Result<Report> {
    lab.require_seine()?;
    let values = chart::installed_values(lab)?;
    require_fit(lab, &values)?;
    let _deferred = interrupt::Deferred::begin()?;
    let record = Record::new(seed, lab.options.datapath, say);
    let mut random = fastrand::Rng::with_seed(seed);
    let disks = disk::StateDisks::mount(lab)?;
    let before = audit::Baseline::take(lab)?;

    let workload = Workload::new(lab, "chaos")?;
    let mut egress_ips = Vec::new();
    match egress::ruled_out(lab, &values) {
        Some(reason) => record.note(format!("no Egress is checked: {reason}")),
        None => (lab.addresses(Host::Outside)?.into_iter())
            .for_each(|like| egress_ips.extend(egress::addresses(like).take(1))),
    }
    let egresses = (!egress_ips.is_empty())
        .then(|| Egresses::create(lab, &workload, egress_ips.clone()))
        .transpose()?;
    egresses.as_ref().map(Egresses::owners).transpose()?;
    let run = Run {
        lab,
        namespace: &workload.namespace,
        record: &record,
        egress_ips,
        history: History::default(),
        ways: connections::Way::all_with(&values),
        census: Census::default(),
        barriers: Barriers::default(),
        outages: (lab.nodes().into_iter().map(|it| (it, AtomicU32::new(1)))).collect(),
        is_churning: AtomicBool::new(true),
        is_probing: AtomicBool::new(true),
    };
    let plan = Plan::new(random.fork(), lab.nodes());
    let mut churn = Churn::set_up(&run, random.fork())?;
    let outcome = run.endure(plan, length, &mut churn).and_then(|()| {
        record.require_evidence(!run.egress_ips.is_empty());
        if record.is_clean() {
            egresses.as_ref().map(Egresses::owners).transpose()?;
            audit::compare_with_fresh(&run, disks)?;
        }
        Ok(())
    });
    drop(churn);
    drop(run);
    let namespace = workload.namespace.clone();
    drop((egresses, workload));
    match outcome {
        Ok(()) if record.is_clean() => before.require_again(lab, &namespace, &record),
        Ok(()) => {}
        Err(Error::Interrupted) => return Err(Error::Interrupted),
        Err(error) => record.fail(Check::Recovery, error),
    }
    Ok(record.into_report())
}
