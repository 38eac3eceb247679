//! Services from Nodes and from outside. Tests that also run on `reference` show that real
//! kube-proxy does the same.

mod addresses;
mod affinity;
mod aliases;
mod beside;
mod flows;
mod health;
mod policy;
mod sources;
mod steered;
mod table;
mod terminating;
mod transfers;

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use seine_e2e::{Cluster, HOME, PORT, Service, Stack, Suite};
use seine_lab::{Network, Node};
use serde_json::{Value, json};

pub use self::steered::Steered;

pub fn register(suite: &mut Suite) {
    // The longest first, so that the others run beside it.
    table::register(suite);
    addresses::register(suite);
    affinity::register(suite);
    aliases::register(suite);
    beside::register(suite);
    flows::register(suite);
    health::register(suite);
    policy::register(suite);
    sources::register(suite);
    terminating::register(suite);
    transfers::register(suite);
}

/// The addresses of a Node's gateway.
fn gateway(cluster: &Cluster, node: Node) -> Result<Vec<IpAddr>> {
    let first = |cidr: &IpNet| cidr.hosts().find(|&address| address != cidr.network());
    let cidrs = cluster.pod_cidrs(node)?;
    let addresses = cidrs.iter().map(first).collect::<Option<_>>();
    addresses.context("an empty Pod CIDR")
}

/// The kernel sends a client one ICMP error a second, unless told otherwise.
fn lift_icmp_limit(node: &Stack) -> Result<()> {
    node.sysctl("ipv4/icmp_ratemask", 0)?;
    node.sysctl("ipv6/icmp/ratemask", 0)
}

/// kube-proxy refuses by the kernel's ICMP. Seine's refusals must need no such help.
fn let_kube_proxy_refuse(cluster: &Cluster) -> Result<()> {
    match cluster.lab.options().network {
        Network::Reference => lift_icmp_limit(&cluster.node(HOME)?),
        Network::Seine => Ok(()),
    }
}

/// A value for `spec.ports`.
fn ports_with_sctp() -> Value {
    let port = |name: &str| json!({"name": name, "protocol": name.to_uppercase(), "port": PORT});
    json!(["tcp", "udp", "sctp"].map(port))
}

/// A value for `spec.ports` with a fixed node port. The API server hands out none below 30086, so
/// such a port stays free for the test after its Service has let it go.
fn ports_at(node_port: u16) -> Value {
    let mut ports = Service::ports(PORT, PORT);
    for port in ports.as_array_mut().into_iter().flatten() {
        port["nodePort"] = node_port.into();
    }
    ports
}
