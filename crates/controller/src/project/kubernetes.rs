//! NetworkPolicy of `networking.k8s.io`.

use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort};
use seine_model::policy::{Action, Direction, PolicyId};
use seine_policy::{AppliedTo, Name, Peer, Placement, PolicySpec, RuleSpec};

use super::block::block;
use super::field::{Field, in_spec};
use super::{selector, shared, traffic};

pub fn kubernetes_policy(policy: &NetworkPolicy) -> PolicySpec {
    let (metadata, absent) = (&policy.metadata, Default::default());
    let spec = policy.spec.as_ref().unwrap_or(&absent);
    let home = shared::name(metadata.namespace.as_deref().unwrap_or_default());
    let (ingress, egress) = match list(&spec.policy_types) {
        [] => (true, !list(&spec.egress).is_empty()),
        types => {
            let has = |direction: Direction| types.iter().any(|name| name == direction.name());
            (has(Direction::Ingress), has(Direction::Egress))
        }
    };

    let ((pods, rules), defects) = in_spec(|field| {
        let pods = selector::kubernetes(spec.pod_selector.as_ref(), field.at("podSelector"));
        let mut rules = Vec::new();
        if ingress {
            rules.extend(field.each("ingress", list(&spec.ingress), |it, field| {
                let peers = field.each("from", list(&it.from), |it, at| peer(it, &home, at));
                rule(Direction::Ingress, peers, list(&it.ports), field)
            }));
        }
        if egress {
            rules.extend(field.each("egress", list(&spec.egress), |it, field| {
                let peers = field.each("to", list(&it.to), |it, at| peer(it, &home, at));
                rule(Direction::Egress, peers, list(&it.ports), field)
            }));
        }
        (pods, rules)
    });
    let pods = pods.map(|pods| AppliedTo::Pods(selector::pods_in(Some(&home), None, pods)));
    PolicySpec {
        id: PolicyId::of(metadata.uid.as_deref().unwrap_or_default()),
        generation: metadata.generation.unwrap_or_default(),
        placement: Placement::Kubernetes { ingress, egress },
        applied_to: pods.into_iter().collect(),
        rules: rules.into(),
        defects: defects.into(),
    }
}

fn list<T>(list: &Option<Vec<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}

fn rule(
    direction: Direction,
    peers: Vec<Option<Peer>>,
    ports: &[NetworkPolicyPort],
    field: Field,
) -> RuleSpec {
    let peers = peers.into_iter();
    RuleSpec {
        name: None,
        direction,
        action: Action::Allow,
        log: None,
        applied_to: Box::default(),
        peers: peers.map(|peer| peer.unwrap_or(Peer::Defective)).collect(),
        traffic: field.each("ports", ports, traffic::kubernetes_port).into(),
        defective: false,
    }
}

fn peer(peer: &NetworkPolicyPeer, home: &Name, field: Field) -> Option<Peer> {
    let (namespaces, pods) = (peer.namespace_selector.as_ref(), peer.pod_selector.as_ref());
    match (&peer.ip_block, namespaces.or(pods)) {
        (Some(it), None) => block(&it.cidr, list(&it.except), field.at("ipBlock")).map(Peer::Block),
        (None, Some(_)) => {
            let pods = selector::kubernetes(pods, field.at("podSelector"));
            let selector = selector::kubernetes(namespaces, field.at("namespaceSelector"))?;
            let namespaces = namespaces.map(|_| selector);
            Some(Peer::Pods(selector::pods_in(Some(home), namespaces, pods?)))
        }
        _ => field.refuse("set either ipBlock or selectors"),
    }
}
