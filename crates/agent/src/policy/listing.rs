//! What an operator sees of policy: the rules with their counters, and the figures for metrics.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use seine_datapath::RuleCounts;
use seine_model::policy::{Direction, Policy, Rank, Rule, RuleId};

use super::Feature;
use crate::query::{NetworkPolicy, PolicyRule};

#[derive(Clone, Copy, Debug)]
pub struct Figures {
    pub connected: bool,
    pub policies: usize,
    pub ingress_rules: usize,
    pub egress_rules: usize,
    /// Log lines that could not be written.
    pub unlogged: u64,
}

impl Feature {
    pub fn figures(&self) -> Figures {
        let policies = self.policies();
        let rules = Vec::from_iter(policies.iter().flat_map(|policy| as_written(policy)));
        let count = |direction| {
            rules
                .iter()
                .filter(|rule| rule.direction == direction)
                .count()
        };
        Figures {
            connected: self.state().is_connected(),
            policies: policies.len(),
            ingress_rules: count(Direction::Ingress),
            egress_rules: count(Direction::Egress),
            unlogged: self.unlogged.load(Ordering::Relaxed),
        }
    }

    /// The policies of this Node's Pods, by name.
    pub async fn list(&self) -> Result<Vec<NetworkPolicy>, String> {
        if !self.state().index.has_view() {
            return Err(format!("it knows no policies yet: {}", self.outage()));
        }
        let counters = self.rows.current_counters().await;
        let counters = counters.map_err(|error| format!("it cannot read the counters: {error}"))?;
        let mut policies = self.policies();
        policies.sort_by(|a, b| a.name.cmp(&b.name));
        let describe = |policy: &Arc<Policy>| describe(policy, &counters.rules);
        Ok(policies.iter().map(describe).collect())
    }

    fn policies(&self) -> Vec<Arc<Policy>> {
        Vec::from_iter(self.state().index.view().policies.values().cloned())
    }
}

/// One of each set of rules that were one to their author.
fn as_written(policy: &Policy) -> impl Iterator<Item = &Rule> {
    let mut seen = HashSet::new();
    policy.rules.iter().filter(move |rule| seen.insert(rule.id))
}

fn describe(policy: &Policy, counts: &BTreeMap<RuleId, RuleCounts>) -> NetworkPolicy {
    let mut rules = Vec::from_iter(as_written(policy));
    rules.sort_by_key(|rule| (rule.direction, rule.rank));
    let describe = |rule: &Rule| {
        let counts = counts.get(&rule.id).copied().unwrap_or_default();
        PolicyRule {
            direction: rule.direction,
            name: rule.name.as_deref().map(str::to_owned),
            isolation: rule.rank == Rank::Isolation,
            action: rule.action,
            connections: counts.connections,
            packets: counts.packets,
            bytes: counts.bytes,
        }
    };
    NetworkPolicy {
        kind: policy.name.kind,
        namespace: policy.name.namespace.as_deref().map(str::to_owned),
        name: policy.name.name.to_string(),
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
        let described = describe(&policy, &[(RuleId(1), counts)].into());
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
