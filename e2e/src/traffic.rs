//! Steady traffic on every kind of path, to show that something loses none of it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{AWAY, Cluster, Connection, Entrance, Flow, HOME, Server, Service, Stack, TIMEOUT};

const INTERVAL: Duration = Duration::from_millis(10);

/// Runs `disturb` while each path keeps a connection open, a UDP flow going and new connections
/// coming. Fails on a reset, a lost datagram, a SYN sent twice or a flow that changes server.
pub fn without_loss<T>(cluster: &Cluster, disturb: impl FnOnce() -> Result<T>) -> Result<T> {
    without_loss_on(cluster, &[], disturb)
}

/// The same on more paths, each from a client to a [`Server`].
pub fn without_loss_on<T>(
    cluster: &Cluster,
    more: &[(&Stack, Entrance)],
    disturb: impl FnOnce() -> Result<T>,
) -> Result<T> {
    probed(cluster, more, &[use_what_is_open, open_another], disturb)
}

/// The same, with no new connections.
pub fn keeping_what_is_open<T>(
    cluster: &Cluster,
    disturb: impl FnOnce() -> Result<T>,
) -> Result<T> {
    probed(cluster, &[], &[use_what_is_open], disturb)
}

type Step = fn(&mut Probe<'_>) -> Result<()>;

fn probed<T>(
    cluster: &Cluster,
    more: &[(&Stack, Entrance)],
    steps: &[Step],
    disturb: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Cluster {
        client,
        near,
        far,
        outside,
        ..
    } = cluster;
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let [near_server, far_server, beyond, on_node] = Server::group([near, far, outside, &away])?;
    let service = Service::of(cluster, &[&near_server, &far_server, &on_node])?;
    service.gives(far, &[&near_server, &far_server, &on_node])?;
    let paths = [
        (client, &near_server.addresses),
        (client, &far_server.addresses),
        (client, &beyond.addresses),
        (client, &service.addresses),
        (far, &service.addresses),
        (&home, &far_server.addresses),
    ];
    let mut probes = Vec::new();
    for (from, addresses) in paths {
        for &to in addresses {
            probes.push(Probe::open(from, to.into())?);
        }
    }
    for &(from, to) in more {
        probes.push(Probe::open(from, to)?);
    }
    // Not the Nodes, whose other programs dial what is down.
    let mut counted = vec![client, far];
    counted.extend(
        more.iter()
            .any(|(from, _)| from.name == outside.name)
            .then_some(outside),
    );
    let resent = || -> Result<u64> {
        let count = |stack: &&Stack| stack.counter("TcpExtTCPSynRetrans");
        counted.iter().map(count).sum()
    };
    let resent_before = resent()?;

    let (stop, stopped) = mpsc::channel::<()>();
    let value = thread::scope(|scope| {
        let traffic = scope.spawn(move || {
            loop {
                // One whole round comes after the end.
                let last = stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
                for probe in &mut probes {
                    steps.iter().try_for_each(|step| step(probe))?;
                }
                if last {
                    return anyhow::Ok(());
                }
            }
        });
        let value = {
            let _stop = stop;
            disturb()
        };
        let traffic = traffic.join().map_err(|_| anyhow!("the probes panicked"))?;
        traffic.context("traffic was lost").and(value)
    })?;
    ensure!(resent()? == resent_before, "a SYN was sent again");
    Ok(value)
}

struct Probe<'a> {
    from: &'a Stack,
    to: Entrance,
    connection: Connection,
    flow: Flow,
    flow_server: String,
}

impl<'a> Probe<'a> {
    fn open(from: &'a Stack, to: Entrance) -> Result<Self> {
        let mut flow = from.flow(to.udp)?;
        Ok(Self {
            from,
            to,
            connection: from.connect(to.tcp)?,
            flow_server: flow.ask(TIMEOUT)?.server,
            flow,
        })
    }
}

fn use_what_is_open(probe: &mut Probe<'_>) -> Result<()> {
    probe.connection.echo(1).context("the open connection")?;
    let (old, new) = (&probe.flow_server, probe.flow.ask(TIMEOUT)?.server);
    ensure!(
        *old == new,
        "UDP to {} moved from {old} to {new}",
        probe.to.udp
    );
    Ok(())
}

fn open_another(probe: &mut Probe<'_>) -> Result<()> {
    let connection = probe
        .from
        .connect(probe.to.tcp)
        .context("a new connection")?;
    // A reset, so that TIME_WAIT does not use up the ports.
    Ok(connection.abort()?)
}
