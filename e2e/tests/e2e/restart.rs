//! The network outlives the agent, and a new agent takes it over without a lost packet.

use std::os::unix::net::UnixListener;
use std::{fs, thread};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use seine_e2e::Setup::{Dual, Ipv6, Nftables, NoEncap};
use seine_e2e::{
    AWAY, Cluster, HOME, PodSpec, Server, Service, Suite, eventually, keeping_what_is_open, paths,
    without_loss,
};
use seine_lab::Datapath;
use serde_json::json;

pub fn register(suite: &mut Suite) {
    suite.alone(&[Dual], the_probes_notice_one_lost_datagram);
    suite.alone(
        &[Dual, Ipv6, NoEncap, Nftables],
        killing_the_agents_loses_nothing,
    );
    suite.alone(&[Dual], rolling_the_agents_loses_nothing);
    suite.alone(
        &[Dual],
        a_new_agent_prunes_only_once_it_has_heard_from_the_api_server,
    );
    suite
        .alone(&[Dual], the_agent_does_not_start_beside_antreas)
        .extended();
    suite
        .alone(&[Ipv6], resizing_the_tables_keeps_the_connections)
        .extended();
    suite
        .last(
            &[Nftables],
            a_node_without_a_bpf_file_system_gets_one_that_outlives_the_agent,
        )
        .only_on(Datapath::Ebpf)
        .extended();
    suite.last(
        &[Ipv6],
        the_cni_config_is_installed_only_once_the_agent_can_serve,
    );
}

pub fn kill_both(cluster: &Cluster) -> Result<()> {
    thread::scope(|scope| {
        let other = scope.spawn(|| cluster.agent(AWAY).kill());
        cluster.agent(HOME).kill()?;
        other.join().expect("a kill does not panic")
    })
}

pub fn settle_both(cluster: &Cluster) -> Result<()> {
    cluster.agent(HOME).settle()?;
    cluster.agent(AWAY).settle()
}

/// Without this, the tests that rely on the probes could pass by seeing nothing.
fn the_probes_notice_one_lost_datagram(cluster: &Cluster) -> Result<()> {
    let outage = without_loss(cluster, || {
        let away = cluster.node(AWAY)?;
        // Tunnel packets with UDP over IPv4 inside.
        away.run(
            "nft add table inet outage ; \
             add chain inet outage outage { type filter hook input priority 0 ; } ; \
             add rule inet outage outage udp dport 4789 @th,312,8 17 counter drop",
        )?;
        eventually("a packet to be dropped", || {
            ensure!(
                !away
                    .run("nft list table inet outage")?
                    .contains("packets 0 "),
                "none is"
            );
            Ok(())
        })?;
        away.run("nft delete table inet outage")
    });
    let complaint = format!("{:#}", outage.expect_err("the probes saw nothing"));
    assert!(complaint.contains("traffic was lost: UDP"), "{complaint}");
    Ok(())
}

fn killing_the_agents_loses_nothing(cluster: &Cluster) -> Result<()> {
    without_loss(cluster, || {
        // The second kill meets agents that are still starting.
        kill_both(cluster)?;
        kill_both(cluster)?;
        settle_both(cluster)
    })?;
    let [new] = cluster.pods([PodSpec::new("new", AWAY)])?;
    paths::between(cluster, &new, &cluster.client)?;
    paths::services(cluster)
}

fn rolling_the_agents_loses_nothing(cluster: &Cluster) -> Result<()> {
    let lab = &cluster.lab;
    let pids = || anyhow::Ok([lab.agent_pid(HOME)?, lab.agent_pid(AWAY)?]);
    let old = pids()?;
    without_loss(cluster, || {
        cluster.kubectl("rollout restart --namespace=kube-system daemonset/seine-agent")?;
        lab.wait_ready()?;
        settle_both(cluster)
    })?;
    assert!(pids()?.iter().all(|pid| !old.contains(pid)));
    Ok(())
}

fn a_new_agent_prunes_only_once_it_has_heard_from_the_api_server(cluster: &Cluster) -> Result<()> {
    let (client, agent) = (&cluster.client, cluster.agent(HOME));
    let [near, far] = Server::group([&cluster.near, &cluster.far])?;
    let (deleted, edited) = (
        Service::of(cluster, &[&far])?,
        Service::of(cluster, &[&far])?,
    );
    let api_server = cluster.lab.api_server_pid()?;

    without_loss(cluster, || {
        agent.freeze()?;
        deleted.delete()?;
        edited.set_servers(&[&near])?;
        let added = Service::create(cluster, json!({}))?;
        added.set_servers(&[&far])?;

        kill(api_server, Signal::SIGSTOP)?;
        kill_both(cluster)?;
        // The Pods' rows need no API server. Once they are known, the agent has had its chance.
        eventually("the agent to restore its Pods", || {
            ensure!(agent.metric("seine_rows{kind=\"pod\"}")? >= 2, "it has not");
            Ok(())
        })?;
        deleted.gives(client, &[&far])?;
        edited.gives(client, &[&far])?;
        assert!(agent.get("/readyz").is_err());

        kill(api_server, Signal::SIGCONT)?;
        settle_both(cluster)?;
        deleted.gives(client, &[&deleted.decoy()?])?;
        edited.gives(client, &[&near])?;
        added.gives(client, &[&far])
    })
}

/// As on kind, whose Nodes mount none.
fn a_node_without_a_bpf_file_system_gets_one_that_outlives_the_agent(
    cluster: &Cluster,
) -> Result<()> {
    let lab = &cluster.lab;
    let pins = lab.node_root(HOME)?.join("sys/fs/bpf/seine");
    let mut unmount = lab.node_command(HOME, "busybox")?;
    assert!(unmount.args(["umount", "/sys/fs/bpf"]).status()?.success());
    assert!(!pins.exists());

    cluster.kubectl("rollout restart --namespace=kube-system daemonset/seine-agent")?;
    lab.wait_ready()?;
    settle_both(cluster)?;
    assert!(pins.exists());
    rolling_the_agents_loses_nothing(cluster)
}

fn the_cni_config_is_installed_only_once_the_agent_can_serve(cluster: &Cluster) -> Result<()> {
    let (agent, api_server) = (cluster.agent(HOME), cluster.lab.api_server_pid()?);
    let root = cluster.lab.node_root(HOME)?;
    let (plugin, config) = (
        root.join("opt/cni/bin/seine-cni"),
        root.join("etc/cni/net.d/10-seine.conflist"),
    );
    kill(api_server, Signal::SIGSTOP)?;
    fs::remove_file(&plugin)?;
    fs::remove_file(&config)?;
    agent.kill()?;
    eventually("the agent to run", || agent.get("/livez"))?;
    assert!(agent.get("/readyz").is_err());
    assert!(plugin.exists() && !config.exists());

    kill(api_server, Signal::SIGCONT)?;
    agent.settle()?;
    assert!(config.exists());
    Ok(())
}

fn resizing_the_tables_keeps_the_connections(cluster: &Cluster) -> Result<()> {
    let sizes = [
        "ebpf.maxConnections=200000",
        "ebpf.maxServices=1000",
        "ebpf.maxEndpoints=5000",
        "ovs.maxConnections=200000",
    ];
    let mut tables = vec![("connections", 200_000)];
    if cluster.datapath() == Datapath::Ebpf {
        tables.extend([("services", 1000), ("endpoints", 5000)]);
    }
    // A new connection may have to send a packet again. The datapath's tests show that it survives.
    keeping_what_is_open(cluster, || {
        cluster.configure(&sizes)?;
        for (table, size) in tables {
            let metric = format!("seine_table_capacity{{table=\"{table}\"}}");
            assert_eq!(cluster.agent(HOME).metric(&metric)?, size);
        }
        cluster.configure(&[])
    })
}

fn the_agent_does_not_start_beside_antreas(cluster: &Cluster) -> Result<()> {
    let (lab, agent) = (&cluster.lab, cluster.agent(HOME));
    let folder = lab.node_root(HOME)?.join("run/antrea");
    fs::create_dir_all(&folder)?;
    let antrea = lab
        .namespace(HOME)?
        .run(|| UnixListener::bind(folder.join("cni.sock")))??;
    kill(lab.agent_pid(HOME)?, Signal::SIGKILL)?;
    eventually("a new agent to refuse", || {
        ensure!(
            agent.log().contains("Antrea's agent is running"),
            "none has"
        );
        Ok(())
    })?;
    ensure!(agent.get("/livez").is_err(), "an agent answers");
    // Its file stays, as after a crash.
    drop(antrea);
    agent.settle()?;
    lab.wait_ready()?;
    Ok(fs::remove_dir_all(folder)?)
}
