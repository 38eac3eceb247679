use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use prost::Message;
use seine_model::policy::*;
use seine_model::{Exit, Family, Frontend, Protocol};

use super::*;

fn groups(ids: &[u64]) -> Groups {
    ids.iter().copied().map(GroupId).collect()
}

fn addresses() -> DualStack<IpAddr> {
    let both = ["10.244.1.2", "fd5e:244:1::2"].into_iter();
    both.map(|text| text.parse::<IpAddr>().unwrap()).collect()
}

/// With every case of every enum.
fn view() -> View {
    let priority = 1.5.try_into().unwrap();
    let ranks = [
        (
            Rank::Tiered {
                tier: 50,
                priority,
                index: 3,
            },
            Action::Pass,
        ),
        (Rank::Kubernetes, Action::Allow),
        (Rank::Isolation, Action::Drop),
        (Rank::Baseline { priority, index: 1 }, Action::Reject),
    ];
    let ports = |destination, source| Traffic::Ports {
        protocol: Protocol::Sctp,
        destination,
        source,
    };
    let rules = ranks
        .into_iter()
        .zip(0..)
        .map(|((rank, action), n): (_, u64)| Rule {
            id: RuleId(n),
            name: (n > 0).then(|| "a \"rule\"\n".into()),
            direction: Direction::ALL[n as usize % 2],
            rank,
            action,
            log: (n > 0).then(|| Log {
                label: (n > 1).then(|| "label".into()),
            }),
            applied_to: groups(&[1, 2]),
            peers: match n {
                0 => Peers::Any,
                1 => Peers::In(groups(&[])),
                _ => Peers::In(groups(&[3, 4])),
            },
            traffic: Box::new([
                Traffic::Any,
                ports(Port::Named("http".into()), PortRange::ALL),
                ports(Port::Range(PortRange::ALL), PortRange::one(0)),
                Traffic::Icmp {
                    kind: Some(0),
                    code: None,
                },
            ]),
        });
    let rules = Vec::from_iter(rules);
    let kinds = [
        PolicyKind::Kubernetes,
        PolicyKind::Namespaced,
        PolicyKind::Cluster,
    ];
    let policies = kinds.into_iter().zip(1..).map(|(kind, n)| {
        let name = PolicyName {
            kind,
            namespace: (kind != PolicyKind::Cluster).then(|| "shop".into()),
            name: "web".into(),
        };
        let rules = rules.clone();
        (
            PolicyId(n),
            Arc::new(Policy {
                name,
                generation: 7,
                rules,
            }),
        )
    });
    let frontend = Frontend {
        address: "[fd5e:96::1]:53".parse().unwrap(),
        protocol: Protocol::Udp,
    };
    let members = [
        Member::Addresses("0.0.0.0/0".parse().unwrap()),
        Member::Addresses("fd5e:244:1::2/128".parse().unwrap()),
        Member::Endpoint(frontend),
        Member::Service(frontend),
    ];
    let pod = LocalPod {
        namespace: "shop".into(),
        name: "web-0".into(),
        addresses: addresses(),
        selection: Selection {
            groups: groups(&[1]),
            ports: Arc::new([NamedPort {
                name: "http".into(),
                protocol: Protocol::Tcp,
                number: 80,
            }]),
            exits: DualStack::default(),
        },
    };
    let leaving = |closed, address: &str| {
        let mut pod = pod.clone();
        let exits = [
            Exit::Closed(closed),
            Exit::Address(address.parse().unwrap()),
        ];
        pod.selection.exits = exits.into_iter().collect();
        pod
    };
    let pods = [
        (PodId(7), leaving(Family::V4, "2001:db8::1")),
        (PodId(8), leaving(Family::V6, "192.0.2.1")),
        (PodId(9), pod),
    ];
    View {
        restricted: true,
        policies: policies.collect(),
        members: members.map(|member| (member, groups(&[3]))).into(),
        pods: pods.into(),
    }
}

fn read(batch: wire::Batch) -> Result<Batch, Malformed> {
    wire::Batch::decode(&batch.encode_to_vec()[..])
        .unwrap()
        .try_into()
}

#[test]
fn snapshots_and_deltas_arrive_as_they_were_sent() {
    let (empty, full) = (View::default(), view());
    for (old, new) in [(&empty, &full), (&full, &empty)] {
        assert_eq!(read(new.into()), Ok(Batch::Snapshot(new.clone())));
        let delta = old.changes_to(new);
        assert_eq!(read((&delta).into()), Ok(Batch::Delta(delta.clone())));
        let mut changed = old.clone();
        changed.apply(delta);
        assert_eq!(changed, *new);
    }
}

#[test]
fn an_agents_messages_arrive_as_they_were_sent() {
    let attachments =
        Attachments::from([(PodId(1), addresses()), (PodId(2), DualStack::default())]);
    let realization = |failure| {
        Some(Realization {
            generation: 2,
            failure,
        })
    };
    let policies = [
        (PolicyId(1), None),
        (PolicyId(2), realization(None)),
        (PolicyId(3), realization(Some(String::new()))),
    ];
    for message in [
        FromAgent::Hello {
            node: "node1".into(),
            revision: REVISION,
            attachments: attachments.clone(),
        },
        FromAgent::Attachments(attachments),
        FromAgent::Report(Report {
            complete: true,
            policies: policies.into(),
        }),
    ] {
        assert_eq!(wire::AgentMessage::from(&message).try_into(), Ok(message));
    }
}

#[test]
fn a_rule_from_a_later_release_refuses_its_whole_batch() {
    let edits: [fn(&mut wire::Rule); 3] = [
        |rule| rule.action = 99,
        |rule| rule.stage = 99,
        |rule| rule.traffic[0].traffic = None,
    ];
    for edit in edits {
        let mut batch = wire::Batch::from(&view());
        edit(&mut batch.policies[1].rules[1]);
        assert!(read(batch).is_err());
    }
}

#[test]
fn an_exit_that_cannot_be_read_refuses_its_whole_batch() {
    use wire::exit::Exit::{Address, Closed};
    for exit in [
        None,
        Some(Closed(0)),
        Some(Closed(99)),
        Some(Address(vec![1; 5])),
    ] {
        let mut batch = wire::Batch::from(&view());
        batch.pods[0].exits[0].exit = exit;
        assert!(read(batch).is_err());
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damaged_bytes_are_refused_or_give_a_valid_view(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut bytes = wire::Batch::from(&view()).encode_to_vec();
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(Ok(Batch::Snapshot(view))) = wire::Batch::decode(&bytes[..]).map(Batch::try_from) {
            prop_assert_eq!(read((&view).into()), Ok(Batch::Snapshot(view)));
        }
    }
}

#[test]
fn an_agents_damaged_message_is_refused_or_reads_back() {
    let pod = PodId::of("shop", "web", "1");
    let hello = FromAgent::Hello {
        node: "node1".into(),
        attachments: [(pod, addresses())].into(),
        revision: REVISION,
    };
    let read = |bytes: &[u8]| FromAgent::try_from(wire::AgentMessage::decode(bytes).ok()?).ok();
    let write = |message: &FromAgent| wire::AgentMessage::from(message).encode_to_vec();
    for message in seine_damage::bytes(&write(&hello), 2000).filter_map(|it| read(&it)) {
        assert_eq!(read(&write(&message)), Some(message));
    }
}
