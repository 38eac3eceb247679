//! Preferring endpoints nearby: the traffic policy, hints and `trafficDistribution`.

use std::io::ErrorKind;

use anyhow::Result;
use seine_e2e::Setup::{Dual, Ipv6};
use seine_e2e::{AWAY, Cluster, Endpoint, HOME, Server, Service, Suite};
use seine_lab::Node;
use serde_json::json;

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6],
        a_local_policy_uses_only_the_nodes_own_endpoints,
    );
    suite.shared(&[Dual], zone_hints_count_only_when_complete_and_of_use);
    suite.shared(&[Dual], node_hints_come_before_zone_hints);
    suite.alone(&[Dual], traffic_distribution_follows_the_nodes_zones);
}

fn set_zone(cluster: &Cluster, node: Node, zone: &str) -> Result<()> {
    let label = format!("topology.kubernetes.io/zone={zone}");
    cluster.kubectl(&format!("label --overwrite node {node} {label}"))?;
    Ok(())
}

fn two_zones(cluster: &Cluster) -> Result<()> {
    set_zone(cluster, HOME, "a")?;
    set_zone(cluster, AWAY, "b")
}

fn a_local_policy_uses_only_the_nodes_own_endpoints(cluster: &Cluster) -> Result<()> {
    let client = &cluster.client;
    let [near, far] = Server::group([&cluster.near, &cluster.far])?;
    let service = Service::create(cluster, json!({"spec": {"internalTrafficPolicy": "Local"}}))?;
    // Without it, a packet that was wrongly left alone would look dropped.
    let _decoy = service.decoy()?;
    service.set_servers(&[&near, &far])?;
    service.gives(client, &[&near])?;
    service.gives(&cluster.far, &[&far])?;

    service.set_servers(&[&far])?;
    for (protocol, to) in service.frontends() {
        client.settles_on_error(protocol, to, ErrorKind::TimedOut)?;
    }
    service.gives(&cluster.far, &[&far])?;

    let terminating = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
    service.set_endpoints(&[Endpoint::with(&near, terminating), Endpoint::ready(&far)])?;
    service.gives(client, &[&near])?;
    service.set_servers(&[])?;
    service.refuses(client)
}

fn zone_hints_count_only_when_complete_and_of_use(cluster: &Cluster) -> Result<()> {
    two_zones(cluster)?;
    let client = &cluster.client;
    let [near, far] = Server::group([&cluster.near, &cluster.far])?;
    let hinted =
        |server, zone| Endpoint::with(server, json!({"hints": {"forZones": [{"name": zone}]}}));
    let auto = json!({"service.kubernetes.io/topology-mode": "Auto"});
    let service = Service::create(cluster, json!({"metadata": {"annotations": auto}}))?;

    // The hint decides, not where the endpoint is.
    service.set_endpoints(&[hinted(&near, "b"), hinted(&far, "a")])?;
    service.gives(client, &[&far])?;
    service.gives(&cluster.far, &[&near])?;
    service.set_endpoints(&[Endpoint::ready(&near), hinted(&far, "a")])?;
    service.gives(client, &[&near, &far])?;
    service.set_endpoints(&[hinted(&near, "b"), hinted(&far, "c")])?;
    service.gives(&cluster.far, &[&near])?;
    service.gives(client, &[&near, &far])
}

fn node_hints_come_before_zone_hints(cluster: &Cluster) -> Result<()> {
    two_zones(cluster)?;
    let [own, near, far] = Server::group([&cluster.client, &cluster.near, &cluster.far])?;
    let hinted = |server, zone, node| {
        let hints = json!({"forZones": [{"name": zone}], "forNodes": [{"name": node}]});
        Endpoint::with(server, json!({"hints": hints}))
    };
    let service = Service::create(
        cluster,
        json!({"spec": {"trafficDistribution": "PreferSameNode"}}),
    )?;
    service.set_endpoints(&[
        hinted(&own, "b", "node9"),
        hinted(&near, "a", "node9"),
        hinted(&far, "a", "node1"),
    ])?;
    service.gives(&cluster.client, &[&far])?;
    // No endpoint is for this Node, so its zone decides.
    service.gives(&cluster.far, &[&own])
}

fn traffic_distribution_follows_the_nodes_zones(cluster: &Cluster) -> Result<()> {
    two_zones(cluster)?;
    let client = &cluster.client;
    let [near, far] = Server::group([&cluster.near, &cluster.far])?;
    let preferring = |what| {
        Service::selecting(
            cluster,
            "backend",
            near.port,
            json!({"trafficDistribution": what}),
        )
    };
    for what in ["PreferClose", "PreferSameZone", "PreferSameNode"] {
        let service = preferring(what)?;
        service.gives(client, &[&near])?;
        service.gives(&cluster.far, &[&far])?;
    }

    // A Node that moves takes that to the Services that it already has.
    let hinted =
        |server, zone| Endpoint::with(server, json!({"hints": {"forZones": [{"name": zone}]}}));
    let service = Service::create(
        cluster,
        json!({"spec": {"trafficDistribution": "PreferClose"}}),
    )?;
    service.set_endpoints(&[hinted(&near, "a"), hinted(&far, "b")])?;
    service.gives(client, &[&near])?;
    set_zone(cluster, HOME, "b")?;
    service.gives(client, &[&far])?;

    preferring("PreferClose")?.gives(client, &[&near, &far])?;
    preferring("PreferSameNode")?.gives(client, &[&near])
}
