//! When a replica may write its name in the Lease. It goes by its own monotonic clock alone, and
//! never by the times in the record, which another Node's clock wrote.

use std::time::{Duration, Instant};

/// How long a record must stand unchanged before another replica may take it.
pub const LEASE_DURATION: Duration = Duration::from_secs(8);
/// How long a write makes its author the leader, counted from before it was sent. The rest of the
/// Lease is the margin in which a leader that cannot renew stops.
pub const TENURE: Duration = Duration::from_secs(6);
pub const RENEWAL_INTERVAL: Duration = Duration::from_millis(1500);
/// Another release may ask for longer than ours, but no record shuts this replica out for good.
const LONGEST_DURATION: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub version: String,
    /// `None` once released.
    pub holder: Option<String>,
    pub duration: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Turn {
    /// When to write, if the record stays as it is.
    pub at: Instant,
    /// The replica that may be leading until then.
    pub rival: Option<String>,
}

pub struct Election {
    identity: String,
    /// Of the last record seen. `None` if there was no Lease.
    version: Option<String>,
    turn: Turn,
}

impl Election {
    pub fn new(identity: &str, now: Instant) -> Self {
        Self {
            identity: identity.to_owned(),
            version: None,
            turn: Turn {
                at: now,
                rival: None,
            },
        }
    }

    /// `now` is no earlier than the moment at which `record` was read.
    pub fn observe(&mut self, record: Option<Record>, now: Instant) -> &Turn {
        let version = record.as_ref().map(|record| record.version.clone());
        if version == self.version {
            return &self.turn;
        }
        self.version = version;
        let (rival, duration) = match record {
            Some(record) => (
                record.holder.filter(|holder| *holder != self.identity),
                record.duration.clamp(LEASE_DURATION, LONGEST_DURATION),
            ),
            // Deleting the Lease does not stop its holder, which may just have renewed it.
            None => (self.turn.rival.take(), LEASE_DURATION),
        };
        let at = if rival.is_some() { now + duration } else { now };
        self.turn = Turn { at, rival };
        &self.turn
    }

    /// A write that was sent after `sent` has made `version`.
    pub fn claimed(&mut self, version: Option<String>, sent: Instant) {
        self.version = version;
        self.turn = Turn {
            at: sent + RENEWAL_INTERVAL,
            rival: None,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn record(version: &str, holder: Option<&str>) -> Option<Record> {
        Some(Record {
            version: version.to_owned(),
            holder: holder.map(str::to_owned),
            duration: LEASE_DURATION,
        })
    }

    #[test]
    fn a_lease_that_is_absent_released_or_its_own_is_taken_at_once() {
        let now = Instant::now();
        for record in [None, record("1", None), record("1", Some("me"))] {
            let mut election = Election::new("me", now);
            let turn = election.observe(record, now);
            assert_eq!((turn.at, &turn.rival), (now, &None));
        }
    }

    #[test]
    fn a_rival_has_the_whole_duration_from_when_its_last_write_was_seen() {
        let start = Instant::now();
        let mut election = Election::new("me", start);
        let mut turn = |version, at| election.observe(record(version, Some("you")), at).at;
        assert_eq!(turn("1", start), start + LEASE_DURATION);
        assert_eq!(turn("1", start + SECOND), start + LEASE_DURATION);
        assert_eq!(turn("2", start + SECOND), start + SECOND + LEASE_DURATION);
    }

    #[test]
    fn a_deleted_lease_is_left_to_its_holder() {
        let start = Instant::now();
        let later = start + SECOND;
        let mut standby = Election::new("me", start);
        standby.observe(record("1", Some("you")), start);
        assert_eq!(standby.observe(None, later).at, later + LEASE_DURATION);
        let unchanged = standby.observe(None, later + SECOND);
        assert_eq!(unchanged.at, later + LEASE_DURATION);

        let mut leader = Election::new("you", start);
        leader.claimed(Some("1".to_owned()), start);
        assert_eq!(leader.observe(None, later).at, later);
    }

    #[test]
    fn seeing_its_own_write_does_not_make_the_leader_write_again() {
        let start = Instant::now();
        let mut election = Election::new("me", start);
        election.claimed(Some("1".to_owned()), start);
        let turn = election.observe(record("1", Some("me")), start);
        assert_eq!(turn.at, start + RENEWAL_INTERVAL);
    }

    #[test]
    fn a_records_duration_is_believed_within_limits() {
        let now = Instant::now();
        for (asked, waited) in [(0, 8), (15, 15), (u64::MAX, 60)] {
            let record = record("1", Some("you")).map(|record| Record {
                duration: Duration::from_secs(asked),
                ..record
            });
            let at = Election::new("me", now).observe(record, now).at;
            assert_eq!(at - now, Duration::from_secs(waited));
        }
    }
}
