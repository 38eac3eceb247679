//! What an agent has installed, and what its datapath sees.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::jiff::Timestamp;
use seine_model::policy::{Action, Direction};
use seine_model::{PodLink, Protocol};
use serde::{Deserialize, Serialize};

use super::{ActionName, DirectionName, Name, PolicyRef};

/// A policy that applies to a Pod of the Node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkPolicy {
    #[serde(flatten)]
    pub name: PolicyRef,
    pub generation: i64,
    /// Ingress and then egress, each in the order in which they are tried.
    pub rules: Vec<PolicyRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyRule {
    #[serde(flatten)]
    pub rule: RuleName,
    pub connections: u64,
    pub packets: u64,
    pub bytes: u64,
}

/// Tells a rule from its policy's others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleName {
    #[serde(with = "DirectionName")]
    pub direction: Direction,
    /// `None` in a Kubernetes policy.
    pub name: Option<String>,
    /// The place of a Kubernetes policy's rule among those of its direction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index: Option<u32>,
    /// Whether it is the Drop of all else that a Kubernetes policy implies.
    pub isolation: bool,
    #[serde(with = "ActionName")]
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleRef {
    pub policy: PolicyRef,
    #[serde(flatten)]
    pub rule: RuleName,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Group {
    /// A digest of what it selects.
    pub name: String,
    /// Pods that rules apply to, or the addresses, blocks and ports of peers.
    pub members: Vec<String>,
    pub policies: Vec<PolicyRef>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodInterface {
    /// `None` if the container runtime named none.
    pub pod: Option<Name>,
    pub interface: PodLink,
    pub addresses: Vec<IpAddr>,
    pub mac: String,
    /// It gets no new connection, because its policies are not known.
    pub isolated: bool,
}

/// One address and port of a Service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePort {
    pub service: Name,
    #[serde(rename = "type")]
    pub exposure: Exposure,
    /// A NodePort has the unspecified address.
    pub address: SocketAddr,
    pub protocol: Protocol,
    /// Those that the Node and its Pods get.
    pub endpoints: Vec<SocketAddr>,
    /// Those that other clients get, under `externalTrafficPolicy: Local`.
    pub local_endpoints: Option<Vec<SocketAddr>>,
    pub affinity_seconds: Option<u32>,
    /// Why it is not in the kernel, if it is not.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Exposure {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    LoadBalancer,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    NodePort,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EgressIp {
    pub address: IpAddr,
    /// By this Node.
    pub held: bool,
    pub problem: Option<String>,
    /// This Node's Pods that leave from it.
    pub pods: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    /// The port is zero in a protocol that has none.
    pub address: SocketAddr,
    pub pod: Option<Name>,
}

/// Who sent a connection's first packet, and to whom.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Parties {
    /// The number in the IP header.
    pub protocol: u8,
    pub source: End,
    /// After Service translation.
    pub destination: End,
    /// Where it differs from the destination.
    pub dialled: Option<SocketAddr>,
    pub service: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    #[serde(flatten)]
    pub parties: Parties,
    /// Where the datapath has translated the source.
    pub seen_as: Option<SocketAddr>,
    pub state: ConnectionState,
    pub expires_in_seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ConnectionState {
    Opening,
    Established,
    Closed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FlowLine {
    Flow(String),
    Group(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Watched {
    /// The datapath reports. Sent first and then every few seconds, with how many packets it has
    /// left out since the last.
    Live {
        missed: u64,
    },
    Packet(Box<Packet>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Packet {
    pub time: Timestamp,
    pub verdict: Verdict,
    /// As in `seine_drops_total`.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub parties: Parties,
    /// Those that decided, on this Node.
    pub rules: Vec<RuleRef>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Verdict {
    Allowed,
    Dropped,
    /// Answered with a reset or an ICMP error.
    Rejected,
}
