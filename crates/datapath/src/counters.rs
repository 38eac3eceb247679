//! What a datapath counts: dropped packets by reason, traffic by rule, and how full its tables are.

use std::collections::BTreeMap;

use seine_model::policy::RuleId;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Totals, which carry on over a restart of the agent.
    pub drops: BTreeMap<DropReason, u64>,
    pub tables: BTreeMap<Table, TableUse>,
    /// Totals too, for as long as the rule is installed.
    pub rules: BTreeMap<RuleId, RuleCounts>,
    /// Events that were over the rate limit, or that found the reader's buffer full.
    pub events_lost: u64,
    /// Of a datapath that has flows.
    pub flows: Option<usize>,
}

/// An Allow or a Pass counts both ways of its connections. A Drop or a Reject counts each packet
/// that it stops, as a connection too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RuleCounts {
    pub connections: u64,
    pub packets: u64,
    /// Of IP packets.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DropReason {
    /// Truncated, or with headers that contradict each other.
    Malformed,
    /// Not IP, or IP that cannot be forwarded safely, such as a routing header.
    Unsupported,
    /// Multicast, broadcast and link-local traffic, which every Pod's kernel sends a little of.
    NotUnicast,
    /// A Pod used an address that is not its own.
    SpoofedSource,
    /// A tunnel packet that did not come from a Node.
    UnknownTunnelPeer,
    /// No Pod and no Node has the destination.
    NoRoute,
    /// The Service has no endpoint for this client.
    NoEndpoint,
    /// Part of a connection that is not in the table, or an ICMP error about one.
    NoConnection,
    /// The connection table has no room for a new connection.
    TableFull,
    /// No source port was free to tell a connection from another.
    NoSourcePort,
    /// A fragment whose datagram's first fragment did not arrive or was not forwarded.
    OrphanFragment,
    /// Too big for the tunnel, and not to be fragmented. The sender is told.
    TooBig,
    /// The kernel refused to change or send the packet, usually for lack of memory.
    Internal,
    /// A rule dropped or rejected it on its way out of a Pod.
    EgressPolicy,
    /// The same, on its way into a Pod.
    IngressPolicy,
    /// The Pod is isolated, because its policies are unknown or do not fit.
    PolicyMissing,
    /// The Pod's Egress has no address that a Node holds, or this Node does not hold the one that
    /// the packet was tunnelled to.
    NoEgressOwner,
    /// The client is in none of the Service's source ranges.
    SourceNotAllowed,
}

impl DropReason {
    /// The value of the `reason` label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::Unsupported => "unsupported",
            Self::NotUnicast => "not_unicast",
            Self::SpoofedSource => "spoofed_source",
            Self::UnknownTunnelPeer => "unknown_tunnel_peer",
            Self::NoRoute => "no_route",
            Self::NoEndpoint => "no_endpoint",
            Self::NoConnection => "no_connection",
            Self::TableFull => "table_full",
            Self::NoSourcePort => "no_source_port",
            Self::OrphanFragment => "orphan_fragment",
            Self::TooBig => "too_big",
            Self::Internal => "internal",
            Self::EgressPolicy => "egress_policy",
            Self::IngressPolicy => "ingress_policy",
            Self::PolicyMissing => "policy_missing",
            Self::NoEgressOwner => "no_egress_owner",
            Self::SourceNotAllowed => "source_not_allowed",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Connections,
    /// One entry for each frontend.
    Services,
    /// One entry for each endpoint, each of the local endpoints and each source range of those.
    Endpoints,
    /// Peers' addresses, and what rules were compiled to.
    Policy,
}

impl Table {
    /// The value of the `table` label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Services => "services",
            Self::Endpoints => "endpoints",
            Self::Policy => "policy",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableUse {
    pub entries: u32,
    pub capacity: u32,
}
