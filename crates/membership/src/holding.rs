//! This Node's own addresses: taking, renewing, announcing and handing over.
//!
//! Agents may disagree about owners for a while. Two rules keep that harmless: an address is taken
//! only when nobody answers for it, and is given to another Node only when that Node agrees.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use seine_model::MacAddr;

use crate::detector::LAPSED;
use crate::links::Links;
use crate::plan::NodeId;
use crate::wire::{Part, Step};
use crate::{Action, Local, Row};

/// How long the kernel keeps an address that is not renewed.
pub const LEASE: Duration = Duration::from_secs(30);
const RENEWAL: Duration = Duration::from_secs(5);
/// With less left, the kernel may drop the address before a renewal lands, and another Node take it.
const MARGIN: Duration = Duration::from_secs(2);

const PROBE_RETRY: Duration = Duration::from_millis(40);
/// Between probes that are answered.
const PROBE_PERIOD: Duration = Duration::from_millis(250);
/// An address is free after this many unanswered probes.
const PROBES: u32 = 4;
/// The same, once a host has answered: a long wait gives loss many chances.
const PROBES_AFTER_ANSWER: u32 = 12;
const BLOCKED: Duration = Duration::from_secs(1);
/// For each rank, before an owner that has let go tries again. Longer than a take.
const BACKOFF: Duration = Duration::from_millis(300);

const OFFER_PERIOD: Duration = Duration::from_millis(200);
/// How long a Node keeps an address that it may no longer hold, if the owner does not accept it.
const EVICTION: Duration = Duration::from_secs(5);

/// The waits between an address's announcements.
const REPEATS: [Duration; 3] = [
    Duration::from_millis(200),
    Duration::from_secs(1),
    Duration::from_secs(2),
];
/// Between later ones. A Node may have announced the address and died, all unheard by the owner.
const REMINDER: Duration = Duration::from_secs(30);
/// Between announcements that answer another host's.
const DEFENCE: Duration = Duration::from_secs(1);

/// What the placement makes of this Node for an address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// There is no plan yet.
    Unknown,
    Owner {
        expires: bool,
        /// 0 at the address's home. Owners that cannot hear each other differ in it.
        rank: u32,
    },
    Other {
        owner: NodeId,
        may_hold: bool,
    },
    Unowned,
}

enum Stage {
    Taking(Taking),
    Holding(Holding),
    /// With the Node that waits for it.
    Releasing(Option<NodeId>),
}

#[derive(Default)]
struct Taking {
    not_before: Option<Instant>,
    /// When the last probe went out.
    probed: Option<Instant>,
    misses: u32,
    was_held: bool,
    /// The host that answers, and since when.
    rival: Option<(MacAddr, Instant)>,
    blocked: Option<MacAddr>,
    /// The holder whose offer was accepted.
    giver: Option<NodeId>,
    handed_over: bool,
}

#[derive(Default)]
struct Holding {
    /// As last asked of the kernel. `None` is for ever.
    until: Option<Instant>,
    /// From then on the kernel may have lost the address, and it has to be taken anew.
    doubt_at: Option<Instant>,
    written: bool,
    announce_at: Option<Instant>,
    announced: Option<Instant>,
    /// How many of [`REPEATS`] are used up.
    repeats: usize,
    offer_at: Option<Instant>,
    evict_at: Option<Instant>,
    /// Another host has claimed it since the last tick.
    challenged: bool,
    /// The owner, once it has accepted the offer.
    heir: Option<NodeId>,
}

pub struct Holdings {
    entries: BTreeMap<IpAddr, (Role, Stage)>,
    capacity: u8,
    /// All are renewed together, so that the driver can write them together.
    renew_at: Instant,
    due: Option<Instant>,
    /// Grows whenever [`Self::local`] may have changed.
    pub revision: u64,
}

impl Holdings {
    pub fn new(held: BTreeMap<IpAddr, Option<Instant>>, now: Instant) -> Self {
        let adopt = |(address, until): (IpAddr, Option<Instant>)| {
            let holding = Holding {
                until,
                doubt_at: until.map(doubt_at),
                written: true,
                // The last agent may have stopped between writing it and announcing it.
                announce_at: Some(now),
                repeats: REPEATS.len(),
                ..Holding::default()
            };
            (address, (Role::Unknown, Stage::Holding(holding)))
        };
        Self {
            entries: held.into_iter().map(adopt).collect(),
            capacity: 0,
            renew_at: now,
            due: Some(now),
            revision: 0,
        }
    }

    pub fn assign(
        &mut self,
        owned: impl Iterator<Item = IpAddr>,
        role: impl Fn(IpAddr) -> Role,
        capacity: u8,
        now: Instant,
    ) {
        self.capacity = capacity;
        for address in owned {
            let fresh = || (Role::Unknown, Stage::Taking(Taking::default()));
            self.entries.entry(address).or_insert_with(fresh);
        }
        self.entries.retain(|address, (known, stage)| {
            *known = role(*address);
            if let Stage::Holding(holding) = stage {
                let evicted = matches!(
                    known,
                    Role::Other {
                        may_hold: false,
                        ..
                    }
                );
                holding.evict_at = evicted.then(|| holding.evict_at.unwrap_or(now + EVICTION));
            }
            known.is_owner() || !matches!(stage, Stage::Taking(_))
        });
    }

    pub fn local(&self, address: IpAddr) -> Local {
        match self.entries.get(&address) {
            Some((_, Stage::Holding(holding))) if holding.written => Local::Held,
            Some((_, Stage::Taking(taking))) => {
                taking.blocked.map_or(Local::Taking, Local::Blocked)
            }
            Some((Role::Owner { .. }, _)) => Local::Taking,
            _ => Local::Nothing,
        }
    }

    /// Another host says that it has the address.
    pub fn answered(&mut self, address: IpAddr, mac: MacAddr, now: Instant) {
        match self.entries.get_mut(&address) {
            Some((_, Stage::Taking(taking))) => {
                (taking.misses, taking.was_held) = (0, true);
                let since = taking.rival.map_or(now, |(_, since)| since);
                taking.rival = Some((mac, since));
                if now >= since + BLOCKED {
                    self.revision += u64::from(taking.blocked.replace(mac) != Some(mac));
                }
            }
            Some((_, Stage::Holding(holding))) => holding.challenged = true,
            _ => {}
        }
    }

    pub fn handover(
        &mut self,
        from: NodeId,
        step: Step,
        address: IpAddr,
        links: &mut Links,
        now: Instant,
    ) {
        let Some((role, stage)) = self.entries.get_mut(&address) else {
            return;
        };
        match (step, *role, stage) {
            (Step::Offer, Role::Owner { .. }, Stage::Taking(taking)) => {
                (taking.misses, taking.was_held) = (0, true);
                (taking.giver, taking.rival) = (Some(from), None);
                links.send(from, Part::Handover(Step::Accept, address));
            }
            (Step::Done, _, Stage::Taking(taking)) => {
                taking.handed_over = taking.giver == Some(from)
            }
            // Both have had it, so neighbours may have learnt the wrong one.
            (Step::Offer | Step::Done, Role::Owner { .. }, Stage::Holding(holding)) => {
                holding.announce(now);
                if step == Step::Offer {
                    links.send(from, Part::Handover(Step::Accept, address));
                }
            }
            (Step::Accept, Role::Other { owner, .. }, Stage::Holding(holding)) if owner == from => {
                holding.heir = Some(from);
            }
            _ => {}
        }
    }

    pub fn written(&mut self, address: IpAddr, row: Row, links: &mut Links, now: Instant) {
        let Some((role, stage)) = self.entries.get_mut(&address) else {
            return;
        };
        match (row, &mut *stage) {
            (Row::Held, Stage::Holding(holding)) => {
                holding.doubt_at = holding.until.map(doubt_at);
                if !std::mem::replace(&mut holding.written, true) {
                    holding.announce(now);
                    self.revision += 1;
                }
            }
            (Row::Released, Stage::Releasing(heir)) => {
                if let Some(heir) = heir {
                    links.send(*heir, Part::Handover(Step::Done, address));
                }
                if let Role::Owner { rank, .. } = *role {
                    *stage = Stage::Taking(Taking {
                        not_before: Some(now + BACKOFF * rank),
                        ..Taking::default()
                    });
                } else {
                    self.entries.remove(&address);
                }
            }
            _ => {}
        }
    }

    pub fn announce_all(&mut self, now: Instant) {
        for (_, stage) in self.entries.values_mut() {
            if let Stage::Holding(holding) = stage {
                holding.announce(now);
            }
        }
    }

    pub fn tick(
        &mut self,
        may_take: bool,
        links: &mut Links,
        now: Instant,
        actions: &mut Vec<Action>,
    ) {
        let renew = now >= self.renew_at;
        if renew {
            self.renew_at = now + RENEWAL;
        }
        let stages = self.entries.values().map(|(_, stage)| stage);
        let mut in_kernel = stages.filter(|it| !matches!(it, Stage::Taking(_))).count();
        let mut due = self.renew_at;
        for (&address, (role, stage)) in &mut self.entries {
            let next = match stage {
                Stage::Taking(taking) if may_take && in_kernel < self.capacity.into() => {
                    let next = taking.probe(address, now, actions);
                    if next.is_none() {
                        let mut holding = Holding::default();
                        holding.renew(address, *role, now, actions);
                        *stage = Stage::Holding(holding);
                        in_kernel += 1;
                        self.revision += 1;
                    }
                    next
                }
                Stage::Taking(taking) => {
                    // What it has found out will be stale by the time there is room.
                    self.revision += u64::from(taking.blocked.is_some());
                    *taking = Taking::default();
                    None
                }
                Stage::Holding(holding) if holding.must_go(*role, now) => {
                    actions.push(Action::Release { address });
                    *stage = Stage::Releasing(holding.heir);
                    self.revision += 1;
                    None
                }
                Stage::Holding(holding) => {
                    let expires = holding.until.is_some();
                    if holding.expires_as(*role) != expires
                        || renew && (expires || !holding.written)
                    {
                        holding.renew(address, *role, now, actions);
                    }
                    holding.speak(address, *role, links, now, actions)
                }
                Stage::Releasing(_) => None,
            };
            due = next.map_or(due, |next| next.min(due));
        }
        self.due = (!self.entries.is_empty()).then_some(due);
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }
}

fn doubt_at(until: Instant) -> Instant {
    until.checked_sub(MARGIN).unwrap_or(until)
}

impl Role {
    fn is_owner(self) -> bool {
        matches!(self, Self::Owner { .. })
    }
}

impl Taking {
    /// Returns when to come back, or `None` if the address is free.
    fn probe(
        &mut self,
        address: IpAddr,
        now: Instant,
        actions: &mut Vec<Action>,
    ) -> Option<Instant> {
        if self.handed_over {
            return None;
        }
        if self.not_before.is_some_and(|at| now < at) {
            return self.not_before;
        }
        let wait = if self.misses == 0 {
            PROBE_PERIOD
        } else {
            PROBE_RETRY
        };
        if let Some(next) = self.probed.map(|at| at + wait).filter(|next| now < *next) {
            return Some(next);
        }
        let enough = if self.was_held {
            PROBES_AFTER_ANSWER
        } else {
            PROBES
        };
        if self.misses >= enough {
            return None;
        }
        let mac = self.rival.filter(|_| self.misses == 0).map(|(mac, _)| mac);
        actions.push(Action::Probe { address, mac });
        (self.probed, self.misses) = (Some(now), self.misses + 1);
        Some(now + PROBE_RETRY)
    }
}

impl Holding {
    fn expires_as(&self, role: Role) -> bool {
        match role {
            Role::Unknown => self.until.is_some(),
            Role::Owner { expires, .. } => expires,
            Role::Other { .. } | Role::Unowned => true,
        }
    }

    fn renew(&mut self, address: IpAddr, role: Role, now: Instant, actions: &mut Vec<Action>) {
        let until = self.expires_as(role).then(|| now + LEASE);
        self.until = until;
        self.doubt_at = match self.written {
            // Until the write is confirmed, the kernel may have either lifetime.
            true => self.doubt_at.into_iter().chain(until.map(doubt_at)).min(),
            // No kernel answers for it yet, so a successor takes it as soon as this Node lapses.
            false => Some(now + (LAPSED - MARGIN)),
        };
        actions.push(Action::Hold { address, until });
    }

    fn must_go(&self, role: Role, now: Instant) -> bool {
        let yields = match role {
            Role::Unowned => true,
            Role::Other { .. } => self.challenged,
            // Without gossip several take themselves for the owner, and only ARP can tell them.
            Role::Owner { rank, .. } => rank > 0 && self.challenged && self.written,
            Role::Unknown => false,
        };
        let mut deadlines = self.doubt_at.into_iter().chain(self.evict_at);
        yields || self.heir.is_some() || deadlines.any(|at| at <= now)
    }

    fn announce(&mut self, now: Instant) {
        (self.announce_at, self.repeats) = (Some(now), 0);
    }

    /// Offers or announces the address if that is due, and returns when it next will be.
    fn speak(
        &mut self,
        address: IpAddr,
        role: Role,
        links: &mut Links,
        now: Instant,
        actions: &mut Vec<Action>,
    ) -> Option<Instant> {
        if std::mem::take(&mut self.challenged) {
            let earliest = self.announced.map_or(now, |at| at + DEFENCE);
            self.announce_at = self.announce_at.map(|at| at.min(earliest));
        }
        let mut offer_at = None;
        if let Role::Other { owner, .. } = role {
            if self.offer_at.is_none_or(|at| at <= now) {
                links.send(owner, Part::Handover(Step::Offer, address));
                self.offer_at = Some(now + OFFER_PERIOD);
            }
            offer_at = self.offer_at;
        }
        // Only an owner announces: any other holder is about to let go.
        if !(self.written && role.is_owner()) {
            return offer_at;
        }
        if self.announce_at.is_some_and(|at| at <= now) {
            actions.push(Action::Announce { address });
            self.announced = Some(now);
            self.announce_at = Some(now + *REPEATS.get(self.repeats).unwrap_or(&REMINDER));
            self.repeats = REPEATS.len().min(self.repeats + 1);
        }
        self.announce_at
    }
}
