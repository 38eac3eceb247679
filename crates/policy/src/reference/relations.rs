//! The policies that have to do with one Pod, whatever the connection.

use seine_model::policy::{Action, Direction, PodId, PolicyName};

use super::Cluster;
use super::objects::{Workload, reaches};
use crate::{AppliedTo, GroupSpec, Name, Namespace, Peer, PolicySpec, RuleSpec};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Relations {
    pub applied: Vec<PolicyName>,
    /// The rules that select it as a peer. A block that holds its address does not count.
    pub mentions: Vec<Mention>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mention {
    pub policy: PolicyName,
    pub direction: Direction,
    /// Its place among the policy's rules of that direction.
    pub index: u32,
    pub name: Option<Name>,
    pub action: Action,
}

impl Cluster {
    pub fn relations(&self, pod: PodId) -> Relations {
        let mut relations = Relations::default();
        let Some(pod) = self.pod(pod) else {
            return relations;
        };
        for (name, policy) in &self.policies {
            let mut lists = policy.rules.iter().map(|rule| &rule.applied_to);
            if self.applies(&policy.applied_to, pod) || lists.any(|it| self.applies(it, pod)) {
                relations.applied.push(name.clone());
            }
            for direction in Direction::ALL {
                let rules = policy.rules.iter().filter(|it| it.direction == direction);
                let rules = rules
                    .zip(0..)
                    .filter(|(it, _)| self.has_peer(policy, it, pod));
                relations
                    .mentions
                    .extend(rules.map(|(rule, index)| Mention {
                        policy: name.clone(),
                        direction,
                        index,
                        name: rule.name.clone(),
                        action: rule.action,
                    }));
            }
        }
        relations
    }

    fn has_peer(&self, policy: &PolicySpec, rule: &RuleSpec, pod: Workload<'_>) -> bool {
        let applies_in = |name: &Name, namespace: &Namespace| {
            let mut applied_to = policy.applied_to.iter().chain(&rule.applied_to);
            applied_to.any(|it| self.could_select_in(it, name, namespace))
        };
        rule.peers.iter().any(|peer| match peer {
            Peer::Pods(selector) => pod.is_selected_by(selector),
            Peer::SameNamespace(pods) => {
                pods.matches(&pod.pod.labels) && applies_in(&pod.name.namespace, pod.namespace)
            }
            Peer::SameLabels { keys, pods } => {
                let own = &pod.namespace.labels;
                let mut alike = self.namespaces.iter().filter(|(_, other)| {
                    (keys.iter())
                        .all(|it| own.get(it).is_some() && own.get(it) == other.labels.get(it))
                });
                pods.matches(&pod.pod.labels) && alike.any(|(name, other)| applies_in(name, other))
            }
            Peer::ServiceAccount(account) => pod.runs_as(account),
            Peer::Group(group) => {
                let mut parts = self.parts(group).into_iter().flatten();
                parts.any(|part| self.part_selects(part, pod))
            }
            Peer::Nodes(_) | Peer::Block(_) | Peer::Service(_) | Peer::Defective => false,
        })
    }

    fn could_select_in(&self, applied_to: &AppliedTo, name: &Name, namespace: &Namespace) -> bool {
        match applied_to {
            AppliedTo::Pods(selector) => reaches(selector, name, namespace),
            AppliedTo::ServiceAccount(account) => account.namespace == *name,
            AppliedTo::Group(group) => self.applied_parts(group).iter().any(|part| match part {
                GroupSpec::Pods(selector) => reaches(selector, name, namespace),
                GroupSpec::Service(service) => service.namespace == *name,
                _ => false,
            }),
        }
    }
}
