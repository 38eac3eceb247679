//! Pod rows: the veth between a sandbox and the switch.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use nix::errno::Errno;
use seine_model::wiring::{Needs, PORT_MAC};
use seine_model::{DualStack, Family, NodeNetwork, Pod, PodCidr, PodLink, Sandbox};

use crate::error::Context;
use crate::mode::Mode;
use crate::netlink::{Address, Device, Link, NextHop, Route, Rtnetlink};
use crate::netns::Netns;
use crate::sysctl::Sysctl;
use crate::{Error, ethtool, links};

/// Starts the alias that marks a link complete. The number is the version of its format.
const ALIAS: &str = "seine/1 ";

fn alias(addresses: &DualStack<IpAddr>) -> String {
    format!("{ALIAS}{addresses}")
}

fn parse_alias(alias: &str) -> Option<DualStack<IpAddr>> {
    let addresses = alias.strip_prefix(ALIAS)?.split(',');
    addresses.map(|text| text.parse::<IpAddr>().ok()).collect()
}

/// `None` for a link that is not complete.
fn recorded_addresses(link: &Link) -> Option<DualStack<IpAddr>> {
    parse_alias(link.alias.as_deref()?)
}

/// Those of one link, if it exists and is complete.
pub fn addresses(
    netlink: &mut Rtnetlink,
    link: PodLink,
) -> Result<Option<DualStack<IpAddr>>, Error> {
    let link = netlink.link(&link.to_string())?;
    Ok(link.as_ref().and_then(recorded_addresses))
}

/// Every Pod link, with its addresses if it is complete.
pub fn list(
    netlink: &mut Rtnetlink,
) -> Result<BTreeMap<PodLink, Option<DualStack<IpAddr>>>, Error> {
    let veths = netlink.links()?.into_iter();
    Ok(veths
        .filter(|link| link.device == Device::Veth)
        .filter_map(|link| Some((PodLink::from_name(&link.name)?, recorded_addresses(&link))))
        .collect())
}

pub fn ensure(
    netlink: &mut Rtnetlink,
    netns: &Netns,
    node: &NodeNetwork,
    needs: Needs,
    link: PodLink,
    pod: &Pod,
) -> Result<(), Error> {
    let Some(sandbox) = &pod.sandbox else {
        return Ok(());
    };
    let name = link.to_string();
    let old = netlink.link(&name)?;
    if old.as_ref().and_then(recorded_addresses) == Some(pod.addresses) {
        return Ok(());
    }
    let addresses = pod.addresses.iter().map(|address| {
        let cidr = node.pod_cidrs.get(Family::of(address));
        let cidr = cidr.filter(|cidr| cidr.pod_index(address).is_some());
        Ok((address, cidr.ok_or(Error::ForeignAddress(address))?))
    });
    let addresses = addresses.collect::<Result<Vec<_>, Error>>()?;
    let (pod_netns, mut inside) = netns.open_sandbox(&sandbox.netns)?;
    if old.is_some() {
        netlink.delete_link(&name)?;
    }

    let mtu = node.mtu.get();
    let mut pod_end = links::describe(sandbox.interface.as_str(), link.pod_mac(), mtu);
    pod_end.push(LinkAttribute::NetNsFd(pod_netns.file().as_raw_fd()));
    match netlink.add_veth(links::describe(&name, PORT_MAC, mtu), pod_end) {
        Err(fault) if fault.errno == Errno::EEXIST => {
            return Err(Error::InterfaceExists(sandbox.interface.clone()));
        }
        made => made.to(format_args!("make veth {name}"))?,
    }

    let mut finish = || {
        let node_end = netlink.existing_link(&name)?;
        links::ensure_sysctls(Mode::Write, &name, false)?;
        links::ensure_flag(netlink, Mode::Write, &node_end, LinkFlags::Up)?;
        let offloads = node.tx_checksum_offload && needs.offloads;
        let needs = Needs { offloads, ..needs };
        configure_sandbox(&mut inside, &pod_netns, needs, sandbox, &addresses)?;
        links::wait_until_running(netlink, &node_end)?;
        netlink
            .set_link(
                node_end.index,
                LinkAttribute::IfAlias(alias(&pod.addresses)),
            )
            .to(format_args!("set the alias of {name}"))
    };
    let finished = finish();
    if finished.is_err()
        && let Err(error) = netlink.delete_link(&name)
    {
        tracing::warn!(%error, "a half-made Pod link stays until its row is next written");
    }
    finished
}

fn configure_sandbox(
    inside: &mut Rtnetlink,
    netns: &Netns,
    needs: Needs,
    sandbox: &Sandbox,
    addresses: &[(IpAddr, PodCidr)],
) -> Result<(), Error> {
    let name = sandbox.interface.as_str();
    let link = inside.existing_link(name)?;
    ethtool::ensure_tx_checksum(inside.as_fd(), Mode::Write, name, needs.offloads)?;
    if !needs.answers_neighbours {
        links::ensure_flag(inside, Mode::Write, &link, LinkFlags::Noarp)?;
    }
    links::ensure_flag(inside, Mode::Write, &link, LinkFlags::Up)?;
    links::wait_until_running(inside, &link)?;

    for &(address, cidr) in addresses {
        let net = IpNet::new_assert(address, cidr.net().prefix_len());
        let address = Address::new(link.index, net);
        let mut added = inside.add_address(&address);
        // Some runtimes make sandboxes with IPv6 turned off.
        if matches!(&added, Err(fault) if fault.errno == Errno::EACCES) {
            netns.run(|| Sysctl::of(Family::V6, name, "disable_ipv6").ensure(Mode::Write, 0))?;
            added = inside.add_address(&address);
        }
        added.to(format_args!("add address {net} to the sandbox's {name}"))?;
        add_default_route(inside, &link, cidr)?;
        links::wait_until_local(inside, &address)?;
    }
    Ok(())
}

fn add_default_route(inside: &mut Rtnetlink, link: &Link, cidr: PodCidr) -> Result<(), Error> {
    let everything = match cidr.family() {
        Family::V4 => Ipv4Net::default().into(),
        Family::V6 => Ipv6Net::default().into(),
    };
    let next_hop = NextHop::Via(cidr.gateway(), link.index);
    let mut route = Route::new(everything, next_hop, libc::RTPROT_BOOT);
    let mut added = inside.add_route(&route);
    // Another interface of the sandbox has a default route, and keeps its precedence.
    if matches!(&added, Err(fault) if fault.errno == Errno::EEXIST) {
        route.metric += link.index;
        added = inside.add_route(&route);
    }
    added.to(format_args!(
        "add the sandbox's default route via {}",
        cidr.gateway()
    ))
}

pub fn check(
    netlink: &mut Rtnetlink,
    netns: &Netns,
    link: PodLink,
    addresses: &DualStack<IpAddr>,
    sandbox: &Sandbox,
) -> Result<(), Error> {
    let broken = |fault: String| Err(Error::BrokenPod { link, fault });
    let interface = &sandbox.interface;
    let (_, mut inside) = netns.open_sandbox(&sandbox.netns)?;
    let Some(node_end) = netlink.link(&link.to_string())? else {
        return broken("it does not exist".into());
    };
    let Some(pod_end) = inside.link(interface.as_str())? else {
        return broken(format!("the sandbox has no interface {interface}"));
    };
    if node_end.peer != Some(pod_end.index) || pod_end.peer != Some(node_end.index) {
        return broken(format!("the sandbox's {interface} is not its other end"));
    }
    if pod_end.mac != Some(link.pod_mac()) {
        return broken(format!("{interface} lacks the MAC {}", link.pod_mac()));
    }
    if let Some(down) = [&node_end, &pod_end].into_iter().find(|end| !end.is_up()) {
        return broken(format!("{} is down", down.name));
    }
    let held = inside.addresses(Some(pod_end.index))?;
    for address in addresses.iter() {
        if !held.iter().any(|held| held.net.addr() == address) {
            return broken(format!("{interface} lacks the address {address}"));
        }
        // Any table will do: a chained plugin may have moved the route.
        let family = Family::of(address);
        let leads_out = |route: &Route| {
            route.is_default()
                && matches!(route.next_hop, NextHop::Via(_, link) if link == pod_end.index)
        };
        if !inside.routes(family, None)?.iter().any(leads_out) {
            return broken(format!("{interface} has no {family} default route"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_alias_keeps_its_format_and_nothing_else_is_read_as_one() {
        let addresses = ["10.244.1.2", "fd5e::2"].map(|text| text.parse::<IpAddr>().unwrap());
        let addresses = addresses.into_iter().collect();
        assert_eq!(alias(&addresses), "seine/1 10.244.1.2,fd5e::2");
        assert_eq!(parse_alias("seine/1 10.244.1.2,fd5e::2"), Some(addresses));
        for other in ["", "seine/1 ", "seine/2 10.244.1.2", "seine/1 10.244.1.2,x"] {
            assert_eq!(parse_alias(other), None, "{other:?}");
        }
    }

    #[test]
    fn any_alias_is_refused_or_gives_addresses_that_it_has() {
        for alias in seine_damage::text("seine/1 10.244.1.2,fd5e:244:1::2", 2000) {
            let mut addresses = parse_alias(&alias).into_iter().flat_map(|it| it.iter());
            assert!(
                addresses.all(|it| it.is_ipv6() || alias.contains(&it.to_string())),
                "{alias}"
            );
        }
    }
}
