//! The policy rows as the renderer last saw them, and the ways between them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Deref;
use std::sync::Arc;

use seine_model::policy::{GroupId, Groups, Member, Peers, Policy, PolicyId, Rule};

use super::flows::traffic_cost;
use super::pieces::Instance;

#[derive(Clone)]
pub struct Known {
    policy: Arc<Policy>,
    index: usize,
    /// Its flows, apart from those of members and subjects.
    cost: usize,
}

impl Deref for Known {
    type Target = Rule;

    fn deref(&self) -> &Rule {
        &self.policy.rules[self.index]
    }
}

/// A rule's own, and its two counters.
const FLOWS_OF_A_RULE: usize = 3;

pub type Users = HashMap<GroupId, BTreeSet<Instance>>;

#[derive(Default)]
pub struct Index {
    pub rules: BTreeMap<Instance, Known>,
    policies: HashMap<PolicyId, Vec<Instance>>,
    groups: BTreeMap<Member, Groups>,
    members: HashMap<GroupId, BTreeSet<Member>>,
    /// The rules that have a group among their peers.
    pub peer_of: Users,
    pub applied: Users,
    /// The sum of [`Self::cost`] over the rules.
    pub total_cost: usize,
}

impl Index {
    pub fn set_member(&mut self, member: Member, groups: Option<&Groups>) {
        for group in self.groups.remove(&member).iter().flat_map(|it| it.iter()) {
            leave(&mut self.members, *group, &member);
            self.total_cost -= self.peer_of.get(group).map_or(0, BTreeSet::len);
        }
        if let Some(groups) = groups {
            for group in groups.iter() {
                self.members.entry(*group).or_default().insert(member);
                self.total_cost += self.peer_of.get(group).map_or(0, BTreeSet::len);
            }
            self.groups.insert(member, groups.clone());
        }
    }

    pub fn set_policy(&mut self, id: PolicyId, policy: Option<&Arc<Policy>>) {
        for instance in self.policies.remove(&id).into_iter().flatten() {
            let Some(rule) = self.rules.remove(&instance) else {
                continue;
            };
            self.total_cost -= self.cost(&rule);
            for group in peers(&rule) {
                leave(&mut self.peer_of, *group, &instance);
            }
            for group in rule.applied_to.iter() {
                leave(&mut self.applied, *group, &instance);
            }
        }
        let Some(policy) = policy else { return };
        for (index, (instance, rule)) in Instance::all(id, policy).enumerate() {
            for group in peers(rule) {
                self.peer_of.entry(*group).or_default().insert(instance);
            }
            for group in rule.applied_to.iter() {
                self.applied.entry(*group).or_default().insert(instance);
            }
            let known = Known {
                policy: policy.clone(),
                index,
                cost: FLOWS_OF_A_RULE + traffic_cost(rule),
            };
            self.total_cost += self.cost(&known);
            self.rules.insert(instance, known);
            self.policies.entry(id).or_default().push(instance);
        }
    }

    /// A member of two of the rule's groups comes twice.
    pub fn members(&self, rule: &Rule) -> impl Iterator<Item = Member> {
        let groups = peers(rule).iter().filter_map(|it| self.members.get(it));
        groups.flatten().copied()
    }

    /// The flows of a rule, apart from those of its subjects.
    pub fn cost(&self, rule: &Known) -> usize {
        let groups = peers(rule).iter().filter_map(|it| self.members.get(it));
        rule.cost + groups.map(BTreeSet::len).sum::<usize>()
    }
}

/// The rules that use any of these groups.
pub fn users(of: &Users, groups: &Groups) -> BTreeSet<Instance> {
    let sets = groups.iter().filter_map(|group| of.get(group));
    sets.flatten().copied().collect()
}

fn peers(rule: &Rule) -> &[GroupId] {
    match &rule.peers {
        Peers::Any => &[],
        Peers::In(groups) => groups,
    }
}

fn leave<T: Ord>(sets: &mut HashMap<GroupId, BTreeSet<T>>, group: GroupId, item: &T) {
    if let Some(set) = sets.get_mut(&group) {
        set.remove(item);
        if set.is_empty() {
            sets.remove(&group);
        }
    }
}
