//! Which rules match one side of a connection.

use std::net::IpAddr;

use seine_model::policy::{Action, Direction, Log, PolicyName, Port, Rank, RuleId, Traffic};
use seine_model::{Frontend, Protocol};

use super::objects::Workload;
use super::{Cluster, Connection, Match};
use crate::{
    AppliedTo, Block, GroupSpec, ISOLATION_KEY, Peer, Placement, PolicySpec, RuleSpec, Selector,
    TIER_APPLICATION, TIER_BASELINE, TrafficSpec,
};

const ICMP: u8 = 1;
const ICMP_V6: u8 = 58;

pub fn matching(cluster: &Cluster, connection: &Connection, direction: Direction) -> Vec<Match> {
    let (subject, address) = match direction {
        Direction::Egress => (connection.from, connection.destination.ip()),
        Direction::Ingress => (connection.to, connection.source.ip()),
    };
    let Some(subject) = subject.and_then(|id| cluster.pod(id)) else {
        return Vec::new();
    };
    let side = Side {
        cluster,
        connection,
        direction,
        subject,
        address,
        owner: cluster.owner(address),
    };
    let policies = cluster.policies.iter();
    policies
        .flat_map(|(name, policy)| side.matches_in(name, policy))
        .collect()
}

struct Side<'a> {
    cluster: &'a Cluster,
    connection: &'a Connection,
    direction: Direction,
    /// The Pod whose rules are read.
    subject: Workload<'a>,
    /// The other end's address, and the Pod that it belongs to.
    address: IpAddr,
    owner: Option<Workload<'a>>,
}

impl Side<'_> {
    fn matches_in(&self, name: &PolicyName, policy: &PolicySpec) -> Vec<Match> {
        let mut matches = Vec::new();
        let mut kubernetes_log = None;
        if let Placement::Kubernetes { ingress, egress } = policy.placement {
            let isolates = match self.direction {
                Direction::Ingress => ingress,
                Direction::Egress => egress,
            };
            if !isolates {
                return matches;
            }
            let namespace = name.namespace.as_ref();
            let namespace = namespace.and_then(|name| self.cluster.namespaces.get(name));
            kubernetes_log = namespace.is_some_and(|n| n.logging).then(Log::default);
            if self.is_applied(&policy.applied_to) {
                matches.push(Match {
                    policy: name.clone(),
                    id: RuleId::of(policy.id, self.direction, ISOLATION_KEY),
                    name: None,
                    rank: Rank::Isolation,
                    action: Action::Drop,
                    log: kubernetes_log.clone(),
                });
            }
        }

        let rules = policy.rules.iter();
        for (rule, index) in rules.filter(|r| r.direction == self.direction).zip(0..) {
            if !self.is_applied(&policy.applied_to) && !self.is_applied(&rule.applied_to) {
                continue;
            }
            let (rank, tier_is_known) = self.rank(&policy.placement, index);
            let defective = rule.defective || !tier_is_known;
            let action = match (rank, rule.action) {
                (Rank::Kubernetes, _) => Action::Allow,
                (Rank::Baseline { .. }, Action::Pass) => Action::Drop,
                (_, Action::Pass) if defective || self.has_defective_part(rule) => Action::Drop,
                (_, action) => action,
            };
            let defects_match = action != Action::Allow;
            if (defects_match || !defective) && self.conditions_hold(rule, defects_match) {
                let key = rule.name.as_deref().map(str::to_owned);
                let key = key.unwrap_or_else(|| index.to_string());
                matches.push(Match {
                    policy: name.clone(),
                    id: RuleId::of(policy.id, self.direction, &key),
                    name: rule.name.clone(),
                    rank,
                    action,
                    log: match rank {
                        Rank::Kubernetes => kubernetes_log.clone(),
                        _ => rule.log.clone(),
                    },
                });
            }
        }
        matches
    }

    /// With whether the Tier exists.
    fn rank(&self, placement: &Placement, index: u32) -> (Rank, bool) {
        let Placement::Tier { name, priority } = placement else {
            return (Rank::Kubernetes, true);
        };
        let priority = *priority;
        if &**name == TIER_BASELINE {
            return (Rank::Baseline { priority, index }, true);
        }
        let found = self.cluster.tier(name);
        let tier = found.or(self.cluster.tier(TIER_APPLICATION));
        let rank = Rank::Tiered {
            tier: tier.expect("the application Tier always has a priority"),
            priority,
            index,
        };
        (rank, found.is_some())
    }

    fn is_applied(&self, applied_to: &[AppliedTo]) -> bool {
        self.cluster.applies(applied_to, self.subject)
    }

    fn has_defective_part(&self, rule: &RuleSpec) -> bool {
        rule.traffic.contains(&TrafficSpec::Defective)
            || rule.peers.iter().any(|peer| match peer {
                Peer::Group(group) => self.cluster.parts(group).is_none(),
                peer => *peer == Peer::Defective,
            })
    }

    fn conditions_hold(&self, rule: &RuleSpec, defects_match: bool) -> bool {
        let peers_match = |pods_only| {
            let matches = |peer| self.is_peer(peer, pods_only).unwrap_or(defects_match);
            rule.peers.is_empty() || rule.peers.iter().any(matches)
        };
        if rule.traffic.is_empty() {
            return peers_match(false);
        }
        rule.traffic.iter().any(|traffic| match traffic {
            TrafficSpec::Defective => defects_match && peers_match(false),
            TrafficSpec::Traffic(traffic) => {
                let is_named = matches!(
                    traffic,
                    Traffic::Ports {
                        destination: Port::Named(_),
                        ..
                    }
                );
                self.is_traffic(traffic)
                    && peers_match(is_named && self.direction == Direction::Egress)
            }
        })
    }

    /// `None` if it is defective. With `pods_only`, Nodes and Services are not peers.
    fn is_peer(&self, peer: &Peer, pods_only: bool) -> Option<bool> {
        let owner = self.owner;
        Some(match peer {
            Peer::Pods(selector) => owner.is_some_and(|owner| owner.is_selected_by(selector)),
            Peer::SameNamespace(pods) => owner.is_some_and(|owner| {
                owner.name.namespace == self.subject.name.namespace
                    && pods.matches(&owner.pod.labels)
            }),
            Peer::SameLabels { keys, pods } => owner.is_some_and(|owner| {
                let (ours, theirs) = (&self.subject.namespace.labels, &owner.namespace.labels);
                keys.iter()
                    .all(|key| ours.get(key).is_some() && ours.get(key) == theirs.get(key))
                    && pods.matches(&owner.pod.labels)
            }),
            Peer::ServiceAccount(account) => owner.is_some_and(|owner| owner.runs_as(account)),
            Peer::Nodes(selector) => !pods_only && self.is_node(selector),
            Peer::Block(block) => self.is_in(block),
            Peer::Group(group) => self.cluster.parts(group)?.iter().any(|part| match part {
                GroupSpec::Nodes(selector) => !pods_only && self.is_node(selector),
                GroupSpec::Blocks(blocks) => blocks.iter().any(|block| self.is_in(block)),
                part => owner.is_some_and(|owner| self.cluster.part_selects(part, owner)),
            }),
            Peer::Service(name) => {
                let dialled = Protocol::from_number(self.connection.protocol).map(|protocol| {
                    let address = self.connection.dialled;
                    Frontend { address, protocol }
                });
                let both = self.cluster.services.get(name).zip(dialled);
                !pods_only
                    && self.direction == Direction::Egress
                    && both.is_some_and(|(service, dialled)| service.frontends.contains(&dialled))
            }
            Peer::Defective => return None,
        })
    }

    fn is_node(&self, selector: &Selector) -> bool {
        self.cluster.nodes.values().any(|node| {
            let is_gateway = node.pod_cidrs.iter().any(|c| c.gateway() == self.address);
            selector.matches(&node.labels) && (is_gateway || node.addresses.contains(&self.address))
        })
    }

    fn is_in(&self, block: &Block) -> bool {
        block.cidr.contains(&self.address)
            && !block.except.iter().any(|net| net.contains(&self.address))
    }

    fn is_traffic(&self, traffic: &Traffic) -> bool {
        let connection = self.connection;
        match traffic {
            Traffic::Any => true,
            Traffic::Ports {
                protocol,
                destination,
                source,
            } => {
                let port = connection.destination.port();
                let receiver = match self.direction {
                    Direction::Ingress => Some(self.subject),
                    Direction::Egress => self.owner,
                };
                let is_destination = match destination {
                    Port::Range(range) => range.contains(port),
                    Port::Named(name) => receiver.is_some_and(|receiver| {
                        let mut ports = receiver.pod.ports.iter();
                        ports
                            .any(|p| p.name == *name && p.protocol == *protocol && p.number == port)
                    }),
                };
                protocol.number() == connection.protocol
                    && source.contains(connection.source.port())
                    && is_destination
            }
            Traffic::Icmp { kind, code } => {
                let icmp = if self.address.is_ipv4() {
                    ICMP
                } else {
                    ICMP_V6
                };
                connection.protocol == icmp
                    && kind.is_none_or(|kind| kind == connection.icmp_type)
                    && code.is_none_or(|code| code == connection.icmp_code)
            }
        }
    }
}
