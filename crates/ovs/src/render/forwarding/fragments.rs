//! Fragments on the userspace datapath. The kernel's keeps a datagram whole from `ct` to its port.
//!
//! Here each `ct` holds fragments until it has them all, and lets them go on with the registers of
//! the one that came last. Only the first shows its ports, so only that can be judged, and it must
//! come last. So copies of the others wait in a zone of their own, all pass `ct` once more, and then
//! the first alone goes through the tables and fetches the copies.
//!
//! Fragments meet only under one recirculation id. So nothing may change that id between the waiting
//! and the fetching: no register at the second `ct`, and no hashing for a Service.

use seine_datapath::DropReason;
use seine_model::{Family, Protocol};

use super::entry::drop_priority;
use super::layout::{
    COMMIT, DELIVER, FORGET, HASHED, MASK, MASKED, OUTPUT, PROBED, TRACK, TRACKED, UPDATED,
};
use super::served::{evict, turn};
use super::tracking::FRAGMENT;
use crate::openflow::{
    Action, Bits, Bucket, Conntrack, CtState, Field, Flow, Group, GroupId, Match, Selection, Table,
    is, on,
};
use crate::pipeline::{drop_as, reg, table, zone};

/// Ends the datagram's connection. The datagram is lost, and the next opens another.
const EVICT: Table = Table(56);

/// It has passed `ct` twice, and copies of the later fragments wait.
const AWAITED: Bits = Field::PacketMark.bits(0, 1);
/// Above those of Services.
const HASHER: GroupId = GroupId(0xf000_0000);

pub fn hasher() -> Group {
    let actions = vec![Action::set(HASHED, true), TRACK.call()];
    Group {
        id: HASHER,
        selection: Selection::InDatapath { seed: 0 },
        buckets: vec![Bucket { weight: 1, actions }],
    }
}

pub fn flows(family: Family) -> Vec<Flow> {
    let fragment = || Match::ip(family).and(on(FRAGMENT));
    let first = || Match::ip(family).is(Field::Fragment, 1_u8);
    let later = || Match::ip(family).is(Field::Fragment, 3_u8);
    let new = |it: Match| it.tracked().is(AWAITED, false);
    let again = [
        Action::set(AWAITED, true),
        Conntrack::lookup(zone::MAIN).then(TRACKED).into(),
    ];
    let wait = Action::Clone(vec![Conntrack::lookup(zone::FRAGMENTS).into()]);
    let fetch = |at: Table, priority, then| {
        let copies = Conntrack::lookup(zone::FRAGMENTS).then(then).into();
        let actions = [Action::set(AWAITED, false), copies];
        at.flow(priority, first().and(on(AWAITED)), actions)
    };
    // The entry is out of reach once the fragments have been in another zone.
    let known = |reply: bool| fragment().is(reg::FRESH, false).is(reg::REPLY, reply);
    let orphan = drop_priority(DropReason::OrphanFragment);
    let mut flows = vec![
        TRACK.flow(250, fragment().is(HASHED, false), [Action::Group(HASHER)]),
        TRACKED.flow(300, new(first()), again.clone()),
        TRACKED.flow(300, new(later()), [wait].into_iter().chain(again)),
        TRACKED.flow(310, later().and(on(AWAITED)), []),
        fetch(DELIVER, 100, DELIVER),
        fetch(FORGET, 400, EVICT),
        fetch(table::DROP, 300, table::DROP),
        table::DROP.flow(orphan, later().is(CtState::TRACKED, true), []),
        COMMIT.flow(260, known(false), [MASK.call()]),
        COMMIT.flow(260, known(true), [OUTPUT.call()]),
    ];
    flows.extend([Protocol::Tcp, Protocol::Udp].map(|protocol| {
        let reply = [Action::ClearConntrack].into_iter();
        let actions = reply.chain(turn(family, protocol)).chain(evict());
        EVICT.flow(100, Match::transport(family, protocol), actions)
    }));
    // A fragment that has waited in vain is let go at some other packet's `ct`, with its registers.
    let after_ct = [TRACKED, DELIVER, PROBED, table::COMMITTED, UPDATED, MASKED];
    flows.extend(after_ct.map(|at| {
        let stray = is(CtState::TRACKED, false).and(fragment());
        at.flow(2000, stray, drop_as(DropReason::OrphanFragment))
    }));
    flows
}
