//! A real Kubernetes cluster on one machine, with a tour, benchmarks and faults.
//!
//! Each host is a set of Linux namespaces on a bridge that nothing links to the machine's own
//! network. A lab outlives the process that started it, until [`Lab::stop`]. One runs at a time,
//! and it needs root.
//!
//! ```no_run
//! use std::net::{TcpListener, TcpStream};
//! use seine_lab::{Host, Lab, Node, Options};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let lab = Lab::start(&Options { nodes: 2, ..Options::default() })?;
//! let outside = (lab.addresses(Host::Outside)?[0], 8080);
//!
//! // A socket stays in the namespace where it was made.
//! let _server = lab.namespace(Host::Outside)?.run(|| TcpListener::bind(outside))??;
//! lab.namespace(Node(1))?.run(|| TcpStream::connect(outside))??;
//! Lab::stop()?;
//! # Ok(())
//! # }
//! ```

mod api;
mod cgroup;
mod chart;
mod component;
mod control_plane;
mod controller;
mod echo;
mod egress;
mod error;
mod files;
mod interrupt;
mod kubectl;
mod lab;
mod machine;
mod namespace;
mod node;
mod options;
mod pki;
mod plan;
mod process;
mod reference;
mod second_api_server;
mod site;
mod start;
mod tools;
mod underlay;
mod usage;
mod wait;
mod workload;

pub mod bench;
pub mod chaos;
pub mod image;
#[doc(hidden)]
pub mod init;
pub mod tour;

pub use controller::Controller;
pub use error::{Error, Result};
pub use kubectl::Kubectl;
pub use lab::Lab;
pub use namespace::Namespace;
pub use options::{Datapath, IpFamily, KubeProxy, Network, Options};
pub use plan::{Host, Node, Target};
pub use second_api_server::SecondApiServer;
pub use tools::{command as tool, own_binary, setup};
pub use wait::{wait_for, wait_until};
