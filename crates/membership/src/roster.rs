//! What the cluster says of each Node's health, and how that spreads.
//!
//! Of two claims about a Node the greater wins, so the order in which they arrive does not matter.
//! Only the Node itself raises its incarnation, which it does to refute a claim.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::plan::{NodeId, Plan, mix};
use crate::wire::{MAX_PARTS, Part};

/// Bad news at second hand counts only after this, so that its subject can refute it. When a
/// partition heals, each side brings the news that the other is gone.
const HEARSAY: Duration = Duration::from_secs(1);
/// Hearsay comes into force in batches, since each change places all addresses again.
const BATCH: Duration = Duration::from_millis(250);
const RUMOUR_PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    #[default]
    Alive = 0,
    Lapsed = 1,
    Gone = 2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub incarnation: u64,
    pub health: Health,
}

#[derive(Default)]
pub struct Roster {
    /// Only those above the default.
    claims: BTreeMap<NodeId, Claim>,
    /// The health that is acted on, where it is not `Alive`.
    in_force: BTreeMap<NodeId, Health>,
    /// When each waiting claim comes into force.
    hearsay: BTreeMap<NodeId, Instant>,
    review_at: Option<Instant>,
    /// How many more times each claim is to be passed on.
    rumours: BTreeMap<NodeId, u32>,
    spread_at: Option<Instant>,
    repeats: u32,
    changed: bool,
}

impl Roster {
    pub fn set_plan(&mut self, plan: &Plan) {
        let stays = |id: &NodeId| plan.index(*id).is_some();
        self.claims.retain(|id, _| stays(id));
        self.in_force.retain(|id, _| stays(id));
        self.hearsay.retain(|id, _| stays(id));
        self.rumours.retain(|id, _| stays(id));
        // Enough to reach nearly all. The comparison of digests reaches the rest.
        self.repeats = plan.members().len().max(1).ilog2() + 2;
    }

    pub fn claim(&self, id: NodeId) -> Claim {
        self.claims.get(&id).copied().unwrap_or_default()
    }

    pub fn health(&self, id: NodeId) -> Health {
        self.in_force.get(&id).copied().unwrap_or_default()
    }

    /// In the order of the plan's members.
    pub fn healths(&self, plan: &Plan) -> Vec<Health> {
        let mut healths = vec![Health::Alive; plan.members().len()];
        for (id, health) in &self.in_force {
            if let Some(index) = plan.index(*id) {
                healths[index] = *health;
            }
        }
        healths
    }

    /// Returns whether the claim was news.
    pub fn learn(&mut self, id: NodeId, claim: Claim, now: Instant) -> bool {
        if claim <= self.claim(id) {
            return false;
        }
        self.claims.insert(id, claim);
        self.rumours.insert(id, self.repeats);
        self.spread_at.get_or_insert(now);
        if claim.health <= self.health(id) {
            self.enforce(id);
        } else {
            self.hearsay.entry(id).or_insert(now + HEARSAY);
            self.review_at.get_or_insert(now + HEARSAY);
        }
        true
    }

    /// Acts on the claim about a Node from now on.
    pub fn enforce(&mut self, id: NodeId) {
        self.hearsay.remove(&id);
        let health = self.claim(id).health;
        let before = match health {
            Health::Alive => self.in_force.remove(&id),
            _ => self.in_force.insert(id, health),
        };
        self.changed |= before.unwrap_or_default() != health;
    }

    /// Returns whether any Node's health has changed since the last call.
    pub fn review(&mut self, now: Instant) -> bool {
        if self.review_at.is_some_and(|at| at <= now) {
            let ripe = Vec::from_iter(self.hearsay.extract_if(.., |_, at| *at <= now));
            ripe.into_iter().for_each(|(id, _)| self.enforce(id));
            self.review_at = self.hearsay.values().min().map(|at| (now + BATCH).max(*at));
        }
        std::mem::take(&mut self.changed)
    }

    /// One datagram's worth of the freshest rumours, if it is time to pass some on.
    pub fn spread(&mut self, now: Instant) -> Vec<Part> {
        if self.spread_at.is_none_or(|at| now < at) {
            return Vec::new();
        }
        let mut chosen = Vec::from_iter(&mut self.rumours);
        chosen.sort_by_key(|(_, left)| Reverse(**left));
        let parts = chosen.into_iter().take(MAX_PARTS).filter_map(|(id, left)| {
            *left = left.saturating_sub(1);
            Some(Part::Rumour(*id, *self.claims.get(id)?))
        });
        let parts = parts.collect();
        self.rumours.retain(|_, left| *left > 0);
        self.spread_at = (!self.rumours.is_empty()).then(|| now + RUMOUR_PERIOD);
        parts
    }

    pub fn all(&self) -> impl Iterator<Item = Part> {
        self.claims
            .iter()
            .map(|(id, claim)| Part::Rumour(*id, *claim))
    }

    pub fn digest(&self) -> u64 {
        self.claims.iter().fold(0, |sum, (id, claim)| {
            sum ^ mix(mix(id.0 ^ claim.incarnation) ^ claim.health as u64)
        })
    }

    pub fn due(&self) -> Option<Instant> {
        self.review_at.into_iter().chain(self.spread_at).min()
    }
}
