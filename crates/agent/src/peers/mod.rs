//! The feature that follows Node objects: this Node's row, and a Peer row for each other Pod CIDR.

mod index;
pub mod network;
mod node;

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use seine_api::config::AgentConfig;
use seine_host::Observer;
use seine_model::{DualStack, Kind, NodeNetwork, TransportSelector, Update, WriteError};
use tokio::sync::watch;

use crate::egress::{Listing, NodeFacts};
use crate::proxy::Location;
use crate::reconcile::Rows;
use index::Index;
use network::Unusable;
use node::TRANSPORT_ANNOTATION;
pub use node::{NodeInfo, address};
use seine_kubernetes::{Change, ObjectName};

const PUBLISH_RETRY: Duration = Duration::from_secs(5);

type Projection = (NodeInfo, Option<NodeFacts>);

pub struct Feature<'a> {
    pub config: &'a AgentConfig,
    pub node_name: &'a str,
    pub rows: &'a Rows,
    pub observer: Observer,
    /// For the proxy. `None` until this Node's object has been seen.
    pub location: watch::Sender<Option<Location>>,
    /// For Egress, where that is on.
    pub nodes: Option<watch::Sender<Listing<NodeFacts>>>,
}

impl Feature<'_> {
    pub async fn run(&self, client: Client, link_changes: watch::Receiver<()>) -> Infallible {
        let unpublished = watch::Sender::new(None);
        tokio::select! {
            never = self.publish(Api::all(client.clone()), unpublished.subscribe()) => never,
            never = self.follow(client, link_changes, &unpublished) => never,
        }
    }

    async fn follow(
        &self,
        client: Client,
        mut link_changes: watch::Receiver<()>,
        unpublished: &watch::Sender<Option<DualStack<IpAddr>>>,
    ) -> Infallible {
        let mut nodes = pin!(seine_kubernetes::watch(
            client,
            Default::default(),
            |node: Node| Some(self.project(&node))
        ));
        let mut index = Index::new(
            ObjectName::new(None, self.node_name),
            self.config.transport.is_some(),
        );
        let mut network = None;
        let mut listed = false;
        let mut complaint = None;
        loop {
            let local_changed = tokio::select! {
                Some(changes) = nodes.next() => {
                    let before = index.local().cloned();
                    self.distribute(changes, &mut index);
                    !std::mem::replace(&mut listed, true) || index.local() != before.as_ref()
                }
                Ok(()) = link_changes.changed(), if listed => true,
            };
            // While the Node is unusable, as between two addresses, its last row stays in force.
            match local_changed.then(|| self.find_network(index.local())) {
                Some(Ok(found)) => {
                    complaint = None;
                    if network.as_ref() != Some(&found) {
                        self.announce(&found);
                        index.invalidate();
                        network = Some(found);
                    }
                }
                Some(Err(error)) => {
                    let error = WriteError::from(error);
                    if complaint.replace(error.clone()).as_ref() != Some(&error) {
                        tracing::warn!(node = self.node_name, %error, "waiting for this Node to be usable");
                    }
                }
                None => {}
            }
            let Some(network) = &network else { continue };
            self.rows.update(index.take_updates(network));
            if local_changed && index.local().is_none() {
                let leave = |location: &mut Location| location.leaving = true;
                self.location
                    .send_modify(|it| it.iter_mut().for_each(leave));
            }
            if local_changed && let Some(local) = index.local() {
                self.rows.in_sync(Kind::Peer);
                self.location.send_replace(Some(Location {
                    zone: local.zone.clone(),
                    addresses: local.addresses,
                    leaving: local.leaving,
                }));
                let wanted = self
                    .config
                    .transport
                    .as_ref()
                    .map(|_| network.transport.addresses);
                unpublished
                    .send_replace(wanted.filter(|wanted| *wanted != local.transport_addresses));
            }
        }
    }

    fn project(&self, node: &Node) -> Projection {
        let (info, published) = (NodeInfo::from(node), self.config.transport.is_some());
        let wanted = self.nodes.is_some();
        let facts = wanted.then(|| NodeFacts::new(node, &info, published));
        (info, facts)
    }

    fn distribute(&self, changes: Vec<Change<Projection>>, index: &mut Index) {
        let mut for_egress = Vec::new();
        for Change { name, now } in changes {
            let (info, facts) = now.unzip();
            for_egress.push(Change {
                name: name.clone(),
                now: facts.flatten(),
            });
            index.apply(Change { name, now: info });
        }
        if let Some(nodes) = &self.nodes {
            nodes.send_if_modified(|nodes| nodes.follow(for_egress));
        }
    }

    fn find_network(&self, local: Option<&NodeInfo>) -> Result<NodeNetwork, Unusable> {
        let local = local.ok_or(Unusable::NoNode)?;
        let by_address = TransportSelector::NodeAddresses(local.addresses);
        let transport = self
            .observer
            .transport(self.config.transport.as_ref().unwrap_or(&by_address))?;
        network::network(self.config, local.pod_cidrs, transport)
    }

    fn announce(&self, network: &NodeNetwork) {
        tracing::info!(
            pod_cidrs = %network.pod_cidrs,
            transport = %network.transport.interface,
            addresses = %network.transport.addresses,
            mtu = %network.mtu,
            "this Node's network",
        );
        self.rows.update([Update::Node(Box::new(network.clone()))]);
        self.rows.in_sync(Kind::Node);
    }

    /// Writes the transport's addresses to this Node's object whenever it lacks them.
    async fn publish(
        &self,
        nodes: Api<Node>,
        mut unpublished: watch::Receiver<Option<DualStack<IpAddr>>>,
    ) -> Infallible {
        while unpublished.changed().await.is_ok() {
            let Some(addresses) = *unpublished.borrow_and_update() else {
                continue;
            };
            let annotations = serde_json::json!({TRANSPORT_ANNOTATION: addresses.to_string()});
            let patch = Patch::Merge(serde_json::json!({"metadata": {"annotations": annotations}}));
            if let Err(error) = nodes
                .patch_status(self.node_name, &PatchParams::default(), &patch)
                .await
            {
                tracing::warn!(error = %WriteError::from(error), "cannot publish the transport addresses; will retry");
                tokio::time::sleep(PUBLISH_RETRY).await;
                unpublished.mark_changed();
            }
        }
        std::future::pending().await
    }
}
