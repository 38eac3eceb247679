//! ARP and neighbour discovery: the switch answers them, and forwards none.

use std::net::{IpAddr, Ipv6Addr};

use seine_model::wiring::GATEWAY_MAC;
use seine_model::{Family, MacAddr};

use super::Backend;
use super::bed::packet::{Packet, octets};
use super::bed::wire::{ETHERTYPE_ARP, ETHERTYPE_IPV6, Wire};
use super::bed::{Bed, Plan, eventually, families};
use crate::DropReason;

const REQUEST: u8 = 1;
const REPLY: u8 = 2;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const ROUTER: u8 = 0x80;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;

fn one_node(backend: Backend) -> Bed {
    let plan = Plan {
        nodes: 1,
        ..Plan::default()
    };
    Bed::with(backend, plan)
}

fn arp(operation: u8, sender: (MacAddr, IpAddr), target: (MacAddr, IpAddr)) -> Vec<u8> {
    let end = |(mac, address): (MacAddr, IpAddr)| [mac.0.into(), octets(address)].concat();
    [
        vec![0, 1, 8, 0, 6, 4, 0, operation],
        end(sender),
        end(target),
    ]
    .concat()
}

fn advertisement(target: IpAddr, mac: MacAddr, to: IpAddr, flags: u8) -> Packet {
    let body = [&[flags, 0, 0, 0], &octets(target)[..], &[2, 1], &mac.0].concat();
    Packet::icmp(target, to, ADVERTISEMENT, 0, &body)
}

fn ask(wire: &Wire, from: IpAddr, target: IpAddr) {
    let IpAddr::V6(v6) = target else {
        let request = arp(REQUEST, (wire.mac, from), (MacAddr([0; 6]), target));
        return wire.send_frame(ETHERTYPE_ARP, &request);
    };
    let group =
        Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).to_bits() | v6.to_bits() & 0xff_ffff;
    let body = [&[0; 4], &octets(target)[..], &[1, 1], &wire.mac.0].concat();
    wire.send(&Packet::icmp(
        from,
        Ipv6Addr::from_bits(group).into(),
        SOLICITATION,
        0,
        &body,
    ));
}

#[track_caller]
fn assert_answer(wire: &Wire, to: IpAddr, target: IpAddr, role: u8) {
    if target.is_ipv4() {
        let reply = arp(REPLY, (GATEWAY_MAC, target), (wire.mac, to));
        assert_eq!(wire.receive_frame(ETHERTYPE_ARP), reply);
    } else {
        let answer = advertisement(target, GATEWAY_MAC, to, role | SOLICITED | OVERRIDE);
        assert_eq!(wire.receive_frame(ETHERTYPE_IPV6), answer.bytes());
    }
}

pub fn the_gateway_and_other_pods_have_the_gateways_hardware_address(backend: Backend) {
    let bed = one_node(backend);
    let (client, pods) = bed.pods();
    let wire = client.tap();
    for family in families() {
        let own = client.address(family);
        for (target, role) in [
            (bed.nodes[0].gateway(family), ROUTER),
            (pods[0].address(family), 0),
        ] {
            ask(&wire, own, target);
            assert_answer(&wire, own, target, role);
        }
    }
    let (link_local, gateway) = ("fe80::1".parse().unwrap(), bed.nodes[0].gateway(Family::V6));
    ask(&wire, link_local, gateway);
    assert_answer(&wire, link_local, gateway, ROUTER);
    bed.assert_no_drops();
}

pub fn nobody_answers_for_a_vacant_address_or_the_pods_own(backend: Backend) {
    let bed = one_node(backend);
    let (node, client) = (&bed.nodes[0], bed.nodes[0].pod());
    let wire = client.tap();
    for family in families() {
        let own = client.address(family);
        let vacant = node.network.pod_cidrs.get(family).unwrap().pod_address(200);
        for target in [own, vacant, node.gateway(family)] {
            ask(&wire, own, target);
        }
        assert_answer(&wire, own, node.gateway(family), ROUTER);
        node.assert_drops(&[(DropReason::NoRoute, 1)]);
    }
}

pub fn a_pod_cannot_poison_anothers_neighbour_cache(backend: Backend) {
    let bed = one_node(backend);
    let node = &bed.nodes[0];
    let (liar, victim) = (node.pod(), node.pod());
    let (wire, overheard) = (liar.tap(), victim.tap());
    let not_unicast = || node.dropped(DropReason::NotUnicast);
    for family in families() {
        let (gateway, target) = (node.gateway(family), victim.address(family));
        ask(&wire, gateway, target);
        node.assert_drops(&[(DropReason::SpoofedSource, 1)]);

        let before = not_unicast();
        if family == Family::V4 {
            for claimed in [gateway, liar.address(family)] {
                let reply = arp(REPLY, (wire.mac, claimed), (overheard.mac, target));
                wire.send_frame(ETHERTYPE_ARP, &reply);
            }
            node.assert_drops(&[(DropReason::SpoofedSource, 1)]);
        } else {
            let lie = Packet {
                source: liar.address(family),
                ..advertisement(gateway, wire.mac, target, OVERRIDE)
            };
            wire.send(&lie.with_checksum());
        }
        eventually("the lie is dropped", || not_unicast() > before);

        ask(&overheard, target, gateway);
        assert_answer(&overheard, target, gateway, ROUTER);
    }
}

pub fn redirects_router_advertisements_and_multicast_go_nowhere(backend: Backend) {
    let bed = one_node(backend);
    let node = &bed.nodes[0];
    let (sender, other) = (node.pod(), node.pod());
    let (wire, overheard) = (sender.tap(), other.tap());
    let not_unicast = || node.dropped(DropReason::NotUnicast);
    for (family, kinds, groups) in [
        (
            Family::V4,
            &[5][..],
            ["224.0.0.251:5353", "255.255.255.255:67"],
        ),
        (Family::V6, &[134, 137], ["[ff02::fb]:5353", "[fe80::1]:53"]),
    ] {
        let (from, to) = (sender.unused(family), other.unused(family));
        let before = not_unicast();
        for &kind in kinds {
            wire.send(&Packet::icmp(from.ip(), to.ip(), kind, 0, &[0; 36]));
        }
        for group in groups {
            wire.send(&Packet::udp(from, group.parse().unwrap(), b"everyone"));
        }
        let sent = (kinds.len() + groups.len()) as u64;
        eventually("all are counted", || not_unicast() >= before + sent);
        assert_eq!(overheard.drain(), []);
    }
    bed.assert_no_drops();
}
