//! Short ways to write objects.

use std::net::IpAddr;

use seine_model::policy::{
    Action, Direction, NamedPort, PolicyId, PolicyKind, PolicyName, Port, PortRange, Traffic,
};
use seine_model::{DualStack, PodCidr, Protocol};
use seine_policy::*;

pub fn addresses(text: &str) -> DualStack<IpAddr> {
    let words = text.split_whitespace();
    words.map(|word| word.parse::<IpAddr>().unwrap()).collect()
}

pub fn cidrs(node: usize) -> DualStack<PodCidr> {
    let both = [format!("10.0.{node}.0/24"), format!("fd00:0:0:{node}::/64")].into_iter();
    both.map(|text| text.parse::<PodCidr>().unwrap()).collect()
}

/// From `key=value key=value`.
pub fn labels(text: &str) -> Labels {
    let words = text.split_whitespace();
    words.map(|word| word.split_once('=').unwrap()).collect()
}

/// From words such as `key=one,other`, `key!=value`, `key` and `!key`.
pub fn selector(text: &str) -> Selector {
    let requirement = |word: &str| {
        let (key, operator) = if let Some((key, values)) = word.split_once("!=") {
            (key, Operator::NotIn(values.split(',').collect()))
        } else if let Some((key, values)) = word.split_once('=') {
            (key, Operator::In(values.split(',').collect()))
        } else if let Some(key) = word.strip_prefix('!') {
            (key, Operator::DoesNotExist)
        } else {
            (word, Operator::Exists)
        };
        let key = key.into();
        Requirement { key, operator }
    };
    text.split_whitespace().map(requirement).collect()
}

/// From `namespace/name`.
pub fn name(text: &str) -> NamespacedName {
    let (namespace, name) = text.split_once('/').unwrap();
    NamespacedName {
        namespace: namespace.into(),
        name: name.into(),
    }
}

/// From `namespace/name`, or a ClusterGroup's `name`.
pub fn group(text: &str) -> GroupName {
    let parts = text.split_once('/');
    GroupName {
        namespace: parts.map(|(namespace, _)| namespace.into()),
        name: parts.map_or(text, |(_, name)| name).into(),
    }
}

pub fn within(namespace: &str, pods: &str) -> PodSelector {
    PodSelector {
        namespaces: Namespaces::Named(namespace.into()),
        pods: selector(pods),
    }
}

pub fn across(namespaces: &str, pods: &str) -> PodSelector {
    PodSelector {
        namespaces: Namespaces::Matching(selector(namespaces)),
        pods: selector(pods),
    }
}

pub fn block(cidr: &str, except: &[&str]) -> Block {
    Block {
        cidr: cidr.parse().unwrap(),
        except: except.iter().map(|net| net.parse().unwrap()).collect(),
    }
}

pub fn ports(protocol: Protocol, first: i64, last: i64) -> TrafficSpec {
    TrafficSpec::Traffic(Traffic::Ports {
        protocol,
        destination: Port::Range(PortRange::new(first, last).unwrap()),
        source: PortRange::ALL,
    })
}

pub fn port_named(name: &str) -> TrafficSpec {
    TrafficSpec::Traffic(Traffic::Ports {
        protocol: Protocol::Tcp,
        destination: Port::Named(name.into()),
        source: PortRange::ALL,
    })
}

pub fn http(protocol: Protocol, number: u16) -> NamedPort {
    NamedPort {
        name: "http".into(),
        protocol,
        number,
    }
}

pub fn defect() -> Defect {
    Defect {
        field: "spec.externalEntitySelector".into(),
        reason: "not supported".into(),
    }
}

pub fn ingress(action: Action, peers: &[Peer], traffic: &[TrafficSpec]) -> RuleSpec {
    RuleSpec {
        name: None,
        direction: Direction::Ingress,
        action,
        log: None,
        applied_to: Box::default(),
        peers: peers.into(),
        traffic: traffic.into(),
        defective: false,
    }
}

pub fn egress(action: Action, peers: &[Peer], traffic: &[TrafficSpec]) -> RuleSpec {
    RuleSpec {
        direction: Direction::Egress,
        ..ingress(action, peers, traffic)
    }
}

#[derive(Clone)]
pub struct Written {
    pub name: PolicyName,
    pub spec: PolicySpec,
}

impl From<Written> for Input {
    fn from(policy: Written) -> Self {
        Self::Policy(policy.name, Some(policy.spec))
    }
}

impl Written {
    fn new(kind: PolicyKind, text: &str, placement: Placement, pods: PodSelector) -> Self {
        let GroupName { namespace, name } = group(text);
        let name = PolicyName {
            kind,
            namespace,
            name,
        };
        let spec = PolicySpec {
            id: PolicyId::of(&name.to_string()),
            generation: 1,
            placement,
            applied_to: [AppliedTo::Pods(pods)].into(),
            rules: Box::default(),
            defects: Box::default(),
        };
        Self { name, spec }
    }

    /// An Antrea policy's are named by their place.
    pub fn rules(mut self, rules: impl IntoIterator<Item = RuleSpec>) -> Self {
        let is_named = self.name.kind != PolicyKind::Kubernetes;
        let rules = rules.into_iter().enumerate().map(|(index, rule)| RuleSpec {
            name: is_named.then(|| format!("rule-{index}").into()),
            ..rule
        });
        self.spec.rules = rules.collect();
        self
    }

    pub fn applied_to(mut self, applied_to: &[AppliedTo]) -> Self {
        self.spec.applied_to = applied_to.into();
        self
    }
}

pub fn kubernetes(text: &str, pods: &str, types: &[Direction]) -> Written {
    let placement = Placement::Kubernetes {
        ingress: types.contains(&Direction::Ingress),
        egress: types.contains(&Direction::Egress),
    };
    let pods = within(&name(text).namespace, pods);
    Written::new(PolicyKind::Kubernetes, text, placement, pods)
}

/// A NetworkPolicy if it is named `namespace/name`, and else a ClusterNetworkPolicy.
pub fn antrea(text: &str, tier: &str, priority: f64, pods: PodSelector) -> Written {
    let placement = Placement::Tier {
        name: tier.into(),
        priority: priority.try_into().unwrap(),
    };
    let kind = match text.contains('/') {
        true => PolicyKind::Namespaced,
        false => PolicyKind::Cluster,
    };
    Written::new(kind, text, placement, pods)
}
