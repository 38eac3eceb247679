//! What a datapath counts: dropped packets by reason, and how full its tables are.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Totals, which carry on over a restart of the agent.
    pub drops: BTreeMap<DropReason, u64>,
    pub tables: BTreeMap<Table, TableUse>,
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
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Connections,
    /// One entry for each port of each ClusterIP.
    Services,
    /// One entry for each endpoint of each of those.
    Endpoints,
}

impl Table {
    /// The value of the `table` label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Services => "services",
            Self::Endpoints => "endpoints",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableUse {
    pub entries: u32,
    pub capacity: u32,
}
