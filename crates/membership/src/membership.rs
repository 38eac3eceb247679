//! Joins the parts: datagrams feed the roster and the detector, those decide the placement, and
//! the placement says what to hold and whom to watch.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use seine_model::{Family, MacAddr};

use crate::detector::{Detector, Purpose};
use crate::holding::{Holdings, Role};
use crate::keys::{Key, Keyring};
use crate::links::Links;
use crate::placement::Placement;
use crate::plan::{Index, NodeId, Plan};
use crate::roster::{Claim, Health, Roster};
use crate::wire::Part;
use crate::{Action, Config, Counters, MemberState, Ownership, Row};

/// Each Node visits one other this often, to check on it and compare claims.
const VISIT_PERIOD: Duration = Duration::from_secs(1);
/// How many Nodes are asked to try one that does not answer.
const HELPERS: usize = 2;
/// How long a helper remembers who asked.
const ERRAND: Duration = Duration::from_millis(500);

pub struct Membership {
    me: NodeId,
    random: fastrand::Rng,
    /// `None` until the first one is set.
    plan: Option<Plan>,
    subnets: Vec<IpNet>,
    links: Links,
    roster: Roster,
    detector: Detector,
    holdings: Holdings,
    placement: Placement,
    /// Whether the plan or the subnets have changed since the placement was made.
    stale: bool,
    placements: u64,
    /// The Nodes yet to be visited in this shuffled pass.
    tour: Vec<NodeId>,
    visit_at: Instant,
    /// By the Node in doubt and the one that asked: until when to vouch.
    errands: BTreeMap<(NodeId, NodeId), Instant>,
}

impl Membership {
    pub fn new(config: Config, now: Instant) -> Self {
        let (me, keyring) = (NodeId::of(&config.name), Keyring::new(config.keys, now));
        Self {
            me,
            random: fastrand::Rng::with_seed(config.seed),
            plan: None,
            subnets: Vec::new(),
            links: Links::new(me, config.port, config.seed, keyring, now),
            roster: Roster::default(),
            detector: Detector::default(),
            holdings: Holdings::new(config.held, now),
            placement: Placement::default(),
            stale: false,
            placements: 0,
            tour: Vec::new(),
            visit_at: now,
            errands: BTreeMap::new(),
        }
    }

    /// Owners follow at the next tick. A Node that is new to the plan is taken for alive.
    pub fn set_plan(&mut self, plan: Plan) {
        self.roster.set_plan(&plan);
        (self.plan, self.stale) = (Some(plan), true);
    }

    /// The subnets of this Node's link. Only a Node in one of them can be found gone from here.
    pub fn set_subnets(&mut self, subnets: Vec<IpNet>) {
        self.stale |= self.subnets != subnets;
        self.subnets = subnets;
    }

    /// The first is preferred. An empty list changes nothing.
    pub fn set_keys(&mut self, keys: Vec<Key>, now: Instant) {
        self.links.keyring.set(keys, now);
    }

    /// Takes any bytes from the UDP port.
    pub fn receive(&mut self, datagram: &[u8], now: Instant) {
        let is_member = |id| self.plan.as_ref().is_some_and(|it| it.index(id).is_some());
        let Some((from, parts)) = self.links.receive(datagram, is_member, now) else {
            return;
        };
        self.detector.heard(from, now);
        let askers = (from, NodeId(0))..=(from, NodeId(u64::MAX));
        for ((_, asker), until) in self.errands.extract_if(askers, |_, _| true) {
            if now < until {
                self.links.send(asker, Part::Vouch(from));
            }
        }
        for part in parts {
            self.take(from, part, now);
        }
        let claim = self.roster.claim(from);
        if claim.health != Health::Alive {
            self.links.send(from, Part::Rumour(from, claim));
        }
    }

    /// Takes another host's ARP or ND answer, or its announcement.
    pub fn answered(&mut self, address: IpAddr, mac: MacAddr, now: Instant) {
        self.detector.answered(address, mac);
        self.holdings.answered(address, mac, now);
    }

    /// Takes the outcome of the latest [`Action::Hold`] or [`Action::Release`] of an address.
    pub fn written(&mut self, address: IpAddr, row: Row, now: Instant) {
        self.holdings.written(address, row, &mut self.links, now);
    }

    /// Call it after any input, and when it is [due](Self::due).
    pub fn tick(&mut self, now: Instant) -> Vec<Action> {
        let mut actions = Vec::from_iter(self.links.keyring.tick(now).map(Action::SaveKeys));
        let gossips = self.gossips();
        self.place(now);
        if gossips {
            self.visit(now);
            // A verdict can give this Node another to watch.
            while self.detect(now, &mut actions) {}
        }
        let rumours = self.roster.spread(now);
        if !rumours.is_empty()
            && let Some(peer) = self.pick(&[])
        {
            rumours.into_iter().for_each(|it| self.links.send(peer, it));
        }
        self.holdings
            .tick(gossips, &mut self.links, now, &mut actions);
        let (plan, me) = (&self.placement.plan, self.me);
        self.links
            .flush(|to| route(plan, me, to), now, &mut actions);
        actions
    }

    /// When to tick next, if no input comes first.
    pub fn due(&self) -> Option<Instant> {
        let gossip = self.detector.due().into_iter().chain([self.visit_at]).min();
        let gossip = gossip.filter(|_| self.gossips());
        let timers = [gossip, self.roster.due(), self.holdings.due()];
        timers.into_iter().flatten().min()
    }

    /// Changes whenever [`Self::ownership`] or [`Self::members`] may have.
    pub fn revision(&self) -> u64 {
        self.placements + self.detector.revision + self.holdings.revision
    }

    /// `None` if the address is not in the plan.
    pub fn ownership(&self, address: IpAddr) -> Option<Ownership<'_>> {
        let plan = &self.placement.plan;
        let owner = self.placement.owners[plan.position(address)?];
        Some(Ownership {
            owner: owner.map(|index| plan.members()[index].name.as_str()),
            local: self.holdings.local(address),
        })
    }

    /// The Nodes of the plan by name, this one included.
    pub fn members(&self) -> impl Iterator<Item = (&str, MemberState)> {
        self.placement.plan.members().iter().map(|member| {
            let state = match self.roster.health(member.id) {
                Health::Alive if self.detector.is_silent(member.id) => MemberState::Silent,
                Health::Alive => MemberState::Alive,
                Health::Lapsed => MemberState::Lapsed,
                Health::Gone => MemberState::Gone,
            };
            (member.name.as_str(), state)
        })
    }

    pub fn counters(&self) -> Counters {
        self.links.counters
    }

    /// Without a key or a plan it hears nobody, so it must neither judge nor take.
    fn gossips(&self) -> bool {
        self.plan.is_some() && self.links.keyring.preferred().is_some()
    }

    fn take(&mut self, from: NodeId, part: Part, now: Instant) {
        match part {
            Part::Ping => self.links.send(from, Part::Pong),
            Part::Pong => {}
            Part::Ask(id) => {
                self.errands.insert((id, from), now + ERRAND);
                self.links.send(id, Part::Ping);
            }
            Part::Vouch(id) => self.detector.heard(id, now),
            Part::Rumour(id, claim) | Part::Verdict(id, claim) if id == self.me => {
                self.refute(from, claim, now);
            }
            Part::Rumour(id, claim) | Part::Verdict(id, claim) => {
                if self.plan.as_ref().is_none_or(|it| it.index(id).is_none()) {
                    return;
                }
                if self.roster.learn(id, claim, now) && claim.health == Health::Alive {
                    self.detector.heard(id, now);
                }
                if matches!(part, Part::Verdict(..)) && self.roster.claim(id) == claim {
                    self.roster.enforce(id);
                }
            }
            Part::Digest(theirs) | Part::Compare(theirs) => {
                let own = self.roster.digest();
                if own != theirs {
                    self.roster.all().for_each(|it| self.links.send(from, it));
                    if matches!(part, Part::Digest(_)) {
                        self.links.send(from, Part::Compare(own));
                    }
                }
            }
            Part::Handover(step, address) => {
                self.holdings
                    .handover(from, step, address, &mut self.links, now);
            }
        }
    }

    fn refute(&mut self, from: NodeId, claim: Claim, now: Instant) {
        let accused = claim.health != Health::Alive;
        let answer = Claim {
            incarnation: claim.incarnation.saturating_add(accused.into()),
            health: Health::Alive,
        };
        let is_news = self.roster.learn(self.me, answer, now);
        if accused {
            let own = self.roster.claim(self.me);
            // At the last incarnation the two would answer each other for ever.
            if own > claim {
                self.links.send(from, Part::Rumour(self.me, own));
            }
            // Another Node may have announced them meanwhile.
            if is_news {
                self.holdings.announce_all(now);
            }
        }
    }

    /// Brings the placement up to date, and with it what this Node holds and watches.
    fn place(&mut self, now: Instant) {
        let changed = self.roster.review(now) | std::mem::take(&mut self.stale);
        let Some(plan) = self.plan.as_ref().filter(|_| changed) else {
            return;
        };
        self.placement = Placement::new(plan.clone(), self.roster.healths(plan));
        self.placements += 1;
        let (placement, me) = (&self.placement, plan.index(self.me));

        let slots = plan.slots().iter().zip(&placement.owners);
        let owned = slots.filter(|(_, owner)| me.is_some() && owner.ok() == me);
        let capacity = me.map_or(0, |me| plan.members()[me].node.capacity);
        let owned = owned.map(|(slot, _)| slot.address);
        self.holdings
            .assign(owned, |address| role(placement, me, address), capacity, now);

        let neighbour = |id| neighbour(plan, &self.subnets, self.me, id);
        self.detector
            .reset(|id| route(plan, self.me, id).map(|_| neighbour(id)));
        for index in me.map(|me| placement.watched_by(me)).unwrap_or_default() {
            let id = plan.members()[index].id;
            self.detector
                .watch(id, Purpose::Succession, neighbour(id), now);
        }
    }

    /// Nodes that are gone are visited too, which is how a partition heals.
    fn visit(&mut self, now: Instant) {
        if now < self.visit_at {
            return;
        }
        self.visit_at = now + VISIT_PERIOD;
        self.errands.retain(|_, until| now < *until);
        let plan = &self.placement.plan;
        if self.tour.is_empty() {
            let all = plan.members().iter().map(|member| member.id);
            self.tour.extend(all.filter(|id| *id != self.me));
            self.random.shuffle(&mut self.tour);
        }
        let next = self.tour.pop();
        let Some(id) = next.filter(|id| route(plan, self.me, *id).is_some()) else {
            return;
        };
        self.links.send(id, Part::Digest(self.roster.digest()));
        let neighbour = neighbour(plan, &self.subnets, self.me, id);
        let purpose = match self.roster.health(id) {
            Health::Alive => Purpose::Check,
            Health::Lapsed if neighbour.is_some() => Purpose::Recheck,
            Health::Lapsed | Health::Gone => return,
        };
        self.detector.watch(id, purpose, neighbour, now);
    }

    /// Returns whether there was a verdict.
    fn detect(&mut self, now: Instant, actions: &mut Vec<Action>) -> bool {
        let findings = self.detector.tick(&mut self.links, now, actions);
        for id in findings.doubts {
            let mut asked = vec![id];
            while asked.len() <= HELPERS
                && let Some(helper) = self.pick(&asked)
            {
                self.links.send(helper, Part::Ask(id));
                asked.push(helper);
            }
        }
        for &(id, health) in &findings.verdicts {
            let claim = Claim {
                health,
                ..self.roster.claim(id)
            };
            self.roster.learn(id, claim, now);
            self.roster.enforce(id);
            let before = self.placement.owners.clone();
            self.place(now);
            // Those with addresses to take are told at once, and so is the accused.
            let moves = before.iter().zip(&self.placement.owners);
            let heirs = moves.filter_map(|(before, after)| after.ok().filter(|_| before != after));
            let heirs = heirs.map(|index| self.placement.plan.members()[index].id);
            for to in BTreeSet::from_iter(heirs.chain([id]).filter(|to| *to != self.me)) {
                self.links.send(to, Part::Verdict(id, claim));
            }
        }
        !findings.verdicts.is_empty()
    }

    /// A live peer at random.
    fn pick(&mut self, except: &[NodeId]) -> Option<NodeId> {
        let members = self.placement.plan.members();
        let (before, after) = members.split_at(self.random.usize(..members.len().max(1)));
        let mut ids = after.iter().chain(before).map(|member| member.id);
        ids.find(|id| {
            *id != self.me && !except.contains(id) && self.roster.health(*id) == Health::Alive
        })
    }
}

fn role(placement: &Placement, me: Option<Index>, address: IpAddr) -> Role {
    let plan = &placement.plan;
    let Some(position) = plan.position(address) else {
        return Role::Unowned;
    };
    let slot = &plan.slots()[position];
    let may_hold =
        |me: Index| slot.candidates.contains(&me) && plan.members()[me].node.capacity > 0;
    match placement.owners[position] {
        Err(_) => Role::Unowned,
        Ok(owner) if Some(owner) == me => Role::Owner {
            expires: placement.could_be_taken(slot, owner),
            rank: placement.rank(slot, owner),
        },
        Ok(owner) => Role::Other {
            owner: plan.members()[owner].id,
            may_hold: me.is_some_and(may_hold),
        },
    }
}

/// The addresses of `to` in the families that `from` has too.
fn reachable(plan: &Plan, from: NodeId, to: NodeId) -> impl Iterator<Item = IpAddr> {
    let addresses = |id| plan.index(id).map(|it| plan.members()[it].node.addresses);
    let [from, to] = [from, to].map(|id| addresses(id).unwrap_or_default());
    to.iter()
        .filter(move |it| from.get(Family::of(*it)).is_some())
}

fn route(plan: &Plan, from: NodeId, to: NodeId) -> Option<IpAddr> {
    reachable(plan, from, to).next()
}

/// An address at which the kernel of `to` can be asked.
fn neighbour(plan: &Plan, subnets: &[IpNet], from: NodeId, to: NodeId) -> Option<IpAddr> {
    reachable(plan, from, to).find(|address| subnets.iter().any(|it| it.contains(address)))
}
