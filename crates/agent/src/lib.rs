//! The Node agent. Each feature turns its inputs into rows of the Node's desired state, and one
//! loop writes the rows that changed. This file starts them, and is alone in naming a datapath.

mod cni;
mod error;
mod file;
mod http;
mod metrics;
mod peers;
mod proxy;
mod readiness;
mod reconcile;

use std::convert::Infallible;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use seine_api::config::{AgentConfig, DatapathConfig};
use seine_datapath::{ConnectionLimits, Datapath};
use seine_host::{Host, Monitor, Observer};
use seine_model::Kind;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};

pub use crate::error::Error;
use crate::readiness::Readiness;
use crate::reconcile::{Loop, Rows};

const BPFFS: &str = "/sys/fs/bpf";
const MONITOR_RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Options {
    pub config: AgentConfig,
    pub node_name: String,
    /// The one that Seine is installed in.
    pub namespace: String,
    /// A ServiceAccount token for [`seine_api::protocol::TOKEN_AUDIENCE`], which the kubelet renews.
    pub token_file: PathBuf,
    pub state_dir: PathBuf,
    /// The policy log is `networkpolicy/np.log` in it.
    pub log_dir: PathBuf,
    pub cni_bin_dir: PathBuf,
    pub cni_conf_dir: PathBuf,
}

/// Runs until SIGTERM or SIGINT. It cleans nothing up, so that traffic carries on without it.
pub fn run(options: &Options) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::Process)?;
    let result = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate()).map_err(Error::Process)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Process)?;
        tokio::select! {
            Err(error) = serve(options) => Err(error),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    });
    runtime.shutdown_background();
    result
}

async fn serve(options: &Options) -> Result<Infallible, Error> {
    let config = &options.config;
    let client =
        seine_kubernetes::connect(config.kubeconfig.as_deref(), config.api_server.as_deref())
            .await
            .map_err(Error::Client)?;
    let observer = Observer::open()?;
    let (rows, inbox) = reconcile::channel();

    // First, because it stops a second agent on this Node before that touches the kernel.
    let cni = cni::Options {
        socket: seine_api::cni::SOCKET.into(),
        state_dir: options.state_dir.clone(),
    };
    cni::start(&cni, rows.clone(), rows.installed_node(), observer.clone())?;
    cni::install_binary(&options.cni_bin_dir)?;
    let listener = http::listen(config.api_port)?;

    let (links_changed, link_changes) = watch::channel(());
    let (monitor, drift_rows) = (Monitor::open()?, rows.clone());
    let drift = spawn("drift", move || {
        report_drift(monitor, &drift_rows, &links_changed)
    })?;
    let writer = Loop::new(inbox, Host::open()?, open_datapath(&config.datapath)?);
    let writer = spawn("reconcile", move || writer.run())?;

    let (located, location) = watch::channel(None);
    let peers = peers::Feature {
        config,
        node_name: &options.node_name,
        rows: &rows,
        observer,
        location: located,
    };
    let proxy = async {
        match &config.proxy {
            Some(proxy) => {
                proxy::run(client.clone(), proxy, &options.node_name, location, &rows).await
            }
            None => {
                // No Service is wanted, which removes those of an agent that had the proxy on.
                rows.in_sync(Kind::Service);
                std::future::pending().await
            }
        }
    };

    rows.in_sync(Kind::Policy);
    let readiness = Readiness::new(rows.progress());
    let install = async {
        readiness.caught_up().await;
        cni::install_config(&options.cni_conf_dir)?;
        readiness.cni_config_installed();
        tracing::info!("ready");
        std::future::pending().await
    };
    let routes = http::Routes {
        readiness: readiness.clone(),
        metrics: config.metrics.then(|| rows.clone()),
    };

    tokio::select! {
        result = drift => result,
        result = writer => result,
        result = install => result,
        never = peers.run(client.clone(), link_changes) => match never {},
        never = proxy => match never {},
        never = http::serve(listener, routes) => match never {},
    }
}

fn open_datapath(config: &DatapathConfig) -> Result<Box<dyn Datapath>, Error> {
    let DatapathConfig::Ebpf(ebpf) = config;
    let options = seine_ebpf::Options {
        bpffs: BPFFS.into(),
        connections: ConnectionLimits {
            capacity: ebpf.max_connections,
            tcp_idle: ebpf.tcp_idle_timeout,
            udp_idle: ebpf.udp_idle_timeout,
        },
        max_services: ebpf.max_services,
        max_endpoints: ebpf.max_endpoints,
    };
    Ok(Box::new(seine_ebpf::Ebpf::open(&options)?))
}

fn report_drift(
    mut monitor: Monitor,
    rows: &Rows,
    links_changed: &watch::Sender<()>,
) -> Result<Infallible, Error> {
    loop {
        let drift = match monitor.wait() {
            Ok(drift) => drift,
            Err(error) => {
                tracing::warn!(%error, "cannot watch the Node's network for changes; will retry");
                thread::sleep(MONITOR_RETRY);
                continue;
            }
        };
        drift.kinds.into_iter().for_each(|kind| rows.resync(kind));
        if drift.transport {
            links_changed.send_replace(());
        }
    }
}

/// Starts a thread without which the agent cannot go on, and returns a future of its end.
fn spawn(
    name: &'static str,
    work: impl FnOnce() -> Result<Infallible, Error> + Send + 'static,
) -> Result<impl Future<Output = Result<Infallible, Error>>, Error> {
    let (ended, end) = oneshot::channel();
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || drop(ended.send(work())))
        .map_err(Error::Process)?;
    Ok(async move { end.await.unwrap_or(Err(Error::Stopped(name))) })
}
