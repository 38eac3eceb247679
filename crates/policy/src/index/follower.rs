//! One followed Node: its policies and Pods, and how they differ from what it was last sent.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use seine_model::policy::{
    Delta, GroupId, Groups, LocalPod, Member, Peers, PodId, Policy, PolicyId, Selection, View,
};

use super::Sources;
use super::definition::Definition;
use super::peers::PeerGroups;
use super::plan::Local;
use super::policies::Policies;
use super::table::{FollowerKey, HashSet, NodeKey, SetKey, Uses, flip};

/// What a follower is computed from.
pub struct Context<'a> {
    pub sources: &'a mut Sources,
    pub peers: &'a mut PeerGroups,
    pub policies: &'a Policies,
    pub key: FollowerKey,
    /// `None` while the Node has neither an object nor a Pod.
    pub node: Option<NodeKey>,
}

#[derive(Debug, Default)]
pub struct Follower {
    // What `refresh` has to look at.
    pub stale_policies: BTreeSet<PolicyId>,
    pub stale_pods: BTreeSet<PodId>,
    /// Its policies whose rules depend on which Namespaces its Pods are in.
    relative: BTreeSet<PolicyId>,
    policies: Tracked<PolicyId, Arc<Policy>>,
    pods: Tracked<PodId, LocalPod>,
    /// The sets that its rules are applied to, each of which it holds.
    applied_to: Uses<GroupId>,
    /// The groups that its rules have as peers, each of which it has joined.
    peers: Uses<GroupId>,
    /// The pairs that are in what it was sent or in its present view, but not in both. Members are
    /// not kept here otherwise: a thousand Nodes may each have all Pods as peers. `None` until the
    /// snapshot.
    flipped: Option<BTreeSet<(Member, GroupId)>>,
    sent_restricted: bool,
}

impl Follower {
    pub fn namespaces_changed(&mut self) {
        self.stale_policies.extend(&self.relative);
    }

    pub fn flip(&mut self, member: Member, group: GroupId) {
        if let Some(flipped) = &mut self.flipped {
            flip(flipped, (member, group));
        }
    }

    pub fn refresh(&mut self, context: &mut Context<'_>) {
        // Released last, so that a group which only moves between policies is not built again.
        let mut replaced = Vec::new();
        for id in mem::take(&mut self.stale_policies) {
            let plan = context.policies.plan(id).zip(context.node);
            let local = plan.and_then(|(plan, node)| plan.on(node, context.sources));
            match &local {
                Some(local) if !local.plan.relative.is_empty() => self.relative.insert(id),
                _ => self.relative.remove(&id),
            };
            let policy = local.as_ref().map(|local| local.policy.clone());
            let old = self.policies.now.get(&id).cloned();
            if self.policies.set(id, policy) {
                replaced.extend(old);
                if let Some(local) = local {
                    self.acquire(&local, context);
                }
            }
        }
        for policy in replaced {
            self.release(&policy, context);
        }
        for id in mem::take(&mut self.stale_pods) {
            let pod = self.local_pod(id, context);
            self.pods.set(id, pod);
        }
    }

    /// Lets go of all that it holds.
    pub fn end(mut self, context: &mut Context<'_>) {
        self.flipped = None;
        for policy in mem::take(&mut self.policies.now).values() {
            self.release(policy, context);
        }
    }

    fn acquire(&mut self, local: &Local<'_>, context: &mut Context<'_>) {
        for id in applied_to(&local.policy) {
            if self.applied_to.add(id)
                && let Definition::Pods(pods) = local.definition(id)
            {
                let sources = &mut *context.sources;
                let set = sources.sets.hold(&sources.inventory, id, pods);
                self.reselect(set, context);
            }
        }
        for id in peers(&local.policy) {
            if self.peers.add(id) {
                let definition = local.definition(id);
                context
                    .peers
                    .join(context.sources, context.key, id, definition);
                self.flip_group(id, context);
            }
        }
    }

    fn release(&mut self, policy: &Policy, context: &mut Context<'_>) {
        for id in applied_to(policy) {
            if self.applied_to.remove(id)
                && let Some(set) = context.sources.sets.key(id)
            {
                self.reselect(set, context);
                context.sources.sets.release(set);
            }
        }
        for id in peers(policy) {
            if self.peers.remove(id) {
                self.flip_group(id, context);
                context.peers.leave(context.sources, context.key, id);
            }
        }
    }

    fn reselect(&mut self, set: SetKey, context: &Context<'_>) {
        let Sources {
            inventory, sets, ..
        } = &*context.sources;
        let pods = context
            .node
            .iter()
            .flat_map(|node| sets.pods_on(set, *node));
        let ids = pods.map(|pod| inventory.pods[pod].object.id);
        self.stale_pods.extend(ids);
    }

    fn flip_group(&mut self, id: GroupId, context: &Context<'_>) {
        if let Some(flipped) = &mut self.flipped {
            for member in context.peers.members(context.sources, id) {
                flip(flipped, (member, id));
            }
        }
    }

    fn local_pod(&self, id: PodId, context: &Context<'_>) -> Option<LocalPod> {
        let Sources {
            inventory, sets, ..
        } = &*context.sources;
        let key = inventory.pod_on(context.node?, id)?;
        inventory.namespace_of(key)?;
        let (name, row) = (inventory.pods.name(key), &inventory.pods[key]);
        let groups = sets.of_pod(key).map(|set| sets.id(set));
        Some(LocalPod {
            namespace: name.namespace.clone(),
            name: name.name.clone(),
            addresses: row.owned,
            selection: Selection {
                groups: groups.filter(|id| self.applied_to.contains(id)).collect(),
                ports: row.object.ports.clone(),
                exits: context.sources.egresses.exits(sets, key),
            },
        })
    }

    /// Changes are tracked from here.
    pub fn snapshot(&mut self, sources: &Sources, peers: &PeerGroups, restricted: bool) -> View {
        self.policies.sent = Some(BTreeMap::new());
        self.pods.sent = Some(BTreeMap::new());
        self.flipped = Some(BTreeSet::new());
        self.sent_restricted = restricted;

        let mut pairs = Vec::new();
        for id in self.peers.iter() {
            let members = peers.members(sources, *id).into_iter();
            pairs.extend(members.map(|member| (member, *id)));
        }
        pairs.sort();
        let mut seen = HashSet::default();
        let members = pairs.chunk_by(|a, b| a.0 == b.0).map(|pairs| {
            let groups = pairs.iter().map(|(_, id)| *id).collect();
            (pairs[0].0, shared(&mut seen, groups))
        });
        View {
            restricted,
            policies: self.policies.now.clone(),
            members: members.collect(),
            pods: self.pods.now.clone(),
        }
    }

    pub fn has_delta(&self, restricted: bool) -> bool {
        restricted != self.sent_restricted
            || self.policies.has_changes()
            || self.pods.has_changes()
            || self.flipped.iter().any(|flipped| !flipped.is_empty())
    }

    pub fn take_delta(&mut self, peers: &PeerGroups, restricted: bool) -> Delta {
        self.sent_restricted = restricted;
        let flipped = self.flipped.replace(BTreeSet::new()).into_iter().flatten();
        let mut members = Vec::from_iter(flipped.map(|(member, _)| member));
        members.dedup();
        let mut seen = HashSet::default();
        let members = members.into_iter().map(|member| {
            let groups = peers.holding(&member, &self.peers);
            (member, groups.map(|groups| shared(&mut seen, groups)))
        });
        Delta {
            restricted,
            members: members.collect(),
            policies: self.policies.take_changes(),
            pods: self.pods.take_changes(),
        }
    }
}

fn applied_to(policy: &Policy) -> impl Iterator<Item = GroupId> {
    let rules = policy.rules.iter();
    rules.flat_map(|rule| rule.applied_to.iter().copied())
}

fn peers(policy: &Policy) -> impl Iterator<Item = GroupId> {
    let groups = policy.rules.iter().flat_map(|rule| match &rule.peers {
        Peers::Any => &[][..],
        Peers::In(groups) => groups,
    });
    groups.copied()
}

/// Thousands of members have the same groups, and can share one copy.
fn shared(seen: &mut HashSet<Groups>, groups: Groups) -> Groups {
    seen.get(&groups).cloned().unwrap_or_else(|| {
        seen.insert(groups.clone());
        groups
    })
}

#[derive(Debug)]
struct Tracked<K, V> {
    now: BTreeMap<K, V>,
    /// What was last sent, of just the entries that differ from it now. `None` until the snapshot.
    sent: Option<BTreeMap<K, Option<V>>>,
}

impl<K: Ord + Copy, V: PartialEq + Clone> Tracked<K, V> {
    /// Whether that changed it.
    fn set(&mut self, key: K, value: Option<V>) -> bool {
        if self.now.get(&key) == value.as_ref() {
            return false;
        }
        let old = match value {
            Some(value) => self.now.insert(key, value),
            None => self.now.remove(&key),
        };
        let Some(sent) = &mut self.sent else {
            return true;
        };
        match sent.entry(key) {
            Entry::Vacant(sent) => {
                sent.insert(old);
            }
            Entry::Occupied(sent) if sent.get().as_ref() == self.now.get(&key) => {
                sent.remove();
            }
            Entry::Occupied(_) => {}
        }
        true
    }

    fn has_changes(&self) -> bool {
        self.sent.as_ref().is_some_and(|sent| !sent.is_empty())
    }

    fn take_changes(&mut self) -> BTreeMap<K, Option<V>> {
        let keys = self
            .sent
            .replace(BTreeMap::new())
            .unwrap_or_default()
            .into_keys();
        keys.map(|key| (key, self.now.get(&key).cloned())).collect()
    }
}

impl<K, V> Default for Tracked<K, V> {
    fn default() -> Self {
        Self {
            now: BTreeMap::new(),
            sent: None,
        }
    }
}
