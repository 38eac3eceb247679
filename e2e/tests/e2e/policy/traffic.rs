//! Policy and all that follows a first packet: open connections, fragments and ICMP errors.

use std::io::ErrorKind;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome;
use seine_e2e::{Cluster, Flow, Grid, SILENCE, Server, Service, Suite, TIMEOUT};

use super::yaml::{antrea_policy, kubernetes_policy};
use crate::mtu::{self, in_fragments};

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Dual],
        a_new_deny_spares_an_open_connection_but_not_a_udp_flow,
    );
    suite.on_grid(
        &[Dual],
        no_fragment_of_a_denied_datagram_arrives_in_either_order,
    );
    suite.on_grid(
        &[Dual],
        under_default_deny_a_closed_port_is_reported_through_a_cluster_ip,
    );
    suite.alone(&[Dual], under_default_deny_a_narrow_link_is_discovered);
}

/// On the Node of `x/a`, and on the other.
const TARGETS: [&str; 2] = ["y/b", "y/a"];

/// A rule of `$x` on the way out, or one of `$y` on the way in.
fn denying(direction: &str, ports: &str) -> String {
    let name = if direction == "egress" {
        "x/deny"
    } else {
        "y/deny"
    };
    let spec = format!(
        "
        priority: 1
        appliedTo: [{{podSelector: {{}}}}]
        {direction}: [{{action: Drop, ports: [{ports}]}}]"
    );
    antrea_policy(name, &spec)
}

/// Runs `send`, and checks that the targets' servers on `port` get no datagram from it.
fn none_arrives(grid: &Grid, port: u16, send: impl FnOnce() -> Result<()>) -> Result<()> {
    let servers = TARGETS.map(|target| grid.server(target, port));
    let before = servers.map(Server::datagrams);
    send()?;
    std::thread::sleep(SILENCE);
    for (target, (server, before)) in TARGETS.iter().zip(servers.iter().zip(before)) {
        // Once it has answered itself, it has counted whatever came earlier.
        for &address in &server.addresses {
            grid.pod(target).flow(address)?.ask(TIMEOUT)?;
        }
        let arrived = server.datagrams() - before - server.addresses.len() as u64;
        ensure!(arrived == 0, "{arrived} datagrams reached {}", server.name);
    }
    Ok(())
}

fn addresses(grid: &Grid, port: u16) -> Vec<SocketAddr> {
    TARGETS.map(|target| grid.addresses(target, port)).concat()
}

fn a_new_deny_spares_an_open_connection_but_not_a_udp_flow(grid: &Grid) -> Result<()> {
    let client = grid.pod("x/a");
    for (direction, port) in [("ingress", 80), ("egress", 81)] {
        let (mut connections, mut denied, mut spared) = (Vec::new(), Vec::new(), Vec::new());
        for (to, other) in addresses(grid, port).into_iter().zip(addresses(grid, 82)) {
            connections.push(client.connect(to)?);
            denied.push(client.flow(to)?);
            spared.push(client.flow(other)?);
        }
        denied
            .iter()
            .chain(&spared)
            .try_for_each(|flow| flow.echo(1))?;

        let ports = format!("{{protocol: TCP, port: {port}}}, {{protocol: UDP, port: {port}}}");
        grid.apply(&denying(direction, &ports))?;
        none_arrives(grid, port, || {
            let send = |flow: &Flow| flow.socket.send(b"late").map(drop);
            Ok(denied.iter().try_for_each(send)?)
        })?;
        spared.iter().try_for_each(|flow| flow.echo(1))?;
        connections.iter().try_for_each(|open| open.echo(100_000))?;
    }
    Ok(())
}

fn no_fragment_of_a_denied_datagram_arrives_in_either_order(grid: &Grid) -> Result<()> {
    let client = grid.pod("x/a");
    let egress = denying("egress", "{protocol: UDP, port: 80}");
    grid.apply(&(egress + &denying("ingress", "{protocol: UDP, port: 81}")))?;
    let fragments_received = || -> Result<Vec<u64>> {
        let names = ["IpReasmReqds", "Ip6ReasmReqds"];
        let counts = TARGETS.map(|target| names.map(|name| grid.pod(target).counter(name)));
        counts.into_iter().flatten().collect()
    };
    let huge = grid.cluster.huge_datagram();
    let cases = [(4000, false), (4000, true), (huge, false), (huge, true)];

    let before = fragments_received()?;
    for port in [80, 81] {
        none_arrives(grid, port, || {
            for to in addresses(grid, port) {
                for (size, reversed) in cases {
                    in_fragments(client, &client.flow(to)?, &vec![0; size], reversed)?;
                }
            }
            Ok(())
        })?;
    }
    assert_eq!(fragments_received()?, before);

    for to in addresses(grid, 82) {
        for (size, reversed) in cases {
            let flow = client.flow(to)?;
            flow.echo_with(size, |payload| {
                in_fragments(client, &flow, payload, reversed)
            })?;
        }
    }
    Ok(())
}

/// Isolates `$x` and `$y` both ways, but for these egress rules of `$x` and ingress rules of `$y`.
/// They must allow nothing on port 80 of the grid.
fn default_deny(grid: &Grid, rule_of_x: &str, rule_of_y: &str) -> Result<()> {
    let deny = |name, rules: String| {
        let spec = format!("  {{podSelector: {{}}, policyTypes: [Ingress, Egress], {rules}}}");
        kubernetes_policy(name, &spec)
    };
    let x = deny("x/deny", format!("egress: [{rule_of_x}]"));
    grid.apply(&(x + &deny("y/deny", format!("ingress: [{rule_of_y}]"))))?;
    let matrix = grid.matrix();
    matrix.becomes(|path| Outcome::dropped_if(path.from("x/* y/*") || path.to("x/* y/*")))
}

fn under_default_deny_a_closed_port_is_reported_through_a_cluster_ip(grid: &Grid) -> Result<()> {
    let (client, servers) = (
        grid.pod("x/a"),
        Server::group(TARGETS.map(|pod| grid.pod(pod)))?,
    );
    let mut addresses = Vec::new();
    for server in &servers {
        addresses.extend(Service::of(grid.cluster, &[server])?.addresses);
    }
    let rule = format!("{{ports: [{{protocol: UDP, port: {}}}]}}", servers[0].port);
    default_deny(grid, &rule, &rule)?;
    drop(servers);
    for to in addresses {
        let refusal = client.flow(to)?.ask(TIMEOUT).map_err(|error| error.kind());
        assert_eq!(refusal, Err(ErrorKind::ConnectionRefused), "to {to}");
    }
    Ok(())
}

fn under_default_deny_a_narrow_link_is_discovered(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        // No rule allows ICMP, or anything from the router that sends it.
        let beyond = "{ports: [{protocol: TCP}, {protocol: UDP}], to: [\
                      {ipBlock: {cidr: 198.19.16.2/32}}, {ipBlock: {cidr: 'fd5e:0:0:20::2/128'}}]}";
        default_deny(grid, beyond, "")?;
        mtu::transfers_over_a_narrow_link(cluster, grid.pod("x/a")).map(drop)
    })
}
