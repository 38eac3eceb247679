//! Makes a connection's entries, keeps them up to date, and translates its source.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use seine_datapath::DropReason;
use seine_model::{Family, NodeNetwork, Protocol};

use super::entry::from;
use super::gate;
use super::judging::client;
use super::layout::{
    COMMIT, COMMIT_DIRECT, MASK, MASKED, OPENING, OUTPUT, PROBED, RECEIVER_OK, SENDER_OK, UPDATED,
};
use super::served::{evict, turn};
use super::tracking::{FRAGMENT, RST, masks};
use crate::DatapathType;
use crate::openflow::{Action, Conntrack, CtState, Field, Flow, Match, Nat, Ports, Table, is, on};
use crate::pipeline::{Side, Source, commit, drop_as, record, recorded, reg, table, zone};

/// Below Linux's ephemeral ports, so that the Node's own connections from its gateway address, which
/// the userspace datapath does not translate, cannot clash with these.
const LOW: Ports = Ports {
    first: 1024,
    last: 32767,
};

pub fn flows(datapath: DatapathType, node: &NodeNetwork) -> Vec<Flow> {
    let mut flows = Vec::from(gate(COMMIT));
    flows.extend(fresh(datapath));
    flows.extend(known());
    for family in Family::ALL {
        flows.extend(match datapath {
            DatapathType::System => vec![direct_in_kernel(family)],
            DatapathType::Netdev => direct_in_userspace(family),
        });
        flows.extend(mask(datapath, family, node));
    }
    flows
}

fn keep_port() -> Action {
    Action::copy(reg::SERVER_PORT, reg::KEPT_SERVER_PORT)
}

fn fresh(datapath: DatapathType) -> Vec<Flow> {
    let fresh = |translated: bool| on(reg::FRESH).is(reg::TRANSLATED, translated);
    let open = |next: Table| [table::WATCH.call(), keep_port(), next.call()];
    // A forced commit alone does not end a translated connection.
    let reopened = (on(reg::FRESH).tracked())
        .and(on(CtState::REPLY))
        .and(on(recorded(reg::TRANSLATED)));
    let make_room = [
        Action::ClearConntrack,
        Action::Clone(evict().into()),
        // `ovs-vswitchd` 3.1.0 makes no entry for such a packet until its next sweep.
        Action::set(reg::STATELESS, datapath == DatapathType::Netdev),
        COMMIT.call(),
    ];
    let mut flows = vec![
        COMMIT.flow(
            400,
            on(reg::STATELESS).is(reg::TRANSLATED, false),
            [OUTPUT.call()],
        ),
        COMMIT.flow(300, fresh(true), open(table::TRANSLATE)),
        COMMIT.flow(300, fresh(false), open(COMMIT_DIRECT)),
        table::COMMITTED.flow(0, Match::any(), [MASK.call()]),
    ];
    // The kernel drops what it cannot commit. It shows no mark where the packet before has just
    // made the entry.
    if datapath == DatapathType::Netdev {
        let refused = is(Field::CtMark, 0_u8);
        flows.push(table::COMMITTED.flow(100, refused, drop_as(DropReason::TableFull)));
    }
    flows.extend(Family::ALL.map(|family| {
        COMMIT.flow(
            310,
            Match::ip(family).and(reopened.clone()),
            make_room.clone(),
        )
    }));
    flows
}

fn known() -> Vec<Flow> {
    let update = Conntrack::commit(zone::MAIN)
        .writing(record())
        .then(UPDATED);
    let update = || [keep_port(), update.clone().into()];
    let mut flows = vec![
        COMMIT.flow(250, on(reg::RELATED).is(reg::REPLY, false), [MASK.call()]),
        COMMIT.flow(200, on(reg::REPLY), [OUTPUT.call()]),
        UPDATED.flow(100, on(reg::REPLY), [OUTPUT.call()]),
        UPDATED.flow(0, Match::any(), [MASK.call()]),
    ];
    for family in Family::ALL {
        let answers = [
            Match::transport(family, Protocol::Tcp).is(RST, false),
            Match::transport(family, Protocol::Sctp),
        ];
        flows.extend(answers.map(|answer| {
            let first = answer.and(on(reg::REPLY)).is(reg::SETTLED, false);
            let settle = [Action::set(reg::SETTLED, true)].into_iter();
            COMMIT.flow(210, first, settle.chain(update()))
        }));
        flows.push(COMMIT.flow(10, Match::ip(family), update()));
    }
    flows.extend(unchanged().map(|it| COMMIT.flow(100, it, [MASK.call()])));
    flows
}

/// The forward packets whose entry says all that the registers do.
fn unchanged() -> impl Iterator<Item = Match> {
    let same = |bits, value: u128| is(bits, value).is(recorded(bits), value);
    let sources = [Source::Kept, Source::Gateway, Source::Turnaround];
    let ways = sources.map(|it| (it, false)).into_iter();
    ways.chain([(Source::Kept, true)])
        .map(move |(source, captured)| {
            let ends = on(SENDER_OK).and(on(RECEIVER_OK)).is(OPENING, false);
            ends.and(same(reg::SOURCE, source.into()))
                .and(same(reg::CAPTURED, captured.into()))
        })
}

fn own_address(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
        Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// A client may dial a Service and its endpoint from one port. Then the second gets another.
fn direct_in_kernel(family: Family) -> Flow {
    let nat = Nat::Source(own_address(family));
    COMMIT_DIRECT.flow(100, Match::ip(family), [commit(Some(nat))])
}

/// The same. Here a translation must change something, so the switch first looks for a clash.
fn direct_in_userspace(family: Family) -> Vec<Flow> {
    let mut flows = vec![
        COMMIT_DIRECT.flow(
            200,
            Match::ip(family).and(client(Side::Tunnel)),
            [commit(None)],
        ),
        COMMIT_DIRECT.flow(10, Match::ip(family), [commit(None)]),
        COMMIT_DIRECT.flow(200, Match::ip(family).and(on(FRAGMENT)), [commit(None)]),
    ];
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        let of = || Match::transport(family, protocol);
        let turned = || {
            [Action::ClearConntrack]
                .into_iter()
                .chain(turn(family, protocol))
        };
        let probe = Conntrack::lookup(zone::MAIN).then(PROBED).into();
        flows.extend([
            COMMIT_DIRECT.flow(100, of(), turned().chain([probe])),
            PROBED.flow(50, of(), turned().chain([commit(None)])),
        ]);
        let clash = of().and(on(recorded(reg::TRANSLATED)));
        let nat = Nat::Source(own_address(family));
        flows.push(PROBED.flow(100, clash, turned().chain([commit(Some(nat))])));
    }
    flows
}

fn mask(datapath: DatapathType, family: Family, node: &NodeNetwork) -> Vec<Flow> {
    let mut flows = vec![
        MASK.flow(100, is(reg::SOURCE, Source::Kept), [OUTPUT.call()]),
        MASK.flow(0, Match::any(), drop_as(DropReason::NoRoute)),
        MASKED.flow(200, on(reg::RELATED), [OUTPUT.call()]),
        MASKED.flow(0, Match::any(), drop_as(DropReason::TableFull)),
    ];
    for (source, address, zone) in masks(family, node) {
        let nat = match datapath {
            DatapathType::System => Nat::Source(address),
            DatapathType::Netdev => Nat::SourceWithin(address, LOW),
        };
        let masked = || Match::ip(family).is(reg::SOURCE, source);
        let follow = match datapath {
            // It makes no entry for an error, and translates none otherwise.
            DatapathType::System => Conntrack::commit(zone),
            DatapathType::Netdev => Conntrack::lookup(zone),
        };
        let follow = follow.nat(Nat::Recorded).then(MASKED);
        let open = Conntrack::commit(zone).force().nat(nat).then(MASKED);
        // `ovs-vswitchd` 3.1.0 damages an ICMPv6 error when it changes its source.
        let before = Action::set_address(Field::Source(family), address);
        let before = (datapath == DatapathType::Netdev).then_some(before);
        flows.extend([
            MASK.flow(
                200,
                masked().and(on(reg::RELATED)),
                before.into_iter().chain([follow.into()]),
            ),
            MASK.flow(100, masked(), [open.into()]),
            MASKED.flow(100, masked().and(from(address.into())), [OUTPUT.call()]),
        ]);
    }
    flows
}
