//! The network stack of a Pod or a host: where sockets are made and programs run.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result};
use seine_lab::{Host, Lab, Namespace, Node};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{TIMEOUT, program};

#[derive(Clone, Debug)]
pub struct Stack {
    pub name: String,
    /// The Node that it is, or is on.
    pub node: Option<Node>,
    pub addresses: Vec<IpAddr>,
    pub namespace: Namespace,
}

impl Stack {
    pub(crate) fn of_host(lab: &Lab, host: Host) -> Result<Self> {
        Ok(Self {
            name: host.to_string(),
            node: match host {
                Host::Node(node) => Some(node),
                _ => None,
            },
            addresses: lab.addresses(host)?,
            namespace: lab.namespace(host)?,
        })
    }

    /// Its address in the family of `other`.
    pub fn address_for(&self, other: SocketAddr) -> IpAddr {
        let mut addresses = self.addresses.iter();
        *addresses
            .find(|address| address.is_ipv4() == other.is_ipv4())
            .expect("every stack has each of the lab's families")
    }

    /// A socket in the family of `address`, on which nothing blocks for longer than [`TIMEOUT`].
    pub fn socket(
        &self,
        address: SocketAddr,
        kind: Type,
        protocol: Option<Protocol>,
    ) -> io::Result<Socket> {
        let make = || Socket::new(Domain::for_address(address), kind, protocol);
        let socket = self.namespace.run(make).map_err(io::Error::other)??;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        Ok(socket)
    }

    /// Runs the words of `line` in this network namespace.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().context("no program")?);
        self.run_command(command.args(words))
    }

    /// The same, with `input`, which must fit in a pipe.
    pub fn feed(&self, line: &str, input: &str) -> Result<()> {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().context("no program")?);
        let run = || program::run(command.args(words), input);
        let output = self.namespace.run(run)?;
        output
            .map(drop)
            .with_context(|| format!("in {}", self.name))
    }

    pub fn run_command(&self, command: &mut Command) -> Result<String> {
        let output = self.namespace.run(|| program::run(command, ""))?;
        output.with_context(|| format!("in {}", self.name))
    }

    /// Sets one of the namespace's sysctls, named from `net/`.
    pub fn sysctl(&self, name: &str, value: u8) -> Result<()> {
        let write = || fs::write(format!("/proc/sys/net/{name}"), value.to_string());
        let written = self.namespace.run(write)?;
        written.with_context(|| format!("set {name} in {}", self.name))
    }

    pub fn mtu(&self, link: &str) -> Result<usize> {
        let links = self.run(&format!("ip -json link show {link}"))?;
        let mut links: serde_json::Value = serde_json::from_str(&links)?;
        Ok(serde_json::from_value(links[0]["mtu"].take())?)
    }

    /// One of the kernel's counters, by the name that `nstat` gives it.
    pub fn counter(&self, name: &str) -> Result<u64> {
        let table = self.run(&format!("nstat --ignore --noupdate --zeros {name}"))?;
        let value = table
            .split_whitespace()
            .skip_while(|word| *word != name)
            .nth(1);
        Ok(value
            .with_context(|| format!("no counter {name}"))?
            .parse()?)
    }

    /// Joins two stacks with a veth pair, named `link` at both ends.
    pub fn wire(&self, other: &Self, link: &str, mtu: usize) -> Result<()> {
        let (end, there) = (format!("name {link} mtu {mtu}"), other.namespace.path());
        self.run(&format!(
            "ip link add {end} up type veth peer {end} netns {there}"
        ))?;
        other.run(&format!("ip link set {link} up"))?;
        Ok(())
    }

    /// `address` may have a prefix length.
    pub fn add_address(&self, address: impl ToString, link: &str) -> Result<()> {
        let address = address.to_string();
        let nodad = if address.contains(':') { "nodad" } else { "" };
        self.run(&format!("ip address replace {address} dev {link} {nodad}"))?;
        Ok(())
    }
}
