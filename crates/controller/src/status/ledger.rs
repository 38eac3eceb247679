//! Which Nodes enforce which policies, from what was sent to them and what they reported.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;

use seine_api::protocol::{Batch, Realization, Report};
use seine_model::policy::{PolicyId, PolicyName};
use seine_policy::{Name, Standing};

use super::render::shorten;

/// Of one Node's reason for a failure.
const FAILURE_BYTES: usize = 512;

/// It holds nothing about a policy that it was not given, so reports cannot make it grow.
#[derive(Default)]
pub struct Ledger {
    ids: HashMap<PolicyName, PolicyId>,
    policies: HashMap<PolicyId, Policy>,
    nodes: HashMap<Name, Node>,
    /// The policies whose verdict may have changed.
    changed: HashSet<PolicyId>,
}

struct Policy {
    name: PolicyName,
    standing: Standing,
    /// Nodes that an edit took out of the span, and that may still enforce the old rules.
    leaving: BTreeSet<Name>,
}

#[derive(Default)]
struct Node {
    exists: bool,
    connected: bool,
    /// Whether it has made a complete report. Until then it may hold anything.
    heard: bool,
    /// The policies that it may hold.
    holdings: HashMap<PolicyId, Holding>,
}

#[derive(Default)]
struct Holding {
    /// The last word on it in the Node's present stream.
    offer: Option<Offer>,
    report: Option<Realization>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Offer {
    Sent,
    Withdrawn,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Verdict<'a> {
    pub standing: &'a Standing,
    /// How many Nodes of the span enforce this generation.
    pub realized: usize,
    pub failures: BTreeMap<&'a str, &'a str>,
    /// Whether a Node outside the span may still enforce an older generation.
    pub lingering: bool,
    /// Whether a Node that it depends on has yet to report at all.
    pub unheard: bool,
}

impl Policy {
    fn lag(&self, name: &Name, node: Option<&Node>) -> Option<String> {
        let (id, wanted) = (self.standing.id, self.standing.generation);
        let report = node.and_then(|node| node.holdings.get(&id)?.report.as_ref());
        let holds = match (report, self.leaving.contains(name)) {
            (
                Some(Realization {
                    generation,
                    failure: Some(failure),
                }),
                leaving,
            ) if leaving || *generation == wanted => {
                return Some(failure.clone());
            }
            (_, true) => "it may still enforce rules that no longer apply there".to_owned(),
            (Some(report), _) if report.generation == wanted => return None,
            (Some(report), _) => {
                format!("it enforces generation {}, not {wanted}", report.generation)
            }
            (None, _) => format!("it has not reported generation {wanted}"),
        };
        Some(match node.is_some_and(|node| node.connected) {
            true => format!("its agent is connected, but {holds}"),
            false => format!("its agent is not connected, and {holds}"),
        })
    }
}

impl Ledger {
    pub fn set_standing(&mut self, name: &PolicyName, standing: Option<Standing>) {
        let id = standing.as_ref().map(|standing| standing.id);
        let old_id = match id {
            Some(id) => self.ids.insert(name.clone(), id),
            None => self.ids.remove(name),
        };
        let old = old_id.and_then(|id| self.policies.remove(&id));
        if let Some(old_id) = old_id.filter(|old_id| Some(*old_id) != id) {
            for node in self.nodes.values_mut() {
                node.holdings.remove(&old_id);
            }
        }
        let Some(standing) = standing else { return };

        let mut leaving = BTreeSet::new();
        if let Some(old) = old.filter(|old| old.standing.id == standing.id) {
            leaving = old.leaving;
            leaving.retain(|node| !standing.span.contains(node));
            for left in old.standing.span.difference(&standing.span) {
                let Some(node) = self.nodes.get_mut(left) else {
                    continue;
                };
                let may_hold = !node.heard || node.holdings.contains_key(&standing.id);
                if old.standing.generation != standing.generation && node.exists && may_hold {
                    leaving.insert(left.clone());
                }
                // A connected Node keeps its report until it is told. If it returns before that,
                // nothing is sent, and it would have no cause to report again.
                if !node.connected
                    && let Some(holding) = node.holdings.get_mut(&standing.id)
                {
                    holding.report = None;
                }
            }
        }
        self.changed.insert(standing.id);
        let (id, name) = (standing.id, name.clone());
        let policy = Policy {
            name,
            standing,
            leaving,
        };
        self.policies.insert(id, policy);
    }

    pub fn node_added(&mut self, name: &Name) {
        self.nodes.entry(name.clone()).or_default().exists = true;
    }

    /// Its stream must have ended.
    pub fn node_deleted(&mut self, name: &Name) {
        let holdings = self.nodes.remove(name).unwrap_or_default().holdings;
        self.changed.extend(holdings.into_keys());
        for (id, policy) in &mut self.policies {
            if policy.leaving.remove(name) {
                self.changed.insert(*id);
            }
        }
    }

    pub fn connected(&mut self, name: &Name) {
        self.nodes.entry(name.clone()).or_default().connected = true;
    }

    pub fn disconnected(&mut self, name: &Name) {
        let Some(node) = self.nodes.get_mut(name).filter(|node| node.exists) else {
            return self.node_deleted(name);
        };
        node.connected = false;
        for (id, holding) in &mut node.holdings {
            let policy = self.policies.get(id);
            let spanned = policy.is_some_and(|policy| policy.standing.span.contains(name));
            if !spanned && holding.offer != Some(Offer::Withdrawn) {
                holding.report = None;
            }
            holding.offer = None;
        }
    }

    pub fn sent(&mut self, name: &Name, batch: &Batch) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        let offers: Vec<(PolicyId, bool)> = match batch {
            Batch::Snapshot(view) => {
                let known = node.holdings.keys().chain(view.policies.keys());
                known
                    .map(|id| (*id, view.policies.contains_key(id)))
                    .collect()
            }
            Batch::Delta(delta) => {
                let policies = delta.policies.iter();
                policies.map(|(id, now)| (*id, now.is_some())).collect()
            }
        };
        for (id, present) in offers {
            if self.policies.contains_key(&id) {
                let holding = node.holdings.entry(id).or_default();
                holding.offer = Some(if present {
                    Offer::Sent
                } else {
                    Offer::Withdrawn
                });
                if !present && holding.report.take().is_some() {
                    self.changed.insert(id);
                }
            }
        }
    }

    pub fn report(&mut self, name: &Name, mut report: Report) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        if report.complete {
            node.heard = true;
            let awaited = self.policies.iter().filter(|(id, policy)| {
                node.holdings.contains_key(id)
                    || policy.standing.span.contains(name)
                    || policy.leaving.contains(name)
            });
            for (id, _) in awaited {
                report.policies.entry(*id).or_default();
            }
        }
        for (id, realization) in report.policies {
            let Some(policy) = self.policies.get_mut(&id) else {
                continue;
            };
            self.changed.insert(id);
            let holding = node.holdings.entry(id).or_default();
            match realization {
                Some(mut realization) => {
                    // This is how a new leader learns of an edit that it did not see.
                    if realization.generation < policy.standing.generation
                        && !policy.standing.span.contains(name)
                    {
                        policy.leaving.insert(name.clone());
                    }
                    realization.failure =
                        (realization.failure).map(|reason| shorten(&reason, FAILURE_BYTES));
                    // A success that crossed the withdrawal must not count if the Node returns.
                    let crossed =
                        holding.offer == Some(Offer::Withdrawn) && realization.failure.is_none();
                    holding.report = (!crossed).then_some(realization);
                }
                // The rules are on their way to it again.
                None if holding.offer == Some(Offer::Sent) => holding.report = None,
                None => {
                    node.holdings.remove(&id);
                    policy.leaving.remove(name);
                }
            }
        }
    }

    /// Takes the word of an earlier leader that this generation was in force, until Nodes report.
    pub fn presume_realized(&mut self, name: &PolicyName) {
        let Some(Policy { standing, .. }) = self.ids.get(name).and_then(|id| self.policies.get(id))
        else {
            return;
        };
        for name in &standing.span {
            if let Some(node) = self.nodes.get_mut(name).filter(|node| !node.heard) {
                node.holdings.entry(standing.id).or_default().report = Some(Realization {
                    generation: standing.generation,
                    failure: None,
                });
            }
        }
    }

    /// Takes the word of another leader that no Node has an older generation.
    pub fn presume_none_lingering(&mut self, name: &PolicyName) {
        if let Some(policy) = self.ids.get(name).and_then(|id| self.policies.get_mut(id)) {
            policy.leaving.clear();
        }
    }

    /// Takes the word of an earlier leader that some Node has an older generation. Unless this
    /// replica saw the edit too, that may be any outside the span.
    pub fn presume_lingering(&mut self, name: &PolicyName) {
        if let Some(policy) = self.ids.get(name).and_then(|id| self.policies.get_mut(id))
            && policy.leaving.is_empty()
        {
            let outside = self.nodes.iter().filter(|(name, node)| {
                node.exists && !node.heard && !policy.standing.span.contains(*name)
            });
            policy.leaving = outside.map(|(name, _)| name.clone()).collect();
        }
    }

    /// Another leader may now change what the Nodes hold. Every stream must have ended.
    pub fn forget_reports(&mut self) {
        for node in self.nodes.values_mut() {
            node.heard = false;
            node.holdings = HashMap::new();
        }
    }

    pub fn take_changed(&mut self) -> Vec<PolicyName> {
        let ids = mem::take(&mut self.changed).into_iter();
        ids.filter_map(|id| Some(self.policies.get(&id)?.name.clone()))
            .collect()
    }

    /// The Nodes that keep a policy from being Realized, each with why.
    pub fn lags(&self, name: &PolicyName) -> impl Iterator<Item = (&Name, String)> + use<'_> {
        let policy = self.ids.get(name).and_then(|id| self.policies.get(id));
        policy.into_iter().flat_map(move |policy| {
            let nodes = policy.standing.span.iter().chain(&policy.leaving);
            nodes.filter_map(move |name| Some((name, policy.lag(name, self.nodes.get(name))?)))
        })
    }

    pub fn verdict(&self, name: &PolicyName) -> Option<Verdict<'_>> {
        let Policy {
            standing, leaving, ..
        } = self.policies.get(self.ids.get(name)?)?;
        let mut verdict = Verdict {
            standing,
            realized: 0,
            failures: BTreeMap::new(),
            lingering: !leaving.is_empty(),
            unheard: false,
        };
        let spanned = standing.span.iter().map(|name| (name, true));
        for (name, spanned) in spanned.chain(leaving.iter().map(|name| (name, false))) {
            let node = self.nodes.get(name);
            verdict.unheard |= !node.is_some_and(|node| node.heard);
            let Some(Holding {
                offer,
                report: Some(report),
            }) = node.and_then(|node| node.holdings.get(&standing.id))
            else {
                continue;
            };
            let current = match spanned {
                true => report.generation == standing.generation,
                false => *offer == Some(Offer::Withdrawn),
            };
            match &report.failure {
                Some(reason) if current => drop(verdict.failures.insert(name, reason)),
                None if current && spanned => verdict.realized += 1,
                _ => {}
            }
        }
        Some(verdict)
    }
}
