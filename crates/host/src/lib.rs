//! The Node's own network stack: links, routes, sysctls and the firewall.
//!
//! [`Host`] writes, [`Observer`] reads, and [`Monitor`] says when to look again. [`Neighbours`]
//! speaks ARP and neighbour discovery for Egress IPs. Each works in the network namespace of the
//! thread that opened it, whichever thread uses it later.

mod ducts;
mod egress;
mod error;
mod ethtool;
mod firewall;
mod forwarding;
mod gateway;
mod host;
mod links;
mod mode;
mod monitor;
mod nat;
mod neighbours;
mod netlink;
mod netns;
mod observer;
mod own_addresses;
mod peers;
mod pod;
mod removal;
mod routes;
mod sysctl;
mod transport;
mod tunnel;

pub use egress::{FoundEgressIp, FoundLease};
pub use error::Error;
pub use firewall::MappingOwner;
pub use host::Host;
pub use monitor::{Drift, Monitor};
pub use nat::FoundMapping;
pub use neighbours::{Answer, Neighbours};
pub use observer::Observer;
pub use removal::{attached_pods, remove_everything};

/// The same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
