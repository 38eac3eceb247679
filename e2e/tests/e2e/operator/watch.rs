//! `seine watch`.

use std::fs;

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use seine_e2e::Setup::Dual;
use seine_e2e::{AWAY, Cluster, Grid, HOME, Server, Service, Suite, eventually};
use seine_lab::Node;
use serde_json::{Value, json};

use super::has_line;
use crate::policy::yaml::antrea_policy;

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Dual],
        it_names_pods_services_rules_and_reasons_and_filters_by_them,
    );
    suite
        .alone(
            &[Dual],
            it_outlives_an_agent_and_leaves_nothing_when_it_is_killed,
        )
        .extended();
}

fn it_names_pods_services_rules_and_reasons_and_filters_by_them(grid: &Grid) -> Result<()> {
    let (cluster, line) = (grid.cluster, |text: &str| grid.expand(text));
    grid.apply(&antrea_policy(
        "x/watched",
        "
        priority: 1
        appliedTo: [{podSelector: {}}]
        ingress:
        - {name: shut, action: Drop, ports: [{protocol: UDP, port: 81}]}
        - {name: open, action: Allow}",
    ))?;
    let mut drops =
        cluster.start_seine(&line("watch -p $z/b --verdict dropped --count 1 -o json"))?;
    let all = cluster.start_seine(&line(&format!("watch -n $x --node {HOME}")))?;
    drops.says("Watching 2 of 2")?;
    all.says("Watching 1 of 1")?;

    // Neither is to show these, which are of another Namespace and allowed.
    grid.pod("z/b").connect(grid.addresses("z/a", 80)[0])?;
    let (endpoint, dialled) = (grid.addresses("x/a", 80)[1], grid.addresses("x/a", 80)[3]);
    let open = grid.pod("z/b").connect(dialled)?;
    let source = open.stream.local_addr()?;
    let shown = format!(
        "{HOME} ALLOWED TCP $z/b ({source}) -> svc/$x/a ({dialled}) -> $x/a ({endpoint}) \
         [Ingress Allow: AntreaNetworkPolicy:$x/watched open]"
    );
    has_line(&all.next_line()?, &line(&shown))?;

    // The Node that drops it does not know the client's name.
    grid.pod("z/b")
        .flow(grid.addresses("x/b", 81)[0])?
        .socket
        .send(b"denied")?;
    let dropped: Value = serde_json::from_str(&drops.next_line()?)?;
    let found = [
        "/node",
        "/verdict",
        "/reason",
        "/source/pod/namespace",
        "/destination/pod/name",
        "/rules/0/name",
    ];
    let expected = [
        &AWAY.to_string(),
        "Dropped",
        "ingress_policy",
        &line("$z"),
        "b",
        "shut",
    ];
    assert_eq!(
        json!(found.map(|path| dropped.pointer(path))),
        json!(expected),
        "{dropped}"
    );
    assert_eq!(drops.child.wait()?.code(), Some(0));
    Ok(())
}

/// The processes that hold a Node's agent at its watch.
fn relays(cluster: &Cluster, node: Node) -> Result<usize> {
    let processes = fs::read_dir(cluster.lab.node_root(node)?.join("proc"))?.flatten();
    let lines = processes.filter_map(|it| fs::read_to_string(it.path().join("cmdline")).ok());
    Ok(lines.filter(|it| it.contains("\0ask\0")).count())
}

fn it_outlives_an_agent_and_leaves_nothing_when_it_is_killed(cluster: &Cluster) -> Result<()> {
    let (client, empty) = (&cluster.client, Service::create(cluster, json!({}))?);
    empty.refuses(client)?;
    let watch = cluster.start_seine(&format!("watch -p {} --node {HOME}", client.name))?;
    watch.says("Watching 1 of 1")?;
    cluster.agent(HOME).restart()?;
    watch.says("not watching")?;
    watch.says("again")?;
    ensure!(client.connect(empty.addresses[0]).is_err());
    let refusal = watch.next_line()?;
    for words in [
        "REJECTED TCP",
        &format!("svc/default/{}", empty.name),
        "no_endpoint",
    ] {
        has_line(&refusal, words)?;
    }

    assert_eq!(relays(cluster, HOME)?, 1);
    kill(
        Pid::from_raw(watch.child.id().cast_signed()),
        Signal::SIGKILL,
    )?;
    eventually("the watch to end on the Node", || {
        ensure!(relays(cluster, HOME)? == 0, "its relay runs");
        let flows = cluster
            .seine(&format!("get ovsflows -T 103 --node {HOME}"))?
            .out;
        ensure!(flows.is_empty(), "{flows}");
        Ok(())
    })?;
    client.reaches(&Server::start(&cluster.far)?)
}
