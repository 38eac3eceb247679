//! The Service tables and their registers, and the flows in them that depend on no row.

use seine_datapath::DropReason;
use seine_model::{Family, Protocol};

use crate::openflow::{Action, Bits, Field, Flow, Match, Table};
use crate::pipeline::{Link, Outcome, drop_as, reg, table};

/// Turns an alias into its row's frontend.
pub const ALIASES: Table = Table(61);
/// Finds the [`ROW`] of a frontend.
pub const FRONTENDS: Table = Table(62);
/// Subroutine: takes back [`Outcome::NotAdmitted`] for a client in one of the row's ranges.
pub const RANGES: Table = Table(63);
/// Subroutine: sets [`reg::KEEPS_SOURCE`] for an outside client. That bit says which of a row's two
/// lists of endpoints the client has.
pub const OUTSIDE: Table = Table(64);
/// Sends a fresh packet to [`PICK`], and reviews any other.
pub const FOUND: Table = Table(65);
pub const PICK: Table = Table(66);
/// Tries the client's last endpoint.
pub const RECALL: Table = Table(67);
/// Subroutine, of learned flows: loads a client's last endpoint, and sets [`RECALLED`].
pub const AFFINITIES: Table = Table(68);
/// Subroutine: gives [`Outcome::Endpoint`] if the server is on the client's list.
pub const LISTED: Table = Table(69);
/// Goes back to [`PICK`] unless the last endpoint will do.
const KEEP: Table = Table(70);
/// Ends with the endpoint that is in the registers.
pub const PICKED: Table = Table(71);
pub const DONE: Table = Table(72);

/// A [`super::numbers::Number`].
pub const ROW: Bits = reg::METADATA.bits(0, 20);
/// The frontend is a NodePort, whatever the address.
pub const ON_NODE: Bits = reg::METADATA.bits(20, 1);
/// The datapath has hashed the packet.
pub const HASHED: Bits = reg::METADATA.bits(21, 1);
const DISCARDED: Bits = reg::METADATA.bits(32, 16);
/// The Service has affinity, and [`RECALL`] has run.
pub const STICKY: Bits = reg::SERVICE_SCRATCH.bits(0, 1);
/// The endpoint is the client's last.
pub const RECALLED: Bits = reg::SERVICE_SCRATCH.bits(1, 1);

/// The flows that depend on no row. They are written with the Node's.
pub fn fixed() -> Vec<Flow> {
    let any = Match::any;
    let from = |link| any().is(reg::CLIENT_LINK, link);
    // A packet comes a second time if its review ends its connection.
    let start = |next: Table| {
        let own = [
            reg::OUTCOME,
            reg::KEEPS_SOURCE,
            reg::SERVICE_SCRATCH,
            reg::METADATA,
        ];
        let cleared = own.map(|bits| Action::set(bits, 0_u8));
        cleared.into_iter().chain([next.call()])
    };
    let outcome = |outcome: Outcome| Action::set(reg::OUTCOME, outcome);
    let review = [outcome(Outcome::Stale), LISTED.call(), DONE.call()];
    let kept = any().is(RECALLED, true).is(reg::OUTCOME, Outcome::Endpoint);
    // Registers are part of the state that a recirculation is numbered by.
    let done = [Action::set(reg::METADATA, 0_u8), table::SERVED.call()];
    let mut flows = vec![
        table::SERVICES.flow(100, from_pod(), start(FRONTENDS)),
        table::SERVICES.flow(100, from(Link::Gateway), start(ALIASES)),
        table::SERVICES.flow(100, from(Link::Node), start(ALIASES)),
        table::SERVICES.flow(0, any(), start(DONE)),
        ALIASES.flow(0, any(), [DONE.call()]),
        FRONTENDS.flow(0, any(), [DONE.call()]),
        OUTSIDE.flow(
            100,
            from(Link::Gateway),
            [Action::set(reg::KEEPS_SOURCE, true)],
        ),
        FOUND.flow(
            200,
            any().is(reg::OUTCOME, Outcome::NotAdmitted),
            [DONE.call()],
        ),
        FOUND.flow(100, any().is(reg::FRESH, true), [PICK.call()]),
        FOUND.flow(0, any(), review),
        KEEP.flow(100, kept, [DONE.call()]),
        KEEP.flow(0, any(), [Action::set(RECALLED, false), PICK.call()]),
        PICKED.flow(0, any(), [outcome(Outcome::Endpoint), DONE.call()]),
        DONE.flow(0, any(), done),
        table::TRANSLATE.flow(0, any(), drop_as(DropReason::NoEndpoint)),
    ];
    flows.extend(recall());
    flows
}

pub fn from_pod() -> Match {
    Match::any().is(Link::pod_bit(reg::CLIENT_LINK), true)
}

/// Reading the client's port brings each new connection to `ovs-vswitchd`. A cached flow would go on
/// giving the former endpoint for a while after another was learned, and then learn it again.
fn recall() -> Vec<Flow> {
    let steps = [
        Action::set(STICKY, true),
        AFFINITIES.call(),
        LISTED.call(),
        KEEP.call(),
    ];
    let mut flows = vec![RECALL.flow(0, Match::any(), steps.clone())];
    for family in Family::ALL {
        flows.extend(Protocol::ALL.map(|protocol| {
            let read = Action::copy(Field::SourcePort(protocol), DISCARDED);
            let actions = [read].into_iter().chain(steps.clone());
            RECALL.flow(100, Match::transport(family, protocol), actions)
        }));
    }
    flows
}
