//! Why the lab could not do something.

use std::fmt::Display;
use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the lab needs root; run it with sudo")]
    NotRoot,
    #[error("no lab is running; start one with `seine-lab up`")]
    NotRunning,
    #[error("a lab is already running; use it, or remove it first with `seine-lab down`")]
    AlreadyRunning,
    #[error(
        "another seine-lab is starting, changing or removing the lab; try again when it is done"
    )]
    Busy,
    #[error("the lab needs {}; `seine-lab setup` installs what is missing", .0.join(", "))]
    Missing(Vec<String>),
    #[error("interrupted")]
    Interrupted,
    /// The request cannot be met as it stands.
    #[error("{0}")]
    Invalid(String),
    /// A program failed, or the cluster did not do what it should.
    #[error("{0}")]
    Failed(String),
    #[error("waited {limit:?} for {what}: {last}")]
    Timeout {
        what: String,
        limit: Duration,
        /// What the last attempt saw.
        last: String,
    },
}

pub(crate) trait Context<T> {
    /// Says what could not be done. `action` completes "could not ...".
    fn could_not(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn could_not(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Failed(format!("could not {action}: {cause}")))
    }
}
