//! Rules for a Pod, and the paths on which a test tries them with packets of its own making.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use seine_model::policy::{
    Action, Direction, GroupId, Groups, Member, Peers, Policy, PolicyId, PolicyKind, PolicyName,
    Port, PortRange, Rank, Rule, RuleId, Selection, Subject, Traffic,
};
use seine_model::{Family, Protocol, Update};

use super::packet::Packet;
use super::wire::Wire;
use super::{Bed, Node, Pod, families};
use crate::{DropReason, RuleCounts};

/// For every peer and all traffic, with an id of its own.
pub fn rule(direction: Direction, action: Action) -> Rule {
    static MADE: AtomicU64 = AtomicU64::new(1);
    Rule {
        id: RuleId(MADE.fetch_add(1, Ordering::Relaxed)),
        name: None,
        direction,
        rank: tiered(0),
        action,
        log: None,
        applied_to: Groups::default(),
        peers: Peers::Any,
        traffic: [Traffic::Any].into(),
    }
}

fn tiered(index: u32) -> Rank {
    Rank::Tiered {
        tier: 250,
        priority: 1.0.try_into().unwrap(),
        index,
    }
}

/// What a Kubernetes policy implies.
pub fn default_deny(direction: Direction) -> Rule {
    Rule {
        rank: Rank::Isolation,
        ..rule(direction, Action::Drop)
    }
}

/// A rule for the members of one group.
pub fn rule_for(group: u64, direction: Direction, action: Action) -> Rule {
    Rule {
        peers: Peers::In(Groups::from_iter([GroupId(group)])),
        ..rule(direction, action)
    }
}

/// A destination port, of every protocol that has ports.
pub fn port(number: u16) -> Box<[Traffic]> {
    let traffic = |protocol| Traffic::Ports {
        protocol,
        destination: Port::Range(PortRange::one(number)),
        source: PortRange::ALL,
    };
    Protocol::ALL.map(traffic).into()
}

pub fn join(member: Member, group: u64) -> Update {
    Update::Member(member, Some(Groups::from_iter([GroupId(group)])))
}

pub fn denial(direction: Direction) -> DropReason {
    match direction {
        Direction::Ingress => DropReason::IngressPolicy,
        Direction::Egress => DropReason::EgressPolicy,
    }
}

impl Pod {
    /// The rows that make these the Pod's only rules. Those in a Tier come in the order given.
    pub fn governed_by(&self, rules: &[Rule]) -> [Update; 2] {
        let name = self.link.to_string();
        let groups = Groups::from_iter([GroupId::of(name.as_bytes())]);
        let rules = rules.iter().zip(0..).map(|(rule, index)| Rule {
            applied_to: groups.clone(),
            rank: match rule.rank {
                Rank::Tiered { .. } => tiered(index),
                later => later,
            },
            ..rule.clone()
        });
        let policy = Policy {
            name: PolicyName {
                kind: PolicyKind::Cluster,
                namespace: None,
                name: name.as_str().into(),
            },
            generation: 1,
            rules: rules.collect(),
        };
        let selection = Selection {
            groups,
            ..Selection::default()
        };
        [
            Update::Policy(PolicyId::of(&name), Some(Arc::new(policy))),
            Update::Subject(self.link, Some(Subject::Selected(selection))),
        ]
    }

    /// The rows that put the Pod's addresses into this group alone.
    pub fn joins(&self, group: u64) -> Vec<Update> {
        let members = self.addresses.iter().map(|ip| Member::Addresses(ip.into()));
        members.map(|member| join(member, group)).collect()
    }
}

impl Node {
    #[track_caller]
    pub fn govern(&self, pod: &Pod, rules: &[Rule]) {
        self.apply(pod.governed_by(rules));
    }

    /// With the traffic of open connections.
    pub fn counts_of(&self, rule: &Rule) -> RuleCounts {
        self.expire();
        let counts = self.counters().rules.get(&rule.id).copied();
        counts.unwrap_or_default()
    }
}

/// From one Pod to another, neither of whose kernels answers. One of the two is the subject.
#[derive(Clone, Copy)]
pub struct Path<'a> {
    pub direction: Direction,
    pub subject: &'a Pod,
    /// The subject's.
    pub node: &'a Node,
    pub client: &'a Pod,
    pub near: &'a Wire,
    pub far: &'a Wire,
    pub from: SocketAddr,
    pub dialled: SocketAddr,
    pub endpoint: SocketAddr,
}

impl Bed {
    /// In both families, on one Node and across two, directly and through a Service, with the client
    /// and then the server as the subject. Each has new ports and no rule, and must account for all
    /// packets and drops.
    pub fn each_path(&self, mut test: impl FnMut(Path<'_>)) {
        let (client, pods) = self.pods();
        let near = client.take_over();
        for (server, node) in pods.iter().zip(&self.nodes) {
            let far = server.take_over();
            let ends = [
                (Direction::Egress, &client, &self.nodes[0]),
                (Direction::Ingress, server, node),
            ];
            for (family, way) in families().flat_map(|family| [(family, 0), (family, 1)]) {
                for (direction, subject, node) in ends {
                    let endpoint = server.unused(family);
                    let dialled = self.ways_to(endpoint)[way];
                    println!("{direction:?}, to {endpoint} as {dialled}");
                    test(Path {
                        direction,
                        subject,
                        node,
                        client: &client,
                        near: &near,
                        far: &far,
                        from: client.unused(family),
                        dialled,
                        endpoint,
                    });
                    self.assert_no_drops();
                    assert_eq!([near.drain(), far.drain()], [[], []]);
                    node.govern(subject, &[]);
                }
            }
        }
    }
}

impl Path<'_> {
    pub fn is_direct(&self) -> bool {
        self.dialled == self.endpoint
    }

    pub fn family(&self) -> Family {
        Family::of(self.from.ip())
    }

    pub fn with_new_port(self) -> Self {
        Self {
            from: self.client.unused(self.family()),
            ..self
        }
    }

    pub fn rule(&self, action: Action) -> Rule {
        rule(self.direction, action)
    }

    #[track_caller]
    pub fn govern(&self, rules: &[Rule]) {
        self.node.govern(self.subject, rules);
    }

    /// `make` is given a source and a destination, here and below.
    #[track_caller]
    pub fn passes(&self, make: impl Fn(SocketAddr, SocketAddr) -> Packet) {
        self.near.send(&make(self.from, self.dialled));
        assert_eq!(self.far.receive(), make(self.from, self.endpoint));
    }

    #[track_caller]
    pub fn passes_back(&self, make: impl Fn(SocketAddr, SocketAddr) -> Packet) {
        self.far.send(&make(self.endpoint, self.from));
        assert_eq!(self.near.receive(), make(self.dialled, self.from));
    }

    #[track_caller]
    pub fn denies(&self, make: impl Fn(SocketAddr, SocketAddr) -> Packet) {
        self.near.send(&make(self.from, self.dialled));
        self.node.assert_drops(&[(denial(self.direction), 1)]);
        assert_eq!(self.far.drain(), []);
    }

    /// The packet is denied as a part of the client's connection.
    #[track_caller]
    pub fn denies_back(&self, make: impl Fn(SocketAddr, SocketAddr) -> Packet) {
        self.far.send(&make(self.endpoint, self.from));
        self.node.assert_drops(&[(denial(self.direction), 1)]);
        assert_eq!(self.near.drain(), []);
    }
}
