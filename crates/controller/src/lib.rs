//! The controller.

mod error;

use seine_api::config::ControllerConfig;

pub use crate::error::Error;

#[derive(Clone, Debug)]
pub struct Options {
    pub config: ControllerConfig,
    /// The one that Seine is installed in.
    pub namespace: String,
    /// Its Pod's name, under which it holds the Lease.
    pub identity: String,
}

/// Runs until SIGTERM or SIGINT.
pub fn run(_options: &Options) -> Result<(), Error> {
    Err(Error::Stopped("main"))
}
