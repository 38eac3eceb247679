//! The sets in which the kernel notes Egress connections that conntrack no longer follows.
//!
//! A Node that is cut off keeps its addresses, while their TCP connections move on through another.
//! They come back beyond the windows that it remembers, so conntrack finds them invalid for good.

use std::net::SocketAddr;

use netlink_packet_core::parse_ip;
use seine_model::{EgressMark, Family};

use super::egress_sets::zone_of_mark;
use super::nftables::Nftables;
use super::table::SEINE;
use super::words::{Words, words};
use crate::Error;
use crate::netlink::TcpConnection;

/// An element that expires unread, or finds the set full, comes back with the Pod's next
/// retransmission. With no size given, the kernel would set one once a rule has used the set.
pub fn definition(address: &str) -> String {
    let key = format!("mark . {address} . inet_service . {address} . inet_service");
    format!("type {key}; size 16384; flags dynamic, timeout; timeout 5s;")
}

pub fn rule(marked: &str, mark: &str, family: Family) -> String {
    let Words {
        header: ip,
        egress_stuck,
        ..
    } = words(family);
    let key = format!("{mark} . {ip} saddr . tcp sport . {ip} daddr . tcp dport");
    let midstream = "tcp flags & (syn | rst | ack) == ack";
    format!("{marked} ct state invalid {midstream} update @{egress_stuck} {{ {key} }}")
}

pub fn read_stuck(nftables: &mut Nftables) -> Result<Vec<TcpConnection>, Error> {
    let mut stuck = Vec::new();
    for words in Family::ALL.map(words) {
        let elements = nftables.elements(SEINE, words.egress_stuck)?;
        stuck.extend(elements.iter().filter_map(|element| parse(&element.key)));
    }
    Ok(stuck)
}

fn parse(key: &[u8]) -> Option<TcpConnection> {
    // Each part of a key is padded to four bytes.
    let end = |bytes: &[u8]| {
        let (address, &[high, low, _, _]) = bytes.split_last_chunk::<4>()?;
        let port = u16::from_be_bytes([high, low]);
        Some(SocketAddr::new(parse_ip(address).ok()?, port))
    };
    let (mark, ends) = key.split_first_chunk()?;
    let (client, server) = ends.split_at(ends.len() / 2);
    Some(TcpConnection {
        zone: zone_of_mark(EgressMark::try_from(u32::from_ne_bytes(*mark)).ok()?),
        client: end(client)?,
        server: end(server)?,
    })
}
