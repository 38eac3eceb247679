//! Large datagrams, fragments and ICMP errors, through NodePorts and published ports.

use std::io::ErrorKind;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use seine_e2e::Setup::{Dual, Ipv6, NoEncap};
use seine_e2e::packet::udp_overhead;
use seine_e2e::{
    AWAY, Arrivals, Cluster, HOME, Objects, SILENCE, Stack, Suite, TIMEOUT, eventually,
};
use serde_json::json;

use super::ways::{Ways, deny_by_default, node_of, only_pod, rule_ports};
use crate::mtu::{
    any_size_returns_whole, behind_a_narrow_link, in_fragments, knows_the_narrow_link,
    reversed_fragments_return_whole,
};

pub fn register(suite: &mut Suite) {
    // It teaches `outside` a smaller MTU for the Nodes.
    suite.alone(
        &[Dual, NoEncap],
        datagrams_of_any_size_and_reversed_fragments_return_whole,
    );
    suite.alone(
        &[Dual, Ipv6],
        a_nodes_large_datagram_to_another_nodes_port_does_not_narrow_the_tunnel,
    );
    suite.with_policy(
        &[Dual],
        no_fragment_of_a_denied_datagram_arrives_in_either_order,
    );
    suite.with_policy(&[Dual], under_default_deny_a_closed_port_is_reported);
    suite.alone(
        &[Dual],
        under_default_deny_a_narrow_link_to_the_client_is_discovered,
    );
}

fn forget_path_mtus(stack: &Stack) -> Result<()> {
    stack.run("ip -4 route flush cache")?;
    stack.run("ip -6 route flush cache").map(drop)
}

/// Sends a packet that fits the link but not the Pod, and waits until its error has had time to come.
fn send_too_big(sender: &Stack, to: SocketAddr) -> Result<()> {
    forget_path_mtus(sender)?;
    let mut lesson = sender.flow(to)?;
    lesson
        .socket
        .send(&vec![0; sender.mtu("eth0")? - udp_overhead(to)])?;
    eventually("the path to be known", || Ok(lesson.ask(SILENCE)?)).map(drop)
}

/// The path between two Nodes is also the tunnel's.
fn a_nodes_large_datagram_to_another_nodes_port_does_not_narrow_the_tunnel(
    cluster: &Cluster,
) -> Result<()> {
    let Cluster { client, far, .. } = cluster;
    let (home, mtu) = (cluster.node(HOME)?, client.mtu("eth0")?);
    let ways = Ways::to(cluster, far, "backend")?;
    for to in [ways.published, ways.local].concat() {
        send_too_big(&home, to.udp)?;
        // Only IPv4 can afford to learn from the error, since its tunnel packets may be cut.
        if to.udp.is_ipv4() {
            any_size_returns_whole(cluster, &home, to.udp, mtu)?;
        } else {
            home.flow(to.udp)?.echo(mtu - udp_overhead(to.udp))?;
        }
        for &direct in &ways.server.addresses {
            any_size_returns_whole(cluster, client, direct, mtu)?;
            client.connect(direct)?.echo(1 << 20)?;
        }
    }
    forget_path_mtus(&home)
}

fn datagrams_of_any_size_and_reversed_fragments_return_whole(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client,
        near,
        far,
        outside,
        ..
    } = cluster;
    let mtu = client.mtu("eth0")?;
    for backend in [near, far] {
        let ways = Ways::to(cluster, backend, "backend")?;
        let node = node_of(cluster, backend)?;
        for to in ways.all().iter().map(|entrance| entrance.udp) {
            // It may not be cut on the way, so it is lost, and must teach the sender the path's MTU.
            send_too_big(outside, to)?;
            let mut clients = vec![outside, client];
            clients.extend(node.addresses.contains(&to.ip()).then_some(&node));
            for from in clients {
                any_size_returns_whole(cluster, from, to, mtu)?;
                reversed_fragments_return_whole(cluster, from, to)?;
            }
        }
    }
    forget_path_mtus(outside)
}

fn no_fragment_of_a_denied_datagram_arrives_in_either_order(cluster: &Cluster) -> Result<()> {
    let (pod, app) = only_pod(cluster, HOME)?;
    let (allowed, denied) = (
        Ways::to(cluster, &pod, &app)?,
        Ways::to(cluster, &pod, &app)?,
    );
    let clients = [&cluster.outside, &cluster.client, &cluster.far];
    let fragments = || anyhow::Ok(pod.counter("IpReasmReqds")? + pod.counter("Ip6ReasmReqds")?);
    Objects::during(cluster, |objects| {
        deny_by_default(
            objects,
            &app,
            json!({"ports": rule_ports(allowed.server.port)}),
        )?;
        for client in clients {
            for to in denied.all() {
                for (size, reversed) in [
                    (4000, false),
                    (4000, true),
                    (cluster.huge_datagram(), false),
                    (cluster.huge_datagram(), true),
                ] {
                    in_fragments(client, &client.flow(to.udp)?, &vec![0; size], reversed)?;
                }
            }
        }
        // Its silence is also the time for the others to arrive.
        let silence = cluster.outside.flow(denied.published[0].udp)?.ask(SILENCE);
        assert_eq!(
            silence.map_err(|error| error.kind()),
            Err(ErrorKind::TimedOut)
        );
        assert_eq!(fragments()?, 0);

        for client in clients {
            for to in allowed.all() {
                reversed_fragments_return_whole(cluster, client, to.udp)?;
            }
        }
        ensure!(fragments()? > 0, "no fragment is counted");
        Ok(())
    })
}

fn under_default_deny_a_closed_port_is_reported(cluster: &Cluster) -> Result<()> {
    let (pod, app) = only_pod(cluster, AWAY)?;
    pod.sysctl("ipv4/icmp_ratelimit", 0)?;
    pod.sysctl("ipv6/icmp/ratelimit", 0)?;
    let ways = Ways::to(cluster, &pod, &app)?;
    let (entrances, port) = (ways.all(), ways.server.port);
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    Objects::during(cluster, |objects| {
        deny_by_default(objects, &app, json!({"ports": rule_ports(port)}))?;
        drop(ways);
        let arrivals = Arrivals::at(&pod, port)?;
        for client in [
            &cluster.outside,
            &home,
            &away,
            &cluster.client,
            &cluster.far,
        ] {
            for (protocol, to) in entrances.iter().flat_map(|entrance| entrance.frontends()) {
                let path = format!("{protocol:?} from {} to {to}", client.name);
                let refusal = client
                    .greet_within(TIMEOUT, protocol, to)
                    .map_err(|error| error.kind());
                assert_eq!(refusal, Err(ErrorKind::ConnectionRefused), "{path}");
                ensure!(
                    !arrivals.take()?.is_empty(),
                    "{path} was refused on the way"
                );
            }
        }
        Ok(())
    })
}

fn under_default_deny_a_narrow_link_to_the_client_is_discovered(cluster: &Cluster) -> Result<()> {
    let (pod, app) = only_pod(cluster, AWAY)?;
    let ways = Ways::to(cluster, &pod, &app)?;
    Objects::during(cluster, |objects| {
        // No rule allows ICMP, or anything from the router that sends it.
        deny_by_default(
            objects,
            &app,
            json!({"ports": rule_ports(ways.server.port)}),
        )?;
        behind_a_narrow_link(cluster, |beyond| {
            beyond.comes_to_enter(&ways.all(), &ways.server)?;
            for to in ways.all() {
                forget_path_mtus(&pod)?;
                let connection = beyond.connect(to.tcp)?;
                connection.echo(10 << 20)?;
                knows_the_narrow_link(&pod, connection.greeting.source)?;
            }
            Ok(())
        })
    })
}
