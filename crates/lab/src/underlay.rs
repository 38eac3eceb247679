//! The link between the hosts: a bridge in a namespace of its own.

use std::collections::BTreeMap;
use std::path::Path;

use crate::machine::Machine;
use crate::{Host, IpFamily, Lab, Namespace, Result};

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
        "link add {host} mtu {mtu} master br0 up type veth peer name eth0 mtu {mtu} address {} netns {}",
        host.mac(),
        namespace.path(),
    ))?;

    let mut script = String::from("link set lo up\nlink set eth0 up\n");
    let gateways = Host::Outside.addresses(family);
    for (network, gateway) in host.networks(family).into_iter().zip(gateways) {
        let nodad = if gateway.is_ipv6() { "nodad" } else { "" };
        script += &format!("address add {network} dev eth0 {nodad}\n");
        // `outside` forwards nothing, so the default route ends there.
        if host != Host::Outside {
            script += &format!("route add default via {gateway}\n");
        }
    }
    if family != IpFamily::Ipv4 {
        namespace.sysctl("ipv6/conf/all/disable_ipv6", 0)?;
    }
    namespace.ip(&script)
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
