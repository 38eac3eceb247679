//! The flows of a Pod's addresses.

use std::net::IpAddr;

use seine_model::PodLink;
use seine_model::wiring::GATEWAY_MAC;

use super::delivery::leave_by;
use super::entry::{arrives_by, from, to};
use super::layout::{
    FIND_CLIENT, FIND_SERVER, HAS_SUBJECT, MEANT_FOR, OUTPUT, RECEIVER_OK, SENDER, SENDER_OK,
    SENT_BY, TRACK, WAY, Way,
};
use crate::edge::set_mac;
use crate::openflow::{Action, Field, Flow, Match, Port, is, on};
use crate::pipeline::{Link, recorded, reg, subject_number};

pub fn flows(pod: PodLink, port: Port, address: IpAddr) -> Vec<Flow> {
    let link = Link::Pod(pod);
    let as_client = |reply: bool| is(reg::REPLY, reply).is(recorded(reg::CLIENT_LINK), link);
    let as_server = |reply: bool| is(reg::REPLY, reply).is(recorded(reg::SERVER_LINK), link);
    let sends = |role: Match| {
        let sent = role.is(reg::CLIENT_LINK, link);
        SENT_BY.flow(100, sent, [Action::set(SENDER_OK, true)])
    };
    let here = || to(address.into());
    let receives = |role| MEANT_FOR.flow(200, here().and(role), [Action::set(RECEIVER_OK, true)]);

    let subject = || Action::set(reg::SUBJECT, subject_number(pod));
    let is_server = || Match::any().at(reg::SERVER, address);
    let is_client = || Match::any().at(reg::ADDRESS, address);
    let found = || [subject(), Action::set(HAS_SUBJECT, true)];
    let to_itself = is_client().and(is_server()).and(on(reg::TRANSLATED));
    let hairpin = [Action::set(reg::HAIRPIN, true)];

    let own = arrives_by(port).and(from(address.into()));
    let frame = [
        set_mac(Field::EthSource, GATEWAY_MAC),
        set_mac(Field::EthDestination, pod.pod_mac()),
    ];
    let deliver = frame.into_iter().chain(leave_by(Action::Output(port)));
    vec![
        SENDER.flow(
            100,
            own,
            [Action::set(reg::CLIENT_LINK, link), TRACK.call()],
        ),
        sends(as_client(false)),
        sends(as_server(true)),
        receives(as_client(true)),
        receives(as_server(false)),
        MEANT_FOR.flow(100, here(), []),
        FIND_SERVER.flow(
            300,
            is_server(),
            [Action::set(reg::SERVER_LINK, link), subject()],
        ),
        FIND_CLIENT.flow(200, to_itself, found().into_iter().chain(hairpin)),
        FIND_CLIENT.flow(100, is_client(), found()),
        OUTPUT.flow(100, here().is(WAY, Way::Pod), deliver),
    ]
}
