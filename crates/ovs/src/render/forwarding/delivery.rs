//! Chooses an allowed packet's port, and readies it for that.
//!
//! This comes before the commit, so that a packet with nowhere to go leaves no connection.

use seine_datapath::DropReason;
use seine_model::wiring::UNJUDGED_MARK;
use seine_model::{Family, NodeNetwork};

use super::entry::arrives_by;
use super::gate;
use super::judging::{client, server};
use super::layout::{
    COMMIT, DELIVER, EXEMPT, FIND_SERVER, FROM_TRANSPORT, OUTPUT, PREPARE, REACH, TO_GATEWAY,
    TO_PEER, WAY, Way,
};
use crate::DatapathType;
use crate::openflow::{Action, Field, Flow, Match, is, on};
use crate::pipeline::{Link, Side, blame, drop_as, port, reg, table};

pub fn flows(datapath: DatapathType, node: &NodeNetwork) -> Vec<Flow> {
    let nowhere = || [blame(DropReason::NoRoute)];
    let to_gateway = |mark| (datapath.for_gateway(mark).into_iter()).chain([Way::Gateway.take()]);
    let unjudged = on(reg::UNJUDGED).is(reg::REPLY, false);
    let mut flows = vec![
        DELIVER.flow(0, Match::any(), [PREPARE.call(), COMMIT.call()]),
        TO_PEER.flow(1, on(reg::STATELESS), [blame(DropReason::NoConnection)]),
        TO_PEER.flow(0, Match::any(), nowhere()),
        FROM_TRANSPORT.flow(0, Match::any(), nowhere()),
        TO_GATEWAY.flow(100, unjudged, to_gateway(UNJUDGED_MARK)),
        TO_GATEWAY.flow(0, Match::any(), to_gateway(0)),
    ];
    if node.tunnel.is_none() {
        // Above every peer, and below every Pod.
        let host = Action::set(reg::SERVER_LINK, Link::Gateway);
        flows.extend([
            FIND_SERVER.flow(250, Match::any(), [host]),
            TO_PEER.flow(260, on(reg::STATELESS), [blame(DropReason::NoConnection)]),
            TO_PEER.flow(250, Match::any(), [TO_GATEWAY.call()]),
        ]);
    }
    flows.extend(forward());
    flows.extend(Family::ALL.into_iter().flat_map(back));
    flows.extend(output());
    let transports = node.transport.addresses.iter();
    flows.extend(transports.filter(|_| node.tunnel.is_some()).map(|address| {
        let actions = [datapath.set_outer_source(address), Way::Tunnel.take()];
        FROM_TRANSPORT.flow(100, is(reg::OUTER_V6, address.is_ipv6()), actions)
    }));
    flows
}

fn forward() -> Vec<Flow> {
    let free = || Action::set(reg::CAPTURED, false);
    let from_pod = || on(Link::pod_bit(reg::CLIENT_LINK));
    let opened_without_exit = on(reg::SETTLED).is(reg::CAPTURED, false);
    vec![
        PREPARE.flow(
            100,
            on(Link::pod_bit(reg::SERVER_LINK)),
            [free(), Way::Pod.take()],
        ),
        PREPARE.flow(100, server(Side::Tunnel), [free(), TO_PEER.call()]),
        PREPARE.flow(60, opened_without_exit, [TO_GATEWAY.call()]),
        PREPARE.flow(50, from_pod(), [free(), EXEMPT.call()]),
        PREPARE.flow(0, Match::any(), [TO_GATEWAY.call()]),
    ]
}

/// A reply, or the agent's answer, leaves the way that its request came.
fn back(family: Family) -> Vec<Flow> {
    let reply = || Match::ip(family).and(on(reg::REPLY));
    let load = || Action::copy(Field::Destination(family), reg::SERVER.address(family));
    // The Node has sent it back untranslated, so it is not the Node's to have.
    let returned = (reply().and(client(Side::Host)))
        .and(arrives_by(port::GATEWAY))
        .is(reg::TRANSLATED, false);
    let by_address = [
        Action::set(reg::REPLY, false),
        Action::set(reg::RELATED, true),
        load(),
        FIND_SERVER.call(),
        REACH.call(),
        PREPARE.call(),
    ];
    let answer = [Action::set(reg::REPLY, true), PREPARE.call(), OUTPUT.call()];
    let to_pod = reply().and(on(Link::pod_bit(reg::CLIENT_LINK)));
    vec![
        PREPARE.flow(300, returned, by_address),
        PREPARE.flow(200, to_pod, [Way::Pod.take()]),
        PREPARE.flow(200, reply().and(client(Side::Host)), [TO_GATEWAY.call()]),
        PREPARE.flow(
            200,
            reply().and(client(Side::Tunnel)),
            [
                Action::Push(reg::SERVER),
                load(),
                TO_PEER.call(),
                Action::Pop(reg::SERVER),
            ],
        ),
        table::RETURN.flow(100, Match::ip(family), answer),
    ]
}

fn output() -> Vec<Flow> {
    let by = |way: Way, port| OUTPUT.flow(100, is(WAY, way), leave_by(Action::Output(port)));
    let mut flows = Vec::from(gate(OUTPUT));
    flows.extend([
        by(Way::Gateway, port::GATEWAY),
        by(Way::Tunnel, port::TUNNEL),
        OUTPUT.flow(0, Match::any(), drop_as(DropReason::NoRoute)),
    ]);
    flows
}

/// OpenFlow would not send a packet back by the port that it came by.
pub fn leave_by(output: Action) -> [Action; 2] {
    [Action::set(Field::InPort, 0_u8), output]
}
