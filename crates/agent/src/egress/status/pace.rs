//! When to write one Egress's status. No I/O.

use std::time::{Duration, Instant};

use seine_kubernetes::Retry;
use seine_model::WriteError;

use super::verdict::Verdict;

/// Bad news waits this long, for the controller to allocate or for a holder to speak up.
const GRACE: Duration = Duration::from_secs(2);
/// Two Nodes that both hold an address overwrite each other. Each waits twice as long every time.
const FIRST_TRUCE: Duration = Duration::from_secs(1);
const LONGEST_TRUCE: Duration = Duration::from_mins(1);

#[derive(Debug)]
pub enum Outcome {
    Written,
    /// The object has changed or gone, which the watch will show.
    Outdated,
    Failed(WriteError),
}

#[derive(Default)]
pub struct Pace {
    verdict: Option<Verdict>,
    differs_since: Option<Instant>,
    /// When this verdict was last written, and how often in a row.
    written: Option<(Instant, u32)>,
    /// The object's version that the last attempt was for, unless that is worth another.
    tried: Option<Box<str>>,
    in_flight: bool,
    retry: Retry,
    retry_at: Option<Instant>,
}

impl Pace {
    /// When to write `verdict` over this version of the object, if at all.
    pub fn due(
        &mut self,
        verdict: Option<&Verdict>,
        differs: bool,
        version: &str,
        now: Instant,
    ) -> Option<Instant> {
        if self.verdict.as_ref() != verdict {
            self.verdict = verdict.cloned();
            (self.differs_since, self.written) = (None, None);
        }
        let Some(verdict) = verdict.filter(|_| differs) else {
            self.differs_since = None;
            return None;
        };
        let since = *self.differs_since.get_or_insert(now);
        // A status that stood for this long was not fought over.
        self.written
            .take_if(|(at, times)| since > *at + 2 * truce(*times));
        if self.in_flight || self.tried.as_deref() == Some(version) {
            return None;
        }
        let patience = match verdict {
            Verdict::Assigned(_) => since,
            _ => since + GRACE,
        };
        let truce = self.written.map(|(at, times)| at + truce(times));
        [Some(patience), truce, self.retry_at].into_iter().max()?
    }

    pub fn end_truce(&mut self) {
        self.written = None;
    }

    pub fn begin(&mut self, version: &str) {
        self.in_flight = true;
        self.tried = Some(version.into());
    }

    /// Returns an error that is worth logging.
    pub fn end(&mut self, outcome: Outcome, now: Instant) -> Option<WriteError> {
        self.in_flight = false;
        match outcome {
            Outcome::Written => {
                let times = self.written.map_or(1, |(_, times)| times.saturating_add(1));
                self.written = Some((now, times));
                self.retry.succeeded();
            }
            Outcome::Outdated => {}
            Outcome::Failed(error) => {
                self.tried = None;
                let news = self.retry.is_news(&error);
                self.retry_at = Some(now + self.retry.pause());
                return news.then_some(error);
            }
        }
        None
    }
}

/// After that many writes in a row.
fn truce(times: u32) -> Duration {
    let factor = 2_u32.saturating_pow(times - 1);
    FIRST_TRUCE.saturating_mul(factor).min(LONGEST_TRUCE)
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::net::Ipv4Addr;

    use super::*;

    const HERE: Verdict = Verdict::Assigned(std::net::IpAddr::V4(Ipv4Addr::new(198, 18, 9, 1)));

    /// Writes as soon as that is due, and returns the seconds until then.
    fn overwrite(pace: &mut Pace, now: &mut Instant, version: u32) -> u64 {
        let (version, start) = (version.to_string(), *now);
        *now = start.max(pace.due(Some(&HERE), true, &version, start).unwrap());
        pace.begin(&version);
        pace.end(Outcome::Written, *now);
        pace.due(Some(&HERE), false, &version, *now);
        (*now - start).as_secs()
    }

    #[test]
    fn a_status_that_keeps_being_overwritten_is_repaired_ever_more_slowly() {
        let (pace, now) = (&mut Pace::default(), &mut Instant::now());
        let waits = Vec::from_iter((0..9).map(|version| overwrite(pace, now, version)));
        assert_eq!(waits, [0, 1, 2, 4, 8, 16, 32, 60, 60]);
        *now += 3 * LONGEST_TRUCE;
        assert_eq!([9, 10].map(|it| overwrite(pace, now, it)), [0, 1]);
        // An address that went away and came back is news, and no quarrel.
        pace.due(None, false, "11", *now);
        assert_eq!(overwrite(pace, now, 11), 0);
    }

    #[test]
    fn a_holder_that_keeps_coming_back_repairs_its_status_at_once() {
        let (pace, now) = (&mut Pace::default(), &mut Instant::now());
        for version in 0..9 {
            assert_eq!(overwrite(pace, now, version), 0);
            match version % 2 {
                0 => *now += 3 * FIRST_TRUCE,
                _ => pace.end_truce(),
            }
        }
    }

    #[test]
    fn bad_news_must_last() {
        let (mut pace, start, bad) = (Pace::default(), Instant::now(), Some(&Verdict::Unallocated));
        let soon = start + Duration::from_secs(1);
        assert_eq!(pace.due(bad, true, "1", start), Some(start + GRACE));
        assert_eq!(pace.due(bad, true, "1", soon), Some(start + GRACE));
        assert_eq!(pace.due(None, false, "1", soon), None);
        assert_eq!(pace.due(bad, true, "1", soon), Some(soon + GRACE));
    }

    #[test]
    fn a_version_is_tried_again_only_after_a_failure() {
        let (mut pace, now) = (Pace::default(), Instant::now());
        let due = |pace: &mut Pace, version| pace.due(Some(&HERE), true, version, now);
        pace.begin("1");
        assert_eq!(due(&mut pace, "2"), None);
        pace.end(Outcome::Outdated, now);
        assert_eq!(due(&mut pace, "1"), None);
        assert_eq!(due(&mut pace, "2"), Some(now));
        pace.begin("2");
        let failure = Outcome::Failed(io::Error::other("refused").into());
        assert!(pace.end(failure, now).is_some());
        assert!(due(&mut pace, "2") > Some(now));
    }
}
