//! The keys under `nodePortLocal`, the feature gate, and the Node's address.

use anyhow::{Result, ensure};
use seine_e2e::Setup::Tuned;
use seine_e2e::{AWAY, Cluster, PodSpec, Server, Suite, eventually, repeating, unique};

use super::published::{Published, both, publishing, service_ports};
use super::ways::{behind_a_host_port, only_pod};
use crate::permissions;

pub fn register(suite: &mut Suite) {
    suite
        .alone(
            &[Tuned],
            off_it_has_no_watch_or_port_and_with_the_gate_off_it_says_so_once,
        )
        .extended();
    suite
        .alone(
            &[Tuned],
            a_bad_range_is_reported_and_a_new_one_moves_the_ports,
        )
        .extended();
    suite
        .last(&[Tuned], the_annotation_follows_the_nodes_address)
        .extended();
}

/// How many watches of Pods the API server serves.
fn pod_watches(cluster: &Cluster) -> Result<usize> {
    let page = cluster.kubectl("get --raw /metrics")?;
    let marks = [
        "apiserver_longrunning_requests{",
        r#"resource="pods""#,
        r#"verb="WATCH""#,
    ];
    let series = page
        .lines()
        .filter(|line| marks.iter().all(|mark| line.contains(mark)));
    series
        .map(|line| {
            Ok(line
                .rsplit(' ')
                .next()
                .unwrap_or_default()
                .parse::<usize>()?)
        })
        .sum()
}

fn off_it_has_no_watch_or_port_and_with_the_gate_off_it_says_so_once(
    cluster: &Cluster,
) -> Result<()> {
    let (app, outside, agent) = (unique("app"), &cluster.outside, cluster.agent(AWAY));
    let (pod, mapped, host_ports) =
        behind_a_host_port(cluster, PodSpec::new("pod", AWAY).app(&app))?;
    let server = Server::start(&pod)?;
    let service = publishing(cluster, &app, service_ports(&[server.port]))?;
    let published = Published::becomes(cluster, &pod, &both(&[server.port]))?;
    published.works(outside, &[&server])?;
    let when_off = pod_watches(cluster)? - cluster.lab.nodes().len();

    for (value, complaints) in [
        ("nodePortLocal.enable=false", 0),
        ("featureGates.NodePortLocal=false", 1),
    ] {
        repeating(
            || outside.enters(&host_ports, &mapped),
            || {
                cluster.configure(&[value])?;
                agent.settle()
            },
        )?;
        published.closes(outside)?;
        eventually("the watches and the right to them to go", || {
            let watches = pod_watches(cluster)?;
            ensure!(watches <= when_off, "there are {watches}, not {when_off}");
            let rights = permissions::of_agent(cluster)?;
            ensure!(
                !rights.iter().any(|right| right.contains(" pods")),
                "{rights:?}"
            );
            Ok(())
        })?;
        assert!(!agent.get("/metrics")?.contains("seine_node_port_local"));
        let log = agent.log();
        let ignored = |line: &&str| line.contains("nodePortLocal") && line.contains("ignored");
        assert_eq!(log.lines().filter(ignored).count(), complaints, "{log}");
    }

    cluster.configure(&[])?;
    eventually("the ports to work again", || {
        Published::becomes(cluster, &pod, &both(&[server.port]))?.works(outside, &[&server])
    })?;
    service.delete()
}

fn a_bad_range_is_reported_and_a_new_one_moves_the_ports(cluster: &Cluster) -> Result<()> {
    let ((pod, app), outside) = (only_pod(cluster, AWAY)?, &cluster.outside);
    let server = Server::start(&pod)?;
    let service = publishing(cluster, &app, service_ports(&[server.port]))?;
    let old = Published::becomes(cluster, &pod, &both(&[server.port]))?;

    for range in ["61000-", "62000-61000", "65000-66000", "32000-33000"] {
        cluster.begin_upgrade(&[&format!("nodePortLocal.portRange={range}")])?;
        eventually(&format!("{range} to be reported"), || {
            let log = cluster.agent(AWAY).log();
            let reports =
                |line: &str| line.contains("nodePortLocal.portRange: ") && line.contains(range);
            ensure!(log.lines().any(reports), "the log is {log}");
            Ok(())
        })?;
        old.works(outside, &[&server])?;
    }

    cluster.configure(&["nodePortLocal.portRange=64000-64100"])?;
    let new = eventually("ports in the new range", || {
        let new = Published::becomes(cluster, &pod, &both(&[server.port]))?;
        ensure!(
            new.entries.iter().all(|entry| entry.at.port() >= 64000),
            "it has {:?}",
            new.text
        );
        Ok(new)
    })?;
    new.works(outside, &[&server])?;
    old.closes(outside)?;
    service.delete()
}

fn the_annotation_follows_the_nodes_address(cluster: &Cluster) -> Result<()> {
    let (pod, app) = only_pod(cluster, AWAY)?;
    let server = Server::start(&pod)?;
    publishing(cluster, &app, service_ports(&[server.port]))?;
    let mut expected = Published::becomes(cluster, &pod, &both(&[server.port]))?.entries;

    cluster.lab.change_address(AWAY)?;
    let node = cluster.node(AWAY)?;
    for entry in &mut expected {
        entry.at.set_ip(node.address_for(entry.at));
    }
    let published = eventually("the new address to be published", || {
        let now = Published::read(cluster, &pod)?;
        ensure!(now.entries == expected, "it has {:?}", now.text);
        Ok(now)
    })?;
    published.works(&cluster.outside, &[&server])
}
