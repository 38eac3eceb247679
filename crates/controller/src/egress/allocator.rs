//! Turns steps into writes, such that no two that may land grant one address.
//!
//! Each write is guarded by a resourceVersion, so its outcome is known for certain once the watch
//! shows another version, and not before. Until then its address is offered to nobody else. A new
//! leader does not know what its predecessor sent, so before it grants an address it *fences* each
//! Egress that may have been offered it: it gives that a new version, which voids the old writes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use seine_api::crd::{Condition, PoolStatus};
use seine_policy::{Input, Name};

use super::grant::Grant;
use super::objects::{Egress, Pool};
use super::plan::{self, Offers, Step};
use super::standing::{Cluster, Obstacle, REFUSED, Standing};
use super::vacancy::Freed;

/// The API server gives up on a request within a minute. Past this, an Egress that cannot be fenced
/// holds back no other.
const DOUBT: Duration = Duration::from_secs(70);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Egress(Name),
    Pool(Name),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub subject: Subject,
    pub version: String,
    pub edit: Edit,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    Grant(Grant),
    Disown,
    Withdraw,
    Fence,
    /// All of them, the agents' included.
    Conditions(Vec<Condition>),
    Usage(PoolStatus),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The object has another version now, by this write or not. The watch will show it.
    Superseded,
    /// The API server will not take this write, however often it is sent.
    Refused(String),
    /// It may have landed, or yet may.
    Unknown(String),
}

/// The writes to one version of an object.
#[derive(Debug, Default)]
struct Attempts {
    failures: u32,
    /// `None` while one is under way, or the watch is about to show another version.
    again: Option<Instant>,
    /// Why a grant was refused.
    refusal: Option<String>,
}

#[derive(Debug, Default)]
pub struct Allocator {
    cluster: Cluster,
    freed: Freed,
    told: BTreeMap<Name, seine_policy::Egress>,
    offers: Offers,
    /// The Egresses to whose present version an earlier leader may have sent a grant.
    doubted: HashSet<Name>,
    doubt_ends: Option<Instant>,
    attempts: HashMap<Subject, Attempts>,
}

impl Allocator {
    pub fn set_egress(&mut self, name: Name, now: Option<Egress>) {
        let before = self.cluster.egresses.remove(&name);
        if before.as_ref().map(|it| &it.version) != now.as_ref().map(|it| &it.version) {
            self.offers.remove(&name);
            self.doubted.remove(&name);
            self.attempts.remove(&Subject::Egress(name.clone()));
        }
        if let Some(address) = before.and_then(|it| it.address)
            && now.as_ref().and_then(|it| it.address) != Some(address)
        {
            self.freed.push(address);
        }
        self.cluster.egresses.extend(now.map(|now| (name, now)));
    }

    pub fn set_pool(&mut self, name: Name, now: Option<Pool>) {
        let before = self.cluster.pools.remove(&name);
        if before.as_ref().map(|it| &it.version) != now.as_ref().map(|it| &it.version) {
            self.attempts.remove(&Subject::Pool(name.clone()));
        }
        self.cluster.pools.extend(now.map(|now| (name, now)));
    }

    /// Whether that is news.
    pub fn set_node(&mut self, name: Name, addresses: Option<Vec<IpAddr>>) -> bool {
        let before = self.cluster.nodes.remove(&name);
        let news = before != addresses;
        self.cluster.nodes.extend(addresses.map(|now| (name, now)));
        news
    }

    /// What the index has yet to be told.
    pub fn take_inputs(&mut self) -> Vec<Input> {
        let standing = Standing::new(&self.cluster);
        let mut inputs = Vec::new();
        self.told.retain(|name, _| {
            let exists = self.cluster.egresses.contains_key(name);
            inputs.extend((!exists).then(|| Input::Egress(name.clone(), None)));
            exists
        });
        for (name, egress) in &self.cluster.egresses {
            let now = standing.projection(name, egress);
            if self.told.get(name) != Some(&now) {
                self.told.insert(name.clone(), now.clone());
                inputs.push(Input::Egress(name.clone(), Some(now)));
            }
        }
        inputs
    }

    /// Comes before the first writes of a term, and after lists that were read in it.
    pub fn lead(&mut self, now: Instant) {
        let egresses = self.cluster.egresses.iter();
        let open = egresses.filter(|(_, egress)| egress.may_be_granted());
        self.doubted = open.map(|(name, _)| name.clone()).collect();
        self.doubt_ends = Some(now + DOUBT);
        self.attempts.clear();
    }

    /// At most `room` writes. The outcome of each goes to [`Self::landed`].
    pub fn take_writes(&mut self, room: usize, now: Instant, clock: SystemTime) -> Vec<Write> {
        if self.doubt_ends.take_if(|end| *end <= now).is_some() {
            self.doubted.clear();
        }
        let mut writes = self.wanted(clock);
        writes.retain(|write| {
            let attempts = self.attempts.get(&write.subject);
            attempts.is_none_or(|it| it.again.is_some_and(|at| at <= now))
        });
        // Those that keep failing must not take all the room.
        writes.sort_by_key(|write| self.attempts.get(&write.subject).map(|it| it.again));
        writes.truncate(room);
        for write in &writes {
            let attempts = self.attempts.entry(write.subject.clone()).or_default();
            attempts.again = None;
            if let (Subject::Egress(name), Edit::Grant(grant)) = (&write.subject, &write.edit) {
                let offers = self.offers.entry(name.clone()).or_default();
                offers.insert(grant.address);
            }
        }
        writes
    }

    /// Whether this is the first failure on that version, and so is worth logging.
    pub fn landed(&mut self, write: &Write, outcome: &Outcome, now: Instant) -> bool {
        let version = match &write.subject {
            Subject::Egress(name) => self.cluster.egresses.get(name).map(|it| &it.version),
            Subject::Pool(name) => self.cluster.pools.get(name).map(|it| &it.version),
        };
        if version != Some(&write.version) || *outcome == Outcome::Superseded {
            return false;
        }
        let attempts = self.attempts.entry(write.subject.clone()).or_default();
        let pause = seine_model::doubling(FIRST_PAUSE, LONGEST_PAUSE, attempts.failures);
        attempts.again = Some(now + pause);
        attempts.failures = attempts.failures.saturating_add(1);
        if let (Outcome::Refused(cause), Subject::Egress(name), Edit::Grant(_) | Edit::Fence) =
            (outcome, &write.subject, &write.edit)
        {
            // Then so was the earlier leader's write.
            self.doubted.remove(name);
            attempts.refusal = Some(cause.clone());
        }
        attempts.failures == 1
    }

    /// When time alone may make a write due, given that writes were last taken at `now`.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let retries = self.attempts.values().filter_map(|it| it.again);
        let doubt = self.doubt_ends.filter(|_| !self.doubted.is_empty());
        retries.chain(doubt).filter(|at| *at > now).min()
    }

    fn wanted(&self, clock: SystemTime) -> Vec<Write> {
        let standing = Standing::new(&self.cluster);
        let steps = plan::steps(&standing, &self.offers, &self.freed);
        let mut rivals = Rivals::new(self);
        let edits = Vec::from_iter(steps.iter().map(|(name, egress, step)| match *step {
            Step::Grant { address, .. } if rivals.hold_back(name, address) => None,
            _ => self.edit(name, egress, step, clock),
        }));

        let egresses = steps.iter().zip(edits);
        let egresses = egresses.filter_map(|((name, egress, _), edit)| {
            // Any write is a fence. An offer that no longer stands would keep its address for ever.
            let fence = self.offers.contains_key(*name) || rivals.is_in_the_way(name, egress);
            Some(Write {
                edit: edit.or(fence.then_some(Edit::Fence))?,
                subject: Subject::Egress(Name::clone(name)),
                version: egress.version.clone(),
            })
        });
        let pools = self.cluster.pools.iter().filter_map(|(name, pool)| {
            let usage = plan::usage(&standing, name);
            (pool.status.as_ref() != Some(&usage)).then(|| Write {
                subject: Subject::Pool(name.clone()),
                version: pool.version.clone(),
                edit: Edit::Usage(usage),
            })
        });
        egresses.chain(pools).collect()
    }

    fn edit(&self, name: &Name, egress: &Egress, step: &Step, clock: SystemTime) -> Option<Edit> {
        let report = |result| egress.conditions_with(result, clock).map(Edit::Conditions);
        match *step {
            Step::Grant { address, automatic } => {
                let attempts = self.attempts.get(&Subject::Egress(name.clone()));
                match attempts.and_then(|it| it.refusal.clone()) {
                    // Said once, as the words may vary, and never in place of a proof.
                    Some(cause) if egress.vouched.is_none() && !egress.says(REFUSED) => {
                        report(Some(Err(Obstacle::Refused(cause))))
                    }
                    _ => Some(Edit::Grant(Grant {
                        uid: egress.uid.clone(),
                        address,
                        automatic,
                    })),
                }
            }
            Step::Disown => Some(Edit::Disown),
            Step::Withdraw => Some(Edit::Withdraw),
            Step::Report(ref result) => report(result.clone()),
        }
    }
}

/// The Egresses that a write of unknown outcome may give an address.
struct Rivals<'a> {
    doubted: &'a HashSet<Name>,
    /// Under `None` are those that may get any.
    by_address: HashMap<Option<IpAddr>, Vec<&'a Name>>,
    /// The keys under which a grant met a rival.
    met: HashSet<Option<IpAddr>>,
}

impl<'a> Rivals<'a> {
    fn new(allocator: &'a Allocator) -> Self {
        let mut by_address = HashMap::<_, Vec<_>>::new();
        for name in &allocator.doubted {
            let address = allocator.cluster.egresses[name].address;
            by_address.entry(address).or_default().push(name);
        }
        for (name, offers) in &allocator.offers {
            for address in offers {
                by_address.entry(Some(*address)).or_default().push(name);
            }
        }
        Self {
            doubted: &allocator.doubted,
            by_address,
            met: HashSet::new(),
        }
    }

    fn hold_back(&mut self, name: &Name, address: IpAddr) -> bool {
        let mut held_back = false;
        for key in [None, Some(address)] {
            let mut rivals = self.by_address.get(&key).into_iter().flatten();
            if rivals.any(|rival| *rival != name) {
                self.met.insert(key);
                held_back = true;
            }
        }
        held_back
    }

    fn is_in_the_way(&self, name: &Name, egress: &Egress) -> bool {
        self.doubted.contains(name) && self.met.contains(&egress.address)
    }
}
