//! Policy in other clusters than the default one.

use std::io::ErrorKind;

use anyhow::{Result, ensure};
use seine_e2e::Setup::{Iptables, Ipv6, Nftables, NoEncap, Tuned};
use seine_e2e::matrix::Outcome::{self, Dropped, Rejected};
use seine_e2e::matrix::Path;
use seine_e2e::matrix::Port::{Tcp, Udp};
use seine_e2e::{
    AWAY, Arrivals, Cluster, Exposed, Grid, HOME, Protocol, SILENCE, Suite, eventually,
};
use serde_json::json;

use super::webhook::refused;
use super::yaml::{antrea_policy, cluster_policy, kubernetes_policy};
use crate::kube_proxy::PROXY_OFF;
use crate::permissions;

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Ipv6, NoEncap, Nftables],
        both_kinds_of_policy_work_in_both_directions,
    );
    suite.on_grid(&[Nftables], a_node_port_does_not_pass_for_the_pods_own_node);
    suite.with_values(
        &[Iptables],
        PROXY_OFF,
        with_the_proxy_off_rules_judge_the_endpoint_that_kube_proxy_chose,
    );
    suite
        .alone(&[Tuned], with_the_gate_off_only_kubernetes_policies_count)
        .extended();
}

/// `$x` hears only `$y`, on its ports named `web`, and dials only Pods named `a`.
fn kubernetes_rules() -> String {
    let spec = "
        podSelector: {}
        ingress:
        - from: [{namespaceSelector: {matchLabels: {ns: 'y'}}}]
          ports: [{port: web}]
        egress: [{to: [{namespaceSelector: {}, podSelector: {matchLabels: {pod: a}}}]}]";
    kubernetes_policy("x/rules", spec)
}

fn by_kubernetes_rules(path: &Path) -> Outcome {
    let web = Tcp(if path.to("*/a") { 80 } else { 81 });
    Outcome::dropped_if(
        (path.from("x/*") && !path.to("*/a"))
            || (path.to("x/*") && !(path.from("y/*") && path.port == web)),
    )
}

fn antrea_rules() -> String {
    let spec = "
        priority: 1
        appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid, ns: z}}}]
        ingress: [{action: Reject, from: [{namespaceSelector: {matchLabels: {ns: 'y'}}}]}]
        egress:
        - {action: Drop, to: [{serviceAccount: {namespace: $y, name: a}}], ports: [{port: 81}]}
        - {action: Reject, to: [{namespaceSelector: {matchLabels: {ns: 'y'}}}]}";
    cluster_policy("rules", spec)
}

fn both_kinds_of_policy_work_in_both_directions(grid: &Grid) -> Result<()> {
    let matrix = grid.matrix_on(&[Tcp(80), Tcp(81), Udp(80)]);
    grid.apply(&kubernetes_rules())?;
    matrix.becomes(by_kubernetes_rules)?;
    grid.apply(&antrea_rules())?;
    matrix.is(|path| {
        if path.from("z/*") && path.to("y/a") && path.port == Tcp(81) {
            Dropped
        } else if (path.from("z/*") && path.to("y/*")) || (path.from("y/*") && path.to("z/*")) {
            Rejected
        } else {
            by_kubernetes_rules(path)
        }
    })
}

/// kube-proxy gives such traffic the gateway's address, which the Node's own packets have too.
fn a_node_port_does_not_pass_for_the_pods_own_node(grid: &Grid) -> Result<()> {
    let (cluster, server) = (grid.cluster, grid.server("x/a", 80));
    let service = Exposed::node_port(cluster, json!({}))?;
    service.set_servers(&[server])?;
    let addresses = [cluster.node(HOME)?, cluster.node(AWAY)?].map(|node| service.at(&node));
    let addresses = addresses.concat();
    cluster.outside.gets(&addresses, &[server])?;
    let frontends = Protocol::BOTH.map(|protocol| addresses.iter().map(move |&to| (protocol, to)));

    grid.apply(&cluster_policy(
        "closed",
        "
        priority: 1
        appliedTo: [{serviceAccount: {namespace: $x, name: a}}]
        ingress: [{action: Drop}]",
    ))?;
    eventually("the earlier connections to close", || {
        let open = grid.pod("x/a").run("ss --no-header --tcp sport = :80")?;
        ensure!(open.is_empty(), "{open}");
        Ok(())
    })?;
    let arrivals = Arrivals::at(grid.pod("x/a"), 80)?;
    std::thread::scope(|scope| {
        let dial = |(protocol, to)| {
            scope.spawn(move || cluster.outside.greet_within(SILENCE, protocol, to))
        };
        for attempt in Vec::from_iter(frontends.into_iter().flatten().map(dial)) {
            let answer = attempt.join().expect("a probe does not panic");
            let silent = matches!(&answer, Err(error) if error.kind() == ErrorKind::TimedOut);
            ensure!(silent, "{answer:?}");
        }
        Ok(())
    })?;
    arrivals.none()?;
    cluster.node(HOME)?.reaches(server)
}

fn with_the_proxy_off_rules_judge_the_endpoint_that_kube_proxy_chose(
    cluster: &Cluster,
) -> Result<()> {
    Grid::lend(cluster, both_kinds_of_policy_work_in_both_directions)?;
    Grid::lend(cluster, a_node_port_does_not_pass_for_the_pods_own_node)
}

fn with_the_gate_off_only_kubernetes_policies_count(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        both_kinds_of_policy_work_in_both_directions(grid)?;
        cluster.configure(&["featureGates.AntreaPolicy=false"])?;
        let matrix = grid.matrix_on(&[Tcp(80), Tcp(81), Udp(80)]);
        matrix.becomes(by_kubernetes_rules)?;
        let ingress_only = "  {podSelector: {}, policyTypes: [Ingress]}";
        grid.apply(&kubernetes_policy("x/rules", ingress_only))?;
        matrix.becomes(|path| Outcome::dropped_if(path.to("x/*")))?;

        let spec = "  {priority: 1, appliedTo: [{podSelector: {}}], ingress: [{action: Drop}]}";
        let new = grid.expand(&antrea_policy("z/new", spec));
        refused(grid.objects.submit(&new), "feature gate is off")
    })?;
    let mut rights = permissions::of_controller(cluster)?;
    rights.retain(|right| !permissions::is_for_egress(right));
    rights.retain(|right| right.contains(".antrea"));
    let own_info =
        ["create", "get", "update"].map(|it| format!("{it} antreacontrollerinfos.antrea"));
    assert_eq!(rights, own_info);
    Ok(())
}
