//! What an Egress carries, and what it leaves alone.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::{Egress, Iptables, Ipv6, Nftables};
use seine_e2e::packet::udp_overhead;
use seine_e2e::{Cluster, Protocol, Server, Service, Stack, Suite, TIMEOUT, eventually};
use serde_json::json;

use super::THIRD;
use super::objects::Pods;
use super::pool::{Pool, on};
use super::sources::{comes_to_leave_from, leaves_from, node_addresses, pods_everywhere};
use crate::kube_proxy::PROXY_OFF;
use crate::mtu::transfers_over_a_narrow_link;

pub fn register(suite: &mut Suite) {
    suite.with_policy(
        &[Egress, Ipv6],
        pods_on_every_node_leave_from_the_egress_ip_with_any_size,
    );
    suite.with_policy(&[Egress], nothing_else_is_captured);
    suite.alone(&[Egress], a_narrow_link_beyond_the_owner_is_discovered);
    suite.with_policy(
        &[Nftables, Egress],
        it_works_beside_either_proxys_node_ports,
    );
    suite.with_values(
        &[Iptables],
        PROXY_OFF,
        it_works_where_kube_proxy_serves_pods,
    );
}

fn pods_on_every_node_leave_from_the_egress_ip_with_any_size(cluster: &Cluster) -> Result<()> {
    let server = Server::start(&cluster.outside)?;
    let service = Service::of(cluster, &[&server])?;
    Pool::during(cluster, json!({}), |pool| {
        let egress = pool.egress(Pods::App("sender"))?;
        egress.owners()?;
        for pod in &pods_everywhere(cluster, "sender")? {
            leaves_from(pod, &server.addresses, &egress.addresses)?;
            // What counts is the endpoint, after translation.
            comes_to_leave_from(pod, &service.addresses, &egress.addresses)?;
            server
                .addresses
                .iter()
                .try_for_each(|&to| carries_any_size(cluster, pod, to))?;
        }
        let bystander = &cluster.client;
        leaves_from(
            bystander,
            &server.addresses,
            &node_addresses(cluster, bystander)?,
        )
    })
}

fn carries_any_size(cluster: &Cluster, pod: &Stack, to: SocketAddr) -> Result<()> {
    pod.connect(to)?.echo(1 << 20)?;
    let full = pod.mtu("eth0")? - udp_overhead(to);
    // This reply fits the link of `outside`, which therefore forbids cutting it. It is lost, and the
    // owner's ICMP error must teach `outside` the path's MTU for the others to pass.
    let mut lesson = pod.flow(to)?;
    lesson.socket.send(&vec![0; full + 1])?;
    lesson.ask(TIMEOUT)?;
    let flow = pod.flow(to)?;
    for size in (full - 2..full + 80).chain([0, 4000, cluster.huge_datagram()]) {
        flow.echo(size)?;
    }
    Ok(())
}

/// Pods and ClusterIPs see the Pod's own address, and no Node sees an Egress IP.
fn the_cluster_is_reached_as_before(
    cluster: &Cluster,
    pods: &[Stack],
    egress_ips: &[IpAddr],
) -> Result<()> {
    let [near, far] = Server::group([&cluster.near, &cluster.far])?;
    let service = Service::of(cluster, &[&far])?;
    for pod in pods {
        pod.reaches_as(&near, pod)?;
        pod.reaches_as(&far, pod)?;
        comes_to_leave_from(pod, &service.addresses, &pod.addresses)?;
    }
    for node in cluster.lab.nodes() {
        let server = Server::start(&cluster.node(node)?)?;
        for (pod, &to) in pods
            .iter()
            .flat_map(|pod| server.addresses.iter().map(move |to| (pod, to)))
        {
            let source = pod.greet(Protocol::Tcp, to)?.source;
            ensure!(
                !egress_ips.contains(&source),
                "{node} saw {} as {source}",
                pod.name
            );
        }
    }
    Ok(())
}

fn nothing_else_is_captured(cluster: &Cluster) -> Result<()> {
    let outside = &cluster.outside;
    let server = Server::start(outside)?;
    // In the lab's `egress.exceptCIDRs`. The Nodes' default route leads to them.
    let mut excepted = outside.clone();
    excepted.addresses = vec!["198.19.17.1".parse()?, "fd5e:0:0:21::1".parse()?];
    excepted
        .addresses
        .iter()
        .try_for_each(|address| outside.add_address(address, "lo"))?;
    let excepted = eventually("the new addresses", || Server::start(&excepted))?;

    Pool::during(cluster, on(&[THIRD]), |pool| {
        let egress = pool.egress(Pods::App("insider"))?;
        egress.owners()?;
        let pods = pods_everywhere(cluster, "insider")?;
        the_cluster_is_reached_as_before(cluster, &pods, &egress.addresses)?;
        for pod in &pods {
            let node = node_addresses(cluster, pod)?;
            leaves_from(pod, &server.addresses, &egress.addresses)?;
            leaves_from(pod, &excepted.addresses, &node)?;

            for (address, via) in pod.addresses.iter().zip(&node) {
                outside.run(&format!("ip route replace {address} via {via}"))?;
            }
            // Its sockets take replies only from the address that they dialled.
            outside
                .reaches_as(&Server::start(pod)?, outside)
                .context("a reply")?;
            for address in &pod.addresses {
                outside.run(&format!("ip route delete {address}"))?;
            }
        }
        let owner = cluster.node(THIRD)?;
        owner
            .reaches_as(&server, &owner)
            .context("the owner's own traffic")
    })
}

fn a_narrow_link_beyond_the_owner_is_discovered(cluster: &Cluster) -> Result<()> {
    Pool::during(cluster, on(&[THIRD]), |pool| {
        let (egress, server) = (pool.egress(Pods::All)?, Server::start(&cluster.outside)?);
        comes_to_leave_from(&cluster.client, &server.addresses, &egress.addresses)?;
        let sources = transfers_over_a_narrow_link(cluster, &cluster.client)?;
        assert_eq!(Vec::from_iter(sources), egress.addresses);
        Ok(())
    })
}

fn it_works_beside_either_proxys_node_ports(cluster: &Cluster) -> Result<()> {
    let server = Server::start(&cluster.outside)?;
    Pool::during(cluster, json!({}), |pool| {
        let egress = pool.egress(Pods::App("proxied"))?;
        egress.owners()?;
        let pods = pods_everywhere(cluster, "proxied")?;
        for pod in &pods {
            leaves_from(pod, &server.addresses, &egress.addresses)?;
        }
        the_cluster_is_reached_as_before(cluster, &pods, &egress.addresses)?;

        // With `Local`, the Pod's replies are addressed to `outside`.
        let backends = Server::group([&pods[0], &pods[1]])?;
        let spec = json!({"type": "NodePort", "externalTrafficPolicy": "Local"});
        let service = Service::create(cluster, json!({"spec": spec}))?;
        service.set_servers(&backends.each_ref())?;
        let mut object = cluster.get(&format!("service/{}", service.name))?;
        let port = serde_json::from_value(object["spec"]["ports"][0]["nodePort"].take())?;
        for (pod, backend) in pods.iter().zip(&backends) {
            for address in node_addresses(cluster, pod)? {
                cluster
                    .outside
                    .settles_on(Protocol::Tcp, (address, port).into(), &[backend])?;
            }
        }
        Ok(())
    })
}

fn it_works_where_kube_proxy_serves_pods(cluster: &Cluster) -> Result<()> {
    it_works_beside_either_proxys_node_ports(cluster)
}
