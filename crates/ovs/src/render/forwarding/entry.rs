//! What may enter the switch, and by which link.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use seine_datapath::{DropReason, EGRESS_VNI};
use seine_model::wiring::{EGRESS_REPLY_MARK, FROM_NODE_MARK, UNJUDGED_MARK};
use seine_model::{Family, NodeNetwork};

use super::layout::{OTHER_OUTER, OUTER, RELAY_BACK, SENDER, TRACK};
use crate::DatapathType;
use crate::edge::{lacks_outer, load_outer};
use crate::openflow::{Action, Field, Flow, Match, Port, Table};
use crate::pipeline::{Link, REASONS, drop_as, port, reason_code, reg, table};

const fn v4(address: Ipv4Addr, length: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(address, length))
}

const fn v6(address: Ipv6Addr, length: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(address, length))
}

pub const LOOPBACK_V4: IpNet = v4(Ipv4Addr::new(127, 0, 0, 0), 8);
pub const LINK_LOCAL_V4: IpNet = v4(Ipv4Addr::new(169, 254, 0, 0), 16);
pub const LINK_LOCAL_V6: IpNet = v6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10);
const NOT_UNICAST: [IpNet; 4] = [
    v4(Ipv4Addr::new(224, 0, 0, 0), 4),
    v4(Ipv4Addr::BROADCAST, 32),
    v6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0), 8),
    LINK_LOCAL_V6,
];
/// The switch leaves both addresses of a header that it cannot parse at zero.
const UNPARSED: [IpNet; 2] = [
    v4(Ipv4Addr::UNSPECIFIED, 32),
    v6(Ipv6Addr::UNSPECIFIED, 128),
];
const IPV4_MAPPED: IpNet = v6(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(), 96);

const REDIRECT: u8 = 5;
/// Multicast listener and neighbour discovery messages, which stay on their link.
const ON_LINK_V6: std::ops::RangeInclusive<u8> = 130..=137;

pub fn arrives_by(port: Port) -> Match {
    Match::any().is(Field::InPort, port)
}

pub fn to(net: IpNet) -> Match {
    Match::any().within(Field::Destination(Family::of(net.addr())), net)
}

pub fn from(net: IpNet) -> Match {
    Match::any().within(Field::Source(Family::of(net.addr())), net)
}

pub fn flows(datapath: DatapathType, node: &NodeNetwork) -> Vec<Flow> {
    let mut flows = screens();
    flows.extend(from_gateway(datapath));
    flows.extend(from_tunnel(datapath, node));
    if datapath == DatapathType::System {
        flows.extend(outer_addresses(node));
    }
    flows.push(SENDER.flow(0, Match::any(), drop_as(DropReason::SpoofedSource)));
    // Each reason has a priority of its own, by which its count is read.
    flows.extend(REASONS.map(|reason| {
        let blamed = Match::any().is(reg::REASON, reason_code(reason));
        table::DROP.flow(drop_priority(reason), blamed, [table::WATCH.call()])
    }));
    flows
}

pub fn drop_priority(reason: DropReason) -> u16 {
    100 + u16::from(reason_code(reason))
}

fn screens() -> Vec<Flow> {
    let screen = |priority, matches, reason| table::ENTRY.flow(priority, matches, drop_as(reason));
    let icmp = |family, kind| Match::icmp(family).is(Field::IcmpType(family), kind);
    let tagged = Match::any().is(Field::VlanTci.bits(12, 1), true);
    let mut flows = vec![
        screen(250, tagged, DropReason::Unsupported),
        screen(150, from(IPV4_MAPPED), DropReason::Malformed),
        screen(150, to(IPV4_MAPPED), DropReason::Malformed),
        screen(0, Match::any(), DropReason::Unsupported),
    ];
    flows.extend(UNPARSED.map(|net| screen(150, from(net).and(to(net)), DropReason::Malformed)));
    let on_link = (NOT_UNICAST.into_iter().map(to))
        .chain([from(LINK_LOCAL_V6), icmp(Family::V4, REDIRECT)])
        .chain(ON_LINK_V6.map(|kind| icmp(Family::V6, kind)));
    flows.extend(on_link.map(|matches| screen(140, matches, DropReason::NotUnicast)));
    flows.extend(Family::ALL.map(|it| table::ENTRY.flow(100, Match::ip(it), [SENDER.call()])));
    flows
}

fn from_gateway(datapath: DatapathType) -> Vec<Flow> {
    let marked = |value, mask| arrives_by(port::GATEWAY).and(datapath.marked(value, mask));
    let reply = [
        Action::set(reg::CLIENT_LINK, Link::Gateway),
        Action::set(reg::REPLY_ONLY, true),
        RELAY_BACK.call(),
    ];
    let mut flows = vec![
        SENDER.flow(200, marked(EGRESS_REPLY_MARK, EGRESS_REPLY_MARK), reply),
        RELAY_BACK.flow(0, Match::any(), [TRACK.call()]),
    ];
    for (node, link) in [(0, Link::Gateway), (FROM_NODE_MARK, Link::Node)] {
        flows.extend([0, UNJUDGED_MARK].map(|unjudged| {
            let actions = [
                Action::set(reg::CLIENT_LINK, link),
                Action::set(reg::CAME_UNJUDGED, unjudged != 0),
                TRACK.call(),
            ];
            let both = marked(node | unjudged, FROM_NODE_MARK | UNJUDGED_MARK);
            SENDER.flow(100, both, actions)
        }));
    }
    flows
}

/// Each family travels over its own where it can. A packet that does not has no cached flow.
fn outer_addresses(node: &NodeNetwork) -> Vec<Flow> {
    let mut flows = vec![OTHER_OUTER.flow(0, Match::any(), [SENDER.call()])];
    let load = |outer, next: Table| load_outer(outer).into_iter().chain([next.call()]);
    for family in Family::ALL {
        let own = node.transport.addresses.get(family);
        let expected = own.map_or(family.other(), |_| family);
        let tunnelled = Match::ip(family).and(arrives_by(port::TUNNEL));
        flows.extend([
            table::ENTRY.flow(101, tunnelled, load(expected, OTHER_OUTER)),
            OTHER_OUTER.flow(100, lacks_outer(family), load(family.other(), SENDER)),
        ]);
    }
    flows
}

fn from_tunnel(datapath: DatapathType, node: &NodeNetwork) -> Vec<Flow> {
    let stranger = || drop_as(DropReason::UnknownTunnelPeer);
    let mut flows = vec![
        SENDER.flow(10, arrives_by(port::TUNNEL), stranger()),
        OUTER.flow(0, Match::any(), stranger()),
    ];
    let own = node.transport.addresses.iter();
    flows.extend(own.map(|it| OUTER.flow(100, datapath.outer_destination_is(it), [TRACK.call()])));
    if node.egress.is_none() {
        let egress = arrives_by(port::TUNNEL).and(datapath.network_is(EGRESS_VNI));
        flows.push(SENDER.flow(300, egress, stranger()));
    }
    flows
}
