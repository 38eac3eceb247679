//! The Service proxy: a Service row for each port of each ClusterIP, with the endpoints that Pods on
//! this Node may be sent to. With `proxyAll` there are rows for NodePorts, external IPs and load
//! balancers too, and the Node answers health checks.

mod addresses;
mod aliases;
mod choice;
mod claims;
mod directory;
mod exposure;
mod health;
mod index;
mod service;
mod slice;

use std::convert::Infallible;
use std::mem;
use std::net::IpAddr;
use std::pin::pin;
use std::time::Instant;

use futures::StreamExt;
use kube::Client;
use kube::runtime::watcher;
use seine_api::config::ProxyConfig;
use seine_host::Observer;
use seine_kubernetes::Change;
use seine_model::{DualStack, Kind};
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;

use crate::egress::Listing;
use crate::reconcile::Rows;
use crate::{Error, Options};
use addresses::NodePortAddresses;
use aliases::Aliases;
pub use directory::{Directory, Served, serve};
pub use health::Figures;
use health::Health;
use index::Index;
pub use service::port_number;

/// Kubernetes puts this label on the slices of headless Services, which no proxy needs.
const NOT_HEADLESS: &str = "!service.kubernetes.io/headless";

/// What the proxy needs of this Node's object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    /// For topology hints.
    pub zone: Option<Box<str>>,
    pub addresses: DualStack<IpAddr>,
    /// It is about to be removed from the cluster, or has been.
    pub leaving: bool,
}

/// The proxy's ties to other parts of the agent.
pub struct Shared {
    pub location: watch::Receiver<Option<Location>>,
    pub address_changes: watch::Receiver<()>,
    /// Gets the addresses that are left to another proxy.
    pub left: watch::Sender<Listing<Vec<IpAddr>>>,
    pub directory: Directory,
}

pub struct Feature<'a> {
    config: &'a ProxyConfig,
    node_name: &'a str,
    rows: &'a Rows,
    observer: &'a Observer,
    all: Option<ProxyAll>,
}

/// What only `proxyAll` needs.
struct ProxyAll {
    aliases: Aliases,
    addresses: NodePortAddresses,
    health: Option<Health>,
}

impl<'a> Feature<'a> {
    /// Adopts the aliases in the kernel, so it comes before the first write. `None` where the proxy
    /// is off.
    pub fn new(
        options: &'a Options,
        rows: &'a Rows,
        observer: &'a Observer,
    ) -> Result<Option<Self>, Error> {
        let Some(config) = &options.config.proxy else {
            // No Service is wanted, which removes those of an agent that had the proxy on.
            rows.in_sync(Kind::Service);
            return Ok(None);
        };
        let all = match &config.all {
            Some(all) => Some(ProxyAll {
                aliases: Aliases::new(observer.aliases()?),
                addresses: NodePortAddresses::new(all.node_port_addresses.clone()),
                health: Health::new(all, rows.services_settled()),
            }),
            None => None,
        };
        Ok(Some(Self {
            config,
            node_name: &options.node_name,
            rows,
            observer,
            all,
        }))
    }

    /// `None` where no health checks are answered.
    pub fn figures(&self) -> Option<watch::Receiver<Figures>> {
        Some(self.all.as_ref()?.health.as_ref()?.figures())
    }

    pub async fn run(mut self, client: Client, mut shared: Shared) -> Infallible {
        let (config, node_name, rows) = (self.config, self.node_name, self.rows);
        let mut services = pin!(seine_kubernetes::watch(
            client.clone(),
            watcher::Config::default(),
            |object| Some(service::split(object, config))
        ));
        let mut slices = pin!(seine_kubernetes::watch(
            client,
            watcher::Config::default().labels(NOT_HEADLESS),
            |object| { slice::project(object, node_name, config.prefer_same_node) }
        ));
        let mut addresses = pin!(addresses::follow(self.observer, shared.address_changes));
        let mut settled = rows.services_settled();
        let mut retry = tokio::time::interval(health::RETRY);
        retry.set_missed_tick_behavior(MissedTickBehavior::Delay);

        let index = || shared.directory.0.borrow_mut();
        // Those that Egress has not been told of.
        let mut left = Vec::new();
        let (mut has_services, mut has_slices, mut has_location) = (false, false, false);
        let (mut in_sync, mut written) = (false, false);
        let mut has_addresses = self.all.is_none();
        loop {
            tokio::select! {
                Some(changes) = services.next() => {
                    for Change { name, now } in changes {
                        let (own, others) = now.map_or((None, None), |it| (it.own, it.left));
                        left.push(Change { name: name.clone(), now: others });
                        index().set_service(Change { name, now: own });
                    }
                    has_services = true;
                }
                Some(changes) = slices.next() => {
                    changes.into_iter().for_each(|change| index().set_slice(change));
                    has_slices = true;
                }
                Ok(()) = shared.location.changed() => {
                    if let Some(location) = shared.location.borrow_and_update().clone() {
                        if let Some(health) = self.health() {
                            health.set_leaving(location.leaving);
                        }
                        index().set_location(location);
                        has_location = true;
                    }
                }
                Some(own) = addresses.next(), if self.all.is_some() => {
                    if let Some(all) = &mut self.all {
                        rows.update(all.addresses.set(&own));
                        if let Some(health) = &mut all.health {
                            health.set_addresses(all.addresses.chosen().clone());
                        }
                    }
                    index().set_host_addresses(own);
                    has_addresses = true;
                }
                true = async { settled.wait_for(Option::is_some).await.is_ok() }, if !written => {
                    written = true;
                    if let Some(health) = self.health() {
                        health.open();
                    }
                }
                _ = retry.tick(), if self.health().is_some_and(|it| it.is_blocked()) => {
                    if let Some(health) = self.health() {
                        health.retry();
                    }
                }
            }
            // When proxyAll is turned on, a load balancer's address must have its rows before it
            // loses its exemption.
            if has_services && (written || self.all.is_none()) {
                (shared.left).send_if_modified(|all| all.apply(mem::take(&mut left)));
            }
            if has_services && has_slices && has_location && has_addresses {
                self.send(&mut index());
                if !mem::replace(&mut in_sync, true) {
                    rows.in_sync(Kind::Service);
                }
            }
        }
    }

    fn send(&mut self, index: &mut Index) {
        let (mut updates, rows) = (index.take_updates(), self.rows);
        if let Some(all) = &mut self.all {
            all.aliases.assign(&mut updates, Instant::now());
        }
        rows.update(updates);
        if let Some(health) = self.health() {
            for (port, check) in index.take_checks() {
                health.set_check(port, check, |frontends| rows.receipt(frontends));
            }
        }
    }

    fn health(&mut self) -> Option<&mut Health> {
        self.all.as_mut()?.health.as_mut()
    }
}

#[cfg(test)]
mod tests;
