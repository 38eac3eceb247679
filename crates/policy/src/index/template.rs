//! A written rule without its Pods and peers, and the rules that it makes once it is given them.

use std::collections::{BTreeMap, BTreeSet};

use seine_model::policy::{
    Action, Direction, GroupId, Groups, Log, Peers, Port, PortRange, Rank, Rule, RuleId, Traffic,
};

use super::definition::{Definition, PodSet, PortName};
use crate::Name;

#[derive(Debug)]
pub struct Template {
    pub id: RuleId,
    pub name: Option<Name>,
    pub direction: Direction,
    pub rank: Rank,
    pub action: Action,
    pub log: Option<Log>,
    pub traffic: Vec<Traffic>,
}

/// Rules, and the definitions of the groups that they use.
#[derive(Default)]
pub struct Output {
    pub rules: Vec<Rule>,
    pub groups: BTreeMap<GroupId, Definition>,
}

impl Output {
    pub fn define(&mut self, definitions: impl IntoIterator<Item = Definition>) -> Groups {
        let ids = definitions.into_iter().map(|definition| {
            let id = definition.id();
            self.groups.insert(id, definition);
            id
        });
        ids.collect()
    }
}

impl Template {
    /// `None` is any peer. A rule that could match nothing is left out.
    pub fn expand(&self, applied_to: &Groups, peers: Option<&[Definition]>, output: &mut Output) {
        if applied_to.is_empty() || peers.is_some_and(<[_]>::is_empty) {
            return;
        }
        let mut plain = Vec::new();
        let mut named: BTreeMap<PortRange, BTreeSet<PortName>> = BTreeMap::new();
        for traffic in &self.traffic {
            match traffic {
                Traffic::Ports {
                    protocol,
                    destination: Port::Named(name),
                    source,
                } if self.direction == Direction::Egress => {
                    named.entry(*source).or_default().insert(PortName {
                        name: name.clone(),
                        protocol: *protocol,
                    });
                }
                traffic => plain.push(traffic.clone()),
            }
        }

        if !plain.is_empty() {
            let groups = peers.map(|peers| output.define(peers.iter().cloned()));
            let peers = groups.map_or(Peers::Any, Peers::In);
            output
                .rules
                .push(self.rule(applied_to, peers, plain.into()));
        }
        // An endpoint has its protocol and port in it, so only source ports need rules apart.
        for (source, ports) in named {
            let every_pod = [Definition::Pods(PodSet::default())];
            let peers = peers.unwrap_or(&every_pod).iter();
            let groups = peers.flat_map(|peer| ports.iter().filter_map(|port| port_of(peer, port)));
            let groups = output.define(groups);
            let protocols = BTreeSet::from_iter(ports.iter().map(|port| port.protocol));
            let traffic = protocols.into_iter().map(|protocol| Traffic::Ports {
                protocol,
                destination: Port::Range(PortRange::ALL),
                source,
            });
            if !groups.is_empty() {
                let rule = self.rule(applied_to, Peers::In(groups), traffic.collect());
                output.rules.push(rule);
            }
        }
    }

    fn rule(&self, applied_to: &Groups, peers: Peers, traffic: Box<[Traffic]>) -> Rule {
        Rule {
            id: self.id,
            name: self.name.clone(),
            direction: self.direction,
            rank: self.rank,
            action: self.action,
            log: self.log.clone(),
            applied_to: applied_to.clone(),
            peers,
            traffic,
        }
    }
}

fn port_of(peer: &Definition, port: &PortName) -> Option<Definition> {
    match peer {
        Definition::Pods(pods) => Some(Definition::PortOfPods(pods.clone().into(), port.clone())),
        Definition::Blocks(nets) => Some(Definition::PortInBlocks(nets.clone(), port.clone())),
        _ => None,
    }
}
