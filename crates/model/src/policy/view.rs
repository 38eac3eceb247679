//! All that the controller tells one Node, and changes to that.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::{Groups, Member, PodId, Policy, PolicyId, Selection};
use crate::DualStack;
use crate::state::set;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// Whether the cluster has any policy or Egress. If not, a Pod that is not listed is safe to run.
    pub restricted: bool,
    /// Those that apply to a Pod of this Node.
    pub policies: BTreeMap<PolicyId, Arc<Policy>>,
    /// Of the groups that those policies have as peers, and with only those groups.
    pub members: BTreeMap<Member, Groups>,
    /// Every Pod that is bound to this Node, is not on the host network and has not finished.
    pub pods: BTreeMap<PodId, LocalPod>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalPod {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
    /// Those by which every Node's rules know it. Empty until it has been given any.
    pub addresses: DualStack<IpAddr>,
    pub selection: Selection,
}

/// The new value of each entry that changed; `None` removes it. It is applied whole or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Delta {
    pub restricted: bool,
    pub policies: BTreeMap<PolicyId, Option<Arc<Policy>>>,
    pub members: BTreeMap<Member, Option<Groups>>,
    pub pods: BTreeMap<PodId, Option<LocalPod>>,
}

impl View {
    pub fn apply(&mut self, delta: Delta) {
        self.restricted = delta.restricted;
        apply(&mut self.policies, delta.policies);
        apply(&mut self.members, delta.members);
        apply(&mut self.pods, delta.pods);
    }

    /// The least that turns this view into `new`.
    pub fn changes_to(&self, new: &Self) -> Delta {
        Delta {
            restricted: new.restricted,
            policies: changes(&self.policies, &new.policies),
            members: changes(&self.members, &new.members),
            pods: changes(&self.pods, &new.pods),
        }
    }
}

fn apply<K: Ord, V: PartialEq>(entries: &mut BTreeMap<K, V>, changes: BTreeMap<K, Option<V>>) {
    for (key, value) in changes {
        set(entries, key, value);
    }
}

fn changes<K: Ord + Copy, V: PartialEq + Clone>(
    old: &BTreeMap<K, V>,
    new: &BTreeMap<K, V>,
) -> BTreeMap<K, Option<V>> {
    let gone = old.keys().filter(|key| !new.contains_key(key));
    let changed = new
        .iter()
        .filter(|(key, value)| old.get(key) != Some(value));
    gone.map(|key| (*key, None))
        .chain(changed.map(|(key, value)| (*key, Some(value.clone()))))
        .collect()
}
