//! Open vSwitch itself: its settings, and its life apart from the agent's.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use seine_e2e::Setup::{Dual, Tuned};
use seine_e2e::{
    AWAY, Cluster, HOME, PodSpec, Server, Service, Skip, Suite, eventually, paths, without_loss,
};
use seine_lab::Datapath::Ovs;

use crate::restart::{kill_both, settle_both};

const SYSTEM: &[&str] = &["ovsDatapathType=system"];

pub fn register(suite: &mut Suite) {
    suite
        .alone(&[Dual], a_new_agent_loses_no_packet_and_rewrites_no_flow)
        .only_on(Ovs);
    suite
        .alone(&[Dual], killing_the_database_loses_nothing)
        .only_on(Ovs);
    suite
        .alone(&[Dual], an_agent_that_starts_first_waits_for_the_switch)
        .only_on(Ovs);
    suite
        .alone(&[Dual], rolling_the_switches_brings_every_path_back)
        .only_on(Ovs);
    suite
        .alone(&[Tuned], the_bridge_has_the_chosen_name_and_can_be_renamed)
        .only_on(Ovs);
    suite
        .alone(&[Tuned], a_missing_module_is_a_clear_error)
        .only_on(Ovs);
}

/// The age in seconds of each flow that does not expire, by its table, match and actions.
fn flows(cluster: &Cluster) -> Result<BTreeMap<String, f64>> {
    let dump = "ovs-ofctl --protocols=OpenFlow15 dump-flows br-int";
    let mut flows = BTreeMap::new();
    for line in cluster.switch(HOME).run(dump)?.lines() {
        let Some((_, rest)) = line.split_once("duration=") else {
            continue;
        };
        let (age, rest) = rest.split_once("s, ").context("no age")?;
        let words = rest.split(' ').filter(|word| {
            let counts = ["n_packets=", "n_bytes=", "idle_age=", "hard_age="];
            !counts.iter().any(|count| word.starts_with(count))
        });
        if !rest.contains("_timeout=") {
            flows.insert(Vec::from_iter(words).join(" "), age.parse()?);
        }
    }
    Ok(flows)
}

fn a_new_agent_loses_no_packet_and_rewrites_no_flow(cluster: &Cluster) -> Result<()> {
    let daemon = || cluster.switch(HOME).pid("ovs-vswitchd");
    without_loss(cluster, || {
        settle_both(cluster)?;
        let (old_daemon, before) = (daemon()?, flows(cluster)?);
        kill_both(cluster)?;
        settle_both(cluster)?;
        let after = flows(cluster)?;
        assert_eq!(daemon()?, old_daemon);
        assert!(before.len() > 100, "{before:?}");
        for (flow, age) in before {
            ensure!(after.get(&flow) > Some(&age), "{flow} is gone or new");
        }
        Ok(())
    })
}

fn killing_the_database_loses_nothing(cluster: &Cluster) -> Result<()> {
    without_loss(cluster, || {
        cluster.switch(HOME).kill_daemon("ovsdb-server")?;
        // Its port goes through the new database.
        let [new] = cluster.pods([PodSpec::new("new", HOME)])?;
        paths::between(cluster, &new, &cluster.far)
    })
}

/// Waits until Pods that were there before reach each other, and shows that new ones do.
fn comes_back(cluster: &Cluster) -> Result<()> {
    eventually("the paths to work", || paths::pod_network(cluster))?;
    let [new] = cluster.pods([PodSpec::new("new", AWAY)])?;
    paths::between(cluster, &new, &cluster.client)?;
    paths::services(cluster)
}

fn an_agent_that_starts_first_waits_for_the_switch(cluster: &Cluster) -> Result<()> {
    let (lab, agent) = (&cluster.lab, cluster.agent(HOME));
    let supervisor = lab.switch_pid(HOME)?;
    let waits = || agent.log().matches("waiting for Open vSwitch").count();
    let earlier = waits();
    kill(supervisor, Signal::SIGSTOP)?;
    kill(cluster.switch(HOME).pid("ovs-vswitchd")?, Signal::SIGKILL)?;
    kill(lab.agent_pid(HOME)?, Signal::SIGKILL)?;
    let waiting = eventually("a new agent to say what it waits for", || {
        ensure!(waits() > earlier, "none does");
        Ok(lab.agent_pid(HOME)?)
    })?;
    let (live, ready) = (agent.get("/livez"), agent.get("/readyz"));
    kill(supervisor, Signal::SIGCONT)?;
    live?;
    ensure!(
        format!("{ready:?}").contains("waiting for Open vSwitch"),
        "{ready:?}"
    );
    comes_back(cluster)?;
    assert_eq!(lab.agent_pid(HOME)?, waiting);
    Ok(())
}

fn rolling_the_switches_brings_every_path_back(cluster: &Cluster) -> Result<()> {
    let lab = &cluster.lab;
    let servers = Server::group([&cluster.near, &cluster.far])?;
    let service = Service::of(cluster, &servers.each_ref())?;
    let open = servers[1].addresses.iter();
    let open = open.map(|&to| cluster.client.connect(to));
    let open = open.collect::<Result<Vec<_>, _>>()?;
    let (agent, switch) = (lab.agent_pid(HOME)?, lab.switch_pid(HOME)?);

    cluster.kubectl("rollout restart --namespace=kube-system daemonset/seine-ovs")?;
    lab.wait_ready()?;
    comes_back(cluster)?;
    assert_ne!(lab.switch_pid(HOME)?, switch);
    assert_eq!(lab.agent_pid(HOME)?, agent);
    service.gives(&cluster.client, &servers.each_ref())?;
    Ok(open.iter().try_for_each(|connection| connection.echo(1))?)
}

fn the_bridge_has_the_chosen_name_and_can_be_renamed(cluster: &Cluster) -> Result<()> {
    for (values, name) in [(&["ovsBridge=br-pods"][..], "br-pods"), (&[], "br-int")] {
        cluster.configure(values)?;
        comes_back(cluster)?;
        for node in [HOME, AWAY] {
            assert_eq!(cluster.switch(node).run("ovs-vsctl list-br")?.trim(), name);
        }
    }
    Ok(())
}

/// Asking loads it, if the machine has it.
fn kernel_has_the_module(cluster: &Cluster) -> Result<bool> {
    let family = |name| cluster.outside.run(&format!("genl ctrl get name {name}"));
    family("nlctrl")?;
    Ok(family("ovs_datapath").is_ok())
}

fn a_missing_module_is_a_clear_error(cluster: &Cluster) -> Result<()> {
    let has_it = kernel_has_the_module(cluster)?;
    ensure!(!has_it, Skip("this kernel has the openvswitch module"));
    cluster.begin_upgrade(SYSTEM)?;
    let names_it = |log: String| log.contains("this kernel has no openvswitch module");
    eventually("a switch and an agent to name the cause", || {
        let nodes = [HOME, AWAY];
        ensure!(
            nodes.iter().any(|&it| names_it(cluster.switch(it).log())),
            "no switch does"
        );
        ensure!(
            nodes.iter().any(|&it| names_it(cluster.agent(it).log())),
            "no agent does"
        );
        Ok(())
    })?;
    cluster.configure(&[])?;
    comes_back(cluster)
}
