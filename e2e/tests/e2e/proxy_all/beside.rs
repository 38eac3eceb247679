//! `proxyAll` while kube-proxy still runs, and the way from one to the other.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::{Iptables, Nftables};
use seine_e2e::{
    AWAY, Cluster, Exposed, HOME, SILENCE, Server, Service, Stack, Suite, TIMEOUT, eventually,
    repeating,
};
use seine_lab::KubeProxy;
use seine_model::wiring::{ALIASES_V4, ALIASES_V6};
use serde_json::json;

use super::health::proxy_reports;
use super::table::with_table;

const PROXY_ALL: &str = "antreaProxy.proxyAll=true";
const PORT_TAKEN: &str = "cannot listen for health checks";

pub fn register(suite: &mut Suite) {
    suite.with_values(
        &[Iptables, Nftables],
        &[
            PROXY_ALL,
            "antreaProxy.disableServiceHealthCheckServer=true",
        ],
        seine_takes_every_connection_ahead_of_kube_proxy,
    );
    suite
        .last(&[Iptables, Nftables], kube_proxy_is_replaced_without_loss)
        .extended();
}

/// Waits until kube-proxy has rules for the Service's endpoints.
fn kube_proxy_has(cluster: &Cluster, node: &Stack, service: &Service) -> Result<()> {
    let list = match cluster.lab.options().kube_proxy {
        KubeProxy::Nftables => "nft list chains",
        _ => "iptables-nft-save --table nat",
    };
    eventually("kube-proxy's rules", || {
        let chains = node.run(list)?;
        let name = format!("default/{}", service.name);
        let found = [":", "/"].map(|end| chains.contains(&format!("{name}{end}")));
        ensure!(found.contains(&true), "none is for {name}");
        Ok(())
    })
}

/// Runs `work`, and checks that the Node translated connections to aliases and to nothing else that
/// it sent on. kube-proxy translates straight to an endpoint.
fn carried_by_seine(node: &Stack, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let table = format!(
        "table inet tap {{
            counter seine {{}}
            counter other {{}}
            chain tap {{
                type filter hook postrouting priority filter
                ct state != new accept
                ct status & dnat == 0 accept
                ip daddr {ALIASES_V4} counter name seine accept
                ip6 daddr {ALIASES_V6} counter name seine accept
                counter name other
            }}
        }}"
    );
    node.feed("nft --file -", &table)?;
    let result = work();
    let is_zero = |name| {
        let counter = node.run(&format!("nft list counter inet tap {name}"))?;
        anyhow::Ok(counter.contains("packets 0 "))
    };
    let unused = [is_zero("seine")?, is_zero("other")?];
    node.run("nft delete table inet tap")?;
    result?;
    ensure!(!unused[0], "no connection went to an alias");
    ensure!(unused[1], "kube-proxy translated a connection");
    Ok(())
}

fn seine_takes_every_connection_ahead_of_kube_proxy(cluster: &Cluster) -> Result<()> {
    let home = cluster.node(HOME)?;
    with_table(cluster, |survey, last| {
        kube_proxy_has(cluster, &home, last)?;
        survey.comes_true()?;
        // A round may fail: each sync of kube-proxy deletes the UDP entries that are not its own,
        // which loses the answers that are under way.
        carried_by_seine(&home, || survey.comes_true())
    })?;
    // Health checks are kube-proxy's, and the agent does not even try for their ports.
    proxy_reports(cluster, HOME, true)?;
    ensure!(!cluster.agent(HOME).log().contains(PORT_TAKEN), "it tried");
    Ok(())
}

fn kube_proxy_is_replaced_without_loss(cluster: &Cluster) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let servers = Server::group([&cluster.far, &away, &cluster.near])?;
    let mut paths: Vec<(&Stack, SocketAddr)> = Vec::new();
    for (server, policy) in servers.iter().zip(["Cluster", "Cluster", "Local"]) {
        let service = Exposed::load_balancer(cluster, json!({"externalTrafficPolicy": policy}))?;
        service.set_servers(&[server])?;
        for (client, addresses) in [
            (&cluster.outside, &service.at(&home)),
            (&cluster.outside, &service.balancer),
            (&home, &service.addresses),
            (&cluster.client, &service.at(&home)),
        ] {
            client.gets(addresses, &[server])?;
            paths.extend(addresses.iter().map(|&to| (client, to)));
        }
    }
    let mut probes = Vec::new();
    for &(client, to) in &paths {
        probes.push((client, to, client.connect(to)?, client.flow(to)?));
    }
    // Not the Node's: its other programs dial the controllers, which the upgrade replaces.
    let resent = || -> Result<u64> {
        let count = |client: &Stack| client.counter("TcpExtTCPSynRetrans");
        Ok(count(&cluster.outside)? + count(&cluster.client)?)
    };
    let resent_before = resent()?;
    let probe = || {
        for (client, to, open, flow) in &mut probes {
            open.echo(1)
                .context("a connection that kube-proxy opened")?;
            client.connect(*to)?.abort()?;
            // Each proxy deletes the other's UDP entries, and with them an answer under way.
            flow.ask(SILENCE).or_else(|_| flow.ask(TIMEOUT))?;
        }
        Ok(())
    };

    let direct = format!("kubeAPIServerOverride={}", cluster.lab.api_server_url());
    repeating(probe, || {
        cluster.configure(&[PROXY_ALL, &direct])?;
        carried_by_seine(&home, || {
            let connect = |&(client, to): &(&Stack, _)| Ok(client.connect(to)?.abort()?);
            paths.iter().try_for_each(connect)
        })?;
        for node in [HOME, AWAY] {
            eventually("the agent to find its health port taken", || {
                ensure!(cluster.agent(node).log().contains(PORT_TAKEN), "it has not");
                Ok(())
            })?;
            cluster.lab.remove_kube_proxy(node)?;
            proxy_reports(cluster, node, true)?;
        }
        Ok(())
    })?;
    ensure!(resent()? == resent_before, "a SYN was sent again");
    let rules = home.run("nft list ruleset")?;
    ensure!(
        !rules.contains("KUBE-SERVICES") && !rules.contains("kube-proxy"),
        "{rules}"
    );
    with_table(cluster, |survey, _| survey.becomes())
}
