//! The tunnel device, which takes each packet's destination from the metadata that the switch sets.

use netlink_packet_route::link::{
    InfoData, InfoGeneve, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo,
};
use nix::errno::Errno;
use seine_model::wiring::{Needs, PORT_MAC, TUNNEL};
use seine_model::{NodeNetwork, Tunnel, TunnelKind};

use crate::Error;
use crate::links::{self, NEXT_TUNNEL};
use crate::mode::Mode;
use crate::netlink::{Device, Fault, Link, Rtnetlink};

pub fn ensure(
    netlink: &mut Rtnetlink,
    mode: Mode,
    node: &NodeNetwork,
    needs: Needs,
) -> Result<(), Error> {
    if netlink.link(NEXT_TUNNEL)?.is_some() {
        mode.change(format_args!("link {NEXT_TUNNEL}"))?;
        netlink.delete_link(NEXT_TUNNEL)?;
    }
    let old = netlink.link(TUNNEL)?;
    let Some(tunnel) = node.tunnel.filter(|_| needs.tunnel_device) else {
        if old.is_some_and(|old| matches!(old.device, Device::Tunnel { .. })) {
            mode.change(format_args!("link {TUNNEL}"))?;
            netlink.delete_link(TUNNEL)?;
        }
        return Ok(());
    };
    let wanted = Device::Tunnel {
        kind: tunnel.kind,
        port: tunnel.port,
        external: true,
    };
    let link = match old {
        Some(link) if link.device == wanted => link,
        old => {
            mode.change(format_args!("link {TUNNEL}"))?;
            match old.map(|old| old.device) {
                None => create(netlink, TUNNEL, tunnel)?,
                Some(Device::Tunnel { kind, port, .. }) => replace(netlink, kind, port, tunnel)?,
                Some(_) => return Err(Error::ForeignLink(TUNNEL)),
            }
            netlink.existing_link(TUNNEL)?
        }
    };
    links::ensure_mac_and_mtu(netlink, mode, &link, PORT_MAC, node.mtu.get())?;
    links::ensure_addresses(netlink, mode, &link, &[])?;
    raise(netlink, mode, &link, tunnel)
}

/// Keeps the old device until the new one has shown that it can work.
fn replace(
    netlink: &mut Rtnetlink,
    old_kind: TunnelKind,
    old_port: u16,
    tunnel: Tunnel,
) -> Result<(), Error> {
    if (old_kind, old_port) == (tunnel.kind, tunnel.port) {
        // The old one is not `external`, so it never worked, and the two could not coexist.
        netlink.delete_link(TUNNEL)?;
        return create(netlink, TUNNEL, tunnel);
    }
    create(netlink, NEXT_TUNNEL, tunnel)?;
    let next = netlink.existing_link(NEXT_TUNNEL)?;
    // A port that the old device holds is known to be free of anything else.
    if old_port != tunnel.port
        && let Err(error) = raise(netlink, Mode::Write, &next, tunnel)
    {
        netlink.delete_link(NEXT_TUNNEL)?;
        return Err(error);
    }
    netlink.delete_link(TUNNEL)?;
    links::rename(netlink, &next, TUNNEL)
}

fn create(netlink: &mut Rtnetlink, name: &str, tunnel: Tunnel) -> Result<(), Error> {
    let (kind, data) = match tunnel.kind {
        TunnelKind::Vxlan => (
            InfoKind::Vxlan,
            InfoData::Vxlan(vec![
                InfoVxlan::CollectMetadata(true),
                InfoVxlan::Learning(false),
                InfoVxlan::Port(tunnel.port),
            ]),
        ),
        TunnelKind::Geneve => (
            InfoKind::Geneve,
            InfoData::Geneve(vec![
                InfoGeneve::CollectMetadata,
                InfoGeneve::Port(tunnel.port),
            ]),
        ),
    };
    let attributes = vec![
        LinkAttribute::IfName(name.into()),
        LinkAttribute::Address(PORT_MAC.0.into()),
        LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind), LinkInfo::Data(data)]),
    ];
    netlink
        .add_link(attributes)
        .map_err(|fault| match fault.errno {
            Errno::EOPNOTSUPP => Error::TunnelUnsupported(tunnel.kind),
            _ => explain("make", tunnel, &fault),
        })
}

/// The device binds its port as it goes up.
fn raise(netlink: &mut Rtnetlink, mode: Mode, link: &Link, tunnel: Tunnel) -> Result<(), Error> {
    links::ensure_sysctls(mode, &link.name, false)?;
    if link.is_up() {
        return Ok(());
    }
    mode.change(format_args!("the state of {}", link.name))?;
    netlink
        .set_flag(link.index, LinkFlags::Up, true)
        .map_err(|fault| explain("bring up", tunnel, &fault))
}

fn explain(verb: &str, tunnel: Tunnel, fault: &Fault) -> Error {
    match fault.errno {
        Errno::EADDRINUSE | Errno::EEXIST | Errno::EBUSY => Error::TunnelPortInUse(tunnel.port),
        _ => Error::system(
            format_args!("{verb} a {} device on port {}", tunnel.kind, tunnel.port),
            fault,
        ),
    }
}
