//! Whether the agent can serve, and if not, what it waits for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use seine_model::Kind;
use tokio::sync::watch;

use crate::reconcile::AllProgress;
use crate::{egress, policy};

/// Once ready, the agent stays so. The loss of the API server or the controller, or one failing row, is no reason for
/// every agent to turn unready together; those show in the log and the metrics.
#[derive(Clone)]
pub struct Readiness {
    progress: watch::Receiver<AllProgress>,
    policy: Arc<policy::Feature>,
    egress: egress::Gauges,
    cni_config: Arc<AtomicBool>,
}

impl Readiness {
    pub fn new(
        progress: watch::Receiver<AllProgress>,
        policy: Arc<policy::Feature>,
        egress: egress::Gauges,
    ) -> Self {
        Self {
            progress,
            policy,
            egress,
            cni_config: Arc::default(),
        }
    }

    /// Resolves once every kind of row has been written to the kernel.
    pub async fn caught_up(&self) {
        let mut progress = self.progress.clone();
        if progress
            .wait_for(|all| all.iter().all(|kind| kind.caught_up))
            .await
            .is_err()
        {
            std::future::pending().await
        }
    }

    pub fn cni_config_installed(&self) {
        self.cni_config.store(true, Ordering::Relaxed);
    }

    /// Empty when ready.
    pub fn waiting_for(&self) -> Vec<String> {
        let mut waits = Vec::new();
        let all = *self.progress.borrow();
        for (kind, progress) in Kind::ALL.into_iter().zip(all) {
            if progress.caught_up {
                continue;
            }
            waits.push(match (progress.in_sync, kind) {
                (true, _) => format!("{} rows to be written to the kernel", kind.name()),
                (false, Kind::Policy) => format!("{}: {}", source(kind), self.policy.outage()),
                (false, Kind::Egress) => format!("{}: {}", source(kind), self.egress.awaited()),
                (false, _) => source(kind).to_owned(),
            });
        }
        if !self.cni_config.load(Ordering::Relaxed) {
            waits.push("the CNI config to be installed".to_owned());
        }
        waits
    }
}

fn source(kind: Kind) -> &'static str {
    match kind {
        Kind::Node => "this Node's Pod CIDR and address, from the API server",
        Kind::Peer => "the other Nodes, from the API server",
        Kind::Egress => "the sources of Egress",
        Kind::Policy => "this Node's policies",
        Kind::Pod => "the record of this Node's Pods",
        Kind::LocalPort => "this Node's Pods and their Services, for NodePortLocal",
        Kind::Service => "Services and EndpointSlices, from the API server",
    }
}
