//! `seine check`.

use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Result, ensure};
use seine_e2e::Setup::{self, Dual, Iptables, Ipv6};
use seine_e2e::{AWAY, Cluster, HOME, Objects, Server, Suite, eventually};

use super::has_line;

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Dual],
        a_cluster_that_runs_seine_passes_and_a_missing_image_does_not,
    );
    suite
        .alone(
            &[Setup::Egress, Ipv6, Iptables],
            a_working_installation_passes_each_check,
        )
        .extended();
    suite
        .alone(
            &[Dual],
            a_broken_path_fails_its_check_and_an_interrupted_run_leaves_nothing,
        )
        .extended();
}

fn leaves_nothing(cluster: &Cluster) -> Result<()> {
    eventually("the check's objects to go", || {
        let left =
            cluster.kubectl("get namespaces,pods,egresses --all-namespaces --output=name")?;
        ensure!(!left.contains("seine-check"), "{left}");
        Ok(())
    })
}

fn a_cluster_that_runs_seine_passes_and_a_missing_image_does_not(cluster: &Cluster) -> Result<()> {
    let server = Server::start(&cluster.far)?;
    let open = cluster.client.connect(server.addresses[0])?;
    let report = cluster
        .seine(&format!("check cluster --node {HOME}"))?
        .ends(0)?;
    has_line(&report, &format!("passed kernel-features {HOME}:"))?;
    has_line(&report, &format!("passed pod-cidrs {HOME},{AWAY}:"))?;
    open.echo(100)?;
    cluster.client.reaches(&server)?;

    // The kubelet refuses this name before it asks any registry.
    let report = cluster
        .seine(&format!(
            "check cluster --node {AWAY} --test-image NO_IMAGE"
        ))?
        .ends(1)?;
    has_line(&report, "give Seine's image with --test-image")?;
    leaves_nothing(cluster)
}

fn a_working_installation_passes_each_check(cluster: &Cluster) -> Result<()> {
    let outside = SocketAddr::new(cluster.outside.addresses[0], Server::free_port());
    let mut serve = Command::new(seine_lab::own_binary(None, "seine")?);
    serve.args(["probe", "serve", &outside.port().to_string()]);
    let mut server = cluster.outside.namespace.run(|| serve.spawn())??;
    let ran = cluster.seine(&format!("check installation --outside {outside}"));
    server.kill()?;
    server.wait()?;
    has_line(
        &ran?.ends(0)?,
        "13 passed, 0 failed, 0 with a warning, 0 skipped",
    )?;
    ensure!(!cluster.kubectl("get namespaces")?.contains("seine-check"));
    leaves_nothing(cluster)
}

fn a_broken_path_fails_its_check_and_an_interrupted_run_leaves_nothing(
    cluster: &Cluster,
) -> Result<()> {
    Objects::during(cluster, |objects| {
        objects.apply(
            "{apiVersion: crd.antrea.io/v1beta1, kind: ClusterNetworkPolicy, metadata: {name: in-the-way}, spec: {
                priority: 1, ingress: [{action: Drop}],
                appliedTo: [{namespaceSelector: {matchLabels: {app: seine-check}}, podSelector: {matchLabels: {name: far}}}]}}",
        )?;
        let ran =
            cluster.seine("check installation --run pod-to-pod-int --network-policy-delay 1s")?;
        let report = ran.ends(1)?;
        has_line(&report, "passed pod-to-pod-intranode")?;
        has_line(&report, "failed pod-to-pod-internode TCP from client")?;
        leaves_nothing(cluster)?;

        let run =
            cluster.start_seine("check installation --run internode --network-policy-delay 10m")?;
        eventually("its Pods to run", || {
            has_line(
                &cluster.kubectl("get pods --all-namespaces --selector=name=far")?,
                "Running",
            )
        })?;
        let process = nix::unistd::Pid::from_raw(run.child.id().cast_signed());
        nix::sys::signal::kill(process, nix::sys::signal::Signal::SIGINT)?;
        run.says("interrupted; its Namespace is deleted")?;
        leaves_nothing(cluster)
    })
}
