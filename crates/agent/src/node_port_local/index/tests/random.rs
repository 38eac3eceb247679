//! Random histories, in which rows, answers and restarts come at any point.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use seine_model::{Family, PodLink, Protocol};
use serde_json::{Value, json};

use super::world::{FIRST, World, frontend, named_ports};
use super::{pod, service, with};

const PODS: [&str; 3] = ["a", "b", "c"];
/// Room for every target of every Pod, and for the ports that others take.
const AMPLE: u16 = 20;

#[derive(Clone, Debug)]
enum Step {
    Service(&'static str, Option<Value>),
    Pod(&'static str, Option<Value>),
    StartSandbox(&'static str),
    StopSandbox(usize),
    NodeHasIpv6(bool),
    Edit(&'static str, Option<String>),
    RefuseRow(u16),
    RefusePod(&'static str),
    Settle,
    WriteRows,
    ReportRows,
    SendRequests,
    AnswerRequests,
    Converge,
    Restart { with_file: bool },
    Reboot,
}

fn any_service() -> impl Strategy<Value = Value> {
    let target = select(vec![json!(80), json!(81), json!("http")]);
    let node_port = prop::option::weighted(0.15, FIRST..FIRST + 3);
    let port = (target, select(vec!["TCP", "TCP", "UDP"]), node_port).prop_map(
        |(target, protocol, node_port)| {
            json!({"port": 1, "targetPort": target, "protocol": protocol, "nodePort": node_port})
        },
    );
    let families = select(vec![json!(["IPv4"]), json!(["IPv4", "IPv6"])]);
    let app = select(vec!["web", "web", "db"]);
    (prop::collection::vec(port, 1..3), families, app).prop_map(|(ports, families, app)| {
        let service = with(service(ports.into()), "spec", "ipFamilies", families);
        with(service, "spec", "selector", json!({"app": app}))
    })
}

fn any_pod() -> impl Strategy<Value = Value> {
    let app = select(vec!["web", "web", "db"]);
    let odd = || prop::bool::weighted(0.15);
    (app, 81..83, odd(), odd()).prop_map(|(app, http, replaced, finished)| {
        let mut pod = pod(json!([{"name": "http", "containerPort": http}]));
        pod["metadata"] = json!({"labels": {"app": app}, "uid": replaced.then_some("newer")});
        with(
            pod,
            "status",
            "phase",
            json!(finished.then_some("Succeeded")),
        )
    })
}

fn step() -> impl Strategy<Value = Step> {
    use prop::option::weighted;
    let name = || select(&PODS[..]);
    let forged = (FIRST..FIRST + 3).prop_map(|port| {
        json!([{"podPort": 80, "nodeIP": "198.18.0.1", "nodePort": port, "protocol": "tcp"}])
            .to_string()
    });
    let services = select(vec!["one", "two", "other/one"]);
    let progress = vec![
        Step::Settle,
        Step::WriteRows,
        Step::ReportRows,
        Step::SendRequests,
        Step::AnswerRequests,
        Step::Converge,
    ];
    prop_oneof![
        4 => (services, weighted(0.8, any_service())).prop_map(|(n, it)| Step::Service(n, it)),
        4 => (name(), weighted(0.8, any_pod())).prop_map(|(n, it)| Step::Pod(n, it)),
        2 => name().prop_map(Step::StartSandbox),
        1 => (0..9_usize).prop_map(Step::StopSandbox),
        1 => any::<bool>().prop_map(Step::NodeHasIpv6),
        1 => (name(), weighted(0.7, forged)).prop_map(|(n, it)| Step::Edit(n, it)),
        1 => (FIRST..FIRST + 3).prop_map(Step::RefuseRow),
        1 => name().prop_map(Step::RefusePod),
        12 => select(progress),
        1 => select(vec![
            Step::Restart { with_file: true },
            Step::Restart { with_file: false },
            Step::Reboot,
        ]),
    ]
}

fn play(size: u16, steps: Vec<Step>) -> World {
    let mut world = super::serving(size, &PODS);
    for step in steps {
        match step {
            Step::Service(name, object) => world.set_service(name, object),
            Step::Pod(name, object) => world.set_pod(name, object),
            Step::StartSandbox(name) => drop(world.start_sandbox(name, &[])),
            Step::StopSandbox(place) => {
                let link = world.sandboxes.keys().nth(place).copied();
                link.into_iter().for_each(|link| world.stop_sandbox(link));
            }
            Step::NodeHasIpv6(has) => {
                let addresses = [("InternalIP", "198.18.0.1"), ("InternalIP", "fd5e::1")];
                world.set_node(&addresses[..=usize::from(has)]);
            }
            Step::Edit(name, text) => world.edit(name, text),
            Step::RefuseRow(port) => world.refused_rows = [frontend(port)].into(),
            Step::RefusePod(name) => world.refused_pods = [name.to_owned()].into(),
            Step::Settle => world.settle(),
            Step::WriteRows => {
                world.settle();
                world.write_rows();
            }
            Step::ReportRows => world.report_rows(),
            Step::SendRequests => world.send_requests(),
            Step::AnswerRequests => world.answer_requests(),
            Step::Converge => world.converge(),
            Step::Restart { with_file } => {
                if !with_file {
                    world.file = Default::default();
                }
                world.restart();
            }
            Step::Reboot => world.reboot(),
        }
    }
    world.refused_rows.clear();
    world.refused_pods.clear();
    world.converge();
    world
}

type Reached = BTreeSet<(Family, Protocol, PodLink, u16)>;

/// Where each Pod's annotation leads, which must be all that the kernel has.
fn reached(world: &World) -> BTreeMap<&'static str, Reached> {
    let mut kernel = world.kernel.clone();
    let reached = PODS.map(|name| {
        let ports = named_ports(&world.annotation(name).unwrap_or_default());
        let targets = ports.into_iter().map(|it| {
            let row = kernel
                .remove(&it.frontend)
                .expect("a published port is closed");
            assert_eq!(row.port, it.port);
            (
                it.frontend.family(),
                it.frontend.protocol,
                row.pod,
                row.port,
            )
        });
        (name, targets.collect())
    });
    assert_eq!(kernel, BTreeMap::new(), "open, and not published");
    reached.into()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_history_publishes_what_its_last_state_would(steps in prop::collection::vec(step(), 0..40)) {
        let world = play(AMPLE, steps);
        prop_assert_eq!(reached(&world), reached(&world.afresh()));
        prop_assert!(world.index.chores().is_empty());
    }

    #[test]
    fn a_tight_range_leaks_no_port_and_a_restart_moves_none(steps in prop::collection::vec(step(), 0..40)) {
        let mut world = play(3, steps);
        let open = reached(&world).values().map(BTreeSet::len).sum::<usize>();
        let mut ample = world.afresh();
        ample.range = World::new(AMPLE).range;
        ample.restart();
        ample.converge();
        prop_assert_eq!(open + world.index.figures().lacking, ample.kernel.len());
        prop_assert_eq!(&world.sockets.bound, &world.file.held().collect());

        let before = (world.kernel.clone(), world.writes);
        world.restart();
        world.converge();
        prop_assert_eq!((world.kernel, world.writes), before);
    }
}
