//! The Node's row: the programs' settings, and the programs on the gateway and the tunnel.

use std::net::IpAddr;

use seine_model::{DesiredState, Family, NodeNetwork, PodCidr, RowKey, wiring};

use crate::Error;
use crate::fast_path::FastPath;
use crate::map::{Map, Plain};
use crate::programs::{Link, Programs, Role};
use crate::skeleton::{SwitchMaps, types};

pub struct Node {
    settings: Map<u32, types::node_settings>,
    egress: Map<u32, types::egress_settings>,
    fast_path: FastPath,
}

pub struct Links {
    gateway: Link,
    gateway_port: Link,
    tunnel: Option<Link>,
}

impl Links {
    fn find(network: &NodeNetwork) -> Result<Self, Error> {
        Ok(Self {
            gateway: Link::named(&network.gateway)?,
            gateway_port: Link::named(wiring::GATEWAY_PORT)?,
            tunnel: network
                .tunnel
                .map(|_| Link::named(wiring::TUNNEL))
                .transpose()?,
        })
    }

    fn roles(&self) -> impl Iterator<Item = (Role, &Link)> {
        let tunnel = self.tunnel.iter().map(|link| (Role::Tunnel, link));
        tunnel.chain([(Role::Gateway, &self.gateway_port)])
    }
}

impl Node {
    pub fn open(maps: &SwitchMaps<'_>, fast_path: bool) -> Result<Self, Error> {
        Ok(Self {
            settings: Map::of(&maps.node)?,
            egress: Map::of(&maps.egress_node)?,
            fast_path: FastPath::open(maps, fast_path)?,
        })
    }

    pub fn write_settings(&self, network: &NodeNetwork) -> Result<Links, Error> {
        let links = Links::find(network)?;
        self.settings
            .set(&0, &settings(network, &links, &self.installed()?))?;
        self.egress.set(&0, &egress_settings(network))?;
        Ok(links)
    }

    /// Tries every link, and returns the first error.
    pub fn attach(
        &self,
        network: &NodeNetwork,
        links: &Links,
        programs: &Programs,
    ) -> Result<(), Error> {
        let mut attached = Ok(());
        for (role, link) in links.roles() {
            attached = attached.and(programs.attach(role, link));
        }
        attached.and(self.fast_path.write(network, programs))
    }

    pub fn resync(&self, state: &DesiredState, programs: &Programs) -> Result<Vec<RowKey>, Error> {
        let installed = self.installed()?;
        let egress = self.egress.get(&0)?.unwrap_or_default();
        let is_right = |network: &NodeNetwork| {
            Links::find(network).is_ok_and(|links| {
                settings(network, &links, &installed).bytes() == installed.bytes()
                    && egress_settings(network).bytes() == egress.bytes()
                    && self.fast_path.is_right(network, programs)
                    && links
                        .roles()
                        .all(|(role, link)| programs.is_attached(role, link))
            })
        };
        Ok(state
            .node
            .iter()
            .filter(|network| !is_right(network))
            .map(|_| RowKey::Node)
            .collect())
    }

    /// Makes every connection check itself against the maps with its next packet.
    pub fn raise_epoch(&self) -> Result<(), Error> {
        self.edit(|settings| settings.epoch = settings.epoch.wrapping_add(1))
    }

    pub fn set_moving_connections(&self, moving: bool) -> Result<(), Error> {
        self.edit(|settings| settings.moving_connections = moving.into())
    }

    fn edit(&self, change: impl FnOnce(&mut types::node_settings)) -> Result<(), Error> {
        let mut settings = self.installed()?;
        change(&mut settings);
        self.settings.set(&0, &settings)
    }

    fn installed(&self) -> Result<types::node_settings, Error> {
        Ok(self.settings.get(&0)?.unwrap_or_default())
    }
}

fn settings(
    network: &NodeNetwork,
    links: &Links,
    installed: &types::node_settings,
) -> types::node_settings {
    let gateways = Family::ALL.map(|family| network.pod_cidrs.get(family).map(PodCidr::gateway));
    let transports = Family::ALL.map(|family| network.transport.addresses.get(family));
    let kube_proxy = Family::ALL.map(|family| {
        let mut ranges = network.kube_proxy_cidrs.iter();
        ranges.find(|range| Family::of(range.addr()) == family)
    });
    types::node_settings {
        gateway_ifindex: links.gateway.index,
        tunnel_ifindex: links.tunnel.as_ref().map_or(0, |link| link.index),
        tunnel_checksum: network.tunnel.is_some_and(|tunnel| tunnel.checksum).into(),
        mtu: network.mtu.get(),
        gateway: gateways.map(|address| address.map(Into::into).unwrap_or_default()),
        transport: transports.map(|address| address.map(Into::into).unwrap_or_default()),
        turnaround: [wiring::TURNAROUND_V4.into(), wiring::TURNAROUND_V6.into()].map(IpAddr::into),
        kube_proxy_range: kube_proxy
            .map(|range| range.map(|r| r.addr().into()).unwrap_or_default()),
        kube_proxy_mask: kube_proxy
            .map(|range| range.map(|r| r.netmask().into()).unwrap_or_default()),
        ..*installed
    }
}

fn egress_settings(network: &NodeNetwork) -> types::egress_settings {
    let mode = match network.tunnel.and(network.egress) {
        None => types::egress_mode::EGRESS_OFF,
        Some(mode) if mode.fallback_to_node => types::egress_mode::EGRESS_FALLS_BACK,
        Some(_) => types::egress_mode::EGRESS_STRICT,
    };
    let nets = Family::ALL.map(|family| network.pod_cidrs.get(family).map(PodCidr::net));
    types::egress_settings {
        mode: mode.0,
        pod_range: nets.map(|net| net.map(|net| net.addr().into()).unwrap_or_default()),
        pod_mask: nets.map(|net| net.map(|net| net.netmask().into()).unwrap_or_default()),
    }
}
