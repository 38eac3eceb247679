//! The way to the API server: a client, and watches that yield compact projections.

mod beacon;
mod client;
mod event;
mod failover;
mod guarded;
mod name;
mod patience;
mod retry;
mod transport;
mod watch;

pub use beacon::Beacon;
pub use client::{ApiServers, connect};
pub use event::Warning;
pub use guarded::{Guarded, Unreadable};
pub use name::ObjectName;
pub use retry::Retry;
pub use transport::IDLE_CONNECTIONS;
pub use watch::{Change, Watch, watch, watch_in};
