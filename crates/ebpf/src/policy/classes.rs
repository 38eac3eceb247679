//! The class of each cohort, given which groups the profiles have as peers.
//!
//! Other groups are no part of a class, and a member that has only such groups has no entry. So a
//! profile that is refused costs the others nothing: it neither adds members nor splits classes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::{iter, mem};

use seine_model::policy::GroupId;

use super::cohorts::{Cohort, CohortId, Cohorts};
use super::digest::{ClassId, Digest, NONE, ProfileId};
use super::journal::Journal;

#[derive(Default)]
pub struct Classes {
    users: BTreeSet<(GroupId, ProfileId)>,
    /// Groups that have gained their first user or lost their last since [`Self::update`].
    flipped: HashSet<GroupId>,
    placed: HashMap<CohortId, Placed>,
    classes: HashMap<ClassId, Class>,
    /// Of the placed cohorts.
    members: usize,
    pub journal: Journal<CohortId>,
}

#[derive(Clone, Copy)]
struct Placed {
    class: ClassId,
    members: usize,
}

/// Stands for its own groups and those of the classes around it.
pub struct Class {
    pub groups: Box<[GroupId]>,
    pub outer: Option<ClassId>,
    depth: u8,
    cohorts: usize,
}

#[derive(Default)]
pub struct Reclassified {
    pub new: Vec<ClassId>,
    pub gone: Vec<ClassId>,
    /// At least as many as lost their entry.
    pub members_gone: usize,
}

impl Classes {
    pub fn members(&self) -> usize {
        self.members
    }

    pub fn of(&self, cohort: CohortId) -> ClassId {
        self.placed.get(&cohort).map_or(NONE, |placed| placed.class)
    }

    pub fn get(&self, class: ClassId) -> Option<&Class> {
        self.classes.get(&class)
    }

    /// Puts a class after those around it.
    pub fn order(&self, class: ClassId) -> (u8, ClassId) {
        (self.get(class).map_or(0, |class| class.depth), class)
    }

    pub fn users(&self, group: GroupId) -> impl Iterator<Item = ProfileId> {
        let range = (group, 0)..=(group, ProfileId::MAX);
        self.users.range(range).map(|(_, profile)| *profile)
    }

    fn is_used(&self, group: GroupId) -> bool {
        self.users(group).next().is_some()
    }

    pub fn add_user(&mut self, group: GroupId, profile: ProfileId) {
        self.flip_if_unused(group);
        self.users.insert((group, profile));
    }

    pub fn remove_user(&mut self, group: GroupId, profile: ProfileId) {
        self.users.remove(&(group, profile));
        self.flip_if_unused(group);
    }

    fn flip_if_unused(&mut self, group: GroupId) {
        if !self.is_used(group) && !self.flipped.remove(&group) {
            self.flipped.insert(group);
        }
    }

    /// Catches up with the users, and with the `changed` cohorts.
    pub fn update(&mut self, cohorts: &Cohorts, changed: &[CohortId]) -> Reclassified {
        let mut stale = cohorts.within(mem::take(&mut self.flipped).into_iter());
        stale.extend(changed);
        // A class depends on the one around it.
        stale.sort_by_cached_key(|id| (cohorts.get(*id).map(|cohort| cohort.depth), *id));
        stale.dedup();

        let mut result = Reclassified::default();
        for id in stale {
            let new = cohorts.get(id).and_then(|cohort| {
                Some(Placed {
                    class: self.join(cohort, cohorts, &mut result.new)?,
                    members: cohort.size,
                })
            });
            let old = match new {
                Some(new) => self.placed.insert(id, new),
                None => self.placed.remove(&id),
            };
            let [was, is] = [old, new].map(|it| it.map_or(0, |it| it.members));
            self.members = self.members + is - was;
            result.members_gone += was.saturating_sub(is);
            let [was, is] = [old, new].map(|it| it.map_or(NONE, |it| it.class));
            self.journal.note(id, was, is);
            if let Some(class) = self.classes.get_mut(&was) {
                class.cohorts -= 1;
                result.gone.push(was);
            }
        }
        // Only now, because one cohort may have left a class before another joined it.
        result.gone.retain(|id| {
            self.classes.get(id).is_some_and(|class| class.cohorts == 0)
                && self.classes.remove(id).is_some()
        });
        result
    }

    fn join(
        &mut self,
        cohort: &Cohort,
        cohorts: &Cohorts,
        new: &mut Vec<ClassId>,
    ) -> Option<ClassId> {
        let groups = cohort.groups.iter().copied();
        let groups: Box<[_]> = groups.filter(|group| self.is_used(*group)).collect();
        if groups.is_empty() {
            return None;
        }
        let outer = iter::successors(cohort.outer, |outer| cohorts.get(*outer)?.outer)
            .find_map(|outer| self.placed.get(&outer))
            .map(|placed| placed.class);
        let around = outer.and_then(|outer| self.get(outer));
        let depth = around.map_or(0, |outer| outer.depth + 1);

        let mut digest = Digest::default();
        digest.number(outer.unwrap_or(NONE));
        groups.iter().for_each(|group| digest.number(group.0));
        let id = digest.finish();
        let class = self.classes.entry(id).or_insert_with(|| {
            new.push(id);
            Class {
                groups,
                outer,
                depth,
                cohorts: 0,
            }
        });
        class.cohorts += 1;
        Some(id)
    }
}
