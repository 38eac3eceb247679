//! The copies that the switch sends the agent, and the answers that come back.
//!
//! They cross a port, not the OpenFlow connection, so the datapath caches and meters them without
//! `ovs-vswitchd`. A copy's hardware addresses say what it is for.
//!
//! | | `eth_src` | `eth_dst` |
//! |---|---|---|
//! | To log | The [`Errand`], then the subject | The rule's number, then the server's port |
//! | To refuse | The errand | The client's link, which the answer carries too |
//! | To advertise | The errand, then the subject | |
//! | Seen | The errand, the reason, the answer and the egress rule | The ingress rule, then the server's port |

use seine_model::Family;

use super::forwarding::arrives_by;
use crate::openflow::{Action, Bits, Field, Flow, Match, Table, is, on};
use crate::pipeline::{Answer, port, reg, table};

/// Subroutine: meters a copy. `clone` cannot hold a meter itself.
const METER: Table = Table(102);

pub const ERRAND: Bits = Field::EthSource.bits(40, 8);
pub const SUBJECT: Bits = Field::EthSource.bits(0, reg::SUBJECT.width);
pub const SERVER_PORT: Bits = Field::EthDestination.bits(0, 16);
pub const RULE: Bits = Field::EthDestination.bits(16, reg::RULE.width);
pub const CLIENT_LINK: Bits = Field::EthDestination.bits(0, reg::CLIENT_LINK.width);
pub const EGRESS_RULE: Bits = Field::EthSource.bits(0, reg::RULE.width);
pub const REASON: Bits = Field::EthSource.bits(24, reg::REASON.width);
pub const ANSWER: Bits = Field::EthSource.bits(32, reg::ANSWER.width);

/// Enough of a frame for its headers, and for what an ICMP error quotes.
pub const COPIED: u16 = 2048;

pub const LOG_METER: u32 = 1;
pub const ANSWER_METER: u32 = 2;
pub const WATCH_METER: u32 = 3;

/// Each is the first byte of a local unicast address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errand {
    Log = 0x12,
    Refuse = 0x22,
    Prohibit = 0x32,
    Advertise = 0x42,
    AdvertiseRouter = 0x52,
    Seen = 0x62,
    /// Its destination is the endpoint of the [`Self::Seen`] that follows, which has no room for it.
    Served = 0x72,
}

impl Errand {
    pub const ALL: [Self; 7] = [
        Self::Log,
        Self::Refuse,
        Self::Prohibit,
        Self::Advertise,
        Self::AdvertiseRouter,
        Self::Seen,
        Self::Served,
    ];
}

/// Sends the agent a copy, after these changes to it.
pub fn send(errand: Errand, changes: impl IntoIterator<Item = Action>) -> Action {
    let mut actions = vec![
        Action::set(ERRAND, errand as u8),
        Action::copy(reg::SUBJECT, SUBJECT),
        Action::set(Field::EthDestination, 0_u8),
    ];
    actions.extend(changes);
    // Only with such an output does the datapath make a copy. Without, the meter would drop the packet.
    actions.extend([METER.call(), Action::OutputStart(port::AGENT, COPIED)]);
    Action::Clone(actions)
}

/// The flows that are there while someone watches.
pub fn watching() -> Vec<Flow> {
    let describe = [
        Action::set(Field::EthSource, 0_u8),
        Action::set(Field::EthDestination, 0_u8),
        Action::set(ERRAND, Errand::Seen as u8),
        Action::copy(reg::REASON, REASON),
        Action::copy(reg::ANSWER, ANSWER),
        Action::copy(reg::EGRESS_RULES.decided, EGRESS_RULE),
        Action::copy(reg::INGRESS_RULES.decided, RULE),
        Action::copy(reg::SERVER_PORT, SERVER_PORT),
        METER.call(),
    ];
    let output = || Action::OutputStart(port::AGENT, COPIED);
    let tell = |first: &[Action]| [Action::Clone([&describe[..], first, &[output()]].concat())];
    let metered = is(ERRAND, Errand::Seen as u8);
    let mut flows = vec![METER.flow(100, metered, [Action::Meter(WATCH_METER)])];
    for family in Family::ALL {
        let destination = Field::Destination(family);
        let served = [
            Action::set(ERRAND, Errand::Served as u8),
            Action::Push(destination.into()),
            Action::copy(reg::SERVER.address(family), destination),
            output(),
            Action::Pop(destination.into()),
            Action::set(ERRAND, Errand::Seen as u8),
        ];
        let translated = Match::ip(family)
            .and(on(reg::FRESH))
            .and(on(reg::TRANSLATED));
        flows.extend([
            table::WATCH.flow(200, translated, tell(&served)),
            table::WATCH.flow(100, Match::ip(family), tell(&[])),
        ]);
    }
    flows
}

/// The flows that depend on no row. They are written with the Node's.
pub fn fixed() -> Vec<Flow> {
    let answered = [
        Action::copy(CLIENT_LINK, reg::CLIENT_LINK),
        table::RETURN.call(),
    ];
    let mut flows = vec![
        METER.flow(
            100,
            is(ERRAND, Errand::Log as u8),
            [Action::Meter(LOG_METER)],
        ),
        METER.flow(0, Match::any(), [Action::Meter(ANSWER_METER)]),
        table::ENTRY.flow(300, arrives_by(port::AGENT), answered),
        table::LOG.flow(200, on(reg::REPLY), []),
    ];
    flows.extend(Family::ALL.map(|family| {
        let judged = [
            Action::copy(reg::RULE, RULE),
            Action::copy(reg::SERVER_PORT, SERVER_PORT),
            Action::copy(reg::ADDRESS.address(family), Field::Source(family)),
            Action::copy(reg::SERVER.address(family), Field::Destination(family)),
        ];
        table::LOG.flow(100, Match::ip(family), [send(Errand::Log, judged)])
    }));
    let answers = [
        (Answer::Refuse, Errand::Refuse),
        (Answer::Prohibit, Errand::Prohibit),
    ];
    flows.extend(answers.map(|(answer, errand)| {
        let copy = send(errand, [Action::copy(reg::CLIENT_LINK, CLIENT_LINK)]);
        table::ANSWER.flow(100, is(reg::ANSWER, answer), [copy])
    }));
    flows
}
