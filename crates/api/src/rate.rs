//! How often one address may ask. No I/O.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hyper::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};

/// Further ones are not counted, so that a crowd of addresses cannot shut a new one out.
const MOST_ADDRESSES: usize = 16_384;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct RateLimit {
    /// The time that one request takes to be earned back.
    cost: Duration,
    credit: Duration,
    debts: Mutex<Debts>,
}

#[derive(Default)]
struct Debts {
    paid_at: HashMap<IpAddr, Instant>,
    swept: Option<Instant>,
}

impl RateLimit {
    /// `burst` is what an address that has been quiet may send at once.
    pub fn new(per_second: u32, burst: u32) -> Self {
        let cost = Duration::from_secs(1) / per_second.max(1);
        Self {
            cost,
            credit: cost * burst.saturating_sub(1),
            debts: Mutex::default(),
        }
    }

    /// Counts the request, unless it is over the limit.
    pub fn admits(&self, address: IpAddr, now: Instant) -> bool {
        let has_room = self.has_room(address, now);
        if has_room {
            self.count(address, now);
        }
        has_room
    }

    pub fn has_room(&self, address: IpAddr, now: Instant) -> bool {
        let paid_at = self.debts().paid_at.get(&address).copied();
        paid_at.is_none_or(|at| at <= now + self.credit)
    }

    pub fn count(&self, address: IpAddr, now: Instant) {
        let mut debts = self.debts();
        if debts.swept.is_none_or(|at| at + SWEEP_INTERVAL <= now) {
            debts.paid_at.retain(|_, at| *at > now);
            debts.swept = Some(now);
        }
        if debts.paid_at.len() < MOST_ADDRESSES || debts.paid_at.contains_key(&address) {
            let at = debts.paid_at.entry(address).or_insert(now);
            *at = now.max(*at) + self.cost;
        }
    }

    fn debts(&self) -> MutexGuard<'_, Debts> {
        self.debts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The answer to a request that is over the limit.
pub fn refusal() -> Response<&'static str> {
    let mut answer = Response::new("too many requests from this address\n");
    *answer.status_mut() = StatusCode::TOO_MANY_REQUESTS;
    let headers = answer.headers_mut();
    headers.insert(
        CONTENT_TYPE,
        HeaderValue::from_static("text/plain; charset=utf-8"),
    );
    headers.insert(RETRY_AFTER, 1.into());
    answer
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    fn address(number: usize) -> IpAddr {
        Ipv6Addr::from_bits(number as u128).into()
    }

    #[test]
    fn each_address_gets_its_burst_and_then_its_rate() {
        let (limit, start) = (RateLimit::new(10, 30), Instant::now());
        let admitted = |number, second| {
            let now = start + Duration::from_secs(second);
            let asked = (0..100).filter(|_| limit.admits(address(number), now));
            asked.count()
        };
        let turns = [(1, 0), (1, 0), (2, 0), (1, 1), (1, 3), (1, 60)];
        let counts = turns.map(|(number, second)| admitted(number, second));
        assert_eq!(counts, [30, 0, 30, 10, 20, 30]);
    }

    #[test]
    fn a_crowd_of_addresses_takes_bounded_memory_and_is_forgotten() {
        let (limit, start) = (RateLimit::new(1, 1), Instant::now());
        assert!((0..2 * MOST_ADDRESSES).all(|it| limit.admits(address(it), start)));
        assert!(!limit.admits(address(0), start));
        assert_eq!(limit.debts().paid_at.len(), MOST_ADDRESSES);
        assert!(limit.admits(address(0), start + SWEEP_INTERVAL));
        assert_eq!(limit.debts().paid_at.len(), 1);
    }
}
