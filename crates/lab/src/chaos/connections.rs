//! TCP from a standing Pod on each Node to one on every Node, directly and through a Service.
//!
//! Each path keeps one connection open and opens others. A Node is healthy unless it is cut off or
//! rebooting: with no agent, no controller and no API server it must still carry both.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use super::record::Count;
use super::{Check, Run};
use crate::echo;
use crate::error::Context;
use crate::{Error, Node, Result};

const TICK: Duration = Duration::from_millis(100);
const TICKS_TO_A_NEW_ONE: u32 = 5;

pub fn client(node: Node) -> String {
    format!("client-{node}")
}

/// Its Service has the same name.
pub fn server(node: Node) -> String {
    format!("server-{node}")
}

#[derive(Clone, Copy)]
struct Path {
    from: Node,
    to: Node,
    by_service: bool,
}

fn paths(run: &Run<'_>) -> Vec<Path> {
    let nodes = || run.outages.keys().copied();
    let pairs = nodes().flat_map(|from| nodes().map(move |to| (from, to)));
    let both = |(from, to)| {
        [false, true].map(|by_service| Path {
            from,
            to,
            by_service,
        })
    };
    pairs.flat_map(both).collect()
}

impl Path {
    /// Where there are two families, a Pod is dialled in the first and a Service in the second.
    fn dial(self, run: &Run<'_>) -> Result<TcpStream> {
        let (known, server) = (run.census.known(), server(self.to));
        let address = match self.by_service {
            true => known.cluster_ips.get(&server).and_then(|it| it.last()),
            false => known.pods.get(&server).and_then(|it| it.addresses.first()),
        };
        let ends = known
            .pods
            .get(&client(self.from))
            .cloned()
            .zip(address.copied());
        drop(known);
        let (client, address) =
            ends.ok_or_else(|| Error::Failed(format!("{self} has no Pod yet")))?;
        let dialled = client
            .network
            .run(|| echo::dial(SocketAddr::new(address, echo::PORT)))?;
        match dialled.could_not(format_args!("open {self}"))? {
            (stream, greeting) if greeting.server == server => Ok(stream),
            (_, greeting) => Err(Error::Failed(format!("{self} reached {}", greeting.server))),
        }
    }

    fn keep(self, run: &Run<'_>) {
        let health = || run.healthy_since(self.from).zip(run.healthy_since(self.to));
        let (mut open, mut tick) = (None::<(_, TcpStream)>, 0_u32);
        while run.is_probing() {
            thread::sleep(TICK);
            let (before, start) = (health(), Instant::now());
            open.take_if(|(since, _)| *since != before);
            if before.is_none() {
                continue;
            }
            tick += 1;
            let done = match &open {
                Some((_, stream)) if !tick.is_multiple_of(TICKS_TO_A_NEW_ONE) => {
                    let done = exchange(stream).could_not(format_args!("go on with {self}"));
                    done.map(|()| Count::Exchanges)
                }
                _ => self.dial(run).map(|stream| {
                    open.get_or_insert((before, stream));
                    Count::ConnectionsOpened
                }),
            };
            match done {
                _ if health() != before || !run.is_probing() => {}
                Ok(count) => {
                    run.record.count(count, 1);
                    run.record.waited(start.elapsed());
                }
                Err(error) => {
                    run.record.fail(Check::Connection, error);
                    open = None;
                }
            }
        }
    }
}

impl std::fmt::Display for Path {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let way = if self.by_service {
            "the Service"
        } else {
            "the Pod"
        };
        write!(
            f,
            "the connection from {} to {way} {}",
            self.from,
            server(self.to)
        )
    }
}

fn exchange(mut stream: &TcpStream) -> io::Result<()> {
    stream.write_all(b"?")?;
    stream.read_exact(&mut [0])
}

pub fn require_all_paths(run: &Run<'_>) -> Result<()> {
    (paths(run).into_iter()).try_for_each(|path| path.dial(run).map(drop))
}

pub fn start<'s>(run: &'s Run<'_>, scope: &'s Scope<'s, '_>) {
    for path in paths(run) {
        scope.spawn(move || path.keep(run));
    }
}
