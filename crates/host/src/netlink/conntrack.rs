//! Deletes and amends entries of the kernel's connection tracking.

use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{DefaultNla, NLA_F_NESTED, parse_ip};
use nix::errno::Errno;
use seine_model::Protocol;

use super::{Socket, attribute, encode};
use crate::Error;
use crate::error::Context;

/// The size of `struct nfgenmsg`.
const HEADER: usize = 4;

// From linux/netfilter/nfnetlink_conntrack.h, nf_conntrack_common.h and nf_conntrack_tcp.h.
const SET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_ID: u16 = 12;
const CTA_STATUS_MASK: u16 = 26;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_TUPLE_ZONE: u16 = 3;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_IP_V6_DST: u16 = 4;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS_ORIGINAL: u16 = 4;
const CTA_PROTOINFO_TCP_FLAGS_REPLY: u16 = 5;
const IP_CT_TCP_FLAG_BE_LIBERAL: u8 = 0x08;
const IPS_SEEN_REPLY: u32 = 1 << 1;
const IPS_SRC_NAT: u32 = 1 << 4;
const IPS_DST_NAT: u32 = 1 << 5;

/// A connection whose source is translated, and whose original direction has a zone of its own.
#[derive(Clone, Copy, Debug)]
pub struct Translated {
    pub zone: u16,
    /// After translation.
    pub source: IpAddr,
    /// Its destination is translated too.
    pub redirected: bool,
}

impl Translated {
    fn parse(entry: &[u8]) -> Option<Self> {
        let zone = attribute(attribute(entry, HEADER, CTA_TUPLE_ORIG)?, 0, CTA_TUPLE_ZONE)?;
        let reply = attribute(attribute(entry, HEADER, CTA_TUPLE_REPLY)?, 0, CTA_TUPLE_IP)?;
        let source =
            attribute(reply, 0, CTA_IP_V4_DST).or_else(|| attribute(reply, 0, CTA_IP_V6_DST))?;
        let status = status(entry)?;
        (status & IPS_SRC_NAT != 0).then_some(Self {
            zone: u16::from_be_bytes(zone.try_into().ok()?),
            source: parse_ip(source).ok()?,
            redirected: status & IPS_DST_NAT != 0,
        })
    }
}

/// A connection of a protocol that has ports.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub dialled: SocketAddr,
    /// `client` after translation.
    pub seen_as: SocketAddr,
    /// `dialled` after translation.
    pub server: SocketAddr,
    pub answered: bool,
    /// Zero, unless the original direction has a zone of its own.
    pub zone: u16,
}

impl Flow {
    fn parse(entry: &[u8]) -> Option<Self> {
        let original = attribute(entry, HEADER, CTA_TUPLE_ORIG)?;
        let protocol = attribute(attribute(original, 0, CTA_TUPLE_PROTO)?, 0, CTA_PROTO_NUM)?;
        let protocol = Protocol::from_number(*protocol.first()?)?;
        let [client, dialled] = ends(original)?;
        let [server, seen_as] = ends(attribute(entry, HEADER, CTA_TUPLE_REPLY)?)?;
        let zone = attribute(original, 0, CTA_TUPLE_ZONE).and_then(<[u8]>::first_chunk);
        Some(Self {
            protocol,
            client,
            dialled,
            seen_as,
            server,
            answered: status(entry)? & IPS_SEEN_REPLY != 0,
            zone: zone.copied().map_or(0, u16::from_be_bytes),
        })
    }
}

/// The source and the destination.
fn ends(tuple: &[u8]) -> Option<[SocketAddr; 2]> {
    let addresses = attribute(tuple, 0, CTA_TUPLE_IP)?;
    let ports = attribute(tuple, 0, CTA_TUPLE_PROTO)?;
    let end = |v4, v6, port| {
        let address = attribute(addresses, 0, v4).or_else(|| attribute(addresses, 0, v6))?;
        let port = u16::from_be_bytes(*attribute(ports, 0, port)?.first_chunk()?);
        Some(SocketAddr::new(parse_ip(address).ok()?, port))
    };
    Some([
        end(CTA_IP_V4_SRC, CTA_IP_V6_SRC, CTA_PROTO_SRC_PORT)?,
        end(CTA_IP_V4_DST, CTA_IP_V6_DST, CTA_PROTO_DST_PORT)?,
    ])
}

fn status(entry: &[u8]) -> Option<u32> {
    let status = attribute(entry, HEADER, CTA_STATUS)?;
    Some(u32::from_be_bytes(*status.first_chunk()?))
}

pub fn forget_translated(is_stale: impl Fn(Translated) -> bool) -> Result<(), Error> {
    forget(&[(CTA_STATUS, &IPS_SRC_NAT.to_be_bytes())], |entry| {
        Translated::parse(entry).is_some_and(&is_stale)
    })
}

pub fn forget_flows(only_unanswered: bool, is_stale: impl Fn(&Flow) -> bool) -> Result<(), Error> {
    let unanswered = [
        (CTA_STATUS, &[0; 4][..]),
        (CTA_STATUS_MASK, &IPS_SEEN_REPLY.to_be_bytes()),
    ];
    forget(if only_unanswered { &unanswered } else { &[] }, |entry| {
        Flow::parse(entry).is_some_and(|flow| is_stale(&flow))
    })
}

/// Walks the whole table of the calling thread's namespace. The kernel applies `filter`.
fn forget(filter: &[(u16, &[u8])], is_stale: impl Fn(&[u8]) -> bool) -> Result<(), Error> {
    let mut socket = Socket::open(netlink_sys::protocols::NETLINK_NETFILTER)?;
    let stale = socket.dump_where(GET, &message(0, filter), is_stale);
    for entry in stale.to("list the tracked connections")? {
        // A request without a tuple would empty the table. The id spares a successor of the entry.
        let [tuple, id] = [CTA_TUPLE_ORIG, CTA_ID].map(|kind| attribute(&entry, HEADER, kind));
        let (Some(&family), Some(tuple), Some(id)) = (entry.first(), tuple, id) else {
            continue;
        };
        let request = message(
            family,
            &[(CTA_TUPLE_ORIG | NLA_F_NESTED, tuple), (CTA_ID, id)],
        );
        match socket.request(DELETE, 0, &request) {
            Err(fault) if fault.errno == Errno::ENOENT => {}
            result => result.map(drop).to("delete a tracked connection")?,
        }
    }
    Ok(())
}

/// Before translation. Only its original direction is in the zone.
#[derive(Clone, Copy, Debug)]
pub struct TcpConnection {
    pub zone: u16,
    pub client: SocketAddr,
    pub server: SocketAddr,
}

impl TcpConnection {
    fn family_and_tuple(self) -> (u8, Vec<u8>) {
        let (family, source, destination) = match self.client {
            SocketAddr::V4(_) => (libc::AF_INET, CTA_IP_V4_SRC, CTA_IP_V4_DST),
            SocketAddr::V6(_) => (libc::AF_INET6, CTA_IP_V6_SRC, CTA_IP_V6_DST),
        };
        let [client, server] = [self.client, self.server].map(|end| match end.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        });
        let addresses = nest(&[(source, &client), (destination, &server)]);
        let ports = nest(&[
            (CTA_PROTO_NUM, &[libc::IPPROTO_TCP as u8]),
            (CTA_PROTO_SRC_PORT, &self.client.port().to_be_bytes()),
            (CTA_PROTO_DST_PORT, &self.server.port().to_be_bytes()),
        ]);
        let tuple = nest(&[
            (CTA_TUPLE_IP | NLA_F_NESTED, &addresses),
            (CTA_TUPLE_PROTO | NLA_F_NESTED, &ports),
            (CTA_TUPLE_ZONE, &self.zone.to_be_bytes()),
        ]);
        (family as u8, tuple)
    }
}

/// Has these entries accept any sequence number, as those do that began in mid-stream. It makes none.
pub fn waive_windows(connections: &[TcpConnection]) -> Result<(), Error> {
    let mut socket = Socket::open(netlink_sys::protocols::NETLINK_NETFILTER)?;
    let flag_and_mask = [IP_CT_TCP_FLAG_BE_LIBERAL; 2];
    let flags = nest(&[
        (CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, &flag_and_mask),
        (CTA_PROTOINFO_TCP_FLAGS_REPLY, &flag_and_mask),
    ]);
    let info = nest(&[(CTA_PROTOINFO_TCP | NLA_F_NESTED, &flags)]);
    for connection in connections {
        let (family, tuple) = connection.family_and_tuple();
        let attributes = [
            (CTA_TUPLE_ORIG | NLA_F_NESTED, &tuple[..]),
            (CTA_PROTOINFO | NLA_F_NESTED, &info),
        ];
        match socket.request(SET, 0, &message(family, &attributes)) {
            Err(fault) if fault.errno == Errno::ENOENT => {}
            result => result.map(drop).to("amend a tracked connection")?,
        }
    }
    Ok(())
}

fn message(family: u8, attributes: &[(u16, &[u8])]) -> Vec<u8> {
    [&[family, 0, 0, 0], &nest(attributes)[..]].concat()
}

fn nest(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let attributes = attributes.iter();
    attributes
        .flat_map(|(kind, value)| encode(&DefaultNla::new(*kind, value.to_vec())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damage_to_an_entry_is_fatal() {
        let connection = TcpConnection {
            zone: 7,
            client: "10.244.1.2:40000".parse().unwrap(),
            server: "198.18.0.100:80".parse().unwrap(),
        };
        let (family, tuple) = connection.family_and_tuple();
        let status = IPS_SRC_NAT.to_be_bytes();
        let sample = message(
            family,
            &[
                (CTA_TUPLE_ORIG, &tuple),
                (CTA_TUPLE_REPLY, &tuple),
                (CTA_STATUS, &status),
            ],
        );
        assert_eq!(Flow::parse(&sample).unwrap().client, connection.client);
        assert_eq!(Translated::parse(&sample).unwrap().zone, 7);
        let read = seine_damage::bytes(&sample, 3000)
            .filter(|it| Flow::parse(it).is_some() | Translated::parse(it).is_some());
        assert!(read.count() > 100);
    }
}
