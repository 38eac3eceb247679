//! The order in which a pool's free addresses are handed out. Time and memory grow with the
//! addresses in use, never with the size of a range.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use seine_api::egress::Ranges;
use seine_model::Family;
use seine_model::numeric::{address, bits};

const REMEMBERED: usize = 4096;

/// The addresses that Egresses gave up last. Partners may still let those in.
#[derive(Debug, Default)]
pub struct Freed {
    turns: HashMap<IpAddr, u64>,
    in_turn: BTreeMap<u64, IpAddr>,
}

impl Freed {
    pub fn push(&mut self, address: IpAddr) {
        let turn = self.in_turn.keys().next_back().map_or(0, |last| last + 1);
        if let Some(earlier) = self.turns.insert(address, turn) {
            self.in_turn.remove(&earlier);
        }
        self.in_turn.insert(turn, address);
        if self.in_turn.len() > REMEMBERED
            && let Some((_, oldest)) = self.in_turn.pop_first()
        {
            self.turns.remove(&oldest);
        }
    }
}

/// Every address of the pool once, IPv4 first. Within a family they ascend from the highest one that
/// is kept and wrap around, which passes over most that were freed before this process started.
/// Those that it saw freed come last, in that order.
pub fn candidates<'a, T>(
    ranges: &'a Ranges,
    kept: &'a BTreeMap<IpAddr, T>,
    freed: &'a Freed,
) -> impl Iterator<Item = IpAddr> + 'a {
    Family::ALL.into_iter().flat_map(move |family| {
        let in_pool = move |it: &IpAddr| Family::of(*it) == family && ranges.contains(*it);
        let highest = kept.keys().copied().rfind(in_pool).map_or(0, bits);
        let spans = move || {
            let spans = ranges.spans();
            let spans = spans.filter(move |span| Family::of(*span.start()) == family);
            spans.map(|span| (bits(*span.start()), bits(*span.end())))
        };
        let above = spans().flat_map(move |(first, last)| first.max(highest)..=last);
        let below = spans().flat_map(|(first, last)| first..=last);
        let all = above.chain(below.take_while(move |it| *it < highest));
        all.map(move |it| address(family, it))
            .filter(|it| !freed.turns.contains_key(it))
            .chain(freed.in_turn.values().copied().filter(in_pool))
    })
}
