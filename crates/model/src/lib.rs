//! Validated plain types, a Node's desired state, and the record of which rows the kernel lacks.
//!
//! Nothing here does I/O or knows Kubernetes. Only [`wiring`] knows of Linux: it has the names and
//! marks on which the host and the datapaths must agree.

mod address;
mod alias;
mod backoff;
mod egress;
mod link;
mod node;
mod pod;
mod reconciler;
mod service;
mod state;

pub mod numeric;
pub mod policy;
pub mod wiring;

pub use address::{DualStack, Family, InvalidPodCidr, PodCidr};
pub use alias::Alias;
pub use backoff::doubling;
pub use egress::{EgressIp, EgressMark, EgressMode, Exit, InvalidEgressMark, Tenure};
pub use link::{InterfaceName, InvalidInterfaceName, InvalidMtu, MacAddr, Mtu};
pub use node::{Masquerade, NodeNetwork, Peer, Transport, TransportSelector, Tunnel, TunnelKind};
pub use pod::{HostPort, Pod, PodLink, PodPort, Sandbox};
pub use reconciler::{Outcome, Progress, Reconciler, Writers};
pub use service::{
    Affinity, Endpoints, External, Frontend, InvalidAffinity, Outside, Protocol, Service, WhenEmpty,
};
pub use state::{DesiredState, Failure, Kind, RowKey, Update, WriteError, Writer};
