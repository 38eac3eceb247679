//! What happened in a run, and what it proved.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::plan::Kind;
use crate::Datapath;

/// One cause fails many packets.
const FAILURES_KEPT: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    /// No packet passes that both the last Realized policy and the current one deny.
    Policy,
    /// No connection between healthy Nodes breaks.
    Connection,
    /// No Pod of an Egress is seen under another address.
    Egress,
    /// No Pod address is held twice.
    Address,
    /// The lab recovers from each round.
    Recovery,
    /// Each Node's kernel has what a fresh agent would build.
    State,
    /// No link, entry, port, descriptor or memory is left over.
    Leak,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Count {
    PodsCreated,
    PodsRelabelled,
    ServiceWrites,
    PolicyWrites,
    EgressWrites,
    DeniedProbesSent,
    AllowedProbesArrived,
    AllowedStreamsArrived,
    EgressProbesArrived,
    ConnectionsOpened,
    Exchanges,
    AddressCensuses,
    EntriesCompared,
}

impl Count {
    fn name(self) -> &'static str {
        match self {
            Self::PodsCreated => "Pods created",
            Self::PodsRelabelled => "Pods relabelled",
            Self::ServiceWrites => "Writes of Services",
            Self::PolicyWrites => "Writes of policies",
            Self::EgressWrites => "Writes of Egresses and pools",
            Self::DeniedProbesSent => "Denied probes sent",
            Self::AllowedProbesArrived => "Allowed probes that arrived",
            Self::AllowedStreamsArrived => "Of those, by TCP",
            Self::EgressProbesArrived => "Probes that reached outside",
            Self::ConnectionsOpened => "Connections opened",
            Self::Exchanges => "Exchanges on open connections",
            Self::AddressCensuses => "Counts of all Pod addresses",
            Self::EntriesCompared => "Kernel entries compared",
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub seed: u64,
    pub datapath: Datapath,
    pub seconds: u64,
    /// The first few of each check.
    pub failures: BTreeMap<Check, Vec<String>>,
    faults: BTreeMap<&'static str, u32>,
    counts: BTreeMap<Count, u64>,
    /// After each round.
    recovery_seconds: Vec<f32>,
    /// Of an exchange or a handshake between healthy Nodes.
    longest_wait_seconds: f32,
    /// Of a run that failed.
    timeline: Vec<String>,
}

pub struct Record<'a> {
    start: Instant,
    say: &'a (dyn Fn(&str) + Sync),
    report: Mutex<Report>,
}

impl<'a> Record<'a> {
    pub fn new(seed: u64, datapath: Datapath, say: &'a (dyn Fn(&str) + Sync)) -> Self {
        let report = Report {
            seed,
            datapath,
            seconds: 0,
            failures: BTreeMap::new(),
            faults: BTreeMap::new(),
            counts: BTreeMap::new(),
            recovery_seconds: Vec::new(),
            longest_wait_seconds: 0.0,
            timeline: Vec::new(),
        };
        Self {
            start: Instant::now(),
            say,
            report: Mutex::new(report),
        }
    }

    fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For the timeline alone.
    pub fn trace(&self, event: impl Display) -> String {
        let line = format!("{:7.2} s  {event}", self.start.elapsed().as_secs_f32());
        self.report().timeline.push(line.clone());
        line
    }

    pub fn note(&self, event: impl Display) {
        (self.say)(&self.trace(event));
    }

    pub fn fault(&self, kind: Kind, details: &str) {
        *self.report().faults.entry(kind.name()).or_default() += 1;
        self.note(format_args!("{}{details}", kind.name()));
    }

    pub fn recovered(&self, after: Duration, delay: Option<String>) {
        self.report().recovery_seconds.push(after.as_secs_f32());
        let delay = delay.map(|it| format!(": {it}")).unwrap_or_default();
        self.note(format_args!(
            "recovered, {after:.1?} after the last fault{delay}"
        ));
    }

    pub fn count(&self, count: Count, more: u64) {
        *self.report().counts.entry(count).or_default() += more;
    }

    pub fn waited(&self, time: Duration) {
        let longest = &mut self.report().longest_wait_seconds;
        *longest = longest.max(time.as_secs_f32());
    }

    pub fn fail(&self, check: Check, what: impl Display) {
        let mut report = self.report();
        let failures = report.failures.entry(check).or_default();
        if failures.len() < FAILURES_KEPT {
            failures.push(what.to_string());
            drop(report);
            self.note(format_args!("FAILED {check:?}: {what}"));
        }
    }

    pub fn is_clean(&self) -> bool {
        self.report().failures.is_empty()
    }

    /// A check that saw nothing has not passed.
    pub fn require_evidence(&self, has_egress: bool) {
        let needed = [
            (Check::Policy, Count::DeniedProbesSent),
            (Check::Policy, Count::AllowedProbesArrived),
            (Check::Policy, Count::AllowedStreamsArrived),
            (Check::Connection, Count::Exchanges),
            (Check::Address, Count::AddressCensuses),
        ];
        let egress = has_egress.then_some((Check::Egress, Count::EgressProbesArrived));
        for (check, count) in needed.into_iter().chain(egress) {
            if self.is_clean() && self.report().counts.get(&count).is_none_or(|it| *it == 0) {
                self.fail(check, format_args!("{}: none", count.name()));
            }
        }
    }

    pub fn into_report(self) -> Report {
        let mut report = (self.report.into_inner()).unwrap_or_else(PoisonError::into_inner);
        report.seconds = self.start.elapsed().as_secs();
        if report.failures.is_empty() {
            report.timeline.clear();
        }
        report
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in &self.timeline {
            writeln!(f, "{line}")?;
        }
        let mut recoveries = self.recovery_seconds.clone();
        recoveries.sort_by(f32::total_cmp);
        let faults: u32 = self.faults.values().sum();
        writeln!(f, "\n{faults:>9}  Faults, in {} rounds", recoveries.len())?;
        for (count, number) in &self.counts {
            writeln!(f, "{number:>9}  {}", count.name())?;
        }
        if let Some(longest) = recoveries.last() {
            let median = recoveries[recoveries.len() / 2];
            writeln!(
                f,
                "{median:>7.1} s  Median recovery, and {longest:.1} s at most"
            )?;
        }
        let wait = self.longest_wait_seconds;
        writeln!(f, "{wait:>7.2} s  Longest wait between healthy Nodes\n")?;
        for (check, failures) in &self.failures {
            (failures.iter()).try_for_each(|it| writeln!(f, "FAILED {check:?}: {it}"))?;
        }
        let (seed, seconds) = (self.seed, self.seconds);
        match self.failures.is_empty() {
            true => write!(f, "Every check held for {seconds} s, with --seed {seed}."),
            false => write!(
                f,
                "It failed after {seconds} s. Repeat it with --seed {seed}."
            ),
        }
    }
}
