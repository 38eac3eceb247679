//! A policy with its names resolved, and the part of it that one Node gets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use seine_model::policy::{GroupId, Groups, Policy, PolicyId};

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
    /// Where rules have their own `appliedTo`: each group with the place of each fixed rule that is
    /// applied to it, in ascending order.
    pub per_rule: Option<Box<[(GroupId, usize)]>>,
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
        let here = self.applied_on(node, sources);
        if here.is_empty() {
            return None;
        }
        let mut output = Output::default();
        for rule in &self.relative {
            self.expand(rule, node, sources, &mut output);
        }
        let fixed = &self.fixed;
        let policy = match self.only_some_rules(&here) {
            None if output.rules.is_empty() => fixed.clone(),
            some => {
                let places = some.unwrap_or_else(|| (0..fixed.rules.len()).collect());
                let rules = places.into_iter().map(|place| fixed.rules[place].clone());
                Arc::new(Policy {
                    name: fixed.name.clone(),
                    generation: fixed.generation,
                    rules: rules.chain(output.rules).collect(),
                })
            }
        };
        Some(Local {
            policy,
            plan: self,
            groups: output.groups,
        })
    }

    /// Those of `applied_to` that hold a Pod of the Node, found from the smaller side.
    fn applied_on(&self, node: NodeKey, sources: &Sources) -> Groups {
        let (sets, pods) = (&sources.sets, &sources.inventory.nodes[node].pods);
        if self.applied_to.len() <= pods.len() {
            let is_here = |id: &GroupId| sets.key(*id).is_some_and(|set| sets.is_on(set, node));
            return self.applied_to.iter().copied().filter(is_here).collect();
        }
        let here = pods.iter().flat_map(|pod| sets.of_pod(*pod));
        let here = here.map(|set| sets.id(set));
        here.filter(|id| self.applied_to.holds(*id)).collect()
    }

    /// The places of the fixed rules that are applied to any of `groups`. `None` if all are.
    fn only_some_rules(&self, groups: &Groups) -> Option<BTreeSet<usize>> {
        let per_rule = self.per_rule.as_deref()?;
        let places = BTreeSet::from_iter(groups.iter().flat_map(|group| {
            let onwards = &per_rule[per_rule.partition_point(|(id, _)| id < group)..];
            let onwards = onwards.iter();
            onwards.map_while(move |(id, place)| (id == group).then_some(*place))
        }));
        (places.len() < self.fixed.rules.len()).then_some(places)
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
