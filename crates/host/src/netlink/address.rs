//! The addresses of links.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, Parseable};
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeader, AddressMessage,
};
use nix::errno::Errno;
use seine_model::Family;

use super::{Fault, Rtnetlink, address_family, attributes, encode};
use crate::Error;
use crate::error::Context;

const HEADER: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    /// The address itself, with the length of its prefix.
    pub net: IpNet,
    pub flags: AddressFlags,
}

impl Address {
    /// An address that can be used at once.
    pub fn new(link: u32, net: IpNet) -> Self {
        let flags = match net {
            IpNet::V4(_) => AddressFlags::empty(),
            IpNet::V6(_) => AddressFlags::Nodad,
        };
        Self { link, net, flags }
    }

    pub fn parse(payload: &[u8]) -> Option<Self> {
        let header = AddressHeader::parse(payload).ok()?;
        let (mut local, mut address, mut flags) = (None, None, AddressFlags::empty());
        for raw in attributes(payload, HEADER) {
            match AddressAttribute::parse(&raw) {
                Ok(AddressAttribute::Local(ip)) => local = Some(ip),
                Ok(AddressAttribute::Address(ip)) => address = Some(ip),
                Ok(AddressAttribute::Flags(all)) => flags = all,
                _ => {}
            }
        }
        // Where there are both, `address` is the far end of a point-to-point link.
        let net = IpNet::new(local.or(address)?, header.prefix_len).ok()?;
        let link = header.index;
        Some(Self { link, net, flags })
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
        self.write(libc::RTM_NEWADDR, flags, &address.message())
    }

    /// Succeeds if there is no such address.
    pub fn delete_address(&mut self, address: &Address) -> Result<(), Error> {
        match self.write(libc::RTM_DELADDR, 0, &address.message()) {
            Err(fault) if fault.errno == Errno::EADDRNOTAVAIL => Ok(()),
            result => result.to(format_args!("delete address {}", address.net)),
        }
    }
}
