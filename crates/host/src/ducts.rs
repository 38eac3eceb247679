//! The private veths that a datapath asks for.

use std::os::fd::AsFd;

use netlink_packet_route::link::LinkFlags;
use seine_model::NodeNetwork;
use seine_model::wiring::{DUCTS, Duct, PORT_MAC};

use crate::error::Context;
use crate::mode::Mode;
use crate::netlink::{Device, Link, Rtnetlink};
use crate::{Error, ethtool, links};

const LEAST_MTU: u32 = 1500;

/// Makes those that are `wanted`, and removes the others.
pub fn ensure(
    netlink: &mut Rtnetlink,
    mode: Mode,
    node: &NodeNetwork,
    wanted: &[Duct],
) -> Result<(), Error> {
    for duct in DUCTS {
        if wanted.contains(&duct) {
            ensure_one(netlink, mode, node, duct)?;
        } else if netlink.link(duct.port)?.is_some_and(|end| is_end(&end)) {
            mode.change(format_args!("link {}", duct.port))?;
            netlink.delete_link(duct.port)?;
        }
    }
    Ok(())
}

fn is_end(link: &Link) -> bool {
    link.device == Device::Veth && link.mac == Some(PORT_MAC)
}

fn ensure_one(
    netlink: &mut Rtnetlink,
    mode: Mode,
    node: &NodeNetwork,
    duct: Duct,
) -> Result<(), Error> {
    let ends = ensure_pair(netlink, mode, duct)?;
    // It never falls, since Pods keep the MTU that they started with. It is not simply the largest,
    // since a switch that reads from a socket sets that much aside for each frame.
    let needed = node.mtu.get().max(node.transport.mtu.get());
    let mtu = ends.iter().fold(needed, |mtu, end| mtu.max(end.mtu));
    for end in &ends {
        links::ensure_mac_and_mtu(netlink, mode, end, PORT_MAC, mtu)?;
        links::ensure_sysctls(mode, &end.name, false)?;
        links::ensure_addresses(netlink, mode, end, &[])?;
        links::ensure_flag(netlink, mode, end, LinkFlags::Noarp)?;
        // With no way to sum a packet, a link is not offered one that needs segmenting either.
        ethtool::ensure_tx_checksum(netlink.as_fd(), mode, &end.name, false)?;
        links::ensure_flag(netlink, mode, end, LinkFlags::Up)?;
    }
    for end in ends.iter().filter(|end| !end.running) {
        mode.change(format_args!("the state of {}", end.name))?;
        links::wait_until_running(netlink, end)?;
    }
    Ok(())
}

fn ensure_pair(netlink: &mut Rtnetlink, mode: Mode, duct: Duct) -> Result<[Link; 2], Error> {
    let (far, port) = (netlink.link(duct.far)?, netlink.link(duct.port)?);
    for (name, end) in [(duct.far, &far), (duct.port, &port)] {
        if end.as_ref().is_some_and(|end| end.device != Device::Veth) {
            return Err(Error::ForeignLink(name));
        }
    }
    if let (Some(far), Some(port)) = (far, port)
        && far.peer == Some(port.index)
        && !far.peer_is_elsewhere
    {
        return Ok([far, port]);
    }
    mode.change(format_args!("link {}", duct.port))?;
    netlink.delete_link(duct.far)?;
    netlink.delete_link(duct.port)?;
    let describe = |name| links::describe(name, PORT_MAC, LEAST_MTU);
    netlink
        .add_veth(describe(duct.far), describe(duct.port))
        .to(format_args!("make veth {}", duct.port))?;
    Ok([
        netlink.existing_link(duct.far)?,
        netlink.existing_link(duct.port)?,
    ])
}
