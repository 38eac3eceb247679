//! What isolation does not stop: a Pod's own Node, and the Pod itself.

use std::io::ErrorKind;

use anyhow::Result;
use seine_e2e::Setup::{Dual, NoEncap};
use seine_e2e::matrix::Outcome;
use seine_e2e::{AWAY, Grid, PodSpec, SILENCE, Suite};
use serde_json::json;

use super::hosts;
use super::yaml::{antrea_policy, kubernetes_policy};

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Dual, NoEncap],
        a_node_reaches_its_own_isolated_pods_and_no_others,
    );
    suite.on_grid(&[Dual], kubelets_probes_reach_an_isolated_pod);
    suite.on_grid(
        &[Dual],
        a_pod_that_dials_its_own_service_meets_only_its_egress_rules,
    );
}

fn drop_all(name: &str, directions: &str) -> String {
    let spec = format!("  {{priority: 1, appliedTo: [{{podSelector: {{}}}}], {directions}}}");
    antrea_policy(name, &spec)
}

const INGRESS: &str = "ingress: [{action: Drop}]";
const BOTH: &str = "ingress: [{action: Drop}], egress: [{action: Drop}]";

fn a_node_reaches_its_own_isolated_pods_and_no_others(grid: &Grid) -> Result<()> {
    let deny = kubernetes_policy(
        "x/deny",
        "  {podSelector: {}, policyTypes: [Ingress, Egress]}",
    );
    grid.apply(&(deny + &drop_all("y/drop", BOTH)))?;
    hosts::dialling_pods(grid)?.becomes(|path| {
        Outcome::dropped_if(path.to("x/* y/*") && path.from.stack.node != path.to.stack.node)
    })?;
    // It does not work the other way.
    let (outwards, _servers) = hosts::dialled_by_pods(grid)?;
    outwards.is(|path| Outcome::dropped_if(path.from("x/* y/*")))
}

fn kubelets_probes_reach_an_isolated_pod(grid: &Grid) -> Result<()> {
    grid.apply(&drop_all("x/drop", BOTH))?;
    let probed = PodSpec::new("probed", AWAY)
        .in_namespace(&grid.expand("$x"))
        .with(json!({"spec": {"serviceAccountName": "a"}}))
        .container(json!({
            "command": ["httpd", "-f", "-p", "8080"],
            "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
        }));
    let [ready] = grid.cluster.pods([probed])?;
    let to = (ready.addresses[0], 8080).into();
    let from_a_neighbour = grid.pod("y/a").connect_from(0, to, SILENCE).err();
    assert!(from_a_neighbour.is_some_and(|error| error.kind() == ErrorKind::TimedOut));
    grid.kubectl(&format!(
        "delete --namespace=$x --wait=false pod/{}",
        ready.name
    ))?;
    Ok(())
}

fn a_pod_that_dials_its_own_service_meets_only_its_egress_rules(grid: &Grid) -> Result<()> {
    grid.apply(&(drop_all("x/drop", INGRESS) + &drop_all("y/drop", BOTH)))?;
    // Under another name, a Pod gets a cell of its own. By Pod IP, it never leaves its loopback.
    let mut matrix = grid.matrix();
    for source in &mut matrix.sources {
        source.name += "'";
    }
    matrix.is(|path| match path.from.stack.name == path.to.stack.name {
        true => Outcome::dropped_if(path.by_service && path.from("y/*")),
        false => Outcome::dropped_if(path.from("y/*") || path.to("x/* y/*")),
    })
}
