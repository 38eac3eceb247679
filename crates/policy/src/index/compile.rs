//! From a policy as it was written to its plan: ranks, ids, and what defects make of rules.

use std::collections::BTreeSet;
use std::iter;
use std::sync::Arc;

use seine_model::policy::{
    Action, Direction, GroupId, Groups, Log, Policy, PolicyId, PolicyName, Port, Priority, Rank,
    Rule, RuleId, Traffic,
};

use super::Sources;
use super::catalog::default_tier;
use super::definition::{Definition, PodSet};
use super::plan::{Plan, RelativeRule};
use super::resolver::{Field, ResolvedPeers, Resolver, Taken};
use super::template::{Output, Template};
use crate::{
    ISOLATION_KEY, Placement, PolicySpec, RuleSpec, TIER_APPLICATION, TIER_BASELINE, TrafficSpec,
};

/// What one policy may expand to, in units of about 16 bytes. Its lists multiply, so without a
/// limit one tenant's object could exhaust the memory of every replica.
const MAX_SIZE: usize = 1 << 22;
/// Of a group's definition. A reference to a group, or a prefix, is one unit.
const GROUP_SIZE: usize = 16;

enum Stage {
    Kubernetes(Option<Log>),
    /// `None` if the Tier does not exist.
    Tiered(Option<u8>, Priority),
    Baseline(Priority),
}

struct Compiler<'a> {
    policy: PolicyId,
    stage: Stage,
    resolver: Resolver<'a>,
    /// The policy's own.
    applied_to: Groups,
    /// The rules' own.
    also_applied_to: Vec<Groups>,
    output: Output,
    relative: Vec<RelativeRule>,
    /// Of the rules so far.
    size: usize,
}

pub fn compile(sources: &Sources, name: &PolicyName, spec: &PolicySpec) -> Plan {
    let mut resolver = Resolver::new(&sources.catalog, &sources.inventory, spec);
    let (stage, directions) = match &spec.placement {
        Placement::Kubernetes { ingress, egress } => {
            let log = resolver.is_logged(name).then(Log::default);
            (Stage::Kubernetes(log), [*ingress, *egress])
        }
        Placement::Tier { name, priority } if &**name == TIER_BASELINE => {
            (Stage::Baseline(*priority), [true; 2])
        }
        Placement::Tier { name, priority } => {
            (Stage::Tiered(resolver.tier(name), *priority), [true; 2])
        }
    };
    let mut output = Output::default();
    let applied_to = resolver.applied_to(&spec.applied_to, Field::AppliedTo, &mut Taken::default());
    let mut compiler = Compiler {
        policy: spec.id,
        stage,
        resolver,
        applied_to: define(&mut output, applied_to),
        also_applied_to: Vec::new(),
        output,
        relative: Vec::new(),
        size: 0,
    };
    let directions = Direction::ALL.into_iter().zip(directions);
    for (direction, _) in directions.filter(|(_, governed)| *governed) {
        let rules = spec.rules.iter().filter(|rule| rule.direction == direction);
        let mut rules = rules.zip(0..);
        if let Some(first) = rules.find(|(rule, index)| !compiler.add(rule, *index)) {
            compiler.cut_short(direction, iter::once(first).chain(rules));
        }
        compiler.isolate(direction);
    }

    let (references, problem) = compiler.resolver.finish();
    let also = compiler.also_applied_to.iter();
    let applied_to = also.flat_map(|groups| groups.iter().copied());
    let mut rules = compiler.output.rules;
    rules.shrink_to_fit();
    let per_rule = (!compiler.also_applied_to.is_empty()).then(|| places(&rules));
    Plan {
        id: spec.id,
        per_rule,
        fixed: Arc::new(Policy {
            name: name.clone(),
            generation: spec.generation,
            rules,
        }),
        relative: compiler.relative.into(),
        applied_to: match compiler.also_applied_to.is_empty() {
            true => compiler.applied_to,
            false => applied_to
                .chain(compiler.applied_to.iter().copied())
                .collect(),
        },
        groups: compiler.output.groups.into_iter().collect(),
        references,
        problem: problem.map(Box::new),
    }
}

fn places(rules: &[Rule]) -> Box<[(GroupId, usize)]> {
    let rules = rules.iter().enumerate();
    let pairs = rules.flat_map(|(place, rule)| rule.applied_to.iter().map(move |id| (*id, place)));
    BTreeSet::from_iter(pairs).into_iter().collect()
}

fn define(output: &mut Output, sets: Vec<PodSet>) -> Groups {
    output.define(sets.into_iter().map(Definition::Pods))
}

impl Compiler<'_> {
    /// Whether it fits.
    fn add(&mut self, rule: &RuleSpec, index: u32) -> bool {
        let own = self.own_applied_to(rule, index, &mut Taken::default());
        let applied_to = match own {
            Some(own) => own.iter().chain(&*self.applied_to).copied().collect(),
            None => self.applied_to.clone(),
        };
        let peers = self.resolver.peers(&rule.peers, rule.direction, index);
        let size = self.size_of(rule, &applied_to, &peers);
        if size > MAX_SIZE - self.size {
            return false;
        }
        self.size += size;
        let traffic_is_defective = rule.traffic.contains(&TrafficSpec::Defective);
        let rule_is_defective = rule.defective || matches!(self.stage, Stage::Tiered(None, _));
        let any_defect = rule_is_defective || traffic_is_defective || peers.defective;
        let action = match (&self.stage, rule.action) {
            (Stage::Kubernetes(_), _) => Action::Allow,
            (Stage::Baseline(_), Action::Pass) => Action::Drop,
            (_, Action::Pass) if any_defect => Action::Drop,
            (_, action) => action,
        };
        let denies = matches!(action, Action::Drop | Action::Reject);
        if rule_is_defective && !denies {
            return true;
        }

        let sound = rule.traffic.iter().filter_map(|traffic| match traffic {
            TrafficSpec::Traffic(traffic) => Some(traffic.clone()),
            TrafficSpec::Defective => None,
        });
        let template = Template {
            id: self.id_of(rule, index),
            name: rule.name.clone(),
            direction: rule.direction,
            rank: self.rank(index),
            action,
            log: match &self.stage {
                Stage::Kubernetes(log) => log.clone(),
                _ => rule.log.clone(),
            },
            traffic: match rule.traffic.is_empty() || (denies && traffic_is_defective) {
                true => vec![Traffic::Any],
                false => sound.collect(),
            },
        };
        if rule.peers.is_empty() || (denies && peers.defective) {
            template.expand(&applied_to, None, &mut self.output);
            return true;
        }
        template.expand(&applied_to, Some(&peers.fixed), &mut self.output);
        if !peers.relative.is_empty() && !template.traffic.is_empty() {
            self.relative.push(RelativeRule {
                template,
                applied_to,
                peers: peers.relative,
            });
        }
        true
    }

    /// At most what [`Template::expand`] makes of it.
    fn size_of(&self, rule: &RuleSpec, applied_to: &Groups, peers: &ResolvedPeers) -> usize {
        let is_named = |traffic: &&TrafficSpec| {
            matches!(
                traffic,
                TrafficSpec::Traffic(Traffic::Ports {
                    destination: Port::Named(_),
                    ..
                })
            )
        };
        let named = match rule.direction {
            Direction::Ingress => 0,
            Direction::Egress => rule.traffic.iter().filter(is_named).count(),
        };
        let own = peers.fixed.iter().map(|peer| match peer {
            // Many rules may share one long list.
            Definition::Blocks(_) if named == 0 && self.output.groups.contains_key(&peer.id()) => 1,
            Definition::Blocks(nets) => GROUP_SIZE + nets.len(),
            _ => GROUP_SIZE,
        });
        (applied_to.len() + own.sum::<usize>()).saturating_mul(1 + named)
    }

    /// In place of the first rule that does not fit and all after it: one that drops everything,
    /// unless all of them allow.
    fn cut_short<'r>(
        &mut self,
        direction: Direction,
        rest: impl Iterator<Item = (&'r RuleSpec, u32)>,
    ) {
        let (mut first, mut denies, mut taken) = (None, false, Taken::default());
        let mut applied_to = BTreeSet::from_iter(self.applied_to.iter().copied());
        for (rule, index) in rest {
            first.get_or_insert((rule, index));
            denies |= rule.action != Action::Allow;
            if let Some(own) = self.own_applied_to(rule, index, &mut taken) {
                applied_to.extend(own.iter());
            }
        }
        let Some((rule, index)) = first else { return };
        self.resolver.defect(
            Field::Peers(direction, index),
            "from this rule on the policy is too large, since peers multiply with named ports, \
            and rules with appliedTo and groups: split it, or give ports as numbers"
                .to_owned(),
        );
        if denies {
            let template = Template {
                id: self.id_of(rule, index),
                name: rule.name.clone(),
                direction,
                rank: self.rank(index),
                action: Action::Drop,
                log: rule.log.clone(),
                traffic: vec![Traffic::Any],
            };
            template.expand(&applied_to.into_iter().collect(), None, &mut self.output);
        }
    }

    fn id_of(&self, rule: &RuleSpec, index: u32) -> RuleId {
        match &rule.name {
            Some(name) => RuleId::of(self.policy, rule.direction, name),
            None => RuleId::of(self.policy, rule.direction, &index.to_string()),
        }
    }

    fn own_applied_to(&mut self, rule: &RuleSpec, index: u32, taken: &mut Taken) -> Option<Groups> {
        if rule.applied_to.is_empty() {
            return None;
        }
        let field = Field::RuleAppliedTo(rule.direction, index);
        let own = self.resolver.applied_to(&rule.applied_to, field, taken);
        let own = define(&mut self.output, own);
        self.also_applied_to.push(own.clone());
        Some(own)
    }

    fn rank(&self, index: u32) -> Rank {
        match self.stage {
            Stage::Kubernetes(_) => Rank::Kubernetes,
            Stage::Baseline(priority) => Rank::Baseline { priority, index },
            Stage::Tiered(tier, priority) => {
                let tier = tier.or_else(|| default_tier(TIER_APPLICATION));
                Rank::Tiered {
                    tier: tier.expect("application is a default Tier"),
                    priority,
                    index,
                }
            }
        }
    }

    fn isolate(&mut self, direction: Direction) {
        if let Stage::Kubernetes(log) = &self.stage {
            let template = Template {
                id: RuleId::of(self.policy, direction, ISOLATION_KEY),
                name: None,
                direction,
                rank: Rank::Isolation,
                action: Action::Drop,
                log: log.clone(),
                traffic: vec![Traffic::Any],
            };
            template.expand(&self.applied_to, None, &mut self.output);
        }
    }
}
