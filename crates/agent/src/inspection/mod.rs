//! All that the agent tells of itself: on its HTTP port, on its query socket, and in the API.
//! Nothing here changes a row.

mod files;
mod info;
mod listings;
mod metrics;
mod names;
mod status;
mod watch;

use std::fmt;
use std::sync::Arc;

use hyper::StatusCode;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use seine_api::query::Request;
use seine_api::query::server::{Refusal, Reply};
use tokio::sync::watch::Receiver;

pub use self::info::report_starting;
use self::metrics::{Proxied, Snapshot};
pub use self::status::starting;
pub use self::watch::Watchers;
use crate::egress::{Listing, NodeFacts};
use crate::policy::GroupUse;
use crate::readiness::Readiness;
use crate::reconcile::Rows;
use crate::{Options, egress, http, node_port_local, policy, proxy};

pub struct Inspector<'a> {
    pub options: &'a Options,
    pub rows: &'a Rows,
    pub readiness: Readiness,
    pub policy: Arc<policy::Feature>,
    pub egress: egress::Gauges,
    /// Empty where Egress is off.
    pub nodes: Receiver<Listing<NodeFacts>>,
    pub services: proxy::Directory,
    pub health_ports: Option<Receiver<proxy::Figures>>,
    pub local_ports: Option<Receiver<node_port_local::Figures>>,
    pub watchers: Watchers,
}

impl Inspector<'_> {
    /// Anyone may ask, so no answer names anything in the cluster.
    pub async fn respond(&self, path: String) -> http::Answer {
        if path != "/metrics" || !self.options.config.metrics {
            return http::probe(&path, || self.readiness.waiting_for());
        }
        match self.scrape().await {
            Ok(page) => http::response(StatusCode::OK, CONTENT_TYPE, page.into()),
            Err(error) => http::text(StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        }
    }

    pub async fn answer(&self, request: Request, reply: &mut Reply) -> Result<(), Refusal> {
        let policy = &self.policy;
        match request {
            Request::Status => reply.send(self.status().await).await,
            Request::FeatureGates => reply.send_all(self.options.config.feature_gates()).await,
            Request::Files => reply.send_all(self.files().await).await,
            Request::NetworkPolicies { pod } => {
                reply.send_all(policy.list(pod.as_ref()).await?).await
            }
            Request::AppliedToGroups => reply.send_all(policy.groups(GroupUse::AppliedTo)?).await,
            Request::AddressGroups => reply.send_all(policy.groups(GroupUse::Peer)?).await,
            Request::PodInterfaces => reply.send_all(policy.interfaces()).await,
            Request::Services { scope } => reply.send_all(self.services(&scope).await?).await,
            Request::EgressIps => reply.send_all(self.egress_ips()).await,
            Request::Members => reply.send_all(self.members()?).await,
            Request::Connections { scope } => self.connections(&scope, reply).await,
            Request::Flows { of } => reply.send_all(self.flows(of).await?).await,
            Request::Watch => self.watch(reply).await,
            Request::Lags | Request::Version | Request::LogLevel { .. } => {
                Err("that is not an agent's to answer".to_owned().into())
            }
        }
    }

    async fn scrape(&self) -> Result<String, fmt::Error> {
        let rows = self.rows;
        let proxied = rows.inspect(|reconciler, _| Proxied::count(reconciler.state()));
        let (counters, proxied) = tokio::join!(rows.counters(), proxied);
        let progress = *rows.progress().borrow();
        // The other figures matter most while the datapath cannot be read.
        Snapshot {
            datapath_is_up: counters.is_ok() && rows.outage().is_none(),
            counters: counters.unwrap_or_default(),
            progress,
            lag: rows.lag(),
            pass_seconds: rows.pass_seconds.clone(),
            proxied: proxied.unwrap_or_default(),
            policy: self.policy.figures(),
            egress: self.egress.figures(),
            health_ports: self.health_ports.as_ref().map(|it| *it.borrow()),
            local_ports: self.local_ports.as_ref().map(|it| *it.borrow()),
        }
        .render()
    }
}
