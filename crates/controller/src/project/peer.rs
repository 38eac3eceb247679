//! The two ends of a rule of `crd.antrea.io`. `home` is the policy's Namespace, if it has one.

use seine_api::crd::{self, NamespaceMatch, Scope};
use seine_policy::{AppliedTo, GroupName, Name, NamespacedName, Peer};

use super::block::block;
use super::field::Field;
use super::{selector, shared};

/// `None` if it is defective.
pub fn applied_to(entry: &crd::AppliedTo, home: Option<&Name>, field: Field) -> Option<AppliedTo> {
    field.sound(|| {
        let instead = "apply the policy to Pods";
        if entry.node_selector.is_some() {
            let field = field.at("nodeSelector");
            field.unsupported("nodeSelector in appliedTo", instead);
        }
        if entry.service.is_some() {
            let field = field.at("service");
            field.unsupported("service in appliedTo", instead);
        }
        if entry.external_entity_selector.is_some() {
            let field = field.at("externalEntitySelector");
            field.unsupported("externalEntitySelector", instead);
        }
        let (namespaces, pods) = (
            entry.namespace_selector.as_ref(),
            entry.pod_selector.as_ref(),
        );
        check_alone(
            &[
                ("group", !entry.group.is_empty()),
                ("serviceAccount", entry.service_account.is_some()),
            ],
            &[
                ("podSelector", pods.is_some()),
                ("namespaceSelector", namespaces.is_some()),
            ],
            field,
        );
        let pods = selector::custom_pods(home, namespaces, pods, field)?;
        Some(match &entry.service_account {
            Some(account) => AppliedTo::ServiceAccount(reference(account)),
            None if entry.group.is_empty() => AppliedTo::Pods(pods),
            None => AppliedTo::Group(group(&entry.group, home)),
        })
    })
}

pub fn peer(peer: &crd::Peer, home: Option<&Name>, field: Field) -> Peer {
    let sound = field.sound(|| {
        check_peer(peer, field);
        // Each part is read, used or not, so that one defect hides no other.
        let (namespaces, pods) = (peer.namespace_selector.as_ref(), peer.pod_selector.as_ref());
        let pods = selector::custom_pods(home, namespaces, pods, field);
        let nodes = selector::custom(peer.node_selector.as_ref(), field.at("nodeSelector"));
        let addresses = peer.ip_block.as_ref();
        let addresses = addresses.and_then(|it| block(&it.cidr, &it.except, field.at("ipBlock")));
        let keys = peer.namespaces.as_ref();
        let keys = keys.map(|namespaces| same_labels(namespaces, field.at("namespaces")));

        // Antrea takes the first of these that is set.
        Some(if let Some(keys) = keys {
            let pods = pods?.pods;
            match keys.is_empty() {
                true => Peer::SameNamespace(pods),
                false => Peer::SameLabels { keys, pods },
            }
        } else if let Some(block) = addresses {
            Peer::Block(block)
        } else if !peer.group.is_empty() {
            Peer::Group(group(&peer.group, home))
        } else if let Some(account) = &peer.service_account {
            Peer::ServiceAccount(reference(account))
        } else if peer.node_selector.is_some() {
            Peer::Nodes(nodes?)
        } else {
            Peer::Pods(pods?)
        })
    });
    sound.unwrap_or(Peer::Defective)
}

fn check_peer(peer: &crd::Peer, field: Field) {
    let instead = "select the addresses with ipBlock";
    if !peer.fqdn.is_empty() {
        field.at("fqdn").unsupported("fqdn", instead);
    }
    if peer.external_entity_selector.is_some() {
        let field = field.at("externalEntitySelector");
        field.unsupported("externalEntitySelector", instead);
    }
    if peer.scope == Some(Scope::ClusterSet) {
        cluster_set(field);
    }
    if peer.namespaces.is_some() && peer.namespace_selector.is_some() {
        field.report("namespaces cannot go with namespaceSelector: give it an entry of its own");
    }
    check_alone(
        &[
            ("group", !peer.group.is_empty()),
            ("serviceAccount", peer.service_account.is_some()),
            ("nodeSelector", peer.node_selector.is_some()),
        ],
        &[
            ("podSelector", peer.pod_selector.is_some()),
            ("namespaceSelector", peer.namespace_selector.is_some()),
            ("namespaces", peer.namespaces.is_some()),
            ("ipBlock", peer.ip_block.is_some()),
            ("scope", peer.scope.is_some()),
        ],
        field,
    );
}

/// Both lists say which fields are set. One of `loners` goes with no other field.
fn check_alone(loners: &[(&str, bool)], others: &[(&str, bool)], field: Field) {
    let mut set = loners.iter().chain(others).filter(|(_, set)| *set);
    if loners.iter().any(|(_, set)| *set)
        && let (Some((loner, _)), Some((other, _))) = (set.next(), set.next())
    {
        field.report(format!(
            "{loner} cannot go with {other}: give it an entry of its own"
        ));
    }
}

/// The keys of `sameLabels`, in ascending order. None for `match: Self`.
fn same_labels(namespaces: &crd::PeerNamespaces, field: Field) -> Box<[Name]> {
    if (namespaces.match_ == Some(NamespaceMatch::Same)) != namespaces.same_labels.is_empty() {
        field.report("set either match: Self, or sameLabels with at least one key");
    }
    let mut keys = field.each("sameLabels", &namespaces.same_labels, |key, field| {
        selector::check_key(key, field);
        shared::name(key)
    });
    keys.sort_unstable();
    keys.dedup();
    keys.into()
}

/// An entry of `toServices`.
pub fn service(service: &crd::PeerService, home: Option<&Name>, field: Field) -> Peer {
    if service.scope == "ClusterSet" {
        cluster_set(field);
        return Peer::Defective;
    }
    let home = home.filter(|_| service.namespace.is_empty()).cloned();
    Peer::Service(NamespacedName {
        namespace: home.unwrap_or_else(|| shared::name(&service.namespace)),
        name: shared::name(&service.name),
    })
}

fn cluster_set(parent: Field) {
    let instead = "remove scope to select in this cluster alone";
    parent.at("scope").unsupported("scope ClusterSet", instead);
}

fn group(name: &str, home: Option<&Name>) -> GroupName {
    GroupName {
        namespace: home.cloned(),
        name: shared::name(name),
    }
}

pub fn reference(reference: &crd::ObjectReference) -> NamespacedName {
    NamespacedName {
        namespace: shared::name(&reference.namespace),
        name: shared::name(&reference.name),
    }
}
