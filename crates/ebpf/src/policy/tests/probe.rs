//! One end of a connection, and its verdict by a plain scan of the rows.

use std::net::{IpAddr, SocketAddr};

use seine_model::policy::{
    Action, Direction, Member, Peers, PolicyRows, Port, Rank, Rule, RuleId, Selection, Subject,
    Traffic,
};
use seine_model::{Frontend, PodLink};

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub link: PodLink,
    pub direction: Direction,
    pub peer: IpAddr,
    pub dialled: SocketAddr,
    pub protocol: u8,
    /// Or ICMP's type.
    pub port: u16,
    /// Or ICMP's code.
    pub source_port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decided {
    Isolated,
    By {
        tiered: Option<Met>,
        later: Option<Met>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Met {
    pub rule: RuleId,
    pub action: Action,
    pub log: bool,
}

impl Probe {
    pub fn is_icmp(&self) -> bool {
        self.protocol == if self.peer.is_ipv4() { 1 } else { 58 }
    }

    pub fn scan(&self, rows: &PolicyRows) -> Decided {
        let Some(Subject::Selected(selection)) = rows.subjects.get(&self.link) else {
            return Decided::Isolated;
        };
        let rules = rows.policies.values().flat_map(|policy| &policy.rules);
        let matching = rules.filter(|rule| {
            rule.direction == self.direction
                && selection.is_subject_to(rule)
                && rule.traffic.iter().any(|it| self.carries(it, selection))
                && self.has_peer(&rule.peers, rows)
        });
        let (tiered, later): (Vec<_>, Vec<_>) =
            matching.partition(|rule| matches!(rule.rank, Rank::Tiered { .. }));
        let first = |rules: Vec<&Rule>| {
            let rule = rules.into_iter().min_by_key(|rule| rule.order())?;
            Some(Met {
                rule: rule.id,
                action: rule.action,
                log: rule.log.is_some(),
            })
        };
        Decided::By {
            tiered: first(tiered),
            later: first(later),
        }
    }

    fn has_peer(&self, peers: &Peers, rows: &PolicyRows) -> bool {
        let Peers::In(wanted) = peers else {
            return true;
        };
        let goes_to = |frontend: &Frontend, address| {
            self.direction == Direction::Egress
                && frontend.protocol.number() == self.protocol
                && frontend.address == address
        };
        rows.members.iter().any(|(member, groups)| {
            groups.overlaps(wanted)
                && match member {
                    Member::Addresses(net) => net.contains(&self.peer),
                    Member::Endpoint(it) => goes_to(it, SocketAddr::new(self.peer, self.port)),
                    Member::Service(it) => goes_to(it, self.dialled),
                }
        })
    }

    fn carries(&self, traffic: &Traffic, selection: &Selection) -> bool {
        match traffic {
            Traffic::Any => true,
            Traffic::Ports {
                protocol,
                destination,
                source,
            } => {
                protocol.number() == self.protocol
                    && source.contains(self.source_port)
                    && match destination {
                        Port::Range(range) => range.contains(self.port),
                        Port::Named(name) => selection.ports.iter().any(|it| {
                            (&it.name, it.protocol, it.number) == (name, *protocol, self.port)
                        }),
                    }
            }
            Traffic::Icmp { kind, code } => {
                self.is_icmp()
                    && kind.is_none_or(|kind| self.port == kind.into())
                    && code.is_none_or(|code| self.source_port == code.into())
            }
        }
    }
}
