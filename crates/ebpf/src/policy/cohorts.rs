//! The members, sorted into cohorts: those that have the same groups and, if they are blocks, lie
//! within blocks of the same cohort. All later steps work on cohorts, of which there are far fewer.
//!
//! A cohort refers to the one around it and does not copy its groups, which would take memory of
//! the order of outer groups times inner blocks.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use seine_model::policy::{GroupId, Groups};

use super::key::Key;

/// Never used twice, and never in the kernel.
pub type CohortId = u64;

#[derive(Default)]
pub struct Cohorts {
    members: BTreeMap<Key, CohortId>,
    cohorts: HashMap<CohortId, Cohort>,
    ids: HashMap<(Groups, Option<CohortId>), CohortId>,
    last_id: CohortId,
    by_cohort: BTreeSet<(CohortId, Key)>,
    by_group: BTreeSet<(GroupId, CohortId)>,
    by_outer: BTreeSet<(CohortId, CohortId)>,
}

pub struct Cohort {
    pub groups: Groups,
    pub outer: Option<CohortId>,
    /// How many cohorts are around it.
    pub depth: u8,
    pub size: usize,
}

/// What one transaction's rows have touched.
#[derive(Default)]
pub struct Turnover {
    /// Each with its new cohort.
    pub members: Vec<(Key, Option<CohortId>)>,
    /// Those whose size may have changed, the new and the gone included.
    pub cohorts: Vec<CohortId>,
    pub moves: Vec<Move>,
}

/// Members that went from one cohort to another. One that came or went has no groups on that side.
pub struct Move {
    pub from: Groups,
    pub to: Groups,
    pub members: usize,
    /// Whether they were the last of their cohort.
    pub dissolved: bool,
}

impl Cohorts {
    pub fn update(&mut self, rows: impl Iterator<Item = (Key, Option<Groups>)>) -> Turnover {
        let (blocks, others): (Vec<_>, Vec<_>) = rows
            // A block that is as it was must not have all those inside it looked at.
            .filter(|(key, groups)| !key.is_block() || self.groups_of(*key) != groups.as_ref())
            .partition(|(key, _)| key.is_block());
        let blocks = self.with_inner_blocks(blocks.into_iter().collect());

        let mut turnover = Turnover::default();
        let mut moves: BTreeMap<_, usize> = BTreeMap::new();
        // A block comes after those around it, whose cohorts are then known.
        for (key, groups) in others.into_iter().chain(blocks) {
            let new = groups.map(|groups| {
                let outer = key.is_block().then(|| key.enclosing(&self.members));
                self.intern(groups, outer.flatten())
            });
            let old = self.assign(key, new);
            if old != new {
                turnover.members.push((key, new));
                *moves.entry((old, new)).or_default() += 1;
            }
        }

        for ((old, new), members) in moves {
            let [from, to] = [old, new].map(|id| self.get(id?));
            let groups = |cohort: Option<&Cohort>| cohort.map(|it| it.groups.clone());
            turnover.moves.push(Move {
                from: groups(from).unwrap_or_default(),
                to: groups(to).unwrap_or_default(),
                members,
                dissolved: from.is_some_and(|cohort| cohort.size == 0),
            });
            turnover.cohorts.extend(old.into_iter().chain(new));
        }
        for id in &turnover.cohorts {
            self.remove_if_empty(*id);
        }
        turnover
    }

    fn groups_of(&self, key: Key) -> Option<&Groups> {
        Some(&self.get(*self.members.get(&key)?)?.groups)
    }

    fn with_inner_blocks(
        &self,
        mut blocks: BTreeMap<Key, Option<Groups>>,
    ) -> BTreeMap<Key, Option<Groups>> {
        let mut outermost = Vec::from_iter(blocks.keys().copied());
        outermost.dedup_by(|inner, outer| outer.covers(*inner));
        for outer in outermost {
            let inner = self.members.range(outer..).map(|(key, _)| *key);
            for key in inner.take_while(|key| outer.covers(*key)) {
                blocks
                    .entry(key)
                    .or_insert_with(|| self.groups_of(key).cloned());
            }
        }
        blocks
    }

    fn intern(&mut self, groups: Groups, outer: Option<CohortId>) -> CohortId {
        let entry = self.ids.entry((groups, outer));
        *entry.or_insert_with_key(|(groups, _)| {
            self.last_id += 1;
            let id = self.last_id;
            self.by_group
                .extend(groups.iter().map(|group| (*group, id)));
            self.by_outer.extend(outer.map(|outer| (outer, id)));
            let around = outer.and_then(|outer| self.cohorts.get(&outer));
            let cohort = Cohort {
                groups: groups.clone(),
                outer,
                depth: around.map_or(0, |outer| outer.depth + 1),
                size: 0,
            };
            self.cohorts.insert(id, cohort);
            id
        })
    }

    /// Returns the member's former cohort.
    fn assign(&mut self, key: Key, new: Option<CohortId>) -> Option<CohortId> {
        let old = match new {
            Some(new) => self.members.insert(key, new),
            None => self.members.remove(&key),
        };
        if let Some(id) = old {
            self.by_cohort.remove(&(id, key));
            self.cohorts.entry(id).and_modify(|it| it.size -= 1);
        }
        if let Some(id) = new {
            self.by_cohort.insert((id, key));
            self.cohorts.entry(id).and_modify(|it| it.size += 1);
        }
        old
    }

    fn remove_if_empty(&mut self, id: CohortId) {
        if self.get(id).is_some_and(|cohort| cohort.size == 0)
            && let Some(cohort) = self.cohorts.remove(&id)
        {
            for group in cohort.groups.iter() {
                self.by_group.remove(&(*group, id));
            }
            if let Some(outer) = cohort.outer {
                self.by_outer.remove(&(outer, id));
            }
            self.ids.remove(&(cohort.groups, cohort.outer));
        }
    }

    pub fn get(&self, id: CohortId) -> Option<&Cohort> {
        self.cohorts.get(&id)
    }

    pub fn members(&self, id: CohortId) -> impl Iterator<Item = Key> {
        let range = (id, Key::LEAST)..(id + 1, Key::LEAST);
        self.by_cohort.range(range).map(|(_, key)| *key)
    }

    /// The cohorts that are in any of `groups`, by themselves or by a block around them. In no
    /// particular order.
    pub fn within(&self, groups: impl Iterator<Item = GroupId>) -> Vec<CohortId> {
        let of_group = |group| self.by_group.range((group, 0)..=(group, CohortId::MAX));
        let mut waiting: Vec<_> = groups.flat_map(of_group).map(|(_, id)| *id).collect();
        let mut found = HashSet::with_capacity(waiting.len());
        while let Some(id) = waiting.pop() {
            if found.insert(id) {
                let inner = self.by_outer.range((id, 0)..(id + 1, 0));
                waiting.extend(inner.map(|(_, inner)| *inner));
            }
        }
        found.into_iter().collect()
    }
}
