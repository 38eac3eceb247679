//! No outage of any component opens the network. Here are the policies that must stay in force,
//! and the signs of an outage and of recovery.

mod agents;
mod controllers;
mod reboot;
mod switch;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::{fs, slice};

use anyhow::{Result, ensure};
use seine_e2e::matrix::{Matrix, Outcome, Path, Port};
use seine_e2e::{
    AWAY, Cluster, Grid, HOME, Object, PodSpec, Protocol, Sentry, Server, Suite, eventually,
};
use seine_lab::Node;

use crate::policy::yaml::{antrea_policy, kubernetes_policy};

pub fn register(suite: &mut Suite) {
    agents::register(suite);
    controllers::register(suite);
    reboot::register(suite);
    switch::register(suite);
}

/// `$x` hears only `$y`, and `$z` dials only `$y`. Both allow by selector, so a loss of members
/// shows as well as a loss of rules. The probes use ports 81 and 82, and leave 80 to matrices.
fn enforce<'a>(grid: &'a Grid) -> Result<Sentry<'a>> {
    let mut sentry = Sentry::default();
    // Ingress on one Node, ingress across two in each direction, and egress.
    for (from, to) in [
        ("y/b", "x/a"),
        ("y/a", "x/a"),
        ("y/b", "x/b"),
        ("z/a", "y/a"),
    ] {
        sentry.allow(grid.pod(from), grid.addresses(to, 82));
        sentry.deny(grid.pod(from), grid.pod(to), grid.addresses(to, 81))?;
    }
    let ingress = "
        priority: 1
        appliedTo: [{podSelector: {}}]
        ingress:
        - action: Allow
          from: [{namespaceSelector: {matchLabels: {ns: 'y'}}}]
          ports: [{port: 80}, {protocol: UDP, port: 80}, {port: 82}, {protocol: UDP, port: 82}]
        - {action: Drop}";
    let egress = "
        podSelector: {}
        policyTypes: [Egress]
        egress:
        - to: [{namespaceSelector: {matchLabels: {ns: 'y'}}}]
          ports: [{port: 80}, {protocol: UDP, port: 80}, {port: 82}, {protocol: UDP, port: 82}]";
    grid.apply(&(kubernetes_policy("z/standing", egress) + &antrea_policy("x/standing", ingress)))?;
    grid.matrix().becomes(on_port_80)?;
    Ok(sentry)
}

fn on_port_80(path: &Path) -> Outcome {
    Outcome::dropped_if(
        (path.to("x/*") && !path.from("y/*")) || (path.from("z/*") && !path.to("y/*")),
    )
}

/// A policy for some Pods of `$y`, which is on both Nodes, and the paths that it drops.
fn temporary_policy(grid: &Grid, name: &str, selector: &str) -> Result<(Object, Matrix)> {
    let spec = format!(
        "
        priority: 1
        appliedTo: [{{podSelector: {selector}}}]
        egress:
        - action: Drop
          to: [{{namespaceSelector: {{matchLabels: {{ns: z}}}}}}]
          ports: [{{port: 82}}]"
    );
    let mut stored = grid.apply(&antrea_policy(&format!("y/{name}"), &spec))?;
    let mut paths = grid.matrix_on(&[Port::Tcp(82)]);
    paths.sources.retain(|party| party.is("y/*"));
    paths.targets.retain(|party| party.is("z/*"));
    Ok((stored.remove(0), paths))
}

/// Shows that writes still reach both Nodes: a policy is Realized, and its first packet obeys.
fn a_new_policy_works(grid: &Grid) -> Result<()> {
    let port = Server::free_port();
    let spec = format!(
        "  {{priority: 1, appliedTo: [{{podSelector: {{}}}}], \
         ingress: [{{action: Reject, ports: [{{protocol: UDP, port: {port}}}]}}]}}"
    );
    let policy = grid.expand(&antrea_policy(&format!("y/later-{port}"), &spec));
    // The API server may still send it to a controller that has just gone.
    let stored = eventually("admission", || grid.objects.submit(&policy))?;
    grid.objects.wait(&stored[0])?;
    for to in ["y/a", "y/b"] {
        let to = SocketAddr::new(grid.pod(to).addresses[0], port);
        let answer = grid.pod("x/b").greet(Protocol::Udp, to);
        // Without the policy, the closed port would refuse it in other words.
        let prohibited = ErrorKind::HostUnreachable;
        ensure!(
            matches!(&answer, Err(error) if error.kind() == prohibited),
            "{answer:?}"
        );
    }
    Ok(())
}

/// Waits until each agent's stream is up, or down.
fn agents_are_connected(cluster: &Cluster, connected: bool) -> Result<()> {
    [HOME, AWAY].into_iter().try_for_each(|node| {
        eventually(&format!("connected={connected} on {node}"), || {
            let now = cluster.agent(node).metric("seine_controller_connected")?;
            ensure!(now == u64::from(connected), "it is {now}");
            Ok(())
        })
    })
}

/// Creates a Pod that must not get a network yet, and waits for an Event that gives `reasons`.
fn waiting_pod(cluster: &Cluster, pod: &PodSpec, reasons: &[&str]) -> Result<()> {
    cluster.apply(slice::from_ref(pod.object()))?;
    let name = pod.name();
    eventually(&format!("an Event about {name}"), || {
        let about = format!("involvedObject.name={name},reason=FailedCreatePodSandBox");
        let events = cluster.kubectl(&format!(
            "get events --all-namespaces --field-selector={about}"
        ))?;
        ensure!(
            reasons.iter().all(|reason| events.contains(reason)),
            "there are {events:?}"
        );
        Ok(())
    })?;
    let pods = cluster.get(&format!(
        "pods --all-namespaces --field-selector=metadata.name={name}"
    ))?;
    let status = &pods["items"][0]["status"];
    ensure!(
        status["phase"] == "Pending" && status["podIP"].is_null(),
        "{name} is {status}"
    );
    Ok(())
}

fn saved_view(cluster: &Cluster, node: Node) -> Result<PathBuf> {
    Ok(cluster
        .lab
        .node_root(node)?
        .join("var/lib/seine/policy.view"))
}

/// Waits until the saved view is current and names the policy, or does not.
fn is_saved(cluster: &Cluster, node: Node, policy: &str, saved: bool) -> Result<()> {
    let marker = cluster
        .lab
        .node_root(node)?
        .join("run/seine/policy.unsaved");
    eventually(&format!("saved={saved} for {policy} on {node}"), || {
        let view = fs::read(saved_view(cluster, node)?)?;
        ensure!(
            String::from_utf8_lossy(&view).contains(policy) == saved,
            "it is not so"
        );
        ensure!(!marker.exists(), "a save is due");
        Ok(())
    })
}
