//! The tunnel's fast path: its settings, and the program on the transport link.

use nix::ifaddrs::getifaddrs;
use nix::libc::ARPHRD_ETHER;
use seine_model::{Family, NodeNetwork, TunnelKind};

use crate::Error;
use crate::map::{Map, Plain};
use crate::programs::{Link, Programs, Role};
use crate::skeleton::{SwitchMaps, types};

pub struct FastPath {
    settings: Map<u32, types::fast_path>,
    is_allowed: bool,
}

impl FastPath {
    pub fn open(maps: &SwitchMaps<'_>, is_allowed: bool) -> Result<Self, Error> {
        Ok(Self {
            settings: Map::of(&maps.fast_path)?,
            is_allowed,
        })
    }

    pub fn write(&self, network: &NodeNetwork, programs: &Programs) -> Result<(), Error> {
        let (old, new) = (self.installed()?, self.wanted(network)?);
        // First, while the map still says where the program is.
        if old.ifindex != 0 && old.ifindex != new.ifindex {
            programs.detach(Role::Transport, old.ifindex);
        }
        self.settings.set(&0, &new)?;
        // The link is not ours, and the tunnel works without.
        if let Some(link) = transport(network, &new)
            && let Err(error) = programs.attach(Role::Transport, &link)
        {
            let error = seine_model::WriteError::from(error);
            tracing::warn!(%error, "all that arrives by the tunnel goes through its device");
        }
        Ok(())
    }

    pub fn is_right(&self, network: &NodeNetwork, programs: &Programs) -> bool {
        let (Ok(installed), Ok(wanted)) = (self.installed(), self.wanted(network)) else {
            return false;
        };
        installed.bytes() == wanted.bytes()
            && transport(network, &wanted)
                .is_none_or(|link| programs.is_attached(Role::Transport, &link))
    }

    fn installed(&self) -> Result<types::fast_path, Error> {
        Ok(self.settings.get(&0)?.unwrap_or_default())
    }

    fn wanted(&self, network: &NodeNetwork) -> Result<types::fast_path, Error> {
        let has_ipv4 = network.transport.addresses.get(Family::V4).is_some();
        let tunnel = network
            .tunnel
            .filter(|it| self.is_allowed && has_ipv4 && !it.checksum);
        let Some(tunnel) = tunnel else {
            return Ok(Default::default());
        };
        let kind: u32 = match tunnel.kind {
            // The network identifier is valid.
            TunnelKind::Vxlan => 0x0800_0000,
            // There are no options, and an Ethernet frame follows.
            TunnelKind::Geneve => 0x0000_6558,
        };
        let ifindex = ethernet_index(network.transport.interface.to_string())?;
        Ok(
            ifindex.map_or_else(Default::default, |ifindex| types::fast_path {
                ifindex,
                kind: kind.to_be(),
                port: tunnel.port.to_be(),
                zero: [0; 2],
            }),
        )
    }
}

fn transport(network: &NodeNetwork, settings: &types::fast_path) -> Option<Link> {
    (settings.ifindex != 0).then(|| Link {
        name: network.transport.interface.to_string(),
        index: settings.ifindex,
    })
}

/// `None` for another kind of link, such as WireGuard's, whose packets have no Ethernet header.
fn ethernet_index(link: String) -> Result<Option<u32>, Error> {
    let all = match getifaddrs() {
        Ok(all) => all,
        Err(source) => return Err(Error::Link { link, source }),
    };
    let named = all.filter(|it| it.interface_name == link);
    let mut links = named.filter_map(|it| it.address?.as_link_addr().copied());
    let found = links.find(|found| found.hatype() == ARPHRD_ETHER);
    Ok(found.and_then(|found| found.ifindex().try_into().ok()))
}
