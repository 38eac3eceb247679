//! What an operator sees of policy with kubectl: columns, short names and each rule's counters.

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::packet::udp_overhead;
use seine_e2e::{AWAY, Grid, HOME, Suite, eventually};
use seine_lab::Node;
use serde_json::{Value, json};

use super::yaml::{antrea_policy, cluster_group, cluster_policy, group, tier};

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], short_names_and_columns_are_antreas);
    suite.on_grid(&[Dual], each_rule_counts_its_connections_packets_and_bytes);
}

fn short_names_and_columns_are_antreas(grid: &Grid) -> Result<()> {
    grid.apply(&tier("listed", 30))?;
    let objects = [
        cluster_policy(
            "listed",
            "
            tier: $grid-listed
            priority: 2.5
            appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid}}}]
            ingress: [{action: Allow}]",
        ),
        antrea_policy(
            "z/listed",
            "  {priority: 7, appliedTo: [{podSelector: {}}], ingress: [{action: Allow}]}",
        ),
        cluster_group("listed", "  podSelector: {}"),
        group("z/listed", "  podSelector: {}"),
    ];
    grid.apply(&objects.concat())?;

    let policy = "NAME TIER PRIORITY DESIRED NODES CURRENT NODES AGE";
    for (what, headings, cells) in [
        (
            "acnp $grid-listed",
            policy,
            "$grid-listed $grid-listed 2.5 2 2",
        ),
        ("--namespace=$z annp", policy, "listed application 7 1 1"),
        ("--namespace=$z anp", policy, "listed application 7 1 1"),
        ("tr $grid-listed", "NAME PRIORITY AGE", "$grid-listed 30"),
        ("cg $grid-listed", "NAME AGE", "$grid-listed"),
        ("--namespace=$z grp", "NAME AGE", "listed"),
    ] {
        let table = grid.kubectl(&format!("get {what}"))?;
        let words: Vec<_> = table.split_whitespace().collect();
        let (_age, rest) = words.split_last().context("no table")?;
        assert_eq!(rest.join(" "), grid.expand(&format!("{headings} {cells}")));
    }
    Ok(())
}

/// The rules of `$x/counted`, as `seine get` has them in the agent's Pod.
fn rules(grid: &Grid, node: Node) -> Result<Value> {
    let agent = grid.kubectl(&format!(
        "get pods --namespace=kube-system --selector=component=seine-agent \
         --field-selector=spec.nodeName={node} --output=name"
    ))?;
    let listing = grid.kubectl(&format!(
        "exec --namespace=kube-system {agent} --container=seine-agent -- \
         seine get networkpolicy -o json"
    ))?;
    let policies: Vec<Value> = serde_json::from_str(&listing)?;
    let counted =
        |policy: &Value| policy["namespace"] == grid.expand("$x") && policy["name"] == "counted";
    let mut policy = policies
        .into_iter()
        .find(counted)
        .context("it is not listed")?;
    Ok(policy["rules"].take())
}

fn each_rule_counts_its_connections_packets_and_bytes(grid: &Grid) -> Result<()> {
    const SIZE: usize = 100;
    grid.apply(&antrea_policy(
        "x/counted",
        "
        priority: 1
        appliedTo: [{podSelector: {}}]
        ingress:
        - {name: shut, action: Drop, ports: [{protocol: UDP, port: 81}]}
        - {name: open, action: Allow}
        egress:
        - {name: out, action: Allow}",
    ))?;
    // From `x/a` on one Node to `x/b` on the other: four flows to each port, of three datagrams.
    let (client, mut bytes) = (grid.pod("x/a"), 0);
    for (open, shut) in grid
        .addresses("x/b", 80)
        .into_iter()
        .zip(grid.addresses("x/b", 81))
    {
        let (open, denied) = (client.flow(open)?, client.flow(shut)?);
        for _ in 0..3 {
            denied.socket.send(&[0; SIZE])?;
            open.echo(SIZE)?;
            bytes += SIZE + udp_overhead(shut);
        }
    }

    // Each is its connections, and how many times those twelve datagrams it has seen.
    let expected = |counts: [(usize, usize); 3]| {
        let names = [
            ("Ingress", "shut", "Drop"),
            ("Ingress", "open", "Allow"),
            ("Egress", "out", "Allow"),
        ];
        let rules = names.into_iter().zip(counts);
        Value::from_iter(
            rules.map(|((direction, name, action), (connections, times))| {
                json!({
                    "direction": direction, "name": name, "isolation": false, "action": action,
                    "connections": connections, "packets": 12 * times, "bytes": bytes * times,
                })
            }),
        )
    };
    // An Allow counts the replies too, and a Drop takes each packet for a connection.
    for (node, counts) in [
        (HOME, [(0, 0), (0, 0), (8, 3)]),
        (AWAY, [(12, 1), (4, 2), (0, 0)]),
    ] {
        eventually(&format!("the counters of {node}"), || {
            let (rules, expected) = (rules(grid, node)?, expected(counts));
            ensure!(rules == expected, "{rules:#} is not {expected:#}");
            Ok(())
        })?;
    }
    Ok(())
}
