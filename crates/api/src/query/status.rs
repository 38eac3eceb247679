//! How an agent or a controller is doing.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::PolicyRef;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentStatus {
    pub version: String,
    pub ready: bool,
    /// `ebpf` or `ovs`.
    pub datapath: String,
    pub datapath_up: bool,
    pub controller_connected: bool,
    pub pods: usize,
    pub policies: usize,
    /// `None` where Egress is off.
    pub gossip: Option<Gossip>,
    pub tables: Vec<TableUse>,
    pub problems: Vec<Problem>,
}

/// Of Nodes, this one included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gossip {
    pub alive: usize,
    pub known: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TableUse {
    pub name: String,
    pub entries: u32,
    pub capacity: u32,
}

impl TableUse {
    pub fn percent(&self) -> u64 {
        u64::from(self.entries) * 100 / u64::from(self.capacity.max(1))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Problem {
    pub reason: Reason,
    /// What is wrong, and what to do.
    pub message: String,
}

/// Also the reason of the Event that tells of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    AgentNotReady,
    ControllerUnreachable,
    DatapathDown,
    KernelWriteFailed,
    TableAlmostFull,
    EgressAddressFailed,
    GossipMemberUnreachable,
    NodePortLocalPortsLacking,
    HealthPortBlocked,
    /// One of a later release.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ControllerStatus {
    pub version: String,
    /// Whether it serves the agents.
    pub leading: bool,
    pub agents: usize,
    /// Of all three kinds.
    pub policies: usize,
    /// Those that have a status, by its phase.
    pub realized: usize,
    pub realizing: usize,
    pub pending: usize,
    pub failed: usize,
}

/// A Node that keeps a policy from being Realized.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lag {
    pub policy: PolicyRef,
    pub node: String,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FeatureGate {
    pub name: String,
    pub status: GateStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GateStatus {
    /// The gate is on, and so is any config key that its feature needs too.
    Enabled,
    Disabled,
    /// It may have either value, and changes nothing.
    NoEffect,
    /// Turning it on stops the program from starting.
    Unsupported,
}

/// A Node, as one agent's gossip has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub state: MemberState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MemberState {
    Alive,
    /// Its agent does not answer, and its kernel does.
    Silent,
    /// Silent for longer than its addresses last.
    Lapsed,
    Gone,
}

/// For a support bundle.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct File {
    pub name: String,
    pub text: String,
}
