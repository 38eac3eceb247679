//! What Egress IPs put in the table's sets and maps, and how that is read back. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use netlink_packet_core::parse_ip;
use seine_model::wiring::EGRESS_MARK_MASK;
use seine_model::{EgressMark, Family};

use super::nftables;
use super::words::{EGRESS_ZONES, words};

/// A mark's conntrack zone is this much higher, away from the ends that other programs use.
const ZONE_BASE: u32 = 24_000;

/// The zones of all marks, as nft writes a range.
pub fn zones() -> String {
    format!("{}-{}", ZONE_BASE + 1, ZONE_BASE + EGRESS_MARK_MASK)
}

pub fn zone_of_mark(mark: EgressMark) -> u16 {
    (ZONE_BASE + u32::from(mark)) as u16
}

pub fn mark_of_zone(zone: u16) -> Option<EgressMark> {
    u32::from(zone).checked_sub(ZONE_BASE)?.try_into().ok()
}

/// What the table says about one Egress IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// Only that it is the end of a tunnel.
    Known,
    Held(Holding),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holding {
    pub mark: EgressMark,
    pub from_pool: bool,
}

impl Entry {
    pub fn mark(self) -> Option<EgressMark> {
        match self {
            Self::Known => None,
            Self::Held(holding) => Some(holding.mark),
        }
    }
}

/// No two have the same mark.
pub type Entries = BTreeMap<IpAddr, Entry>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Set {
    Ips(Family),
    Pool(Family),
    Sources(Family),
    /// The same as `Sources`, since a rule cannot compare with what a map yields.
    Pairs(Family),
    Zones,
}

impl Set {
    pub const ALL: [Self; 9] = [
        Self::Ips(Family::V4),
        Self::Ips(Family::V6),
        Self::Pool(Family::V4),
        Self::Pool(Family::V6),
        Self::Sources(Family::V4),
        Self::Sources(Family::V6),
        Self::Pairs(Family::V4),
        Self::Pairs(Family::V6),
        Self::Zones,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ips(family) => words(family).egress_ips,
            Self::Pool(family) => words(family).egress_pool,
            Self::Sources(family) => words(family).egress_sources,
            Self::Pairs(family) => words(family).egress_pairs,
            Self::Zones => EGRESS_ZONES,
        }
    }

    pub fn keyword(self) -> &'static str {
        match self {
            Self::Ips(_) | Self::Pool(_) | Self::Pairs(_) => "set",
            Self::Sources(_) | Self::Zones => "map",
        }
    }

    pub fn datatype(self) -> String {
        match self {
            Self::Ips(family) | Self::Pool(family) => format!("type {}", words(family).datatype),
            Self::Sources(family) => format!("type mark : {}", words(family).datatype),
            Self::Pairs(family) => format!("type mark . {}", words(family).datatype),
            Self::Zones => "typeof meta mark : ct zone".into(),
        }
    }

    /// `None` for what no row could have put there.
    pub fn parse(self, raw: &nftables::Element) -> Option<Element> {
        let address = |bytes: &[u8]| parse_ip(bytes).ok();
        let marked = || {
            let (mark, rest) = raw.key.split_first_chunk()?;
            Some((EgressMark::try_from(u32::from_ne_bytes(*mark)).ok()?, rest))
        };
        Some(match self {
            Self::Ips(_) => Element::Ip(address(&raw.key)?),
            Self::Pool(_) => Element::Pool(address(&raw.key)?),
            Self::Sources(_) => Element::Source(marked()?.0, address(&raw.value)?),
            Self::Pairs(_) => Element::Pair(marked()?.0, address(marked()?.1)?),
            Self::Zones => {
                let (mark, zone) = (marked()?.0, u16::from_ne_bytes(*raw.value.first_chunk()?));
                Element::Zone(mark_of_zone(zone).filter(|of_zone| *of_zone == mark)?)
            }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    Ip(IpAddr),
    Pool(IpAddr),
    Source(EgressMark, IpAddr),
    Pair(EgressMark, IpAddr),
    Zone(EgressMark),
}

impl Element {
    pub fn set(self) -> Set {
        match self {
            Self::Ip(address) => Set::Ips(Family::of(address)),
            Self::Pool(address) => Set::Pool(Family::of(address)),
            Self::Source(_, address) => Set::Sources(Family::of(address)),
            Self::Pair(_, address) => Set::Pairs(Family::of(address)),
            Self::Zone(_) => Set::Zones,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Ip(address) | Self::Pool(address) => address.fmt(f),
            Self::Source(mark, address) => write!(f, "{mark} : {address}"),
            Self::Pair(mark, address) => write!(f, "{mark} . {address}"),
            Self::Zone(mark) => write!(f, "{mark} : {}", zone_of_mark(mark)),
        }
    }
}

pub fn elements(entries: &Entries) -> BTreeSet<Element> {
    let mut elements = BTreeSet::new();
    for (&address, entry) in entries {
        elements.insert(Element::Ip(address));
        if let Entry::Held(Holding { mark, from_pool }) = *entry {
            elements.extend([
                Element::Source(mark, address),
                Element::Pair(mark, address),
                Element::Zone(mark),
            ]);
            elements.extend(from_pool.then_some(Element::Pool(address)));
        }
    }
    elements
}

/// The inverse of [`elements`]. Of damaged sets it makes the nearest sense.
pub fn adopt(found: &BTreeSet<Element>) -> Entries {
    let (mut entries, mut marks) = (Entries::new(), BTreeSet::new());
    for element in found {
        match *element {
            Element::Ip(address) => {
                entries.entry(address).or_insert(Entry::Known);
            }
            Element::Source(mark, address) if marks.insert(mark) => {
                let from_pool = found.contains(&Element::Pool(address));
                entries.insert(address, Entry::Held(Holding { mark, from_pool }));
            }
            _ => {}
        }
    }
    entries
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub deleted: BTreeSet<Element>,
    pub added: BTreeSet<Element>,
}

impl Change {
    pub fn between(old: &Entries, new: &Entries) -> Self {
        let (old, new) = (elements(old), elements(new));
        Self {
            deleted: &old - &new,
            added: &new - &old,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn element() -> impl Strategy<Value = Element> {
        (0..5, 1..4u32, 0..4usize).prop_map(|(kind, mark, address)| {
            let mark = mark.try_into().unwrap();
            let address = ["198.18.0.1", "198.18.0.2", "fd5e::1", "fd5e::2"][address];
            let address = address.parse().unwrap();
            match kind {
                0 => Element::Ip(address),
                1 => Element::Pool(address),
                2 => Element::Source(mark, address),
                3 => Element::Pair(mark, address),
                _ => Element::Zone(mark),
            }
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_sets_are_adopted_as_entries_with_distinct_marks_that_read_back_the_same(
            found in prop::collection::btree_set(element(), 0..16),
        ) {
            let entries = adopt(&found);
            let marks = Vec::from_iter(entries.values().filter_map(|entry| entry.mark()));
            prop_assert_eq!(BTreeSet::from_iter(&marks).len(), marks.len());
            prop_assert_eq!(adopt(&elements(&entries)), entries);
        }
    }

    #[test]
    fn every_mark_has_a_zone_and_the_default_zone_is_no_marks() {
        assert!(
            (0..=u16::MAX)
                .filter_map(mark_of_zone)
                .eq(EgressMark::all())
        );
        assert!(EgressMark::all().all(|mark| mark_of_zone(zone_of_mark(mark)) == Some(mark)));
        assert_eq!(mark_of_zone(0), None);
    }
}
