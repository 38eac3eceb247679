//! What the port answers. Only the agents' stream tells anything about the cluster.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use seine_api::protocol::wire::controller_server::{ControllerServer, SERVICE_NAME};
use seine_api::shares::{Claim, Shares};
use tokio::time::timeout;
use tonic::body::Body;
use tower::ServiceExt;

use super::Trust;
use super::rates::{Rates, is_accepted};
use crate::admission::Admission;
use crate::certificates::Certificate;
use crate::distribution::{Streams, TokenReviewer};
use crate::metrics::{self, Metrics};

/// A review holds the old and the new object, each of up to 3 MiB.
const REVIEW_BYTES: usize = 8 << 20;
/// The longest that the API server waits for a webhook.
const REVIEW_LIMIT: Duration = Duration::from_secs(30);
/// In bytes, for all the reviews in memory.
static REVIEW_MEMORY: LazyLock<Shares> = LazyLock::new(|| Shares::new(8 * REVIEW_BYTES));

pub struct Routes {
    pub certificate: Certificate,
    pub admission: Admission,
    pub streams: ControllerServer<Streams<TokenReviewer>>,
    /// `None` turns `/metrics` off.
    pub metrics: Option<Metrics>,
    pub rates: Rates,
}

impl Routes {
    pub(super) async fn respond(
        &self,
        request: Request<Incoming>,
        from: IpAddr,
        trust: &Trust,
    ) -> Response<Body> {
        match request.uri().path().split('/').nth(1) {
            Some(SERVICE_NAME) => self.rates.stream(from, self.stream(request, trust)).await,
            _ => self.rates.request(from, self.page(request, from)).await,
        }
    }

    async fn stream(&self, request: Request<Incoming>, trust: &Trust) -> Response<Body> {
        let Ok(response) = self.streams.clone().oneshot(request).await;
        if is_accepted(&response) {
            trust.grant();
        }
        response
    }

    async fn page(&self, request: Request<Incoming>, from: IpAddr) -> Response<Body> {
        match (request.uri().path(), &self.metrics) {
            ("/livez", _) => text(StatusCode::OK, "ok\n"),
            ("/readyz", _) if self.certificate.is_valid() => text(StatusCode::OK, "ok\n"),
            ("/readyz", _) => text(
                StatusCode::SERVICE_UNAVAILABLE,
                "waiting for a certificate, from the API server\n",
            ),
            ("/mutate" | "/validate", _) if request.method() != Method::POST => {
                text(StatusCode::METHOD_NOT_ALLOWED, "POST an AdmissionReview\n")
            }
            ("/mutate" | "/validate", _) => {
                let review = REVIEW_MEMORY.run(from, |memory| self.review(request, memory));
                match timeout(REVIEW_LIMIT, review).await {
                    Ok(Ok(answer)) => answer,
                    Ok(Err(_)) => text(StatusCode::TOO_MANY_REQUESTS, "too many reviews at once\n"),
                    Err(_) => text(StatusCode::REQUEST_TIMEOUT, "the review took too long\n"),
                }
            }
            ("/metrics", Some(metrics)) => match metrics.render() {
                Ok(page) => response(StatusCode::OK, metrics::CONTENT_TYPE, page.into()),
                Err(_) => text(StatusCode::INTERNAL_SERVER_ERROR, "cannot encode metrics\n"),
            },
            _ => text(StatusCode::NOT_FOUND, "not found\n"),
        }
    }

    async fn review(&self, request: Request<Incoming>, memory: Claim) -> Response<Body> {
        let mutate = request.uri().path() == "/mutate";
        let review = match read(request.into_body(), &memory).await {
            Ok(review) => review,
            Err((status, reason)) => return text(status, reason),
        };
        let answer = match mutate {
            true => self.admission.mutate(&review).await,
            false => self.admission.validate(&review).await,
        };
        response(StatusCode::OK, "application/json", answer.into())
    }
}

/// Memory is claimed as bytes arrive, so a client that sends none holds none.
async fn read(mut body: Incoming, memory: &Claim) -> Result<Vec<u8>, (StatusCode, &'static str)> {
    let mut review = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| (StatusCode::BAD_REQUEST, "the body broke off\n"))?;
        let data = frame.into_data().unwrap_or_default();
        if review.len() + data.len() > REVIEW_BYTES {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, "the review is over 8 MiB\n"));
        }
        memory.grow(data.len());
        review.extend_from_slice(&data);
    }
    Ok(review)
}

fn text(status: StatusCode, body: &'static str) -> Response<Body> {
    response(status, "text/plain; charset=utf-8", body.into())
}

fn response(status: StatusCode, content_type: &'static str, body: Bytes) -> Response<Body> {
    let mut response = Response::new(Body::new(Full::new(body)));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
