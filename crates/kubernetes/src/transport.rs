//! Authenticated HTTP to an API server.

use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::Config;
use kube::client::middleware::{BaseUri, BaseUriLayer};
use kube::client::{Body, ConfigExt};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceBuilder};

/// A watch is silent when nothing changes, and also when the server is gone or this Node has lost
/// the address that it dialled from. Keepalives tell these apart within about 15 seconds.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(9);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEPALIVE_PROBES: u32 = 3;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// That a client keeps after a burst. As many as the controller's status writes use.
pub const IDLE_CONNECTIONS: usize = 16;

type Http = BoxCloneSyncService<Request<Body>, Response<Incoming>, BoxError>;

/// Credentials and a pool of connections, for any number of servers.
#[derive(Clone)]
pub struct Transport(Http);

impl Transport {
    pub fn new(config: &Config) -> Result<Self, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(KEEPALIVE_IDLE));
        tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
        tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
        // A request on a pooled connection that has died would be retransmitted for many minutes.
        tcp.set_tcp_user_timeout(Some(KEEPALIVE_IDLE + KEEPALIVE_INTERVAL * KEEPALIVE_PROBES));
        let http = legacy::Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            .pool_timer(TokioTimer::new())
            .build(config.rustls_https_connector_with_connector(tcp)?);

        let service = ServiceBuilder::new()
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .map_err(BoxError::from)
            .service(http);
        Ok(Self(Http::new(service)))
    }

    /// Takes requests that have only a path.
    pub fn to(&self, server: &Uri) -> BaseUri<Http> {
        BaseUriLayer::new(server.clone()).layer(self.0.clone())
    }
}

/// Whether the request failed before any of it was sent.
pub fn never_sent(error: &BoxError) -> bool {
    error.downcast_ref().is_some_and(legacy::Error::is_connect)
}
