//! The datapath interface.
//!
//! A datapath is the switch between a Node's Pods, its gateway and its tunnel, whose links the host
//! makes (see [`seine_model::wiring`]). It is given state, never commands. For each packet it does,
//! in this order: source check, connection lookup, Service translation, egress policy, forwarding,
//! ingress policy. Forwarding includes Egress, as [`seine_model::Exit`] and [`EGRESS_VNI`] say.
//!
//! What it installs outlives the process, and the next one adopts it without losing a packet.

mod counters;
mod events;
#[cfg(feature = "suite")]
pub mod suite;

use std::net::SocketAddr;
use std::time::Duration;

use seine_model::wiring::Needs;
use seine_model::{DesiredState, RowKey, WriteError, Writer};

pub use counters::{Counters, DropReason, RuleCounts, Table, TableUse};
pub use events::{Event, Events, Fate, Judged, Sighting};

/// The tunnel's network identifier for what goes to an Egress IP, and for its replies.
///
/// The outer destination cannot tell those from other packets, since a static Egress IP may be a
/// Node's transport address.
pub const EGRESS_VNI: u32 = 2;

pub trait Datapath: Writer + Send {
    /// What the host must be opened with.
    fn needs(&self) -> Needs;

    /// Frees the connections that have ended or timed out. Called every few seconds.
    ///
    /// Forwarding never depends on this: a datapath keeps working while no agent runs.
    fn expire(&mut self) -> Result<(), WriteError>;

    /// The use of the connection table, and the packets and bytes of connections that are still in
    /// it, are as of the last [`Self::expire`].
    fn counters(&self) -> Result<Counters, WriteError>;

    fn connections(&self) -> Result<Vec<Connection>, WriteError>;

    /// For one reader, on a thread of its own.
    fn events(&mut self) -> Result<Box<dyn Events>, WriteError>;

    /// Starts or stops [`Event::Seen`], which a new process finds stopped. Returns a total of those
    /// that were lost to the rate limit or a full buffer.
    fn watch(&mut self, on: bool) -> Result<u64, WriteError>;

    /// Gives a job, for any thread, that lists the flows of these rows, or all. `None` from a
    /// datapath that has no flows.
    fn flows(&self, _state: &DesiredState, _rows: Option<&[RowKey]>) -> Option<FlowReader> {
        None
    }

    /// One that is all in the kernel always forwards.
    fn condition(&self) -> Condition {
        Condition::Forwarding
    }

    /// Has `resync_all` called, on any thread, when the datapath finds that it has lost rows. One
    /// that keeps them in the kernel never does.
    fn on_loss(&mut self, _resync_all: Box<dyn Fn() + Send + Sync>) {}
}

pub type FlowReader = Box<dyn FnOnce() -> Result<Flows, WriteError> + Send>;

/// Each is a line, as the switch's own tools print it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flows {
    pub flows: Vec<String>,
    pub groups: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Forwarding,
    /// It holds rows back until it has them all. Packets that pass meanwhile go by older ones.
    Waiting,
    /// It opens no connection, and writes fail.
    Away,
}

/// What an operator may set on any datapath's connection table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionLimits {
    pub capacity: u32,
    /// How long an established TCP connection or SCTP association is kept without a packet.
    pub tcp_idle: Duration,
    /// The same for a lasting flow of UDP or any other protocol.
    pub udp_idle: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The number in the IP header. Ports are zero for a protocol that has none.
    pub protocol: u8,
    /// As the client sent it.
    pub dialled: Ends,
    /// As the server receives it.
    pub delivered: Ends,
    pub state: ConnectionState,
    /// How long it is kept if no other packet comes.
    pub expires_in: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionState {
    /// Unanswered, or a brief exchange of datagrams.
    Opening,
    /// Never given up to make room for another.
    Established,
    Closed,
}

/// The print callback of both backends.
///
/// libbpf warns of every netlink error, also of those that we ask for, such as "qdisc exists".
pub fn log_libbpf<Level>(_: Level, message: String) {
    if message.contains("Kernel error message") {
        tracing::debug!("{}", message.trim_end());
    } else {
        tracing::warn!("{}", message.trim_end());
    }
}
