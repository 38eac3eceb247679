//! A pool's addresses, kept as spans so that a /64 costs what a single address does.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use seine_model::Family;
use seine_model::numeric::{after, before, bits};

use super::Defects;
use super::address;
use crate::crd::{ExternalIpPoolSpec, IpRange};
use crate::project::field::{Field, quoted, sound_spec};

/// Equal sets of addresses compare equal, however they were written. All that is ascending here has
/// IPv4 first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges {
    /// Ascending, and no two touch.
    spans: Vec<Span>,
}

/// Inclusive, of one family, and never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    first: IpAddr,
    last: IpAddr,
}

impl Ranges {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.reaching(address)
            .is_some_and(|span| span.first <= address)
    }

    pub fn size(&self) -> u128 {
        // No overflow: the IPv6 addresses that no pool may have outnumber all of IPv4.
        let sizes = self.spans.iter();
        sizes.map(|it| bits(it.last) - bits(it.first) + 1).sum()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.first_shared(other).is_some()
    }

    /// The lowest address that both have.
    pub fn first_shared(&self, other: &Self) -> Option<IpAddr> {
        other.spans.iter().find_map(|theirs| {
            let ours = self.reaching(theirs.first)?;
            (ours.first <= theirs.last).then(|| ours.first.max(theirs.first))
        })
    }

    /// Whether it has every address of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        other.spans.iter().all(|theirs| {
            let ours = self.reaching(theirs.first);
            ours.is_some_and(|ours| ours.first <= theirs.first && theirs.last <= ours.last)
        })
    }

    /// Each once, ascending.
    pub fn families(&self) -> impl Iterator<Item = Family> + use<> {
        let family = |span: &Span| Family::of(span.first);
        let (low, high) = (
            self.spans.first().map(family),
            self.spans.last().map(family),
        );
        low.into_iter().chain(high.filter(|_| high != low))
    }

    /// Ascending. Each is of one family, and no two touch.
    pub fn spans(&self) -> impl Iterator<Item = RangeInclusive<IpAddr>> {
        self.spans.iter().map(|span| span.first..=span.last)
    }

    /// The first span that does not end below `address`.
    fn reaching(&self, address: IpAddr) -> Option<&Span> {
        let below = self.spans.partition_point(|span| span.last < address);
        self.spans.get(below)
    }

    /// Leaves out the ranges that it reports.
    pub(super) fn read(spec: &ExternalIpPoolSpec, field: Field) -> Self {
        let entries = field.each("ipRanges", &spec.ip_ranges, Entry::read);
        let entries = entries.into_iter().enumerate();
        let mut entries = Vec::from_iter(entries.filter_map(|(at, entry)| Some((entry?, at))));
        entries.sort();
        let gateway = spec.subnet_info.as_ref().and_then(|subnet| {
            address::parse(&subnet.gateway, field.at("subnetInfo").at("gateway"))
        });

        let mut ranges = Self::default();
        let mut reached = None;
        for (Entry { written, usable }, at) in entries {
            if reached >= Some(written.first) {
                field.at("ipRanges").item(at).report(format!(
                    "{} is in another range of this pool too: list each address once",
                    written.first
                ));
            } else {
                usable.without(gateway).for_each(|span| ranges.push(span));
            }
            reached = reached.max(Some(written.last));
        }
        ranges
    }

    fn push(&mut self, span: Span) {
        match self.spans.last_mut() {
            Some(end) if after(end.last) == Some(span.first) => end.last = span.last,
            _ => self.spans.push(span),
        }
    }
}

/// Only the addresses: whether the pool can be used is for [`super::Pool`] to say.
impl TryFrom<&ExternalIpPoolSpec> for Ranges {
    type Error = Defects;

    fn try_from(spec: &ExternalIpPoolSpec) -> Result<Self, Defects> {
        sound_spec(|field| Some(Self::read(spec, field)))
    }
}

impl Span {
    fn between(first: Option<IpAddr>, last: Option<IpAddr>) -> Option<Self> {
        let (first, last) = (first?, last?);
        (first <= last).then_some(Self { first, last })
    }

    fn without(self, hole: Option<IpAddr>) -> impl Iterator<Item = Self> {
        let parts = match hole.filter(|hole| (self.first..=self.last).contains(hole)) {
            None => [Some(self), None],
            Some(hole) => [
                Self::between(Some(self.first), before(hole)),
                Self::between(after(hole), Some(self.last)),
            ],
        };
        parts.into_iter().flatten()
    }
}

/// One of `ipRanges`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    /// Overlap is judged by this, so that no other entry brings back a CIDR's ends.
    written: Span,
    usable: Span,
}

impl Entry {
    fn read(range: &IpRange, field: Field) -> Option<Self> {
        let entry = match (&*range.cidr, &*range.start, &*range.end) {
            ("", start, end) if !start.is_empty() && !end.is_empty() => {
                Self::from_ends(start, end, field)
            }
            (cidr, "", "") if !cidr.is_empty() => Self::from_cidr(cidr, field.at("cidr")),
            _ => field.refuse("set either cidr, or both start and end"),
        };
        entry.filter(|it| address::are_sources(it.written.first, it.written.last, field))
    }

    fn from_ends(start: &str, end: &str, field: Field) -> Option<Self> {
        let first = address::parse(start, field.at("start"));
        let (first, last) = first.zip(address::parse(end, field.at("end")))?;
        if Family::of(first) != Family::of(last) {
            return field.refuse(format!(
                "start {first} and end {last} are of different IP families: give each family a range of its own"
            ));
        }
        if first > last {
            return field.refuse(format!("start {first} is above end {last}: swap them"));
        }
        let span = Span { first, last };
        Some(Self {
            written: span,
            usable: span,
        })
    }

    fn from_cidr(text: &str, field: Field) -> Option<Self> {
        let Some(net) = crate::cidr::parse(text) else {
            return field.refuse(format!(
                "{} is not a CIDR: write one such as 192.0.2.0/28 or 2001:db8::/120",
                quoted(text)
            ));
        };
        let (first, last) = (net.network(), net.broadcast());
        let top = match net {
            IpNet::V4(_) => before(last),
            IpNet::V6(_) => Some(last),
        };
        // A CIDR with nothing between its ends is empty, as in Antrea, and spoils no stored pool.
        // The CRD refuses a new one.
        let usable = Span::between(after(first), top)?;
        let written = Span { first, last };
        Some(Self { written, usable })
    }
}
