//! The paths that must work in every configuration, for tests that change the ground under them.

use anyhow::Result;
use serde_json::json;

use crate::{AWAY, Cluster, HOME, Server, Service, Stack};

/// Between two Pods, and between each and the other's Node, in both directions.
pub fn between(cluster: &Cluster, one: &Stack, other: &Stack) -> Result<()> {
    for (from, to) in [(one, other), (other, one)] {
        let server = Server::start(to)?;
        from.reaches_as(&server, from)?;
        for &address in &server.addresses {
            from.connect(address)?.echo(100_000)?;
        }
        if let Some(node) = from.node {
            let node = cluster.node(node)?;
            node.reaches(&server)?;
            to.reaches(&Server::start(&node)?)?;
        }
    }
    Ok(())
}

/// Pods on one Node and on two, Nodes, and `outside` by masquerade.
pub fn pod_network(cluster: &Cluster) -> Result<()> {
    between(cluster, &cluster.client, &cluster.near)?;
    between(cluster, &cluster.client, &cluster.far)?;
    let beyond = Server::start(&cluster.outside)?;
    cluster.client.reaches_as(&beyond, &cluster.node(HOME)?)?;
    cluster.far.reaches_as(&beyond, &cluster.node(AWAY)?)
}

/// A new Service from both Nodes, with Pods, the client itself and Nodes as its endpoints.
pub fn services(cluster: &Cluster) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let pods = Server::group([&cluster.client, &cluster.near, &cluster.far])?;
    let nodes = Server::group([&home, &away])?;
    for servers in [&pods.each_ref()[..], &nodes.each_ref()] {
        let service = Service::create(cluster, json!({}))?;
        service.set_servers(servers)?;
        service.gives(&cluster.client, servers)?;
        service.gives(&cluster.far, servers)?;
    }
    Ok(())
}

pub fn all(cluster: &Cluster) -> Result<()> {
    pod_network(cluster)?;
    services(cluster)
}
