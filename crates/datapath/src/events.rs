//! What a datapath tells of single packets. No packet waits for the reader, or is lost for lack of one.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use seine_model::policy::RuleId;
use seine_model::{PodLink, WriteError};

use crate::{DropReason, Ends};

pub trait Events: Send {
    /// Returns what has happened, waiting up to `patience` if nothing has.
    fn receive(&mut self, patience: Duration) -> Result<Vec<Event>, WriteError>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Logged(Judged),
    /// Only while the datapath is watched.
    Seen(Sighting),
}

/// A packet that opened a connection, or tried to, and met a rule that has logging on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Judged {
    pub at: SystemTime,
    pub rule: RuleId,
    /// The Pod that the rule is applied to.
    pub subject: PodLink,
    /// The number in the IP header. Ports are zero for a protocol that has none.
    pub protocol: u8,
    /// The destination is the one after Service translation, and the source the one that was judged.
    pub ends: Ends,
    /// Of the IP packet.
    pub length: u32,
}

/// The first packet of a connection, or any IP packet that was not forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub at: SystemTime,
    /// The number in the IP header. Ports are zero for a protocol that has none.
    pub protocol: u8,
    /// As it arrived.
    pub ends: Ends,
    /// The endpoint that a Service gave it.
    pub endpoint: Option<SocketAddr>,
    pub fate: Fate,
    /// The rules that decided, of the Pods that are on this Node. None where policy had no say in a drop.
    pub egress_rule: Option<RuleId>,
    pub ingress_rule: Option<RuleId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Forwarded,
    Dropped(DropReason),
    /// Dropped, and answered with a reset or an ICMP error.
    Refused(DropReason),
}
