//! Lets one operation at a time work on an attachment, while different attachments go on in parallel.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use seine_model::PodLink;

#[derive(Default)]
pub struct Claims {
    taken: Mutex<BTreeSet<PodLink>>,
    released: Condvar,
}

/// The right to change one link's record and row, until it is dropped.
pub struct Claim<'a> {
    claims: &'a Claims,
    link: PodLink,
}

impl Claims {
    /// `None` if another operation still has the link after `patience`.
    pub fn take(&self, link: PodLink, patience: Duration) -> Option<Claim<'_>> {
        let taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut taken, _) = self
            .released
            .wait_timeout_while(taken, patience, |taken| taken.contains(&link))
            .unwrap_or_else(PoisonError::into_inner);
        // Lazily: dropping a claim that was never granted would release the other operation's.
        taken.insert(link).then(|| Claim { claims: self, link })
    }
}

impl Claim<'_> {
    pub fn link(&self) -> PodLink {
        self.link
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let Claims { taken, released } = self.claims;
        let mut taken = taken.lock().unwrap_or_else(PoisonError::into_inner);
        taken.remove(&self.link);
        released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_holds_back_its_own_link_only_and_until_it_is_dropped() {
        let claims = Claims::default();
        let (one, other) = (PodLink::new([1; 5]), PodLink::new([2; 5]));
        let first = claims.take(one, Duration::ZERO).unwrap();
        assert!(claims.take(one, Duration::ZERO).is_none());
        assert!(claims.take(one, Duration::ZERO).is_none());
        assert!(claims.take(other, Duration::ZERO).is_some());
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| claims.take(one, Duration::from_secs(60)).is_some());
            drop(first);
            assert!(waiter.join().unwrap());
        });
    }
}
