//! The names in Seine's table, and nft's words for each IP family.

use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::Family;
use seine_model::wiring::{ALIASES_V4, ALIASES_V6, TURNAROUND_V4, TURNAROUND_V6};

pub const TUNNEL_COUNTER: &str = "pods_to_tunnel_port";
pub const UNJUDGED_COUNTER: &str = "denied_by_egress_policy";
pub const EGRESS_COUNTER: &str = "egress_untranslated";
pub const POOL_COUNTER: &str = "egress_unsolicited";
pub const LOOPBACK_COUNTER: &str = "gateway_to_loopback";
pub const INTERNAL_COUNTER: &str = "internal_address_misused";
pub const STRAY_COUNTER: &str = "service_untracked";
pub const SOURCES_COUNTER: &str = "source_not_allowed";
pub const TOO_BIG_COUNTER: &str = "peer_too_big";
pub const COUNTERS: [&str; 9] = [
    TUNNEL_COUNTER,
    UNJUDGED_COUNTER,
    EGRESS_COUNTER,
    POOL_COUNTER,
    LOOPBACK_COUNTER,
    INTERNAL_COUNTER,
    STRAY_COUNTER,
    SOURCES_COUNTER,
    TOO_BIG_COUNTER,
];
/// Holds a number that each change to the peer sets replaces. By it the monitor can tell sets that
/// were repaired and damaged again from sets that nobody touched.
pub const REVISION: &str = "revision";
/// The same for the Egress sets.
pub const EGRESS_REVISION: &str = "egress_revision";
pub const EGRESS_ZONES: &str = "egress_zones";

/// The words for one family.
pub struct Words {
    pub header: &'static str,
    pub header_length: u32,
    /// The header's own field, which in IPv6 may name an extension.
    pub protocol: &'static str,
    pub any: &'static str,
    pub aliases: IpNet,
    pub turnaround: IpAddr,
    pub nfproto: &'static str,
    pub icmp: &'static str,
    pub datatype: &'static str,
    pub peer_cidrs: &'static str,
    pub peer_nodes: &'static str,
    pub egress_ips: &'static str,
    pub egress_pool: &'static str,
    pub egress_sources: &'static str,
    pub egress_pairs: &'static str,
    pub egress_stuck: &'static str,
}

pub fn words(family: Family) -> Words {
    match family {
        Family::V4 => Words {
            header: "ip",
            header_length: 20,
            protocol: "ip protocol",
            any: "0.0.0.0",
            aliases: ALIASES_V4.into(),
            turnaround: TURNAROUND_V4.into(),
            nfproto: "ipv4",
            icmp: "icmp",
            datatype: "ipv4_addr",
            peer_cidrs: "peer_cidrs_v4",
            peer_nodes: "peer_nodes_v4",
            egress_ips: "egress_ips_v4",
            egress_pool: "egress_pool_v4",
            egress_sources: "egress_sources_v4",
            egress_pairs: "egress_pairs_v4",
            egress_stuck: "egress_stuck_v4",
        },
        Family::V6 => Words {
            header: "ip6",
            header_length: 40,
            protocol: "ip6 nexthdr",
            any: "::",
            aliases: ALIASES_V6.into(),
            turnaround: TURNAROUND_V6.into(),
            nfproto: "ipv6",
            icmp: "icmpv6",
            datatype: "ipv6_addr",
            peer_cidrs: "peer_cidrs_v6",
            peer_nodes: "peer_nodes_v6",
            egress_ips: "egress_ips_v6",
            egress_pool: "egress_pool_v6",
            egress_sources: "egress_sources_v6",
            egress_pairs: "egress_pairs_v6",
            egress_stuck: "egress_stuck_v6",
        },
    }
}
