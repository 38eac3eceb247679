//! `seine get` and `seine query`.

use std::fs;

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::{AWAY, Cluster, Grid, HOME, Objects, Suite, eventually};
use seine_lab::Datapath;
use serde_json::{Value, json};

use super::{has_line, in_checkout};
use crate::policy::yaml::{antrea_policy, cluster_policy, kubernetes_policy};

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Dual],
        policies_are_listed_with_their_groups_and_the_sums_of_their_counters,
    );
    suite.on_grid(&[Dual], pods_services_and_connections_are_listed_by_name);
    suite.on_grid(&[Dual], queries_find_the_rules_about_a_pod_and_about_a_pair);
    suite.on_grid(&[Dual], flows_are_those_of_a_pod_a_service_or_a_policy);
    suite.with_policy(&[Dual], a_caller_gets_what_their_own_rights_allow);
}

fn apply_policies(grid: &Grid) -> Result<()> {
    let objects = [
        kubernetes_policy(
            "y/from-x",
            "  {podSelector: {}, ingress: [{ports: [{port: 82}], from: [{ipBlock: {cidr: 192.0.2.0/24}}]},
                {from: [{namespaceSelector: {matchLabels: {ns: x, grid: $grid}}}]}]}",
        ),
        antrea_policy(
            "x/counted",
            "
            priority: 1
            appliedTo: [{podSelector: {}}]
            ingress:
            - name: shut
              action: Reject
              from: [{namespaceSelector: {matchLabels: {ns: z, grid: $grid}}, podSelector: {matchLabels: {pod: a}}}]",
        ),
        cluster_policy(
            "first",
            "
            tier: emergency
            priority: 9
            appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid}}}]
            egress: [{name: home, action: Allow, to: [{namespaces: {match: Self}}]}]",
        ),
    ];
    grid.apply(&objects.concat()).map(drop)
}

fn policies_are_listed_with_their_groups_and_the_sums_of_their_counters(grid: &Grid) -> Result<()> {
    let (cluster, line) = (grid.cluster, |text: &str| grid.expand(text));
    apply_policies(grid)?;
    for target in ["x/a", "x/b"] {
        ensure!(
            grid.pod("z/a")
                .connect(grid.addresses(target, 80)[0])
                .is_err()
        );
    }
    let table = cluster.seine(&line("get networkpolicy -n $x"))?.ends(0)?;
    has_line(
        &table,
        &line("AntreaNetworkPolicy:$x/counted Realized 2 Ingress shut Reject 2 2 120"),
    )?;
    assert_eq!(table.lines().count(), 2, "{table}");

    let of_pod = cluster.seine_list(&line("get netpol -n $y -p a --sort-by effectivePriority"))?;
    let names = Vec::from_iter(of_pod.iter().map(|it| it["name"].clone()));
    assert_eq!(names, [line("$grid-first"), "from-x".to_owned()]);
    assert_eq!(of_pod[1]["nodes"], json!([AWAY.to_string()]));
    assert_eq!(of_pod[1]["rules"][1]["index"], 1);
    let yaml = cluster
        .seine(&line("get netpol -A -T acnp -S $grid-first -o yaml"))?
        .ends(0)?;
    assert_eq!(
        serde_saphyr::from_str::<Value>(&yaml)?[0]["tier"],
        "emergency"
    );
    cluster
        .seine("get netpol no-such-policy")?
        .complains(1, "Nothing was found")?;

    let applied = cluster.seine_list(&line("get appliedtogroup -n $x"))?;
    assert_eq!(applied[0]["members"], json!([line("$x/a"), line("$x/b")]));
    let peers = cluster.seine_list(&line("get addressgroup -n $x"))?;
    assert_eq!(peers[0]["members"], json!(grid.pod("z/a").addresses));
    Ok(())
}

fn pods_services_and_connections_are_listed_by_name(grid: &Grid) -> Result<()> {
    let (cluster, line) = (grid.cluster, |text: &str| grid.expand(text));
    let links = cluster.seine_list(&line("get podinterface b -n $x"))?;
    assert_eq!(links.len(), 1, "{links:?}");
    assert_eq!(links[0]["addresses"], json!(grid.pod("x/b").addresses));
    let name = links[0]["interface"].as_str().context("no name")?;
    cluster.node(AWAY)?.run(&format!("ip link show {name}"))?;

    let [endpoint, _, dialled, _] = grid.addresses("x/b", 80)[..] else {
        anyhow::bail!("the lab is not dual-stack");
    };
    let table = cluster.seine(&line("get service b -n $x"))?.ends(0)?;
    has_line(
        &table,
        &line(&format!(
            "$x b ClusterIP {dialled}/TCP {endpoint} {HOME},{AWAY}"
        )),
    )?;

    let open = grid.pod("z/a").connect(dialled)?;
    let source = open.stream.local_addr()?;
    let table = cluster.seine(&line("get connections -p $z/a"))?.ends(0)?;
    let row =
        format!("{HOME} TCP $z/a ({source}) $x/b ({dialled}) $x/b ({endpoint}) - Established");
    has_line(&table, &line(&row))?;
    cluster
        .seine("get podinterface --node nowhere")?
        .complains(3, "no agent is on a Node named")
}

fn queries_find_the_rules_about_a_pod_and_about_a_pair(grid: &Grid) -> Result<()> {
    let (cluster, line) = (grid.cluster, |text: &str| grid.expand(text));
    apply_policies(grid)?;
    let found = cluster
        .seine(&line("query endpoint -n $x -p a -o json"))?
        .json(0)?;
    let ours = |list: &str, name: &str| {
        let items = found[list].as_array().into_iter().flatten();
        let items = items.filter(|it| it.to_string().contains(&line("$grid-")));
        Vec::from_iter(items.filter_map(|it| it.pointer(name)?.as_str()))
    };
    assert_eq!(
        ours("appliedPolicies", "/name"),
        ["counted", &line("$grid-first")]
    );
    assert_eq!(ours("ingressRules", "/policy/name"), ["from-x"]);
    assert_eq!(ours("egressRules", "/name"), ["home"]);

    for (pair, decision) in [
        (
            "-S $z/a -D $x/b",
            "counted $x AntreaNetworkPolicy 0 In Reject shut",
        ),
        ("-S $x/a -D $y/a", "from-x $y K8sNetworkPolicy 1 In Allow"),
        ("-S $y/b -D $y/a", "from-x $y K8sNetworkPolicy - In Isolate"),
        ("-S $z/b -D $x/a", "No rule decides"),
    ] {
        let table = cluster.seine(&line(&format!("query networkpolicyevaluation {pair}")))?;
        has_line(&table.ends(0)?, &line(decision))?;
    }
    cluster
        .seine(&line("query endpoint -p $x/nobody"))?
        .complains(3, "there is no Pod")
}

fn flows_are_those_of_a_pod_a_service_or_a_policy(grid: &Grid) -> Result<()> {
    let flows = |flags: &str| {
        grid.cluster
            .seine(&grid.expand(&format!("get ovsflows --node {HOME} {flags}")))
    };
    if grid.cluster.datapath() == Datapath::Ebpf {
        return flows("")?.complains(3, "its datapath is eBPF");
    }
    apply_policies(grid)?;
    let of_pod = flows("-n $x -p a")?.ends(0)?;
    let [own, other] = ["x/a", "z/b"].map(|pod| format!("={} ", grid.pod(pod).addresses[0]));
    ensure!(
        of_pod.contains(&own) && !of_pod.contains(&other),
        "{of_pod}"
    );
    let of_service = flows("-n $x -S a")?.ends(0)?;
    ensure!(
        of_service.contains("table=62,") && !of_service.contains("table=0,"),
        "{of_service}"
    );
    let of_policy = flows("-n $x -N counted --type ANNP")?.ends(0)?;
    ensure!(
        of_policy.contains("conj_id=") && of_policy.contains("2/2)"),
        "{of_policy}"
    );
    ensure!(
        flows("-T 59")?
            .ends(0)?
            .lines()
            .all(|it| it.contains("table=59,"))
    );
    flows("-n $x -p nobody")?.complains(1, "Nothing was found")
}

fn a_caller_gets_what_their_own_rights_allow(cluster: &Cluster) -> Result<()> {
    let explain = format!("explain {} {}:80", cluster.client.name, cluster.far.name);
    let as_one_of =
        |group: &str, line: &str| cluster.seine(&format!("{line} --as someone --as-group {group}"));
    Objects::during(cluster, |objects| {
        objects.submit(&fs::read_to_string(in_checkout(
            "examples/operator-rbac.yaml",
        ))?)?;
        eventually("the rights to hold", || {
            as_one_of("seine-operators", "get podinterface")?.ends(0)
        })?;
        as_one_of("seine-readers", &explain)?.ends(0)?;
        as_one_of("seine-readers", "get podinterface")?.complains(3, "pods/exec")?;
        as_one_of("seine-readers", "log-level debug")?.complains(3, "pods/exec")?;
        as_one_of("others", &explain)?.complains(3, "is forbidden")
    })
}
