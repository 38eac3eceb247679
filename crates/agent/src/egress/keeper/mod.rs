//! Joins membership to the rows: holds and releases become rows, and written rows go back to it.
//! No I/O and no clock.

use std::collections::BTreeMap;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use seine_host::FoundEgressIp;
use seine_membership::{Action, Config, Local, MemberState, Membership, Row, SavedKeys};
use seine_model::{InterfaceName, Tenure, Update};
use tracing::info;

use super::plan::{Layout, Whereabouts};
use super::report::{self, Figures, Standing, View};
use super::table::{Hold, Table, Want};
use crate::reconcile::EgressOutcome;

/// A starting agent takes the other Nodes for alive. By then it has found those that are not.
const SETTLING: Duration = Duration::from_secs(2);
/// With less left than this, the host writes a row without its address.
const SHORTEST_LEASE: Duration = Duration::from_secs(1);

/// What the API server's objects ask for, once all are listed and the Node's row is written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    pub layout: Arc<Layout>,
    pub statics: BTreeMap<IpAddr, Whereabouts>,
}

pub struct Start {
    pub name: String,
    pub port: u16,
    pub fallback: bool,
    /// What an earlier agent left in the kernel. `None` if it left no table.
    pub found: Option<BTreeMap<IpAddr, FoundEgressIp>>,
    pub layout: Option<Arc<Layout>>,
    pub keys: SavedKeys,
}

#[derive(Clone)]
struct Lease {
    interface: InterfaceName,
    until: Option<Instant>,
}

pub struct Keeper {
    pub membership: Membership,
    name: String,
    fallback: bool,
    table: Table,
    leases: BTreeMap<IpAddr, Lease>,
    /// The writes that membership has yet to hear of.
    unconfirmed: BTreeMap<IpAddr, Row>,
    layout: Option<Arc<Layout>>,
    /// `None` until the sources are listed.
    statics: Option<BTreeMap<IpAddr, Whereabouts>>,
    /// Where new addresses go.
    interface: Option<InterfaceName>,
    has_keys: bool,
    phase: Phase,
    /// Membership's revision as the rows reflect it. `None` if something else has changed.
    reflected: Option<u64>,
    members: BTreeMap<String, MemberState>,
    view: View,
    news: bool,
    deaths: u64,
    /// Of each pool address, the last other Node that owned it.
    predecessors: BTreeMap<IpAddr, String>,
    failovers: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Membership has no plan, so it renews what it holds and takes nothing.
    Waiting,
    Settling(Instant),
    Settled,
    /// It has lost its sockets, so what it thinks of others is no evidence.
    CutOff,
}

impl Keeper {
    pub fn new(start: Start, seed: u64, now: Instant) -> Self {
        let found = || start.found.iter().flatten();
        let lease = |found: &FoundEgressIp| {
            let lease = found.pool.as_ref()?;
            let (interface, until) = (lease.interface.clone(), lease.until);
            Some(Lease { interface, until })
        };
        let leases: BTreeMap<_, _> = found()
            .filter_map(|(address, it)| Some((*address, lease(it)?)))
            .collect();
        // Without a table the Node cannot serve yet. And a file that is older than the kernel's
        // addresses would have them released.
        let usable = |layout: &Arc<Layout>| {
            start.found.is_some() && leases.keys().all(|it| layout.allows(&start.name, *it))
        };
        let mut keeper = Self {
            table: Table::new(found().filter_map(|(address, it)| Some((*address, it.mark?)))),
            layout: start.layout.filter(usable),
            has_keys: start.keys != SavedKeys::default(),
            membership: Membership::new(
                Config {
                    name: start.name.clone(),
                    port: start.port,
                    seed,
                    held: leases.iter().map(|(ip, it)| (*ip, it.until)).collect(),
                    keys: start.keys,
                },
                now,
            ),
            name: start.name,
            fallback: start.fallback,
            leases,
            unconfirmed: BTreeMap::new(),
            statics: None,
            interface: None,
            phase: Phase::Waiting,
            reflected: None,
            members: BTreeMap::new(),
            view: View::default(),
            news: true,
            deaths: 0,
            predecessors: BTreeMap::new(),
            failovers: 0,
        };
        keeper.table.replace(keeper.rows());
        keeper
    }

    pub fn want(&mut self, wanted: Wanted, revision: u64) {
        if self.phase != Phase::Waiting && self.layout.as_ref() != Some(&wanted.layout) {
            self.membership.set_plan(wanted.layout.plan());
        }
        let before = self.statics.take().unwrap_or_default();
        let here = |statics: &BTreeMap<_, _>, ip| statics.get(ip) == Some(&Whereabouts::Here);
        for address in wanted.statics.keys().filter(|it| !here(&before, *it)) {
            if here(&wanted.statics, address) {
                info!(%address, "serving a static Egress IP");
            }
        }
        for address in before.keys().filter(|it| here(&before, *it)) {
            if !here(&wanted.statics, address) {
                info!(%address, "no longer serving a static Egress IP");
            }
        }
        (self.layout, self.statics) = (Some(wanted.layout), Some(wanted.statics));
        self.view.revision = revision;
        (self.reflected, self.news) = (None, true);
    }

    /// Names the transport's link, and returns the addresses that move to it.
    pub fn set_interface(&mut self, interface: &InterfaceName) -> Vec<IpAddr> {
        self.interface = Some(interface.clone());
        self.reflected = None;
        let leases = self.leases.iter_mut();
        leases
            .filter_map(|(address, lease)| {
                let before = mem::replace(&mut lease.interface, interface.clone());
                (before != *interface).then_some(*address)
            })
            .collect()
    }

    pub fn note(&mut self, outcome: &EgressOutcome) {
        self.table.note(outcome);
        self.reflected = None;
    }

    pub fn is_written(&self, address: IpAddr) -> bool {
        self.table.is_written(address)
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.table.hold(address) == Some(Hold::InKernel)
    }

    /// Returns the actions that are not rows. `can_gossip` is whether the sockets are open.
    pub fn tick(&mut self, can_gossip: bool, now: Instant) -> Vec<Action> {
        self.advance(can_gossip, now);
        let mut others = Vec::new();
        self.confirm(now);
        loop {
            for action in self.membership.tick(now) {
                others.extend(self.act(action));
            }
            let revision = self.membership.revision();
            if self.reflected.replace(revision) != Some(revision) {
                self.table.replace(self.rows());
                self.review();
            }
            if !self.confirm(now) {
                return others;
            }
        }
    }

    pub fn take_updates(&mut self) -> Vec<Update> {
        self.table.take_updates()
    }

    /// The view, if it has changed since the last call.
    pub fn take_view(&mut self) -> Option<View> {
        mem::take(&mut self.news).then(|| self.view.clone())
    }

    /// Whether every wanted row has been set, so that the kernel's others may go.
    pub fn is_complete(&self) -> bool {
        self.statics.is_some() && !self.spares_ownerless_rows()
    }

    pub fn figures(&self) -> Figures {
        let count = |state| self.members.values().filter(|it| **it == state).count();
        let standings = self.view.addresses.values();
        Figures {
            held: standings.filter(|it| **it == Standing::Held).count(),
            members: report::STATES.map(|state| (report::state_name(state), count(state))),
            deaths: self.deaths,
            failovers: self.failovers,
            datagrams: self.membership.counters(),
            ..Figures::default()
        }
    }

    fn advance(&mut self, can_gossip: bool, now: Instant) {
        self.phase = match (self.phase, &self.layout) {
            (Phase::Waiting, Some(layout)) if can_gossip => {
                self.membership.set_plan(layout.plan());
                Phase::Settling(now + SETTLING)
            }
            (Phase::Settling(until), _) if now >= until => Phase::Settled,
            (Phase::Settled, _) if !can_gossip => Phase::CutOff,
            (Phase::CutOff, _) if can_gossip => Phase::Settled,
            _ => return,
        };
        self.reflected = None;
    }

    fn act(&mut self, action: Action) -> Option<Action> {
        match action {
            Action::Hold { address, until } => {
                let before = self.leases.get(&address).map(|lease| &lease.interface);
                let interface = before.or(self.interface.as_ref())?.clone();
                let before = self.leases.insert(address, Lease { interface, until });
                if before.is_none() {
                    info!(%address, "taking an Egress IP");
                    let predecessor = self.predecessors.remove(&address);
                    let mut members = self.membership.members();
                    self.failovers += u64::from(members.any(|(name, state)| {
                        predecessor.as_deref() == Some(name) && state != MemberState::Alive
                    }));
                }
                self.unconfirmed.insert(address, Row::Held);
            }
            Action::Release { address } => {
                if self.leases.remove(&address).is_some() {
                    let owner = self.membership.ownership(address).map(|it| it.owner);
                    let reason = match owner {
                        None => "no Egress has it".to_owned(),
                        Some(Ok(owner)) if owner == self.name => "its lease is in doubt".to_owned(),
                        Some(Ok(owner)) => format!("it is {owner}'s"),
                        Some(Err(reason)) => reason.to_string(),
                    };
                    info!(%address, reason, "releasing an Egress IP");
                }
                self.unconfirmed.insert(address, Row::Released);
            }
            Action::SaveKeys(_) => {
                (self.has_keys, self.reflected) = (true, None);
                return Some(action);
            }
            _ => return Some(action),
        }
        self.reflected = None;
        None
    }

    /// Tells membership of the writes that are done, and returns whether there were any.
    fn confirm(&mut self, now: Instant) -> bool {
        let before = self.unconfirmed.len();
        self.unconfirmed.retain(|address, row| {
            let lasts = |lease: &Lease| lease.until.is_none_or(|it| it > now + SHORTEST_LEASE);
            let done = self.table.is_written(*address)
                && (*row == Row::Released
                    || self.table.hold(*address) == Some(Hold::InKernel)
                        && self.leases.get(address).is_some_and(lasts));
            if done {
                self.membership.written(*address, *row, now);
            }
            !done
        });
        self.unconfirmed.len() != before
    }

    /// With fallback an `Ownerless` row carries traffic, so a first impression must not replace it.
    fn spares_ownerless_rows(&self) -> bool {
        let has_pools = self.layout.as_ref().is_some_and(|it| !it.pools.is_empty());
        self.fallback && has_pools && matches!(self.phase, Phase::Settling(_))
    }

    fn rows(&self) -> BTreeMap<IpAddr, Want> {
        let mut rows = BTreeMap::new();
        let listed = self.layout.as_ref().filter(|_| self.statics.is_some());
        let known = listed.is_some() || self.phase != Phase::Waiting;
        if known && !self.spares_ownerless_rows() {
            for address in self.layout.iter().flat_map(|layout| layout.addresses()) {
                let want = match self.membership.ownership(address).map(|it| it.owner) {
                    Some(Err(_)) => Want::Ownerless,
                    _ => Want::Elsewhere,
                };
                rows.insert(address, want);
            }
        }
        // Membership without a plan would renew an address whose Egress has gone.
        let limit = listed.filter(|_| self.phase == Phase::Waiting);
        for (address, lease) in &self.leases {
            if limit.is_none_or(|layout| layout.allows(&self.name, *address)) {
                let Lease { interface, until } = lease.clone();
                rows.insert(*address, Want::Hold(Tenure::Pool { interface, until }));
            }
        }
        for (address, whereabouts) in self.statics.iter().flatten() {
            let row = rows.entry(*address).or_insert(match whereabouts {
                Whereabouts::Nowhere => Want::Ownerless,
                _ => Want::Elsewhere,
            });
            // The operator's address stays in service, even if a pool hands it out too.
            if *whereabouts == Whereabouts::Here {
                *row = Want::Hold(Tenure::Static);
            }
        }
        rows
    }

    fn review(&mut self) {
        // Nobody can reach a Node without an address, so it would count as alive for good.
        let nodes = self.layout.as_ref().map(|layout| &layout.nodes);
        let node = |name: &str| nodes?.get(name);
        let members = self.membership.members();
        let members =
            members.filter(|(name, _)| node(name).is_some_and(|it| !it.addresses.is_empty()));
        let members: BTreeMap<_, _> = members.map(|(name, it)| (name.to_owned(), it)).collect();
        for (node, state) in &members {
            if self.members.get(node).unwrap_or(&MemberState::Alive) != state {
                info!(
                    node,
                    state = report::state_name(*state),
                    "a member changed state"
                );
                self.deaths += u64::from(*state == MemberState::Gone);
            }
        }
        self.members = members;
        let pooled = self.layout.iter().flat_map(|layout| layout.addresses());
        let mut before = mem::take(&mut self.predecessors);
        self.predecessors.extend(pooled.filter_map(|address| {
            let owner = self.membership.ownership(address)?.owner.ok();
            let other = owner.filter(|owner| *owner != self.name).map(str::to_owned);
            Some((address, other.or_else(|| before.remove(&address))?))
        }));

        let statics = self.statics.iter().flat_map(|it| it.keys().copied());
        let pooled = self.layout.iter().flat_map(|layout| layout.addresses());
        let addresses = statics.chain(pooled).chain(self.leases.keys().copied());
        let standing = |address| Some((address, self.standing(address)?));
        let view = View {
            revision: self.view.revision,
            addresses: addresses.filter_map(standing).collect(),
            members: match self.phase == Phase::Settled && self.has_keys {
                true => self.members.clone(),
                false => BTreeMap::new(),
            },
        };
        self.news |= view != self.view;
        self.view = view;
    }

    fn standing(&self, address: IpAddr) -> Option<Standing> {
        match self.table.hold(address) {
            Some(Hold::InKernel) => return Some(Standing::Held),
            Some(Hold::Pending) => return Some(Standing::Pending),
            Some(Hold::Failing(error)) => return Some(Standing::Failing(error)),
            None => {}
        }
        let ownership = self.membership.ownership(address)?;
        match (ownership.owner, ownership.local) {
            _ if self.phase != Phase::Settled => None,
            (Err(reason), _) => Some(Standing::NoOwner(reason)),
            (Ok(owner), _) if self.members.get(owner) == Some(&MemberState::Lapsed) => {
                Some(Standing::OwnerAway(owner.to_owned()))
            }
            (_, Local::Blocked(mac)) => Some(Standing::Contested(mac)),
            (_, Local::Taking) if !self.has_keys => Some(Standing::NoKey),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests;
