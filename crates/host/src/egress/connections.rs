//! Keeps the kernel's connection tracking true to who holds each Egress IP.
//!
//! Trouble here is logged and fails no row: the firewall still lets nothing leave from a wrong
//! address, and an address with a few stuck connections is better than none.

use std::collections::{BTreeMap, BTreeSet};

use seine_model::EgressMark;

use crate::firewall::{Entries, Table, mark_of_zone};
use crate::netlink::{forget_translated, waive_windows};

/// Deletes the connections of every holding but those in `entries`, and those with a mark in
/// `fresh`, whose holdings only now begin. Returns whether that worked.
pub fn sweep(entries: &Entries, fresh: &BTreeSet<EgressMark>) -> bool {
    let held = entries
        .iter()
        .filter_map(|(address, entry)| Some((entry.mark()?, *address)));
    let held: BTreeMap<_, _> = held.filter(|(mark, _)| !fresh.contains(mark)).collect();
    let swept = forget_translated(|connection| {
        // What kube-proxy sends back to a Pod has the gateway's address, and is not stale for that.
        mark_of_zone(connection.zone).is_some_and(|mark| {
            held.get(&mark)
                .is_none_or(|held| *held != connection.source && !connection.redirected)
        })
    });
    swept
        .inspect_err(|error| tracing::warn!(%error, "connections of former Egress IPs remain"))
        .is_ok()
}

/// Lets connections go on that went through another Node for a time. `nf_conntrack_tcp_be_liberal`
/// would do the same, but for every connection of the Node.
pub fn free_stuck(table: &mut Table) {
    let stuck = table.stuck_connections();
    if let Err(error) = stuck.and_then(|stuck| waive_windows(&stuck)) {
        tracing::warn!(%error, "TCP connections that came back with an Egress IP stay stuck");
    }
}
