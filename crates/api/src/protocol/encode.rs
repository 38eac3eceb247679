//! Typed messages onto the wire.

use std::net::IpAddr;

use seine_model::policy::{
    Action, Delta, Direction, Groups, LocalPod, Member, Peers, PodId, Policy, PolicyId, PolicyKind,
    Port, PortRange, Rank, Rule, Traffic, View,
};
use seine_model::{DualStack, Exit, Family, Frontend};

use super::{Attachments, FromAgent, Report, wire};

impl From<&FromAgent> for wire::AgentMessage {
    fn from(message: &FromAgent) -> Self {
        use wire::agent_message::Message;
        let message = match message {
            FromAgent::Hello {
                node,
                revision,
                attachments: all,
            } => Message::Hello(wire::Hello {
                node: node.clone(),
                revision: *revision,
                attachments: Some(attachments(all)),
            }),
            FromAgent::Attachments(changed) => Message::Attachments(attachments(changed)),
            FromAgent::Report(changed) => Message::Report(report(changed)),
        };
        Self {
            message: Some(message),
        }
    }
}

fn attachments(attachments: &Attachments) -> wire::Attachments {
    let pods = attachments.iter().map(|(id, held)| wire::attachments::Pod {
        id: id.0,
        addresses: addresses(held),
    });
    wire::Attachments {
        pods: pods.collect(),
    }
}

fn report(report: &Report) -> wire::Report {
    let mut encoded = wire::Report {
        complete: report.complete,
        ..Default::default()
    };
    for (id, realization) in &report.policies {
        match realization {
            Some(realization) => encoded.policies.push(wire::report::Policy {
                id: id.0,
                generation: realization.generation,
                failure: realization.failure.clone(),
            }),
            None => encoded.removed.push(id.0),
        }
    }
    encoded
}

impl From<&View> for wire::Batch {
    fn from(view: &View) -> Self {
        Self {
            snapshot: true,
            unrestricted: !view.restricted,
            policies: view.policies.iter().map(|(id, p)| policy(*id, p)).collect(),
            members: view
                .members
                .iter()
                .map(|(m, g)| member(m, ids(g)))
                .collect(),
            pods: view.pods.iter().map(|(id, p)| pod(*id, p)).collect(),
            ..Self::default()
        }
    }
}

impl From<&Delta> for wire::Batch {
    fn from(delta: &Delta) -> Self {
        let mut batch = Self {
            unrestricted: !delta.restricted,
            ..Self::default()
        };
        for (id, now) in &delta.policies {
            match now {
                Some(now) => batch.policies.push(policy(*id, now)),
                None => batch.removed_policies.push(id.0),
            }
        }
        for (key, groups) in &delta.members {
            let groups = groups.as_ref().map(ids).unwrap_or_default();
            batch.members.push(member(key, groups));
        }
        for (id, now) in &delta.pods {
            match now {
                Some(now) => batch.pods.push(pod(*id, now)),
                None => batch.removed_pods.push(id.0),
            }
        }
        batch
    }
}

fn policy(id: PolicyId, policy: &Policy) -> wire::Policy {
    let kind = match policy.name.kind {
        PolicyKind::Kubernetes => wire::policy::Kind::Kubernetes,
        PolicyKind::Namespaced => wire::policy::Kind::Namespaced,
        PolicyKind::Cluster => wire::policy::Kind::Cluster,
    };
    wire::Policy {
        id: id.0,
        kind: kind.into(),
        namespace: policy.name.namespace.as_deref().map(str::to_owned),
        name: policy.name.name.to_string(),
        generation: policy.generation,
        rules: policy.rules.iter().map(rule).collect(),
    }
}

fn rule(rule: &Rule) -> wire::Rule {
    use wire::rule::{self as words, Stage};
    let direction = match rule.direction {
        Direction::Ingress => words::Direction::Ingress,
        Direction::Egress => words::Direction::Egress,
    };
    let action = match rule.action {
        Action::Drop => words::Action::Drop,
        Action::Reject => words::Action::Reject,
        Action::Pass => words::Action::Pass,
        Action::Allow => words::Action::Allow,
    };
    let (stage, tier, priority, index) = match rule.rank {
        Rank::Tiered {
            tier,
            priority,
            index,
        } => (Stage::Tiered, tier, priority.get(), index),
        Rank::Kubernetes => (Stage::Kubernetes, 0, 0.0, 0),
        Rank::Isolation => (Stage::Isolation, 0, 0.0, 0),
        Rank::Baseline { priority, index } => (Stage::Baseline, 0, priority.get(), index),
    };
    wire::Rule {
        id: rule.id.0,
        name: rule.name.as_deref().map(str::to_owned),
        direction: direction.into(),
        stage: stage.into(),
        tier: tier.into(),
        priority,
        index,
        action: action.into(),
        log: rule.log.as_ref().map(|log| words::Log {
            label: log.label.as_deref().map(str::to_owned),
        }),
        applied_to: ids(&rule.applied_to),
        any_peer: rule.peers == Peers::Any,
        peers: match &rule.peers {
            Peers::Any => Vec::new(),
            Peers::In(groups) => ids(groups),
        },
        traffic: rule.traffic.iter().map(traffic).collect(),
    }
}

fn traffic(traffic: &Traffic) -> wire::Traffic {
    use wire::traffic::{Any, Icmp, Ports, Range, Traffic as Case, ports::Destination};
    let range = |range: &PortRange| Range {
        first: range.first().into(),
        last: range.last().into(),
    };
    let case = match traffic {
        Traffic::Any => Case::Any(Any {}),
        Traffic::Ports {
            protocol,
            destination,
            source,
        } => Case::Ports(Ports {
            protocol: protocol.number().into(),
            destination: Some(match destination {
                Port::Range(ports) => Destination::Range(range(ports)),
                Port::Named(name) => Destination::Name(name.to_string()),
            }),
            source: (*source != PortRange::ALL).then(|| range(source)),
        }),
        Traffic::Icmp { kind, code } => Case::Icmp(Icmp {
            r#type: kind.map(u32::from),
            code: code.map(u32::from),
        }),
    };
    wire::Traffic {
        traffic: Some(case),
    }
}

fn member(member: &Member, groups: Vec<u64>) -> wire::Member {
    use wire::member::{Member as Case, Socket};
    let socket = |frontend: &Frontend| Socket {
        protocol: frontend.protocol.number().into(),
        port: frontend.address.port().into(),
    };
    let (ip, case) = match member {
        Member::Addresses(net) => (net.addr(), Case::PrefixLength(net.prefix_len().into())),
        Member::Endpoint(at) => (at.address.ip(), Case::Endpoint(socket(at))),
        Member::Service(at) => (at.address.ip(), Case::Service(socket(at))),
    };
    wire::Member {
        address: address(ip),
        member: Some(case),
        groups,
    }
}

fn pod(id: PodId, pod: &LocalPod) -> wire::Pod {
    let ports = pod.selection.ports.iter().map(|port| wire::pod::Port {
        name: port.name.to_string(),
        protocol: port.protocol.number().into(),
        number: port.number.into(),
    });
    wire::Pod {
        id: id.0,
        namespace: pod.namespace.to_string(),
        name: pod.name.to_string(),
        addresses: addresses(&pod.addresses),
        groups: ids(&pod.selection.groups),
        ports: ports.collect(),
        exits: pod.selection.exits.iter().map(exit).collect(),
    }
}

fn exit(exit: Exit) -> wire::Exit {
    use wire::exit::{self as words, Exit as Case};
    let case = match exit {
        Exit::Address(ip) => Case::Address(address(ip)),
        Exit::Closed(Family::V4) => Case::Closed(words::Family::V4.into()),
        Exit::Closed(Family::V6) => Case::Closed(words::Family::V6.into()),
    };
    wire::Exit { exit: Some(case) }
}

fn ids(groups: &Groups) -> Vec<u64> {
    groups.iter().map(|group| group.0).collect()
}

fn addresses(addresses: &DualStack<IpAddr>) -> Vec<Vec<u8>> {
    addresses.iter().map(address).collect()
}

fn address(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
