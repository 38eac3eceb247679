//! Where the time of a recovery goes.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use crate::Result;

/// A shorter one needs no explaining.
const NOTABLE: Duration = Duration::from_secs(3);

pub struct Delays {
    since: Instant,
    by_reason: BTreeMap<String, Duration>,
}

impl Delays {
    pub fn new() -> Self {
        Self {
            since: Instant::now(),
            by_reason: BTreeMap::new(),
        }
    }

    /// With the time since the last call.
    pub fn charge(&mut self, reason: String) {
        let since = mem::replace(&mut self.since, Instant::now());
        *self.by_reason.entry(reason).or_default() += since.elapsed();
    }

    pub fn note(&mut self, attempt: Result<()>) -> Result<()> {
        attempt.inspect_err(|error| self.charge(error.to_string()))
    }

    pub fn longest(self) -> Option<String> {
        let (reason, time) = self.by_reason.into_iter().max_by_key(|(_, time)| *time)?;
        (time >= NOTABLE).then(|| format!("for {time:.1?}, {reason}"))
    }
}
