//! `seine check cluster`.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::LogParams;
use seine_agent::NodeInfo;
use seine_api::config::AgentConfig;
use serde_json::{Value, json};

use super::{Check, Outcome, doomed, installed_image, within};
use crate::operator::api::{Among, Api, resource};
use crate::operator::fleet::{AT_ONCE, Role};
use crate::operator::output::complain;
use crate::operator::session::Session;
use crate::operator::{duration, interruption, progress};

const OLDEST_KUBERNETES: (u32, u32) = (1, 30);
const OLDEST_KERNEL: (u32, u32) = (6, 1);
/// How their DaemonSets' names begin.
const OTHER_PLUGINS: [&str; 10] = [
    "antrea-agent",
    "aws-node",
    "calico-node",
    "canal",
    "cilium",
    "kindnet",
    "kube-flannel",
    "kube-router",
    "ovnkube-node",
    "weave-net",
];

#[derive(clap::Args)]
pub struct Args {
    /// Seine's image, for the Pod that looks at each Node [default: the installed one, or the chart's]
    #[arg(long, value_name = "IMAGE")]
    test_image: Option<String>,
    /// The antrea-agent.conf that you will use [default: the installed one, or the defaults]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the container runtime looks for CNI plugins, as the Helm value cni.hostBinPath
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    cni_bin_dir: String,
    /// How long each Pod may take
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    timeout: Duration,
}

/// The first two numbers of such as `v1.34.3` or `6.1.0-28-amd64`.
fn release(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text
        .trim_start_matches('v')
        .split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

fn at_least(name: &str, what: &str, found: &str, oldest: (u32, u32)) -> Check {
    let (major, minor) = oldest;
    Check::of(
        name,
        match release(found).is_some_and(|it| it >= oldest) {
            true => Ok(format!("{what} {found}")),
            false => Err(format!(
                "{what} {found} is too old: upgrade to {major}.{minor} or later"
            )),
        },
    )
}

fn is_linux(node: &Node) -> bool {
    let system = node.status.as_ref().and_then(|it| it.node_info.as_ref());
    system.is_none_or(|it| it.operating_system == "linux")
}

/// All that the Nodes' objects tell. No I/O.
pub fn of_nodes(nodes: &[Node]) -> Vec<Check> {
    let mut checks = Vec::new();
    let mut ranges = Vec::new();
    for node in nodes {
        let name = node.name_any();
        if !is_linux(node) {
            let detail = "Seine runs on Linux only, so these Nodes get no network from it";
            Check::new("operating-system", Outcome::Failed, detail).join(&name, &mut checks);
            continue;
        }
        if let Some(system) = node.status.as_ref().and_then(|it| it.node_info.as_ref()) {
            at_least(
                "kernel-version",
                "Linux",
                &system.kernel_version,
                OLDEST_KERNEL,
            )
            .join(&name, &mut checks);
        }
        let own = NodeInfo::from(node).pod_cidrs;
        let mut earlier = ranges.iter();
        let clash = earlier.find(|(_, other)| own.iter().any(|it| it.overlaps(*other)));
        let finding = match clash {
            _ if own.is_empty() => Err(
                "there is no usable spec.podCIDR: run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr".to_owned(),
            ),
            Some((other, cidr)) => Err(format!("its Pod CIDR overlaps {cidr} of {other}: delete one of the two Nodes, and let it join again")),
            None => Ok("each has a range of its own".to_owned()),
        };
        Check::of("pod-cidrs", finding).join(&name, &mut checks);
        ranges.extend(own.iter().map(|cidr| (name.clone(), cidr)));
    }
    checks
}

fn of_workloads(daemon_sets: &[Value], config: &AgentConfig) -> [Check; 2] {
    let running = daemon_sets
        .iter()
        .filter(|it| it["status"]["desiredNumberScheduled"] != 0);
    let names = Vec::from_iter(running.filter_map(|it| it["metadata"]["name"].as_str()));
    let is_plugin = |name: &&&str| {
        OTHER_PLUGINS.iter().any(|it| name.starts_with(it)) && !name.contains("termination")
    };
    let plugins = match names.iter().find(is_plugin) {
        Some(name) if name.starts_with("antrea") => {
            Err("Antrea is installed: follow `seine migrate`".to_owned())
        }
        Some(name) => Err(format!(
            "the DaemonSet {name} is another network plugin's: remove it"
        )),
        None => Ok("no DaemonSet is a known plugin's".to_owned()),
    };
    let serves_all = config.proxy.as_ref().is_some_and(|it| it.all.is_some());
    let (result, detail) = match (
        names.iter().any(|it| it.starts_with("kube-proxy")),
        serves_all,
    ) {
        (true, _) => (Outcome::Passed, "kube-proxy is there"),
        (false, true) if !config.api_servers.is_empty() => {
            (Outcome::Passed, "Seine takes kube-proxy's place")
        }
        (false, _) => (
            Outcome::Warning,
            "there is no DaemonSet kube-proxy: unless it runs in another way, set antreaProxy.proxyAll and kubeAPIServerOverride",
        ),
    };
    [
        Check::of("other-plugins", plugins),
        Check::new("service-proxy", result, detail),
    ]
}

struct Visit<'a> {
    api: &'a Api,
    namespace: &'a str,
    image: String,
    config: String,
    args: &'a Args,
    /// The Pods that may exist.
    made: RefCell<Vec<String>>,
}

impl Visit<'_> {
    fn pod(&self, name: &str, node: &str, is_installed: bool) -> Value {
        let mut arguments = vec!["check", "node", "--output=json"];
        arguments.extend(is_installed.then_some("--installed"));
        let folders = [
            ("bin", self.args.cni_bin_dir.as_str(), "/host/opt/cni/bin"),
            ("conf", "/etc/cni/net.d", "/host/etc/cni/net.d"),
        ];
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": self.namespace, "name": name, "labels": {"app": "seine-check"}},
            "spec": {
                "nodeName": node,
                "hostNetwork": true,
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "tolerations": [{"operator": "Exists"}],
                "volumes": folders.map(|(name, path, _)| json!({"name": name, "hostPath": {"path": path}})),
                "containers": [{
                    "name": "check",
                    "image": self.image,
                    "imagePullPolicy": "IfNotPresent",
                    "command": ["/usr/local/bin/seine"],
                    "args": arguments,
                    // The kubelet would expand $(NAME).
                    "env": [{"name": "SEINE_CONFIG", "value": self.config.replace('$', "$$")}],
                    "securityContext": {"privileged": true},
                    "volumeMounts": folders.map(|(name, _, path)| json!({"name": name, "mountPath": path, "readOnly": true})),
                }],
            },
        })
    }

    async fn node(&self, node: &str, is_installed: bool) -> Result<Vec<Check>> {
        let (api, namespace) = (self.api, self.namespace);
        let name = format!("seine-check-{}", super::stage::suffix());
        self.made.borrow_mut().push(name.clone());
        api.create(&self.pod(&name, node, is_installed)).await?;
        let ended = within(self.args.timeout, async || {
            let pod = api
                .get(&resource::<Pod>(), Some(namespace), &name)
                .await?
                .unwrap_or_default();
            if let Some(reason) = doomed(&pod) {
                return Ok(Err(reason));
            }
            let has_ended =
                pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed";
            ensure!(
                has_ended,
                "its Pod did not finish in time: is the kubelet running?"
            );
            Ok(Ok(()))
        });
        ended.await?.map_err(anyhow::Error::msg)?;
        let log = api.log(namespace, &name, &LogParams::default()).await?;
        serde_json::from_str(&log)
            .with_context(|| format!("its Pod said {:?}", log.lines().last().unwrap_or_default()))
    }

    async fn clear(&self) {
        let pods = resource::<Pod>();
        let remove = async |name: String| {
            if let Err(error) = self.api.delete(&pods, Some(self.namespace), &name).await {
                complain(format_args!(
                    "cannot delete the Pod {}/{name}: {error:#}",
                    self.namespace
                ));
            }
        };
        stream::iter(self.made.take())
            .for_each_concurrent(AT_ONCE, remove)
            .await;
    }
}

pub async fn run(session: &Session, args: Args) -> Result<Vec<Check>> {
    let config = match &args.config {
        Some(path) => {
            AgentConfig::load(path)?;
            let text = std::fs::read_to_string(path);
            text.with_context(|| format!("{}: save it as UTF-8", path.display()))?
        }
        None => session.agent_config_text().await?.unwrap_or_default(),
    };
    let (api, all) = (session.api().await?, Among::default());
    let version = api.call(api.client.apiserver_version()).await?.git_version;
    let mut nodes = api.list::<Node>(all).await?;
    let chosen = &session.globals.nodes;
    for name in chosen {
        ensure!(
            nodes.iter().any(|it| it.name_any() == *name),
            "there is no Node {name}"
        );
    }
    let mut checks = vec![at_least(
        "kubernetes-version",
        "Kubernetes",
        &version,
        OLDEST_KUBERNETES,
    )];
    if nodes.is_empty() {
        checks.push(Check::new(
            "nodes",
            Outcome::Failed,
            "the cluster has no Node",
        ));
    }
    checks.extend(of_nodes(&nodes));
    let daemon_sets = api.list_json(&resource::<DaemonSet>(), all).await?;
    checks.extend(of_workloads(
        &daemon_sets,
        &AgentConfig::parse(config.as_bytes())?,
    ));

    nodes.retain(|it| is_linux(it) && (chosen.is_empty() || chosen.contains(&it.name_any())));
    let agents = session.all_programs(Role::Agent).await?;
    let image = args.test_image.clone().or(installed_image(session).await?);
    let visit = Visit {
        api,
        namespace: session.namespace().await?,
        image: image.unwrap_or_else(|| format!("seine:{}", env!("CARGO_PKG_VERSION"))),
        config,
        args: &args,
        made: RefCell::default(),
    };
    let progress = progress::counting("Looking at the Nodes", nodes.len());
    let look = async |node: &Node| {
        let name = node.name_any();
        let found = visit
            .node(&name, agents.iter().any(|it| it.node == name))
            .await;
        progress.inc(1);
        (name, found)
    };
    let interrupted = interruption()?;
    let found = tokio::select! {
        found = stream::iter(&nodes).map(look).buffered(AT_ONCE).collect::<Vec<_>>() => Some(found),
        () = interrupted => None,
    };
    drop(progress);
    visit.clear().await;
    let Some(found) = found else {
        bail!("interrupted; its Pods are deleted");
    };
    for (node, found) in found {
        let unseen = |error| {
            vec![Check::new(
                "node",
                Outcome::Failed,
                format!("it could not be looked at: {error:#}"),
            )]
        };
        (found.unwrap_or_else(unseen).into_iter()).for_each(|check| check.join(&node, &mut checks));
    }
    Ok(checks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_kernels_other_systems_and_missing_or_shared_ranges_fail() {
        let node = |name: &str, system: &str, kernel: &str, cidr: Option<&str>| {
            let status = json!({"nodeInfo": {"operatingSystem": system, "kernelVersion": kernel}});
            let node =
                json!({"metadata": {"name": name}, "spec": {"podCIDR": cidr}, "status": status});
            serde_json::from_value(node).unwrap()
        };
        let checks = of_nodes(&[
            node("good", "linux", "6.1.0-28-amd64", Some("10.1.0.0/24")),
            node("old", "linux", "5.15.0", Some("10.2.0.0/24")),
            node("bare", "linux", "6.10.3", None),
            node("twin", "linux", "10.0", Some("10.1.0.0/25")),
            node("other", "windows", "10.0.17763", None),
        ]);
        let failed = checks.iter().filter(|it| it.result == Outcome::Failed);
        let failed = Vec::from_iter(failed.map(|it| format!("{} {}", it.nodes.join(","), it.name)));
        assert_eq!(
            failed,
            [
                "old kernel-version",
                "bare pod-cidrs",
                "twin pod-cidrs",
                "other operating-system"
            ]
        );
    }
}
