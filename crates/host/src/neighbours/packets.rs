//! The ARP and neighbour discovery packets that Seine sends and reads, without their Ethernet
//! headers. No I/O.

use std::net::{Ipv4Addr, Ipv6Addr};

use etherparse::{Icmpv6Slice, IpNumber, Ipv6Slice, PacketBuilder};
use seine_model::MacAddr;

use super::Answer;

pub const BROADCAST: MacAddr = MacAddr([0xff; 6]);
pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// Ethernet and IPv4, with the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_REQUEST: [u8; 2] = [0, 1];
const ARP_REPLY: [u8; 2] = [0, 2];

const SOLICITATION: u8 = 135;
pub const ADVERTISEMENT: u8 = 136;
const OVERRIDE: u8 = 0x20;
const SOURCE_MAC: u8 = 1;
const TARGET_MAC: u8 = 2;
/// Shows that no router has forwarded the packet.
const HOP_LIMIT: u8 = 255;

pub fn arp_request(mac: MacAddr, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    [
        &ARP_FORMAT[..],
        &ARP_REQUEST,
        &mac.0,
        &sender.octets(),
        &[0; 6],
        &target.octets(),
    ]
    .concat()
}

/// A reply, or a request in which the sender asks for its own address.
pub fn parse_arp(packet: &[u8]) -> Option<Answer> {
    let (operation, rest) = packet.strip_prefix(&ARP_FORMAT)?.split_first_chunk()?;
    let (mac, rest) = rest.split_first_chunk()?;
    let (sender, rest) = rest.split_first_chunk::<4>()?;
    let target = rest.get(6..10)?;
    let claims = *operation == ARP_REPLY || (*operation == ARP_REQUEST && sender == target);
    (claims && *sender != [0; 4]).then(|| Answer {
        address: (*sender).into(),
        mac: MacAddr(*mac),
    })
}

pub fn solicited_nodes(target: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    prefix | Ipv6Addr::from_bits(target.to_bits() & 0xff_ffff)
}

pub fn mac_of_group(group: Ipv6Addr) -> MacAddr {
    let [.., a, b, c, d] = group.octets();
    MacAddr([0x33, 0x33, a, b, c, d])
}

/// It goes to the target's group even in a unicast frame: a host that lacks the address then ignores
/// it instead of forwarding it, and one that has it must say its MAC.
pub fn solicitation(mac: MacAddr, source: Option<Ipv6Addr>, target: Ipv6Addr) -> Vec<u8> {
    let option = source.map(|_| (SOURCE_MAC, mac));
    let source = source.unwrap_or(Ipv6Addr::UNSPECIFIED);
    discovery(
        [source, solicited_nodes(target)],
        SOLICITATION,
        0,
        target,
        option,
    )
}

pub fn advertisement(mac: MacAddr, target: Ipv6Addr) -> Vec<u8> {
    discovery(
        [target, ALL_NODES],
        ADVERTISEMENT,
        OVERRIDE,
        target,
        Some((TARGET_MAC, mac)),
    )
}

fn discovery(
    [source, destination]: [Ipv6Addr; 2],
    kind: u8,
    flags: u8,
    target: Ipv6Addr,
    option: Option<(u8, MacAddr)>,
) -> Vec<u8> {
    let mut body = target.octets().to_vec();
    if let Some((kind, mac)) = option {
        body.extend([kind, 1].into_iter().chain(mac.0));
    }
    let mut packet = Vec::new();
    PacketBuilder::ipv6(source.octets(), destination.octets(), HOP_LIMIT)
        .icmpv6_raw(kind, 0, [flags, 0, 0, 0])
        .write_to_vec(&mut packet, &body)
        .expect("24 bytes fit in a packet");
    packet
}

/// One that is valid, and names a MAC.
pub fn parse_advertisement(packet: &[u8]) -> Option<Answer> {
    let ip = Ipv6Slice::from_slice(packet).ok()?;
    let (header, icmp) = (
        ip.header(),
        Icmpv6Slice::from_slice(ip.payload().payload).ok()?,
    );
    let valid = header.next_header() == IpNumber::IPV6_ICMP
        && header.hop_limit() == HOP_LIMIT
        && (icmp.type_u8(), icmp.code_u8()) == (ADVERTISEMENT, 0)
        && icmp.is_checksum_valid(header.source(), header.destination());
    let (target, mut options) = icmp.payload().split_first_chunk::<16>().filter(|_| valid)?;
    loop {
        match *options {
            [TARGET_MAC, 1, a, b, c, d, e, f, ..] => {
                return Some(Answer {
                    address: (*target).into(),
                    mac: MacAddr([a, b, c, d, e, f]),
                });
            }
            [_, length @ 1..=u8::MAX, ..] => options = options.get(usize::from(length) * 8..)?,
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MAC: MacAddr = MacAddr([2, 0, 0, 0, 0, 7]);
    const V4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 200);
    const V6: Ipv6Addr = Ipv6Addr::new(0xfd5e, 0, 0, 0, 0, 0, 0, 0x200);

    #[test]
    fn announcements_are_answers_and_questions_are_not() {
        let answer = |address| Some(Answer { address, mac: MAC });
        assert_eq!(parse_arp(&arp_request(MAC, V4, V4)), answer(V4.into()));
        assert_eq!(
            parse_advertisement(&advertisement(MAC, V6)),
            answer(V6.into())
        );
        assert_eq!(
            parse_arp(&arp_request(MAC, Ipv4Addr::UNSPECIFIED, V4)),
            None
        );
        assert_eq!(
            parse_arp(&arp_request(MAC, [198, 18, 0, 1].into(), V4)),
            None
        );
        assert_eq!(parse_advertisement(&solicitation(MAC, Some(V6), V6)), None);
    }

    #[test]
    fn a_packet_that_is_cut_short_damaged_or_forwarded_is_no_answer() {
        let (arp, advertisement) = (arp_request(MAC, V4, V4), advertisement(MAC, V6));
        assert!((0..arp.len()).all(|end| parse_arp(&arp[..end]).is_none()));
        for at in 0..advertisement.len() {
            assert_eq!(parse_advertisement(&advertisement[..at]), None);
            let mut damaged = advertisement.clone();
            damaged[at] ^= 0x10;
            // The traffic class and the flow label mean nothing here.
            assert_eq!(
                parse_advertisement(&damaged).is_some(),
                (1..4).contains(&at),
                "{at}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_the_options_only_the_target_is_reported(
            options in prop::collection::vec(0..4u8, 0..48),
        ) {
            let mut packet = Vec::new();
            PacketBuilder::ipv6(V6.octets(), ALL_NODES.octets(), HOP_LIMIT)
                .icmpv6_raw(ADVERTISEMENT, 0, [0; 4])
                .write_to_vec(&mut packet, &[&V6.octets(), &options[..]].concat())
                .unwrap();
            prop_assert!(parse_advertisement(&packet).is_none_or(|answer| answer.address == V6));
        }
    }
}
