//! Finds a packet's connection, and decides whether it has to be judged.
//!
//! A connection that is settled takes the short way to its port. Every other packet takes the long
//! one through Services and policy, as its client's, whichever way it goes. The datapath caches the
//! result until a flow changes, so a change applies to open connections at no cost.

use std::net::IpAddr;

use seine_datapath::DropReason;
use seine_model::wiring::{TURNAROUND_V4, TURNAROUND_V6};
use seine_model::{Family, NodeNetwork, Protocol};

use super::entry::{arrives_by, from, to};
use super::layout::{
    ABANDONED, COMMIT, DELIVER, FIND_CLIENT, FIND_SERVER, FLAGS, FORGET, FRESH, HAS_SUBJECT,
    INVALID, KNOWN, LOCATE, MEANT_FOR, OPENING, REACH, RECALL, RECEIVER_OK, REHEAD, REOPEN,
    RESTORE, RETRANSLATED, REVIEWED, SENDER_OK, SENT_BY, TALLY, TO_PEER, TRACK, TRACKED,
};
use super::{is, on};
use crate::DatapathType;
use crate::openflow::{Action, Bits, Conntrack, CtState, Field, Flow, Match, Nat, Zone};
use crate::pipeline::{
    Answer, Link, Outcome, Side, Source, drop_as, port, recorded, reg, table, zone,
};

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
    flows.extend(ends(node));
    flows.extend(known());
    flows.extend(match datapath {
        DatapathType::System => Family::ALL.into_iter().flat_map(unanswered).collect(),
        DatapathType::Netdev => track_errors_v6(node),
    });
    flows.extend(served());
    for family in Family::ALL {
        flows.extend(track(family, node));
        flows.extend(invalid(family, node));
        flows.extend(recall(family));
        flows.extend(fresh(family));
        flows.extend(reopen(family));
        flows.extend(forget(family));
    }
    flows
}

fn track(family: Family, node: &NodeNetwork) -> Vec<Flow> {
    let lookup = |zone| Conntrack::lookup(zone).nat(Nat::Recorded);
    // A reply's translation hides its server.
    let keep = Action::copy(Field::Source(family), reg::SERVER.address(family));
    let main = Action::from(lookup(zone::MAIN).then(TRACKED));
    let mut flows = vec![TRACK.flow(100, Match::ip(family), [keep.clone(), main.clone()])];
    flows.extend(masks(family, node).map(|(_, address, zone)| {
        let actions = [keep.clone(), lookup(zone).into(), main.clone()];
        TRACK.flow(200, to(address.into()), actions)
    }));
    flows
}

/// Until a connection has had a reply, the kernel translates its packets only at a commit.
fn unanswered(family: Family) -> [Flow; 2] {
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
    let translated = on(recorded(reg::TRANSLATED));
    [
        TRACKED.flow(90, new().and(translated), again(Nat::RecordedDestination)),
        TRACKED.flow(70, new(), again(Nat::RecordedSource)),
    ]
}

/// `ovs-vswitchd` 3.1.0 damages an ICMPv6 error when it changes its source. So a flow does that first.
fn track_errors_v6(node: &NodeNetwork) -> Vec<Flow> {
    const V6: Family = Family::V6;
    let lookup = |zone| Conntrack::lookup(zone).nat(Nat::Recorded);
    let main = Action::from(lookup(zone::MAIN).then(TRACKED));
    let translated =
        (Match::ip(V6).tracked().and(on(CtState::REPLY))).and(on(recorded(reg::TRANSLATED)));
    let dialled = Action::copy(Field::CtDestination(V6), Field::Source(V6));
    let mut flows = vec![
        REHEAD.flow(100, translated, [dialled, main.clone()]),
        REHEAD.flow(50, Match::ip(V6), [main]),
    ];
    let keep = Action::copy(Field::Source(V6), reg::SERVER);
    let peek = Action::from(Conntrack::lookup(zone::MAIN).then(REHEAD));
    for kind in ERRORS_V6 {
        let error = || Match::icmp(V6).is(Field::IcmpType(V6), kind);
        flows.push(TRACK.flow(150, error(), [keep.clone(), peek.clone()]));
        flows.extend(masks(V6, node).map(|(_, address, zone)| {
            let actions = [keep.clone(), lookup(zone).into(), peek.clone()];
            TRACK.flow(210, error().and(to(address.into())), actions)
        }));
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

/// The checks for links that are no Pod's. Each Pod has its own.
fn ends(node: &NodeNetwork) -> Vec<Flow> {
    let (client, server) = (recorded(reg::CLIENT_LINK), recorded(reg::SERVER_LINK));
    let side = |link, side: Side| is(Link::side(link), side);
    let came = |by| side(reg::CLIENT_LINK, by);
    let forward = || is(reg::REPLY, false);
    // One that the server sent before the connection was captured is as good as any. It must not
    // open a connection, whose replies the Pod's packets would then be.
    let reply = || on(reg::REPLY).is(reg::REPLY_ONLY, false);
    let by_exit = on(reg::REPLY).and(on(recorded(reg::CAPTURED)));
    let no_pod = |link| is(Link::pod_bit(link), false);
    let same = |link: Link| {
        let both = is(reg::CLIENT_LINK, link).is(client, link);
        forward().is(reg::REPLY_ONLY, false).and(both)
    };
    let senders = [
        same(Link::Gateway),
        same(Link::Node),
        (forward().is(reg::REPLY_ONLY, false))
            .and(came(Side::Tunnel))
            .and(side(client, Side::Tunnel)),
        (reply().and(came(Side::Host))).and(match node.tunnel {
            Some(_) => side(server, Side::Host),
            None => no_pod(server),
        }),
        // It was sent to the gateway, and the Node has routed it back.
        (reply().is(reg::CLIENT_LINK, Link::Gateway))
            .is(client, Link::Gateway)
            .is(recorded(reg::TRANSLATED), false),
        // The other Node may have turned its tunnel on.
        (reply().and(came(Side::Tunnel))).and(no_pod(server)),
        by_exit.and(no_pod(reg::CLIENT_LINK)),
        // The Node is a router on every path but that between two of its Pods.
        (on(reg::RELATED).and(on(reg::REPLY)))
            .and(came(Side::Host))
            .and(no_pod(server)),
        (on(reg::RELATED).and(forward()))
            .and(came(Side::Host))
            .and(no_pod(client)),
    ];
    let senders = senders.map(|it| SENT_BY.flow(50, it, [Action::set(SENDER_OK, true)]));
    let receives = |priority, it| MEANT_FOR.flow(priority, it, [Action::set(RECEIVER_OK, true)]);
    let receivers = [
        // Unless a Pod has the address by now.
        receives(50, forward().and(no_pod(server))),
        // Also for a Pod's address: kube-proxy has translated the connection.
        receives(150, on(reg::REPLY).and(no_pod(client))),
    ];
    senders.into_iter().chain(receivers).collect()
}

fn known() -> Vec<Flow> {
    let lost = || drop_as(DropReason::NoConnection);
    let load_mark = || Action::copy(Field::CtMark, reg::MARK);
    let both_ok = || on(SENDER_OK).and(on(RECEIVER_OK));

    let mut short = vec![load_mark(), Action::copy(Field::CtLabel, reg::LABEL)];
    for rules in [reg::EGRESS_RULES, reg::INGRESS_RULES] {
        for rule in [rules.passed, rules.decided] {
            short.extend([Action::copy(rule, reg::RULE), TALLY.call()]);
        }
    }
    short.extend([
        RECALL.call(),
        FIND_SERVER.call(),
        table::LOAD_CLIENT.call(),
        FIND_CLIENT.call(),
        REACH.call(),
        DELIVER.call(),
    ]);
    let settled = both_ok().and(on(recorded(reg::SETTLED)));

    let review = || [RECALL.call(), table::SERVICES.call()];
    let as_recorded = [load_mark(), Action::set(reg::UNJUDGED, false)];
    let as_recorded = || as_recorded.clone().into_iter().chain(review());
    let translated = Action::copy(recorded(reg::TRANSLATED), reg::TRANSLATED);
    let abandoned = [Action::set(ABANDONED, true), Action::Push(reg::MARK)].into_iter();
    // Such an error does not show its connection's server, so policy cannot be asked.
    let hidden = both_ok()
        .and(on(reg::RELATED))
        .and(on(reg::REPLY))
        .and(on(recorded(reg::TRANSLATED)));
    let from_host = is(Link::side(reg::CLIENT_LINK), Side::Host);

    let reply = || on(reg::REPLY);
    vec![
        KNOWN.flow(300, settled.is(OPENING, false), short.clone()),
        KNOWN.flow(290, hidden.clone().and(from_host), short.clone()),
        KNOWN.flow(290, hidden.and(on(reg::REPLY_ONLY)), short),
        KNOWN.flow(280, both_ok().and(on(reg::RELATED)), as_recorded()),
        KNOWN.flow(270, on(reg::RELATED), lost()),
        KNOWN.flow(260, on(reg::REPLY_ONLY).is(SENDER_OK, false), lost()),
        KNOWN.flow(250, reply().and(on(OPENING)), [REOPEN.call()]),
        KNOWN.flow(250, reply().is(SENDER_OK, false), [REOPEN.call()]),
        KNOWN.flow(200, reply().and(on(RECEIVER_OK)), as_recorded()),
        // It must not open a way back for a Pod that took the address over, and is denied.
        KNOWN.flow(190, reply(), abandoned.chain(as_recorded())),
        KNOWN.flow(0, Match::any(), [translated].into_iter().chain(review())),
    ]
}

fn recall(family: Family) -> Vec<Flow> {
    let (address, server) = (reg::ADDRESS.address(family), reg::SERVER.address(family));
    let common = [
        Action::copy(Field::CtProtocol, reg::PROTOCOL),
        Action::copy(Field::CtDestination(family), address),
        Action::copy(Field::CtDestinationPort, reg::DIALLED_PORT),
        Action::copy(recorded(reg::KEPT_SERVER_PORT), reg::SERVER_PORT),
    ];
    let load = |priority, matches: Match, more: &[Action]| {
        let matches = matches.and(Match::ip(family).tracked());
        RECALL.flow(priority, matches, common.iter().chain(more).cloned())
    };
    let from_packet = Action::copy(Field::Destination(family), server);
    let reviewed = [from_packet.clone(), Action::set(REVIEWED, true)];
    let forward = || is(reg::REPLY, false);
    let of = |protocol| forward().and(Match::transport(family, protocol));
    let direct = on(reg::REPLY).is(reg::TRANSLATED, false);
    let client = Action::copy(Field::CtSource(family), address);
    let sender = Action::copy(Field::Source(family), address);
    vec![
        load(200, forward().and(on(OPENING)), &reviewed),
        load(200, of(Protocol::Udp), &reviewed),
        load(200, of(Protocol::Sctp), &reviewed),
        load(100, forward(), &[from_packet]),
        load(100, direct, &[Action::copy(address, server)]),
        load(50, Match::any(), &[]),
        table::LOAD_CLIENT.flow(200, Match::ip(family).and(on(reg::FRESH)), [sender]),
        table::LOAD_CLIENT.flow(100, Match::ip(family).tracked(), [client]),
    ]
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

/// The packet is as its connection's translation left it, and [`reg::SERVER`] has its true source.
fn reopen(family: Family) -> Vec<Flow> {
    let kept = || is(recorded(reg::SOURCE), Source::Kept);
    let again = |port: Option<Action>| {
        let source = Action::copy(reg::SERVER.address(family), Field::Source(family));
        let used = [reg::REPLY, ABANDONED, reg::HAIRPIN, HAS_SUBJECT, reg::LABEL];
        let afresh = used.map(|bits| Action::set(bits, 0_u8));
        let afresh = afresh.into_iter().chain([FRESH.call()]);
        [source].into_iter().chain(port).chain(afresh)
    };
    let mut flows = vec![
        REOPEN.flow(50, Match::ip(family).and(kept()), again(None)),
        REOPEN.flow(0, Match::any(), drop_as(DropReason::NoConnection)),
    ];
    flows.extend(Protocol::ALL.map(|protocol| {
        let port = Action::copy(recorded(reg::KEPT_SERVER_PORT), Field::SourcePort(protocol));
        let matches = Match::transport(family, protocol).and(kept());
        REOPEN.flow(100, matches, again(Some(port)))
    }));
    flows
}

fn served() -> Vec<Flow> {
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
pub fn retry() -> [Action; 6] {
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
