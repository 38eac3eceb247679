//! Turns away an address that asks too often.

use std::net::IpAddr;
use std::time::Instant;

use http_body_util::Full;
use hyper::Response;
use hyper::body::Bytes;
use seine_api::rate::{RateLimit, refusal};
use tonic::Status;
use tonic::body::Body;

pub struct Rates {
    /// Of all but agents' streams. An API server sends a review for each write of a policy.
    requests: RateLimit,
    /// Each may cost the API server a token review. Accepted ones are free, as many Nodes may share
    /// an address.
    failed_streams: RateLimit,
}

/// Counts when it is dropped, so also if the caller hangs up before the answer.
struct Attempt<'a> {
    limit: &'a RateLimit,
    from: IpAddr,
    is_accepted: bool,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if !self.is_accepted {
            self.limit.count(self.from, Instant::now());
        }
    }
}

impl Default for Rates {
    fn default() -> Self {
        Self {
            requests: RateLimit::new(2000, 4000),
            failed_streams: RateLimit::new(100, 400),
        }
    }
}

impl Rates {
    pub async fn request(
        &self,
        from: IpAddr,
        answer: impl Future<Output = Response<Body>>,
    ) -> Response<Body> {
        if self.requests.admits(from, Instant::now()) {
            return answer.await;
        }
        refusal().map(|text| Body::new(Full::<Bytes>::from(text)))
    }

    pub async fn stream(
        &self,
        from: IpAddr,
        answer: impl Future<Output = Response<Body>>,
    ) -> Response<Body> {
        let limit = &self.failed_streams;
        if !limit.has_room(from, Instant::now()) {
            return Status::unavailable("too many failed attempts from this address").into_http();
        }
        let mut attempt = Attempt {
            limit,
            from,
            is_accepted: false,
        };
        let answer = answer.await;
        attempt.is_accepted = is_accepted(&answer);
        answer
    }
}

/// A refusal has its status in the headers, and an accepted stream in the trailers.
pub fn is_accepted(stream: &Response<Body>) -> bool {
    !stream.headers().contains_key(Status::GRPC_STATUS)
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};
    use std::net::Ipv4Addr;

    use futures::FutureExt;
    use hyper::header::RETRY_AFTER;

    use super::*;

    const ONE: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 11));
    const OTHER: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 12));
    /// Far more than time can earn back meanwhile.
    const TRIES: usize = 1_000_000;

    fn accepted() -> impl Future<Output = Response<Body>> {
        ready(Response::new(Body::empty()))
    }

    #[test]
    fn an_address_that_sends_too_many_requests_is_told_to_wait_and_no_other() {
        let rates = Rates::default();
        let ask = |from| rates.request(from, accepted()).now_or_never().unwrap();
        let mut answers = (0..TRIES).map(|_| ask(ONE)).enumerate();
        let (before, refusal) = answers.find(|(_, it)| it.status() == 429).unwrap();
        assert!(before >= 4000, "{before}");
        assert_eq!(refusal.headers()[RETRY_AFTER], "1");
        assert_eq!(ask(OTHER).status(), 200);
    }

    #[test]
    fn streams_that_are_abandoned_count_and_those_that_are_accepted_do_not() {
        let rates = Rates::default();
        let opens = |from| is_accepted(&rates.stream(from, accepted()).now_or_never().unwrap());
        assert!((0..2000).all(|_| opens(ONE)));
        let mut answers = (0..TRIES).map(|_| rates.stream(ONE, pending()).now_or_never());
        assert!(answers.any(|it| it.is_some_and(|it| !is_accepted(&it))));
        assert!(opens(OTHER));
    }
}
