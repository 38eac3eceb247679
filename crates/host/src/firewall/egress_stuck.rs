//! The sets in which the kernel notes Egress connections that conntrack no longer follows.
//!
//! A Node that is cut off keeps its addresses, while their TCP connections move on through another.
//! They come back beyond the windows that it remembers, so conntrack finds them invalid for good.

use seine_model::{EgressMark, Family};

use super::egress_sets::zone_of_mark;
use super::fields::Fields;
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
    for family in Family::ALL {
        let elements = nftables.elements(SEINE, words(family).egress_stuck)?;
        let keys = elements.iter().map(|e| Fields::new(family, &e.key));
        stuck.extend(keys.filter_map(parse));
    }
    Ok(stuck)
}

fn parse(mut key: Fields<'_>) -> Option<TcpConnection> {
    Some(TcpConnection {
        zone: zone_of_mark(EgressMark::try_from(u32::from_ne_bytes(key.word()?)).ok()?),
        client: key.socket_address()?,
        server: key.socket_address()?,
    })
}
