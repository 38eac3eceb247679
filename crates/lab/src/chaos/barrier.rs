//! Shows that every Node has heard of all that has happened to the Pods.
//!
//! A Node that was cut off, or a kube-controller-manager that lost its API server, goes through old
//! changes late. A Service can then work, lose its endpoint and get it back. So a label is moved from
//! one server to another, and that change arrives behind the others.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use super::Run;
use super::census::items;
use super::connections::{client, server};
use crate::api::Session;
use crate::error::Context;
use crate::{Error, Node, Result, api, echo};

/// Of the label, and of the Service that selects it.
pub const NAME: &str = "barrier";

#[derive(Default)]
pub struct Barriers(AtomicUsize);

pub struct Barrier<'a> {
    run: &'a Run<'a>,
    /// Whose server gets the label.
    node: Node,
}

impl Barriers {
    pub fn next<'a>(&self, run: &'a Run<'a>) -> Barrier<'a> {
        let nodes = Vec::from_iter(run.outages.keys());
        let node = *nodes[self.0.fetch_add(1, Ordering::Relaxed) % nodes.len()];
        Barrier { run, node }
    }
}

impl Barrier<'_> {
    /// Fails until the kubelets have said their last word on the standing Pods.
    pub fn send(&self) -> Result<()> {
        let (run, pods) = (self.run, self.run.census.known().pods.clone());
        let nodes = || run.outages.keys().copied();
        for name in nodes().flat_map(|it| [client(it), server(it)]) {
            if (pods.get(&name)).is_none_or(|it| it.is_of_an_earlier_boot(run.lab)) {
                return Err(Error::Failed(format!(
                    "kubelet has not reported {name} as running"
                )));
            }
        }
        let api = Session::open(run.lab)?;
        nodes().try_for_each(|node| {
            let path = format!("/api/v1/namespaces/{}/pods/{}", run.namespace, server(node));
            let label = (node == self.node).then_some("here");
            api.merge(&path, &json!({"metadata": {"labels": {NAME: label}}}))
        })
    }

    pub fn require_passed(&self) -> Result<()> {
        let (run, wanted) = (self.run, server(self.node));
        let slices = api::list(
            run.lab,
            &format!(
                "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices?labelSelector=kubernetes.io/service-name={NAME}",
                run.namespace
            ),
        )?;
        let endpoints = Vec::from_iter(slices.iter().flat_map(|it| items(&it["endpoints"])));
        if endpoints.is_empty()
            || endpoints
                .iter()
                .any(|it| it["targetRef"]["name"] != *wanted)
        {
            return Err(Error::Failed(
                "Kubernetes has not updated the EndpointSlices".into(),
            ));
        }
        let known = run.census.known();
        let (pods, addresses) = (known.pods.clone(), known.cluster_ips.get(NAME).cloned());
        drop(known);
        let addresses = addresses.ok_or_else(|| Error::Failed(format!("no Service {NAME}")))?;
        for &node in run.outages.keys() {
            let behind = || Error::Failed(format!("{node} has old endpoints"));
            let network = &pods.get(&client(node)).ok_or_else(behind)?.network;
            for &address in &addresses {
                let dialled = network.run(|| echo::dial((address, echo::PORT).into()))?;
                let (_, greeting) =
                    dialled.could_not(format_args!("reach a Service from {node}"))?;
                if greeting.server != wanted {
                    return Err(behind());
                }
            }
        }
        Ok(())
    }
}
