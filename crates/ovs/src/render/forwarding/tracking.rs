//! Finds a packet's connection, or loads what a packet without one says of itself.

use std::net::IpAddr;

use seine_datapath::DropReason;
use seine_model::wiring::{TURNAROUND_V4, TURNAROUND_V6};
use seine_model::{Family, NodeNetwork, Protocol};

use super::entry::{arrives_by, from, to};
use super::layout::{
    COMMIT, FLAGS, FRESH, INVALID, KNOWN, MEANT_FOR, OPENING, REHEAD, RETRANSLATED, SENT_BY,
    TO_PEER, TRACK, TRACKED,
};
use crate::DatapathType;
use crate::openflow::{Action, Bits, Conntrack, CtState, Field, Flow, Match, Nat, Zone, is, on};
use crate::pipeline::{Source, drop_as, port, recorded, reg, table, zone};

const ERRORS_V4: [u8; 3] = [3, 11, 12];
const ERRORS_V6: [u8; 4] = [1, 2, 3, 4];

pub const SYN: Bits = Field::TcpFlags.bits(1, 1);
pub const RST: Bits = Field::TcpFlags.bits(2, 1);
const ACK: Bits = Field::TcpFlags.bits(4, 1);
pub const FRAGMENT: Bits = Field::Fragment.bits(0, 1);

/// The bytes of a port register that hold an ICMP message's type and code.
const ICMP_TYPE: Bits = reg::DIALLED_PORT.bits(8, 8);
const ICMP_CODE: Bits = reg::DIALLED_PORT.bits(0, 8);

pub fn turnaround(family: Family) -> IpAddr {
    match family {
        Family::V4 => TURNAROUND_V4.into(),
        Family::V6 => TURNAROUND_V6.into(),
    }
}

pub fn flows(datapath: DatapathType, node: &NodeNetwork) -> Vec<Flow> {
    let mut flows = tracked();
    flows.extend(match datapath {
        DatapathType::System => Family::ALL.into_iter().flat_map(unanswered).collect(),
        DatapathType::Netdev => track_errors_v6(node),
    });
    for family in Family::ALL {
        let (plain, masked) = (100, 200);
        let main = translate(zone::MAIN).then(TRACKED);
        flows.extend(track(
            family,
            node,
            Match::ip(family),
            Priorities { plain, masked },
            main,
        ));
        flows.extend(invalid(family, node));
        flows.extend(fresh(family));
    }
    flows
}

fn translate(zone: Zone) -> Conntrack {
    Conntrack::lookup(zone).nat(Nat::Recorded)
}

/// For the packets that `of` matches. `main` is their lookup in the main zone.
fn track(
    family: Family,
    node: &NodeNetwork,
    of: Match,
    priorities: Priorities,
    main: Conntrack,
) -> Vec<Flow> {
    // A reply's translation hides its server.
    let keep = Action::copy(Field::Source(family), reg::SERVER.address(family));
    let main = Action::from(main);
    let mut flows = vec![TRACK.flow(priorities.plain, of.clone(), [keep.clone(), main.clone()])];
    flows.extend(masks(family, node).map(|(_, address, zone)| {
        let actions = [keep.clone(), translate(zone).into(), main.clone()];
        TRACK.flow(
            priorities.masked,
            of.clone().and(to(address.into())),
            actions,
        )
    }));
    flows
}

#[derive(Clone, Copy)]
struct Priorities {
    plain: u16,
    /// For a reply to a translated source.
    masked: u16,
}

/// Only at a commit does the kernel translate a client's ICMP error, or any packet before a reply.
fn unanswered(family: Family) -> [Flow; 3] {
    let new = || {
        Match::ip(family)
            .tracked()
            .and(on(CtState::NEW))
            .is(RETRANSLATED, false)
    };
    let again = |nat: Nat| {
        let commit = Conntrack::commit(zone::MAIN).nat(nat).then(TRACKED);
        [Action::set(RETRANSLATED, true), commit.into()]
    };
    let error = (Match::ip(family).tracked().and(on(CtState::RELATED)))
        .is(CtState::REPLY, false)
        .is(RETRANSLATED, false);
    let translated = on(recorded(reg::TRANSLATED));
    [
        TRACKED.flow(90, new().and(translated), again(Nat::RecordedDestination)),
        TRACKED.flow(80, error, again(Nat::Recorded)),
        TRACKED.flow(70, new(), again(Nat::RecordedSource)),
    ]
}

/// `ovs-vswitchd` 3.1.0 damages an ICMPv6 error when it changes its source. So a flow does that first.
fn track_errors_v6(node: &NodeNetwork) -> Vec<Flow> {
    const V6: Family = Family::V6;
    let main = Action::from(translate(zone::MAIN).then(TRACKED));
    let translated =
        (Match::ip(V6).tracked().and(on(CtState::REPLY))).and(on(recorded(reg::TRANSLATED)));
    let dialled = Action::copy(Field::CtDestination(V6), Field::Source(V6));
    let mut flows = vec![
        REHEAD.flow(100, translated, [dialled, main.clone()]),
        REHEAD.flow(50, Match::ip(V6), [main]),
    ];
    let (plain, masked) = (150, 210);
    for kind in ERRORS_V6 {
        let error = Match::icmp(V6).is(Field::IcmpType(V6), kind);
        let peek = Conntrack::lookup(zone::MAIN).then(REHEAD);
        flows.extend(track(V6, node, error, Priorities { plain, masked }, peek));
    }
    flows
}

/// The addresses that a client's may be translated to, each with its zone.
pub fn masks(family: Family, node: &NodeNetwork) -> impl Iterator<Item = (Source, IpAddr, Zone)> {
    let gateway = node.pod_cidrs.get(family).map(|cidr| cidr.gateway());
    let gateway = gateway.map(|address| (Source::Gateway, address, zone::GATEWAY));
    let turnaround = (Source::Turnaround, turnaround(family), zone::TURNAROUND);
    gateway.into_iter().chain([turnaround])
}

fn tracked() -> Vec<Flow> {
    let unmarked = || is(Field::CtMark, 0_u8);
    let check = [
        Action::copy(CtState::REPLY, reg::REPLY),
        Action::copy(CtState::RELATED, reg::RELATED),
        FLAGS.call(),
        SENT_BY.call(),
        MEANT_FOR.call(),
        KNOWN.call(),
    ];
    let orphan = unmarked().and(on(CtState::RELATED));
    let mut flows = vec![
        TRACKED.flow(200, on(CtState::INVALID), [INVALID.call()]),
        TRACKED.flow(110, orphan, drop_as(DropReason::NoConnection)),
        TRACKED.flow(100, unmarked(), [FLAGS.call(), FRESH.call()]),
        TRACKED.flow(0, Match::any(), check),
    ];
    flows.extend(Family::ALL.map(|family| {
        let syn = Match::transport(family, Protocol::Tcp).is(SYN, true);
        FLAGS.flow(100, syn.is(ACK, false), [Action::set(OPENING, true)])
    }));
    flows
}

fn invalid(family: Family, node: &NodeNetwork) -> Vec<Flow> {
    let drop = |priority, matches, reason| INVALID.flow(priority, matches, drop_as(reason));
    let of = |protocol| Match::transport(family, protocol);
    let stateless = [Action::set(reg::STATELESS, true), FRESH.call()];
    let fragment = Match::ip(family).is(FRAGMENT, true);
    let mut flows = vec![
        drop(200, fragment, DropReason::OrphanFragment),
        drop(100, of(Protocol::Tcp), DropReason::NoConnection),
        INVALID.flow(10, Match::ip(family), stateless),
    ];
    let errors: &[u8] = match family {
        Family::V4 => &ERRORS_V4,
        Family::V6 => &ERRORS_V6,
    };
    // What the Node has for a remote Pod is judged at that Pod's Node.
    let onward = || {
        [
            Action::set(reg::STATELESS, true),
            Action::copy(Field::Destination(family), reg::SERVER.address(family)),
            TO_PEER.call(),
            COMMIT.call(),
        ]
    };
    // Without masquerade, a Pod reaches another Node by the underlay and is answered by the tunnel.
    flows.extend(node.transport.addresses.get(family).map(|own| {
        let one_way = of(Protocol::Tcp).and(from(own.into()));
        INVALID.flow(110, one_way.and(arrives_by(port::GATEWAY)), onward())
    }));
    for kind in errors {
        let error = Match::icmp(family).is(Field::IcmpType(family), *kind);
        flows.extend([
            INVALID.flow(110, error.clone().and(arrives_by(port::GATEWAY)), onward()),
            drop(100, error, DropReason::NoConnection),
        ]);
    }
    flows
}

fn fresh(family: Family) -> Vec<Flow> {
    let load = |priority, matches: Match, port: &[Action]| {
        let destination = Field::Destination(family);
        let before = [
            Action::set(reg::FRESH, true),
            Action::copy(Field::IpProtocol, reg::PROTOCOL),
            Action::copy(destination, reg::ADDRESS.address(family)),
            Action::copy(destination, reg::SERVER.address(family)),
            Action::set(reg::DIALLED_PORT, 0_u8),
        ];
        let after = [
            Action::copy(reg::DIALLED_PORT, reg::SERVER_PORT),
            table::SERVICES.call(),
        ];
        let actions = before.into_iter().chain(port.to_vec()).chain(after);
        FRESH.flow(priority, matches, actions)
    };
    let icmp = [
        Action::copy(Field::IcmpType(family), ICMP_TYPE),
        Action::copy(Field::IcmpCode(family), ICMP_CODE),
    ];
    let lost = || drop_as(DropReason::NoConnection);
    let mut flows = vec![
        FRESH.flow(300, on(reg::REPLY_ONLY), lost()),
        load(100, Match::icmp(family), &icmp),
        load(50, Match::ip(family), &[]),
    ];
    flows.extend(Protocol::ALL.map(|protocol| {
        let port = Action::copy(Field::DestinationPort(protocol), reg::DIALLED_PORT);
        load(100, Match::transport(family, protocol), &[port])
    }));
    flows
}
