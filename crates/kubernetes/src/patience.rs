//! Waits for as long as a busy API server asks, and sends the request again.
//!
//! API Priority and Fairness refuses in plain text, with the pause in a header that no caller would
//! see. It has not acted on such a request, so a write may be repeated too.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, RETRY_AFTER};
use hyper::{Request, Response, StatusCode};
use kube::client::Body;
use seine_model::WriteError;
use tower::{BoxError, Service, ServiceExt};

use crate::Retry;

/// Of those that the server asks for. Changes wait this long.
pub const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// The caller then gets the refusal.
const REPEATS: usize = 3;

#[derive(Debug, thiserror::Error)]
#[error("the API server answers 429 Too Many Requests")]
struct Busy;

#[derive(Clone, Default)]
pub struct Patience(Arc<Mutex<Retry>>);

impl Patience {
    pub async fn send<S, B>(self, to: S, request: Request<Body>) -> Result<Response<B>, BoxError>
    where
        S: Service<Request<Bytes>, Response = Response<B>, Error = BoxError> + Clone,
    {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let request = || Request::from_parts(head.clone(), body.clone());
        for _ in 0..REPEATS {
            let answer = to.clone().oneshot(request()).await?;
            let Some(pause) = asked_pause(&answer) else {
                return Ok(answer);
            };
            drop(answer);
            self.report();
            // It varies, so that Nodes do not return in step.
            tokio::time::sleep(pause.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
        }
        to.oneshot(request()).await
    }

    /// A caller with a time limit would know only that no answer came.
    fn report(&self) {
        let error = WriteError::from(Busy);
        if self.0.lock().is_ok_and(|mut retry| retry.is_news(&error)) {
            tracing::warn!(%error, "requests are held back; see the cluster's FlowSchemas");
        }
    }
}

/// A refusal in JSON is a Status, which has the pause for its reader.
fn asked_pause<B>(answer: &Response<B>) -> Option<Duration> {
    let header = |name| answer.headers().get(name)?.to_str().ok();
    let is_status = header(CONTENT_TYPE).is_some_and(|it| it.contains("json"));
    let seconds = header(RETRY_AFTER)?.trim().parse().ok()?;
    (answer.status() == StatusCode::TOO_MANY_REQUESTS && !is_status)
        .then(|| Duration::from_secs(seconds).min(LONGEST_WAIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_429_with_a_number_of_seconds_is_waited_for() {
        let pause = |status: u16, kind: &str, after: &str| {
            let answer = Response::builder().status(status);
            let answer = answer.header(CONTENT_TYPE, kind).header(RETRY_AFTER, after);
            asked_pause(&answer.body(()).unwrap()).map(|it| it.as_secs())
        };
        assert_eq!(pause(429, "text/plain", "4"), Some(4));
        assert_eq!(pause(429, "text/plain", "18446744073709551615"), Some(10));
        assert_eq!(pause(429, "text/plain", "soon"), None);
        assert_eq!(pause(429, "application/json", "4"), None);
        assert_eq!(pause(504, "text/plain", "4"), None);
    }
}
