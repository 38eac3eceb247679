//! What agents get from the hub, over real gRPC.
#![allow(clippy::unwrap_used)]

mod rig;

use std::net::IpAddr;

use futures::future::join_all;
use seine_api::crd::Phase;
use seine_api::protocol::{Attachments, FromAgent, Realization, Report, wire};
use seine_controller::distribution::Update;
use seine_controller::status::{Status, Stored, Subject};
use seine_model::policy::{
    Action, Direction, PodId, PolicyId, PolicyKind, PolicyName, Priority, View,
};
use seine_policy::{
    AppliedTo, Input, Namespace, NamespacedName, Namespaces, Node, Placement, Pod, PodSelector,
    PolicySpec, RuleSpec, Selector, TIER_APPLICATION,
};
use tonic::Code;

use crate::rig::{Rig, hello};

const POLICY: PolicyId = PolicyId(1);

/// Node `nN` has one Pod, whose id is N.
fn cluster(nodes: u64) -> Vec<Input> {
    let node = |number: u64| {
        let cidr = format!("10.{}.{}.0/24", number / 256, number % 256);
        let node = Node {
            pod_cidrs: [cidr.parse().unwrap()].into_iter().collect(),
            ..Node::default()
        };
        let name = format!("n{number}");
        [pod(number, &name), Input::Node(name.into(), Some(node))]
    };
    let namespace = Input::Namespace("shop".into(), Some(Namespace::default()));
    (1..=nodes).flat_map(node).chain([namespace]).collect()
}

fn pod(id: u64, node: &str) -> Input {
    let name = NamespacedName {
        namespace: "shop".into(),
        name: format!("pod{id}").into(),
    };
    let pod = Pod {
        id: PodId(id),
        node: node.into(),
        labels: Default::default(),
        service_account: "default".into(),
        addresses: Default::default(),
        ports: [].into(),
        terminating: false,
        created: 0,
    };
    Input::Pod(name, Some(pod))
}

fn policy_name() -> PolicyName {
    PolicyName {
        kind: PolicyKind::Cluster,
        namespace: None,
        name: "deny".into(),
    }
}

fn policy(generation: i64, rule: &str) -> Input {
    let rule = RuleSpec {
        name: Some(rule.into()),
        direction: Direction::Ingress,
        action: Action::Drop,
        log: None,
        applied_to: [].into(),
        peers: [].into(),
        traffic: [].into(),
        defective: false,
    };
    let everyone = PodSelector {
        namespaces: Namespaces::Named("shop".into()),
        pods: Selector::default(),
    };
    let spec = PolicySpec {
        id: POLICY,
        generation,
        placement: Placement::Tier {
            name: TIER_APPLICATION.into(),
            priority: Priority::LAST,
        },
        applied_to: [AppliedTo::Pods(everyone)].into(),
        rules: [rule].into(),
        defects: [].into(),
    };
    Input::Policy(policy_name(), Some(spec))
}

fn has(generation: i64) -> impl Fn(&View) -> bool {
    move |view| view.policies.get(&POLICY).map(|policy| policy.generation) == Some(generation)
}

fn attached(pod: u64, address: &str) -> Attachments {
    let address: IpAddr = address.parse().unwrap();
    [(PodId(pod), [address].into_iter().collect())].into()
}

fn address(view: &View, pod: u64) -> String {
    view.pods[&PodId(pod)].addresses.to_string()
}

#[tokio::test]
async fn only_a_nodes_own_agent_may_follow_it() {
    let rig = Rig::leading(cluster(1)).await;
    let connection = rig.connect().await;
    for (token, code) in [
        (None, Code::Unauthenticated),
        (Some("forged"), Code::Unauthenticated),
        (Some("tenant of n1"), Code::PermissionDenied),
        (Some("agent of n2"), Code::PermissionDenied),
    ] {
        let opened = connection.open(token, hello("n1", [].into())).await;
        assert_eq!(opened.err(), Some(code), "{token:?}");
    }
}

#[tokio::test]
async fn agents_are_served_only_from_lists_of_the_present_term() {
    let rig = Rig::standing_by().await;
    let connection = rig.connect().await;
    let open = || connection.open(Some("agent of n1"), hello("n1", [].into()));
    assert_eq!(open().await.err(), Some(Code::Unavailable));
    for _ in 0..2 {
        rig.take_lease();
        assert_eq!(open().await.err(), Some(Code::Unavailable));
        rig.relist().await;
        let mut agent = open().await.unwrap();
        agent.receive().await.unwrap();
        rig.seat.vacate();
        assert_eq!(agent.end().await, Code::Unavailable);
    }
}

#[tokio::test]
async fn the_snapshot_has_the_hellos_addresses_and_deltas_follow() {
    let rig = Rig::leading(cluster(1)).await;
    let connection = rig.connect().await;
    let mut agent = connection.agent("n1", attached(1, "10.0.1.5")).await;
    assert_eq!(address(agent.receive().await.unwrap(), 1), "10.0.1.5");
    agent.send(&FromAgent::Attachments(attached(1, "10.0.1.6")));
    assert_eq!(address(agent.receive().await.unwrap(), 1), "10.0.1.6");
    rig.update(vec![policy(1, "all")]).await;
    assert!(has(1)(agent.receive().await.unwrap()));
}

#[tokio::test]
async fn a_node_whose_agent_is_away_does_not_keep_the_others_waiting() {
    let rig = Rig::leading(cluster(2)).await;
    let mut agent = rig.agent("n1").await;
    assert_eq!(agent.receive().await.unwrap().pods.len(), 1);
}

#[tokio::test]
async fn a_second_stream_replaces_the_first_and_outlives_it() {
    let rig = Rig::leading(cluster(1)).await;
    let mut first = rig.agent("n1").await;
    first.receive().await.unwrap();
    let mut second = rig.agent("n1").await;
    second.receive().await.unwrap();
    assert_eq!(first.end().await, Code::Aborted);
    drop(first);
    rig.update(vec![policy(1, "all")]).await;
    second.until(has(1)).await;
}

#[tokio::test]
async fn an_agent_that_does_not_read_holds_up_nobody_and_gets_its_changes_merged() {
    const EDITS: i64 = 50;
    let rig = Rig::leading(cluster(2)).await;
    let (mut stalled, mut reading) = (rig.agent("n1").await, rig.agent("n2").await);
    for generation in 1..=EDITS {
        let bulky = generation.to_string().repeat(500_000);
        rig.update(vec![policy(generation, &bulky[..500_000])])
            .await;
        reading.until(has(generation)).await;
    }
    stalled.until(has(EDITS)).await;
    assert!(stalled.batches < 10, "{}", stalled.batches);
}

#[tokio::test]
async fn a_stream_that_breaks_the_protocol_is_ended_with_the_reason() {
    let rig = Rig::leading(cluster(1)).await;
    let connection = rig.connect().await;
    let no_hello = FromAgent::Report(Report::default());
    let opened = connection.open(Some("agent of n1"), no_hello).await;
    assert_eq!(opened.err(), Some(Code::InvalidArgument));

    let crowd = (0..20_000).flat_map(|id| attached(id, "10.0.1.5"));
    let (crowd, huge) = (
        FromAgent::Attachments(crowd.collect()),
        "n".repeat(17 << 20),
    );
    for (message, code) in [
        (wire::AgentMessage::default(), Code::InvalidArgument),
        ((&hello("n1", [].into())).into(), Code::InvalidArgument),
        ((&hello(&huge, [].into())).into(), Code::InvalidArgument),
        ((&crowd).into(), Code::ResourceExhausted),
    ] {
        let mut agent = rig.agent("n1").await;
        agent.outbound.send(message).unwrap();
        assert_eq!(agent.end().await, code);
    }
}

#[tokio::test]
async fn an_agents_report_makes_the_policy_realized() {
    let mut rig = Rig::leading(cluster(1)).await;
    let mut agent = rig.agent("n1").await;
    let stored = Stored {
        version: "1".to_owned(),
        generation: 1,
        status: None,
    };
    let stored = Update::Stored(Subject::Policy(policy_name()), Some(stored));
    let updates = vec![stored, Update::Input(policy(1, "all"))];
    rig.hub.update(updates).await;
    agent.until(has(1)).await;

    for phase in [Phase::Realizing, Phase::Realized] {
        let write = rig.writes.recv().await.unwrap();
        assert!(matches!(&write.status, Status::Policy(status) if status.phase == Some(phase)));
        let version = format!("{phase:?}");
        let outcome = seine_controller::status::Outcome::Written { version };
        rig.hub.landed(write, outcome).await;
        let realization = Realization {
            generation: 1,
            failure: None,
        };
        agent.send(&FromAgent::Report(Report {
            complete: true,
            policies: [(POLICY, Some(realization))].into(),
        }));
    }
}

#[tokio::test]
async fn a_thousand_agents_can_connect_at_once_twice_over() {
    const NODES: u64 = 1000;
    let rig = Rig::leading(cluster(NODES)).await;
    // Shared, to stay within any limit on open files.
    let connections = join_all((0..20).map(|_| rig.connect())).await;
    let mut replaced = Vec::new();
    for generation in 1..=2 {
        let follow = async |number: u64| {
            let connection = &connections[number as usize % connections.len()];
            let mut agent = connection.agent(&format!("n{number}"), [].into()).await;
            assert!(
                agent
                    .receive()
                    .await
                    .unwrap()
                    .pods
                    .contains_key(&PodId(number))
            );
            agent
        };
        let mut agents = join_all((1..=NODES).map(follow)).await;
        rig.update(vec![policy(generation, "all")]).await;
        join_all(agents.iter_mut().map(|agent| agent.until(has(generation)))).await;
        replaced.push(agents);
    }
}
