//! The Pods benchmark: CNI ADD and DEL under a policy, in turns with the `bridge` plugin.

mod runtime;

use serde_json::json;

use self::runtime::Runtime;
use super::borrowed::Borrowed;
use super::load::alternating;
use super::probe::{self, Outcome};
use super::report::{Figure, Report, Target};
use super::series::Series;
use crate::usage::settle;
use crate::workload::Workload;
use crate::{Datapath, Network, Node, Result};

const NODE: Node = Node(1);
const PODS: usize = 100;
const PORT: u16 = 5001;

pub fn run(datapath: Option<Datapath>, progress: impl Fn(&str)) -> Result<Report> {
    let mut borrowed = Borrowed::default();
    progress("Starting two clusters");
    let seine = borrowed.single(Network::Seine, datapath)?;
    let reference = borrowed.single(Network::Reference, None)?;
    let workloads = [
        Workload::new(&seine, "bench")?,
        Workload::new(&reference, "bench")?,
    ];
    // The last Pod is the client. It is not isolated, so only a new Pod's own rules can deny it.
    let timed = json!({"key": "number", "operator": "NotIn", "values": [PODS.to_string()]});
    workloads[0].create(&probe::policy_allowing(
        PORT,
        json!({"matchExpressions": [timed]}),
    ))?;
    let runtimes = [
        Runtime::new(&seine, &workloads[0].namespace, PODS + 1)?,
        Runtime::new(&reference, &workloads[1].namespace, PODS + 1)?,
    ];
    // Not timed: the first makes the bridge, and reads the plugin from disk.
    let clients = [runtimes[0].add(PODS)?.1, runtimes[1].add(PODS)?.1];
    settle()?;

    progress(&format!("Adding {PODS} Pods to each, and deleting them"));
    let [mut adds, mut dels] = [const { [Vec::new(), Vec::new()] }; 2];
    for number in 0..PODS {
        for side in alternating(number) {
            let (time, pod) = runtimes[side].add(number)?;
            adds[side].push(time.as_secs_f64() * 1e3);
            let other = [Outcome::Dropped, Outcome::Accepted][side];
            let probes = [(Outcome::Accepted, PORT), (other, PORT + 1)];
            for (outcome, port) in alternating(number).map(|turn| probes[turn]) {
                probe::expect(outcome, &clients[side], &pod, port)?;
            }
        }
    }
    for number in 0..PODS {
        for side in alternating(number) {
            dels[side].push(runtimes[side].del(number)?.as_secs_f64() * 1e3);
        }
    }

    let [first, last] =
        [0, PODS - PODS / 10].map(|at| Series::of(&adds[0][at..][..PODS / 10]).median);
    let growth = Series::of(&[last / first]);
    let figures = vec![
        figure("CNI ADD", adds, Some(Target::AtMost(1.0))).ratio(
            "Seine's last tenth / its first",
            growth,
            None,
        ),
        figure("CNI DEL", dels, None),
    ];
    let note = "Only Seine enforces a policy. After each ADD, an allowed connection arrived and a denied one did not.";
    Report::new(Some(&seine), figures, note)
}

fn figure(title: &str, milliseconds: [Vec<f64>; 2], target: Option<Target>) -> Figure {
    let [seine, bridge] = milliseconds.map(Series::from_iter);
    Figure::new(title, "ms")
        .ratio("Seine / bridge", seine.over(&bridge), target)
        .with("Seine", seine, None)
        .with("bridge, with host-local", bridge, None)
}
