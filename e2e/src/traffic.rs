//! Steady traffic on every kind of path, to show that something loses none of it.

use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{AWAY, Cluster, Connection, Flow, HOME, Server, Service, Stack, TIMEOUT};

const INTERVAL: Duration = Duration::from_millis(10);

/// Runs `disturb` while each path keeps a connection open, a UDP flow going and new connections
/// coming. Fails on a reset, a lost datagram, a SYN sent twice or a flow that changes server.
pub fn without_loss<T>(cluster: &Cluster, disturb: impl FnOnce() -> Result<T>) -> Result<T> {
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
            probes.push(Probe::open(from, to)?);
        }
    }
    let resent = || -> Result<u64> {
        let count = |stack: &Stack| stack.counter("TcpExtTCPSynRetrans");
        Ok(count(client)? + count(far)?)
    };
    let resent_before = resent()?;

    let (stop, stopped) = mpsc::channel::<()>();
    let value = thread::scope(|scope| {
        let traffic = scope.spawn(move || {
            loop {
                // One whole round comes after the end.
                let last = stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
                probes.iter_mut().try_for_each(Probe::round)?;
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
    to: SocketAddr,
    connection: Connection,
    flow: Flow,
    flow_server: String,
}

impl<'a> Probe<'a> {
    fn open(from: &'a Stack, to: SocketAddr) -> Result<Self> {
        let mut flow = from.flow(to)?;
        Ok(Self {
            from,
            to,
            connection: from.connect(to)?,
            flow_server: flow.ask(TIMEOUT)?.server,
            flow,
        })
    }

    fn round(&mut self) -> Result<()> {
        self.connection.echo(1).context("the open connection")?;
        // A reset, so that TIME_WAIT does not use up the ports.
        self.from
            .connect(self.to)
            .context("a new connection")?
            .abort()?;
        let (old, new) = (&self.flow_server, self.flow.ask(TIMEOUT)?.server);
        ensure!(*old == new, "UDP to {} moved from {old} to {new}", self.to);
        Ok(())
    }
}
