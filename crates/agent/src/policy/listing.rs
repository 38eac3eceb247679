//! What an operator sees of policy and of the Pods under it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use seine_api::query::{
    Group, Name, NetworkPolicy, PodInterface, PolicyRef, PolicyRule, RuleName, RuleRef,
};
use seine_datapath::RuleCounts;
use seine_model::Exit;
use seine_model::policy::{
    Direction, GroupId, LocalPod, Member, Peers, Policy, PolicyId, PolicyName, Rank, Rule, RuleId,
    Subject, View,
};

use super::Feature;

#[derive(Clone, Copy, Debug)]
pub struct Figures {
    pub connected: bool,
    pub pods: usize,
    pub policies: usize,
    pub ingress_rules: usize,
    pub egress_rules: usize,
    /// Log lines that could not be written.
    pub unlogged: u64,
}

/// Which of a rule's two lists of groups.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GroupUse {
    AppliedTo,
    Peer,
}

impl Feature {
    pub fn figures(&self) -> Figures {
        let policies = self.policies();
        let rules = Vec::from_iter(policies.iter().flat_map(|(_, policy)| as_written(policy)));
        let count = |direction| {
            rules
                .iter()
                .filter(|rule| rule.direction == direction)
                .count()
        };
        let state = self.state();
        Figures {
            connected: state.is_connected(),
            pods: state.index.links().count(),
            policies: policies.len(),
            ingress_rules: count(Direction::Ingress),
            egress_rules: count(Direction::Egress),
            unlogged: self.unlogged.load(Ordering::Relaxed),
        }
    }

    /// The policies of this Node's Pods, or of one, by name.
    pub async fn list(&self, pod: Option<&Name>) -> Result<Vec<NetworkPolicy>, String> {
        self.require_view()?;
        let counters = self.rows.current_counters().await;
        let counters = counters.map_err(|error| format!("it cannot read the counters: {error}"))?;
        let mut policies = self.policies();
        if let Some(pod) = pod {
            let state = self.state();
            let mut pods = state.index.view().pods.values();
            let selection = pods.find(|it| name_of(it) == *pod).map(|it| &it.selection);
            let applies = |rule| selection.is_some_and(|it| it.is_subject_to(rule));
            policies = Vec::from_iter(
                policies
                    .iter()
                    .filter(|(_, it)| it.rules.iter().any(applies))
                    .cloned(),
            );
        }
        policies.sort_by(|(_, a), (_, b)| a.name.cmp(&b.name));
        let describe = |(id, policy): &(_, Arc<_>)| describe(*id, policy, &counters.rules);
        Ok(policies.iter().map(describe).collect())
    }

    pub fn groups(&self, wanted: GroupUse) -> Result<Vec<Group>, String> {
        self.require_view()?;
        Ok(groups(self.state().index.view(), wanted))
    }

    pub fn group_count(&self, wanted: GroupUse) -> usize {
        let policies = self.policies();
        let rules = policies.iter().flat_map(|(_, policy)| &policy.rules);
        HashSet::<_>::from_iter(rules.flat_map(|rule| used_by(rule, wanted))).len()
    }

    pub fn interfaces(&self) -> Vec<PodInterface> {
        let index = &self.state().index;
        let interfaces = index.links().map(|(link, occupant, subject)| PodInterface {
            pod: index
                .name_at(link)
                .map(|(namespace, name)| Name::new(namespace, name)),
            interface: link,
            addresses: occupant.addresses.iter().collect(),
            mac: link.pod_mac().to_string(),
            isolated: subject == Some(&Subject::Isolated),
        });
        interfaces.collect()
    }

    /// Of this Node's Pods.
    pub fn pod_at(&self, address: IpAddr) -> Option<Name> {
        let index = &self.state().index;
        let mut links = index.links();
        let (link, ..) = links.find(|(_, it, _)| it.addresses.iter().any(|it| it == address))?;
        (index.name_at(link)).map(|(namespace, name)| Name::new(namespace, name))
    }

    /// This Node's Pods, by the Egress IP that they leave from.
    pub fn pods_by_exit(&self) -> BTreeMap<IpAddr, Vec<Name>> {
        let mut pods = BTreeMap::<_, Vec<_>>::new();
        for pod in self.state().index.view().pods.values() {
            for exit in pod.selection.exits.iter() {
                if let Exit::Address(address) = exit {
                    pods.entry(address).or_default().push(name_of(pod));
                }
            }
        }
        pods
    }

    pub fn id_of(&self, name: &PolicyName) -> Option<PolicyId> {
        let mut policies = self.policies().into_iter();
        policies.find_map(|(id, policy)| (policy.name == *name).then_some(id))
    }

    /// It reads every rule of the Node.
    pub fn name_rule(&self, wanted: RuleId) -> Option<RuleRef> {
        self.policies().into_iter().find_map(|(id, policy)| {
            let rule = policy.rules.iter().find(|rule| rule.id == wanted)?;
            Some(RuleRef {
                policy: PolicyRef::from(&policy.name),
                rule: name_rule(rule, &indexes(id, &policy)),
            })
        })
    }

    fn require_view(&self) -> Result<(), String> {
        let state = self.state();
        match state.index.has_view() {
            true => Ok(()),
            false => Err(format!("it knows no policies yet: {}", state.outage())),
        }
    }

    fn policies(&self) -> Vec<(PolicyId, Arc<Policy>)> {
        Vec::from_iter(self.state().index.view().policies.clone())
    }
}

fn name_of(pod: &LocalPod) -> Name {
    Name::new(&pod.namespace, &pod.name)
}

fn used_by(rule: &Rule, wanted: GroupUse) -> &[GroupId] {
    match (wanted, &rule.peers) {
        (GroupUse::AppliedTo, _) => &rule.applied_to,
        (GroupUse::Peer, Peers::In(groups)) => groups,
        (GroupUse::Peer, Peers::Any) => &[],
    }
}

fn groups(view: &View, wanted: GroupUse) -> Vec<Group> {
    let mut users = BTreeMap::<GroupId, BTreeSet<&PolicyName>>::new();
    for policy in view.policies.values() {
        for group in policy.rules.iter().flat_map(|rule| used_by(rule, wanted)) {
            users.entry(*group).or_default().insert(&policy.name);
        }
    }
    let mut members = HashMap::<GroupId, Vec<String>>::new();
    let mut join = |groups: &[GroupId], member: String| {
        for group in groups {
            members.entry(*group).or_default().push(member.clone());
        }
    };
    match wanted {
        GroupUse::AppliedTo => {
            (view.pods.values()).for_each(|it| join(&it.selection.groups, name_of(it).to_string()));
        }
        GroupUse::Peer => view
            .members
            .iter()
            .for_each(|(member, groups)| match member {
                Member::Addresses(net) if net.prefix_len() == net.max_prefix_len() => {
                    join(groups, net.addr().to_string());
                }
                _ => join(groups, member.to_string()),
            }),
    }
    let groups = users.into_iter().map(|(id, policies)| Group {
        name: id.to_string(),
        members: members.remove(&id).unwrap_or_default(),
        policies: policies.into_iter().map(PolicyRef::from).collect(),
    });
    groups.collect()
}

/// One of each set of rules that were one to their author.
fn as_written(policy: &Policy) -> impl Iterator<Item = &Rule> {
    let mut seen = HashSet::new();
    policy.rules.iter().filter(move |rule| seen.insert(rule.id))
}

/// A Kubernetes policy's rules come with no index, but their ids are digests of it.
fn indexes(id: PolicyId, policy: &Policy) -> HashMap<RuleId, u32> {
    /// For rules that match nothing, and so were left out.
    const SPARE: u32 = 16;
    let rules = as_written(policy).filter(|rule| rule.rank == Rank::Kubernetes);
    let count = rules.count() as u32;
    let tried = (0..count + SPARE * count.min(1))
        .flat_map(|index| Direction::ALL.map(|it| (RuleId::of(id, it, &index.to_string()), index)));
    tried.collect()
}

fn name_rule(rule: &Rule, indexes: &HashMap<RuleId, u32>) -> RuleName {
    RuleName {
        direction: rule.direction,
        name: rule.name.as_deref().map(str::to_owned),
        index: indexes.get(&rule.id).copied(),
        isolation: rule.rank == Rank::Isolation,
        action: rule.action,
    }
}

fn describe(id: PolicyId, policy: &Policy, counts: &BTreeMap<RuleId, RuleCounts>) -> NetworkPolicy {
    let (mut rules, indexes) = (Vec::from_iter(as_written(policy)), indexes(id, policy));
    rules.sort_by_key(|rule| (rule.direction, rule.rank, indexes.get(&rule.id)));
    let describe = |rule: &Rule| {
        let counts = counts.get(&rule.id).copied().unwrap_or_default();
        PolicyRule {
            rule: name_rule(rule, &indexes),
            connections: counts.connections,
            packets: counts.packets,
            bytes: counts.bytes,
        }
    };
    NetworkPolicy {
        name: PolicyRef::from(&policy.name),
        generation: policy.generation,
        rules: rules.into_iter().map(describe).collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::policy::samples::{groups, policy};

    #[test]
    fn a_rule_that_became_several_is_listed_once_with_its_counts() {
        let mut policy = policy(1, 7);
        policy.rules.push(policy.rules[0].clone());
        policy.rules[1].applied_to = groups(2);
        let counts = RuleCounts {
            connections: 1,
            packets: 2,
            bytes: 3,
        };
        let described = describe(PolicyId(1), &policy, &[(RuleId(1), counts)].into());
        let expected = json!({
            "kind": "AntreaNetworkPolicy", "namespace": "shop", "name": "p1", "generation": 7,
            "rules": [{
                "direction": "Ingress", "name": "no-http", "isolation": false, "action": "Drop",
                "connections": 1, "packets": 2, "bytes": 3,
            }],
        });
        assert_eq!(json!(described), expected);
    }
}
