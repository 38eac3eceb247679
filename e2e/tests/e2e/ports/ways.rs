//! A backend, and every way to it through a port of a Node.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result, ensure};
use seine_e2e::{
    AWAY, Cluster, Entrance, Exposed, HOME, Objects, PodSpec, Server, Stack, eventually, unique,
    with_port, without_loss_on,
};
use seine_lab::Node;
use serde_json::{Value, json};

use super::published::{Published, publishing, service_ports};
use crate::policy::yaml::default_policy;

/// A port that no other test gives a Pod as its hostPort.
pub fn free_host_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(21000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// An overlay for a container, which maps `host_port` to `port` for both protocols.
pub fn mapping(host_port: u16, port: u16) -> Value {
    let entry =
        |protocol| json!({"protocol": protocol, "hostPort": host_port, "containerPort": port});
    json!({"ports": [entry("TCP"), entry("UDP")]})
}

pub fn node_of(cluster: &Cluster, pod: &Stack) -> Result<Stack> {
    cluster.node(pod.node.context("it has no Node")?)
}

/// A Pod whose label `app` no other has, and that label's value.
pub fn only_pod(cluster: &Cluster, node: Node) -> Result<(Stack, String)> {
    let app = unique("app");
    let [pod] = cluster.pods([PodSpec::new("backend", node).app(&app)])?;
    Ok((pod, app))
}

/// Returns once the object is gone, which is after its sandbox.
pub fn delete(cluster: &Cluster, pod: &Stack) -> Result<()> {
    cluster
        .kubectl(&format!("delete pod {}", pod.name))
        .map(drop)
}

/// Kills the Pod's sandbox, so that kubelet makes another.
pub fn kill_sandbox(cluster: &Cluster, pod: &Stack) -> Result<()> {
    let node = pod.node.context("it has no Node")?;
    let ctr = |words: &[&str]| {
        let mut command = cluster.lab.node_command(node, "ctr")?;
        let output = command.arg("--namespace=k8s.io").args(words).output()?;
        ensure!(output.status.success(), "ctr {words:?} gave {output:?}");
        Ok(String::from_utf8(output.stdout)?)
    };
    let filter = format!(
        r#"labels."io.kubernetes.pod.name"=={},labels."io.cri-containerd.kind"==sandbox"#,
        pod.name
    );
    let id = ctr(&["containers", "list", "--quiet", &filter])?;
    ctr(&["tasks", "kill", "--signal=SIGKILL", id.trim()]).map(drop)
}

/// Waits until the Pod runs in another sandbox than `old`.
pub fn next_sandbox(cluster: &Cluster, old: &Stack) -> Result<Stack> {
    let identity = |stack: &Stack| fs::metadata(stack.namespace.path()).map(|file| file.ino());
    eventually(&format!("a new sandbox for {}", old.name), || {
        let new = cluster.pod(&old.name)?;
        ensure!(identity(&new)? != identity(old)?, "it has the old one");
        Ok(new)
    })
}

/// Denies the Pods with the label `app` everything, but for what the ingress rule `allowed` matches.
pub fn deny_by_default(objects: &Objects, app: &str, allowed: Value) -> Result<()> {
    let mut allow = allowed;
    allow["action"] = "Allow".into();
    let spec = json!({
        "priority": 1,
        "appliedTo": [{"podSelector": {"matchLabels": {"app": app}}}],
        "ingress": [allow, {"action": "Drop"}],
        "egress": [{"action": "Drop"}],
    });
    objects
        .apply(&default_policy(app, &format!("  {spec}")))
        .map(drop)
}

/// A policy rule's `ports`, for both protocols.
pub fn rule_ports(port: u16) -> Value {
    json!([{"protocol": "TCP", "port": port}, {"protocol": "UDP", "port": port}])
}

/// The entrances of one server. Each list has the lab's families in turn.
pub struct Ways {
    pub server: Server,
    /// A NodePort with the policy Cluster, at each Node.
    pub cluster: Vec<Entrance>,
    /// One with the policy Local, at the server's Node.
    pub local: Vec<Entrance>,
    /// By NodePortLocal.
    pub published: Vec<Entrance>,
}

impl Ways {
    /// Starts a server in a Pod with the label `app`. Returns once `outside` reaches it every way.
    pub fn to(cluster: &Cluster, pod: &Stack, app: &str) -> Result<Self> {
        let server = Server::start(pod)?;
        publishing(cluster, app, service_ports(&[server.port]))?;
        let node_port = |policy| {
            let service = Exposed::node_port(cluster, json!({"externalTrafficPolicy": policy}))?;
            service.set_servers(&[&server])?;
            anyhow::Ok(service.node_port)
        };
        let (spread, local) = (node_port("Cluster")?, node_port("Local")?);
        let mut addresses = Vec::new();
        for node in cluster.lab.nodes() {
            addresses.extend(cluster.lab.addresses(node)?);
        }
        let ways = Self {
            cluster: Entrance::each(&with_port(&addresses, spread)),
            local: Entrance::each(&with_port(&node_of(cluster, pod)?.addresses, local)),
            published: Published::entrances(cluster, pod, server.port)?,
            server,
        };
        cluster.outside.comes_to_enter(&ways.all(), &ways.server)?;
        Ok(ways)
    }

    pub fn all(&self) -> Vec<Entrance> {
        [&self.cluster[..], &self.local, &self.published].concat()
    }
}

/// A new Pod with a hostPort, its server, and the entrances.
pub fn behind_a_host_port(
    cluster: &Cluster,
    pod: PodSpec,
) -> Result<(Stack, Server, Vec<Entrance>)> {
    let (host_port, port) = (free_host_port(), Server::free_port());
    let [pod] = cluster.pods([pod.container(mapping(host_port, port))])?;
    let addresses = with_port(&node_of(cluster, &pod)?.addresses, host_port);
    let server = Server::on_port(&pod, port)?;
    Ok((pod, server, Entrance::each(&addresses)))
}

/// [`without_loss`](seine_e2e::without_loss), also through NodePorts, NodePortLocal and a hostPort.
pub fn without_loss_any_way_in<T>(
    cluster: &Cluster,
    disturb: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Cluster {
        client,
        near,
        far,
        outside,
        ..
    } = cluster;
    let home = cluster.node(HOME)?;
    let ways = Ways::to(cluster, far, "backend")?;
    let (_, _server, host_ports) = behind_a_host_port(cluster, PodSpec::new("mapped", AWAY))?;
    // With a choice of endpoints, a flow that was balanced again would show.
    let servers = Server::group([near, far, &cluster.node(AWAY)?])?;
    let balanced = Exposed::node_port(cluster, json!({}))?;
    balanced.set_servers(&servers.each_ref())?;
    outside.gets(&balanced.at(&home), &servers.each_ref())?;
    let (node_ports, cluster_ips) = (
        Entrance::each(&balanced.at(&home)),
        Entrance::each(&balanced.addresses),
    );

    let paths = [
        (outside, &node_ports),
        (outside, &ways.local),
        (outside, &ways.published),
        (outside, &host_ports),
        (client, &node_ports),
        (far, &ways.published),
        (&home, &cluster_ips),
    ];
    let paths = paths
        .iter()
        .flat_map(|&(from, entrances)| entrances.iter().map(move |&to| (from, to)));
    without_loss_on(cluster, &Vec::from_iter(paths), disturb)
}
