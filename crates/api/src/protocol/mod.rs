//! The stream between an agent and the controller, and the names by which they find each other.
//!
//! Both sides work with the typed messages here, which are validated as they leave the wire.

pub mod client;
mod decode;
mod encode;
#[cfg(test)]
mod tests;

/// Generated from `proto/controller.proto`.
#[allow(clippy::all, clippy::restriction, unused_qualifications)]
pub mod wire {
    tonic::include_proto!("seine.v1");
}

use std::collections::BTreeMap;
use std::net::IpAddr;

use seine_model::DualStack;
use seine_model::policy::{Delta, PodId, PolicyId, View};

pub use decode::Malformed;

/// Raised whenever the controller can say something that an older agent would refuse.
pub const REVISION: u32 = 1;

/// Of one encoded message, each way. A snapshot takes about 30 bytes for each peer.
pub const MAX_BATCH_BYTES: usize = 256 << 20;
pub const MAX_AGENT_MESSAGE_BYTES: usize = 16 << 20;

/// The controller's Service, whose EndpointSlices agents watch. All these objects are in the
/// Namespace that Seine is installed in.
pub const SERVICE: &str = "seine";
/// The ConfigMap, and its key, with the PEM certificates that the controller's may be signed by.
pub const CA_CONFIG_MAP: &str = "seine-ca";
pub const CA_KEY: &str = "ca.crt";
/// The only ServiceAccount that may follow a Node.
pub const AGENT_ACCOUNT: &str = "seine-agent";
/// Of the token that an agent shows, which is therefore of no use against the API server.
pub const TOKEN_AUDIENCE: &str = "seine-controller";

/// The name in the controller's certificate, whichever address is dialled.
pub fn server_name(namespace: &str) -> String {
    format!("{SERVICE}.{namespace}.svc")
}

/// The addresses that an agent has given its Pods. It tells them before a Pod's containers start,
/// and the kubelet only after. No address means that the Pod's sandbox is gone.
pub type Attachments = BTreeMap<PodId, DualStack<IpAddr>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FromAgent {
    /// First, and once.
    Hello {
        node: String,
        revision: u32,
        /// All of them.
        attachments: Attachments,
    },
    /// Those that changed.
    Attachments(Attachments),
    Report(Report),
}

/// What is in the Node's kernel. The first of a stream is complete.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The Node has no policy but these.
    pub complete: bool,
    /// `None` for a policy whose rules are all out.
    pub policies: BTreeMap<PolicyId, Option<Realization>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Realization {
    pub generation: i64,
    /// `None` if all its rules are in, and its removed rules out.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Batch {
    Snapshot(View),
    Delta(Delta),
}
