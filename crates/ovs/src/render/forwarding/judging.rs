//! Finds a connection's ends and the source that its server will see, and asks policy about them.

use seine_datapath::DropReason;
use seine_model::NodeNetwork;

use super::entry::LOOPBACK_V4;
use super::gate;
use super::layout::{
    ABANDONED, ALLOWED, ASKED_BY_NAME, CHOOSE_SOURCE, DELIVER, DENIED, EGRESS, EGRESS_DENIED,
    EGRESS_JUDGED, FIND_CLIENT, FIND_SERVER, HAS_SUBJECT, INGRESS, INGRESS_JUDGED, LOAD_PEER,
    LOCATE, OPENING, REACH, REOPEN, RESTORE, REVIEWED, TALLY,
};
use crate::DatapathType;
use crate::openflow::{Action, Flow, Match, is, on};
use crate::pipeline::reg::Rules;
use crate::pipeline::{Answer, Link, Side, Source, Verdict, blame, drop_as, recorded, reg, table};

pub fn flows(datapath: DatapathType, node: &NodeNetwork) -> Vec<Flow> {
    let locate = [
        FIND_SERVER.call(),
        Action::Push(reg::ADDRESS),
        table::LOAD_CLIENT.call(),
        FIND_CLIENT.call(),
        REACH.call(),
        CHOOSE_SOURCE.call(),
        Action::Pop(reg::ADDRESS),
        EGRESS.call(),
    ];
    let host = Action::set(reg::SERVER_LINK, Link::Gateway);
    let mut flows = vec![
        LOCATE.flow(0, Match::any(), locate),
        FIND_SERVER.flow(0, Match::any(), [host]),
        // What comes through the tunnel has been judged at its own Node.
        FIND_CLIENT.flow(300, client(Side::Tunnel), []),
    ];
    flows.extend(reach(node));
    flows.extend(choose_source(datapath, node));
    flows.extend(egress(node));
    flows.extend(ingress(node));
    flows.extend(tallies());
    flows.extend(conclusions());
    flows
}

pub fn client(side: Side) -> Match {
    is(Link::side(reg::CLIENT_LINK), side)
}

pub fn server(side: Side) -> Match {
    is(Link::side(reg::SERVER_LINK), side)
}

fn reach(node: &NodeNetwork) -> Vec<Flow> {
    let nowhere = |priority, matches| REACH.flow(priority, matches, [blame(DropReason::NoRoute)]);
    let direct = || is(reg::TRANSLATED, false);
    let mut flows = vec![
        REACH.flow(400, on(reg::REPLY), []),
        REACH.flow(400, on(Link::pod_bit(reg::SERVER_LINK)), []),
        // The gateway takes this range, for replies.
        nowhere(300, Match::any().within(reg::SERVER, LOOPBACK_V4)),
        // A peer may reach the gateway's address, but not use the Node as a router.
        nowhere(100, client(Side::Tunnel)),
        nowhere(
            100,
            direct().and(client(Side::Host)).and(server(Side::Host)),
        ),
    ];
    flows.extend(node.pod_cidrs.iter().map(|cidr| {
        let gateway = client(Side::Tunnel).at(reg::SERVER, cidr.gateway());
        REACH.flow(200, gateway, [])
    }));
    flows
}

/// The client's address is in [`reg::ADDRESS`].
fn choose_source(datapath: DatapathType, node: &NodeNetwork) -> Vec<Flow> {
    let choose = |priority, matches, source: Source| {
        CHOOSE_SOURCE.flow(priority, matches, [Action::set(reg::SOURCE, source)])
    };
    let from_host = || on(reg::TRANSLATED).and(client(Side::Host));
    let masked = || [from_host().is(reg::KEEPS_SOURCE, false), on(reg::HAIRPIN)];
    let unchanged = is(reg::FRESH, false).is(REVIEWED, false);
    let as_before = Action::copy(recorded(reg::SOURCE), reg::SOURCE);
    let mut flows = vec![
        CHOOSE_SOURCE.flow(400, unchanged, [as_before]),
        choose(300, from_host().and(server(Side::Host)), Source::Turnaround),
    ];
    flows.extend(masked().map(|it| CHOOSE_SOURCE.flow(100, it, [blame(DropReason::NoRoute)])));
    for cidr in node.pod_cidrs.iter() {
        let family = Match::ip(cidr.family());
        flows.extend(masked().map(|it| choose(200, it.and(family.clone()), Source::Gateway)));
        let already = client(Side::Host).at(reg::ADDRESS, cidr.gateway());
        flows.push(match datapath {
            // So that it gets another port if a translated connection has this one.
            DatapathType::System => choose(250, already, Source::Gateway),
            // Translating an address to itself ends `ovs-vswitchd` 3.1.
            DatapathType::Netdev => choose(250, already, Source::Kept),
        });
    }
    flows
}

fn clear(rules: Rules) -> [Action; 2] {
    [rules.passed, rules.decided].map(|bits| Action::set(bits, 0_u8))
}

pub fn tally(rules: Rules) -> impl Iterator<Item = Action> {
    let each = |bits| [Action::copy(bits, reg::RULE), TALLY.call()];
    [rules.passed, rules.decided].into_iter().flat_map(each)
}

fn allowed() -> Match {
    is(reg::VERDICT, Verdict::Allow)
}

fn egress(node: &NodeNetwork) -> Vec<Flow> {
    let judge = [
        Action::set(reg::VERDICT, Verdict::Missing),
        table::JUDGE_EGRESS.call(),
        EGRESS_JUDGED.call(),
    ];
    let count = || {
        let before = [Action::Push(reg::ADDRESS), table::LOAD_CLIENT.call()];
        let counted = before.into_iter().chain(tally(reg::EGRESS_RULES));
        counted.chain([Action::Pop(reg::ADDRESS)])
    };
    let uncounted = || clear(reg::EGRESS_RULES).into_iter().chain([INGRESS.call()]);
    let deny = || count().chain([blame(DropReason::EgressPolicy), DENIED.call()]);
    let counted_before = (allowed().and(client(Side::Host))).is(reg::CAME_UNJUDGED, false);
    let missing = is(reg::VERDICT, Verdict::Missing);
    let from_pod = on(Link::pod_bit(reg::CLIENT_LINK)).is(reg::REPLY, false);
    let mut flows = Vec::from(gate(EGRESS));
    flows.extend([
        EGRESS.flow(200, on(HAS_SUBJECT), judge),
        // A cached flow has let it in, and its Pod's flows have gone since.
        EGRESS.flow(150, from_pod, drop_as(DropReason::PolicyMissing)),
        EGRESS.flow(
            100,
            on(reg::CAME_UNJUDGED),
            drop_as(DropReason::EgressPolicy),
        ),
        EGRESS.flow(0, Match::any(), [INGRESS.call()]),
        EGRESS_JUDGED.flow(300, counted_before, uncounted()),
        EGRESS_JUDGED.flow(200, allowed(), count().chain([INGRESS.call()])),
        EGRESS_JUDGED.flow(200, missing, drop_as(DropReason::PolicyMissing)),
        EGRESS_JUDGED.flow(0, Match::any(), [EGRESS_DENIED.call()]),
        EGRESS_DENIED.flow(0, Match::any(), deny()),
    ]);

    let ask = [
        Action::set(ASKED_BY_NAME, true),
        table::DENIED_BY_NAME.call(),
        EGRESS_DENIED.call(),
    ];
    flows.extend(node.kube_proxy_cidrs.iter().map(|cidr| {
        let from_pod = on(Link::pod_bit(reg::CLIENT_LINK)).is(reg::TRANSLATED, false);
        let left = from_pod.and(server(Side::Host)).within(reg::SERVER, *cidr);
        EGRESS_JUDGED.flow(100, left, ask.clone())
    }));
    let undecided = on(ASKED_BY_NAME).is(reg::DENIED_BY_NAME, false);
    let defer = [Action::set(reg::UNJUDGED, true)].into_iter();
    flows.push(EGRESS_DENIED.flow(100, undecided, defer.chain(uncounted())));
    flows
}

fn ingress(node: &NodeNetwork) -> Vec<Flow> {
    let judge = [
        FIND_SERVER.call(),
        Action::Push(reg::ADDRESS),
        LOAD_PEER.call(),
        Action::set(reg::VERDICT, Verdict::Missing),
        table::JUDGE_INGRESS.call(),
    ];
    let judge = (judge.into_iter().chain(tally(reg::INGRESS_RULES)))
        .chain([Action::Pop(reg::ADDRESS), INGRESS_JUDGED.call()]);
    let deny = [blame(DropReason::IngressPolicy), DENIED.call()];
    let missing = is(reg::VERDICT, Verdict::Missing);
    let mut flows = vec![
        INGRESS.flow(200, is(reg::CLIENT_LINK, Link::Node), [ALLOWED.call()]),
        INGRESS.flow(200, on(reg::HAIRPIN), [ALLOWED.call()]),
        INGRESS.flow(100, on(Link::pod_bit(reg::SERVER_LINK)), judge),
        INGRESS.flow(0, Match::any(), [ALLOWED.call()]),
        LOAD_PEER.flow(0, Match::any(), [table::LOAD_CLIENT.call()]),
        INGRESS_JUDGED.flow(100, allowed(), [ALLOWED.call()]),
        INGRESS_JUDGED.flow(100, missing, drop_as(DropReason::PolicyMissing)),
        INGRESS_JUDGED.flow(0, Match::any(), deny),
    ];
    flows.extend(node.pod_cidrs.iter().map(|cidr| {
        let masked = Match::ip(cidr.family()).is(reg::SOURCE, Source::Gateway);
        let gateway = Action::set_address(reg::ADDRESS, cidr.gateway());
        LOAD_PEER.flow(100, masked, [gateway])
    }));
    flows
}

fn tallies() -> Vec<Flow> {
    let uncounted = [is(reg::RULE, 0_u8), on(reg::RELATED)].into_iter();
    let opens = [
        on(reg::FRESH),
        on(OPENING).and(on(recorded(reg::SETTLED))),
        is(reg::VERDICT, Verdict::Drop),
        is(reg::VERDICT, Verdict::Reject),
    ];
    let both = [table::OPENED.call(), table::CARRIED.call()];
    (uncounted.map(|it| TALLY.flow(200, it, [])))
        .chain(opens.map(|it| TALLY.flow(100, it, both.clone())))
        .chain([TALLY.flow(0, Match::any(), [table::CARRIED.call()])])
        .collect()
}

fn conclusions() -> Vec<Flow> {
    let rejected = is(reg::VERDICT, Verdict::Reject).is(reg::REPLY, false);
    let reject = [
        table::DISOWN.call(),
        Action::set(reg::ANSWER, Answer::Prohibit),
        Action::Clone(vec![RESTORE.call(), table::ANSWER.call()]),
        table::DROP.call(),
    ];
    let remember = [table::REMEMBER.call(), DELIVER.call()];
    vec![
        DENIED.flow(100, rejected.is(reg::RELATED, false), reject),
        DENIED.flow(0, Match::any(), [table::DISOWN.call(), table::DROP.call()]),
        // A connection backwards would wait for the next Pod, whose packets would be its replies.
        ALLOWED.flow(
            210,
            on(ABANDONED).is(HAS_SUBJECT, false),
            drop_as(DropReason::NoRoute),
        ),
        ALLOWED.flow(200, on(ABANDONED), [Action::Pop(reg::MARK), REOPEN.call()]),
        ALLOWED.flow(100, on(reg::FRESH), remember),
        ALLOWED.flow(0, Match::any(), [DELIVER.call()]),
    ]
}
