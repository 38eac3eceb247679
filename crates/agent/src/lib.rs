//! The Node agent. Each feature turns its inputs into rows of the Node's desired state, and one
//! loop writes the rows that changed. This file starts them.

mod antrea;
pub mod cleanup;
mod cni;
mod datapath;
mod egress;
mod error;
mod file;
mod http;
mod inspection;
mod link;
mod node_port_local;
mod peers;
mod policy;
pub mod preflight;
mod proxy;
mod readiness;
mod reconcile;
mod saved;
mod seal;
mod service_progress;
mod state_file;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use seine_api::config::AgentConfig;
use seine_api::query::server::{self, Reply};
use seine_api::query::{AGENT_SOCKET, LogControl, Request};
use seine_datapath::{Events, Sighting};
use seine_host::{Host, Monitor, Observer};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot, watch};

pub use crate::error::Error;
use crate::inspection::{Inspector, Watchers};
pub use crate::node_port_local::annotation as port_annotation;
pub use crate::peers::NodeInfo;
pub use crate::proxy::{Served, serve as service_rows};
use crate::readiness::Readiness;
use crate::reconcile::{Inbox, Loop, Rows};
use crate::saved::SavedView;

/// It outlives the agent and, like the kernel's state, not a reboot.
const RUN_DIR: &str = "/run/seine";
const MONITOR_RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Options {
    pub config: AgentConfig,
    pub node_name: String,
    pub pod_name: Option<String>,
    /// The one that Seine is installed in.
    pub namespace: String,
    /// A ServiceAccount token for [`seine_api::protocol::TOKEN_AUDIENCE`], which the kubelet renews.
    pub token_file: PathBuf,
    pub state_dir: PathBuf,
    /// The policy log is `networkpolicy/np.log` in it.
    pub log_dir: PathBuf,
    pub cni_bin_dir: PathBuf,
    pub cni_conf_dir: PathBuf,
    pub log: LogControl,
}

/// Runs until SIGTERM or SIGINT. It cleans nothing up, so that traffic carries on without it.
pub fn run(options: &Options) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::Process)?;
    let (rows, inbox) = reconcile::channel();
    let saved = SavedView::new(&options.node_name, &options.state_dir, Path::new(RUN_DIR));
    let fail_open = options.config.policy.fail_open;
    let policy = Arc::new(policy::Feature::new(fail_open, rows.clone(), saved));
    let result = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate()).map_err(Error::Process)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Process)?;
        tokio::select! {
            Err(error) = serve(options, rows, inbox, &policy) => Err(error),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    });
    policy.flush();
    runtime.shutdown_background();
    result
}

async fn serve(
    options: &Options,
    rows: Rows,
    inbox: Inbox,
    policy: &Arc<policy::Feature>,
) -> Result<Infallible, Error> {
    antrea::require_absent()?;
    let config = &options.config;
    for notice in &config.notices {
        tracing::warn!("{notice}");
    }
    let client = seine_kubernetes::connect(config.kubeconfig.as_deref(), &config.api_servers)
        .await
        .map_err(Error::Client)?;
    let observer = Observer::open()?;

    // First, because it stops a second agent on this Node before that touches the kernel. It
    // also names every link to policy, before that can have a view and call its rows complete.
    let (follower, sandboxes) = mpsc::unbounded_channel();
    let cni = cni::Options {
        socket: seine_api::cni::SOCKET.into(),
        state_dir: options.state_dir.clone(),
        follower: config.node_port_local.map(|_| follower),
    };
    cni::start(&cni, rows.clone(), policy.clone(), observer.clone())?;
    cni::install_binary(&options.cni_bin_dir)?;
    let listener = http::listen(config.api_port)?;
    let queries = server::listen(Path::new(AGENT_SOCKET)).map_err(Error::QuerySocket)?;

    let proxy = proxy::Feature::new(options, &rows, &observer)?;
    let health_ports = proxy.as_ref().and_then(proxy::Feature::figures);
    let ports = node_port_local::Feature::start(options, sandboxes, &rows, &observer)?;
    let local_ports = ports.as_ref().map(node_port_local::Feature::figures);
    let ports = async {
        match ports {
            Some(ports) => ports.run(client.clone(), &options.node_name).await,
            None => std::future::pending().await,
        }
    };

    let (links_changed, link_changes) = watch::channel(());
    let (addresses_changed, address_changes) = watch::channel(());
    let (monitor, drift_rows) = (Monitor::open()?, rows.clone());
    let drift = spawn("drift", move || {
        report_drift(monitor, &drift_rows, &links_changed, &addresses_changed)
    })?;
    let starting =
        |path: String| std::future::ready(http::probe(&path, || vec![datapath::AWAITED.into()]));
    let early = async |request, reply: &mut Reply| match request {
        Request::Status => reply.send(inspection::starting(config)).await,
        _ => Err(format!("it is waiting for {}", datapath::AWAITED).into()),
    };
    let mut datapath = tokio::select! {
        biased;
        opened = datapath::open(config) => opened?,
        never = http::serve(&listener, starting) => match never {},
        never = server::serve(&queries, &options.log, early) => match never {},
        never = inspection::report_starting(options, client.clone()) => match never {},
    };
    let lost_rows = rows.clone();
    datapath.on_loss(Box::new(move || lost_rows.resync_all_now()));
    let host = Host::open(datapath.needs())?;
    let events = datapath.events().map_err(Error::Events)?;
    let enforcer = policy.clone();
    let writer = Loop::new(inbox, host, datapath, move |now| enforcer.enforced(now));
    let writer = spawn("reconcile", move || writer.run())?;

    // Only now: other Nodes hand addresses to one that gossips, so it must be able to write them.
    let (nodes, left) = (watch::Sender::default(), watch::Sender::default());
    let shared = egress::Shared {
        nodes: nodes.subscribe(),
        left_services: left.subscribe(),
        address_changes: address_changes.clone(),
    };
    let egress = egress::Feature::start(options, &rows, &observer)?;
    let gauges = egress.as_ref().map(egress::Feature::gauges);
    let gauges = gauges.unwrap_or_default();
    let egress = async {
        match egress {
            Some(egress) => egress.run(client.clone(), shared).await,
            None => std::future::pending().await,
        }
    };

    let (node_facts, services) = (nodes.subscribe(), proxy::Directory::default());
    let (located, location) = watch::channel(None);
    let peers = peers::Feature {
        config,
        node_name: &options.node_name,
        rows: &rows,
        observer: observer.clone(),
        location: located,
        nodes: config.egress.is_some().then_some(nodes),
    };
    let shared = proxy::Shared {
        location,
        address_changes,
        left,
        directory: services.clone(),
    };
    let proxy = async {
        match proxy {
            Some(proxy) => proxy.run(client.clone(), shared).await,
            None => std::future::pending().await,
        }
    };

    let readiness = Readiness::new(rows.progress(), policy.clone(), gauges.clone());
    let install = async {
        readiness.caught_up().await;
        // After a reboot the two start together, and Antrea's may have been the slower.
        antrea::require_absent()?;
        cni::install_config(&options.cni_conf_dir, config.host_ports)?;
        readiness.cni_config_installed();
        tracing::info!("ready");
        std::future::pending().await
    };
    let inspector = Inspector {
        options,
        rows: &rows,
        readiness: readiness.clone(),
        policy: policy.clone(),
        egress: gauges,
        nodes: node_facts,
        services,
        health_ports,
        local_ports,
        watchers: Watchers::default(),
    };
    let answer = async |request, reply: &mut Reply| inspector.answer(request, reply).await;
    let seen = inspector.watchers.feed();

    tokio::select! {
        result = drift => result,
        result = writer => result,
        result = install => result,
        result = egress => result,
        never = peers.run(client.clone(), link_changes) => match never {},
        result = run_policy(options, client.clone(), policy, events, seen) => result,
        never = proxy => match never {},
        never = ports => match never {},
        never = server::serve(&queries, &options.log, answer) => match never {},
        never = inspector.report(client.clone()) => match never {},
        never = http::serve(&listener, |path| inspector.respond(path)) => match never {},
    }
}

async fn run_policy(
    options: &Options,
    client: kube::Client,
    policy: &Arc<policy::Feature>,
    events: Box<dyn Events>,
    seen: impl Fn(Sighting) + Send + 'static,
) -> Result<Infallible, Error> {
    let saver = policy.clone();
    let saver = spawn("save-view", move || Ok(saver.keep_saved()))?;
    let (logger, folder) = (policy.clone(), options.log_dir.clone());
    let rotation = options.config.policy.log.clone();
    let logger = spawn("policy-log", move || {
        Ok(policy::log::run(&logger, events, &folder, rotation, seen))
    })?;
    let controller = link::Options {
        node_name: &options.node_name,
        namespace: &options.namespace,
        token_file: &options.token_file,
    };
    let follow =
        futures::future::join(policy.fall_back(), link::run(client, controller, &**policy));
    tokio::select! {
        result = saver => result,
        result = logger => result,
        ((), never) = follow => match never {},
    }
}

fn report_drift(
    mut monitor: Monitor,
    rows: &Rows,
    links_changed: &watch::Sender<()>,
    addresses_changed: &watch::Sender<()>,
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
        if drift.addresses {
            addresses_changed.send_replace(());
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
