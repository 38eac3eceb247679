//! Judges a connection as a datapath must: by a view's rules and members alone.

use seine_model::policy::{
    Action, Direction, Member, Peers, Port, Rank, Rule, Selection, Traffic, View,
};
use seine_model::{Frontend, Protocol};
use seine_policy::reference::{Connection, Judgement, Match, Verdict};

pub fn judge<'a>(views: impl Iterator<Item = &'a View> + Clone, c: &Connection) -> Judgement {
    let side = |pod: Option<_>, direction| {
        let mut views = views.clone();
        let found = views.find_map(|view| Some((view, view.pods.get(&pod?)?)));
        let verdict = found.map(|(view, pod)| verdict(view, &pod.selection, direction, c));
        verdict.unwrap_or_default()
    };
    Judgement {
        egress: side(c.from, Direction::Egress),
        ingress: side(c.to, Direction::Ingress),
    }
}

fn verdict(view: &View, pod: &Selection, direction: Direction, c: &Connection) -> Verdict {
    let policies = view.policies.values();
    let rules = policies.flat_map(|policy| policy.rules.iter().map(move |rule| (policy, rule)));
    let matching = rules.filter(|(_, rule)| {
        rule.direction == direction
            && pod.is_subject_to(rule)
            && is_peer(view, rule, c)
            && rule
                .traffic
                .iter()
                .any(|t| is_traffic(t, pod, direction, c))
    });
    let matching = Vec::from_iter(matching);
    let first = |skip_tiers: bool| {
        let rules = matching.iter();
        let rules = rules.filter(|(_, r)| !(skip_tiers && matches!(r.rank, Rank::Tiered { .. })));
        let (policy, rule) = rules.min_by_key(|(_, rule)| rule.order())?;
        Some(Match {
            policy: policy.name.clone(),
            id: rule.id,
            name: rule.name.clone(),
            rank: rule.rank,
            action: rule.action,
            log: rule.log.clone(),
        })
    };
    let passed = first(false).filter(|rule| rule.action == Action::Pass);
    Verdict {
        decided: first(passed.is_some()),
        passed,
    }
}

fn is_peer(view: &View, rule: &Rule, c: &Connection) -> bool {
    let Peers::In(peers) = &rule.peers else {
        return true;
    };
    let frontend =
        |address| Protocol::from_number(c.protocol).map(|protocol| Frontend { address, protocol });
    let mut members = view.members.iter();
    members.any(|(member, groups)| {
        groups.overlaps(peers)
            && match (rule.direction, member) {
                (Direction::Ingress, Member::Addresses(net)) => net.contains(&c.source.ip()),
                (Direction::Ingress, _) => panic!("{member} is a peer of an ingress rule"),
                (_, Member::Addresses(net)) => net.contains(&c.destination.ip()),
                (_, Member::Endpoint(endpoint)) => frontend(c.destination) == Some(*endpoint),
                (_, Member::Service(service)) => frontend(c.dialled) == Some(*service),
            }
    })
}

fn is_traffic(traffic: &Traffic, pod: &Selection, direction: Direction, c: &Connection) -> bool {
    match traffic {
        Traffic::Any => true,
        Traffic::Icmp { kind, code } => {
            c.protocol == if c.source.is_ipv4() { 1 } else { 58 }
                && kind.unwrap_or(c.icmp_type) == c.icmp_type
                && code.unwrap_or(c.icmp_code) == c.icmp_code
        }
        Traffic::Ports {
            protocol,
            destination,
            source,
        } => {
            let port = c.destination.port();
            let is_port = match destination {
                Port::Range(range) => range.contains(port),
                Port::Named(name) => {
                    assert_eq!(
                        direction,
                        Direction::Ingress,
                        "a Node cannot resolve {name}"
                    );
                    let mut ports = pod.ports.iter();
                    ports.any(|p| (&p.name, p.protocol, p.number) == (name, *protocol, port))
                }
            };
            is_port && protocol.number() == c.protocol && source.contains(c.source.port())
        }
    }
}
