//! Announces Egress IPs, and asks who has one, by ARP and neighbour discovery.

mod packets;
mod socket;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_route::address::AddressFlags;
use seine_model::{Family, InterfaceName, MacAddr};

use self::packets::{ALL_NODES, BROADCAST, mac_of_group};
use self::socket::PacketSocket;
use crate::Error;
use crate::egress::is_pool_address;
use crate::error::Context;
use crate::netlink::Rtnetlink;

const LONGEST_PACKET: usize = 1500;

/// Another host's word that it has an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub address: IpAddr,
    pub mac: MacAddr,
}

/// Speaks on whichever link has a name at the moment, and never waits for the network.
#[derive(Debug)]
pub struct Neighbours {
    interface: InterfaceName,
    arp: PacketSocket,
    discovery: PacketSocket,
    netlink: Rtnetlink,
    /// Where solicitations come from, and the link for which that was looked up.
    source: Option<(Port, Ipv6Addr)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Port {
    index: u32,
    mac: MacAddr,
}

impl Neighbours {
    /// The link need not exist yet.
    pub fn open(interface: &InterfaceName) -> Result<Self, Error> {
        let open = |family| PacketSocket::open(family).to("open a packet socket");
        Ok(Self {
            interface: interface.clone(),
            arp: open(Family::V4)?,
            discovery: open(Family::V6)?,
            netlink: Rtnetlink::open()?,
            source: None,
        })
    }

    /// One is readable whenever [`Self::receive`] may have something. They never change.
    pub fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.arp.as_fd(), self.discovery.as_fd()]
    }

    /// Makes the neighbours that know the address send to this Node.
    pub fn announce(&mut self, address: IpAddr) -> Result<(), Error> {
        let Port { index, mac } = self.port()?;
        let sent = match address {
            IpAddr::V4(ip) => self
                .arp
                .send(index, BROADCAST, &packets::arp_request(mac, ip, ip)),
            IpAddr::V6(ip) => {
                let packet = packets::advertisement(mac, ip);
                self.discovery.send(index, mac_of_group(ALL_NODES), &packet)
            }
        };
        sent.to(format_args!("announce {address} on {}", self.interface))
    }

    /// Asks one host, or all, whether it has the address. Nobody's idea of where that is changes.
    pub fn probe(&mut self, address: IpAddr, host: Option<MacAddr>) -> Result<(), Error> {
        let port = self.port()?;
        let sent = match address {
            // Without a sender it fills no cache, and neither `arp_ignore=2` nor `rp_filter` applies.
            IpAddr::V4(ip) => {
                let packet = packets::arp_request(port.mac, Ipv4Addr::UNSPECIFIED, ip);
                self.arp
                    .send(port.index, host.unwrap_or(BROADCAST), &packet)
            }
            IpAddr::V6(ip) => {
                let packet = packets::solicitation(port.mac, self.source(port)?, ip);
                let group = mac_of_group(packets::solicited_nodes(ip));
                self.discovery
                    .send(port.index, host.unwrap_or(group), &packet)
            }
        };
        sent.to(format_args!("probe for {address} on {}", self.interface))
    }

    /// The next answer to a probe, or announcement. `None` once none is waiting.
    pub fn receive(&mut self) -> Option<Answer> {
        self.next(&self.arp, packets::parse_arp)
            .or_else(|| self.next(&self.discovery, packets::parse_advertisement))
    }

    fn next(&self, socket: &PacketSocket, parse: fn(&[u8]) -> Option<Answer>) -> Option<Answer> {
        let mut buffer = [0; LONGEST_PACKET];
        while let Some((packet, link)) = socket.receive(&mut buffer) {
            // A switch may send our own broadcasts back.
            if let (Some(answer), Ok(port)) = (parse(packet), self.port())
                && link == port.index as usize
                && answer.mac != port.mac
            {
                return Some(answer);
            }
        }
        None
    }

    fn port(&self) -> Result<Port, Error> {
        let link = self.arp.link(self.interface.as_str());
        let (index, mac) = link.to(format_args!("read link {}", self.interface))?;
        let mac = mac.ok_or_else(|| Error::NotEthernet(self.interface.clone()))?;
        Ok(Port { index, mac })
    }

    /// One of the link's own addresses. The answer to a probe without one goes to every host.
    fn source(&mut self, port: Port) -> Result<Option<Ipv6Addr>, Error> {
        if self.source.is_none_or(|(known, _)| known != port) {
            let mut addresses = self.netlink.addresses(Some(port.index))?;
            addresses.retain(|a| !is_pool_address(a) && !a.flags.contains(AddressFlags::Tentative));
            addresses.sort_by_key(|address| !address.is_link_local());
            self.source = addresses
                .iter()
                .find_map(|address| match address.net.addr() {
                    IpAddr::V4(_) => None,
                    IpAddr::V6(ip) => Some((port, ip)),
                });
        }
        Ok(self.source.map(|(_, address)| address))
    }
}
