//! Acts on what the Service tables have found, which may be to end a connection.

use seine_datapath::DropReason;
use seine_model::{Family, Protocol};

use super::layout::{FORGET, LOCATE, OPENING, RESTORE, REVIEWED, TRACK};
use crate::openflow::{Action, Conntrack, Field, Flow, Match, Nat, is, on};
use crate::pipeline::{Answer, Outcome, drop_as, reg, table, zone};

pub fn flows() -> Vec<Flow> {
    [outcomes(), Family::ALL.map(forget).concat()].concat()
}

fn outcomes() -> Vec<Flow> {
    let outcome = |outcome: Outcome| is(reg::OUTCOME, outcome);
    let fresh = |it| outcome(it).and(on(reg::FRESH));
    let drop = |priority, matches, reason| table::SERVED.flow(priority, matches, drop_as(reason));
    let refuse = |priority, matches, reason| {
        let answer = [
            Action::set(reg::ANSWER, Answer::Refuse),
            table::ANSWER.call(),
        ];
        table::SERVED.flow(priority, matches, answer.into_iter().chain(drop_as(reason)))
    };
    let excluded = || outcome(Outcome::NotAdmitted);
    let of = |protocol: Protocol| is(reg::PROTOCOL, protocol.number());
    let in_mid_stream = of(Protocol::Tcp).is(OPENING, false);
    let moved = [
        outcome(Outcome::Stale),
        outcome(Outcome::NotAService).and(on(reg::TRANSLATED)),
    ];
    let translate = [Action::set(reg::TRANSLATED, true), LOCATE.call()];
    let stateless = fresh(Outcome::Endpoint).and(on(reg::STATELESS));
    let mut flows = vec![
        refuse(200, fresh(Outcome::Refused), DropReason::NoEndpoint),
        drop(200, fresh(Outcome::Ignored), DropReason::NoEndpoint),
        drop(200, stateless, DropReason::NoConnection),
        table::SERVED.flow(100, fresh(Outcome::Endpoint), translate),
        table::SERVED.flow(0, Match::any(), [LOCATE.call()]),
    ];
    // The endpoint that had the connection is not known any more.
    let at_service = [Outcome::Endpoint, Outcome::Refused, Outcome::Ignored];
    let lost = at_service.map(|it| fresh(it).and(in_mid_stream.clone()));
    flows.extend(lost.map(|it| refuse(210, it, DropReason::NoConnection)));
    // The switch leaves at zero what a header that is cut short does not have.
    let cut_short = Protocol::ALL
        .map(|it| of(it).is(reg::DIALLED_PORT, 0_u8))
        .into_iter();
    let cut_short = cut_short.chain([is(reg::PROTOCOL, 0_u8)]);
    flows.extend(cut_short.map(|it| drop(300, it.and(on(reg::FRESH)), DropReason::Malformed)));
    let refused = [on(reg::FRESH), on(REVIEWED), of(Protocol::Udp)];
    flows.extend(refused.map(|it| drop(200, excluded().and(it), DropReason::SourceNotAllowed)));
    flows.extend(moved.map(|it| table::SERVED.flow(200, it.and(on(REVIEWED)), [FORGET.call()])));
    flows
}

/// Ends the connection that has the packet as a reply.
///
/// No action deletes an entry. But a forced commit replaces it with one that has no mark, which the
/// next connection's commit replaces in turn.
pub fn evict() -> [Action; 2] {
    [
        Conntrack::lookup(zone::MAIN).nat(Nat::Recorded).into(),
        Conntrack::commit(zone::MAIN).force().into(),
    ]
}

fn forget(family: Family) -> Vec<Flow> {
    let destination = Action::copy(Field::CtDestination(family), Field::Destination(family));
    let tracked = || Match::ip(family).tracked().is(reg::FRESH, false);
    let mut flows = vec![
        FORGET.flow(200, on(reg::RETRIED), drop_as(DropReason::NoConnection)),
        RESTORE.flow(50, tracked(), [destination.clone()]),
    ];
    for protocol in Protocol::ALL {
        let ports = [
            Action::copy(Field::CtSourcePort, Field::SourcePort(protocol)),
            Action::copy(Field::CtDestinationPort, Field::DestinationPort(protocol)),
            destination.clone(),
        ];
        let of = || Match::transport(family, protocol);
        flows.push(RESTORE.flow(100, of().and(tracked()), ports));

        let mut reply = vec![Action::ClearConntrack];
        reply.extend(turn(family, protocol));
        reply.extend(evict());
        let actions = [Action::Clone(reply)].into_iter().chain(retry());
        flows.push(FORGET.flow(100, of(), actions));
    }
    flows
}

/// Takes a forward packet through the tables again, as it came.
fn retry() -> [Action; 6] {
    [
        RESTORE.call(),
        Action::ClearConntrack,
        Action::set(Field::Register(0), 0_u8),
        Action::set(reg::RETRIED, true),
        Action::set(reg::TRANSLATED, false),
        TRACK.call(),
    ]
}

/// Makes a packet its own reply.
pub fn turn(family: Family, protocol: Protocol) -> impl Iterator<Item = Action> {
    let addresses = Action::swap(Field::Source(family), Field::Destination(family));
    let ports = Action::swap(
        Field::SourcePort(protocol),
        Field::DestinationPort(protocol),
    );
    addresses.into_iter().chain(ports)
}
