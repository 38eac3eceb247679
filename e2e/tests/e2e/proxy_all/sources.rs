//! `loadBalancerSourceRanges`.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use seine_e2e::Setup::{Dual, Reference};
use seine_e2e::{AWAY, Cluster, Expected, Exposed, HOME, PodSpec, Server, Suite, Survey};
use seine_lab::Network;
use serde_json::json;

use super::ports_with_sctp;

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual, Reference], only_clients_in_the_ranges_are_admitted);
}

fn admits(cluster: &Cluster, ranges: &[IpNet], client: IpAddr) -> bool {
    let in_family = |range: &IpNet| range.addr().is_ipv4() == client.is_ipv4();
    let is_open = match cluster.lab.options().network {
        // kube-proxy leaves a family open if no range is of it. Seine admits only what is listed.
        Network::Reference => !ranges.iter().any(in_family),
        Network::Seine => ranges.is_empty(),
    };
    is_open || ranges.iter().any(|range| range.contains(&client))
}

fn only_clients_in_the_ranges_are_admitted(cluster: &Cluster) -> Result<()> {
    let (home, away, outside) = (cluster.node(HOME)?, cluster.node(AWAY)?, &cluster.outside);
    let [pod] = cluster.pods([PodSpec::new("pod", HOME)])?;
    let stacks = [&cluster.near, &cluster.far, &home];
    let servers = Server::group(stacks)?;
    let [near, far, on_node] = &servers;
    let mut services = Vec::new();
    // The last is translated by the host alone.
    for (policy, server) in [("Cluster", far), ("Local", near), ("Local", on_node)] {
        let spec = json!({"externalTrafficPolicy": policy, "ports": ports_with_sctp()});
        let service = Exposed::load_balancer(cluster, spec)?;
        service.set_servers(&[server])?;
        services.push((format!("{policy} to {}", server.name), service, server));
    }

    let hosts = |addresses: &[IpAddr]| Vec::from_iter(addresses.iter().copied().map(IpNet::from));
    for ranges in [
        hosts(&outside.addresses),
        cluster.pod_cidrs(HOME)?,
        hosts(&outside.addresses[..1]),
        [hosts(&home.addresses), hosts(&away.addresses)].concat(),
        Vec::new(),
    ] {
        let mut survey = Survey::of(&servers.each_ref()).with_sctp(&stacks);
        for (label, service, server) in &services {
            service.patch(json!({"spec": {"loadBalancerSourceRanges": ranges}}))?;
            let label = format!("{label}, {ranges:?}");
            for client in [outside, &home, &pod] {
                let answer = || Expected::answer(server);
                // The ranges guard the load balancer's address alone.
                survey.row(&label, client, &service.at(&home), answer());
                for &to in &service.balancer {
                    let admitted = admits(cluster, &ranges, client.address_for(to));
                    survey.row(&label, client, &[to], answer().only_if(admitted));
                }
            }
        }
        survey.becomes()?;
    }
    Ok(())
}
