//! Builds clients for the API server.

use std::path::Path;
use std::time::Duration;

use hyper::body::Bytes;
use hyper::{Request, Uri};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, ServiceExt, service_fn};

use crate::failover::{self, Choice};
use crate::patience::Patience;
use crate::transport::Transport;

/// Every Node asks, so this sets the load on the servers of a large cluster.
const CHECK_INTERVAL: Duration = Duration::from_secs(3);

/// The one client of a process. See [`ApiServers::new`].
pub async fn connect(kubeconfig: Option<&Path>, urls: &[String]) -> Result<Client, BoxError> {
    let servers = ApiServers::new(kubeconfig, urls, CHECK_INTERVAL).await?;
    servers.client()
}

/// Makes clients that all use the same server, and move together.
#[derive(Clone)]
pub struct ApiServers {
    config: Config,
    /// `None` with one server.
    choice: Option<Choice>,
}

impl ApiServers {
    /// Waits for no server: a process starts whether or not one is there. Without a `kubeconfig`
    /// it uses the Pod's ServiceAccount. `urls` override the URL of either. If they are several,
    /// a thread checks the one in use every `check_interval`, until the last client is dropped.
    pub async fn new(
        kubeconfig: Option<&Path>,
        urls: &[String],
        check_interval: Duration,
    ) -> Result<Self, BoxError> {
        let mut config = match kubeconfig {
            Some(path) => {
                let file = Kubeconfig::read_from(path)?;
                Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
            }
            None => Config::incluster()?,
        };
        let urls: Vec<Uri> = urls.iter().map(Uri::try_from).collect::<Result<_, _>>()?;
        if let Some(first) = urls.first() {
            config.cluster_url = first.clone();
        }
        tracing::info!(url = %config.cluster_url, "using the API server");

        let mut choice = None;
        if urls.len() > 1 {
            // A kubeconfig's name is that of one server.
            config.tls_server_name = None;
            let transport = Transport::new(&config)?;
            choice = Some(failover::start(transport, urls, check_interval)?);
        }
        Ok(Self { config, choice })
    }

    /// It has connections of its own, which run on the runtime that first uses them.
    pub fn client(&self) -> Result<Client, BoxError> {
        let transport = Transport::new(&self.config)?;
        let namespace = &self.config.default_namespace;
        let patience = Patience::default();
        Ok(match self.choice.clone() {
            None => {
                let server = transport.to(&self.config.cluster_url);
                let server = server.map_request(|it: Request<Bytes>| it.map(Body::from));
                let send = move |request| patience.clone().send(server.clone(), request);
                Client::new(service_fn(send), namespace)
            }
            Some(choice) => {
                let any = move |request| failover::send(transport.clone(), choice.clone(), request);
                let send = move |request| patience.clone().send(service_fn(any.clone()), request);
                Client::new(service_fn(send), namespace)
            }
        })
    }
}
