//! What each kind of input changes, and what it leaves stale for the rest of `settle`.

use super::Index;
use super::resolver::Reference;
use super::sets::Moves;
use super::table::PodKey;
use crate::{GroupName, Input, Name, Namespace, NamespacedName, Node, Pod, Service};

impl Index {
    /// Returns the groups whose standing may have changed.
    pub(super) fn apply(&mut self, input: Input) -> Vec<GroupName> {
        let sources = &mut self.sources;
        match input {
            Input::Namespace(name, namespace) => self.put_namespace(name, namespace),
            Input::Pod(name, pod) => self.put_pod(&name, pod),
            Input::Node(name, node) => self.put_node(&name, node),
            Input::Service(name, service) => self.put_service(name, service),
            Input::Tier(name, priority) => {
                let old = match priority {
                    Some(priority) => sources.catalog.tiers.insert(name.clone(), priority),
                    None => sources.catalog.tiers.remove(&name),
                };
                if old != priority {
                    self.policies.reference_changed(&Reference::Tier(name));
                }
            }
            Input::Group(name, spec) => {
                let changed = sources.catalog.put_group(name, spec);
                for group in changed.iter().cloned() {
                    self.policies.reference_changed(&Reference::Group(group));
                }
                return changed;
            }
            Input::Policy(name, Some(spec)) => self.policies.put(&name, spec),
            Input::Policy(name, None) => self.policies.remove(name, sources, &mut self.followers),
            Input::Egress(name, egress) => self.put_egress(name, egress),
            Input::Attachments {
                node,
                complete,
                pods,
            } => {
                let inventory = &sources.inventory;
                sources.ownership.attach(inventory, node, complete, pods);
            }
        }
        Vec::new()
    }

    pub(super) fn reassign_addresses(&mut self) {
        for (pod, owned) in self.sources.ownership.resolve(&self.sources.inventory) {
            self.flip(pod);
            self.sources.inventory.pods[pod].owned = owned;
            self.flip(pod);
        }
    }

    fn put_namespace(&mut self, name: Name, new: Option<Namespace>) {
        let inventory = &self.sources.inventory;
        let old = inventory.namespace(&name);
        if old.is_some_and(|old| old.logging) != new.as_ref().is_some_and(|new| new.logging) {
            let logging = Reference::Logging(name.clone());
            self.policies.reference_changed(&logging);
        }
        let relabelled = old.map(|old| &old.labels) != new.as_ref().map(|new| &new.labels);
        let home = inventory.namespaces.get(&name).filter(|_| relabelled);
        let pods = Vec::from_iter(home.iter().flat_map(|home| home.pods.iter()).copied());
        for pod in &pods {
            self.flip(*pod);
        }
        self.sources.inventory.put_namespace(&name, new);
        for pod in pods {
            let moves = self.sources.sets.rematch(&self.sources.inventory, pod);
            // `sameLabels` reads the labels themselves, whether or not any set changed.
            self.moved(pod, Moves { any: true, ..moves });
            self.flip(pod);
        }
    }

    fn put_pod(&mut self, name: &NamespacedName, new: Option<Pod>) {
        let inventory = &mut self.sources.inventory;
        let Some(key) = inventory.pods.key(name) else {
            if let Some(new) = new {
                let key = inventory.add_pod(name, new);
                self.enter(key);
            }
            return;
        };
        let old = &inventory.pods[key].object;
        match new {
            Some(new) if new == *old => inventory.discard(new),
            Some(new) if (new.id, &new.node) == (old.id, &old.node) => {
                self.withdraw(key);
                self.sources.inventory.replace_pod(key, new);
                self.enter(key);
            }
            new => {
                self.withdraw(key);
                let moves = self.sources.sets.forget(&self.sources.inventory, key);
                self.moved(key, moves);
                self.sources.inventory.remove_pod(key);
                self.put_pod(name, new);
            }
        }
    }

    fn withdraw(&mut self, pod: PodKey) {
        self.flip(pod);
        let inventory = &self.sources.inventory;
        self.sources.ownership.claim_for_pod(inventory, pod, false);
    }

    fn enter(&mut self, pod: PodKey) {
        let inventory = &self.sources.inventory;
        self.sources.ownership.claim_for_pod(inventory, pod, true);
        let moves = self.sources.sets.rematch(inventory, pod);
        self.moved(pod, moves);
        self.flip(pod);
    }

    /// Goes before and after every change that concerns a Pod.
    fn flip(&mut self, pod: PodKey) {
        self.followers.peers.flip_pod(&self.sources, pod);
        let pod = &self.sources.inventory.pods[pod].object;
        if let Some(follower) = self.followers.touch(&pod.node) {
            follower.stale_pods.insert(pod.id);
        }
    }

    fn moved(&mut self, pod: PodKey, moves: Moves) {
        for set in &moves.spans {
            self.policies.span_changed(*set);
        }
        let node = &self.sources.inventory.pods[pod].object.node;
        if moves.any
            && let Some(follower) = self.followers.touch(node)
        {
            follower.namespaces_changed();
            for set in moves.spans {
                follower
                    .stale_policies
                    .extend(self.policies.applied_to(set));
            }
        }
    }

    fn put_node(&mut self, name: &Name, new: Option<Node>) {
        let sources = &mut self.sources;
        let old = sources.inventory.node(name);
        if old == new.as_ref() {
            return;
        }
        for node in old.into_iter().chain(&new) {
            self.followers.peers.node_changed(node);
        }
        if old.is_some() != new.is_some() {
            let home = sources.inventory.nodes.get(name);
            let pods = home.iter().flat_map(|home| home.pods.iter());
            for set in pods.flat_map(|pod| sources.sets.of_pod(*pod)) {
                self.policies.span_changed(set);
            }
        }
        if old.map(|old| old.pod_cidrs) == new.as_ref().map(|new| new.pod_cidrs) {
            sources.inventory.put_node(name, new);
        } else {
            sources
                .ownership
                .claim_for_node(&sources.inventory, name, false);
            sources.inventory.put_node(name, new);
            sources
                .ownership
                .claim_for_node(&sources.inventory, name, true);
        }
    }

    fn put_service(&mut self, name: NamespacedName, new: Option<Service>) {
        let services = &mut self.sources.catalog.services;
        let old = services.remove(&name).unwrap_or_default();
        let now = new.as_ref();
        if old.frontends != now.map_or(&[][..], |now| &now.frontends) {
            self.followers.peers.service_changed(&name);
        }
        if old.selector.as_ref() != now.and_then(|now| now.selector.as_ref()) {
            let selector = Reference::Service(name.clone());
            self.policies.reference_changed(&selector);
        }
        services.extend(new.map(|new| (name, new)));
    }
}
