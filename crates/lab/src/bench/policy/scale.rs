//! The connection rate between two Pods with few rules and two with many, in turns.
//!
//! All four are on one Node, where no tunnel's cost hides that of the rules.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::json;

use super::probe::{self, Outcome};
use super::rules::{MEASURED_PORT, RuleSet};
use super::writer::Writer;
use crate::bench::load::{Ends, Measure};
use crate::workload::{PodSpec, Workload};
use crate::{Lab, Result};

pub const FEW: usize = 10;
pub const MANY: usize = 10_000;
/// Many short turns, because a machine's speed wanders from one second to the next.
const ROUNDS: usize = 75;
pub const SLICE: Duration = Duration::from_millis(100);

/// Connections a second, in each round.
#[derive(Default)]
pub struct Rates {
    pub few: Vec<f64>,
    pub many: Vec<f64>,
}

pub fn measure(lab: &Lab, workload: &Workload, progress: impl Fn(&str)) -> Result<Rates> {
    // What no rule allows is then dropped, so a connection shows that the last rule decided.
    workload.create(&json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "isolate"},
        "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
    }))?;
    progress(&format!("Applying {FEW} rules, and {MANY}"));
    let (few, many) = (pair(lab, workload, FEW)?, pair(lab, workload, MANY)?);

    progress(&format!(
        "Measuring the connection rate, in {ROUNDS} rounds"
    ));
    let mut rates = Rates::default();
    let mut turns = [(few, &mut rates.few), (many, &mut rates.many)];
    for _ in 0..ROUNDS {
        for (ends, rates) in &mut turns {
            rates.push(ends.measure(Measure::Connections, SLICE)?);
        }
        // Neither pair always goes first.
        turns.reverse();
    }
    Ok(rates)
}

/// A client and a server that each have `count` rules, shown to be in force.
fn pair(lab: &Lab, workload: &Workload, count: usize) -> Result<Ends> {
    let (app, node) = (&format!("rules-{count}"), lab.nodes()[0]);
    let names = ["client", "server"].map(|role| format!("{app}-{role}"));
    let [client, server] =
        workload.pods(names.each_ref().map(|name| PodSpec { name, node, app }))?;

    let rules = RuleSet::new(count, app, client.addresses[0], server.addresses[0]);
    let mut writer = Writer::connect(lab, &workload.namespace, 1)?;
    for (index, spec) in rules.specs.iter().enumerate() {
        writer.create(&format!("{app}-{index}"), spec)?;
    }
    for port in rules.rejected_ports {
        probe::expect(Outcome::Rejected, &client, &server, port)?;
    }
    let address = SocketAddr::new(server.addresses[0], MEASURED_PORT);
    Ok(Ends {
        client: client.network,
        server: server.network,
        listen: address,
        dial: address,
    })
}
