//! Keeps the gateway's MTU from becoming the path MTU between two Nodes. No I/O.
//!
//! A Node that translates another's packet into its gateway refuses a large one under its own
//! address. The sender would remember that size for the address, and apply it to the tunnel too.

use seine_model::{Family, NodeNetwork};

use super::words::{TOO_BIG_COUNTER, words};

/// For input, after translation. The kernel fragments an IPv4 tunnel's packets, but drops an IPv6
/// one's, so there the datagram is given up. An error about a third host, from a Node that is its
/// router, is let in.
pub fn rules(node: &NodeNetwork) -> Vec<String> {
    let (v6, mut rules) = (words(Family::V6), Vec::new());
    let ends = [Some(v6.peer_nodes), node.egress.map(|_| v6.egress_ips)];
    for set in ends.into_iter().flatten() {
        rules.extend(["daddr", "saddr"].map(|end| {
            format!(
                "icmpv6 type packet-too-big ip6 saddr @{set} ct original ip6 {end} @{set} \
                 counter name \"{TOO_BIG_COUNTER}\" drop"
            )
        }));
    }
    rules
}
