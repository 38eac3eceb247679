//! The followed Nodes, and which of them a change has reached.

use std::collections::BTreeSet;
use std::mem;

use seine_model::policy::{Delta, View};

use super::Sources;
use super::follower::{Context, Follower};
use super::peers::PeerGroups;
use super::policies::Policies;
use super::table::{FollowerKey, Table};
use crate::Name;

#[derive(Debug, Default)]
pub struct Followers {
    pub peers: PeerGroups,
    rows: Table<Name, FollowerKey, Follower>,
    touched: BTreeSet<FollowerKey>,
    /// They have a delta.
    waiting: BTreeSet<FollowerKey>,
    /// Whether the cluster had any policy or Egress when it last settled.
    restricted: bool,
}

impl Followers {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// For marking what is stale in it.
    pub fn touch(&mut self, node: &Name) -> Option<&mut Follower> {
        let key = self.rows.key(node)?;
        self.touched.insert(key);
        Some(&mut self.rows[key])
    }

    /// Returns those with a delta.
    pub fn settle(&mut self, sources: &mut Sources, policies: &Policies) -> Vec<Name> {
        let restricted = !policies.is_empty() || !sources.egresses.is_empty();
        if mem::replace(&mut self.restricted, restricted) != restricted {
            self.touched.extend(self.rows.keys());
        }
        self.peers.flush(sources, |key, member, group| {
            self.rows[key].flip(member, group);
            self.touched.insert(key);
        });
        for key in mem::take(&mut self.touched) {
            self.refresh(key, sources, policies);
            match self.rows[key].has_delta(self.restricted) {
                true => self.waiting.insert(key),
                false => self.waiting.remove(&key),
            };
        }
        let waiting = self.waiting.iter();
        waiting.map(|key| self.rows.name(*key).clone()).collect()
    }

    pub fn follow(&mut self, node: &Name, sources: &mut Sources, policies: &Policies) -> View {
        let key = self.rows.key_or_insert(node, || {
            let mut follower = Follower::default();
            let home = sources.inventory.nodes.get(node);
            let mut sets = BTreeSet::new();
            for pod in home.iter().flat_map(|home| home.pods.iter()) {
                let id = sources.inventory.pods[*pod].object.id;
                follower.stale_pods.insert(id);
                sets.extend(sources.sets.of_pod(*pod));
            }
            let applied = sets.into_iter().flat_map(|set| policies.applied_to(set));
            follower.stale_policies.extend(applied);
            follower
        });
        self.refresh(key, sources, policies);
        self.waiting.remove(&key);
        self.rows[key].snapshot(sources, &self.peers, self.restricted)
    }

    pub fn unfollow(&mut self, node: &Name, sources: &mut Sources, policies: &Policies) {
        let Some(key) = self.rows.key(node) else {
            return;
        };
        self.waiting.remove(&key);
        self.rows.remove(key).end(&mut Context {
            sources,
            peers: &mut self.peers,
            policies,
            key,
            node: None,
        });
    }

    pub fn take_delta(&mut self, node: &Name) -> Option<Delta> {
        let key = self.waiting.take(&self.rows.key(node)?)?;
        Some(self.rows[key].take_delta(&self.peers, self.restricted))
    }

    fn refresh(&mut self, key: FollowerKey, sources: &mut Sources, policies: &Policies) {
        let node = sources.inventory.nodes.key(self.rows.name(key));
        self.rows[key].refresh(&mut Context {
            sources,
            peers: &mut self.peers,
            policies,
            key,
            node,
        });
    }
}
