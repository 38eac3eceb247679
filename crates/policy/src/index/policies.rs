//! Every policy with its plan, and which of them a change concerns.

use std::collections::BTreeSet;
use std::mem;

use seine_model::policy::{PolicyId, PolicyName};

use super::compile::compile;
use super::followers::Followers;
use super::plan::Plan;
use super::resolver::Reference;
use super::sets::Sets;
use super::table::{HashMap, Links, NodeKey, PolicyKey, Postings, SetKey, Table};
use super::{Sources, Standing};
use crate::PolicySpec;

#[derive(Debug, Default)]
pub struct Policies {
    rows: Table<PolicyName, PolicyKey, Row>,
    ids: HashMap<PolicyId, PolicyKey>,
    applied_to: Links<SetKey, PolicyKey>,
    referring_to: Postings<Reference, PolicyKey>,
    /// They need a new plan.
    outdated: BTreeSet<PolicyKey>,
    // Their standing may have changed.
    touched: BTreeSet<PolicyKey>,
    removed: BTreeSet<PolicyName>,
}

#[derive(Debug)]
struct Row {
    spec: PolicySpec,
    /// `None` only while it is outdated. It holds the sets that it is applied to.
    plan: Option<Plan>,
}

impl Policies {
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn plan(&self, id: PolicyId) -> Option<&Plan> {
        self.rows[*self.ids.get(&id)?].plan.as_ref()
    }

    pub fn applied_to(&self, set: SetKey) -> impl Iterator<Item = PolicyId> {
        let policies = self.applied_to.get(set);
        policies.filter_map(|key| Some(self.rows[key].plan.as_ref()?.id))
    }

    pub fn standing(&self, sources: &Sources, name: &PolicyName) -> Option<Standing> {
        let plan = self.rows.get(name)?.plan.as_ref()?;
        let nodes = &sources.inventory.nodes;
        let span = span(plan, &sources.sets).into_iter();
        let span = span.filter(|node| nodes[*node].object.is_some());
        Some(Standing {
            id: plan.id,
            generation: plan.fixed.generation,
            span: span.map(|node| nodes.name(node).clone()).collect(),
            problem: plan.problem.as_deref().cloned(),
        })
    }

    pub fn put(&mut self, name: &PolicyName, spec: PolicySpec) {
        let key = match self.rows.key(name) {
            Some(key) if self.rows[key].spec == spec => return,
            Some(key) => {
                self.rows[key].spec = spec;
                key
            }
            None => self.rows.key_or_insert(name, || Row { spec, plan: None }),
        };
        self.outdated.insert(key);
    }

    pub fn remove(&mut self, name: PolicyName, sources: &mut Sources, followers: &mut Followers) {
        let Some(key) = self.rows.key(&name) else {
            return;
        };
        if let Some(plan) = self.rows.remove(key).plan {
            self.retire(key, &plan, sources, followers);
        }
        self.outdated.remove(&key);
        self.touched.remove(&key);
        self.removed.insert(name);
    }

    pub fn reference_changed(&mut self, reference: &Reference) {
        self.outdated.extend(self.referring_to.get(reference));
    }

    pub fn span_changed(&mut self, set: SetKey) {
        self.touched.extend(self.applied_to.get(set));
    }

    /// Makes the outdated plans anew. Returns the policies whose standing may have changed.
    pub fn settle(&mut self, sources: &mut Sources, followers: &mut Followers) -> Vec<PolicyName> {
        for key in mem::take(&mut self.outdated) {
            let plan = compile(sources, self.rows.name(key), &self.rows[key].spec);
            // Before the old plan lets go, so that a set which both use is not built again.
            let sets = plan.applied_to.iter().filter_map(|id| {
                let pods = plan.pod_set(*id)?;
                Some(sources.sets.hold(&sources.inventory, *id, pods))
            });
            let sets = Vec::from_iter(sets);
            if let Some(old) = self.rows[key].plan.take() {
                self.retire(key, &old, sources, followers);
            }
            for set in sets {
                self.applied_to.insert(set, key);
            }
            for reference in &plan.references {
                self.referring_to.insert(reference.clone(), key);
            }
            self.ids.insert(plan.id, key);
            announce(&plan, sources, followers);
            self.rows[key].plan = Some(plan);
            self.touched.insert(key);
        }
        let removed = mem::take(&mut self.removed).into_iter();
        let removed = removed.filter(|name| self.rows.key(name).is_none());
        let touched = mem::take(&mut self.touched).into_iter();
        let touched = touched.map(|key| self.rows.name(key).clone());
        touched.chain(removed).collect()
    }

    fn retire(
        &mut self,
        key: PolicyKey,
        plan: &Plan,
        sources: &mut Sources,
        followers: &mut Followers,
    ) {
        announce(plan, sources, followers);
        self.ids.remove(&plan.id);
        for reference in &plan.references {
            self.referring_to.remove(reference, &key);
        }
        for id in plan.applied_to.iter() {
            if let Some(set) = sources.sets.key(*id) {
                self.applied_to.remove(set, key);
                sources.sets.release(set);
            }
        }
    }
}

fn span(plan: &Plan, sets: &Sets) -> BTreeSet<NodeKey> {
    let applied_to = plan.applied_to.iter().filter_map(|id| sets.key(*id));
    let mut span = BTreeSet::new();
    span.extend(applied_to.flat_map(|set| sets.nodes(set)));
    span
}

fn announce(plan: &Plan, sources: &Sources, followers: &mut Followers) {
    if followers.is_empty() {
        return;
    }
    for node in span(plan, &sources.sets) {
        if let Some(follower) = followers.touch(sources.inventory.nodes.name(node)) {
            follower.stale_policies.insert(plan.id);
        }
    }
}
