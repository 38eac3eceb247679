//! The ports that masquerade and Egress may give a connection. No I/O.
//!
//! A connection that left from a port on which the Node serves something would take that port's
//! packets from its peer, and once it was forgotten its late replies would land on that server.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use seine_model::{Family, NodeNetwork};

use super::nat_sets::{Role, Set};
use super::words::words;

/// After a clash the kernel draws a port of the same class, since some servers trust low ones.
const CLASSES: [RangeInclusive<u32>; 3] = [1..=511, 512..=1023, 1024..=65_535];
const LAST_PRIVILEGED: u32 = 1023;
/// A narrower range leaves too little to draw from.
const NARROWEST: u32 = 64;
const HAS_PORTS: &str = "meta l4proto { tcp, udp, sctp }";

/// Rules that end every connection of the family in a translation. `translate` renders that
/// statement, with `:first-last` if it is given that.
pub fn rules(
    node: &NodeNetwork,
    family: Family,
    fully_random: bool,
    translate: impl Fn(Option<&str>) -> String,
) -> Vec<String> {
    let words = words(family);
    let (ip, any) = (words.header, words.any);
    let only = format!("meta nfproto {}", words.nfproto);
    let flag = if fully_random { " fully-random" } else { "" };
    // The kernel keeps a port that is free and in the range.
    let within = |range: &RangeInclusive<u32>| {
        translate(Some(&format!(":{}-{}", range.start(), range.end())))
    };

    let mut rules = Vec::new();
    if let [widest, others @ ..] = &usable_ranges(node)[..] {
        let sent_from = "meta l4proto . th sport";
        let served = |role| format!("{ip} saddr & {any} . {sent_from} @{}", Set(role, family));
        let not_its_own = format!(
            "{ip} saddr . {sent_from} != @{}",
            Set(Role::Senders, family)
        );
        let mut taken = vec![format!("{} {not_its_own}", served(Role::HostPorts))];
        taken.extend(node.proxy_all.then(|| served(Role::NodePorts)));
        let draw = format!("{} fully-random", within(widest));
        rules.extend(taken.iter().map(|is| format!("{HAS_PORTS} {is} {draw}")));

        let others = others.iter();
        for range in others.filter(|range| !fully_random || *range.end() <= LAST_PRIVILEGED) {
            let from = format!("th sport {}-{}", range.start(), range.end());
            rules.push(format!("{only} {HAS_PORTS} {from} {}{flag}", within(range)));
        }
        rules.push(format!("{only} {HAS_PORTS} {}{flag}", within(widest)));
    }
    rules.push(format!("{only} {}{flag}", translate(None)));
    rules
}

/// Without NodePortLocal's ports and the tunnel's, whose replies the tunnel would get. Widest first.
fn usable_ranges(node: &NodeNetwork) -> Vec<RangeInclusive<u32>> {
    let local = node.local_port_range.map(|r| (r.first(), r.last()));
    let tunnel = node.tunnel.map(|tunnel| (tunnel.port, tunnel.port));
    without(local.into_iter().chain(tunnel))
}

fn without(holes: impl Iterator<Item = (u16, u16)>) -> Vec<RangeInclusive<u32>> {
    let mut ranges = Vec::from(CLASSES);
    for (first, last) in holes {
        let sides = |range: &RangeInclusive<u32>| {
            let (start, end) = (*range.start(), *range.end());
            [
                start..=end.min(u32::from(first).saturating_sub(1)),
                start.max(u32::from(last) + 1)..=end,
            ]
        };
        ranges = ranges.iter().flat_map(sides).collect();
    }
    let width = |range: &RangeInclusive<u32>| (range.end() + 1).saturating_sub(*range.start());
    ranges.retain(|range| width(range) >= NARROWEST);
    ranges.sort_by_key(|range| Reverse(width(range)));
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_go_round_the_holes_and_slivers_are_left_out() {
        let ranges = |holes: &[(u16, u16)]| without(holes.iter().copied());
        assert_eq!(ranges(&[]), [1024..=65_535, 512..=1023, 1..=511]);
        assert_eq!(
            ranges(&[(61_000, 62_000), (4789, 4789)]),
            [
                4790..=60_999,
                1024..=4788,
                62_001..=65_535,
                512..=1023,
                1..=511
            ]
        );
        assert_eq!(
            ranges(&[(400, 2000), (65_530, 65_530), (1500, 1500)]),
            [2001..=65_529, 1..=399]
        );
        assert_eq!(ranges(&[(0, 65_535)]), []);
    }
}
