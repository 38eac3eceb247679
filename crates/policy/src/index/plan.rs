//! A policy with its names resolved, and the part of it that one Node gets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use seine_model::policy::{GroupId, Groups, Policy, PolicyId, Rule};

use super::definition::{Definition, PodSet, Scope};
use super::resolver::Reference;
use super::table::NodeKey;
use super::template::{Output, Template};
use super::{Problem, Sources};
use crate::{Labels, Name, Operator, Requirement, Selector};

/// It depends on no Pod and on no Namespace's labels.
#[derive(Debug)]
pub struct Plan {
    pub id: PolicyId,
    /// With the rules that are the same on every Node. Nodes that get all of them share this copy.
    pub fixed: Arc<Policy>,
    pub relative: Box<[RelativeRule]>,
    /// All that the policy or any rule is applied to, even if no rule came of it.
    pub applied_to: Groups,
    /// Those and the peers of the fixed rules, in ascending order.
    pub groups: Box<[(GroupId, Definition)]>,
    pub references: Box<[Reference]>,
    pub problem: Option<Box<Problem>>,
}

/// A rule whose peers depend on the Namespace of the Pod that it is applied to.
#[derive(Debug)]
pub struct RelativeRule {
    pub template: Template,
    pub applied_to: Groups,
    pub peers: Vec<RelativePeer>,
}

#[derive(Debug)]
pub struct RelativePeer {
    /// `None` for the same Namespace.
    pub same_labels: Option<Box<[Name]>>,
    pub pods: Selector,
}

/// A policy as one Node gets it.
pub struct Local<'a> {
    pub policy: Arc<Policy>,
    pub plan: &'a Plan,
    /// Those that relative rules added.
    groups: BTreeMap<GroupId, Definition>,
}

impl Local<'_> {
    /// Of a group that one of its rules uses.
    pub fn definition(&self, id: GroupId) -> &Definition {
        let own = self.groups.get(&id);
        let definition = own.or_else(|| self.plan.definition(id));
        definition.expect("a group is defined before a rule uses it")
    }
}

impl Plan {
    fn definition(&self, id: GroupId) -> Option<&Definition> {
        let at = self.groups.binary_search_by_key(&id, |(id, _)| *id);
        Some(&self.groups[at.ok()?].1)
    }

    pub fn pod_set(&self, id: GroupId) -> Option<&PodSet> {
        match self.definition(id)? {
            Definition::Pods(pods) => Some(pods),
            _ => None,
        }
    }

    /// `None` if it selects no Pod there. A Node that has such a Pod gets the policy even without a
    /// rule, since its status waits for that Node's report.
    pub fn on(&self, node: NodeKey, sources: &Sources) -> Option<Local<'_>> {
        let sets = &sources.sets;
        let is_here = |id: &GroupId| sets.key(*id).is_some_and(|set| sets.is_on(set, node));
        let here: Groups = self.applied_to.iter().copied().filter(is_here).collect();
        if here.is_empty() {
            return None;
        }
        let mut output = Output::default();
        for rule in &self.relative {
            self.expand(rule, node, sources, &mut output);
        }
        let applies = |rule: &&Rule| rule.applied_to.overlaps(&here);
        let fixed = &self.fixed;
        let policy = if output.rules.is_empty() && fixed.rules.iter().all(|rule| applies(&rule)) {
            fixed.clone()
        } else {
            let rules = fixed.rules.iter().filter(applies).cloned();
            Arc::new(Policy {
                name: fixed.name.clone(),
                generation: fixed.generation,
                rules: rules.chain(output.rules).collect(),
            })
        };
        Some(Local {
            policy,
            plan: self,
            groups: output.groups,
        })
    }

    /// Once for each scope that a selected Pod of the Node is in: applied to the Pods in that
    /// scope, with peers in that scope.
    fn expand(&self, rule: &RelativeRule, node: NodeKey, sources: &Sources, output: &mut Output) {
        let Sources {
            inventory, sets, ..
        } = sources;
        let applied_to = rule.applied_to.iter().filter_map(|id| sets.key(*id));
        let pods = applied_to.flat_map(|set| sets.pods_on(set, node));
        let mut scopes: BTreeMap<Scope, BTreeSet<&Selector>> = BTreeMap::new();
        for key in BTreeSet::from_iter(pods.map(|pod| inventory.pods[pod].namespace)) {
            let Some(namespace) = &inventory.namespaces[key].object else {
                continue;
            };
            for peer in &rule.peers {
                if let Some(scope) = peer.scope(inventory.namespaces.name(key), &namespace.labels) {
                    scopes.entry(scope).or_default().insert(&peer.pods);
                }
            }
        }
        for (scope, selectors) in scopes {
            let applied_to = rule.applied_to.iter();
            let applied_to = applied_to.filter_map(|id| self.pod_set(*id)?.within(&scope));
            let applied_to = output.define(applied_to.map(Definition::Pods));
            let peers = selectors
                .iter()
                .map(|pods| PodSet::new(scope.clone(), pods));
            let peers = Vec::from_iter(peers.map(Definition::Pods));
            rule.template.expand(&applied_to, Some(&peers), output);
        }
    }
}

impl RelativePeer {
    /// `None` if the Namespace lacks a key.
    fn scope(&self, namespace: &Name, labels: &Labels) -> Option<Scope> {
        let Some(keys) = &self.same_labels else {
            return Some(Scope::named(namespace));
        };
        let requirements = keys.iter().map(|key| {
            Some(Requirement {
                key: key.clone(),
                operator: Operator::In([labels.get(key)?.clone()].into_iter().collect()),
            })
        });
        requirements.collect::<Option<_>>().map(Scope::matching)
    }
}
