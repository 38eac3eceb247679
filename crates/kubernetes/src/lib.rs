//! The way to the API server: a client, and watches that yield compact projections.

mod client;
mod name;
mod watch;

pub use client::connect;
pub use name::ObjectName;
pub use watch::{Change, watch};
