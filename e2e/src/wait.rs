//! Waiting for a condition.

use std::time::Duration;

use anyhow::Result;

/// Generous, for busy machines.
const PATIENCE: Duration = Duration::from_secs(60);

/// Repeats `attempt` until it succeeds.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    within(PATIENCE, what, attempt)
}

/// For the cases where the limit is part of the promise.
pub fn within<T>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let attempt = || attempt().map_err(|error| format!("{error:#}"));
    Ok(seine_lab::wait_for(what, limit, attempt)?)
}
