//! TCP from a standing Pod on each Node to one on every Node, directly and through a Service, and
//! from `outside` through the Nodes' ports.
//!
//! Each path keeps one connection open and opens others. A Node is healthy unless it is cut off or
//! rebooting: with no agent, no controller and no API server it must still carry both.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::record::Count;
use super::{Check, Run};
use crate::echo;
use crate::error::Context;
use crate::{Error, Host, Namespace, Node, Result};

const TICK: Duration = Duration::from_millis(100);
const TICKS_TO_A_NEW_ONE: u32 = 5;

pub fn client(node: Node) -> String {
    format!("client-{node}")
}

/// Its Service has the same name.
pub fn server(node: Node) -> String {
    format!("server-{node}")
}

/// The Service of that server which has a NodePort.
pub fn node_port(node: Node) -> String {
    format!("port-{node}")
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Pod,
    ClusterIp,
    /// This and the next are dialled from `outside`.
    NodePort,
    NodePortLocal,
}

impl Way {
    /// Those that Seine serves with these Helm values.
    pub fn all_with(values: &Value) -> Vec<Self> {
        let has_node_ports = values["antreaProxy"]["proxyAll"] == true;
        let has_local_ports = values["nodePortLocal"]["enable"] == true;
        let mut ways = vec![Self::Pod, Self::ClusterIp];
        ways.extend(has_node_ports.then_some(Self::NodePort));
        ways.extend(has_local_ports.then_some(Self::NodePortLocal));
        ways
    }
}

#[derive(Clone, Copy)]
struct Path {
    /// The client's Node, or the one that `outside` dials.
    from: Node,
    to: Node,
    way: Way,
}

fn paths(run: &Run<'_>) -> Vec<Path> {
    let nodes = || run.outages.keys().copied();
    let pairs = nodes().flat_map(|from| nodes().map(move |to| (from, to)));
    let each = |(from, to)| run.ways.iter().map(move |&way| Path { from, to, way });
    let exists = |it: &Path| it.way != Way::NodePortLocal || it.from == it.to;
    pairs.flat_map(each).filter(exists).collect()
}

impl Path {
    /// Where there are two families, a Pod is dialled in the first and a Service in the second.
    fn ends(self, run: &Run<'_>) -> Option<(Namespace, SocketAddr)> {
        let (known, server) = (run.census.known(), server(self.to));
        let address = match self.way {
            Way::Pod => (*known.pods.get(&server)?.addresses.first()?, echo::PORT).into(),
            Way::ClusterIp => (*known.cluster_ips.get(&server)?.last()?, echo::PORT).into(),
            Way::NodePort => {
                let port = *known.node_ports.get(&node_port(self.to))?;
                (*run.lab.addresses(self.from).ok()?.last()?, port).into()
            }
            Way::NodePortLocal => *known.local_ports.get(&server)?,
        };
        let client = match self.way {
            Way::Pod | Way::ClusterIp => known.pods.get(&client(self.from))?.network.clone(),
            Way::NodePort | Way::NodePortLocal => run.lab.namespace(Host::Outside).ok()?,
        };
        Some((client, address))
    }

    fn dial(self, run: &Run<'_>) -> Result<TcpStream> {
        let (ends, server) = (self.ends(run), server(self.to));
        let (client, address) =
            ends.ok_or_else(|| Error::Failed(format!("{self} has no Pod or no port yet")))?;
        let dialled = client.run(|| echo::dial(address))?;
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
        let (from, server) = (self.from, server(self.to));
        f.write_str("the connection from ")?;
        match self.way {
            Way::Pod => write!(f, "{from} to the Pod {server}"),
            Way::ClusterIp => write!(f, "{from} to the Service {server}"),
            Way::NodePort => write!(f, "outside to {server} by a NodePort on {from}"),
            Way::NodePortLocal => write!(f, "outside to {server} by NodePortLocal"),
        }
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
