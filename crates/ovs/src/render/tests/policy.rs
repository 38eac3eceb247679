use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use seine_model::policy::{
    Action, Direction, GroupId, Groups, Log, Member, NamedPort, Peers, Policy, PolicyId,
    PolicyKind, PolicyName, Port, PortRange, Rank, Rule, RuleId, Selection, Subject, Traffic,
};
use seine_model::{DesiredState, Exit, Frontend, Kind, Protocol, RowKey, Update};

use super::agent::Agent;
use super::{link, parse, render_all};
use crate::DatapathType;
use crate::render::forwarding::EXITS;
use crate::render::{Owner, Topic};

fn group(number: u64) -> Groups {
    Groups::from_iter([GroupId(number)])
}

fn ports(destination: Port, source: PortRange) -> Traffic {
    Traffic::Ports {
        protocol: Protocol::Tcp,
        destination,
        source,
    }
}

/// It drops what group 2 sends to group 1.
fn rule(priority: u16, port_count: u16) -> Rule {
    let port = |nth: u16| ports(Port::Range(PortRange::one(1001 + 2 * nth)), PortRange::ALL);
    Rule {
        id: RuleId(priority.into()),
        name: None,
        direction: Direction::Ingress,
        rank: Rank::Tiered {
            tier: 250,
            priority: f64::from(priority).try_into().unwrap(),
            index: 0,
        },
        action: Action::Drop,
        log: None,
        applied_to: group(1),
        peers: Peers::In(group(2)),
        traffic: (0..port_count).map(port).collect(),
    }
}

fn policy(id: u64, rules: Vec<Rule>) -> Update {
    let name = PolicyName {
        kind: PolicyKind::Cluster,
        namespace: None,
        name: "policy".into(),
    };
    let policy = Policy {
        name,
        generation: 1,
        rules,
    };
    Update::Policy(PolicyId(id), Some(Arc::new(policy)))
}

fn peer(number: u8, groups: Option<Groups>) -> Update {
    let address = IpAddr::from(Ipv4Addr::new(10, 244, 2, number));
    Update::Member(Member::Addresses(address.into()), groups)
}

fn subject(number: u16, groups: Groups) -> Update {
    let selection = Selection {
        groups,
        ..Selection::default()
    };
    Update::Subject(link(number), Some(Subject::Selected(selection)))
}

#[test]
fn the_flows_of_each_kind_of_rule() {
    let range = PortRange::new(8000, 8011).unwrap();
    let service = Frontend {
        address: parse("10.96.0.1:80"),
        protocol: Protocol::Tcp,
    };
    let icmp = Traffic::Icmp {
        kind: Some(8),
        code: None,
    };
    let rules = vec![
        Rule {
            action: Action::Pass,
            traffic: [ports(Port::Range(range), PortRange::one(53)), icmp].into(),
            ..rule(1, 0)
        },
        Rule {
            direction: Direction::Egress,
            action: Action::Reject,
            log: Some(Log::default()),
            traffic: [Traffic::Any].into(),
            ..rule(2, 0)
        },
        Rule {
            rank: Rank::Kubernetes,
            action: Action::Allow,
            traffic: [ports(Port::Named("web".into()), PortRange::ALL)].into(),
            ..rule(3, 0)
        },
        Rule {
            rank: Rank::Isolation,
            peers: Peers::Any,
            traffic: [Traffic::Any].into(),
            ..rule(4, 0)
        },
    ];
    let web = NamedPort {
        name: "web".into(),
        protocol: Protocol::Tcp,
        number: 8080,
    };
    let selection = Selection {
        groups: group(1),
        ports: [web].into(),
        exits: [Exit::Address(parse("198.18.0.200"))].into_iter().collect(),
    };
    let mut state = DesiredState::default();
    for update in [
        policy(1, rules),
        peer(2, Some(group(2))),
        Update::Member(Member::Service(service), Some(group(2))),
        Update::Subject(link(1), Some(Subject::Selected(selection))),
    ] {
        state.update(update);
    }
    let text = render_all(&state, DatapathType::System, &[Kind::Policy]);
    insta::assert_snapshot!("policy", text);
}

#[test]
fn a_rule_takes_the_sum_of_its_peers_pods_and_ports() {
    let mut agent = Agent::new(Kind::Policy, 1000);
    agent.apply((0..50).map(|it| peer(it, Some(group(2)))));
    agent.apply((0..20).map(|it| subject(it, group(1))));
    let before = agent.flows().len();
    agent.apply([policy(1, vec![rule(1, 10)])]);
    // Two decide and two count.
    assert!((50 + 20 + 10..=50 + 20 + 10 + 4).contains(&(agent.flows().len() - before)));
}

#[test]
fn a_new_priority_changes_no_other_flow() {
    let mut agent = Agent::new(Kind::Policy, 10_000);
    agent.apply([peer(1, Some(group(2))), subject(1, group(1))]);
    agent.apply([policy(0, (1..100).map(|it| rule(10 * it, 1)).collect())]);
    for priority in [1, 505, 506, 504, 5000] {
        let before = agent.flows();
        agent.apply([policy(priority.into(), vec![rule(priority, 1)])]);
        assert!(agent.flows().is_superset(&before), "{priority}");
    }
}

#[test]
fn a_policy_that_outgrows_the_limit_isolates_its_own_pods_until_it_shrinks() {
    let mut agent = Agent::new(Kind::Policy, 64);
    let bystander = Rule {
        applied_to: group(3),
        ..rule(9, 2)
    };
    agent.apply([subject(1, group(1)), subject(2, group(3))]);
    assert_eq!(
        agent.apply([policy(1, vec![rule(1, 2)]), policy(2, vec![bystander])]),
        []
    );
    let before = agent.flows().len();
    let refused = [RowKey::Subject(link(1))];
    assert_eq!(agent.apply([policy(1, vec![rule(1, 100)])]), refused);
    assert_eq!(agent.apply([peer(1, None)]), refused);
    assert!(agent.flows().len() < before);
    assert_eq!(agent.apply([policy(1, vec![rule(1, 2)])]), []);
    assert_eq!(agent.flows().len(), before);
}

#[test]
fn an_isolated_pod_keeps_its_exit_and_has_none_if_that_is_forgotten() {
    let exits = |agent: &Agent| {
        let flows = agent.flows().into_iter();
        Vec::from_iter(flows.filter(|flow| flow.table == EXITS))
    };
    let selection = Selection {
        exits: [Exit::Address(parse("198.18.0.200"))].into_iter().collect(),
        ..Selection::default()
    };
    let mut agent = Agent::new(Kind::Policy, 1000);
    agent.apply([Update::Subject(link(1), Some(Subject::Selected(selection)))]);
    let [to_egress_ip, _to_gateway] = exits(&agent).try_into().unwrap();
    assert!(to_egress_ip.to_string().contains("198.18.0.200"));

    agent.apply([Update::Subject(link(1), Some(Subject::Isolated))]);
    assert_eq!(exits(&agent.successor()), [to_egress_ip]);
    agent.parts.clear();
    assert_eq!(exits(&agent.successor()), []);
}

#[test]
fn any_changes_end_in_what_a_new_agent_would_write() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut agent = Agent::new(Kind::Policy, [40, 1000][seed as usize % 2]);
        agent.render(None);
        for _ in 0..40 {
            let groups = |random: &mut fastrand::Rng| {
                Groups::from_iter((0..random.u8(..3)).map(|_| GroupId(random.u64(..4))))
            };
            let id = random.u8(..4);
            agent.apply([match random.u8(..7) {
                0 => peer(id, None),
                1 => peer(id, Some(groups(&mut random))),
                2 => Update::Subject(link(id.into()), random.bool().then_some(Subject::Isolated)),
                3 => subject(id.into(), groups(&mut random)),
                4 => Update::Policy(PolicyId(id.into()), None),
                _ => {
                    let rules = (0..random.u8(..4)).map(|_| Rule {
                        direction: random.choice(Direction::ALL).unwrap(),
                        applied_to: groups(&mut random),
                        peers: Peers::In(groups(&mut random)),
                        log: random.bool().then(Log::default),
                        ..rule(random.u16(1..9), random.u16(..5))
                    });
                    policy(id.into(), rules.collect())
                }
            }]);
            let successor = agent.successor();
            assert_eq!(successor.parts, agent.parts, "seed {seed}");
            let [new, old] = [&successor, &agent].map(|it| it.renderers.policy.flows_taken());
            assert_eq!(new, old, "seed {seed}");
        }
    }
}

#[test]
fn stored_memos_give_a_rule_its_priority_and_its_number() {
    let stored: [(u128, &[u8]); 2] = [
        (1 << 120 | 0xbba6_bb5e_d9bd_7ef9, &[0x12, 0x34]),
        (2 << 120 | 5, &[0, 0, 0, 77]),
    ];
    let stored = stored.map(|(number, memo)| (Owner::Piece(Topic::Policy, number), memo));
    let mut agent = Agent::new(Kind::Policy, 1000);
    for (owner, memo) in stored {
        agent.renderers.adopt(owner, memo);
    }
    agent.apply([policy(1, vec![rule(5, 1)])]);
    for (owner, memo) in stored {
        assert_eq!(agent.parts[&owner].memo, memo);
    }
}
