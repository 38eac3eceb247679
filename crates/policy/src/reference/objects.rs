//! The inputs as they came, and what names and addresses refer to.

use std::collections::BTreeMap;
use std::net::IpAddr;

use seine_model::DualStack;
use seine_model::policy::{PodId, PolicyName};

use crate::{
    AppliedTo, DEFAULT_TIERS, Egress, GroupName, GroupSpec, Input, Name, Namespace, NamespacedName,
    Namespaces, Node, Pod, PodSelector, PolicySpec, Service,
};

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub(super) namespaces: BTreeMap<Name, Namespace>,
    pub(super) nodes: BTreeMap<Name, Node>,
    pub(super) services: BTreeMap<NamespacedName, Service>,
    pub(super) policies: BTreeMap<PolicyName, PolicySpec>,
    pub(super) egresses: BTreeMap<Name, Egress>,
    pods: BTreeMap<NamespacedName, Pod>,
    tiers: BTreeMap<Name, u8>,
    groups: BTreeMap<GroupName, GroupSpec>,
    attachments: BTreeMap<(Name, PodId), DualStack<IpAddr>>,
}

/// A Pod whose Namespace is known. No other can be selected.
#[derive(Clone, Copy)]
pub(super) struct Workload<'a> {
    pub name: &'a NamespacedName,
    pub pod: &'a Pod,
    pub namespace: &'a Namespace,
}

pub(super) fn reaches(selector: &PodSelector, name: &Name, namespace: &Namespace) -> bool {
    match &selector.namespaces {
        Namespaces::Named(named) => named == name,
        Namespaces::Matching(namespaces) => namespaces.matches(&namespace.labels),
    }
}

impl Workload<'_> {
    pub fn is_selected_by(&self, selector: &PodSelector) -> bool {
        reaches(selector, &self.name.namespace, self.namespace)
            && selector.pods.matches(&self.pod.labels)
    }

    pub fn runs_as(&self, account: &NamespacedName) -> bool {
        account.namespace == self.name.namespace && account.name == self.pod.service_account
    }
}

impl Cluster {
    pub fn update(&mut self, input: Input) {
        fn put<K: Ord, V>(objects: &mut BTreeMap<K, V>, name: K, object: Option<V>) {
            match object {
                Some(object) => objects.insert(name, object),
                None => objects.remove(&name),
            };
        }
        match input {
            Input::Namespace(name, object) => put(&mut self.namespaces, name, object),
            Input::Pod(name, object) => put(&mut self.pods, name, object),
            Input::Node(name, object) => put(&mut self.nodes, name, object),
            Input::Service(name, object) => put(&mut self.services, name, object),
            Input::Tier(name, object) => put(&mut self.tiers, name, object),
            Input::Group(name, object) => put(&mut self.groups, name, object),
            Input::Policy(name, object) => put(&mut self.policies, name, object),
            Input::Egress(name, object) => put(&mut self.egresses, name, object),
            Input::Attachments {
                node,
                complete,
                pods,
            } => {
                if complete {
                    self.attachments.retain(|(on, _), _| *on != node);
                }
                for (id, addresses) in pods {
                    let addresses = (!addresses.is_empty()).then_some(addresses);
                    put(&mut self.attachments, (node.clone(), id), addresses);
                }
            }
        }
    }

    pub(super) fn pod(&self, id: PodId) -> Option<Workload<'_>> {
        self.workload(self.pods.iter().find(|(_, pod)| pod.id == id)?)
    }

    pub(super) fn owner(&self, address: IpAddr) -> Option<Workload<'_>> {
        let mut attachments = self.attachments.keys();
        let is_attached = attachments.any(|(node, id)| self.attached(node, *id).contains(&address));
        let claimants = self.pods.iter().filter(|(_, pod)| {
            let attached = self.attached(&pod.node, pod.id);
            if is_attached {
                attached.contains(&address)
            } else {
                attached.is_empty() && pod.addresses.iter().any(|shown| shown == address)
            }
        });
        self.workload(claimants.max_by_key(|(_, pod)| (!pod.terminating, pod.created, pod.id))?)
    }

    /// What the Node's agent says of a Pod, as far as it is believed.
    fn attached(&self, node: &Name, id: PodId) -> Vec<IpAddr> {
        let said = self.attachments.get(&(node.clone(), id));
        let (Some(said), Some(node)) = (said, self.nodes.get(node)) else {
            return Vec::new();
        };
        said.iter()
            .filter(|address| node.pod_cidrs.iter().any(|c| c.net().contains(address)))
            .collect()
    }

    fn workload<'a>(&'a self, (name, pod): (&'a NamespacedName, &'a Pod)) -> Option<Workload<'a>> {
        Some(Workload {
            name,
            pod,
            namespace: self.namespaces.get(&name.namespace)?,
        })
    }

    /// Its priority.
    pub fn tier(&self, name: &str) -> Option<u8> {
        match DEFAULT_TIERS.iter().find(|(tier, _)| *tier == name) {
            Some((_, priority)) => Some(*priority),
            None => self.tiers.get(name).copied(),
        }
    }

    /// The group itself, or else its children. `None` if it is defective.
    pub(super) fn parts(&self, group: &GroupName) -> Option<Vec<&GroupSpec>> {
        let is_defective = |part: &&GroupSpec| matches!(part, GroupSpec::Defective(_));
        let parts = self.level(group);
        (!parts.iter().any(|it| is_defective(it) || is_parent(it))).then_some(parts)
    }

    /// The same in `appliedTo`, where a defective child selects nothing and leaves the others.
    pub(super) fn applied_parts(&self, group: &GroupName) -> Vec<&GroupSpec> {
        let parts = self.level(group);
        match parts.iter().copied().any(is_parent) {
            true => Vec::new(),
            false => parts,
        }
    }

    fn level(&self, group: &GroupName) -> Vec<&GroupSpec> {
        match self.groups.get(group) {
            Some(GroupSpec::Children(children)) => {
                let names = children.iter().map(|child| GroupName {
                    namespace: group.namespace.clone(),
                    name: child.clone(),
                });
                names.filter_map(|name| self.groups.get(&name)).collect()
            }
            other => Vec::from_iter(other),
        }
    }

    pub(super) fn applies(&self, applied_to: &[AppliedTo], subject: Workload<'_>) -> bool {
        applied_to.iter().any(|applied_to| match applied_to {
            AppliedTo::Pods(selector) => subject.is_selected_by(selector),
            AppliedTo::ServiceAccount(account) => subject.runs_as(account),
            AppliedTo::Group(group) => {
                let parts = self.applied_parts(group);
                let reaches_beyond = |part: &&GroupSpec| match (part, &group.namespace) {
                    (GroupSpec::Pods(selector), Some(own)) => {
                        selector.namespaces != Namespaces::Named(own.clone())
                    }
                    (GroupSpec::Service(service), Some(own)) => service.namespace != *own,
                    _ => false,
                };
                let selects = |part: &&GroupSpec| self.part_selects(part, subject);
                !parts.iter().any(reaches_beyond) && parts.iter().any(selects)
            }
        })
    }

    pub(super) fn part_selects(&self, part: &GroupSpec, workload: Workload<'_>) -> bool {
        match part {
            GroupSpec::Pods(selector) => workload.is_selected_by(selector),
            GroupSpec::Service(name) => {
                let selector = self.services.get(name).and_then(|s| s.selector.as_ref());
                name.namespace == workload.name.namespace
                    && selector.is_some_and(|selector| selector.matches(&workload.pod.labels))
            }
            _ => false,
        }
    }
}

fn is_parent(part: &GroupSpec) -> bool {
    matches!(part, GroupSpec::Children(children) if !children.is_empty())
}
