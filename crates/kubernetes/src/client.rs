//! Builds the client for the API server.

use std::path::Path;
use std::sync::Once;
use std::time::Duration;

use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

/// A watch is silent when nothing changes, and also when the server is gone or this Node has lost
/// the address that it dialled from. Keepalives tell these apart within about 15 seconds.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(9);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEPALIVE_PROBES: u32 = 3;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Sends nothing: a process starts whether or not the API server is there. Without a `kubeconfig`
/// it uses the Pod's ServiceAccount. `api_server` overrides the URL of either.
pub async fn connect(
    kubeconfig: Option<&Path>,
    api_servers: &[String],
) -> Result<Client, BoxError> {
    let mut config = match kubeconfig {
        Some(path) => {
            Config::from_custom_kubeconfig(
                Kubeconfig::read_from(path)?,
                &KubeConfigOptions::default(),
            )
            .await?
        }
        None => Config::incluster()?,
    };
    if let Some(url) = api_servers.first() {
        config.cluster_url = url.parse()?;
    }
    // The controller has a client for each of its threads.
    static LOGGED: Once = Once::new();
    LOGGED.call_once(|| tracing::info!(url = %config.cluster_url, "using the API server"));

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
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);

    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}
