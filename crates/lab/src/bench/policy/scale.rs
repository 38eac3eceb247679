//! The connection rate between two Pods with few rules and two with many, in turns.
//!
//! All four are on one Node, where no tunnel's cost hides that of the rules.

use std::net::SocketAddr;

use serde_json::json;

use super::rules::{MEASURED_PORT, RuleSet};
use crate::bench::load::{self, Ends};
use crate::bench::probe::{self, Outcome};
use crate::bench::report::{Figure, Target::AtLeast};
use crate::bench::series::Series;
use crate::bench::writer::Writer;
use crate::workload::{PodSpec, Workload};
use crate::{Lab, Result};

const FEW: usize = 10;
const MANY: usize = 10_000;

pub fn measure(lab: &Lab, workload: &Workload, progress: impl Fn(&str)) -> Result<Figure> {
    // What no rule allows is then dropped, so a connection shows that the last rule decided.
    workload.create(&json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "isolate"},
        "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
    }))?;
    progress(&format!("Applying {FEW} rules, and {MANY}"));
    let (few, many) = (pair(lab, workload, FEW)?, pair(lab, workload, MANY)?);

    progress("Measuring the connection rate");
    let [few, many] = load::connection_rates([&few, &many])?;
    let thousands = |rates: &Series| rates.rounds.iter().map(|rate| rate / 1e3).collect();
    Ok(Figure::new("Connection rate", "thousand a second")
        .with(format!("{FEW} rules"), thousands(&few), None)
        .with(format!("{MANY} rules"), thousands(&many), None)
        .ratio("many / few", many.over(&few), Some(AtLeast(0.9))))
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
