//! The veth through which the Node reaches the switch.

use std::os::fd::AsFd;

use ipnet::IpNet;
use netlink_packet_route::address::AddressFlags;
use netlink_packet_route::link::LinkFlags;
use seine_model::wiring::{GATEWAY_MAC, GATEWAY_PORT, Needs, PORT_MAC};
use seine_model::{Family, NodeNetwork};

use crate::error::Context;
use crate::mode::Mode;
use crate::netlink::{Address, Device, Link, Rtnetlink};
use crate::sysctl::Sysctl;
use crate::{Error, ethtool, links, routes};

/// A veth drops what exceeds the receiving end's MTU. Size is for the switch to judge.
const PORT_MTU: u32 = 65535;

pub fn ensure(
    netlink: &mut Rtnetlink,
    mode: Mode,
    node: &NodeNetwork,
    needs: Needs,
) -> Result<(), Error> {
    let (gateway, port) = ensure_pair(netlink, mode, node)?;
    let ipv6 = node.pod_cidrs.get(Family::V6).is_some();

    links::ensure_mac_and_mtu(netlink, mode, &port, PORT_MAC, PORT_MTU)?;
    links::ensure_sysctls(mode, &port.name, false)?;
    links::ensure_addresses(netlink, mode, &port, &[])?;

    links::ensure_mac_and_mtu(netlink, mode, &gateway, GATEWAY_MAC, node.mtu.get())?;
    links::ensure_sysctls(mode, &gateway.name, ipv6)?;
    links::ensure_flag(netlink, mode, &gateway, LinkFlags::Noarp)?;
    let offload = node.tx_checksum_offload && needs.offloads;
    ethtool::ensure_tx_checksum(netlink.as_fd(), mode, &gateway.name, offload)?;

    links::ensure_flag(netlink, mode, &port, LinkFlags::Up)?;
    links::ensure_flag(netlink, mode, &gateway, LinkFlags::Up)?;
    for end in [&gateway, &port].into_iter().filter(|end| !end.running) {
        mode.change(format_args!("the state of {}", end.name))?;
        links::wait_until_running(netlink, end)?;
    }

    let addresses = node.pod_cidrs.iter().map(|cidr| {
        let net = IpNet::new_assert(cidr.gateway(), cidr.net().prefix_len());
        let mut address = Address::new(gateway.index, net);
        // The route to the local Pods is ours, not the kernel's: see `routes::through_gateway`.
        address.flags |= AddressFlags::Noprefixroute;
        address
    });
    links::ensure_addresses(netlink, mode, &gateway, &addresses.collect::<Vec<_>>())?;

    let installed = routes::installed(netlink)?;
    for cidr in node.pod_cidrs.iter() {
        let route = routes::through_gateway(cidr.net(), gateway.index, cidr.gateway());
        if !installed.contains(&route) {
            mode.change(format_args!("the route to {cidr}"))?;
            netlink.replace_route(&route)?;
        }
    }
    Ok(())
}

/// Opens the ways into the gateway that only the table makes safe, so it comes after that.
pub fn ensure_steering(
    netlink: &mut Rtnetlink,
    mode: Mode,
    node: &NodeNetwork,
) -> Result<(), Error> {
    let name = node.gateway.as_str();
    // For the Node's clients of 127.0.0.1, whose packets are translated only after routing.
    let loopback = node.pod_cidrs.get(Family::V4).is_some();
    Sysctl::of(Family::V4, name, "route_localnet").ensure(mode, loopback.into())?;

    let gateway = netlink.existing_link(name)?.index;
    let installed = routes::installed(netlink)?;
    for family in Family::ALL {
        let range = routes::internal_range(family);
        let cidr = node.pod_cidrs.get(family).filter(|_| node.proxy_all);
        let wanted = cidr.map(|cidr| routes::through_gateway(range, gateway, cidr.gateway()));
        let found = installed.iter().filter(|route| route.destination == range);
        if let Some(route) = wanted.filter(|route| !installed.contains(route)) {
            mode.change(format_args!("the route to {range}"))?;
            netlink.replace_route(&route)?;
        }
        for route in found.filter(|route| wanted.is_none_or(|w| w.metric != route.metric)) {
            mode.change(format_args!("the route to {range}"))?;
            netlink.delete_route(route)?;
        }
    }
    Ok(())
}

/// Returns the gateway and its port. The port's name is fixed, so the gateway is found through it.
fn ensure_pair(
    netlink: &mut Rtnetlink,
    mode: Mode,
    node: &NodeNetwork,
) -> Result<(Link, Link), Error> {
    let name = node.gateway.as_str();
    if links::is_switch_side(name) {
        return Err(Error::GatewayNameReserved(node.gateway.clone()));
    }
    let port = netlink.link(GATEWAY_PORT)?;
    let ours = match &port {
        Some(port) if port.device != Device::Veth => return Err(Error::ForeignLink(GATEWAY_PORT)),
        Some(Link {
            peer: Some(index),
            peer_is_elsewhere: false,
            ..
        }) => netlink.link_at(*index)?,
        _ => None,
    };
    if let (Some(gateway), Some(port)) = (&ours, &port)
        && gateway.name == name
    {
        return Ok((gateway.clone(), port.clone()));
    }

    mode.change(format_args!("link {name}"))?;
    if let Some(holder) = netlink.link(name)? {
        // It is ours only if it is a gateway whose port was renamed or moved.
        if holder.device != Device::Veth || holder.mac != Some(GATEWAY_MAC) {
            return Err(Error::GatewayNameTaken(node.gateway.clone()));
        }
        netlink.delete_link(name)?;
    }
    if let Some(gateway) = ours {
        links::rename(netlink, &gateway, name)?;
    } else {
        netlink.delete_link(GATEWAY_PORT)?;
        let gateway = links::describe(name, GATEWAY_MAC, node.mtu.get());
        netlink
            .add_veth(gateway, links::describe(GATEWAY_PORT, PORT_MAC, PORT_MTU))
            .to(format_args!("make the gateway {name}"))?;
    }
    Ok((
        netlink.existing_link(name)?,
        netlink.existing_link(GATEWAY_PORT)?,
    ))
}
