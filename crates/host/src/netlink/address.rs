//! The addresses of links.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, Parseable};
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeader, AddressMessage, AddressScope, CacheInfo,
};
use nix::errno::Errno;
use seine_model::Family;

use super::{Fault, Rtnetlink, address_family, attributes, encode};
use crate::Error;
use crate::error::Context;

const HEADER: usize = 8;
const INFINITE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    /// The address itself, with the length of its prefix.
    pub net: IpNet,
    pub flags: AddressFlags,
    /// Who added it, or 0 if they did not say.
    pub protocol: u8,
    /// Its scope is wider than the link.
    pub global: bool,
    pub lifetime: Lifetime,
}

/// What is left of an address's life. The kernel rounds up what it reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    Seconds(u32),
    Forever,
}

impl Address {
    /// An address that can be used at once.
    pub fn new(link: u32, net: IpNet) -> Self {
        let flags = match net {
            IpNet::V4(_) => AddressFlags::empty(),
            IpNet::V6(_) => AddressFlags::Nodad,
        };
        Self {
            link,
            net,
            flags,
            protocol: 0,
            global: true,
            lifetime: Lifetime::Forever,
        }
    }

    pub fn parse(payload: &[u8]) -> Option<Self> {
        let header = AddressHeader::parse(payload).ok()?;
        let (mut local, mut address, mut flags) = (None, None, AddressFlags::empty());
        let (mut protocol, mut lifetime) = (0, Lifetime::Forever);
        for raw in attributes(payload, HEADER) {
            match AddressAttribute::parse(&raw) {
                Ok(AddressAttribute::Local(ip)) => local = Some(ip),
                Ok(AddressAttribute::Address(ip)) => address = Some(ip),
                Ok(AddressAttribute::Flags(all)) => flags = all,
                Ok(AddressAttribute::Protocol(number)) => protocol = number.into(),
                Ok(AddressAttribute::CacheInfo(times)) if times.ifa_valid != INFINITE => {
                    lifetime = Lifetime::Seconds(times.ifa_valid);
                }
                _ => {}
            }
        }
        // Where there are both, `address` is the far end of a point-to-point link.
        let net = IpNet::new(local.or(address)?, header.prefix_len).ok()?;
        Some(Self {
            link: header.index,
            net,
            flags,
            protocol,
            global: header.scope == AddressScope::Universe,
            lifetime,
        })
    }

    pub fn is_link_local(&self) -> bool {
        match self.net.addr() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }

    fn message(&self) -> AddressMessage {
        let mut message = AddressMessage::default();
        message.header.family = address_family(Family::of(self.net.addr()));
        message.header.prefix_len = self.net.prefix_len();
        message.header.index = self.link;
        message.attributes = vec![
            AddressAttribute::Local(self.net.addr()),
            AddressAttribute::Flags(self.flags),
        ];
        message
    }

    fn message_to_add(&self) -> AddressMessage {
        let mut times = CacheInfo::default();
        times.ifa_valid = match self.lifetime {
            Lifetime::Seconds(seconds) => seconds.min(INFINITE - 1),
            Lifetime::Forever => INFINITE,
        };
        if !self.flags.contains(AddressFlags::Deprecated) {
            times.ifa_preferred = times.ifa_valid;
        }
        let mut message = self.message();
        message.attributes.extend([
            AddressAttribute::CacheInfo(times),
            AddressAttribute::Protocol(self.protocol.into()),
        ]);
        message
    }
}

impl Rtnetlink {
    /// Those of one link, or of all.
    pub fn addresses(&mut self, link: Option<u32>) -> Result<Vec<Address>, Error> {
        let mut query = AddressMessage::default();
        query.header.index = link.unwrap_or(0);
        let replies = self.0.dump(libc::RTM_GETADDR, &encode(&query));
        let replies = replies.to("list the addresses")?;
        let addresses = replies.iter().filter_map(|reply| Address::parse(reply));
        Ok(addresses
            .filter(|address| link.is_none_or(|link| link == address.link))
            .collect())
    }

    pub fn add_address(&mut self, address: &Address) -> Result<(), Fault> {
        let flags = NLM_F_CREATE | NLM_F_EXCL;
        self.write(libc::RTM_NEWADDR, flags, &address.message_to_add())
    }

    /// Adds the address, or gives the one that is there a new lifetime.
    pub fn replace_address(&mut self, address: &Address) -> Result<(), Fault> {
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.write(libc::RTM_NEWADDR, flags, &address.message_to_add())
    }

    /// Succeeds if there is no such address.
    pub fn delete_address(&mut self, address: &Address) -> Result<(), Error> {
        let mut message = address.message();
        // Without this IPv4 ignores the prefix length, and deletes whichever comes first. Only an
        // address that names its protocol is known not to have a far end here instead.
        if address.protocol != 0 {
            message
                .attributes
                .push(AddressAttribute::Address(address.net.addr()));
        }
        match self.write(libc::RTM_DELADDR, 0, &message) {
            Err(fault) if matches!(fault.errno, Errno::EADDRNOTAVAIL | Errno::ENODEV) => Ok(()),
            result => result.to(format_args!("delete address {}", address.net)),
        }
    }
}
