//! ARP and neighbour discovery. The switch forwards neither.
//!
//! Flows answer ARP. They cannot set an advertisement's flags, so the agent answers solicitations.
//! Pods' links are `NOARP` and ask nothing, so that none needs the agent.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use seine_datapath::DropReason;
use seine_model::wiring::GATEWAY_MAC;
use seine_model::{Family, NodeNetwork, Pod, PodLink};

use super::forwarding::{LINK_LOCAL_V6, arrives_by, from};
use super::trap::{Errand, send};
use crate::edge::{mac_number, set_mac};
use crate::openflow::{Action, Field, Flow, Match, Port, Table, is, number_of};
use crate::pipeline::{drop_as, port, reg, subject_number, table};

/// Checks who asks.
const ASKER: Table = Table(110);
/// Answers for the address that is asked for.
const TARGET: Table = Table(111);

const ARP: u16 = 0x0806;
const REQUEST: u8 = 1;
const REPLY: u8 = 2;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

fn arp() -> Match {
    is(Field::EthType, ARP)
}

fn discovery(kind: u8) -> Match {
    (Match::icmp(Family::V6).is(Field::IcmpType(Family::V6), kind))
        .is(Field::IcmpCode(Family::V6), 0_u8)
}

fn asks_for(address: IpAddr) -> Match {
    match address {
        IpAddr::V4(_) => {
            (arp().is(Field::ArpOperation, REQUEST)).is(Field::ArpTargetAddress, number_of(address))
        }
        IpAddr::V6(_) => discovery(SOLICITATION).is(Field::NdTarget, number_of(address)),
    }
}

pub fn of_node(node: &NodeNetwork) -> Vec<Flow> {
    let on_link = || drop_as(DropReason::NotUnicast);
    let probe = arp().is(Field::ArpSenderAddress, Ipv4Addr::UNSPECIFIED.to_bits());
    let unparsed = arp().is(Field::ArpOperation, 0_u8);
    let anonymous = discovery(SOLICITATION).and(from(IpAddr::from(Ipv6Addr::UNSPECIFIED).into()));
    let mut flows = vec![
        table::ENTRY.flow(200, arp(), [ASKER.call()]),
        table::ENTRY.flow(200, discovery(SOLICITATION), [ASKER.call()]),
        ASKER.flow(300, arrives_by(port::GATEWAY), on_link()),
        ASKER.flow(300, arrives_by(port::TUNNEL), on_link()),
        ASKER.flow(300, anonymous, on_link()),
        ASKER.flow(200, unparsed, drop_as(DropReason::Malformed)),
        ASKER.flow(100, probe, [TARGET.call()]),
        ASKER.flow(0, Match::any(), drop_as(DropReason::SpoofedSource)),
        TARGET.flow(
            20,
            arp().is(Field::ArpOperation, REQUEST),
            drop_as(DropReason::NoRoute),
        ),
        TARGET.flow(10, arp(), on_link()),
        TARGET.flow(0, Match::any(), drop_as(DropReason::NoRoute)),
    ];
    let gateways = node.pod_cidrs.iter().map(|cidr| cidr.gateway());
    flows.extend(gateways.map(|address| answer(address, Errand::AdvertiseRouter)));
    flows
}

pub fn of_pod(link: PodLink, pod: &Pod, port: Port) -> Vec<Flow> {
    let ask = || {
        [
            Action::set(reg::SUBJECT, subject_number(link)),
            TARGET.call(),
        ]
    };
    let solicits = |source| {
        arrives_by(port)
            .and(discovery(SOLICITATION))
            .and(from(source))
    };
    let advertised = (arrives_by(port::AGENT).and(discovery(ADVERTISEMENT)))
        .is(Field::EthDestination, mac_number(link.pod_mac()));
    let mut flows = vec![
        ASKER.flow(100, solicits(LINK_LOCAL_V6), ask()),
        table::ENTRY.flow(310, advertised, [Action::Output(port)]),
    ];
    for address in pod.addresses.iter() {
        let sent = match address {
            IpAddr::V4(it) => {
                (arrives_by(port).and(arp())).is(Field::ArpSenderAddress, it.to_bits())
            }
            IpAddr::V6(_) => solicits(address.into()),
        };
        // An answer for a Pod's own address would look to it like a conflict.
        let own = arrives_by(port).and(asks_for(address));
        flows.extend([
            ASKER.flow(100, sent, ask()),
            TARGET.flow(200, own, drop_as(DropReason::NotUnicast)),
            answer(address, Errand::Advertise),
        ]);
    }
    flows
}

fn answer(address: IpAddr, errand: Errand) -> Flow {
    let actions = match address {
        IpAddr::V6(_) => vec![send(errand, [])],
        IpAddr::V4(_) => vec![
            Action::copy(Field::EthSource, Field::EthDestination),
            set_mac(Field::EthSource, GATEWAY_MAC),
            Action::set(Field::ArpOperation, REPLY),
            Action::copy(Field::ArpSenderMac, Field::ArpTargetMac),
            set_mac(Field::ArpSenderMac, GATEWAY_MAC),
            Action::copy(Field::ArpSenderAddress, Field::ArpTargetAddress),
            Action::set(Field::ArpSenderAddress, number_of(address)),
            Action::OutputBack,
        ],
    };
    TARGET.flow(100, asks_for(address), actions)
}
