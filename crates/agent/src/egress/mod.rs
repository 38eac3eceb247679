//! Egress: which Egress IPs this Node holds, which destinations they leave alone, and their status.
//!
//! [`sources`] follows the API server and says what is wanted. The [`gossip`] thread alone decides
//! the rows of Egress IPs, and needs nothing from the rest once it has a plan and a key.

mod exemptions;
mod gossip;
mod keeper;
mod listing;
mod nodes;
mod objects;
mod plan;
mod report;
mod saved;
mod service_cidrs;
mod sockets;
mod sources;
mod status;
mod table;

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt};
use kube::Client;
use kube::runtime::watcher;
use seine_api::config::EgressConfig;
use seine_api::egress::KEY_SECRET;
use seine_host::Observer;
use seine_model::Kind;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::reconcile::Rows;
use crate::{Error, Options};
use gossip::{Gossip, Handle, Input};
use keeper::{Keeper, Start};
pub use listing::Listing;
pub use nodes::NodeFacts;
use report::Report;
pub use report::{Figures, Standing, View};
use saved::{Saved, Store};
pub use sources::Shared;

pub struct Feature<'a> {
    context: Context<'a>,
    store: Store,
    saved: watch::Receiver<Saved>,
    thread: LocalBoxFuture<'static, Result<Infallible, Error>>,
}

struct Context<'a> {
    options: &'a Options,
    config: &'a EgressConfig,
    rows: &'a Rows,
    observer: &'a Observer,
    gossip: Handle,
    report: watch::Receiver<Report>,
    /// The sources that are not listed yet.
    awaited: watch::Sender<Vec<&'static str>>,
}

/// For readiness and the metrics. The default is for where Egress is off.
#[derive(Clone, Default)]
pub struct Gauges(Option<(watch::Receiver<Report>, watch::Receiver<Vec<&'static str>>)>);

impl<'a> Feature<'a> {
    /// Starts to renew and to gossip from what the last agent left. `None` where Egress is off.
    pub fn start(
        options: &'a Options,
        rows: &'a Rows,
        observer: &'a Observer,
    ) -> Result<Option<Self>, Error> {
        let store = Store::new(&options.node_name, &options.state_dir);
        let Some(config) = &options.config.egress else {
            // No row is wanted, which removes those of an agent that had Egress on.
            rows.in_sync(Kind::Egress);
            store.discard();
            return Ok(None);
        };
        let (gossip, inbox) = gossip::channel().map_err(Error::Process)?;
        let writes = gossip.clone();
        rows.follow_egress(move |outcome| writes.send(Input::Written(outcome)));

        let saved = store.load();
        let start = Start {
            name: options.node_name.clone(),
            port: config.cluster_port,
            fallback: config.mode.fallback_to_node,
            found: observer.egress()?,
            layout: saved.plan.clone().map(Arc::new),
            keys: saved.keys.clone(),
        };
        if let Some(link) = saved.link.clone().filter(|_| start.found.is_some()) {
            gossip.send(Input::Subnets(observer.subnets(&link.interface)?));
            gossip.send(Input::Link(link));
        }
        // The standard library keys its hashers from the system's random source.
        let seed = RandomState::new().hash_one(());
        let keeper = Keeper::new(start, seed, Instant::now());
        let (reports, report) = watch::channel(Report::default());
        let (saves, saved) = watch::channel(saved);
        let thread = Gossip::new(
            inbox,
            keeper,
            config.cluster_port,
            rows.clone(),
            (reports, saves),
        );
        Ok(Some(Self {
            thread: crate::spawn("gossip", move || thread.run())?.boxed_local(),
            store,
            saved,
            context: Context {
                options,
                config,
                rows,
                observer,
                gossip,
                report,
                awaited: watch::Sender::default(),
            },
        }))
    }

    pub fn gauges(&self) -> Gauges {
        let Context {
            report, awaited, ..
        } = &self.context;
        Gauges(Some((report.clone(), awaited.subscribe())))
    }

    pub async fn run(self, client: Client, shared: Shared) -> Result<Infallible, Error> {
        let (context, ranges) = (&self.context, watch::Sender::default());
        tokio::select! {
            result = self.thread => result,
            never = self.store.keep(self.saved) => match never {},
            never = context.follow_keys(client.clone()) => match never {},
            never = service_cidrs::follow(client.clone(), &ranges) => match never {},
            never = sources::follow(context, client, shared, ranges.subscribe()) => match never {},
        }
    }
}

impl Context<'_> {
    /// Bad keys change nothing, so a mistake in the Secret parts no Nodes.
    async fn follow_keys(&self, client: Client) -> Infallible {
        let namespace = &self.options.namespace;
        let by_name = watcher::Config::default().fields(&format!("metadata.name={KEY_SECRET}"));
        let project = |secret| Some(objects::keys(&secret));
        let mut secret = pin!(seine_kubernetes::watch_in(
            client, namespace, by_name, project
        ));
        let mut last = None;
        while let Some(changes) = secret.next().await {
            let keys = changes.into_iter().find_map(|change| change.now);
            let keys =
                keys.unwrap_or_else(|| Err("does not exist; the controller creates it".into()));
            if last.replace(keys.clone()).as_ref() == Some(&keys) {
                continue;
            }
            match keys {
                Ok(keys) => {
                    info!(keys = keys.len(), "read the gossip keys");
                    self.gossip.send(Input::Keys(keys));
                }
                Err(problem) => warn!(
                    "the Secret {namespace}/{KEY_SECRET} {problem}; gossip goes on with the last keys, or waits for one"
                ),
            }
        }
        std::future::pending().await
    }
}

impl Gauges {
    pub fn figures(&self) -> Option<Figures> {
        self.0.as_ref().map(|(report, _)| report.borrow().figures)
    }

    /// `None` where Egress is off.
    pub fn view(&self) -> Option<View> {
        (self.0.as_ref()).map(|(report, _)| report.borrow().view.clone())
    }

    /// Why the rows are not complete.
    pub fn awaited(&self) -> String {
        let sources = self.0.as_ref().map(|(_, it)| it.borrow().join(", "));
        let sources = sources.filter(|sources| !sources.is_empty());
        sources.unwrap_or_else(|| "a first round of gossip".to_owned())
    }
}
