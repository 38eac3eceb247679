//! Fixtures for the end-to-end tests, which are in `tests/e2e`, a file for each feature.
//!
//! Servers and clients are real sockets of the test process, made in the network namespaces of the
//! lab's Pods and hosts. Every address list has one entry for each of the lab's IP families, IPv4
//! first, so a loop over one covers both.
//!
//! Tests name their objects uniquely and leave them behind: the lab is thrown away. Policies,
//! Egresses and pools are the exception, and go through [`Objects`].

mod agent;
mod api;
mod arrivals;
mod caller;
mod cli;
mod client;
mod cluster;
mod controller;
mod entrance;
mod exposed;
mod grid;
mod harness;
mod log;
mod objects;
mod pod;
mod sandbox;
mod sentry;
mod server;
mod service;
mod setup;
mod stack;
mod store;
mod survey;
mod switch;
mod traffic;
mod wait;

pub mod matrix;
pub mod packet;
pub mod paths;
pub mod program;
pub mod sctp;

pub use agent::Agent;
pub use api::{Admission, Api};
pub use arrivals::Arrivals;
pub use caller::Caller;
pub use cli::{Ran, Running};
pub use client::{Connection, Flow, Greeting, Protocol, SILENCE, TIMEOUT};
pub use cluster::{AWAY, Cluster, HOME, unique};
pub use controller::Controllers;
pub use entrance::Entrance;
pub use exposed::{Exposed, Routed, with_port};
pub use grid::Grid;
pub use harness::{Added, Skip, Suite};
pub use log::container_log;
pub use objects::{Object, Objects};
pub use pod::PodSpec;
pub use sandbox::{CniError, Plugin, Sandbox};
pub use sentry::{Sentry, repeating};
pub use server::Server;
pub use service::{Endpoint, PORT, Service};
pub use setup::Setup;
pub use stack::Stack;
pub use survey::{Answer, Expected, Survey};
pub use switch::Switch;
pub use traffic::{keeping_what_is_open, without_loss, without_loss_on};
pub use wait::{eventually, within};
