//! Random policies and groups, with every feature and now and then a defect.

use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::policy::{
    Action, Direction, Log, PolicyId, PolicyKind, PolicyName, Port, PortRange, Priority, Traffic,
};

use super::connections::{ICMP_CODES, ICMP_TYPES};
use super::dice::KEYS;
use super::{ACCOUNTS, GROUPS, Generator, NAMESPACES, PORT_NAMES, TIERS, service_name};
use crate::{
    AppliedTo, Block, Defect, GroupName, GroupSpec, Input, NamespacedName, Namespaces, Peer,
    Placement, PodSelector, PolicySpec, RuleSpec, TIER_APPLICATION, TIER_BASELINE, TrafficSpec,
};

impl Generator {
    pub(super) fn policy(&self, index: usize) -> Input {
        use PolicyKind::{Cluster, Kubernetes, Namespaced};
        let kind = [Kubernetes, Namespaced, Cluster][index % 3];
        let namespace = NAMESPACES[index / 3 % NAMESPACES.len()];
        let name = PolicyName {
            kind,
            namespace: (kind != Cluster).then(|| namespace.into()),
            name: format!("policy-{index}").into(),
        };
        let spec = self.dice.maybe(80, || self.policy_spec(&name));
        Input::Policy(name, spec)
    }

    fn policy_spec(&self, name: &PolicyName) -> PolicySpec {
        let dice = &self.dice;
        let is_kubernetes = name.kind == PolicyKind::Kubernetes;
        let (placement, directions) = if is_kubernetes {
            let (ingress, egress) = dice.pick(&[(true, false), (false, true), (true, true)]);
            let directions = [(Direction::Ingress, ingress), (Direction::Egress, egress)];
            let directions = directions.into_iter().filter(|(_, isolated)| *isolated);
            let directions = directions.map(|(direction, _)| direction).collect();
            (Placement::Kubernetes { ingress, egress }, directions)
        } else {
            let [first, second] = TIERS;
            let priority = Priority::try_from(dice.pick(&[1.0, 1.0, 1.5, 10_000.0]));
            let placement = Placement::Tier {
                name: dice.name(&[first, second, "emergency", TIER_APPLICATION, TIER_BASELINE]),
                priority: priority.expect("these are in range"),
            };
            (placement, Direction::ALL.to_vec())
        };
        let applied_to = |wanted: bool| match wanted {
            true if is_kubernetes => Box::from([self.applied_to(name)]),
            true => dice.several(1..=2, || self.applied_to(name)),
            false => Box::default(),
        };
        let per_rule = !is_kubernetes && dice.chance(30);
        let rules = (0..dice.below(6)).map(|index| RuleSpec {
            applied_to: applied_to(per_rule),
            ..self.rule(name, index, dice.pick(&directions))
        });
        let rules: Box<[_]> = rules.collect();
        let defective = rules.iter().any(|rule| {
            rule.defective
                || rule.peers.contains(&Peer::Defective)
                || rule.traffic.contains(&TrafficSpec::Defective)
        });
        PolicySpec {
            // Sometimes it is a new object of the same name.
            id: PolicyId::of(&format!("{name} {}", dice.chance(15))),
            generation: self.generation,
            placement,
            applied_to: applied_to(!per_rule),
            rules,
            defects: defective.then(defect).into_iter().collect(),
        }
    }

    fn rule(&self, policy: &PolicyName, index: usize, direction: Direction) -> RuleSpec {
        use Action::{Allow, Drop, Pass, Reject};
        let dice = &self.dice;
        let mut rule = RuleSpec {
            name: None,
            direction,
            action: Allow,
            log: None,
            applied_to: Box::default(),
            peers: dice.several(0..=3, || self.peer(policy)),
            traffic: dice.several(0..=2, || self.traffic(policy.kind)),
            defective: false,
        };
        if policy.kind == PolicyKind::Kubernetes {
            return rule;
        }
        rule.name = Some(format!("rule-{index}").into());
        rule.action = dice.pick(&[Allow, Allow, Allow, Drop, Reject, Reject, Pass, Pass]);
        rule.log = dice.maybe(30, || Log {
            label: dice.maybe(50, || "label".into()),
        });
        rule.defective = dice.chance(3);
        if direction == Direction::Egress && dice.chance(15) {
            rule.peers = dice.several(1..=2, || Peer::Service(self.service_name()));
            rule.traffic = Box::default();
        }
        rule
    }

    fn applied_to(&self, policy: &PolicyName) -> AppliedTo {
        match (policy.kind, self.dice.below(10)) {
            (PolicyKind::Cluster, 0) => AppliedTo::ServiceAccount(self.account()),
            (PolicyKind::Cluster | PolicyKind::Namespaced, 1..=3) => {
                AppliedTo::Group(self.group_name(policy))
            }
            _ => AppliedTo::Pods(self.pods(policy.namespace.as_deref())),
        }
    }

    fn peer(&self, policy: &PolicyName) -> Peer {
        let dice = &self.dice;
        let choices = match policy.kind {
            PolicyKind::Kubernetes => 12,
            PolicyKind::Namespaced => 23,
            PolicyKind::Cluster => 33,
        };
        match dice.below(choices) {
            0..=3 => Peer::Pods(self.pods(policy.namespace.as_deref())),
            4..=6 => Peer::Pods(self.pods(None)),
            7..=11 => Peer::Block(self.block()),
            12..=17 => Peer::Group(self.group_name(policy)),
            18 | 19 => Peer::ServiceAccount(self.account()),
            20 | 21 => Peer::Nodes(dice.selector()),
            22 => Peer::Defective,
            23..=27 => Peer::SameNamespace(dice.selector()),
            _ => Peer::SameLabels {
                keys: dice.several(1..=2, || dice.name(&KEYS)),
                pods: dice.selector(),
            },
        }
    }

    fn traffic(&self, kind: PolicyKind) -> TrafficSpec {
        let (dice, site) = (&self.dice, &self.site);
        let between = |a: u16, b: u16| {
            PortRange::new(a.min(b).into(), a.max(b).into()).expect("the ends are in order")
        };
        let port = || dice.pick(&site.ports);
        let source_port = || dice.port(site.source_ports.first()..=site.source_ports.last());
        let is_antrea = kind != PolicyKind::Kubernetes;
        let destination = match dice.below(if is_antrea { 30 } else { 24 }) {
            0..=6 => Port::Range(PortRange::one(port())),
            7..=12 => Port::Range(between(port(), port())),
            13..=15 => Port::Range(PortRange::ALL),
            16..=23 => Port::Named(dice.name(&PORT_NAMES)),
            24 => return TrafficSpec::Defective,
            _ => {
                let kind = dice.maybe(70, || dice.pick(&ICMP_TYPES));
                let code = kind.and(dice.maybe(50, || dice.pick(&ICMP_CODES)));
                return TrafficSpec::Traffic(Traffic::Icmp { kind, code });
            }
        };
        TrafficSpec::Traffic(Traffic::Ports {
            protocol: dice.protocol(),
            destination,
            source: match is_antrea && dice.chance(25) {
                true => between(source_port(), source_port()),
                false => PortRange::ALL,
            },
        })
    }

    pub(super) fn group(&self, namespace: Option<&str>, name: &str) -> Input {
        let dice = &self.dice;
        let spec = dice.maybe(90, || match dice.below(24) {
            0..=7 => GroupSpec::Pods(self.pods(namespace)),
            8 | 9 => GroupSpec::Pods(self.pods(None)),
            10 | 11 => GroupSpec::Nodes(dice.selector()),
            12..=14 => GroupSpec::Blocks(dice.several(1..=2, || self.block())),
            15..=17 => GroupSpec::Service(self.service_name()),
            18..=21 => GroupSpec::Children(dice.several(1..=2, || dice.name(&GROUPS))),
            22 => GroupSpec::Empty,
            _ => GroupSpec::Defective(defect()),
        });
        let name = GroupName {
            namespace: namespace.map(Into::into),
            name: name.into(),
        };
        Input::Group(name, spec)
    }

    fn group_name(&self, policy: &PolicyName) -> GroupName {
        GroupName {
            namespace: policy.namespace.clone(),
            name: self.dice.name(&GROUPS),
        }
    }

    fn service_name(&self) -> NamespacedName {
        service_name(self.dice.below(self.site.services.len().max(1)))
    }

    fn account(&self) -> NamespacedName {
        NamespacedName {
            namespace: self.dice.name(&NAMESPACES),
            name: self.dice.name(&ACCOUNTS),
        }
    }

    pub(super) fn pods(&self, namespace: Option<&str>) -> PodSelector {
        PodSelector {
            namespaces: match namespace {
                Some(name) => Namespaces::Named(name.into()),
                None => Namespaces::Matching(self.dice.selector()),
            },
            pods: self.dice.selector(),
        }
    }

    fn block(&self) -> Block {
        let cidr = self.prefix();
        let except = self.dice.several(0..=5, || self.prefix()).into_iter();
        let except = except.filter(|net| cidr.contains(net) && cidr != *net);
        Block {
            cidr,
            except: except.collect(),
        }
    }

    /// One that holds an address of the site.
    fn prefix(&self) -> IpNet {
        let pods = self.site.pods.iter().flat_map(|pod| pod.addresses.iter());
        let addresses = Vec::from_iter(pods.chain(self.site.outside.iter().copied()));
        let address = self.dice.pick(&addresses);
        let length = self.dice.pick(match address {
            IpAddr::V4(_) => &[0, 0, 16, 24, 31, 32],
            IpAddr::V6(_) => &[0, 0, 32, 64, 127, 128],
        });
        IpNet::new_assert(address, length).trunc()
    }
}

fn defect() -> Defect {
    Defect {
        field: "spec".into(),
        reason: "it was made to be defective".into(),
    }
}
