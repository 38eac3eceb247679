//! The policy tables, and the flows of one rule.
//!
//! A rule is a conjunction of its subjects, its peers and its traffic, so its flows are their sum.
//! It has a priority to itself, which is also the conjunction's id. No flow serves two rules.

use std::iter;

use seine_model::policy::{
    self, Direction, Member, Peers, Port, PortRange, Rank, Rule, Selection, Traffic,
};
use seine_model::{Family, Frontend, Protocol};

use super::numbers::Number;
use crate::openflow::{Action, Bits, Field, Flow, Match, Table, is, on};
use crate::pipeline::{Verdict, reg, table};

/// Subroutine: sets [`reg::CLIENT_PORT`], while a rule names source ports.
pub const LOAD_PORT: Table = Table(83);
/// Subroutine: logs for the rules that ask for it.
const LOGGED: Table = Table(97);

/// Only a Drop or a Reject that matches through `toServices` is looked for.
const BY_NAME: Bits = reg::POLICY_SCRATCH.bits(0, 1);

struct Tables {
    judge: Table,
    /// The rules in Tiers.
    tiered: Table,
    /// Kubernetes policies and the baseline.
    later: Table,
    rules: reg::Rules,
}

const fn tables(direction: Direction) -> Tables {
    match direction {
        Direction::Egress => Tables {
            judge: table::JUDGE_EGRESS,
            tiered: Table(84),
            later: Table(85),
            rules: reg::EGRESS_RULES,
        },
        Direction::Ingress => Tables {
            judge: table::JUDGE_INGRESS,
            tiered: Table(86),
            later: Table(87),
            rules: reg::INGRESS_RULES,
        },
    }
}

/// In such a table, the flows of one priority are one rule's.
pub fn holds_rules(table: Table) -> bool {
    let mut both = Direction::ALL.into_iter().map(tables);
    both.any(|it| [it.tiered, it.later].contains(&table))
}

/// The flows that depend on no row. They are written with the Node's.
pub fn fixed() -> Vec<Flow> {
    let ask = [
        Action::set(BY_NAME, true),
        tables(Direction::Egress).tiered.call(),
        Action::set(BY_NAME, false),
    ];
    let mut flows = vec![table::DENIED_BY_NAME.flow(0, Match::any(), ask)];
    for Tables { tiered, later, .. } in Direction::ALL.map(tables) {
        let allow = Action::set(reg::VERDICT, Verdict::Allow);
        flows.extend([
            tiered.flow(0, Match::any(), [later.call()]),
            later.flow(0, is(BY_NAME, false), [allow]),
        ]);
    }
    flows
}

/// Without this, a subject is isolated in that direction.
pub fn admit(subject: u128, direction: Direction) -> Flow {
    let Tables { judge, tiered, .. } = tables(direction);
    let ask = [LOAD_PORT.call(), tiered.call()];
    judge.flow(100, is(reg::SUBJECT, subject), ask)
}

/// The flows whose counts are a rule's connections and its packets.
pub fn counters(number: Number) -> [Flow; 2] {
    let ours = || is(reg::RULE, number);
    [
        table::OPENED.flow(100, ours(), [LOGGED.call()]),
        table::CARRIED.flow(100, ours(), []),
    ]
}

pub fn logger(number: Number) -> Flow {
    LOGGED.flow(100, is(reg::RULE, number), [table::LOG.call()])
}

/// A rule, with all that its flows need to know of the others.
#[derive(Clone, Copy)]
pub struct Placed<'a> {
    pub rule: &'a Rule,
    pub priority: u16,
    pub number: Number,
}

impl Placed<'_> {
    /// Those that depend on no member and no subject.
    pub fn core(self) -> Vec<Flow> {
        let mut flows = Vec::new();
        if self.clauses() > 1 {
            let met = |by_name: bool| is(Field::ConjunctionId, self.priority).is(BY_NAME, by_name);
            flows.push(self.flow(met(false), self.decide()));
            if self.denies_by_name() {
                flows.push(self.flow(met(true), [Action::set(reg::DENIED_BY_NAME, true)]));
            }
        }
        for traffic in limited_traffic(self.rule) {
            flows.extend(of_traffic(traffic, None).map(|it| self.clause(self.clauses(), it)));
            if let Traffic::Ports {
                protocol, source, ..
            } = traffic
                && *source != PortRange::ALL
            {
                flows.extend(
                    Family::ALL
                        .into_iter()
                        .flat_map(|it| load_port(it, *protocol)),
                );
            }
        }
        flows
    }

    pub fn of_subject(self, subject: u128, selection: &Selection) -> Vec<Flow> {
        let ours = || is(reg::SUBJECT, subject);
        let applies = match self.denies_by_name() {
            true => ours(),
            false => ours().is(BY_NAME, false),
        };
        let applies = match self.clauses() {
            1 => self.flow(applies, self.decide()),
            _ => self.clause(1, applies),
        };
        let named = limited_traffic(self.rule).flat_map(|it| of_traffic(it, Some(selection)));
        let named = named.map(|port| self.clause(self.clauses(), port.and(ours())));
        iter::once(applies).chain(named).collect()
    }

    pub fn of_member(self, member: Member) -> Option<Flow> {
        let frontend = |it: Frontend, address, port| {
            let protocol = is(reg::PROTOCOL, it.protocol.number());
            (protocol.at(address, it.address.ip())).is(port, it.address.port())
        };
        let by_address = || is(BY_NAME, false);
        let peer = match (self.rule.direction, member) {
            (Direction::Ingress, Member::Addresses(net)) => Match::any().within(reg::ADDRESS, net),
            (Direction::Ingress, _) => return None,
            (Direction::Egress, Member::Addresses(net)) => by_address().within(reg::SERVER, net),
            (Direction::Egress, Member::Endpoint(it)) => {
                by_address().and(frontend(it, reg::SERVER, reg::SERVER_PORT))
            }
            (Direction::Egress, Member::Service(it)) => {
                frontend(it, reg::ADDRESS, reg::DIALLED_PORT)
            }
        };
        Some(self.clause(2, peer))
    }

    fn has_peers(self) -> bool {
        matches!(self.rule.peers, Peers::In(_))
    }

    fn clauses(self) -> u8 {
        1 + u8::from(self.has_peers()) + u8::from(!self.rule.traffic.contains(&Traffic::Any))
    }

    fn denies_by_name(self) -> bool {
        let denies = matches!(
            self.rule.action,
            policy::Action::Drop | policy::Action::Reject
        );
        denies && self.has_peers() && self.rule.direction == Direction::Egress
    }

    fn clause(self, clause: u8, matches: Match) -> Flow {
        let (id, of) = (self.priority.into(), self.clauses());
        self.flow(matches, [Action::Conjunction { id, clause, of }])
    }

    fn flow(self, matches: Match, actions: impl IntoIterator<Item = Action>) -> Flow {
        let tables = tables(self.rule.direction);
        let table = match self.rule.rank {
            Rank::Tiered { .. } => tables.tiered,
            _ => tables.later,
        };
        table.flow(self.priority, matches, actions)
    }

    fn decide(self) -> Vec<Action> {
        let Tables { later, rules, .. } = tables(self.rule.direction);
        let verdict = match (self.rule.action, self.rule.rank) {
            (policy::Action::Pass, Rank::Tiered { .. }) => {
                return vec![Action::set(rules.passed, self.number), later.call()];
            }
            (policy::Action::Allow | policy::Action::Pass, _) => Verdict::Allow,
            (policy::Action::Drop, _) => Verdict::Drop,
            (policy::Action::Reject, _) => Verdict::Reject,
        };
        vec![
            Action::set(rules.decided, self.number),
            Action::set(reg::VERDICT, verdict),
        ]
    }
}

/// The flows that a rule takes for its traffic. A named port is taken to be one port of one Pod.
pub fn traffic_cost(rule: &Rule) -> usize {
    let cost = |traffic: &Traffic| match traffic {
        Traffic::Ports {
            destination,
            source,
            ..
        } => match destination {
            Port::Range(range) => range.prefixes().count() * source.prefixes().count(),
            Port::Named(_) => source.prefixes().count(),
        },
        _ => Family::ALL.len(),
    };
    limited_traffic(rule).map(cost).sum()
}

fn limited_traffic(rule: &Rule) -> impl Iterator<Item = &Traffic> {
    let is_limited = !rule.traffic.contains(&Traffic::Any);
    rule.traffic.iter().filter(move |_| is_limited)
}

/// With a selection its named ports, and without one all else.
fn of_traffic(traffic: &Traffic, selection: Option<&Selection>) -> impl Iterator<Item = Match> {
    let ports = |protocol: Protocol, destination: PortRange, source: PortRange| {
        destination.prefixes().flat_map(move |to| {
            source.prefixes().map(move |from| {
                is(reg::PROTOCOL, protocol.number())
                    .masked(reg::SERVER_PORT, to.first, to.mask)
                    .masked(reg::CLIENT_PORT, from.first, from.mask)
            })
        })
    };
    let mut matches = Vec::new();
    match (traffic, selection) {
        (
            Traffic::Ports {
                protocol,
                destination,
                source,
            },
            _,
        ) => match (destination, selection) {
            (Port::Range(range), None) => matches.extend(ports(*protocol, *range, *source)),
            (Port::Named(name), Some(selection)) => {
                let named = selection.ports.iter();
                for port in named.filter(|it| it.name == *name && it.protocol == *protocol) {
                    matches.extend(ports(*protocol, PortRange::one(port.number), *source));
                }
            }
            _ => {}
        },
        (Traffic::Icmp { kind, code }, None) => matches.extend(Family::ALL.map(|family| {
            let byte = |offset, value: Option<u8>| {
                value.map_or(Match::any(), |it| is(reg::SERVER_PORT.bits(offset, 8), it))
            };
            let icmp = Match::ip(family).is(reg::PROTOCOL, Match::icmp_number(family));
            icmp.and(byte(8, *kind)).and(byte(0, *code))
        })),
        _ => {}
    }
    matches.into_iter()
}

fn load_port(family: Family, protocol: Protocol) -> [Flow; 2] {
    let load = |priority, matches, from| {
        LOAD_PORT.flow(priority, matches, [Action::copy(from, reg::CLIENT_PORT)])
    };
    let fresh = || Match::transport(family, protocol).and(on(reg::FRESH));
    let known = Match::ip(family).tracked();
    [
        load(200, fresh(), Field::SourcePort(protocol)),
        load(
            100,
            known.is(reg::PROTOCOL, protocol.number()),
            Field::CtSourcePort,
        ),
    ]
}
