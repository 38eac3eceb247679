//! Pods reach Pods, Nodes and what lies outside.

use anyhow::Result;
use seine_e2e::Setup::{Dual, Iptables, Ipv6, Nftables, NoEncap, Tuned};
use seine_e2e::{AWAY, Cluster, HOME, PodSpec, Server, Setup, Suite, paths};
use seine_lab::image::TOOLBOX;
use serde_json::json;

const EVERY_MODE: &[Setup] = &[Dual, Ipv6, Iptables, Nftables, NoEncap];

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6, Iptables],
        pods_get_an_address_from_each_of_their_nodes_cidrs,
    );
    suite.shared(EVERY_MODE, pods_on_one_node_reach_each_other_and_the_node);
    suite.shared(EVERY_MODE, pods_on_two_nodes_reach_each_other_and_the_nodes);
    suite.shared(EVERY_MODE, outside_sees_the_address_of_the_pods_node);
    suite.shared(&[Dual, Ipv6], pings_are_answered);
    suite.shared(&[Dual, Ipv6], kubelet_can_probe_a_pod);
    suite
        .with_values(
            &[Tuned],
            &["noSNAT=true"],
            with_no_snat_outside_sees_the_pod,
        )
        .extended();
    suite.alone(&[Dual], the_tour_passes);
}

fn pods_get_an_address_from_each_of_their_nodes_cidrs(cluster: &Cluster) -> Result<()> {
    for (pod, node) in [
        (&cluster.client, HOME),
        (&cluster.near, HOME),
        (&cluster.far, AWAY),
    ] {
        let cidrs = cluster.pod_cidrs(node)?;
        assert_eq!(pod.addresses.len(), cidrs.len());
        for (address, cidr) in pod.addresses.iter().zip(cidrs) {
            assert!(cidr.contains(address), "{address} is outside {cidr}");
        }
    }
    Ok(())
}

fn pods_on_one_node_reach_each_other_and_the_node(cluster: &Cluster) -> Result<()> {
    paths::between(cluster, &cluster.client, &cluster.near)
}

fn pods_on_two_nodes_reach_each_other_and_the_nodes(cluster: &Cluster) -> Result<()> {
    paths::between(cluster, &cluster.client, &cluster.far)
}

fn outside_sees_the_address_of_the_pods_node(cluster: &Cluster) -> Result<()> {
    let server = Server::start(&cluster.outside)?;
    cluster.client.reaches_as(&server, &cluster.node(HOME)?)?;
    cluster.far.reaches_as(&server, &cluster.node(AWAY)?)
}

fn pings_are_answered(cluster: &Cluster) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let Cluster {
        client,
        near,
        far,
        outside,
        ..
    } = cluster;
    let from_pod = [near, far, &home, &away, outside].map(|to| (client, to));
    for (from, to) in from_pod.into_iter().chain([(&home, near), (&home, far)]) {
        for address in &to.addresses {
            from.run(&format!("busybox ping -c 1 -W 5 {address}"))?;
        }
    }
    Ok(())
}

fn kubelet_can_probe_a_pod(cluster: &Cluster) -> Result<()> {
    let container = json!({
        "name": "web",
        "image": TOOLBOX,
        "command": ["httpd", "-f", "-p", "8080", "-h", "/etc"],
        "readinessProbe": {"httpGet": {"port": 8080, "path": "/group"}, "periodSeconds": 1},
    });
    let spec = PodSpec::new("probed", AWAY).with(json!({"spec": {"containers": [container]}}));
    // It is Ready only once a probe has passed.
    cluster.pods([spec]).map(drop)
}

fn with_no_snat_outside_sees_the_pod(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client,
        far,
        outside,
        ..
    } = cluster;
    let routes = cluster
        .pod_cidrs(HOME)?
        .into_iter()
        .zip(cluster.lab.addresses(HOME)?);
    let routes: Vec<_> = routes
        .map(|(cidr, node)| format!("{cidr} via {node}"))
        .collect();
    for route in &routes {
        outside.run(&format!("ip route add {route}"))?;
    }
    client.reaches_as(&Server::start(outside)?, client)?;
    outside.reaches_as(&Server::start(client)?, outside)?;
    paths::between(cluster, client, far)?;
    paths::services(cluster)?;
    for route in &routes {
        outside.run(&format!("ip route delete {route}"))?;
    }
    Ok(())
}

fn the_tour_passes(cluster: &Cluster) -> Result<()> {
    let lines = std::cell::RefCell::new(Vec::new());
    let result = seine_lab::tour::run(&cluster.lab, |line| {
        lines.borrow_mut().push(line.to_owned())
    });
    let lines = lines.into_inner();
    let passed = result.is_ok() && lines.iter().all(|line| line.starts_with("ok"));
    assert!(passed, "{result:?}\n{}", lines.join("\n"));
    Ok(())
}
