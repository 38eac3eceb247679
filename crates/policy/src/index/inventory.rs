//! Namespaces, Nodes and Pods, and the Pods that a selector selects.

use std::net::IpAddr;
use std::sync::Arc;

use seine_model::DualStack;
use seine_model::policy::{NamedPort, PodId};

use super::definition::PodSet;
use super::ordered::Ordered;
use super::table::{HashMap, NamespaceKey, NodeKey, PodKey, Postings, Table, Uses};
use super::term::{self, Clause, Term};
use crate::{Labels, Name, Namespace, NamespacedName, Node, Pod};

#[derive(Debug, Default)]
pub struct Inventory {
    pub namespaces: Table<Name, NamespaceKey, Home<Namespace>>,
    pub nodes: Table<Name, NodeKey, Home<Node>>,
    pub pods: Table<NamespacedName, PodKey, PodRow>,
    pod_ids: HashMap<PodId, PodKey>,
    pod_terms: Postings<Term, PodKey>,
    namespace_terms: Postings<Term, NamespaceKey>,
    // Replicas of one workload keep one copy of these.
    labels: Uses<Labels>,
    ports: Uses<Arc<[NamedPort]>>,
}

/// A Namespace or a Node. It has a row while it has an object or a Pod.
#[derive(Debug)]
pub struct Home<T> {
    pub object: Option<T>,
    pub pods: Ordered<PodKey>,
}

#[derive(Debug)]
pub struct PodRow {
    pub object: Pod,
    pub namespace: NamespaceKey,
    pub node: NodeKey,
    /// The addresses that are its own.
    pub owned: DualStack<IpAddr>,
}

impl<T> Home<T> {
    fn vacant() -> Self {
        Self {
            object: None,
            pods: Ordered::default(),
        }
    }

    fn is_vacant(&self) -> bool {
        self.object.is_none() && self.pods.is_empty()
    }
}

impl Inventory {
    pub fn namespace(&self, name: &Name) -> Option<&Namespace> {
        self.namespaces.get(name)?.object.as_ref()
    }

    pub fn node(&self, name: &Name) -> Option<&Node> {
        self.nodes.get(name)?.object.as_ref()
    }

    pub fn namespace_of(&self, pod: PodKey) -> Option<&Namespace> {
        self.namespaces[self.pods[pod].namespace].object.as_ref()
    }

    pub fn pod(&self, id: PodId) -> Option<PodKey> {
        self.pod_ids.get(&id).copied()
    }

    pub fn pod_on(&self, node: NodeKey, id: PodId) -> Option<PodKey> {
        self.pod(id).filter(|pod| self.pods[*pod].node == node)
    }

    pub fn put_namespace(&mut self, name: &Name, object: Option<Namespace>) {
        let key = self.namespaces.key_or_insert(name, Home::vacant);
        let row = &mut self.namespaces[key];
        if let Some(old) = &row.object {
            for term in term::of_namespace(name, &old.labels) {
                self.namespace_terms.remove(&term, &key);
            }
        }
        if let Some(new) = &object {
            for term in term::of_namespace(name, &new.labels) {
                self.namespace_terms.insert(term, key);
            }
        }
        row.object = object;
        if row.is_vacant() {
            self.namespaces.remove(key);
        }
    }

    pub fn put_node(&mut self, name: &Name, object: Option<Node>) {
        let key = self.nodes.key_or_insert(name, Home::vacant);
        self.nodes[key].object = object;
        if self.nodes[key].is_vacant() {
            self.nodes.remove(key);
        }
    }

    /// Every Pod goes through here once, before it is added or replaces another.
    pub fn share(&mut self, pod: &mut Pod) {
        self.labels.share(&mut pod.labels);
        self.ports.share(&mut pod.ports);
    }

    /// Undoes [`Self::share`].
    pub fn discard(&mut self, pod: Pod) {
        self.labels.remove(pod.labels);
        self.ports.remove(pod.ports);
    }

    pub fn add_pod(&mut self, name: &NamespacedName, mut object: Pod) -> PodKey {
        let namespace = self.namespaces.key_or_insert(&name.namespace, Home::vacant);
        let node = self.nodes.key_or_insert(&object.node, Home::vacant);
        // So that it keeps no copy of its own of these two names.
        object.node = self.nodes.name(node).clone();
        let name = NamespacedName {
            namespace: self.namespaces.name(namespace).clone(),
            name: name.name.clone(),
        };
        let key = self.pods.key_or_insert(&name, || PodRow {
            object,
            namespace,
            node,
            owned: DualStack::default(),
        });
        self.namespaces[namespace].pods.insert(key);
        self.nodes[node].pods.insert(key);
        self.file(key);
        key
    }

    /// The Pod stays on its Node.
    pub fn replace_pod(&mut self, key: PodKey, object: Pod) {
        self.unfile(key);
        let old = std::mem::replace(&mut self.pods[key].object, object);
        self.discard(old);
        self.file(key);
    }

    pub fn remove_pod(&mut self, key: PodKey) {
        self.unfile(key);
        let row = self.pods.remove(key);
        self.namespaces[row.namespace].pods.remove(&key);
        if self.namespaces[row.namespace].is_vacant() {
            self.namespaces.remove(row.namespace);
        }
        self.nodes[row.node].pods.remove(&key);
        if self.nodes[row.node].is_vacant() {
            self.nodes.remove(row.node);
        }
        self.discard(row.object);
    }

    fn file(&mut self, key: PodKey) {
        let pod = &self.pods[key].object;
        self.pod_ids.insert(pod.id, key);
        for term in term::of_pod(pod) {
            self.pod_terms.insert(term, key);
        }
    }

    fn unfile(&mut self, key: PodKey) {
        let pod = &self.pods[key].object;
        self.pod_ids.remove(&pod.id);
        for term in term::of_pod(pod) {
            self.pod_terms.remove(&term, &key);
        }
    }

    pub fn is_in(&self, pod: PodKey, set: &PodSet) -> bool {
        let (name, object) = (self.pods.name(pod), &self.pods[pod].object);
        let namespace = self.namespace_of(pod);
        namespace.is_some_and(|namespace| set.scope.holds(&name.namespace, &namespace.labels))
            && set.labels.matches(&object.labels)
            && set.account.iter().all(|own| *own == object.service_account)
    }

    /// In no particular order.
    pub fn select(&self, set: &PodSet) -> Vec<PodKey> {
        let mut pods = self.candidates(set);
        pods.retain(|pod| self.is_in(*pod, set));
        pods
    }

    /// The Pods that have the set's rarest label, or those of its Namespaces if they are fewer.
    fn candidates(&self, set: &PodSet) -> Vec<PodKey> {
        let by_label = rarest(term::pod_clauses(set), &self.pod_terms);
        let by_namespace = rarest(term::namespace_clauses(&set.scope), &self.namespace_terms);
        if let Some((_, clause)) = &by_namespace {
            let namespaces = clause
                .iter()
                .flat_map(|term| self.namespace_terms.get(term));
            let mut homes = Vec::new();
            let mut budget = Some(by_label.as_ref().map_or(usize::MAX, |(count, _)| *count));
            for pods in namespaces.map(|key| &self.namespaces[key].pods) {
                homes.push(pods);
                budget = budget.and_then(|left| left.checked_sub(1 + pods.len()));
                if budget.is_none() {
                    break;
                }
            }
            if budget.is_some() {
                return homes.into_iter().flat_map(Ordered::iter).copied().collect();
            }
        }
        match by_label {
            Some((_, clause)) => clause.iter().flat_map(|t| self.pod_terms.get(t)).collect(),
            None => self.pods.keys().collect(),
        }
    }
}

/// With how many objects have its terms.
fn rarest<K: Ord + Copy>(
    clauses: impl Iterator<Item = Clause>,
    objects: &Postings<Term, K>,
) -> Option<(usize, Clause)> {
    let counted = clauses.map(|clause| (clause.iter().map(|t| objects.count(t)).sum(), clause));
    counted.min_by_key(|(count, _)| *count)
}
