//! Nodes join, leave, change address and reboot.

use anyhow::{Result, ensure};
use seine_e2e::Setup::{Dual, Ipv6, NoEncap};
use seine_e2e::{
    AWAY, Cluster, Exposed, HOME, PodSpec, Server, Service, Suite, eventually, paths, without_loss,
};

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Dual, NoEncap],
        a_node_joins_and_leaves_without_disturbing_the_others,
    );
    suite
        .alone(
            &[Dual, Ipv6, NoEncap],
            a_node_changes_address_and_its_pods_keep_their_connections,
        )
        .extended();
    suite.last(&[Dual], a_rebooted_node_builds_its_network_again);
}

fn a_node_joins_and_leaves_without_disturbing_the_others(cluster: &Cluster) -> Result<()> {
    let home = cluster.node(HOME)?;
    let state = || {
        let routes = home.run("ip route show table all proto 94")?;
        anyhow::Ok(routes + &home.run("nft list table inet seine")?)
    };
    let server = Server::start(&cluster.far)?;
    let service = Service::of(cluster, &[&server])?;
    without_loss(cluster, || {
        let node = cluster.lab.add_node()?;
        let [pod] = cluster.pods([PodSpec::new("joined", node)])?;
        paths::between(cluster, &pod, &cluster.client)?;
        paths::between(cluster, &pod, &cluster.far)?;
        service.gives(&pod, &[&server])?;

        let mut traces: Vec<_> = cluster
            .pod_cidrs(node)?
            .iter()
            .map(ToString::to_string)
            .collect();
        assert!(state()?.contains(&traces[0]));
        traces.extend(cluster.lab.addresses(node)?.iter().map(ToString::to_string));
        cluster.lab.remove_node(node)?;
        eventually("the Node to be forgotten", || {
            let state = state()?;
            ensure!(!traces.iter().any(|trace| state.contains(trace)), "{state}");
            Ok(())
        })
    })
}

fn a_node_changes_address_and_its_pods_keep_their_connections(cluster: &Cluster) -> Result<()> {
    let server = Server::start(&cluster.far)?;
    let service = Exposed::node_port(cluster, serde_json::json!({}))?;
    service.set_servers(&[&server])?;
    service.gives(&cluster.client, &[&server])?;
    let addresses = server.addresses.iter().chain(&service.addresses);
    let open = addresses.map(|&to| cluster.client.connect(to));
    let open = open.collect::<Result<Vec<_>, _>>()?;

    cluster.lab.change_address(AWAY)?;
    eventually("the paths to work", || paths::pod_network(cluster))?;
    open.iter()
        .try_for_each(|connection| connection.echo(10_000))?;
    let node_port = service.at(&cluster.node(AWAY)?);
    cluster.outside.gets(&node_port, &[&server])?;
    // The agent's watches ran from the old address.
    paths::services(cluster)?;
    Ok(cluster.lab.wait_ready()?)
}

fn a_rebooted_node_builds_its_network_again(cluster: &Cluster) -> Result<()> {
    let port = Server::free_port();
    let service = Service::selecting(cluster, "backend", port, serde_json::json!({}))?;
    cluster.lab.reboot(AWAY)?;
    cluster.lab.wait_ready()?;

    let far = cluster.pod(&cluster.far.name)?;
    paths::between(cluster, &far, &cluster.client)?;
    far.reaches_as(&Server::start(&cluster.outside)?, &cluster.node(AWAY)?)?;
    let servers = [
        Server::on_port(&cluster.near, port)?,
        Server::on_port(&far, port)?,
    ];
    service.gives(&cluster.client, &servers.each_ref())?;
    service.gives(&cluster.node(AWAY)?, &servers.each_ref())?;
    service.gives(&far, &servers.each_ref())
}
