//! Who has an address, by the Nodes' links and by what `outside` hears on its own.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{LinkAddr, bind};
use seine_e2e::{Cluster, Stack, within};
use seine_lab::Node;
use serde_json::Value;
use socket2::{Domain, Socket, Type};

type Mac = [u8; 6];

/// How long a second answer has to follow the first. Both are sent by kernels, at once.
const ECHO: Duration = Duration::from_millis(20);
/// Well under the 30 s after which an owner announces its addresses anyway.
const ANNOUNCEMENT: Duration = Duration::from_secs(15);

fn entry(stack: &Stack, address: IpAddr) -> Result<Option<Value>> {
    let links = stack.run(&format!("ip -json address show to {address}"))?;
    let links: Vec<Value> = serde_json::from_str(&links)?;
    let mut entries = links
        .iter()
        .flat_map(|link| link["addr_info"].as_array())
        .flatten();
    Ok(entries
        .find(|it| it["local"] == address.to_string())
        .cloned())
}

/// The Nodes that have the address on a link.
pub fn holders(cluster: &Cluster, address: IpAddr) -> Result<Vec<Node>> {
    let mut holders = Vec::new();
    for node in cluster.lab.nodes() {
        holders.extend(entry(&cluster.node(node)?, address)?.map(|_| node));
    }
    Ok(holders)
}

/// When the Node's kernel will drop the address, to within a second. `None` is never.
pub fn lapses(cluster: &Cluster, node: Node, address: IpAddr) -> Result<Option<Instant>> {
    let entry = entry(&cluster.node(node)?, address)?;
    let mut entry = entry.with_context(|| format!("{node} lacks {address}"))?;
    let seconds: u32 = serde_json::from_value(entry["valid_life_time"].take())?;
    Ok((seconds != u32::MAX).then(|| Instant::now() + Duration::from_secs(seconds.into())))
}

fn eth0(stack: &Stack) -> Result<LinkAddr> {
    let find = || {
        let mut entries = getifaddrs()?.filter(|entry| entry.interface_name == "eth0");
        let link = entries.find_map(|entry| entry.address?.as_link_addr().copied());
        link.context("there is no eth0")
    };
    stack.namespace.run(find)?
}

fn mac(stack: &Stack) -> Result<Mac> {
    eth0(stack)?.addr().context("eth0 has no MAC")
}

/// Makes the neighbour cache of `outside` lead to `node` for each address.
pub fn mislead_outside(cluster: &Cluster, addresses: &[IpAddr], node: Node) -> Result<()> {
    let mac = eth0(&cluster.node(node)?)?;
    addresses.iter().try_for_each(|address| {
        let line = format!("ip neighbour replace {address} dev eth0 lladdr {mac} nud stale");
        cluster.outside.run(&line).map(drop)
    })
}

/// Waits until the neighbour cache of `outside` leads to `node` for each address. Sends nothing.
pub fn outside_learns(cluster: &Cluster, addresses: &[IpAddr], node: Node) -> Result<()> {
    let mac = eth0(&cluster.node(node)?)?.to_string();
    addresses.iter().try_for_each(|address| {
        within(
            ANNOUNCEMENT,
            &format!("outside to find {address} at {node}"),
            || {
                let cached = cluster
                    .outside
                    .run(&format!("ip neighbour show {address}"))?;
                ensure!(cached.contains(&mac), "it has {cached:?}");
                Ok(())
            },
        )
    })
}

/// Asks the whole link from `outside`, by ARP or ND, past its kernel's cache.
pub struct Asker<'a> {
    outside: &'a Stack,
    link: LinkAddr,
    nodes: BTreeMap<Mac, Node>,
}

impl<'a> Asker<'a> {
    pub fn new(cluster: &'a Cluster) -> Result<Self> {
        let nodes = cluster.lab.nodes().into_iter();
        let nodes = nodes.map(|node| Ok((mac(&cluster.node(node)?)?, node)));
        Ok(Self {
            outside: &cluster.outside,
            link: eth0(&cluster.outside)?,
            nodes: nodes.collect::<Result<_>>()?,
        })
    }

    /// The Nodes that answer one question.
    pub fn ask(&self, address: IpAddr) -> Result<Vec<Node>> {
        let own = self.link.addr().context("eth0 has no MAC")?;
        let question = question(own, self.outside.address_for((address, 0).into()), address)?;
        // A new socket holds no answer to an earlier question.
        let ether_type = u16::from_ne_bytes([question[12], question[13]]);
        let open = || {
            Socket::new(
                Domain::PACKET,
                Type::RAW,
                Some(i32::from(ether_type).into()),
            )
        };
        let socket = self.outside.namespace.run(open)??;
        bind(socket.as_raw_fd(), &self.link)?;
        socket.set_read_timeout(Some(ECHO))?;
        socket.send(&question)?;

        let (asked, mut nodes, mut frame) = (Instant::now(), Vec::new(), [0; 128]);
        loop {
            // What has come is read, however late this thread runs.
            socket.set_nonblocking(asked.elapsed() > ECHO)?;
            match (&socket).read(&mut frame) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Ok(length) if frame[..6] == own && answers_for(&frame[..length], address) => {
                    let node = self.nodes.get(&frame[6..12]);
                    nodes.push(*node.context("a stranger answered")?);
                }
                other => drop(other?),
            }
        }
        nodes.sort();
        nodes.dedup();
        Ok(nodes)
    }
}

fn question(own: Mac, from: IpAddr, target: IpAddr) -> Result<Vec<u8>> {
    match (from, target) {
        (IpAddr::V4(from), IpAddr::V4(target)) => {
            let request = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
            let parts: [&[u8]; 7] = [
                &[0xff; 6],
                &own,
                &request,
                &own,
                &from.octets(),
                &[0; 6],
                &target.octets(),
            ];
            Ok(parts.concat())
        }
        (IpAddr::V6(from), IpAddr::V6(target)) => {
            let [.., a, b, c] = target.octets();
            let solicited = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c];
            let mut frame = Vec::new();
            PacketBuilder::ethernet2(own, [0x33, 0x33, 0xff, a, b, c])
                .ipv6(from.octets(), solicited, 255)
                .icmpv6_raw(135, 0, [0; 4])
                .write(&mut frame, &[&target.octets()[..], &[1, 1], &own].concat())?;
            Ok(frame)
        }
        _ => anyhow::bail!("{from} and {target} are of different families"),
    }
}

/// Whether the frame is an ARP reply or a neighbour advertisement for the address.
fn answers_for(frame: &[u8], address: IpAddr) -> bool {
    let has = |at: usize, bytes: &[u8]| frame.get(at..).is_some_and(|rest| rest.starts_with(bytes));
    match address {
        IpAddr::V4(address) => has(20, &[0, 2]) && has(28, &address.octets()),
        IpAddr::V6(address) => has(20, &[58]) && has(54, &[136]) && has(62, &address.octets()),
    }
}
