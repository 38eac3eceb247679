//! A bridge's flows, without what depends on the order in which they were written.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

/// A rule's priority there is whichever was free, and is its conjunction's id too.
const RULE_TABLES: RangeInclusive<u8> = 84..=87;
/// Gives the packet mark of each Egress IP that is held here, as a MAC address.
const MARKS: u8 = 4;
/// Its notes hold digests of flows, priorities and all.
const LEDGER: u8 = 200;

struct Flow<'a> {
    table: u8,
    priority: u16,
    rest: &'a str,
}

impl<'a> Flow<'a> {
    fn parse(line: &'a str) -> Self {
        let mut flow = Self {
            table: 0,
            // `ovs-ofctl` leaves the default out.
            priority: 0x8000,
            rest: line.trim(),
        };
        while let Some((field, rest)) = flow.rest.split_once([',', ' ']) {
            match field.split_once('=') {
                Some(("cookie", _)) => {}
                Some(("table", it)) => flow.table = it.parse().unwrap_or_default(),
                Some(("priority", it)) => flow.priority = it.parse().unwrap_or_default(),
                _ => break,
            }
            flow.rest = rest.trim_start();
        }
        flow
    }
}

fn without_mark(flow: &str) -> String {
    let marked = flow
        .split_once("actions=set_field:00:00:")
        .and_then(|(matches, rest)| {
            let (mark, rest) = rest.split_once("->eth_dst")?;
            (mark != "00:00:00:00").then(|| format!("{matches}actions=mark{rest}"))
        });
    marked.unwrap_or_else(|| flow.to_owned())
}

/// Each flow of `listing` that was not learned, with its table.
pub fn comparable(listing: &str) -> Vec<(u8, String)> {
    let written = listing.lines().filter(|it| !it.contains("_timeout="));
    let flows = Vec::from_iter(written.map(Flow::parse));
    let priorities = BTreeSet::from_iter(flows.iter().map(|it| (it.table, it.priority)));
    let describe = |&Flow {
                        table,
                        priority,
                        rest,
                    }| {
        let line = match table {
            LEDGER => rest.split(' ').next().unwrap_or_default().to_owned(),
            MARKS => format!("priority={priority},{}", without_mark(rest)),
            _ if RULE_TABLES.contains(&table) => {
                let rank = priorities.range((table, 0)..(table, priority)).count();
                let rest = rest.replace(&format!("conjunction({priority},"), "conjunction(");
                let rest = rest.replace(&format!("conj_id={priority}"), "conj_id");
                format!("rank={rank},{rest}")
            }
            _ => format!("priority={priority},{rest}"),
        };
        (table, line)
    };
    flows.iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::comparable;

    fn rules(first: u16, second: u16) -> Vec<(u8, String)> {
        comparable(&format!(
            " cookie=0x{first}, table=84, priority={first},ip actions=conjunction({first},1/2)\n \
             table=84, priority={second},conj_id={second} actions=drop\n"
        ))
    }

    #[test]
    fn the_order_of_rules_counts_and_their_priorities_do_not() {
        assert_eq!(rules(10, 20), rules(300, 7000));
        assert_ne!(rules(10, 20), rules(20, 10));
    }
}
