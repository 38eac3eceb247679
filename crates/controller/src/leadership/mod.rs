//! Which replica serves agents and writes status.

mod election;
mod lease;

use std::future::pending;
use std::time::Instant;

use tokio::sync::watch;
use tokio::time::sleep_until;

pub(crate) use lease::Candidate;

/// One unbroken stretch of this process's leadership. Between two, another replica may have led.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term(u64);

#[derive(Clone, Copy, Debug, Default)]
struct Tenure {
    terms: u64,
    until: Option<Instant>,
}

impl Tenure {
    /// Called with the channel locked, so a term that anyone has seen lapse is never extended.
    fn term(&self) -> Option<Term> {
        let held = self.until.is_some_and(|until| Instant::now() < until);
        held.then_some(Term(self.terms))
    }
}

/// Grants this process its leadership.
#[derive(Debug, Default)]
pub struct Seat(watch::Sender<Tenure>);

impl Seat {
    pub fn leadership(&self) -> Leadership {
        Leadership(self.0.subscribe())
    }

    /// Extends the term, or starts another if it has lapsed.
    pub fn hold_until(&self, until: Instant) {
        self.0.send_modify(|tenure| {
            tenure.terms += u64::from(tenure.term().is_none());
            tenure.until = Some(until);
        });
    }

    pub fn vacate(&self) {
        self.0
            .send_if_modified(|tenure| tenure.until.take().is_some());
    }
}

#[derive(Clone, Debug)]
pub struct Leadership(watch::Receiver<Tenure>);

impl Leadership {
    /// It reads the clock, so it is right even in the first instant after the process was frozen.
    pub fn term(&self) -> Option<Term> {
        self.0.borrow().term()
    }

    /// Resolves with the term once that is not `known`.
    pub async fn change_from(&mut self, known: Option<Term>) -> Option<Term> {
        loop {
            let (term, until) = {
                let tenure = self.0.borrow_and_update();
                (tenure.term(), tenure.until)
            };
            if term != known {
                return term;
            }
            let lapse = async {
                match term.and(until) {
                    Some(until) => sleep_until(until.into()).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                Ok(()) = self.0.changed() => {}
                () = lapse => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn a_renewal_continues_the_term_only_if_it_comes_in_time() {
        let seat = Seat::default();
        let leadership = seat.leadership();
        assert_eq!(leadership.term(), None);
        seat.hold_until(Instant::now() + HOUR);
        let first = leadership.term().unwrap();
        seat.hold_until(Instant::now() + HOUR);
        assert_eq!(leadership.term(), Some(first));

        seat.hold_until(Instant::now());
        assert_eq!(leadership.term(), None);
        seat.hold_until(Instant::now() + HOUR);
        assert_ne!(leadership.term().unwrap(), first);
    }

    #[tokio::test]
    async fn a_term_lapses_without_a_word_from_the_seat() {
        let seat = Seat::default();
        let mut leadership = seat.leadership();
        seat.hold_until(Instant::now() + HOUR);
        let term = leadership.term();
        seat.hold_until(Instant::now() + Duration::from_millis(5));
        assert_eq!(leadership.change_from(term).await, None);
    }
}
