//! A step of the tour: an agent is killed while its Node carries traffic.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};

use crate::component::{Component, Components};
use crate::echo::{self, PORT, TIMEOUT};
use crate::error::Context;
use crate::namespace::finish;
use crate::wait::PATIENCE;
use crate::workload::Pod;
use crate::{Error, Lab, Node, Result, wait_for};

const INTERVAL: Duration = Duration::from_millis(10);

/// Kills the agent of the client's Node, and probes until its successor is ready.
pub fn under_traffic(lab: &Lab, client: &Pod, peer: &Pod, service: IpAddr) -> Result<String> {
    let udp = |pod: &Pod| {
        let socket = pod.network.run(|| UdpSocket::bind((pod.addresses[0], 0)))?;
        socket.could_not("make a UDP socket")
    };
    let probe = Probe {
        service: SocketAddr::new(service, PORT),
        here: udp(client)?,
        there: udp(peer)?,
    };
    let (flowing, started) = mpsc::channel();
    let (stop, stopped) = mpsc::channel();
    thread::scope(|scope| {
        let traffic = scope.spawn(|| client.network.run(move || probe.run(&flowing, &stopped)));
        // If the probe fails at once there is nothing to kill under, and its error says why.
        let outage = started
            .recv()
            .ok()
            .map(|()| replace_agent(lab, client.node));
        drop(stop);
        let rounds = finish(traffic)?.could_not("keep traffic flowing")?;
        Ok(format!(
            "back on {} in {:.1?}; meanwhile an open connection, {rounds} new ones and {} datagrams lost nothing",
            client.node,
            outage.transpose()?.unwrap_or_default(),
            rounds * 2,
        ))
    })
}

fn replace_agent(lab: &Lab, node: Node) -> Result<Duration> {
    let restarts = Components::fetch(lab)?
        .on(Component::Agent, node)
        .map(|agent| agent.restarts);
    let start = Instant::now();
    kill(lab.agent_pid(node)?, Signal::SIGKILL).could_not("kill the agent")?;
    wait_for(
        "the agent to come back",
        PATIENCE,
        || match Components::fetch(lab)?.on(Component::Agent, node) {
            Some(agent) if agent.ready && Some(agent.restarts) > restarts => Ok(start.elapsed()),
            _ => Err(Error::Failed("it is not ready".into())),
        },
    )
}

struct Probe {
    service: SocketAddr,
    here: UdpSocket,
    there: UdpSocket,
}

impl Probe {
    /// Returns the number of rounds. TCP would hide a lost packet, which the datagrams do not.
    fn run(&self, flowing: &Sender<()>, stopped: &Receiver<()>) -> io::Result<u32> {
        let (mut open, _) = echo::dial(self.service)?;
        let mut rounds = 0;
        loop {
            let named = |what| {
                move |error| io::Error::other(format!("{what} failed in round {rounds}: {error}"))
            };
            open.write_all(b"?")
                .and_then(|()| open.read_exact(&mut [0]))
                .map_err(named("the open connection"))?;
            echo::dial(self.service).map_err(named("a new connection"))?;
            for (from, to) in [(&self.here, &self.there), (&self.there, &self.here)] {
                to.set_read_timeout(Some(TIMEOUT))?;
                from.send_to(b"?", to.local_addr()?)
                    .and_then(|_| to.recv(&mut [0]))
                    .map_err(named("a datagram"))?;
            }
            rounds += 1;
            if rounds == 1 {
                flowing.send(()).map_err(io::Error::other)?;
            }
            if stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
                return Ok(rounds);
            }
        }
    }
}
