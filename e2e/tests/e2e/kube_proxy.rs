//! Sharing the work with kube-proxy, or leaving it all to it.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use seine_e2e::Setup::{Iptables, Nftables};
use seine_e2e::{
    AWAY, Cluster, Exposed, HOME, PORT, Protocol, Server, Service, Suite, eventually, paths,
};
use serde_json::{Value, json};

use crate::permissions;

/// NodePortLocal would watch Services too. Tests with the same values share one upgrade.
pub const PROXY_OFF: &[&str] = &["antreaProxy.enable=false", "nodePortLocal.enable=false"];

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Iptables, Nftables],
        seine_serves_pods_and_kube_proxy_serves_the_rest,
    );
    suite.with_values(
        &[Iptables],
        PROXY_OFF,
        with_the_proxy_off_kube_proxy_serves_pods,
    );
    suite
        .with_values(
            &[Nftables],
            &[
                "featureGates.AntreaProxy=false",
                "nodePortLocal.enable=false",
            ],
            with_the_gate_off_kube_proxy_serves_pods,
        )
        .extended();
    suite.with_values(
        &[Nftables],
        &["antreaProxy.skipServices={default/by-name,10.96.0.50,fd5e:96::50}"],
        skipped_services_are_left_to_kube_proxy,
    );
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Proxy {
    Seine,
    KubeProxy,
}

/// Who translates the client's packets to `to`. Those that reach the Node's own stack with the
/// ClusterIP still on them are kube-proxy's.
fn proxy_of(cluster: &Cluster, protocol: Protocol, to: SocketAddr) -> Result<Proxy> {
    let node = cluster.node(HOME)?;
    let (family, ip) = (if to.is_ipv4() { "ip" } else { "ip6" }, to.ip());
    node.run(&format!(
        "nft add table inet tap ; \
         add chain inet tap tap {{ type filter hook prerouting priority -310 ; }} ; \
         add rule inet tap tap {family} daddr {ip} counter"
    ))?;
    let greeted = cluster.client.greet(protocol, to);
    let unseen = node.run("nft list table inet tap")?.contains("packets 0 ");
    node.run("nft delete table inet tap")?;
    greeted?;
    Ok(if unseen {
        Proxy::Seine
    } else {
        Proxy::KubeProxy
    })
}

/// Makes a Service for each overlay, and then waits until each works through its proxy. Either
/// proxy may be the quicker, so the last Service is checked first: an agent that serves it has seen
/// the others.
fn are_served_by(cluster: &Cluster, cases: &[(Value, Proxy)]) -> Result<()> {
    let servers = Server::group([&cluster.near, &cluster.far])?;
    let mut services = Vec::new();
    for (overlay, proxy) in cases {
        let service = Service::create(cluster, overlay.clone())?;
        service.set_servers(&servers.each_ref())?;
        services.push((service, *proxy));
    }
    for (service, expected) in services.into_iter().rev() {
        for (protocol, to) in service.frontends() {
            eventually(
                &format!("{expected:?} to serve {protocol:?} to {to}"),
                || {
                    let proxy = proxy_of(cluster, protocol, to)?;
                    ensure!(proxy == expected, "{proxy:?} does");
                    Ok(())
                },
            )?;
        }
        service.gives(&cluster.client, &servers.each_ref())?;
    }
    Ok(())
}

/// A Node's own connections to a ClusterIP, and those from outside to a NodePort.
fn kube_proxy_serves_nodes_and_outside(cluster: &Cluster) -> Result<()> {
    let servers = Server::group([&cluster.near, &cluster.far])?;
    let ports = Service::ports(PORT, servers[0].port);
    let spec = json!({"selector": {"app": "backend"}, "ports": ports});
    let service = Exposed::node_port(cluster, spec)?;
    service.gives(&cluster.node(HOME)?, &servers.each_ref())?;
    for client in [&cluster.outside, &cluster.client] {
        client.gets(&service.at(&cluster.node(AWAY)?), &servers.each_ref())?;
    }
    Ok(())
}

fn seine_serves_pods_and_kube_proxy_serves_the_rest(cluster: &Cluster) -> Result<()> {
    are_served_by(cluster, &[(json!({}), Proxy::Seine)])?;
    paths::services(cluster)?;
    kube_proxy_serves_nodes_and_outside(cluster)
}

fn with_the_proxy_off_kube_proxy_serves_pods(cluster: &Cluster) -> Result<()> {
    are_served_by(cluster, &[(json!({}), Proxy::KubeProxy)])?;
    paths::all(cluster)?;
    kube_proxy_serves_nodes_and_outside(cluster)?;
    // Those from before the change are gone too.
    assert_eq!(cluster.agent(HOME).entries("services")?, 0);
    let mut rights = permissions::of_agent(cluster)?;
    rights.retain(|right| !permissions::is_for_egress(right));
    let expected = [
        "create antreaagentinfos.antrea",
        "create events",
        "get antreaagentinfos.antrea",
        "list nodes",
        "update antreaagentinfos.antrea",
        "watch nodes",
    ];
    assert_eq!(rights, expected);
    Ok(())
}

fn with_the_gate_off_kube_proxy_serves_pods(cluster: &Cluster) -> Result<()> {
    with_the_proxy_off_kube_proxy_serves_pods(cluster)
}

fn skipped_services_are_left_to_kube_proxy(cluster: &Cluster) -> Result<()> {
    let by_name = json!({"metadata": {"name": "by-name"}});
    let by_address =
        json!({"spec": {"clusterIP": "10.96.0.50", "clusterIPs": ["10.96.0.50", "fd5e:96::50"]}});
    are_served_by(
        cluster,
        &[
            (by_name, Proxy::KubeProxy),
            (by_address, Proxy::KubeProxy),
            (json!({}), Proxy::Seine),
        ],
    )
}
