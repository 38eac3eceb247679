//! From another build to this one and back, under traffic. `make test-upgrade` builds the other.

#![cfg(test)]

use std::collections::BTreeSet;
use std::env;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use seine_e2e::{
    AWAY, Cluster, Entrance, HOME, Objects, PodSpec, Protocol, Sentry, Server, Service, Stack,
    eventually, repeating, without_loss_on,
};
use seine_lab::{IpFamily, Lab, Options};
use serde_json::{Value, json};

const EGRESS_IP: [u8; 4] = [198, 18, 0, 2];
const EGRESS: &str = "
apiVersion: crd.antrea.io/v1beta1
kind: ExternalIPPool
metadata: {name: kept}
spec: {ipRanges: [{start: 198.18.0.2, end: 198.18.0.2}], nodeSelector: {}}
---
apiVersion: crd.antrea.io/v1beta1
kind: Egress
metadata: {name: kept}
spec: {appliedTo: {podSelector: {}}, externalIPPool: kept}
";

/// The lab tags the other build with this one's version.
const STEPS: [(&str, &[&str]); 3] = [
    ("new controllers", &["controllerImage.tag=next"]),
    (
        "new agents",
        &[
            "agentImage.tag=next",
            concat!("controllerImage.tag=", env!("CARGO_PKG_VERSION")),
        ],
    ),
    ("both new", &["agentImage.tag=next"]),
];

fn policy(denied: u16, priority: usize) -> String {
    format!(
        "
apiVersion: crd.antrea.io/v1beta1
kind: NetworkPolicy
metadata: {{name: kept, namespace: default}}
spec:
  priority: {priority}
  appliedTo: [{{podSelector: {{}}}}]
  ingress:
  - {{name: shut, action: Drop, from: [{{podSelector: {{}}}}], ports: [{{port: {denied}}}, {{port: {denied}, protocol: UDP}}]}}
  - {{name: open, action: Allow}}
"
    )
}

fn ports_of(cluster: &Cluster, pod: &Stack) -> Result<Value> {
    let pod = cluster.get(&format!("pod/{}", pod.name))?;
    let text = pod["metadata"]["annotations"]["nodeportlocal.antrea.io"].as_str();
    Ok(serde_json::from_str(text.context("it has no ports")?)?)
}

/// All that the first build stored, and that no later one may change.
fn stored(cluster: &Cluster) -> Result<Value> {
    let pods = [&cluster.client, &cluster.near, &cluster.far].map(|pod| {
        let mut status = cluster.get(&format!("pod/{}", pod.name))?["status"].take();
        anyhow::Ok(json!([
            status["podIPs"].take(),
            status["containerStatuses"].take()
        ]))
    });
    let secret = |name| cluster.get(&format!("--namespace=kube-system secret/{name}"));
    let egress = cluster.get("egress/kept")?;
    Ok(json!({
        "pods": pods.into_iter().collect::<Result<Vec<_>>>()?,
        "ports": ports_of(cluster, &cluster.far)?,
        "egress": [egress["spec"], egress["status"]["egressNode"]],
        "secrets": [secret("seine-ca")?["data"], secret("seine-memberlist-keys")?["data"]],
    }))
}

fn packets_denied(cluster: &Cluster) -> Result<u64> {
    let mut policies = eventually("the agents to answer", || {
        cluster.seine("get networkpolicy kept -o json")?.json(0)
    })?;
    policies[0]["rules"][0]["packets"]
        .take()
        .as_u64()
        .context("no count")
}

fn conversions(cluster: &Cluster) -> usize {
    cluster
        .agent(HOME)
        .log()
        .matches("converting a map")
        .count()
}

fn upgrade(cluster: &Cluster, objects: &Objects<'_>) -> Result<()> {
    let Cluster {
        client,
        near,
        far,
        outside,
        lab,
        ..
    } = cluster;
    let [near_server, far_server, beyond] = Server::group([near, far, outside])?;
    let sticky = Service::create(cluster, json!({"spec": {"sessionAffinity": "ClientIP"}}))?;
    sticky.set_servers(&[&near_server, &far_server])?;
    let published = Service::selecting(cluster, "backend", far_server.port, json!({}))?;
    published
        .patch(json!({"metadata": {"annotations": {"nodeportlocal.antrea.io/enabled": "true"}}}))?;
    let ports = eventually("the Pod's ports", || ports_of(cluster, far))?;
    let port = |protocol: &str| {
        let mut entries = ports.as_array().into_iter().flatten();
        let entry = entries.find(|it| it["protocol"] == protocol && it["ipFamily"] == "IPv4");
        let port = entry
            .and_then(|it| it["nodePort"].as_u64())
            .context("no such port")?;
        anyhow::Ok(SocketAddr::new(lab.addresses(AWAY)?[0], port.try_into()?))
    };
    let local_port = Entrance {
        tcp: port("tcp")?,
        udp: port("udp")?,
    };

    let (mut sentry, denied) = (Sentry::default(), Server::free_port());
    for target in [near, far] {
        sentry.deny(
            client,
            target,
            seine_e2e::with_port(&target.addresses, denied),
        )?;
    }
    objects.apply(&policy(denied, 1))?;
    objects.submit(EGRESS)?;
    let leaves_from_its_egress = || {
        let seen = client.greet(Protocol::Udp, beyond.addresses[0])?.source;
        ensure!(seen == IpAddr::from(EGRESS_IP), "outside saw {seen}");
        Ok(())
    };
    eventually("the Egress", || {
        ensure!(
            cluster.get("egress/kept")?["status"]["egressNode"].is_string(),
            "it has no holder"
        );
        leaves_from_its_egress()
    })?;
    lab.prepare_upgrade("next")?;

    let (before, mut chosen) = (stored(cluster)?, BTreeSet::new());
    let steadily = || {
        chosen.insert(client.greet(Protocol::Udp, sticky.addresses[0])?.server);
        ensure!(chosen.len() == 1, "a client's affinity moved: {chosen:?}");
        leaves_from_its_egress()
    };
    let (mut priority, mut counted) = (1, 0);
    let mut settle = |step: &str| {
        lab.wait_ready()?;
        priority += 1;
        objects.apply(&policy(denied, priority))?;
        let [new] = cluster.pods([PodSpec::new("new", AWAY)])?;
        new.reaches(&near_server)?;
        assert_eq!(stored(cluster)?, before, "with {step}");
        let (old, new) = (counted, packets_denied(cluster)?);
        ensure!(
            new > old,
            "with {step}, a rule's count went from {old} to {new}"
        );
        counted = new;
        println!(
            "{step}: {new} packets denied, and {} maps converted on {HOME}",
            conversions(cluster)
        );
        Ok(conversions(cluster))
    };
    let steps = || {
        settle("the other build")?;
        let mut converted = Vec::new();
        for (step, values) in STEPS {
            lab.helm_upgrade(values)?;
            converted.push(settle(step)?);
        }
        lab.helm_rollback(1)?;
        converted.push(settle("the other build again")?);
        // A Pod's log goes with it, so these are of the agents that came at each step.
        let differs = env::var_os("SEINE_OTHER_LAYOUT").is_some();
        ensure!(
            !differs || converted[1] > 0 && converted[3] > 0,
            "no map was converted"
        );
        Ok(())
    };
    without_loss_on(cluster, &[(outside, local_port)], || {
        sentry.guard(|| repeating(steadily, steps))
    })
}

#[test]
fn an_upgrade_and_a_rollback_lose_no_packet_and_no_state() -> Result<()> {
    let other = env::var_os("SEINE_OTHER_BUILD").context("run it with `make test-upgrade`")?;
    let other = PathBuf::from(other);
    let cluster = Cluster::start(&Options {
        nodes: 2,
        ip_family: IpFamily::Dual,
        chart: Some(other.join("chart")),
        binaries: Some(other),
        ..Options::default()
    })?;
    let result = Objects::during(&cluster, |objects| upgrade(&cluster, objects));
    let result = result.map_err(|error| anyhow::anyhow!("{error:#}\n{}", cluster.log_tails()));
    Lab::stop()?;
    result
}
