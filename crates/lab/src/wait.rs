//! Waiting for a condition.

use std::fmt::Display;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How long the lab waits for any one thing. Generous, for busy machines.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// Repeats `attempt` until it succeeds. After `limit`, fails with `what` and the last error.
pub fn wait_for<T, E: Display>(
    what: &str,
    limit: Duration,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> Result<T> {
    let start = Instant::now();
    let mut pause = Duration::from_millis(10);
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(last) if start.elapsed() >= limit => {
                return Err(Error::Timeout {
                    what: what.into(),
                    limit,
                    last: last.to_string(),
                });
            }
            Err(_) => thread::sleep(pause),
        }
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

/// Waits until `condition` holds, for at most `limit`.
pub fn wait_until(what: &str, limit: Duration, mut condition: impl FnMut() -> bool) -> Result<()> {
    wait_for(what, limit, || {
        condition().then_some(()).ok_or("it did not happen")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_success_is_returned() {
        let mut results = [Err("no"), Ok(1), Ok(2)].into_iter();
        let value = wait_for("a value", PATIENCE, || results.next().unwrap());
        assert_eq!(value.unwrap(), 1);
    }

    #[test]
    fn a_timeout_names_the_condition_and_the_last_error() {
        let error = wait_for("a Pod", Duration::ZERO, || Err::<(), _>("Pending")).unwrap_err();
        assert_eq!(error.to_string(), "waited 0ns for a Pod: Pending");
    }
}
