//! Who owns each address, given a plan and the health of its Nodes, and who watches the owners.

use crate::NoOwner;
use crate::plan::{Index, Plan, Slot};
use crate::roster::Health;

/// Of each owner. With two, an owner that dies together with its successor is still noticed.
const WATCHERS: usize = 2;
/// Bounds the wait that a rank stands for.
const MAX_RANK: usize = 30;

#[derive(Default)]
pub struct Placement {
    pub plan: Plan,
    /// For each of the plan's slots.
    pub owners: Vec<Result<Index, NoOwner>>,
    health: Vec<Health>,
    load: Vec<u8>,
}

impl Placement {
    /// An address whose home is alive stays there, and the rest share what room is left. So a
    /// death, real or rumoured, pushes no address off its home.
    pub fn new(plan: Plan, health: Vec<Health>) -> Self {
        let is = |wanted| {
            let health = &health;
            move |index: Index| health[index] == wanted
        };
        let at_home = |slot: &Slot| slot.home.filter(|home| is(Health::Alive)(*home));
        let mut load = vec![0; health.len()];
        for home in plan.slots().iter().filter_map(at_home) {
            load[home] += 1;
        }
        let place = |slot: &Slot| {
            if let Some(home) = at_home(slot) {
                return Ok(home);
            }
            let lapsed = is(Health::Lapsed);
            let owner = plan
                .choose(slot, &load, is(Health::Alive))
                .or_else(|| plan.choose(slot, &load, lapsed));
            let owner = owner.ok_or_else(|| match &*slot.candidates {
                [] => NoOwner::NoneSelected,
                all if all.iter().copied().all(is(Health::Gone)) => NoOwner::NoneAlive,
                _ => NoOwner::AllFull,
            })?;
            load[owner] += 1;
            Ok(owner)
        };
        let owners = plan.slots().iter().map(place).collect();
        Self {
            plan,
            owners,
            health,
            load,
        }
    }

    /// The Node that would take the address if those in `without` died.
    pub fn successor(&self, slot: &Slot, without: &[Index]) -> Option<Index> {
        let fit = |index| self.health[index] == Health::Alive && !without.contains(&index);
        self.plan.choose(slot, &self.load, fit)
    }

    /// Whether another Node could take the address from `owner`. One that finds most Nodes gone is
    /// likely to be cut off itself, with its successors alive.
    pub fn could_be_taken(&self, slot: &Slot, owner: Index) -> bool {
        let gone = || self.health.iter().filter(|it| **it == Health::Gone).count();
        self.successor(slot, &[owner]).is_some()
            || slot.candidates.len() > 1 && 2 * gone() > self.health.len()
    }

    /// 0 for the address's home. Otherwise it counts the candidates before `owner` that are out of
    /// hearing, so owners that cannot hear each other get different ranks.
    pub fn rank(&self, slot: &Slot, owner: Index) -> u32 {
        if slot.home == Some(owner) {
            return 0;
        }
        let before = slot.candidates.iter().take_while(|it| **it < owner);
        let unheard = before.filter(|it| self.health[**it] != Health::Alive);
        1 + unheard.take(MAX_RANK).count() as u32
    }

    /// The live owners that `watcher` is to watch: an owner's watchers are the first successors of
    /// its oldest addresses. However many addresses there are, a Node watches two on average.
    pub fn watched_by(&self, watcher: Index) -> Vec<Index> {
        // Each owner, then its watchers. Places not yet filled repeat the owner.
        let mut teams = Vec::from_iter((0..self.health.len()).map(|it| [it; 1 + WATCHERS]));
        for (slot, owner) in self.plan.slots().iter().zip(&self.owners) {
            let Some(owner) = owner.ok().filter(|it| self.health[*it] == Health::Alive) else {
                continue;
            };
            let team = &mut teams[owner];
            for place in 1..=WATCHERS {
                if team[place] == owner {
                    team[place] = self.successor(slot, team).unwrap_or(owner);
                }
            }
        }
        teams.retain(|team| team[0] != watcher && team.contains(&watcher));
        teams.into_iter().map(|team| team[0]).collect()
    }
}

#[cfg(test)]
mod tests;
