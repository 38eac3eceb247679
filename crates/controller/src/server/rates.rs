//! Turns away an address that asks too often.

use std::net::IpAddr;
use std::time::Instant;

use hyper::header::RETRY_AFTER;
use hyper::{Response, StatusCode};
use seine_api::rate::RateLimit;
use tonic::body::Body;
use tonic::{Code, Status};

use super::routes::text;

pub struct Rates {
    /// Of all but agents' streams. An API server sends a review for each write of a policy.
    requests: RateLimit,
    /// Each costs the API server a review. Good ones are free, as many Nodes may share an address.
    bad_tokens: RateLimit,
}

impl Default for Rates {
    fn default() -> Self {
        Self {
            requests: RateLimit::new(2000, 4000),
            bad_tokens: RateLimit::new(100, 400),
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
        let reason = "too many requests from this address\n";
        let mut refusal = text(StatusCode::TOO_MANY_REQUESTS, reason);
        refusal.headers_mut().insert(RETRY_AFTER, 1.into());
        refusal
    }

    pub async fn stream(
        &self,
        from: IpAddr,
        answer: impl Future<Output = Response<Body>>,
    ) -> Response<Body> {
        if !self.bad_tokens.has_room(from, Instant::now()) {
            return Status::unavailable("too many bad tokens from this address").into_http();
        }
        let answer = answer.await;
        let code = Status::from_header_map(answer.headers()).map(|it| it.code());
        if matches!(code, Some(Code::Unauthenticated | Code::PermissionDenied)) {
            self.bad_tokens.count(from, Instant::now());
        }
        answer
    }
}
