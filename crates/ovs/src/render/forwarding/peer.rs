//! The flows of another Node's Pod CIDR.

use std::net::IpAddr;

use seine_model::PodCidr;
use seine_model::wiring::TUNNEL_VNI;

use super::egress;
use super::entry::arrives_by;
use super::layout::{FIND_SERVER, FROM_TRANSPORT, OUTER, SENDER, TO_PEER};
use crate::DatapathType;
use crate::openflow::{Action, Flow, Match, on};
use crate::pipeline::{Link, port, reg};

pub fn flows(datapath: DatapathType, cidr: PodCidr, address: IpAddr) -> Vec<Flow> {
    let link = Link::Peer(address);
    let sent = (arrives_by(port::TUNNEL).and(datapath.network_is(TUNNEL_VNI)))
        .and(datapath.outer_source_is(address));
    let behind = || Match::any().within(reg::SERVER, cidr.net());
    // The longest prefix wins, and a Pod's address before any.
    let priority = 100 + u16::from(cidr.net().prefix_len());
    // A client need not have an address in its Node's Pod CIDR.
    let came_from = on(reg::REPLY).is(reg::CLIENT_LINK, link);
    let tunnel = || tunnel_to(datapath, address, TUNNEL_VNI);
    let mut flows = vec![
        SENDER.flow(
            100,
            sent,
            [Action::set(reg::CLIENT_LINK, link), OUTER.call()],
        ),
        FIND_SERVER.flow(priority, behind(), [Action::set(reg::SERVER_LINK, link)]),
        TO_PEER.flow(priority, behind(), tunnel()),
        TO_PEER.flow(tiebreak(address), came_from, tunnel()),
    ];
    flows.extend(egress::of_peer(datapath, cidr, address));
    flows
}

/// Keeps apart the flows of two peers that share a link's number.
fn tiebreak(address: IpAddr) -> u16 {
    let bytes = crate::openflow::number_of(address).to_be_bytes();
    let sum = bytes
        .into_iter()
        .fold(0, |sum, it| (sum * 31 + u16::from(it)) % 89);
    2 + sum
}

pub fn tunnel_to(
    datapath: DatapathType,
    address: IpAddr,
    vni: u32,
) -> impl Iterator<Item = Action> {
    let outer = [
        Action::set(reg::OUTER_V6, address.is_ipv6()),
        FROM_TRANSPORT.call(),
    ];
    datapath.for_tunnel(address, vni).into_iter().chain(outer)
}
