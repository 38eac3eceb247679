//! The tour's policy steps: a policy turns Realized, blocks one client, and goes.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use serde_json::json;

use super::{PROPAGATION, Tour, expect, greet};
use crate::echo::{self, PORT};
use crate::workload::{Pod, Workload};
use crate::{Error, Result, wait_for};

const NAME: &str = "reject-client";

/// `near` and `far` are the web Pods. The client has reached both.
pub fn show(tour: &Tour, workload: &Workload, near: &Pod, far: &Pod) -> Result<()> {
    let policy = format!("networkpolicies.crd.antrea.io/{NAME}");
    let kubectl = |words: &[&str]| {
        let object = [&policy, "--namespace", &workload.namespace];
        tour.lab.kubectl().run(words.iter().chain(&object))
    };
    tour.step("Policy turns Realized", || {
        workload.create(&json!({
            "apiVersion": "crd.antrea.io/v1beta1",
            "kind": "NetworkPolicy",
            "metadata": {"name": NAME},
            "spec": {
                "priority": 1,
                "appliedTo": [{"podSelector": {"matchLabels": {"app": "web"}}}],
                "ingress": [{
                    "action": "Reject",
                    "from": [{"podSelector": {"matchLabels": {"app": "client"}}}],
                }],
            },
        }))?;
        let timeout = format!("--timeout={}s", PROPAGATION.as_secs());
        let waited = kubectl(&["wait", "--for=jsonpath={.status.phase}=Realized", &timeout]);
        let status = &workload.get(&policy)?["status"];
        waited.map_err(|error| Error::Failed(format!("{error}; the status is {status}")))?;
        let (current, desired) = (
            &status["currentNodesRealized"],
            &status["desiredNodesRealized"],
        );
        let span = if near.node == far.node { 1 } else { 2 };
        expect(
            *current == span && *desired == span,
            format!("{NAME}, applied to the web Pods, is in force on {current} of {desired} Nodes"),
        )
    })?;
    tour.each("Policy blocks", &far.addresses, |to| {
        blocked(&tour.client, near, to)
    })?;
    tour.step("Policy deleted", || {
        kubectl(&["delete"])?;
        for pod in [near, far] {
            wait_for(&format!("{} to answer", pod.name), PROPAGATION, || {
                greet(&tour.client.network, pod.addresses[0])
            })?;
        }
        Ok(format!(
            "client reaches {} and {} again",
            near.name, far.name
        ))
    })
}

/// One attempt each, with no wait: that is what Realized promises.
fn blocked(client: &Pod, other: &Pod, to: IpAddr) -> Result<String> {
    let start = Instant::now();
    match client
        .network
        .run(|| echo::dial(SocketAddr::new(to, PORT)))?
    {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(format!(
            "client's first try at {to} was refused in {:.1?}, while {} reached {} there",
            start.elapsed(),
            other.name,
            greet(&other.network, to)?.server,
        )),
        Err(error) => Err(Error::Failed(format!("client was not refused: {error}"))),
        Ok((_, greeting)) => Err(Error::Failed(format!("client reached {}", greeting.server))),
    }
}
