//! Finds out whether a Node that does not answer has lost its agent or is gone.
//!
//! It counts unanswered rounds and not time, so a pause of this agent convicts no one.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use seine_model::MacAddr;

use crate::Action;
use crate::links::Links;
use crate::plan::NodeId;
use crate::roster::Health;
use crate::wire::Part;

const PERIOD: Duration = Duration::from_millis(200);
/// Between rounds, once one has had no answer.
const RETRY: Duration = Duration::from_millis(50);
/// A Node is gone after this many rounds in a row without a sign of its agent or its kernel.
const MISSES: u32 = 8;
const SILENT: Duration = Duration::from_secs(3);
/// Less than a renewed lease has left, so that the successor is waiting when it lapses.
pub const LAPSED: Duration = Duration::from_secs(20);
/// No check starts while this many are open, which bounds the load when many agents are silent.
const MAX_CHECKS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// This Node would succeed it, and watches for as long as that is so.
    Succession,
    /// Until its agent answers.
    Check,
    /// It has lapsed already. Until its agent or its kernel answers.
    Recheck,
}

struct Watch {
    purpose: Purpose,
    /// Its address on this Node's link. Without one its kernel cannot be asked.
    neighbour: Option<IpAddr>,
    mac: Option<MacAddr>,
    last: Instant,
    next: Instant,
    /// Rounds since its agent was heard of.
    unanswered: u32,
    /// The time that those took, without this agent's own pauses.
    silence: Duration,
    /// Rounds since its agent or its kernel was.
    misses: u32,
}

#[derive(Default)]
pub struct Findings {
    pub verdicts: Vec<(NodeId, Health)>,
    /// Others should try these, in case only the path from here is broken.
    pub doubts: Vec<NodeId>,
}

#[derive(Default)]
pub struct Detector {
    watches: BTreeMap<NodeId, Watch>,
    /// Grows whenever [`Self::is_silent`] may have changed.
    pub revision: u64,
}

impl Detector {
    /// Ends every succession, and drops the watches of Nodes for which `neighbour` gives `None`.
    pub fn reset(&mut self, neighbour: impl Fn(NodeId) -> Option<Option<IpAddr>>) {
        self.watches.retain(|id, watch| {
            if watch.purpose == Purpose::Succession {
                watch.purpose = Purpose::Check;
            }
            neighbour(*id).map(|it| watch.neighbour = it).is_some()
        });
    }

    pub fn watch(&mut self, id: NodeId, purpose: Purpose, neighbour: Option<IpAddr>, now: Instant) {
        let checks = self
            .watches
            .values()
            .filter(|it| it.purpose != Purpose::Succession);
        if purpose != Purpose::Succession && checks.count() >= MAX_CHECKS {
            return;
        }
        let watch = self.watches.entry(id).or_insert(Watch {
            purpose,
            neighbour,
            mac: None,
            last: now,
            next: now,
            unanswered: 0,
            silence: Duration::ZERO,
            misses: 0,
        });
        if purpose == Purpose::Succession {
            watch.purpose = purpose;
        }
    }

    /// The Node's agent is running.
    pub fn heard(&mut self, id: NodeId, now: Instant) {
        let Some(watch) = self.watches.get_mut(&id) else {
            return;
        };
        self.revision += u64::from(watch.silence >= SILENT);
        (watch.unanswered, watch.misses) = (0, 0);
        (watch.silence, watch.next) = (Duration::ZERO, now + PERIOD);
        if watch.purpose != Purpose::Succession {
            self.watches.remove(&id);
        }
    }

    pub fn answered(&mut self, address: IpAddr, mac: MacAddr) {
        self.watches.retain(|_, watch| {
            if watch.neighbour != Some(address) || watch.misses == 0 {
                return true;
            }
            (watch.mac, watch.misses, watch.next) = (Some(mac), 0, watch.last + PERIOD);
            watch.purpose != Purpose::Recheck
        });
    }

    pub fn tick(&mut self, links: &mut Links, now: Instant, actions: &mut Vec<Action>) -> Findings {
        let mut findings = Findings::default();
        self.watches.retain(|&id, watch| {
            if now < watch.next {
                return true;
            }
            if watch.unanswered > 0 {
                let before = watch.silence;
                watch.silence += now.saturating_duration_since(watch.last).min(2 * PERIOD);
                self.revision += u64::from(before < SILENT && watch.silence >= SILENT);
            }
            if let Some(health) = watch.verdict() {
                self.revision += 1;
                findings.verdicts.push((id, health));
                return false;
            }
            links.send(id, Part::Ping);
            if let Some(address) = watch.neighbour.filter(|_| watch.unanswered > 0) {
                // The whole link is asked after a miss, in case the MAC has changed.
                let mac = watch.mac.filter(|_| watch.misses == 0);
                actions.push(Action::Probe { address, mac });
            }
            if matches!(watch.unanswered, 2 | 4) || watch.unanswered % 10 == 9 {
                findings.doubts.push(id);
            }
            watch.unanswered += 1;
            watch.misses += u32::from(watch.neighbour.is_some());
            watch.last = now;
            watch.next = now + watch.neighbour.map_or(PERIOD, |_| RETRY);
            true
        });
        findings
    }

    pub fn is_silent(&self, id: NodeId) -> bool {
        self.watches.get(&id).is_some_and(|it| it.silence >= SILENT)
    }

    pub fn due(&self) -> Option<Instant> {
        self.watches.values().map(|watch| watch.next).min()
    }
}

impl Watch {
    fn verdict(&self) -> Option<Health> {
        if self.misses >= MISSES {
            return Some(Health::Gone);
        }
        (self.silence >= LAPSED).then_some(Health::Lapsed)
    }
}
