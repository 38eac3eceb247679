//! Egress: what a Pod's Node captures, and what the holder of an address relays.

use std::net::IpAddr;

use ipnet::IpNet;
use seine_datapath::{DropReason, EGRESS_VNI};
use seine_model::{EgressIp, Family, NodeNetwork, PodCidr};

use super::entry::{LINK_LOCAL_V4, LOOPBACK_V4, arrives_by, from, to};
use super::layout::{
    EXEMPT, EXITS, FROM_TRANSPORT, HOLDER, NO_HOLDER, OUTPUT, RELAY, RELAY_BACK, RELAY_OUT,
    RELAYED, SENDER, TO_GATEWAY, TRACK, Way,
};
use super::peer::tunnel_to;
use crate::DatapathType;
use crate::openflow::{Action, Flow, Match};
use crate::pipeline::{Link, blame, drop_as, port, reg};

pub fn of_node(datapath: DatapathType, node: &NodeNetwork) -> Vec<Flow> {
    let Some(mode) = node.egress else {
        return vec![EXEMPT.flow(0, Match::any(), [TO_GATEWAY.call()])];
    };
    let closed = match mode.fallback_to_node {
        true => TO_GATEWAY.call(),
        false => blame(DropReason::NoEgressOwner),
    };
    let unheld = || drop_as(DropReason::NoEgressOwner);
    let mut flows = vec![
        EXEMPT.flow(0, Match::any(), [EXITS.call()]),
        EXITS.flow(0, Match::any(), [blame(DropReason::PolicyMissing)]),
        HOLDER.flow(0, Match::any(), [NO_HOLDER.call()]),
        NO_HOLDER.flow(0, Match::any(), [closed]),
        RELAY.flow(0, Match::any(), unheld()),
        RELAYED.flow(0, Match::any(), unheld()),
        RELAY_OUT.flow(0, Match::any(), [OUTPUT.call()]),
        exempt(LINK_LOCAL_V4),
        not_relayed(LINK_LOCAL_V4),
        not_relayed(LOOPBACK_V4),
    ];
    flows.extend(node.kube_proxy_cidrs.iter().copied().map(exempt));
    for cidr in node.pod_cidrs.iter() {
        flows.extend([exempt(cidr.net()), not_relayed(cidr.net())]);
    }
    for own in node.transport.addresses.iter() {
        let elsewhere = [Action::set(reg::CAPTURED, true), FROM_TRANSPORT.call()];
        flows.extend([
            exempt(own.into()),
            HOLDER.flow(10, Match::ip(Family::of(own)), elsewhere),
        ]);
        for cidr in node.pod_cidrs.iter() {
            // Its own Pods reach an address that this Node holds by the tunnel too. So they follow
            // one that has lapsed while the agent could not act.
            flows.extend(accept(datapath, own, cidr));
            let reply = datapath.outer_destination_is(own).and(to(cidr.net()));
            let track = [Action::set(reg::REPLY_ONLY, true), TRACK.call()];
            flows.push(RELAYED.flow(200, reply, track));
        }
    }
    flows
}

pub fn of_peer(datapath: DatapathType, cidr: PodCidr, address: IpAddr) -> Vec<Flow> {
    let back = tunnel_to(datapath, address, EGRESS_VNI);
    let mut flows = vec![
        exempt(address.into()),
        not_relayed(cidr.net()),
        RELAY_BACK.flow(100, to(cidr.net()), back.chain([OUTPUT.call()])),
    ];
    flows.extend(accept(datapath, address, cidr));
    flows
}

pub fn of_address(datapath: DatapathType, address: IpAddr, row: &EgressIp) -> Vec<Flow> {
    let exit = Match::any().at(reg::ADDRESS, address);
    let mark = match row {
        EgressIp::Held { mark, .. } => u32::from(*mark),
        EgressIp::Elsewhere => return Vec::new(),
        EgressIp::Ownerless => return vec![HOLDER.flow(100, exit, [NO_HOLDER.call()])],
    };
    let marked = || (datapath.for_gateway(mark).into_iter()).chain([Way::Gateway.take()]);
    let sent_here = || datapath.outer_destination_is(address);
    vec![
        RELAY.flow(100, sent_here(), marked().chain([RELAY_OUT.call()])),
        RELAYED.flow(100, sent_here(), drop_as(DropReason::SpoofedSource)),
    ]
}

/// The Node's row or a peer's may have the same one, and would replace a flow of equal priority.
pub fn of_exemption(net: IpNet) -> Flow {
    Flow {
        priority: 101,
        ..exempt(net)
    }
}

fn exempt(net: IpNet) -> Flow {
    let destination = Match::any().within(reg::SERVER, net);
    EXEMPT.flow(100, destination, [TO_GATEWAY.call()])
}

fn not_relayed(net: IpNet) -> Flow {
    RELAY_OUT.flow(100, to(net), drop_as(DropReason::NoRoute))
}

/// Takes Egress traffic from the Node at `address`, which has this Pod CIDR.
fn accept(datapath: DatapathType, address: IpAddr, cidr: PodCidr) -> [Flow; 2] {
    let sent = (arrives_by(port::TUNNEL).and(datapath.network_is(EGRESS_VNI)))
        .and(datapath.outer_source_is(address));
    let link = Action::set(reg::CLIENT_LINK, Link::Peer(address));
    [
        SENDER.flow(200, sent.clone().and(from(cidr.net())), [RELAY.call()]),
        SENDER.flow(100, sent, [link, RELAYED.call()]),
    ]
}
