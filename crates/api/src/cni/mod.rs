//! The CNI protocol: what a runtime says to `seine-cni`, and what `seine-cni` says to the agent.

mod attachment;
mod error;
mod invocation;
mod message;
mod port_mappings;
mod result;
mod version;

#[cfg(test)]
mod tests;

pub use attachment::{Attachment, ContainerId, PodIdentity};
pub use error::{Code, Error};
pub use invocation::{Action, Command, Invocation, MAX_CONFIG};
pub use message::{Address, Attached, MAX_MESSAGE, Reply, Request};
pub use result::AddResult;
pub use version::Version;

/// Where the agent listens, unless the network config has a `socket` key.
pub const SOCKET: &str = "/run/seine/cni.sock";
