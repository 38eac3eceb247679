//! The controller's one TLS port. Anyone who can reach the Node can connect to it.

mod rates;
mod routes;
mod strangers;

use std::convert::Infallible;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ServerConfig;
use seine_api::listener;
use seine_api::shares::Shares;
use seine_kubernetes::Retry;
use seine_model::WriteError;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

pub use self::rates::Rates;
pub use self::routes::Routes;
use self::strangers::Trust;
use crate::Error;
use crate::certificates::cryptography;

/// Every agent of a large cluster dials at once when the leader changes.
const BACKLOG: i32 = 4096;
const MAX_STRANGERS: usize = 4096;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// Longer than the API server keeps an idle connection, so that it is never closed under a request.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_LIMIT: Duration = Duration::from_secs(10);
const HEADER_BYTES: usize = 32 * 1024;
const STREAMS_PER_CONNECTION: u32 = 64;
const H2: &[u8] = b"h2";

pub struct Server {
    listener: TcpListener,
    tls: TlsAcceptor,
    routes: Arc<Routes>,
}

impl Server {
    /// Listens on every address, of both families where the kernel has IPv6.
    pub fn bind(port: u16, routes: Routes) -> Result<Self, Error> {
        let mut tls = ServerConfig::builder_with_provider(Arc::new(cryptography()))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(routes.certificate.clone()));
        tls.alpn_protocols = vec![H2.to_vec(), b"http/1.1".to_vec()];
        Ok(Self {
            listener: listener::bind((Ipv6Addr::UNSPECIFIED, port).into(), BACKLOG)
                .map_err(|source| Error::Listen { port, source })?,
            tls: Arc::new(tls).into(),
            routes: Arc::new(routes),
        })
    }

    pub async fn run(self) -> Infallible {
        let places = Shares::new(MAX_STRANGERS);
        let mut retry = Retry::default();
        loop {
            match self.listener.accept().await {
                Ok((stream, peer)) => {
                    let (tls, routes) = (self.tls.clone(), self.routes.clone());
                    strangers::spawn(&places, peer.ip(), |trust| async move {
                        // A client that is slow or speaks nonsense is not the controller's failure.
                        if let Err(error) = serve(stream, tls, routes, trust).await {
                            tracing::debug!(%peer, %error, "a connection failed");
                        }
                    });
                }
                Err(error) => {
                    let error = WriteError::from(error);
                    if retry.is_news(&error) {
                        tracing::warn!(%error, "cannot accept a connection on apiPort");
                    }
                    sleep(retry.pause()).await;
                }
            }
        }
    }
}

async fn serve(
    stream: TcpStream,
    tls: TlsAcceptor,
    routes: Arc<Routes>,
    trust: Trust,
) -> Result<(), WriteError> {
    stream.set_nodelay(true)?;
    let from = stream.peer_addr()?.ip();
    let stream = timeout(HANDSHAKE_LIMIT, tls.accept(stream)).await??;
    let h2 = stream.get_ref().1.alpn_protocol() == Some(H2);
    let service = service_fn(move |request| {
        let (routes, trust) = (routes.clone(), trust.clone());
        async move { Ok::<_, Infallible>(routes.respond(request, from, &trust).await) }
    });
    if h2 {
        http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_LIMIT)
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            .max_header_list_size(HEADER_BYTES as u32)
            .serve_connection(TokioIo::new(stream), service)
            .await?;
    } else {
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_LIMIT)
            .max_buf_size(HEADER_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .await?;
    }
    Ok(())
}
