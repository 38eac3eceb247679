//! Typed messages off the wire. A message is taken whole or refused whole.

use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use seine_model::policy::{
    Action, Delta, Direction, GroupId, Groups, LocalPod, Log, Member, NamedPort, Peers, PodId,
    Policy, PolicyId, PolicyKind, PolicyName, Port, PortRange, Rank, Rule, RuleId, Selection,
    Traffic, View,
};
use seine_model::{DualStack, Exit, Family, Frontend, Protocol};

use super::{Attachments, Batch, FromAgent, Realization, Report, wire};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a message has {0} that this release cannot read")]
pub struct Malformed(&'static str);

type Result<T> = std::result::Result<T, Malformed>;

impl TryFrom<wire::AgentMessage> for FromAgent {
    type Error = Malformed;

    fn try_from(message: wire::AgentMessage) -> Result<Self> {
        use wire::agent_message::Message;
        Ok(match message.message.ok_or(Malformed("a kind"))? {
            Message::Hello(hello) => Self::Hello {
                node: hello.node,
                revision: hello.revision,
                attachments: attachments(hello.attachments.unwrap_or_default())?,
            },
            Message::Attachments(changed) => Self::Attachments(attachments(changed)?),
            Message::Report(changed) => Self::Report(report(changed)),
        })
    }
}

fn attachments(attachments: wire::Attachments) -> Result<Attachments> {
    let pods = attachments.pods.into_iter();
    pods.map(|pod| Ok((PodId(pod.id), addresses(&pod.addresses)?)))
        .collect()
}

fn report(report: wire::Report) -> Report {
    let removed = report.removed.into_iter().map(|id| (PolicyId(id), None));
    let present = report.policies.into_iter().map(|policy| {
        let realization = Realization {
            generation: policy.generation,
            failure: policy.failure,
        };
        (PolicyId(policy.id), Some(realization))
    });
    Report {
        complete: report.complete,
        policies: removed.chain(present).collect(),
    }
}

impl TryFrom<wire::Batch> for Batch {
    type Error = Malformed;

    fn try_from(batch: wire::Batch) -> Result<Self> {
        let policies = batch.removed_policies.into_iter().map(PolicyId);
        let pods = batch.removed_pods.into_iter().map(PodId);
        let mut delta = Delta {
            restricted: !batch.unrestricted,
            policies: policies.map(|id| (id, None)).collect(),
            pods: pods.map(|id| (id, None)).collect(),
            ..Delta::default()
        };
        for encoded in batch.policies {
            let id = PolicyId(encoded.id);
            delta.policies.insert(id, Some(Arc::new(policy(encoded)?)));
        }
        // Thousands of members have the same groups, and can share one copy.
        let mut seen = HashSet::new();
        for encoded in batch.members {
            let held = groups(&encoded.groups);
            let held = seen.take(&held).unwrap_or(held);
            seen.insert(held.clone());
            let held = (!held.is_empty()).then_some(held);
            delta.members.insert(member(encoded)?, held);
        }
        for encoded in batch.pods {
            delta.pods.insert(PodId(encoded.id), Some(pod(encoded)?));
        }
        if !batch.snapshot {
            return Ok(Self::Delta(delta));
        }
        let mut view = View::default();
        view.apply(delta);
        Ok(Self::Snapshot(view))
    }
}

fn policy(policy: wire::Policy) -> Result<Policy> {
    let kind = match policy.kind() {
        wire::policy::Kind::Unspecified => return Err(Malformed("a kind of policy")),
        wire::policy::Kind::Kubernetes => PolicyKind::Kubernetes,
        wire::policy::Kind::Namespaced => PolicyKind::Namespaced,
        wire::policy::Kind::Cluster => PolicyKind::Cluster,
    };
    Ok(Policy {
        name: PolicyName {
            kind,
            namespace: policy.namespace.map(Arc::from),
            name: policy.name.into(),
        },
        generation: policy.generation,
        rules: policy.rules.into_iter().map(rule).collect::<Result<_>>()?,
    })
}

fn rule(rule: wire::Rule) -> Result<Rule> {
    use wire::rule::{self as words, Stage};
    let direction = match rule.direction() {
        words::Direction::Unspecified => return Err(Malformed("a direction")),
        words::Direction::Ingress => Direction::Ingress,
        words::Direction::Egress => Direction::Egress,
    };
    let action = match (rule.action(), rule.stage()) {
        (words::Action::Drop, _) => Action::Drop,
        (words::Action::Reject, _) => Action::Reject,
        (words::Action::Allow, _) => Action::Allow,
        (words::Action::Pass, Stage::Tiered) => Action::Pass,
        (words::Action::Pass | words::Action::Unspecified, _) => {
            return Err(Malformed("an action"));
        }
    };
    let priority = || narrow(rule.priority, "a priority");
    let rank = match rule.stage() {
        Stage::Unspecified => return Err(Malformed("a rank")),
        Stage::Tiered => Rank::Tiered {
            tier: narrow(rule.tier, "a Tier")?,
            priority: priority()?,
            index: rule.index,
        },
        Stage::Kubernetes => Rank::Kubernetes,
        Stage::Isolation => Rank::Isolation,
        Stage::Baseline => Rank::Baseline {
            priority: priority()?,
            index: rule.index,
        },
    };
    Ok(Rule {
        id: RuleId(rule.id),
        name: rule.name.map(Arc::from),
        direction,
        rank,
        action,
        log: rule.log.map(|log| Log {
            label: log.label.map(Arc::from),
        }),
        applied_to: groups(&rule.applied_to),
        peers: match rule.any_peer {
            true => Peers::Any,
            false => Peers::In(groups(&rule.peers)),
        },
        traffic: rule
            .traffic
            .into_iter()
            .map(traffic)
            .collect::<Result<_>>()?,
    })
}

fn traffic(traffic: wire::Traffic) -> Result<Traffic> {
    use wire::traffic::{Range, Traffic as Case, ports::Destination};
    let range = |range: Range| {
        PortRange::new(range.first.into(), range.last.into()).map_err(|_| Malformed("a port"))
    };
    let byte = |number: Option<u32>| number.map(|n| narrow(n, "an ICMP type")).transpose();
    Ok(
        match traffic.traffic.ok_or(Malformed("a kind of traffic"))? {
            Case::Any(_) => Traffic::Any,
            Case::Ports(ports) => Traffic::Ports {
                protocol: protocol(ports.protocol)?,
                destination: match ports.destination.ok_or(Malformed("a port"))? {
                    Destination::Range(numbers) => Port::Range(range(numbers)?),
                    Destination::Name(name) => Port::Named(name.into()),
                },
                source: ports.source.map_or(Ok(PortRange::ALL), range)?,
            },
            Case::Icmp(icmp) => Traffic::Icmp {
                kind: byte(icmp.r#type)?,
                code: byte(icmp.code)?,
            },
        },
    )
}

fn member(member: wire::Member) -> Result<Member> {
    use wire::member::{Member as Case, Socket};
    let ip = address(&member.address)?;
    let frontend = |socket: Socket| {
        Ok(Frontend {
            address: SocketAddr::new(ip, narrow(socket.port, "a port")?),
            protocol: protocol(socket.protocol)?,
        })
    };
    Ok(match member.member.ok_or(Malformed("a kind of peer"))? {
        Case::PrefixLength(length) => {
            let net = IpNet::new(ip, narrow(length, "a prefix")?);
            Member::Addresses(net.map_err(|_| Malformed("a prefix"))?.trunc())
        }
        Case::Endpoint(socket) => Member::Endpoint(frontend(socket)?),
        Case::Service(socket) => Member::Service(frontend(socket)?),
    })
}

fn pod(pod: wire::Pod) -> Result<LocalPod> {
    let port = |port: wire::pod::Port| {
        Ok(NamedPort {
            name: port.name.into(),
            protocol: protocol(port.protocol)?,
            number: narrow(port.number, "a port")?,
        })
    };
    let ports: BTreeSet<_> = pod.ports.into_iter().map(port).collect::<Result<_>>()?;
    Ok(LocalPod {
        namespace: pod.namespace.into(),
        name: pod.name.into(),
        addresses: addresses(&pod.addresses)?,
        selection: Selection {
            groups: groups(&pod.groups),
            ports: ports.into_iter().collect(),
            exits: pod.exits.into_iter().map(exit).collect::<Result<_>>()?,
        },
    })
}

fn exit(exit: wire::Exit) -> Result<Exit> {
    use wire::exit::{self as words, Exit as Case};
    match exit.exit.ok_or(Malformed("a kind of exit"))? {
        Case::Address(bytes) => address(&bytes).map(Exit::Address),
        Case::Closed(family) => match narrow(family, "an IP family")? {
            words::Family::Unspecified => Err(Malformed("an IP family")),
            words::Family::V4 => Ok(Exit::Closed(Family::V4)),
            words::Family::V6 => Ok(Exit::Closed(Family::V6)),
        },
    }
}

fn groups(ids: &[u64]) -> Groups {
    ids.iter().copied().map(GroupId).collect()
}

fn protocol(number: u32) -> Result<Protocol> {
    Protocol::from_number(narrow(number, "a protocol")?).ok_or(Malformed("a protocol"))
}

fn addresses(encoded: &[Vec<u8>]) -> Result<DualStack<IpAddr>> {
    encoded.iter().map(|bytes| address(bytes)).collect()
}

fn address(bytes: &[u8]) -> Result<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    let v6 = <[u8; 16]>::try_from(bytes).map(IpAddr::from);
    v4.or(v6).map_err(|_| Malformed("an address"))
}

fn narrow<T: TryInto<U>, U>(value: T, what: &'static str) -> Result<U> {
    value.try_into().map_err(|_| Malformed(what))
}
