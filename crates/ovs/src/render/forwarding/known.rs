//! Decides whether a packet of a known connection has to be judged.
//!
//! A connection that is settled takes the short way to its port. Every other packet takes the long
//! one through Services and policy, as its client's, whichever way it goes. The datapath caches the
//! result until a flow changes, so a change applies to open connections at no cost.

use seine_datapath::DropReason;
use seine_model::{Family, NodeNetwork, Protocol};

use super::judging::tally;
use super::layout::{
    ABANDONED, DELIVER, FIND_CLIENT, FIND_SERVER, FRESH, HAS_SUBJECT, KNOWN, MEANT_FOR, OPENING,
    REACH, RECALL, RECEIVER_OK, REOPEN, REVIEWED, SENDER_OK, SENT_BY,
};
use crate::openflow::{Action, Field, Flow, Match, is, on};
use crate::pipeline::{Link, Side, Source, drop_as, recorded, reg, table};

pub fn flows(node: &NodeNetwork) -> Vec<Flow> {
    let of_family = |family| [recall(family), reopen(family)].concat();
    [ends(node), ways(), Family::ALL.map(of_family).concat()].concat()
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

fn ways() -> Vec<Flow> {
    let lost = || drop_as(DropReason::NoConnection);
    let load_mark = || Action::copy(Field::CtMark, reg::MARK);
    let both_ok = || on(SENDER_OK).and(on(RECEIVER_OK));

    let mut short = vec![load_mark(), Action::copy(Field::CtLabel, reg::LABEL)];
    short.extend(tally(reg::EGRESS_RULES).chain(tally(reg::INGRESS_RULES)));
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
