//! Paces the attempts at something that fails, and keeps their errors from filling the log.

use std::time::{Duration, Instant};

use seine_model::{WriteError, doubling};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Short, because changes wait this long after the API server is back.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// A watch that recovers says nothing until an object changes. So this long without a failure
/// counts as a success.
const RECOVERY: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Retry {
    failures: u32,
    last_failure: Option<Instant>,
    last_error: Option<WriteError>,
}

impl Retry {
    pub fn succeeded(&mut self) {
        *self = Self::default();
    }

    /// Whether this differs from the last error since a success, and so is worth logging.
    pub fn is_news(&mut self, error: &WriteError) -> bool {
        self.note_failure();
        self.last_error.replace(error.clone()).as_ref() != Some(error)
    }

    /// Counts a failure, and says how long to wait. It varies, so that Nodes do not retry in step.
    pub fn pause(&mut self) -> Duration {
        self.note_failure();
        let longest = doubling(FIRST_PAUSE, LONGEST_PAUSE, self.failures);
        self.failures = self.failures.saturating_add(1);
        longest.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    fn note_failure(&mut self) {
        if self.last_failure.is_some_and(|at| at.elapsed() > RECOVERY) {
            self.succeeded();
        }
        self.last_failure = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn pauses_grow_to_a_few_seconds_and_start_over_after_a_success() {
        let mut retry = Retry::default();
        let pauses: Vec<_> = (0..100).map(|_| retry.pause()).collect();
        assert!(pauses.iter().all(|pause| *pause <= LONGEST_PAUSE));
        assert!(pauses[99] >= LONGEST_PAUSE / 2);
        retry.succeeded();
        assert!(retry.pause() <= FIRST_PAUSE);
    }

    #[test]
    fn an_error_is_news_once() {
        let [refused, denied] = ["refused", "denied"].map(|text| io::Error::other(text).into());
        let mut retry = Retry::default();
        let news = [&refused, &refused, &denied].map(|error| retry.is_news(error));
        assert_eq!(news, [true, false, true]);
        retry.succeeded();
        assert!(retry.is_news(&denied));
    }
}
