//! The host against the real kernel, in private network namespaces. Needs root.
#![allow(clippy::unwrap_used)]

mod egress;
mod firewall;
mod fixture;
mod marks;
mod monitor;
mod nat;
mod neighbours;
mod node;
mod peers;
mod pods;
mod transport;
