//! The connection table: telling connections apart, and forgetting the right ones.

use std::io::{ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use etherparse::TcpHeaderSlice;
use seine_e2e::Setup::{Dual, Ipv6, Tuned};
use seine_e2e::packet::{self, Raw};
use seine_e2e::{
    AWAY, Cluster, Connection, Entrance, HOME, Protocol, SILENCE, Server, Service, Stack, Suite,
    TIMEOUT, eventually,
};
use seine_lab::Datapath::Ebpf;

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6],
        one_source_port_reaches_one_backend_by_three_addresses,
    );
    suite.shared(
        &[Dual, Ipv6],
        a_backends_closed_port_is_refused_through_the_cluster_ip,
    );
    // Open vSwitch's userspace tracker believes stray resets, and evicts nothing.
    suite
        .alone(
            &[Tuned],
            aborted_connections_leave_the_table_and_a_stray_reset_removes_none,
        )
        .only_on(Ebpf);
    suite.with_values(
        &[Tuned],
        &["ebpf.tcpIdleTimeout=2s", "ovs.tcpIdleTimeout=2s"],
        a_connection_idle_past_the_timeout_works_or_is_reset,
    );
    suite
        .with_values(
            &[Tuned],
            &["ebpf.maxConnections=512"],
            quiet_connections_survive_a_flood_of_short_ones,
        )
        .only_on(Ebpf);
}

fn one_source_port_reaches_one_backend_by_three_addresses(cluster: &Cluster) -> Result<()> {
    let client = &cluster.client;
    for backend in [&cluster.near, &cluster.far] {
        let server = Server::start(backend)?;
        let (one, other) = (
            Service::of(cluster, &[&server])?,
            Service::of(cluster, &[&server])?,
        );
        for family in 0..server.addresses.len() {
            let all = [&one.addresses, &other.addresses, &server.addresses];
            one_source_port_reaches(client, &all.map(|addresses| addresses[family].into()))?;
        }
    }
    Ok(())
}

/// Dials entrances of one server and one family from a single port, at once and in turn. The
/// sockets are connected, so a reply from another address would not count.
pub fn one_source_port_reaches(client: &Stack, entrances: &[Entrance]) -> Result<()> {
    let mut targets = entrances.to_vec();
    for _each_one_first in entrances {
        let port = Server::free_port();
        let mut at_once = Vec::new();
        for to in &targets {
            let mut flow = client.flow_from(port, to.udp)?;
            flow.ask(TIMEOUT)?;
            at_once.push((client.connect_from(port, to.tcp, SILENCE)?, flow));
        }
        for (connection, flow) in &mut at_once {
            connection.echo(1000)?;
            flow.ask(TIMEOUT)?;
        }
        targets.rotate_left(1);
    }

    let port = Server::free_port();
    for to in targets.repeat(3) {
        client.flow_from(port, to.udp)?.ask(TIMEOUT)?;
        let connection = client.connect_from(port, to.tcp, SILENCE)?;
        connection.echo(1000)?;
        connection.abort()?;
    }
    let port = Server::free_port();
    for to in targets {
        let mut stream = client.connect_from(port, to.tcp, SILENCE)?.stream;
        stream.shutdown(Shutdown::Write)?;
        assert_eq!(stream.read(&mut [0])?, 0);
    }
    Ok(())
}

fn a_backends_closed_port_is_refused_through_the_cluster_ip(cluster: &Cluster) -> Result<()> {
    for backend in [
        &cluster.near,
        &cluster.far,
        &cluster.node(AWAY)?,
        &cluster.outside,
    ] {
        let server = Server::start(backend)?;
        let service = Service::of(cluster, &[&server])?;
        drop(server);
        service.refuses(&cluster.client)?;
    }
    Ok(())
}

/// Has each end send a reset that is half the sequence space away from where it should be.
fn send_stray_resets(
    connection: &Connection,
    client: &Stack,
    backend: &Stack,
    port: u16,
) -> Result<()> {
    let (from, to) = (
        connection.stream.local_addr()?,
        connection.stream.peer_addr()?,
    );
    let listening = SocketAddr::new(backend.address_for(to), port);
    let mut resets = Vec::new();
    for (stack, local, remote) in [(client, from, to), (backend, listening, from)] {
        let tap = Raw::open(stack, remote, socket2::Protocol::TCP)?;
        connection.echo(1)?;
        let ports = [remote.port().to_be_bytes(), local.port().to_be_bytes()].concat();
        let segment = tap.receive(|segment| segment.starts_with(&ports))?;
        let next = TcpHeaderSlice::from_slice(&segment)?.acknowledgment_number();
        resets.push((
            stack,
            remote,
            packet::reset(local, remote, next ^ (1 << 31))?,
        ));
    }
    // An acknowledgement that came after the resets would repair any harm that they did.
    socket2::SockRef::from(&connection.stream).set_tcp_quickack(true)?;
    for (stack, remote, reset) in resets {
        packet::send(stack, remote, &reset)?;
    }
    Ok(())
}

fn aborted_connections_leave_the_table_and_a_stray_reset_removes_none(
    cluster: &Cluster,
) -> Result<()> {
    let (client, server) = (&cluster.client, Server::start(&cluster.far)?);
    let service = Service::of(cluster, &[&server])?;
    let mut idle = Vec::new();
    for &to in &service.addresses {
        let connection = client.connect(to)?;
        send_stray_resets(&connection, client, &cluster.far, server.port)?;
        idle.push(connection);
    }

    for &to in service.addresses.iter().cycle().take(10_000) {
        client.connect(to)?.abort()?;
    }
    for (what, expected) in [("fill", 1000..u64::MAX), ("empty", 0..500)] {
        for node in [HOME, AWAY] {
            eventually(&format!("the table on {node} to {what}"), || {
                let entries = cluster.agent(node).entries("connections")?;
                ensure!(expected.contains(&entries), "it has {entries}");
                Ok(())
            })?;
        }
    }
    // Had the stray resets counted, these would have left before the aborted ones.
    Ok(idle.iter().try_for_each(|connection| connection.echo(1))?)
}

fn a_connection_idle_past_the_timeout_works_or_is_reset(cluster: &Cluster) -> Result<()> {
    let servers = Server::group([&cluster.near, &cluster.far, &cluster.outside])?;
    let (mut direct, mut translated) = (Vec::new(), Vec::new());
    for server in &servers {
        for &to in &server.addresses {
            direct.push(cluster.client.connect(to)?);
        }
        let service = Service::of(cluster, &[server])?;
        for &to in &service.addresses {
            translated.push(cluster.client.connect(to)?);
        }
    }

    // The silence is the test's input: more than twice the timeout.
    thread::sleep(Duration::from_secs(5));
    direct
        .iter()
        .try_for_each(|connection| connection.echo(1))?;
    for connection in translated {
        assert_eq!(
            connection.echo(1).map_err(|error| error.kind()),
            Err(ErrorKind::ConnectionReset)
        );
    }
    Ok(())
}

fn quiet_connections_survive_a_flood_of_short_ones(cluster: &Cluster) -> Result<()> {
    let (client, agents) = (&cluster.client, [cluster.agent(HOME), cluster.agent(AWAY)]);
    let capacity = agents[0].metric("seine_table_capacity{table=\"connections\"}")?;
    assert_eq!(capacity, 512);
    let servers = Server::group([&cluster.near, &cluster.far])?;
    let service = Service::of(cluster, &servers.each_ref())?;
    let addresses = || service.addresses.iter().copied().cycle();
    let quiet = addresses().take(100).map(|to| client.connect(to));
    let quiet = quiet.collect::<Result<Vec<_>, _>>()?;

    let counted = || anyhow::Ok(agents[0].drops("table_full")? + agents[1].drops("table_full")?);
    let mut refusals = counted()?;
    for protocol in Protocol::BOTH {
        for to in addresses().take(5 * 512) {
            let limit = if protocol == Protocol::Tcp {
                SILENCE
            } else {
                TIMEOUT
            };
            refusals += u64::from(client.greet_within(limit, protocol, to).is_err());
        }
    }
    quiet.iter().try_for_each(|connection| connection.echo(1))?;
    eventually(&format!("{refusals} refusals to be counted"), || {
        let counted = counted()?;
        ensure!(counted >= refusals, "{counted} are");
        Ok(())
    })
}
