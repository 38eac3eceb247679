//! The controller. It turns the cluster's policies into a view for each Node, streams those to the
//! agents, and says in each policy's status when it is in force. It also gives Egresses their
//! addresses. This file starts its parts.
//!
//! The Lease, the watches and the hub each have a thread, and the port has a pool of them, so that
//! no amount of computing delays a renewal or an admission review.

pub mod distribution;
pub mod leadership;
pub mod offline;
pub mod project;
pub mod status;

mod admission;
mod certificates;
mod egress;
mod error;
mod events;
mod inspection;
mod metrics;
mod request;
mod server;
mod single;
mod sources;
mod tiers;

use std::convert::Infallible;
use std::thread;
use std::time::Duration;

use futures::future::OptionFuture;
use kube::Client;
use seine_api::config::ControllerConfig;
use seine_api::query::LogControl;
use seine_kubernetes::ApiServers;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::admission::{Admission, Gates};
use crate::certificates::Renewal;
use crate::distribution::{Handle, Hub, Streams, TokenReviewer};
pub use crate::error::Error;
use crate::inspection::Inspection;
use crate::leadership::{Candidate, Leadership, Seat};
use crate::server::{Rates, Routes, Server};
use crate::status::{Outcome, Write};

const PORT_THREADS: usize = 4;
const RELEASE_LIMIT: Duration = Duration::from_secs(3);
/// Among several API servers. A silent one is then left within 3 s, before the leader's tenure ends.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The API server sends reviews until it learns that this Pod is stopping.
const DRAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Options {
    pub config: ControllerConfig,
    /// The one that Seine is installed in.
    pub namespace: String,
    /// Its Pod's name, under which it holds the Lease.
    pub identity: String,
    pub node_name: Option<String>,
    pub log: LogControl,
}

/// Runs until SIGTERM or SIGINT, and then hands the Lease over.
pub fn run(options: &Options) -> Result<(), Error> {
    // Each agent takes a descriptor, and some runtimes allow only 1,024 unless asked.
    if let Err(error) = seine_api::open_files::raise_limit() {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }

    let main = Builder::new_current_thread().enable_all().build();
    let main = main.map_err(Error::Process)?;
    let pool = Builder::new_multi_thread()
        .worker_threads(PORT_THREADS)
        .thread_name("port")
        .enable_all()
        .build()
        .map_err(Error::Process)?;
    let result = main.block_on(serve(options, pool.handle()));
    pool.shutdown_background();
    main.shutdown_background();
    result
}

async fn serve(options: &Options, pool: &tokio::runtime::Handle) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Process)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Process)?;
    let config = &options.config;
    let servers = ApiServers::new(
        config.kubeconfig.as_deref(),
        &config.api_servers,
        CHECK_INTERVAL,
    );
    let servers = servers.await.map_err(Error::Client)?;
    let seat = Seat::default();
    let (hub, handle) = Hub::new(seat.leadership());

    // Before the Lease, which a replica that cannot listen must not take.
    let opening = open_port(
        options.clone(),
        servers.clone(),
        handle.clone(),
        hub.metrics(),
    );
    let opened = pool.spawn(opening).await;
    let (client, server, renewal) = opened.map_err(|_| Error::Stopped("port"))??;
    let tiers =
        (options.config.antrea_policy).then(|| tiers::keep(client.clone(), seat.leadership()));
    let key = (options.config.egress)
        .then(|| egress::key::keep(client.clone(), options.namespace.clone()));
    let port = pool.spawn(async move {
        tokio::select! {
            never = server.run() => never,
            never = renewal.run() => never,
            Some(never) = OptionFuture::from(tiers) => never,
            Some(never) = OptionFuture::from(key) => never,
        }
    });

    let inspection = Inspection {
        options: options.clone(),
        hub: handle.clone(),
        metrics: hub.metrics(),
    };
    let reporting = servers.clone();
    let inspection = spawn("inspection", async move || {
        tokio::select! {
            never = inspection.serve() => Ok(never),
            never = inspection.report(connect(&reporting)?) => Ok(never),
        }
    })?;

    let (writers, writing) = (pool.clone(), handle.clone());
    let hub = spawn("hub", async move || {
        hub.run(|write| drop(writers.spawn(write_status(client.clone(), writing.clone(), write))))
            .await;
        Err(Error::Stopped("hub"))
    })?;
    let sources = spawn_sources(config.clone(), servers.clone(), seat.leadership(), handle)?;
    let candidate = Candidate {
        client: connect(&servers)?,
        namespace: &options.namespace,
        identity: &options.identity,
        seat: &seat,
    };

    let result = tokio::select! {
        never = candidate.run() => match never {},
        Err(error) = hub => Err(error),
        Err(error) = sources => Err(error),
        Err(error) = inspection => Err(error),
        _ = port => Err(Error::Stopped("port")),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    match tokio::join!(timeout(RELEASE_LIMIT, candidate.release()), sleep(DRAIN)).0 {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::warn!(%error, "cannot release the Lease"),
        Err(_) => tracing::warn!("cannot release the Lease in time"),
    }
    result
}

/// A client's connections run on the thread that first used them, so each has a client of its own.
fn connect(servers: &ApiServers) -> Result<Client, Error> {
    servers.client().map_err(Error::Client)
}

async fn open_port(
    options: Options,
    servers: ApiServers,
    hub: Handle,
    metrics: metrics::Metrics,
) -> Result<(Client, Server, Renewal), Error> {
    let (config, namespace) = (&options.config, &options.namespace);
    let client = connect(&servers)?;
    let renewal = Renewal::new(client.clone(), namespace, config.certificate_lifetime);
    let gates = Gates {
        antrea_policy: config.antrea_policy,
        egress: config.egress,
    };
    let routes = Routes {
        certificate: renewal.certificate(),
        admission: Admission::new(client.clone(), gates, namespace),
        streams: Streams::service(hub, TokenReviewer::new(client.clone(), namespace)),
        metrics: config.metrics.then_some(metrics),
        rates: Rates::default(),
    };
    Ok((client, Server::bind(config.api_port, routes)?, renewal))
}

async fn write_status(client: Client, hub: Handle, write: Write) {
    // The process may have been frozen since the hub decided on it.
    let outcome = match hub.is_serving() {
        true => status::write(&client, &write).await,
        false => Outcome::Outdated,
    };
    hub.landed(write, outcome).await;
}

fn spawn_sources(
    config: ControllerConfig,
    servers: ApiServers,
    leadership: Leadership,
    hub: Handle,
) -> Result<impl Future<Output = Result<Infallible, Error>>, Error> {
    spawn("watch", async move || {
        let client = connect(&servers)?;
        Ok(sources::run(client, &config, leadership, hub).await)
    })
}

/// Starts a thread without which the controller cannot go on, and returns a future of its end.
fn spawn(
    name: &'static str,
    work: impl AsyncFnOnce() -> Result<Infallible, Error> + Send + 'static,
) -> Result<impl Future<Output = Result<Infallible, Error>>, Error> {
    let runtime = Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Error::Process)?;
    let (ended, end) = oneshot::channel();
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || drop(ended.send(runtime.block_on(work()))))
        .map_err(Error::Process)?;
    Ok(async move { end.await.unwrap_or(Err(Error::Stopped(name))) })
}
