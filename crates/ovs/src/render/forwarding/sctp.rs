//! SCTP on the userspace datapath, whose connection tracker does not read its ports.
//!
//! There an association is three learned flows, and flows translate it. No flow can see a chunk, so an
//! association ends only by falling silent. That is why each packet is judged, also once it is settled.

use seine_datapath::DropReason;
use seine_model::{Family, Kind, NodeNetwork, Protocol};

use super::layout::{
    CHOOSE_SOURCE, COMMIT, FORGET, LEARNED, OUTPUT, REVIEWED, TAKEN, TRACK, TRIES,
};
use super::tracking::{FRAGMENT, masks};
use crate::openflow::{Action, Bits, Cookie, Field, Flow, Learn, Match, Spec, Table, on};
use crate::pipeline::table::ASSOCIATIONS;
use crate::pipeline::{Answer, Link, Source, drop_as, reg, table};
use crate::render::policy::LOAD_PORT;

const LOOKED_UP: Table = Table(53);
/// Subroutine: puts the source that the server sees in [`reg::ADDRESS`].
const SEEN: Table = Table(54);
/// Tries another source port, or learns the flows and translates the packet.
const LEARN: Table = Table(55);

/// The bits of the mark from [`reg::TRANSLATED`] to [`reg::CAPTURED`].
const TRAITS: Bits = reg::MARK.bits(reg::TRANSLATED.offset, 5);

/// The source port that the server sees. An association has no label to need these bits.
const SEEN_PORT: Bits = reg::KEPT_SERVER_PORT;
/// The learned flows are asked whether an association has the source in the registers.
const ASKING: Bits = reg::FORWARDING.bits(15, 1);

const SOURCE_PORT: Bits = Field::SourcePort(Protocol::Sctp).all();
const DESTINATION_PORT: Bits = Field::DestinationPort(Protocol::Sctp).all();

/// Seven of SCTP's usual heartbeats.
const IDLE_SECONDS: u16 = 210;

pub fn flows(family: Family, node: &NodeNetwork) -> Vec<Flow> {
    let mut flows = look_up(family);
    flows.extend(commit(family, node));
    flows
}

fn sctp(family: Family) -> Match {
    Match::transport(family, Protocol::Sctp)
}

fn look_up(family: Family) -> Vec<Flow> {
    let (source, destination) = (Field::Source(family), Field::Destination(family));
    let describe = || {
        [
            Action::set(reg::PROTOCOL, Protocol::Sctp.number()),
            Action::copy(destination, reg::ADDRESS.address(family)),
            Action::copy(destination, reg::SERVER.address(family)),
            Action::copy(DESTINATION_PORT, reg::DIALLED_PORT),
            Action::copy(DESTINATION_PORT, reg::SERVER_PORT),
        ]
        .into_iter()
    };
    let fresh = || [Action::set(reg::FRESH, true), table::SERVICES.call()];
    let review = [
        Action::set(REVIEWED, true),
        Action::set(reg::SOURCE, Source::Kept),
        table::SERVICES.call(),
    ];
    let again = [Action::set(TRAITS, 0_u8), Action::set(REVIEWED, false)];
    let forward = || sctp(family).is(reg::REPLY, false);
    let reply = || sctp(family).and(on(reg::REPLY));
    let unsettled = forward().and(on(LEARNED)).is(reg::SETTLED, false);
    let as_learned = sctp(family).and(on(LEARNED)).is(reg::FRESH, false);
    let client = |from| [Action::copy(from, reg::ADDRESS.address(family))];
    let client_port = |from| [Action::copy(from, reg::CLIENT_PORT)];
    let recall = [ASSOCIATIONS.call(), LOOKED_UP.call()];
    let prohibited = sctp(family).is(reg::ANSWER, Answer::Prohibit);
    let abort = [
        Action::set(reg::ANSWER, Answer::Refuse),
        table::ANSWER.call(),
    ];
    let fragment = sctp(family).and(on(FRAGMENT));
    vec![
        TRACK.flow(310, fragment, drop_as(DropReason::Unsupported)),
        TRACK.flow(300, sctp(family), describe().chain(recall)),
        LOOKED_UP.flow(200, unsettled, review),
        LOOKED_UP.flow(100, on(LEARNED), [table::SERVICES.call()]),
        LOOKED_UP.flow(50, on(reg::REPLY_ONLY), drop_as(DropReason::NoConnection)),
        LOOKED_UP.flow(0, Match::any(), fresh()),
        FORGET.flow(300, sctp(family), describe().chain(again).chain(fresh())),
        // The client's Node could not tell which association an ICMP error is about.
        table::ANSWER.flow(200, prohibited, abort),
        table::LOAD_CLIENT.flow(300, forward(), client(source)),
        table::LOAD_CLIENT.flow(300, reply(), client(destination)),
        LOAD_PORT.flow(400, forward(), client_port(SOURCE_PORT)),
        LOAD_PORT.flow(400, reply(), client_port(DESTINATION_PORT)),
        CHOOSE_SOURCE.flow(500, as_learned.is(REVIEWED, false), []),
    ]
}

fn commit(family: Family, node: &NodeNetwork) -> Vec<Flow> {
    let sent = Tuple::of_packet(family);
    let kept = [Action::copy(sent.source, reg::ADDRESS.address(family))];
    let ask = || {
        [
            Action::set(TAKEN, false),
            Action::set(ASKING, true),
            ASSOCIATIONS.call(),
            LEARN.call(),
        ]
    };
    let own_port = [SEEN.call(), Action::copy(SOURCE_PORT, SEEN_PORT)];
    let settle = [
        Action::set(reg::SETTLED, true),
        learn_forward(family, sent.turned()),
        OUTPUT.call(),
    ];
    let mut flows = vec![
        COMMIT.flow(520, sctp(family).and(on(reg::RELATED)), [OUTPUT.call()]),
        COMMIT.flow(510, sctp(family).and(on(reg::REPLY)), settle),
        COMMIT.flow(
            505,
            sctp(family).and(on(reg::FRESH)),
            [table::WATCH.call()]
                .into_iter()
                .chain(own_port)
                .chain(ask()),
        ),
        COMMIT.flow(500, sctp(family), [SEEN.call(), LEARN.call()]),
        SEEN.flow(50, sctp(family), kept),
    ];
    flows.extend(masks(family, node).map(|(source, address, _)| {
        SEEN.flow(
            100,
            sctp(family).is(reg::SOURCE, source),
            [Action::set_address(reg::ADDRESS, address)],
        )
    }));
    // After three hashed ports that were all taken, the last one's association loses its replies.
    flows.extend((0..3_u16).map(|tries| {
        let another = [
            Action::set(TRIES, tries + 1),
            Action::set(SEEN_PORT, 1_u16 << 14),
            Action::Hash {
                to: SEEN_PORT.bits(0, 14),
                seed: tries,
            },
        ];
        let taken = sctp(family).and(on(TAKEN)).is(TRIES, tries);
        LEARN.flow(200, taken, another.into_iter().chain(ask()))
    }));
    let seen = Tuple::in_registers(family);
    let translate = seen.fields().into_iter().zip(sent.fields());
    let translate = translate.map(|(from, to)| Action::copy(from, to));
    flows.extend([true, false].map(|to_pod| {
        let learn = [
            learn_forward(family, sent),
            learn_reply(family, to_pod),
            learn_taken(family),
        ];
        let actions = learn.into_iter().chain(translate.clone());
        let server = sctp(family).is(Link::pod_bit(reg::SERVER_LINK), to_pod);
        LEARN.flow(100, server, actions.chain([OUTPUT.call()]))
    }));
    flows
}

#[derive(Clone, Copy)]
struct Tuple {
    source: Bits,
    source_port: Bits,
    destination: Bits,
    destination_port: Bits,
}

impl Tuple {
    fn of_packet(family: Family) -> Self {
        Self {
            source: Field::Source(family).all(),
            source_port: SOURCE_PORT,
            destination: Field::Destination(family).all(),
            destination_port: DESTINATION_PORT,
        }
    }

    /// As the server sees it.
    fn in_registers(family: Family) -> Self {
        Self {
            source: reg::ADDRESS.address(family),
            source_port: SEEN_PORT,
            destination: reg::SERVER.address(family),
            destination_port: reg::SERVER_PORT,
        }
    }

    fn turned(self) -> Self {
        Self {
            source: self.destination,
            source_port: self.destination_port,
            destination: self.source,
            destination_port: self.source_port,
        }
    }

    fn fields(self) -> [Bits; 4] {
        [
            self.source,
            self.source_port,
            self.destination,
            self.destination_port,
        ]
    }
}

fn keep(bits: Bits) -> Spec {
    let (from, to) = (bits, bits);
    Spec::Load { from, to }
}

/// `dialled` says where the client's side is to be read.
fn learn_forward(family: Family, dialled: Tuple) -> Action {
    let (from, to) = (reg::CLIENT_LINK, reg::CLIENT_LINK);
    learn_way(
        family,
        100,
        dialled,
        [Spec::Match { from, to }, keep(TRAITS)],
    )
}

fn learn_reply(family: Family, from_pod: bool) -> Action {
    let sent = Tuple::of_packet(family);
    let sender = match from_pod {
        true => Spec::Match {
            from: reg::SERVER_LINK,
            to: reg::CLIENT_LINK,
        },
        false => Spec::MatchValue(Link::pod_bit(reg::CLIENT_LINK), 0),
    };
    let by_exit = Spec::Match {
        from: reg::CAPTURED,
        to: reg::REPLY_ONLY,
    };
    let loads = [
        (sent.destination, reg::ADDRESS.address(family)),
        (sent.destination_port, reg::DIALLED_PORT),
    ];
    let loads = (loads.into_iter()).chain(sent.fields().into_iter().zip(sent.turned().fields()));
    let specs = [
        sender,
        by_exit,
        keep(reg::MARK),
        Spec::LoadValue(reg::REPLY, 1),
    ];
    let specs = (specs.into_iter()).chain(loads.map(|(from, to)| Spec::Load { from, to }));
    learn_way(family, 50, Tuple::in_registers(family).turned(), specs)
}

/// Answers to [`ASKING`].
fn learn_taken(family: Family) -> Action {
    let seen = Tuple::in_registers(family).fields();
    let key = seen.map(|bits| Spec::Match {
        from: bits,
        to: bits,
    });
    learn(
        family,
        200,
        true,
        key.into_iter().chain([Spec::LoadValue(TAKEN, 1)]),
    )
}

/// A flow for the packets that have this `key`.
fn learn_way(
    family: Family,
    priority: u16,
    key: Tuple,
    more: impl IntoIterator<Item = Spec>,
) -> Action {
    let key = key
        .fields()
        .into_iter()
        .zip(Tuple::of_packet(family).fields());
    let key = key.map(|(from, to)| Spec::Match { from, to });
    let loads = [
        keep(reg::SERVER.address(family)),
        keep(reg::SERVER_PORT),
        keep(SEEN_PORT),
        Spec::LoadValue(LEARNED, 1),
    ];
    learn(family, priority, false, key.chain(more).chain(loads))
}

fn learn(family: Family, priority: u16, asking: bool, specs: impl Iterator<Item = Spec>) -> Action {
    let sort = [
        Spec::MatchValue(Field::EthType.all(), Match::ethertype(family).into()),
        Spec::MatchValue(Field::IpProtocol.all(), Protocol::Sctp.number().into()),
        Spec::MatchValue(ASKING, asking.into()),
    ];
    Action::Learn(Box::new(Learn {
        table: ASSOCIATIONS,
        priority,
        cookie: Cookie::of(Kind::Node, "SCTP associations").0,
        idle_timeout: IDLE_SECONDS,
        hard_timeout: 0,
        // The table has one. With one here, the switch would count them all for each.
        limit: None,
        delete_learned: true,
        specs: sort.into_iter().chain(specs).collect(),
    }))
}
