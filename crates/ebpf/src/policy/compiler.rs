//! From rows to the entries that they need, with no map in sight.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use seine_model::policy::{Direction, GroupId, PolicyRows, RuleId};
use seine_model::{PodLink, RowKey};

use super::capacity::{Capacity, Claim};
use super::cohorts::{CohortId, Cohorts, Move, Turnover};
use super::digest::{NONE, ProfileId, TableId};
use super::key::Key;
use super::plan::{Freed, Plan};
use super::ports::Content;
use super::prefix::Prefix;
use super::subjects::{Edits, Subjects};

pub struct Compiler {
    subjects: Subjects,
    cohorts: Cohorts,
    plan: Plan,
    capacity: Capacity,
}

/// What the maps are to hold that they may not hold yet.
#[derive(Default)]
pub struct Changes {
    /// The compiler gives each key once, in ascending order. [`NONE`] removes an entry.
    pub entries: Vec<(Key, u64)>,
    pub new_tables: Vec<(TableId, Content)>,
    pub old_tables: Vec<(TableId, Box<[Prefix]>)>,
    pub new_rules: Vec<RuleId>,
    pub old_rules: Vec<RuleId>,
}

/// The profiles no longer fit together. Only [`Compiler::start_over`] can follow.
pub struct Overflow {
    /// Those whose rules or peers the rows have changed.
    touched: BTreeSet<ProfileId>,
    /// Those that were refused, and may fit by now.
    waiting: BTreeSet<ProfileId>,
}

/// One direction of a link that is isolated for lack of room.
pub struct Refused {
    pub link: PodLink,
    pub direction: Direction,
    pub needed: usize,
}

impl Compiler {
    /// Only [`Self::start_over`] can follow.
    pub fn new(rows: &PolicyRows, capacity: u32) -> Self {
        let mut compiler = Self {
            subjects: Subjects::default(),
            cohorts: Cohorts::default(),
            plan: Plan::new(capacity as usize),
            capacity: Capacity::new(capacity as usize),
        };
        let mut edits = Edits::default();
        for (id, policy) in &rows.policies {
            compiler.subjects.set_policy(*id, Some(policy), &mut edits);
        }
        for (link, subject) in &rows.subjects {
            compiler.subjects.set_link(*link, Some(subject), &mut edits);
        }
        let members = rows.members.iter();
        compiler
            .cohorts
            .update(members.filter_map(|(member, groups)| {
                Some((Key::member(*member)?, Some(groups.clone())))
            }));
        compiler
    }

    /// Returns all that the maps are to hold. `installed` gives the profiles that the kernel has,
    /// each with the entries that it uses there, and is called only if some must be refused.
    pub fn start_over(
        &mut self,
        overflow: Option<Overflow>,
        installed: impl FnOnce() -> HashMap<ProfileId, usize>,
    ) -> Changes {
        let profiles: Vec<_> = (self.subjects.profile_ids())
            .filter(|id| !self.capacity.is_refused(*id))
            .filter_map(|id| Some((id, self.subjects.rules(id)?)))
            .collect();
        let all_fit = overflow.is_none() && {
            self.plan = Plan::new(self.capacity.entries);
            for (id, rules) in &profiles {
                self.plan.attach(*id, rules.clone());
            }
            self.plan.settle(&self.cohorts, &[]) <= self.capacity.entries
        };
        if !all_fit {
            let installed = installed();
            let claim = |id, needed| match (installed.get(&id), &overflow) {
                (Some(_), Some(overflow)) if !overflow.touched.contains(&id) => Claim::Unchanged,
                (Some(held), _) if needed <= *held => Claim::NoLarger,
                (Some(_), _) => Claim::Grown,
                (None, Some(overflow)) if !overflow.waiting.contains(&id) => Claim::Grown,
                (None, _) => Claim::Waiting,
            };
            self.plan = Plan::new(self.capacity.entries);
            self.capacity
                .admit(&mut self.plan, &self.cohorts, profiles.into_iter(), claim);
        }
        let mut edits = Edits::default();
        edits.rules.extend(self.subjects.rule_ids());
        self.changes(edits, Vec::new())
    }

    /// Returns what the `changed` rows change in the maps.
    pub fn update(&mut self, rows: &PolicyRows, changed: &[RowKey]) -> Result<Changes, Overflow> {
        let (edits, turnover) = self.read(rows, changed);
        let mut waiting = BTreeSet::new();
        for &id in &edits.profiles {
            self.plan.detach(id);
            if self.capacity.forget(id) {
                waiting.insert(id);
            } else if let Some(rules) = self.subjects.rules(id) {
                self.plan.attach(id, rules);
            }
        }

        if self.plan.settle(&self.cohorts, &turnover.cohorts) > self.capacity.entries {
            // There is no telling how much room the profiles that are about to be refused leave.
            let freed = Freed {
                entries: usize::MAX,
                any_pair: true,
            };
            waiting.extend(self.capacity.take_due(freed, &turnover.moves));
            let mut touched = edits.profiles;
            let regrouped = turnover.moves.iter().flat_map(regrouped);
            touched.extend(regrouped.flat_map(|group| self.plan.users(group)));
            return Err(Overflow { touched, waiting });
        }

        let freed = self.plan.take_freed();
        waiting.extend(self.capacity.take_due(freed, &turnover.moves));
        let waiting = waiting
            .into_iter()
            .filter_map(|id| Some((id, self.subjects.rules(id)?)));
        self.capacity
            .admit(&mut self.plan, &self.cohorts, waiting, |_, _| {
                Claim::Waiting
            });
        Ok(self.changes(edits, turnover.members))
    }

    fn read(&mut self, rows: &PolicyRows, changed: &[RowKey]) -> (Edits, Turnover) {
        let mut edits = Edits::default();
        let mut members = Vec::new();
        for row in changed {
            match row {
                RowKey::Member(member) => {
                    let groups = rows.members.get(member).cloned();
                    members.extend(Key::member(*member).map(|key| (key, groups)));
                }
                RowKey::Policy(id) => {
                    self.subjects
                        .set_policy(*id, rows.policies.get(id), &mut edits);
                }
                RowKey::Subject(link) => {
                    self.subjects
                        .set_link(*link, rows.subjects.get(link), &mut edits);
                }
                RowKey::Node
                | RowKey::Peer(_)
                | RowKey::EgressIp(_)
                | RowKey::Exemption(_)
                | RowKey::Pod(_)
                | RowKey::NodePortAddress(_)
                | RowKey::Service(_)
                | RowKey::LocalPort(_) => {}
            }
        }
        self.subjects.drop_deserted(&mut edits);
        (edits, self.cohorts.update(members.into_iter()))
    }

    fn changes(&mut self, edits: Edits, members: Vec<(Key, Option<CohortId>)>) -> Changes {
        let mut entries = self.plan.take_changed_entries(&self.cohorts);
        for (key, cohort) in members {
            entries.push((key, cohort.map_or(NONE, |id| self.plan.class_of(id))));
        }
        let mut links = edits.links;
        for id in self.plan.take_changed_profiles() {
            links.extend(self.subjects.profile(id).iter().flat_map(|it| &it.links));
        }
        for link in links {
            for direction in Direction::ALL {
                let profile = self.subjects.profile_of(link, direction);
                let value = profile.map_or(NONE, |id| self.plan.subject_value(id));
                entries.push((Key::subject(link, direction), value));
            }
        }
        entries.sort();
        entries.dedup();

        let (new_rules, old_rules) =
            (edits.rules.into_iter()).partition(|id| self.subjects.has_rule(*id));
        Changes {
            entries,
            new_tables: self.plan.tables.take_unwritten(),
            old_tables: self.plan.tables.take_unused(),
            new_rules,
            old_rules,
        }
    }

    /// Those that count towards the capacity.
    pub fn entries(&self) -> usize {
        self.plan.entries()
    }

    /// In ascending order of link, each once.
    pub fn refused(&self) -> Vec<Refused> {
        let mut refused = Vec::new();
        for (id, needed) in self.capacity.refused() {
            if let Some(profile) = self.subjects.profile(id) {
                refused.extend(profile.links.iter().map(|link| Refused {
                    link: *link,
                    direction: profile.direction,
                    needed,
                }));
            }
        }
        refused.sort_by_key(|it| (it.link, Reverse(it.needed)));
        refused.dedup_by_key(|it| it.link);
        refused
    }
}

/// The groups that the members joined or left.
fn regrouped(moved: &Move) -> impl Iterator<Item = GroupId> {
    let groups = moved.from.iter().chain(moved.to.iter()).copied();
    groups.filter(|group| moved.from.holds(*group) != moved.to.holds(*group))
}
