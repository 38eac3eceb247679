//! The agent's HTTP port: `/livez`, `/readyz` and `/metrics`. The health ports are served alike.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::stream::{FuturesUnordered, StreamExt};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use seine_api::rate::{RateLimit, refusal};
use seine_api::shares::Shares;
use tokio::net::{TcpListener, TcpStream};

use crate::Error;

/// From other hosts and from Pods. The kubelet's probes use loopback, which has as many of its own.
const CONNECTIONS: usize = 64;
/// From each address but loopback.
const REQUESTS_A_SECOND: u32 = 20;
const BURST: u32 = 200;
const BACKLOG: i32 = 1024;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
const REQUEST_BYTES: usize = 16 * 1024;

pub type Answer = Response<Full<Bytes>>;

pub fn listen(port: u16) -> Result<TcpListener, Error> {
    bind((Ipv6Addr::UNSPECIFIED, port).into()).map_err(|source| Error::Listen { port, source })
}

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    seine_api::listener::bind(address, BACKLOG)
}

pub async fn serve<F: Future<Output = Answer>>(
    listener: &TcpListener,
    respond: impl Fn(String) -> F,
) -> Infallible {
    let (rate, respond) = (RateLimit::new(REQUESTS_A_SECOND, BURST), &respond);
    let places = [Shares::new(CONNECTIONS), Shares::new(CONNECTIONS)];
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            // Those that have lost their place are closed before another is accepted.
            biased;
            Some(()) = connections.next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, peer)) => {
                    let local = peer.ip().to_canonical().is_loopback();
                    let is_admitted = local || rate.admits(peer.ip(), Instant::now());
                    let connection = answer(stream, move |path| async move {
                        if is_admitted { respond(path).await } else { refusal().map(Full::from) }
                    });
                    connections.push(places[usize::from(local)].seat(peer.ip(), connection));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection on apiPort");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

/// Answers one request, by its path.
pub async fn answer<F: Future<Output = Answer>>(stream: TcpStream, respond: impl Fn(String) -> F) {
    let service = service_fn(move |request: Request<Incoming>| {
        respond(request.uri().path().to_owned()).map(Ok::<_, Infallible>)
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client that is slow or speaks nonsense is not the agent's failure.
    let _ = tokio::time::timeout(CONNECTION_LIFETIME, connection).await;
}

pub fn probe(path: &str, waiting_for: impl FnOnce() -> Vec<String>) -> Answer {
    match path {
        "/livez" => text(StatusCode::OK, "ok\n"),
        "/readyz" => match waiting_for().as_slice() {
            [] => text(StatusCode::OK, "ok\n"),
            waits => text(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("waiting for {}\n", waits.join("; ")),
            ),
        },
        _ => text(StatusCode::NOT_FOUND, "not found\n"),
    }
}

pub fn text(status: StatusCode, body: impl Into<Bytes>) -> Answer {
    response(status, "text/plain; charset=utf-8", body.into())
}

pub fn response(status: StatusCode, content_type: &'static str, body: Bytes) -> Answer {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
