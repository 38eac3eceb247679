//! The Service proxy: a Service row for each port of each ClusterIP, with the endpoints that Pods on
//! this Node may be sent to.

mod choice;
mod index;
mod service;
mod slice;

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;

use futures::StreamExt;
use kube::Client;
use kube::runtime::watcher;
use seine_api::config::ProxyConfig;
use seine_kubernetes::Change;
use seine_model::Kind;
use tokio::sync::watch;

use crate::egress::Listing;
use crate::reconcile::Rows;
use index::Index;

/// Kubernetes puts this label on the slices of headless Services, which no proxy needs.
const NOT_HEADLESS: &str = "!service.kubernetes.io/headless";

/// Where this Node is, for topology hints.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub zone: Option<Box<str>>,
}

/// `left` gets the addresses that are left to another proxy.
pub async fn run(
    client: Client,
    config: &ProxyConfig,
    node_name: &str,
    mut location: watch::Receiver<Option<Location>>,
    left: watch::Sender<Listing<Vec<IpAddr>>>,
    rows: &Rows,
) -> Infallible {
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
    let mut index = Index::default();
    let (mut has_services, mut has_slices, mut has_location) = (false, false, false);
    let mut in_sync = false;
    loop {
        tokio::select! {
            Some(changes) = services.next() => {
                let mut others = Vec::new();
                for Change { name, now } in changes {
                    let (own, left) = now.map_or((None, None), |it| (it.own, it.left));
                    others.push(Change { name: name.clone(), now: left });
                    index.set_service(Change { name, now: own });
                }
                left.send_if_modified(|left| left.apply(others));
                has_services = true;
            }
            Some(changes) = slices.next() => {
                changes.into_iter().for_each(|change| index.set_slice(change));
                has_slices = true;
            }
            Ok(()) = location.changed() => {
                if let Some(location) = location.borrow_and_update().clone() {
                    index.set_location(location);
                    has_location = true;
                }
            }
        }
        if has_services && has_slices && has_location {
            rows.update(index.take_updates());
            if !std::mem::replace(&mut in_sync, true) {
                rows.in_sync(Kind::Service);
            }
        }
    }
}

#[cfg(test)]
mod tests;
