//! The rules of one profile, arranged by their peers.

use std::collections::HashMap;
use std::sync::Arc;

use seine_model::policy::{GroupId, NamedPort, Peers, Policy, Rule};

use super::ports::{self, Built, Cost};

/// Stands for the rules that have one group as a peer. Groups with the same rules share one.
pub type Bundle = u32;

/// The bundles of a class, in ascending order. Classes with the same recipe have the same table.
pub type Recipe = Arc<[Bundle]>;

/// The rules that match any peer.
const EVERYONE: Bundle = 0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Position {
    policy: u32,
    rule: u32,
}

pub struct Rules {
    policies: Vec<Arc<Policy>>,
    ports: Arc<[NamedPort]>,
    bundles: Vec<Box<[Position]>>,
    groups: HashMap<GroupId, Bundle>,
}

impl Rules {
    pub fn new<'a>(
        all: impl Iterator<Item = &'a Arc<Policy>>,
        applies: impl Fn(&Rule) -> bool,
        ports: Arc<[NamedPort]>,
    ) -> Self {
        let mut policies = Vec::new();
        let mut everyone = Vec::new();
        let mut peers = Vec::new();
        for policy in all {
            let index = policies.len() as u32;
            let mut is_used = false;
            for (number, rule) in (0..).zip(&policy.rules) {
                if !applies(rule) || !ports::has_traffic(rule, &ports) {
                    continue;
                }
                is_used = true;
                let position = Position {
                    policy: index,
                    rule: number,
                };
                match &rule.peers {
                    Peers::Any => everyone.push(position),
                    Peers::In(groups) => peers.extend(groups.iter().map(|id| (*id, position))),
                }
            }
            if is_used {
                policies.push(policy.clone());
            }
        }

        peers.sort_unstable();
        let mut known: HashMap<Box<[Position]>, Bundle> = HashMap::new();
        let mut groups = HashMap::new();
        for of_group in peers.chunk_by(|a, b| a.0 == b.0) {
            let positions = of_group.iter().map(|(_, position)| *position).collect();
            let next = known.len() as Bundle + 1;
            groups.insert(of_group[0].0, *known.entry(positions).or_insert(next));
        }
        let mut bundles = vec![Box::default(); known.len() + 1];
        bundles[EVERYONE as usize] = everyone.into();
        for (positions, bundle) in known {
            bundles[bundle as usize] = positions;
        }
        Self {
            policies,
            ports,
            bundles,
            groups,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.policies.is_empty()
    }

    pub fn groups(&self) -> impl Iterator<Item = GroupId> {
        self.groups.keys().copied()
    }

    /// `None` if no rule matches any peer whatever.
    pub fn recipe_for_everyone(&self) -> Option<Recipe> {
        (!self.bundles[EVERYONE as usize].is_empty()).then(|| [EVERYONE].into())
    }

    /// For a class that has `groups`, within one whose recipe is `outer`. `None` if no rule has
    /// either as a peer.
    pub fn recipe(&self, groups: &[GroupId], outer: Option<&Recipe>) -> Option<Recipe> {
        let own = groups.iter().filter_map(|group| self.groups.get(group));
        let mut bundles: Vec<_> = own.copied().collect();
        if bundles.is_empty() {
            return outer.cloned();
        }
        bundles.extend_from_slice(outer.map_or(&[], |outer| outer));
        bundles.sort();
        bundles.dedup();
        Some(bundles.into())
    }

    pub fn table(&self, recipe: &Recipe, limit: Cost) -> Result<Built, Cost> {
        let mut positions: Vec<_> = recipe
            .iter()
            .flat_map(|bundle| &self.bundles[*bundle as usize])
            .collect();
        let gathered = positions.len();
        positions.sort();
        positions.dedup();
        let rule = |at: &Position| &self.policies[at.policy as usize].rules[at.rule as usize];
        let mut built = ports::build(positions.into_iter().map(rule), &self.ports, limit)?;
        built.steps = built.steps.max(gathered);
        Ok(built)
    }
}
