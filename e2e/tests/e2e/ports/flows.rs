//! Connections through NodePorts and published ports: telling them apart, and moving UDP flows.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::{Dual, Ipv6, NoEncap};
use seine_e2e::{
    AWAY, Arrivals, Cluster, Entrance, Exposed, Flow, HOME, PodSpec, Protocol, SILENCE, Server,
    Stack, Suite, eventually, packet, repeating, unique,
};
use seine_lab::Datapath;
use serde_json::json;

use super::published::{DEFAULT_RANGE, Published, both, publishing, service_ports};
use super::ways::{self, Ways, kill_sandbox, next_sandbox, only_pod};
use crate::connections::one_source_port_reaches;
use crate::endpoints::udp_follows_the_backend;

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6, NoEncap],
        one_source_port_reaches_one_backend_by_node_ports_and_its_published_port,
    );
    suite.shared(
        &[Dual],
        udp_through_a_node_port_moves_off_a_removed_endpoint,
    );
    suite.shared(
        &[Dual],
        udp_through_a_published_port_moves_to_the_pods_new_sandbox,
    );
    suite.shared(
        &[Dual],
        replies_to_other_pods_and_a_stream_to_a_replaced_pod_never_go_astray,
    );
}

fn one_source_port_reaches_one_backend_by_node_ports_and_its_published_port(
    cluster: &Cluster,
) -> Result<()> {
    let Cluster {
        client,
        near,
        far,
        outside,
        ..
    } = cluster;
    let home = cluster.node(HOME)?;
    for backend in [near, far] {
        let ways = Ways::to(cluster, backend, "backend")?;
        for &direct in &ways.server.addresses {
            let mut entrances = ways.all();
            entrances.retain(|entrance| entrance.tcp.is_ipv4() == direct.is_ipv4());
            one_source_port_reaches(outside, &entrances)?;
            // To Open vSwitch, what the Node translates to a Pod is the same as a direct connection.
            if cluster.datapath() == Datapath::Ebpf {
                entrances.push(direct.into());
            }
            one_source_port_reaches(client, &entrances)?;
            one_source_port_reaches(&home, &entrances)?;
        }
    }
    Ok(())
}

fn flows(clients: &[&Stack], entrances: &[Entrance]) -> Result<Vec<Flow>> {
    let of = |&client: &&Stack| Vec::from_iter(entrances.iter().map(|to| client.flow(to.udp)));
    Ok(clients.iter().flat_map(of).collect::<Result<_, _>>()?)
}

fn udp_through_a_node_port_moves_off_a_removed_endpoint(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client,
        near,
        far,
        outside,
        ..
    } = cluster;
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    for (policy, backends, nodes) in [
        ("Cluster", [far, near], &[&home, &away][..]),
        ("Local", [near, client], &[&home]),
        // The Node itself translates for a host-network endpoint.
        ("Local", [near, &home], &[&home]),
        ("Local", [&home, near], &[&home]),
    ] {
        let [old, new] = Server::group(backends)?;
        let service = Exposed::node_port(cluster, json!({"externalTrafficPolicy": policy}))?;
        service.set_servers(&[&old])?;
        let addresses = Vec::from_iter(nodes.iter().flat_map(|node| service.at(node)));
        let entrances = Entrance::each(&addresses);
        outside.comes_to_enter(&entrances, &old)?;
        udp_follows_the_backend(
            flows(&[outside, &home, client], &entrances)?,
            // A flow that the datapath has moved there moves again, to the Node's own translation.
            usize::from(new.addresses[0].ip() == home.addresses[0]),
            &old,
            || service.set_servers(&[&new]).map(|()| &new),
            || service.set_servers(&[]),
        )
        .with_context(|| format!("{policy}, from {} to {}", old.name, new.name))?;
    }
    Ok(())
}

/// Counts the UDP that a Node sends on to one port of a Pod's addresses, whoever has them by then.
struct Tally<'a> {
    node: &'a Stack,
    table: String,
}

impl<'a> Tally<'a> {
    fn of(node: &'a Stack, server: &Server) -> Result<Self> {
        let table = format!("inet {}", unique("tally"));
        let mut script = format!(
            "nft add table {table} ; add counter {table} sent ; \
             add chain {table} out {{ type filter hook postrouting priority 0 ; }}"
        );
        for to in &server.addresses {
            let (family, ip, port) = (if to.is_ipv4() { "ip" } else { "ip6" }, to.ip(), to.port());
            script += &format!(
                " ; add rule {table} out {family} daddr {ip} udp dport {port} counter name sent"
            );
        }
        node.run(&script)?;
        Ok(Self { node, table })
    }

    fn count(&self) -> Result<u64> {
        let text = self
            .node
            .run(&format!("nft list counter {} sent", self.table))?;
        let mut words = text
            .split_whitespace()
            .skip_while(|word| *word != "packets");
        Ok(words.nth(1).context("no count")?.parse()?)
    }
}

impl Drop for Tally<'_> {
    fn drop(&mut self) {
        let _ = self.node.run(&format!("nft delete table {}", self.table));
    }
}

fn udp_through_a_published_port_moves_to_the_pods_new_sandbox(cluster: &Cluster) -> Result<()> {
    let ((pod, app), node) = (only_pod(cluster, HOME)?, cluster.node(HOME)?);
    let old = Server::start(&pod)?;
    let service = publishing(cluster, &app, service_ports(&[old.port]))?;
    let entrances = Published::entrances(cluster, &pod, old.port)?;
    udp_follows_the_backend(
        flows(&[&cluster.outside, &node, &cluster.client], &entrances)?,
        0,
        &old,
        || {
            kill_sandbox(cluster, &pod)?;
            let mut new = next_sandbox(cluster, &pod)?;
            new.name += "-again";
            Server::on_port(&new, old.port)
        },
        || service.delete(),
    )
}

/// Has `client` dial `server` from each of `ports`, and its Node then forget the flows. The server
/// sends a late reply to each source that it saw, which must not be in the range.
fn dial_out(cluster: &Cluster, client: &Stack, server: &Server, ports: &[u16]) -> Result<()> {
    let (outside, node) = (&cluster.outside, ways::node_of(cluster, client)?);
    let arrivals = Arrivals::at(outside, server.port)?;
    for &to in &server.addresses {
        for &port in ports {
            let connection = client.connect_from(port, to, SILENCE)?;
            connection.echo(1)?;
            connection.abort()?;
            client.flow_from(port, to)?.echo(1)?;
        }
        let family = if to.is_ipv4() { "ipv4" } else { "ipv6" };
        node.run(&format!(
            "conntrack --delete --family {family} --proto udp --orig-port-dst {}",
            to.port()
        ))?;
    }
    let sources = arrivals.take()?;
    ensure!(sources.len() >= ports.len(), "only {sources:?} arrived");
    for source in sources {
        ensure!(
            !DEFAULT_RANGE.contains(&source.port()),
            "a Pod left from {source}"
        );
        let from = SocketAddr::new(outside.address_for(source), server.port);
        packet::send(outside, source, &packet::udp(from, source, b"late")?)?;
    }
    Ok(())
}

fn replies_to_other_pods_and_a_stream_to_a_replaced_pod_never_go_astray(
    cluster: &Cluster,
) -> Result<()> {
    let Cluster {
        client,
        near,
        outside,
        ..
    } = cluster;
    let ((pod, app), node) = (only_pod(cluster, HOME)?, cluster.node(HOME)?);
    let (old, beyond) = (Server::start(&pod)?, Server::start(outside)?);
    publishing(cluster, &app, service_ports(&[old.port]))?;
    let published = Published::becomes(cluster, &pod, &both(&[old.port]))?;
    let tally = Tally::of(&node, &old)?;
    // Refusing the stream would use up what the Node may send `outside`, which other tests await.
    node.sysctl("ipv4/icmp_ratelimit", 0)?;
    node.sysctl("ipv6/icmp/ratelimit", 0)?;
    let dial_out_beside = |backend: &Stack, server: &Server, published: &Published| {
        let arrivals = Arrivals::at(backend, server.port)?;
        let mut ports = Vec::from_iter(published.entries.iter().map(|entry| entry.at.port()));
        ports.extend([*DEFAULT_RANGE.start(), *DEFAULT_RANGE.end()]);
        ports.sort_unstable();
        ports.dedup();
        for pod in [client, near] {
            dial_out(cluster, pod, &beyond, &ports)?;
        }
        // These come after the late replies.
        published.works(outside, &[server])?;
        let senders = arrivals.take()?;
        let strays = senders.iter().any(|sender| sender.port() == beyond.port);
        ensure!(!strays, "{senders:?} reached the backend");
        Ok(())
    };

    let udp = published
        .entries
        .iter()
        .filter(|entry| entry.protocol == Protocol::Udp);
    let source_port = Server::free_port();
    let stream = || {
        for entry in udp.clone() {
            let from = SocketAddr::new(outside.address_for(entry.at), source_port);
            packet::send(outside, entry.at, &packet::udp(from, entry.at, b"stream")?)?;
        }
        Ok(())
    };
    let (at_deletion, successor) = repeating(stream, || {
        eventually("the stream to arrive", || {
            ensure!(old.datagrams() > 0 && tally.count()? > 0, "it has not");
            Ok(())
        })?;
        dial_out_beside(&pod, &old, &published)?;
        ways::delete(cluster, &pod)?;
        let at_deletion = tally.count()?;

        let [successor] = cluster.pods([PodSpec::new("successor", HOME).app(&app)])?;
        let new = Server::on_port(&successor, old.port)?;
        let published = Published::becomes(cluster, &successor, &both(&[new.port]))?;
        dial_out_beside(&successor, &new, &published)?;
        Ok((at_deletion, successor))
    })?;
    assert_ne!(successor.addresses, pod.addresses);
    assert_eq!(
        tally.count()?,
        at_deletion,
        "the stream went to the old address"
    );
    Ok(())
}
