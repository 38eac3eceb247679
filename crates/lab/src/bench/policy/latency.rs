//! The time from a policy's write to Realized, with a selected Pod on each of three Nodes.

use serde_json::{Value, json};

use crate::bench::probe::{self, Outcome};
use crate::bench::report::{Figure, Target::AtMost};
use crate::bench::series::Series;
use crate::bench::writer::Writer;
use crate::wait::PATIENCE;
use crate::workload::{PodSpec, Workload};
use crate::{Lab, Result, wait_for};

/// Each is a create and an edit.
const ROUNDS: usize = 35;
const PORTS: [u16; 2] = [5001, 5002];

pub fn measure(lab: &Lab, workload: &Workload) -> Result<Figure> {
    let nodes = lab.nodes();
    let pod = |name, index: usize, app| PodSpec {
        name,
        node: nodes[index],
        app,
    };
    let [client, servers @ ..] = workload.pods([
        pod("client", 0, "client"),
        pod("server-1", 0, "server"),
        pod("server-2", 1, "server"),
        pod("server-3", 2, "server"),
    ])?;
    let only_rejected = |rejected: Option<u16>| {
        servers.iter().try_for_each(|server| {
            PORTS.into_iter().try_for_each(|port| {
                let expected = if Some(port) == rejected {
                    Outcome::Rejected
                } else {
                    Outcome::Accepted
                };
                probe::expect(expected, &client, server, port)
            })
        })
    };

    let mut writer = Writer::connect(lab, &workload.namespace, servers.len())?;
    let (mut creates, mut edits) = (Vec::new(), Vec::new());
    let [first, second] = PORTS;
    for round in 0..ROUNDS {
        // A deletion has no status to wait for.
        wait_for("every port to be open", PATIENCE, || only_rejected(None))?;
        let name = format!("timed-{round}");
        creates.push(writer.create(&name, &rejecting(first))?.as_secs_f64() * 1e3);
        only_rejected(Some(first))?;
        edits.push(writer.edit(&name, &rejecting(second))?.as_secs_f64() * 1e3);
        only_rejected(Some(second))?;
        writer.delete(&name)?;
    }
    let all = Series::of(&[&creates[..], &edits].concat());
    let [p90, max] = [90, 100].map(|percent| Series::of(&[all.percentile(percent)]));
    Ok(Figure::new("From a write to Realized on three Nodes", "ms")
        .with("creates", Series::of(&creates), None)
        .with("edits", Series::of(&edits), None)
        .with("all", all, Some(AtMost(100.0)))
        .with("90th percentile", p90, None)
        .with("maximum", max, None))
}

fn rejecting(port: u16) -> Value {
    json!({
        "priority": 1,
        "appliedTo": [{"podSelector": {"matchLabels": {"app": "server"}}}],
        "ingress": [{
            "action": "Reject",
            "from": [{"podSelector": {"matchLabels": {"app": "client"}}}],
            "ports": [{"protocol": "TCP", "port": port}],
        }],
    })
}
