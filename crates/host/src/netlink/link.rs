//! Links.

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, ParseableParametrized};
use netlink_packet_route::link::{
    InfoData, InfoGeneve, InfoKind, InfoVeth, InfoVxlan, LinkAttribute, LinkExtentMask, LinkFlags,
    LinkHeader, LinkInfo, LinkMessage, State,
};
use nix::errno::Errno;
use seine_model::{MacAddr, TunnelKind};

use super::{Fault, Rtnetlink, attributes, encode};
use crate::Error;
use crate::error::Context;

const HEADER: usize = 16;
const READ: [u16; 9] = [
    libc::IFLA_ADDRESS,
    libc::IFLA_IFALIAS,
    libc::IFLA_IFNAME,
    libc::IFLA_LINK,
    libc::IFLA_LINKINFO,
    libc::IFLA_LINK_NETNSID,
    libc::IFLA_MAX_MTU,
    libc::IFLA_MTU,
    libc::IFLA_OPERSTATE,
];

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: Option<String>,
    pub flags: LinkFlags,
    /// The kernel has seen the carrier, and so has started the link's queues.
    pub running: bool,
    pub mac: Option<MacAddr>,
    pub mtu: u32,
    pub max_mtu: Option<u32>,
    pub device: Device,
    /// A veth's other end.
    pub peer: Option<u32>,
    pub peer_is_elsewhere: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    Veth,
    Tunnel {
        kind: TunnelKind,
        port: u16,
        /// It takes its destination from each packet's metadata.
        external: bool,
    },
    #[default]
    Other,
}

impl Link {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let header = LinkHeader::parse(payload).ok()?;
        let mut link = Self {
            index: header.index,
            flags: header.flags,
            ..Self::default()
        };
        for raw in attributes(payload, HEADER).filter(|raw| READ.contains(&raw.kind())) {
            match LinkAttribute::parse_with_param(&raw, header.interface_family) {
                Ok(LinkAttribute::Address(mac)) => link.mac = mac.try_into().ok().map(MacAddr),
                Ok(LinkAttribute::IfAlias(alias)) => link.alias = Some(alias),
                Ok(LinkAttribute::IfName(name)) => link.name = name,
                Ok(LinkAttribute::Link(index)) => link.peer = Some(index),
                Ok(LinkAttribute::LinkInfo(info)) => link.device = Device::of(&info),
                Ok(LinkAttribute::LinkNetNsId(_)) => link.peer_is_elsewhere = true,
                Ok(LinkAttribute::MaxMtu(mtu)) => link.max_mtu = (mtu > 0).then_some(mtu),
                Ok(LinkAttribute::Mtu(mtu)) => link.mtu = mtu,
                Ok(LinkAttribute::OperState(state)) => link.running = state == State::Up,
                _ => {}
            }
        }
        Some(link)
    }

    pub fn is_up(&self) -> bool {
        self.flags.contains(LinkFlags::Up)
    }

    pub fn is_loopback(&self) -> bool {
        self.flags.contains(LinkFlags::Loopback)
    }
}

impl Device {
    fn of(info: &[LinkInfo]) -> Self {
        let device = info.iter().find_map(|item| match item {
            LinkInfo::Kind(InfoKind::Veth) => Some(Self::Veth),
            LinkInfo::Data(InfoData::Vxlan(data)) => Some(Self::Tunnel {
                kind: TunnelKind::Vxlan,
                port: data.iter().find_map(|item| match item {
                    InfoVxlan::Port(port) => Some(*port),
                    _ => None,
                })?,
                external: data.contains(&InfoVxlan::CollectMetadata(true)),
            }),
            LinkInfo::Data(InfoData::Geneve(data)) => Some(Self::Tunnel {
                kind: TunnelKind::Geneve,
                port: data.iter().find_map(|item| match item {
                    InfoGeneve::Port(port) => Some(*port),
                    _ => None,
                })?,
                external: data.contains(&InfoGeneve::CollectMetadata),
            }),
            _ => None,
        });
        device.unwrap_or_default()
    }
}

fn message(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes = attributes;
    message
}

fn query(index: u32, name: Option<&str>) -> Vec<u8> {
    let mut attributes = vec![LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats])];
    attributes.extend(name.map(|name| LinkAttribute::IfName(name.into())));
    encode(&message(index, attributes))
}

impl Rtnetlink {
    pub fn links(&mut self) -> Result<Vec<Link>, Error> {
        let replies = self.0.dump(libc::RTM_GETLINK, &query(0, None));
        let replies = replies.to("list the links")?;
        Ok(replies.iter().filter_map(|r| Link::parse(r)).collect())
    }

    pub fn link(&mut self, name: &str) -> Result<Option<Link>, Error> {
        self.get_link(&query(0, Some(name)))
            .to(format_args!("read link {name}"))
    }

    pub fn link_at(&mut self, index: u32) -> Result<Option<Link>, Error> {
        self.get_link(&query(index, None))
            .to(format_args!("read link {index}"))
    }

    pub fn existing_link(&mut self, name: &str) -> Result<Link, Error> {
        let link = self.link(name)?.ok_or(Fault::from(Errno::ENODEV));
        link.to(format_args!("read link {name}"))
    }

    fn get_link(&mut self, query: &[u8]) -> Result<Option<Link>, Fault> {
        match self.0.request(libc::RTM_GETLINK, 0, query) {
            Err(fault) if fault.errno == Errno::ENODEV => Ok(None),
            reply => Ok(Link::parse(&reply?)),
        }
    }

    /// The link is made down.
    pub fn add_link(&mut self, attributes: Vec<LinkAttribute>) -> Result<(), Fault> {
        let flags = NLM_F_CREATE | NLM_F_EXCL;
        self.write(libc::RTM_NEWLINK, flags, &message(0, attributes))
    }

    pub fn add_veth(
        &mut self,
        mut end: Vec<LinkAttribute>,
        peer: Vec<LinkAttribute>,
    ) -> Result<(), Fault> {
        end.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(message(0, peer)))),
        ]));
        self.add_link(end)
    }

    pub fn set_link(&mut self, index: u32, attribute: LinkAttribute) -> Result<(), Fault> {
        self.write(libc::RTM_SETLINK, 0, &message(index, vec![attribute]))
    }

    pub fn set_flag(&mut self, index: u32, flag: LinkFlags, on: bool) -> Result<(), Fault> {
        let mut message = message(index, Vec::new());
        message.header.change_mask = flag;
        message.header.flags.set(flag, on);
        self.write(libc::RTM_SETLINK, 0, &message)
    }

    /// Succeeds if there is no such link.
    pub fn delete_link(&mut self, name: &str) -> Result<(), Error> {
        let message = message(0, vec![LinkAttribute::IfName(name.into())]);
        match self.write(libc::RTM_DELLINK, 0, &message) {
            Err(fault) if fault.errno == Errno::ENODEV => Ok(()),
            result => result.to(format_args!("delete link {name}")),
        }
    }
}
