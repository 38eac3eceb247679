//! The classes, pairs and tables that a set of profiles needs, kept up to date piece by piece.
//!
//! Once settled, a plan depends on its profiles and the cohorts alone, and not on how it came by
//! them. So a profile can be tried, and taken out again if it does not fit.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use seine_model::policy::GroupId;

use super::classes::Classes;
use super::cohorts::{CohortId, Cohorts};
use super::digest::{ClassId, NONE, PROFILE_OPEN, ProfileId, TableId};
use super::journal::Journal;
use super::key::Key;
use super::ports::Cost;
use super::rules::{Recipe, Rules};
use super::tables::Tables;

/// A profile may take this many steps to compile. Any more count as entries that it needs, which
/// bounds the time for one that makes few entries from a huge cross product.
const FREE_STEPS: usize = 1 << 22;
const STEPS_TO_AN_ENTRY: usize = 4;

pub struct Plan {
    /// Work stops at this many entries. It is well above the capacity, so that a near miss is
    /// reported with its exact need, and a far one is known to be far.
    limit: usize,
    profiles: BTreeMap<ProfileId, Attached>,
    classes: Classes,
    pub tables: Tables,
    pairs: usize,
    /// The profiles that each class has a pair with.
    paired: BTreeSet<(ClassId, ProfileId)>,

    // What `settle` has yet to do.
    new_profiles: BTreeSet<ProfileId>,
    new_classes: BTreeSet<(u8, ClassId)>,
    /// These may have lost their last pair. A class that takes the place of another finds them.
    idle_recipes: Vec<(ProfileId, Recipe)>,

    freed: Freed,
    changed_pairs: Journal<(ProfileId, ClassId)>,
    changed_profiles: BTreeSet<ProfileId>,
}

struct Attached {
    rules: Arc<Rules>,
    pairs: HashMap<ClassId, Recipe>,
    recipes: HashMap<Recipe, Made>,
    /// Of the recipes that have a pair.
    steps: usize,
}

struct Made {
    table: TableId,
    steps: usize,
    pairs: usize,
}

/// What has been taken out of a plan, whether or not as much was put in.
#[derive(Clone, Copy, Default)]
pub struct Freed {
    pub entries: usize,
    pub any_pair: bool,
}

/// The work was stopped, when it had come to this many entries.
struct Abandoned(usize);

impl Plan {
    pub fn new(capacity: usize) -> Self {
        Self {
            limit: 2 * capacity + 1024,
            profiles: BTreeMap::new(),
            classes: Classes::default(),
            tables: Tables::default(),
            pairs: 0,
            paired: BTreeSet::new(),
            new_profiles: BTreeSet::new(),
            new_classes: BTreeSet::new(),
            idle_recipes: Vec::new(),
            freed: Freed::default(),
            changed_pairs: Journal::default(),
            changed_profiles: BTreeSet::new(),
        }
    }

    pub fn entries(&self) -> usize {
        self.classes.members() + self.pairs + self.tables.entries()
    }

    pub fn pairs(&self) -> usize {
        self.pairs
    }

    pub fn users(&self, group: GroupId) -> impl Iterator<Item = ProfileId> {
        self.classes.users(group)
    }

    /// The profile must not be attached already.
    pub fn attach(&mut self, id: ProfileId, rules: Arc<Rules>) {
        for group in rules.groups() {
            self.classes.add_user(group, id);
        }
        let profile = Attached {
            rules,
            pairs: HashMap::new(),
            recipes: HashMap::new(),
            steps: 0,
        };
        self.profiles.insert(id, profile);
        self.new_profiles.insert(id);
        self.changed_profiles.insert(id);
    }

    pub fn detach(&mut self, id: ProfileId) {
        let Some(profile) = self.profiles.get(&id) else {
            return;
        };
        for group in profile.rules.groups() {
            self.classes.remove_user(group, id);
        }
        for class in Vec::from_iter(profile.pairs.keys().copied()) {
            self.unpair(id, class);
        }
        self.profiles.remove(&id);
        self.new_profiles.remove(&id);
        self.changed_profiles.insert(id);
    }

    /// Catches up with the profiles and the `changed` cohorts, and returns the entries needed.
    ///
    /// If that is over the capacity it may be too low, and the plan unfinished. The next call goes
    /// on from there.
    pub fn settle(&mut self, cohorts: &Cohorts, changed: &[CohortId]) -> usize {
        let classes = self.classes.update(cohorts, changed);
        self.freed.entries += classes.members_gone;
        for class in classes.gone {
            for profile in Vec::from_iter(self.paired_with(class)) {
                self.unpair(profile, class);
            }
        }
        let new = classes.new.into_iter();
        self.new_classes
            .extend(new.map(|class| self.classes.order(class)));
        if let Err(Abandoned(entries)) = self.add_pairs(cohorts) {
            return entries;
        }

        for (id, recipe) in mem::take(&mut self.idle_recipes) {
            if let Some(profile) = self.profiles.get_mut(&id)
                && let Entry::Occupied(made) = profile.recipes.entry(recipe)
                && made.get().pairs == 0
            {
                made.remove();
            }
        }
        self.tables.discard_drafts();
        let steps = self.profiles.values().map(|profile| profile.steps).max();
        self.entries().max(steps_as_entries(steps.unwrap_or(0)))
    }

    /// A pair builds on that of the class around it, so outer classes go first.
    fn add_pairs(&mut self, cohorts: &Cohorts) -> Result<(), Abandoned> {
        while let Some(&(_, class)) = self.new_classes.first() {
            for id in self.profiles_for(class) {
                if !self.new_profiles.contains(&id) {
                    self.pair(id, class)?;
                }
            }
            self.new_classes.pop_first();
        }
        while let Some(&id) = self.new_profiles.first() {
            self.pair(id, NONE)?;
            let groups = self.profiles.get(&id).map(|profile| profile.rules.groups());
            let within = cohorts.within(groups.into_iter().flatten()).into_iter();
            let order = |cohort| self.classes.order(self.classes.of(cohort));
            for (_, class) in BTreeSet::from_iter(within.map(order)) {
                self.pair(id, class)?;
            }
            self.new_profiles.pop_first();
        }
        Ok(())
    }

    fn profiles_for(&self, class: ClassId) -> BTreeSet<ProfileId> {
        let Some(class) = self.classes.get(class) else {
            return BTreeSet::new();
        };
        let own = class.groups.iter().flat_map(|group| self.users(*group));
        let outer = class.outer.map(|outer| self.paired_with(outer));
        own.chain(outer.into_iter().flatten()).collect()
    }

    fn paired_with(&self, class: ClassId) -> impl Iterator<Item = ProfileId> {
        let pairs = self.paired.range((class, 0)..=(class, ProfileId::MAX));
        pairs.map(|(_, profile)| *profile)
    }

    /// Does nothing if the pair is there, or the profile has no rule for the class.
    fn pair(&mut self, id: ProfileId, class: ClassId) -> Result<(), Abandoned> {
        if self.entries() > self.limit {
            return Err(Abandoned(self.entries()));
        }
        let Some(profile) = self.profiles.get_mut(&id) else {
            return Ok(());
        };
        if profile.pairs.contains_key(&class) {
            return Ok(());
        }
        let recipe = match class {
            NONE => profile.rules.recipe_for_everyone(),
            _ => self.classes.get(class).and_then(|class| {
                let outer = class.outer.and_then(|outer| profile.pairs.get(&outer));
                profile.rules.recipe(&class.groups, outer)
            }),
        };
        let Some(recipe) = recipe else {
            return Ok(());
        };
        let mut made = match profile.recipes.entry(recipe) {
            Entry::Occupied(made) => made,
            Entry::Vacant(unknown) => {
                let steps = FREE_STEPS + STEPS_TO_AN_ENTRY * self.limit;
                let limit = Cost {
                    entries: self.limit,
                    steps: steps.saturating_sub(profile.steps),
                };
                let built = profile.rules.table(unknown.key(), limit).map_err(|cost| {
                    Abandoned(steps_as_entries(profile.steps + cost.steps).max(cost.entries))
                })?;
                let made = Made {
                    table: built.id,
                    steps: built.steps,
                    pairs: 0,
                };
                self.tables.add(built);
                unknown.insert_entry(made)
            }
        };
        profile.pairs.insert(class, made.key().clone());
        let made = made.get_mut();
        made.pairs += 1;
        if made.pairs == 1 {
            profile.steps += made.steps;
            self.tables.acquire(made.table);
        }
        self.pairs += 1;
        self.paired.insert((class, id));
        self.changed_pairs.note((id, class), NONE, made.table);
        Ok(())
    }

    fn unpair(&mut self, id: ProfileId, class: ClassId) {
        if let Some(profile) = self.profiles.get_mut(&id)
            && let Some(recipe) = profile.pairs.remove(&class)
            && let Some(made) = profile.recipes.get_mut(&recipe)
        {
            let held = self.tables.entries();
            made.pairs -= 1;
            if made.pairs == 0 {
                profile.steps -= made.steps;
                self.tables.release(made.table);
                self.idle_recipes.push((id, recipe));
            }
            self.pairs -= 1;
            self.paired.remove(&(class, id));
            self.changed_pairs.note((id, class), made.table, NONE);
            self.freed.entries += 1 + held - self.tables.entries();
            self.freed.any_pair = true;
        }
    }

    /// Since the last call.
    pub fn take_freed(&mut self) -> Freed {
        mem::take(&mut self.freed)
    }

    /// The profiles whose subjects may need another value since the last call.
    pub fn take_changed_profiles(&mut self) -> BTreeSet<ProfileId> {
        mem::take(&mut self.changed_profiles)
    }

    /// The entries of pairs, and of the members of whole cohorts, that changed since the last call.
    pub fn take_changed_entries(&mut self, cohorts: &Cohorts) -> Vec<(Key, u64)> {
        let mut entries = Vec::new();
        for cohort in self.classes.journal.take() {
            let class = self.classes.of(cohort);
            entries.extend(cohorts.members(cohort).map(|key| (key, class)));
        }
        for (id, class) in self.changed_pairs.take() {
            let table = |it: &Attached| Some(it.recipes.get(it.pairs.get(&class)?)?.table);
            let table = self.profiles.get(&id).and_then(table);
            entries.push((Key::pair(id, class), table.unwrap_or(NONE)));
        }
        entries
    }

    pub fn class_of(&self, cohort: CohortId) -> ClassId {
        self.classes.of(cohort)
    }

    /// What the entry of a subject with this profile holds.
    pub fn subject_value(&self, id: ProfileId) -> u64 {
        match self.profiles.get(&id) {
            None => NONE,
            Some(profile) if profile.rules.is_empty() => PROFILE_OPEN,
            Some(_) => id,
        }
    }
}

fn steps_as_entries(steps: usize) -> usize {
    steps.saturating_sub(FREE_STEPS) / STEPS_TO_AN_ENTRY
}
