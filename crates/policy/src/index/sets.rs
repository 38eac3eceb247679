//! The sets of Pods that are in use, each kept once, and the sets that each Pod is in.

use std::iter;

use seine_model::policy::GroupId;

use super::definition::PodSet;
use super::inventory::Inventory;
use super::ordered::Ordered;
use super::table::{Key, Links, NodeKey, PodKey, Postings, SetKey, Table};
use super::term::{self, Clause, Term};

#[derive(Debug, Default)]
pub struct Sets {
    sets: Table<GroupId, SetKey, Set>,
    /// Each set is under the terms of one of its clauses, so a Pod is matched against few.
    filed: Postings<Term, SetKey>,
    of_pod: Links<PodKey, SetKey>,
}

#[derive(Debug)]
struct Set {
    definition: PodSet,
    holders: u32,
    filed_under: Clause,
    pods: Ordered<(NodeKey, PodKey)>,
}

/// What became of one Pod's sets.
#[derive(Default)]
pub struct Moves {
    pub any: bool,
    /// Those that thereby came to its Node, or left it.
    pub spans: Vec<SetKey>,
}

impl Sets {
    pub fn key(&self, id: GroupId) -> Option<SetKey> {
        self.sets.key(&id)
    }

    pub fn id(&self, set: SetKey) -> GroupId {
        *self.sets.name(set)
    }

    /// Keeps the set up to date until it is released as often. `id` is the definition's.
    pub fn hold(&mut self, inventory: &Inventory, id: GroupId, definition: &PodSet) -> SetKey {
        let key = self.sets.key_or_insert(&id, || Set {
            definition: definition.clone(),
            holders: 0,
            filed_under: Clause::default(),
            pods: Ordered::default(),
        });
        let set = &mut self.sets[key];
        set.holders += 1;
        if set.holders > 1 {
            return key;
        }
        // The least crowded clause: thousands of sets may share a Namespace, or share a label.
        let clauses = term::namespace_clauses(&definition.scope);
        let clauses = clauses.chain(term::pod_clauses(definition));
        let crowd = |clause: &Clause| clause.iter().map(|t| 1 + self.filed.count(t)).sum();
        let clause = clauses.min_by_key::<usize, _>(crowd);
        set.filed_under = clause.unwrap_or_else(|| [Term::ANY].into());
        for term in &set.filed_under {
            self.filed.insert(*term, key);
        }
        for pod in inventory.select(definition) {
            set.pods.insert((inventory.pods[pod].node, pod));
            self.of_pod.insert(pod, key);
        }
        key
    }

    pub fn release(&mut self, key: SetKey) {
        self.sets[key].holders -= 1;
        if self.sets[key].holders == 0 {
            let set = self.sets.remove(key);
            for term in &set.filed_under {
                self.filed.remove(term, &key);
            }
            for (_, pod) in set.pods.iter() {
                self.of_pod.remove(*pod, key);
            }
        }
    }

    pub fn of_pod(&self, pod: PodKey) -> impl Iterator<Item = SetKey> {
        self.of_pod.get(pod)
    }

    pub fn pods(&self, set: SetKey) -> impl Iterator<Item = PodKey> {
        self.sets[set].pods.iter().map(|(_, pod)| *pod)
    }

    pub fn pods_on(&self, set: SetKey, node: NodeKey) -> impl Iterator<Item = PodKey> {
        let onwards = self.sets[set].pods.onwards((node, PodKey::at(0)));
        onwards.map_while(move |(on, pod)| (*on == node).then_some(*pod))
    }

    pub fn is_on(&self, set: SetKey, node: NodeKey) -> bool {
        self.pods_on(set, node).next().is_some()
    }

    /// Each once, without visiting every Pod.
    pub fn nodes(&self, set: SetKey) -> impl Iterator<Item = NodeKey> {
        let pods = &self.sets[set].pods;
        let from = |place| Some(pods.onwards((NodeKey::at(place), PodKey::at(0))).next()?.0);
        iter::successors(from(0), move |node| from(node.place() + 1))
    }

    /// Call this whenever the Pod or its Namespace has changed.
    pub fn rematch(&mut self, inventory: &Inventory, pod: PodKey) -> Moves {
        let mut matched = Ordered::default();
        if let Some(namespace) = inventory.namespace_of(pod)
            && !self.filed.is_empty()
        {
            let terms = term::of_namespace(&inventory.pods.name(pod).namespace, &namespace.labels);
            let terms = terms.chain(term::of_pod(&inventory.pods[pod].object));
            let filed = terms.chain([Term::ANY]).flat_map(|t| self.filed.get(&t));
            matched = filed
                .filter(|set| inventory.is_in(pod, &self.sets[*set].definition))
                .collect();
        }
        self.assign(inventory, pod, &matched)
    }

    /// Call this before the Pod is removed.
    pub fn forget(&mut self, inventory: &Inventory, pod: PodKey) -> Moves {
        self.assign(inventory, pod, &Ordered::default())
    }

    fn assign(&mut self, inventory: &Inventory, pod: PodKey, sets: &Ordered<SetKey>) -> Moves {
        let node = inventory.pods[pod].node;
        let mut moves = Moves::default();
        let before = Ordered::from_iter(self.of_pod(pod));
        let left = before.iter().filter(|set| !sets.contains(set));
        for &set in left.chain(sets.iter().filter(|set| !before.contains(set))) {
            let was_on = self.is_on(set, node);
            if self.of_pod.remove(pod, set) {
                self.sets[set].pods.remove(&(node, pod));
            } else {
                self.of_pod.insert(pod, set);
                self.sets[set].pods.insert((node, pod));
            }
            moves.any = true;
            if was_on != self.is_on(set, node) {
                moves.spans.push(set);
            }
        }
        moves
    }
}
