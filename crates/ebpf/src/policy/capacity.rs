//! Which profiles are refused when not all fit, and when those are worth another try.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use seine_model::policy::Groups;

use super::cohorts::{Cohorts, Move};
use super::digest::ProfileId;
use super::plan::{Freed, Plan};
use super::rules::Rules;

/// A profile's claim to room, from the strongest to the weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// Installed, and no row that it depends on has changed.
    Unchanged,
    /// Installed, and needs no more than it has.
    NoLarger,
    Grown,
    /// Not installed, though it was wanted before.
    Waiting,
}

pub struct Capacity {
    pub entries: usize,
    refused: BTreeMap<ProfileId, Refusal>,
}

/// `alone` and `with_others` are never above the truth, so no profile that fits is left waiting.
struct Refusal {
    /// As of the last try. It stays the same between tries, and so does the policy's status.
    needed: usize,
    /// Its need on a Node with no other profile.
    alone: usize,
    /// The Node's need if it were admitted.
    with_others: usize,
    /// The part of that which is pairs that come of its groups and the others' splitting each
    /// other's classes. All of those may go with any one pair.
    split_pairs: usize,
    peers: Groups,
}

struct Candidate {
    id: ProfileId,
    rules: Arc<Rules>,
    alone: usize,
    pairs_alone: usize,
}

impl Capacity {
    pub fn new(entries: usize) -> Self {
        Self {
            entries,
            refused: BTreeMap::new(),
        }
    }

    /// Each with the least that the capacity would have to be.
    pub fn refused(&self) -> impl Iterator<Item = (ProfileId, usize)> {
        self.refused.iter().map(|(id, it)| (*id, it.needed))
    }

    pub fn is_refused(&self, id: ProfileId) -> bool {
        self.refused.contains_key(&id)
    }

    /// Returns whether it was refused.
    pub fn forget(&mut self, id: ProfileId) -> bool {
        self.refused.remove(&id).is_some()
    }

    /// Allows for what a transaction has freed, and gives up the refusals that may no longer hold.
    pub fn take_due(&mut self, freed: Freed, moves: &[Move]) -> Vec<ProfileId> {
        let is_due = |_: &ProfileId, refusal: &mut Refusal| {
            let mut left = 0;
            for departure in moves.iter().filter(|it| it.from.overlaps(&refusal.peers)) {
                if departure.dissolved {
                    // With a class may go a table of any size.
                    return true;
                }
                left += departure.members;
            }
            let split_pairs = match freed.any_pair {
                true => mem::take(&mut refusal.split_pairs),
                false => 0,
            };
            let credit = freed.entries.saturating_add(left + split_pairs);
            refusal.alone = refusal.alone.saturating_sub(left);
            refusal.with_others = refusal.with_others.saturating_sub(credit);
            refusal.alone.max(refusal.with_others) <= self.entries
        };
        let due = self.refused.extract_if(.., is_due);
        due.map(|(id, _)| id).collect()
    }

    /// Attaches those of `profiles` that fit beside what `plan` has, and refuses the others. The
    /// stronger claim goes first, and then the lesser need. `claim` is given that need.
    pub fn admit(
        &mut self,
        plan: &mut Plan,
        cohorts: &Cohorts,
        profiles: impl Iterator<Item = (ProfileId, Arc<Rules>)>,
        claim: impl Fn(ProfileId, usize) -> Claim,
    ) {
        let mut candidates = Vec::new();
        for (id, rules) in profiles {
            let mut trial = Plan::new(self.entries);
            trial.attach(id, rules.clone());
            let candidate = Candidate {
                id,
                rules,
                alone: trial.settle(cohorts, &[]),
                pairs_alone: trial.pairs(),
            };
            match candidate.alone <= self.entries {
                true => candidates.push(candidate),
                false => self.refuse(&candidate, candidate.alone, 0),
            }
        }
        candidates.sort_by_cached_key(|it| (claim(it.id, it.alone), it.alone, it.id));
        self.admit_in_order(plan, cohorts, &candidates);
        // What the tries put in and took out again has made no room.
        plan.take_freed();
    }

    /// By halves, because each profile that is added alone may change the classes of all before it.
    fn admit_in_order(&mut self, plan: &mut Plan, cohorts: &Cohorts, candidates: &[Candidate]) {
        if candidates.is_empty() {
            return;
        }
        let pairs_before = plan.pairs();
        for candidate in candidates {
            plan.attach(candidate.id, candidate.rules.clone());
        }
        let needed = plan.settle(cohorts, &[]);
        if needed <= self.entries {
            return;
        }
        let more_pairs = plan.pairs().saturating_sub(pairs_before);
        for candidate in candidates {
            plan.detach(candidate.id);
        }
        plan.settle(cohorts, &[]);

        if let [only] = candidates {
            self.refuse(only, needed, more_pairs.saturating_sub(only.pairs_alone));
        } else {
            let (first, second) = candidates.split_at(candidates.len() / 2);
            self.admit_in_order(plan, cohorts, first);
            self.admit_in_order(plan, cohorts, second);
        }
    }

    fn refuse(&mut self, candidate: &Candidate, needed: usize, split_pairs: usize) {
        let refusal = Refusal {
            needed,
            alone: candidate.alone,
            with_others: needed,
            split_pairs,
            peers: candidate.rules.groups().collect(),
        };
        self.refused.insert(candidate.id, refusal);
    }
}
