//! Which Nodes are alive, and which of them holds each pool address.
//!
//! [`Membership`] is one state machine with no I/O and no clock. Its driver loops:
//!
//! 1. Wait for input, or until [`Membership::due`].
//! 2. Read the clock.
//! 3. Pass in all that has arrived: datagrams, ARP and ND answers, written rows, a [`Plan`], keys.
//! 4. Call [`Membership::tick`] with the time from step 2, and carry out the [`Action`]s in order.
//!
//! Reading the clock before the sockets is what keeps a Node's own pauses from counting against
//! others. docs/membership.md describes the protocol.

#![forbid(unsafe_code)]

mod detector;
mod holding;
mod keys;
mod links;
mod membership;
mod placement;
mod plan;
mod roster;
mod wire;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use seine_model::MacAddr;

pub use holding::LEASE;
pub use keys::{InvalidKeys, KEY_GRACE, Key, SavedKeys};
pub use membership::Membership;
pub use plan::{Node, Plan, Pool};
pub use wire::MAX_DATAGRAM;

/// What an agent starts from.
#[derive(Clone, Debug)]
pub struct Config {
    /// This Node's name in the [`Plan`].
    pub name: String,
    /// The UDP port of every Node.
    pub port: u16,
    /// From the system's random source, afresh at each start: nonces derive from it.
    pub seed: u64,
    /// The pool addresses that the kernel has now, and when each lapses. They are renewed from the
    /// first tick on, with or without a plan or a key.
    pub held: BTreeMap<IpAddr, Option<Instant>>,
    /// The last [`Action::SaveKeys`] of an earlier agent, or the default.
    pub keys: SavedKeys,
}

/// What the driver is to do. A send, probe or announcement that fails may be dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// `to` is of a family that this Node has in the plan.
    Send { to: SocketAddr, datagram: Vec<u8> },
    /// Ask for `address` by ARP or ND: of `mac` alone if given, else of the whole link.
    Probe {
        address: IpAddr,
        mac: Option<MacAddr>,
    },
    /// Take or renew `address`; `None` is for ever. Report [`Row::Held`] once the latest hold is
    /// written: a lease that is not confirmed is given up. Never more than 255 at a time.
    Hold {
        address: IpAddr,
        until: Option<Instant>,
    },
    /// Remove `address`, and report [`Row::Released`] once it is gone, also if it already was.
    Release { address: IpAddr },
    /// Send one gratuitous ARP or unsolicited neighbour advertisement.
    Announce { address: IpAddr },
    /// Keep this for the next agent's [`Config::keys`], where only root can read it.
    SaveKeys(SavedKeys),
}

/// What the kernel now has for an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Row {
    Held,
    Released,
}

/// Why no Node can hold an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoOwner {
    #[error("the pool selects no Node with an address of this IP family")]
    NoneSelected,
    #[error("none of the Nodes that the pool selects is alive")]
    NoneAlive,
    #[error("every live Node that the pool selects is at its limit of Egress IPs")]
    AllFull,
}

/// One address of the plan, as this Node sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ownership<'a> {
    /// The Node that should hold it. During a handover another still does.
    pub owner: Result<&'a str, NoOwner>,
    pub local: Local,
}

/// What this Node is doing about an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    Nothing,
    /// It is the owner, and is probing, waiting for a key or a handover, or writing the row.
    Taking,
    /// It is the owner, but this MAC has been answering for the address for a second or more.
    Blocked(MacAddr),
    /// The row is written.
    Held,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberState {
    Alive,
    /// Its agent does not answer this Node. It keeps its addresses.
    Silent,
    /// Its agent has been silent for most of a lease. It owns only what no other Node can hold.
    Lapsed,
    /// Neither its agent nor its kernel answers.
    Gone,
}

/// Datagrams since the start. Each one received counts under exactly one heading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub sent: u64,
    pub accepted: u64,
    /// Openings of an exchange, which are answered and change nothing.
    pub greetings: u64,
    /// Too short, too long, of another version, or unreadable once decrypted.
    pub malformed: u64,
    /// Not sealed with a key that this Node accepts.
    pub unauthentic: u64,
    /// Meant for another Node, or from one that is not in the plan.
    pub misdirected: u64,
    /// Seen before, too old, or meant for an earlier agent on this Node.
    pub replayed: u64,
}
