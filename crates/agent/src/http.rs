//! The agent's HTTP port: `/livez`, `/readyz` and `/metrics`.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use seine_model::WriteError;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

use crate::readiness::Readiness;
use crate::reconcile::Rows;
use crate::{Error, egress, metrics, policy};

/// From other hosts and from Pods. They cannot crowd out the kubelet's probes, which use loopback.
const REMOTE_CONNECTIONS: usize = 64;
const ALL_CONNECTIONS: usize = 2 * REMOTE_CONNECTIONS;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
const REQUEST_BYTES: usize = 16 * 1024;

pub struct Routes {
    pub readiness: Readiness,
    /// `None` turns `/metrics` off.
    pub metrics: Option<Rows>,
    pub policy: Arc<policy::Feature>,
    pub egress: egress::Gauges,
}

/// Listens on every address, of both families where the kernel has IPv6.
pub fn listen(port: u16) -> Result<TcpListener, Error> {
    let open = || -> io::Result<TcpListener> {
        let (socket, address) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
            Ok(socket) => {
                socket.set_only_v6(false)?;
                (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))
            }
            Err(_) => (
                Socket::new(Domain::IPV4, Type::STREAM, None)?,
                (Ipv4Addr::UNSPECIFIED, port).into(),
            ),
        };
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(ALL_CONNECTIONS as i32)?;
        TcpListener::from_std(socket.into())
    };
    open().map_err(|source| Error::Listen { port, source })
}

pub async fn serve(listener: TcpListener, routes: Routes) -> Infallible {
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(()) = connections.next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, peer)) => {
                    let local = peer.ip().to_canonical().is_loopback();
                    if connections.len() < if local { ALL_CONNECTIONS } else { REMOTE_CONNECTIONS } {
                        connections.push(routes.answer(stream));
                    }
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection on apiPort");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

impl Routes {
    async fn answer(&self, stream: TcpStream) {
        let service = service_fn(|request| async move {
            Ok::<_, Infallible>(self.respond(request.uri().path()).await)
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        // A client that is slow or speaks nonsense is not the agent's failure.
        let _ = tokio::time::timeout(CONNECTION_LIFETIME, connection).await;
    }

    async fn respond(&self, path: &str) -> Response<Full<Bytes>> {
        match (path, &self.metrics) {
            ("/livez", _) => text(StatusCode::OK, "ok\n"),
            ("/readyz", _) => match self.readiness.waiting_for().as_slice() {
                [] => text(StatusCode::OK, "ok\n"),
                waits => text(
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("waiting for {}\n", waits.join("; ")),
                ),
            },
            ("/metrics", Some(rows)) => match scrape(rows, self).await {
                Ok(page) => response(StatusCode::OK, metrics::CONTENT_TYPE, page.into()),
                Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
            },
            _ => text(StatusCode::NOT_FOUND, "not found\n"),
        }
    }
}

async fn scrape(rows: &Rows, routes: &Routes) -> Result<String, WriteError> {
    let counters = rows.counters().await?;
    let progress = *rows.progress().borrow();
    Ok(metrics::Snapshot {
        counters,
        progress,
        policy: routes.policy.figures(),
        egress: routes.egress.figures(),
    }
    .render()?)
}

fn text(status: StatusCode, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    response(status, "text/plain; charset=utf-8", body.into())
}

fn response(status: StatusCode, content_type: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
