//! The source address that a server on `outside` sees.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use seine_e2e::{
    Arrivals, Cluster, PodSpec, Protocol, SILENCE, Server, Stack, TIMEOUT, eventually, packet,
    repeating,
};

/// A Pod on each Node, or two on the first if the lab has only two.
pub fn pods_everywhere(cluster: &Cluster, app: &str) -> Result<[Stack; 3]> {
    let nodes = cluster.lab.nodes();
    cluster.pods([0, 1, 2].map(|index| PodSpec::new(app, nodes[index % nodes.len()]).app(app)))
}

pub fn node_addresses(cluster: &Cluster, pod: &Stack) -> Result<Vec<IpAddr>> {
    Ok(cluster.lab.addresses(pod.node.context("it has no Node")?)?)
}

fn seen_within(limit: Duration, pod: &Stack, to: &[SocketAddr], sources: &[IpAddr]) -> Result<()> {
    assert_eq!(to.len(), sources.len());
    for (&to, &source) in to.iter().zip(sources) {
        for protocol in Protocol::BOTH {
            let seen = pod.greet_within(limit, protocol, to)?.source;
            ensure!(
                seen == source,
                "{protocol:?} from {} came from {seen}, not {source}",
                pod.name
            );
        }
    }
    Ok(())
}

/// Checks that the server at `to` sees `sources` now, over both protocols and in each family.
pub fn leaves_from(pod: &Stack, to: &[SocketAddr], sources: &[IpAddr]) -> Result<()> {
    seen_within(TIMEOUT, pod, to, sources)
}

/// Waits until it does.
pub fn comes_to_leave_from(pod: &Stack, to: &[SocketAddr], sources: &[IpAddr]) -> Result<()> {
    eventually(&format!("{} to leave from {sources:?}", pod.name), || {
        seen_within(SILENCE, pod, to, sources)
    })
}

/// Sends the first packet of a TCP connection and of a UDP flow from each of the Pod's addresses.
fn knock(pod: &Stack, to: &[SocketAddr]) -> Result<()> {
    let families = pod.addresses.iter().zip(to);
    for (&address, &to) in families {
        let from = SocketAddr::new(address, fastrand::u16(16384..32768));
        packet::send(pod, to, &packet::syn(from, to)?)?;
        packet::send(pod, to, &packet::udp(from, to, b"knock")?)?;
    }
    Ok(())
}

/// Runs `work` while the Pods keep opening connections to `outside`, which must see no source
/// but `allowed`.
pub fn never_leaking<T>(
    cluster: &Cluster,
    pods: &[&Stack],
    allowed: &[IpAddr],
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let port = Server::free_port();
    let arrivals = Arrivals::at(&cluster.outside, port)?;
    let to = Vec::from_iter(
        cluster
            .outside
            .addresses
            .iter()
            .map(|&ip| (ip, port).into()),
    );
    let (mut turns, mut seen_any) = (pods.iter().cycle(), false);
    let step = || {
        turns.next().map_or(Ok(()), |pod| knock(pod, &to))?;
        let seen = arrivals.take_addresses()?;
        ensure!(
            seen.iter().all(|it| allowed.contains(it)),
            "outside saw {seen:?}"
        );
        seen_any |= !seen.is_empty();
        Ok(())
    };
    let value = repeating(step, work)?;
    ensure!(seen_any, "outside saw nothing at all");
    Ok(value)
}

/// Checks that nothing from the Pods reaches `outside` now.
pub fn are_dropped(cluster: &Cluster, pods: &[Stack]) -> Result<()> {
    let server = Server::start(&cluster.outside)?;
    let arrivals = Arrivals::at(&cluster.outside, server.port)?;
    pods.iter()
        .try_for_each(|pod| knock(pod, &server.addresses))?;
    // Its silence is also the time for the others to arrive.
    match pods[0].greet_within(SILENCE, Protocol::Udp, server.addresses[0]) {
        Err(error) if error.kind() == ErrorKind::TimedOut => arrivals.none(),
        other => bail!("{other:?}"),
    }
}

/// Runs `work` while the Pod keeps sending on a TCP connection to each address of `server`. Every
/// byte must come back in the end.
pub fn keeping_connections<T>(
    pod: &Stack,
    server: &Server,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let connections = server.addresses.iter().map(|&to| pod.connect(to));
    let connections = connections.collect::<Result<Vec<_>, _>>()?;
    let mut sent = 0;
    let send = || {
        sent += 1;
        for connection in &connections {
            let written = (&connection.stream).write_all(b"?");
            written
                .with_context(|| format!("the connection from {}", connection.greeting.source))?;
        }
        Ok(())
    };
    let value = repeating(send, work)?;
    for connection in &connections {
        // TCP has been backing off.
        connection.stream.set_read_timeout(Some(4 * TIMEOUT))?;
        let echoed = (&connection.stream).read_exact(&mut vec![0; sent]);
        echoed.with_context(|| format!("the echo to {}", connection.greeting.source))?;
    }
    Ok(value)
}
