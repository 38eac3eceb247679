//! The link between the hosts: a bridge in a namespace of its own.

use std::collections::BTreeMap;
use std::path::Path;

use ipnet::IpNet;

use crate::machine::Machine;
use crate::{Host, IpFamily, Lab, Namespace, Node, Result, files};

/// On the disk of a Node that has its spare addresses.
const RENUMBERED: &str = "etc/renumbered";

/// Of the switch's ports, so that changing the MTU of the hosts' `eth0` changes the underlay's.
pub const LARGEST_MTU: u16 = 9216;

fn switch(lab: &Lab) -> Machine {
    Machine::new(lab.site, "switch")
}

pub fn create(lab: &Lab) -> Result<()> {
    switch(lab).boot(BTreeMap::new(), None)?;
    let namespace = switch(lab).namespace()?;
    // The switch only switches: it has no address to answer from and no firewall to consult.
    for (name, value) in [
        ("ipv6/conf/default/disable_ipv6", 1),
        ("bridge/bridge-nf-call-iptables", 0),
        ("bridge/bridge-nf-call-ip6tables", 0),
    ] {
        if Path::new("/proc/sys/net").join(name).exists() {
            namespace.sysctl(name, value)?;
        }
    }
    namespace.ip("link add br0 up type bridge mcast_snooping 0")
}

/// Gives a host that has just booted its `eth0`.
pub fn plug(lab: &Lab, host: Host) -> Result<()> {
    let (family, mtu) = (lab.options.ip_family, lab.options.mtu);
    let namespace = lab.machine(host).namespace()?;
    reset_inherited_sysctls(&namespace)?;
    switch(lab).namespace()?.ip(&format!(
        "link add {host} mtu {LARGEST_MTU} master br0 up type veth peer name eth0 mtu {mtu} address {} netns {}",
        host.mac(),
        namespace.path(),
    ))?;

    if family != IpFamily::Ipv4 {
        namespace.sysctl("ipv6/conf/all/disable_ipv6", 0)?;
    }
    namespace.ip(&format!(
        "link set lo up\nlink set eth0 up\n{}",
        addressing(lab, host)
    ))
}

/// The `ip` commands that give `eth0` its addresses and routes.
fn addressing(lab: &Lab, host: Host) -> String {
    let mut script = String::new();
    let gateways = Host::Outside.addresses(lab.options.ip_family);
    for (network, gateway) in networks(lab, host).into_iter().zip(gateways) {
        let nodad = if gateway.is_ipv6() { "nodad" } else { "" };
        script += &format!("address add {network} dev eth0 {nodad}\n");
        // `outside` forwards nothing, so the default route ends there.
        if host != Host::Outside {
            script += &format!("route replace default via {gateway}\n");
        }
    }
    script
}

/// The addresses that a host has now.
pub fn networks(lab: &Lab, host: Host) -> Vec<IpNet> {
    if lab.machine(host).disk(RENUMBERED).exists() {
        host.spare_networks(lab.options.ip_family)
    } else {
        host.networks(lab.options.ip_family)
    }
}

/// Swaps a running Node's addresses for its spare ones, or back.
pub fn renumber(lab: &Lab, node: Node) -> Result<()> {
    let namespace = lab.machine(node).namespace()?;
    let mut script = String::new();
    for network in networks(lab, node.into()) {
        script += &format!("address delete {network} dev eth0\n");
    }
    let marker = lab.machine(node).disk(RENUMBERED);
    if marker.exists() {
        files::remove_tree(&marker)?;
    } else {
        files::create_dir(&marker)?;
    }
    namespace.ip(&(script + &addressing(lab, node.into())))
}

/// A new namespace copies the machine's IPv4 settings, which would make labs differ.
fn reset_inherited_sysctls(namespace: &Namespace) -> Result<()> {
    [
        "ipv4/ip_forward",
        "ipv4/conf/all/rp_filter",
        "ipv4/conf/default/rp_filter",
    ]
    .into_iter()
    .try_for_each(|name| namespace.sysctl(name, 0))
}

/// Removes a host's link, if it has one. A socket can keep its namespace alive after it stops.
pub fn unplug(lab: &Lab, host: Host) -> Result<()> {
    let namespace = switch(lab).namespace()?;
    namespace
        .ip(&format!("link delete {host}"))
        .or_else(|error| match namespace.ip(&format!("link show {host}")) {
            Ok(()) => Err(error),
            Err(_) => Ok(()),
        })
}

/// Takes a host's port out of the bridge, or puts it back. The link stays up either way.
pub fn connect(lab: &Lab, host: Host, connected: bool) -> Result<()> {
    lab.machine(host).pid()?;
    let master = if connected { "master br0" } else { "nomaster" };
    switch(lab)
        .namespace()?
        .ip(&format!("link set {host} {master}"))
}
