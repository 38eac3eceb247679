//! NodePortLocal: a port of this Node for each port of a local Pod that an annotated Service
//! selects, published in the Pod's annotation. This file joins the index to the world.

pub mod annotation;
mod index;
mod objects;
mod publisher;
mod saved;
mod sockets;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::Client;
use kube::runtime::watcher;
use seine_host::{MappingOwner, Observer};
use seine_kubernetes::Retry;
use seine_model::{Frontend, Kind, Update, WriteError};
use tokio::sync::{mpsc, watch};
use tokio::time::{MissedTickBehavior, interval};
use tracing::{info, warn};

use crate::cni::SandboxChange;
use crate::reconcile::{LocalPortOutcome, Rows};
use crate::state_file::{self, StateFile};
use crate::{Error, Options};
pub use index::Figures;
use index::{Index, Reserve};
use objects::Scope;
use publisher::Publisher;
use saved::Saved;
use sockets::Sockets;

/// Between attempts to find ports for Pods that lack them, and to save a file that would not.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub struct Feature {
    index: Index,
    scope: Scope,
    sockets: Sockets,
    /// Until every source is in.
    inherited: Option<Inherited>,
    file: StateFile,
    /// What the file should have, and has not.
    unsaved: Option<Saved>,
    save_errors: Retry,
    sandboxes: mpsc::UnboundedReceiver<SandboxChange>,
    rows: Rows,
    figures: watch::Sender<Figures>,
}

/// What an earlier agent left.
struct Inherited {
    saved: Saved,
    kernel: Vec<(Frontend, SocketAddr)>,
}

impl Feature {
    /// Reserves the ports that an earlier agent had, without waiting for the API server.
    /// `sandboxes` has those that are running already. `None` where NodePortLocal is off.
    pub fn start(
        options: &Options,
        sandboxes: mpsc::UnboundedReceiver<SandboxChange>,
        rows: &Rows,
        observer: &Observer,
    ) -> Result<Option<Self>, Error> {
        let file = saved::file(&options.state_dir);
        let Some(range) = options.config.node_port_local else {
            // No port is wanted, which closes those of an agent that had the feature on.
            rows.in_sync(Kind::LocalPort);
            if let Err(error) = file.remove() {
                warn!(error = %WriteError::from(error), "NodePortLocal is off, and its file remains");
            }
            return Ok(None);
        };
        if let Some(ip_local_port_range) = sockets::overlapping_client_ports(range) {
            warn!(
                ip_local_port_range,
                "nodePortLocal.portRange overlaps the ports of the Node's clients, so a Pod's port \
                 may change when the agent restarts"
            );
        }
        let saved: Saved = match file.load() {
            Err(error @ state_file::Error::Io { .. }) => {
                warn!(error = %WriteError::from(error), "going by the kernel and the annotations");
                Saved::default()
            }
            loaded => loaded?,
        };
        let found = observer.port_mappings()?.into_iter();
        let found = found.filter(|it| matches!(it.owner, MappingOwner::NodePortLocal));
        let kernel = Vec::from_iter(found.map(|it| (it.frontend, it.target)));

        let mut sockets = Sockets::new().map_err(Error::OpenFiles)?;
        let held = saved.held().chain(kernel.iter().map(|(port, _)| *port));
        for port in held.filter(|port| range.contains(port.address.port())) {
            // Adoption tries again, and deals with a refusal.
            let _ = sockets.reserve(port);
        }
        Ok(Some(Self {
            index: Index::new(range),
            scope: Scope {
                range,
                host_ports: options.config.host_ports,
            },
            sockets,
            inherited: Some(Inherited { saved, kernel }),
            file,
            unsaved: None,
            save_errors: Retry::default(),
            sandboxes,
            rows: rows.clone(),
            figures: watch::Sender::default(),
        }))
    }

    pub fn figures(&self) -> watch::Receiver<Figures> {
        self.figures.subscribe()
    }

    pub async fn run(mut self, client: Client, node_name: &str) -> Infallible {
        let scope = self.scope;
        let only = |field| watcher::Config::default().fields(&format!("{field}={node_name}"));
        let mut nodes = pin!(seine_kubernetes::watch(
            client.clone(),
            only("metadata.name"),
            objects::node_addresses
        ));
        let mut pods = pin!(seine_kubernetes::watch(
            client.clone(),
            only("spec.nodeName"),
            |pod| objects::pod(pod, scope)
        ));
        let mut services = pin!(seine_kubernetes::watch(
            client.clone(),
            watcher::Config::default(),
            |service| objects::service(service, scope)
        ));
        let (sender, mut outcomes) = mpsc::unbounded_channel();
        self.rows.follow_local_ports(sender);
        let mut publisher = Publisher::new(client, node_name);
        let mut retries = interval(RETRY_INTERVAL);
        retries.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut has_node, mut has_pods, mut has_services) = (false, false, false);
        loop {
            let index = &mut self.index;
            let waits = self.unsaved.is_some() || index.figures().lacking > 0;
            tokio::select! {
                Some(changes) = nodes.next() => {
                    // While the Node is deleted or has no address, its last ones stay in force.
                    for addresses in changes.into_iter().filter_map(|change| change.now) {
                        index.set_node(addresses);
                        has_node = true;
                    }
                }
                Some(changes) = pods.next() => {
                    changes.into_iter().for_each(|change| index.set_pod(change));
                    has_pods = true;
                }
                Some(changes) = services.next() => {
                    changes.into_iter().for_each(|change| index.set_service(change));
                    has_services = true;
                }
                Some(SandboxChange { link, now }) = self.sandboxes.recv() => {
                    index.set_sandbox(link, now);
                }
                Some(LocalPortOutcome { port, row, written }) = outcomes.recv() => {
                    index.row_tried(port, row, written);
                }
                ended = publisher.progress() => {
                    if let Some((pod, job, done)) = ended {
                        index.end(&pod, job, done);
                    }
                }
                _ = retries.tick(), if waits => {
                    index.retry_lacking();
                    self.save().await;
                }
            }
            while let Ok(SandboxChange { link, now }) = self.sandboxes.try_recv() {
                self.index.set_sandbox(link, now);
            }
            while let Ok(LocalPortOutcome { port, row, written }) = outcomes.try_recv() {
                self.index.row_tried(port, row, written);
            }
            if has_node && has_pods && has_services {
                self.settle().await;
                publisher.review(&mut self.index);
            }
        }
    }

    async fn settle(&mut self) {
        let inherited = self.inherited.take();
        if let Some(Inherited { saved, kernel }) = &inherited {
            self.index.adopt(saved, kernel, &mut self.sockets);
            self.sockets.retain(|port| self.index.holds(port));
            let ports = self.index.figures().ports;
            info!(ports, "restored the ports of NodePortLocal");
        }
        let rows = self.index.settle(&mut self.sockets);
        self.figures.send_replace(self.index.figures());
        // Before the rows, so that no port is published that a reboot could give to another Pod.
        if let Some(saved) = self.index.take_unsaved() {
            self.unsaved = Some(saved);
            self.save().await;
        }
        let rows = rows.into_iter();
        self.rows
            .rewrite(rows.map(|(port, row)| Update::LocalPort(port, row)));
        if inherited.is_some() {
            self.rows.in_sync(Kind::LocalPort);
        }
    }

    /// A full disk stops nothing: the kernel and the annotations have the ports too.
    async fn save(&mut self) {
        let Some(saved) = self.unsaved.clone() else {
            return;
        };
        let file = self.file.clone();
        let saving = tokio::task::spawn_blocking(move || {
            // The next agent would believe an outdated file before those two.
            file.save(&saved).inspect_err(|_| drop(file.remove()))
        });
        let error = match saving.await {
            Ok(Ok(())) => {
                self.unsaved = None;
                return self.save_errors.succeeded();
            }
            Ok(Err(error)) => WriteError::from(error),
            Err(error) => WriteError::from(error),
        };
        if self.save_errors.is_news(&error) {
            warn!(%error, "cannot save the ports of NodePortLocal; will retry");
        }
    }
}
