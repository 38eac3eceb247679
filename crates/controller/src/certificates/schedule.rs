//! When a CA gets a successor, when that starts to sign, and when the old one is dropped.
//!
//! In parts of a CA's life: the successor is published at 1/2 and signs from 3/4, and the CA goes
//! at 1. So clients have a quarter to learn of the successor, and clocks may differ by as much.

use std::time::{Duration, SystemTime};

/// A certificate is valid from this long before it is made, for clients whose clocks are behind.
pub const BACKDATE: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub created: SystemTime,
    pub expires: SystemTime,
}

impl Validity {
    pub fn holds_at(self, now: SystemTime) -> bool {
        self.created <= now + BACKDATE && now < self.expires
    }

    fn left_at(self, time: SystemTime) -> Duration {
        self.expires.duration_since(time).unwrap_or_default()
    }
}

/// The CAs that it is asked about are at most two, the older first.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub lifetime: Duration,
}

impl Schedule {
    /// Drops the CAs whose time is up, and says whether to add a new one.
    pub fn advance<A: AsRef<Validity>>(self, authorities: &mut Vec<A>, now: SystemTime) -> bool {
        authorities.retain(|authority| authority.as_ref().holds_at(now));
        if let [_, new] = authorities.as_slice()
            && now >= self.midlife(*new.as_ref())
        {
            authorities.remove(0);
        }
        match authorities.as_slice() {
            [] => true,
            [only] => now >= self.midlife(*only.as_ref()),
            _ => false,
        }
    }

    pub fn signer<A: AsRef<Validity>>(self, authorities: &[A], now: SystemTime) -> Option<&A> {
        match authorities {
            [old, new] if now < self.handover(*old.as_ref(), *new.as_ref()) => Some(old),
            _ => authorities.last(),
        }
    }

    /// The next time after `now` at which one of the answers above changes.
    pub fn next_change<A: AsRef<Validity>>(
        self,
        authorities: &[A],
        now: SystemTime,
    ) -> Option<SystemTime> {
        let (old, new) = (
            *authorities.first()?.as_ref(),
            *authorities.last()?.as_ref(),
        );
        let handover = (authorities.len() > 1).then(|| self.handover(old, new));
        let times = [old.expires, new.expires, self.midlife(new)];
        let times = times.into_iter().chain(handover);
        times.filter(|time| *time > now).min()
    }

    /// A CA that was made under a longer `lifetime` is renewed as if it had this one.
    fn midlife(self, authority: Validity) -> SystemTime {
        authority.created + authority.left_at(authority.created).min(self.lifetime) / 2
    }

    /// Halfway through the time in which both are published, which is short if `new` came late.
    fn handover(self, old: Validity, new: Validity) -> SystemTime {
        let end = old.expires.min(self.midlife(new));
        new.created + end.duration_since(new.created).unwrap_or_default() / 2
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    impl AsRef<Self> for Validity {
        fn as_ref(&self) -> &Self {
            self
        }
    }

    fn at(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000 + second)
    }

    fn schedule(seconds: u64) -> Schedule {
        let lifetime = Duration::from_secs(seconds);
        Schedule { lifetime }
    }

    fn made(second: u64, lifetime: u64) -> Validity {
        Validity {
            created: at(second),
            expires: at(second + lifetime),
        }
    }

    /// One replica's pass. Returns the signer.
    fn pass(schedule: Schedule, authorities: &mut Vec<Validity>, now: SystemTime) -> Validity {
        if schedule.advance(authorities, now) {
            authorities.push(Validity {
                created: now,
                expires: now + schedule.lifetime,
            });
        }
        *schedule.signer(authorities, now).unwrap()
    }

    /// Wakes only when told to. Each line has the time, and when the signer and all CAs were made.
    fn history(lifetime: u64, mut all: Vec<Validity>, from: u64) -> Vec<(u64, u64, Vec<u64>)> {
        let second = |time: SystemTime| time.duration_since(at(0)).unwrap().as_secs();
        let mut now = at(from);
        let line = |_| {
            let signer = pass(schedule(lifetime), &mut all, now);
            let published = all.iter().map(|ca| second(ca.created)).collect();
            let line = (second(now), second(signer.created), published);
            now = schedule(lifetime).next_change(&all, now).unwrap();
            line
        };
        (0..4).map(line).collect()
    }

    #[test]
    fn a_successor_is_published_then_signs_and_then_the_old_ca_goes() {
        assert_eq!(
            history(20, vec![], 0),
            [
                (0, 0, vec![0]),
                (10, 0, vec![0, 10]),
                (15, 10, vec![0, 10]),
                (20, 10, vec![10, 20]),
            ]
        );
    }

    #[test]
    fn a_late_successor_signs_before_the_old_ca_expires() {
        assert_eq!(
            history(100, vec![made(0, 100)], 90)[..3],
            [
                (90, 0, vec![0, 90]),
                (95, 90, vec![0, 90]),
                (100, 90, vec![90])
            ]
        );
    }

    #[test]
    fn a_shorter_lifetime_replaces_a_long_lived_ca_with_an_overlap() {
        assert_eq!(
            history(20, vec![made(0, 1_000_000)], 500)[..3],
            [
                (500, 0, vec![0, 500]),
                (505, 500, vec![0, 500]),
                (510, 500, vec![500, 510]),
            ]
        );
    }

    #[test]
    fn a_ca_that_has_expired_or_is_not_valid_yet_is_replaced_at_once() {
        for unusable in [made(0, 20), made(100_000, 20)] {
            assert_eq!(history(20, vec![unusable], 50)[0], (50, 50, vec![50]));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        /// Two replicas share the Secret, and a client sees it `lag` seconds late. The lifetime
        /// is changed on the way.
        #[test]
        fn a_lagging_client_trusts_both_replicas_whatever_their_clocks_say(
            lifetimes in [100..200_u64, 100..200],
            skews in [0..8_u64, 0..8, 0..8],
            lag in 0..8_usize,
        ) {
            let mut secret = Vec::new();
            let mut published = Vec::new();
            for second in 0..900 {
                let schedule = schedule(lifetimes[usize::from(second > 400)]);
                let signers = [0, 1].map(|replica| pass(schedule, &mut secret, at(second + skews[replica])));
                published.push(secret.clone());
                prop_assert!(secret.len() <= 2);
                let trusted = &published[published.len().saturating_sub(1 + lag)];
                for signer in signers {
                    prop_assert!(trusted.contains(&signer) && secret.contains(&signer), "at {second}");
                    prop_assert!(signer.holds_at(at(second + skews[2])), "at {second}");
                }
            }
            prop_assert!(secret[0].created > at(600));
        }
    }
}
