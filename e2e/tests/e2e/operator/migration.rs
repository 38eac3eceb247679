//! `seine migrate` and its steps, on a cluster that is shaped like one of Antrea's.
//!
//! Antrea itself does not run. Its workloads sleep, so its webhooks and APIServices answer nothing.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::Iptables;
use seine_e2e::{AWAY, Cluster, HOME, PodSpec, Protocol, Server, Suite, eventually, program};
use seine_lab::{Datapath, Node, own_binary, tool};
use serde_json::{Value, json};

use super::{has_line, in_checkout};

const KINDS: [(&str, &str, &str); 10] = [
    ("ClusterNetworkPolicy", "clusternetworkpolicies", "Cluster"),
    ("NetworkPolicy", "networkpolicies", "Namespaced"),
    ("Tier", "tiers", "Cluster"),
    ("ClusterGroup", "clustergroups", "Cluster"),
    ("Group", "groups", "Namespaced"),
    ("Egress", "egresses", "Cluster"),
    ("ExternalIPPool", "externalippools", "Cluster"),
    ("Traceflow", "traceflows", "Cluster"),
    ("AntreaAgentInfo", "antreaagentinfos", "Cluster"),
    ("AntreaControllerInfo", "antreacontrollerinfos", "Cluster"),
];
const AGENT_CONFIG: &str = "
featureGates:
#  Egress: true
hostGateway: antrea-gw0
tunnelType: vxlan
serviceCIDR: 10.96.0.0/16
nodePortLocal: {enable: true, portRange: 40000-41000}
";
const CNI_CONFIG: &str = "etc/cni/net.d/10-antrea.conflist";

pub fn register(suite: &mut Suite) {
    let added = suite.last(
        &[Iptables],
        its_steps_move_a_cluster_from_antrea_and_lose_no_object,
    );
    added.only_on(Datapath::Ebpf).extended();
}

fn apply(cluster: &Cluster, text: &str) -> Result<()> {
    Ok(cluster
        .lab
        .kubectl()
        .run_with_input(["apply", "--filename=-"], text)
        .map(drop)?)
}

fn apply_all(cluster: &Cluster, items: &[Value]) -> Result<()> {
    apply(
        cluster,
        &json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
    )
}

fn remove_seine(cluster: &Cluster) -> Result<()> {
    let lab = &cluster.lab;
    cluster.kubectl("delete pods --all")?;
    let mut helm = tool("helm")?;
    helm.env("KUBECONFIG", lab.kubeconfig());
    program::run(
        helm.args(["uninstall", "seine", "--namespace=kube-system"]),
        "",
    )?;
    assert_eq!(
        cluster.kubectl("get tiers --output=name")?.lines().count(),
        6
    );
    cluster.kubectl(
        "wait --for=delete pods --namespace=kube-system --selector=app=seine --timeout=60s",
    )?;
    cluster.kubectl("delete customresourcedefinitions --all")?;
    for node in lab.nodes() {
        fs::copy(
            own_binary(None, "seine")?,
            lab.node_root(node)?.join("opt/seine"),
        )?;
        program::run(lab.node_command(node, "/opt/seine")?.arg("cleanup"), "")?;
    }
    Ok(())
}

fn workload(kind: &str, name: &str) -> Value {
    let labels = json!({"app": "antrea", "component": name});
    let pod = json!({
        "hostNetwork": true,
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": name, "image": "lab.local/toolbox:1"}],
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"namespace": "kube-system", "name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}

fn config(agent: &str) -> Value {
    let data = json!({"antrea-agent.conf": agent, "antrea-controller.conf": "apiPort: 10349"});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "kube-system", "name": "antrea-config"}, "data": data})
}

fn install_antrea(cluster: &Cluster) -> Result<()> {
    let definitions = KINDS.map(|(kind, plural, scope)| {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let version = json!({"name": "v1beta1", "served": true, "storage": true, "schema": schema});
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.crd.antrea.io"), "labels": {"app": "antrea"}},
            "spec": {"group": "crd.antrea.io", "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
        })
    });
    apply_all(cluster, &definitions)?;
    eventually("the CRDs to be served", || {
        apply(cluster, include_str!("antrea.yaml"))
    })?;

    let service = json!({"namespace": "kube-system", "name": "antrea"});
    let webhooks = |kind: &str, name: &str| {
        let rule = json!({"apiGroups": ["crd.antrea.io"], "apiVersions": ["*"], "resources": ["tiers", "egresses"], "operations": ["*"]});
        let webhook = json!({
            "name": name, "clientConfig": {"service": service}, "rules": [rule],
            "admissionReviewVersions": ["v1"], "sideEffects": "None",
        });
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "webhooks": [webhook]})
    };
    let api = json!({
        "group": "controlplane.antrea.io", "version": "v1beta2", "service": service,
        "groupPriorityMinimum": 100, "versionPriority": 100,
    });
    apply_all(
        cluster,
        &[
            config(&format!("{AGENT_CONFIG}trafficEncryptionMode: wireGuard")),
            workload("DaemonSet", "antrea-agent"),
            workload("Deployment", "antrea-controller"),
            json!({"apiVersion": "v1", "kind": "Service", "metadata": service, "spec": {"ports": [{"port": 443}]}}),
            webhooks("MutatingWebhookConfiguration", "crdmutator.antrea.io"),
            webhooks("ValidatingWebhookConfiguration", "crdvalidator.antrea.io"),
            json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1beta2.controlplane.antrea.io"}, "spec": api}),
        ],
    )?;
    for node in cluster.lab.nodes() {
        let list =
            json!({"cniVersion": "0.3.0", "name": "antrea", "plugins": [{"type": "antrea"}]});
        fs::write(
            cluster.lab.node_root(node)?.join(CNI_CONFIG),
            list.to_string(),
        )?;
    }
    cluster
        .kubectl("rollout status --namespace=kube-system daemonset/antrea-agent")
        .map(drop)
}

/// All that their authors wrote of Antrea's objects, with their UIDs.
fn objects(cluster: &Cluster) -> Result<Vec<Value>> {
    let kinds = KINDS[..8]
        .iter()
        .map(|(_, plural, _)| format!("{plural}.crd.antrea.io"));
    let list = cluster.lab.kubectl().json([
        "get",
        "--all-namespaces",
        &Vec::from_iter(kinds).join(","),
    ])?;
    let items = list["items"].as_array().context("no items")?.iter();
    let written = items.map(|it| {
        let metadata = &it["metadata"];
        json!([
            it["kind"],
            metadata["name"],
            metadata["uid"],
            metadata["labels"],
            metadata["annotations"]["ticket"],
            it["spec"]
        ])
    });
    Ok(written.collect())
}

fn agents(cluster: &Cluster, component: &str) -> Result<String> {
    let nodes = "--output=jsonpath={.items[*].spec.nodeName} --sort-by=.spec.nodeName";
    Ok(cluster
        .kubectl(&format!(
            "get pods --namespace=kube-system --selector=component={component} {nodes}"
        ))?
        .trim()
        .to_owned())
}

/// A folder to run the steps in. The lab's Nodes have no SSH, so its `ssh` does what the step asks.
fn prepare(folder: &Path) -> Result<()> {
    symlink(in_checkout("chart"), folder.join("chart"))?;
    for program in ["kubectl", "helm"] {
        symlink(tool(program)?.get_program(), folder.join(program))?;
    }
    symlink(own_binary(None, "seine")?, folder.join("seine"))?;
    let lab = own_binary(None, "seine-lab")?;
    let ssh = format!(
        "#!/bin/sh\nrm \"$ROOT/{CNI_CONFIG}\" && exec '{}' reboot \"$1\"\n",
        lab.display()
    );
    fs::write(folder.join("ssh"), ssh)?;
    Ok(fs::set_permissions(
        folder.join("ssh"),
        fs::Permissions::from_mode(0o755),
    )?)
}

fn run(cluster: &Cluster, folder: &Path, step: &Value, node: Option<Node>) -> Result<()> {
    let commands: Vec<String> = serde_json::from_value(step["commands"].clone())?;
    let mut shell = Command::new("timeout");
    shell
        .args([
            "300",
            "sh",
            "-ec",
            &format!("exec >&2\n{}", commands.join("\n")),
        ])
        .current_dir(folder);
    shell
        .env("KUBECONFIG", cluster.lab.kubeconfig())
        .env("KUBECACHEDIR", folder);
    shell.env(
        "PATH",
        format!("{}:{}", folder.display(), env::var("PATH")?),
    );
    if let Some(node) = node {
        shell
            .env("NODE", node.to_string())
            .env("ROOT", cluster.lab.node_root(node)?);
    }
    program::run(&mut shell, "").map(drop)
}

fn its_steps_move_a_cluster_from_antrea_and_lose_no_object(cluster: &Cluster) -> Result<()> {
    remove_seine(cluster)?;
    has_line(
        &cluster.seine("check cluster")?.ends(0)?,
        "UDP 4789, UDP 10351 are free",
    )?;
    cluster
        .seine("migrate")?
        .complains(3, "none of Antrea's CRDs or config")?;
    cluster
        .seine("status")?
        .complains(3, "Seine is not installed")?;

    install_antrea(cluster)?;
    let taken = cluster
        .node(AWAY)?
        .namespace
        .run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 10350)))??;
    let report = cluster.seine("check cluster")?.ends(1)?;
    drop(taken);
    for words in [
        "failed other-plugins Antrea is installed",
        &format!("failed ports {AWAY}: TCP 10350 is taken"),
        &format!("failed cni-config {HOME},{AWAY}: the runtime would use /{CNI_CONFIG}"),
    ] {
        has_line(&report, words)?;
    }
    let report = cluster.seine("migrate")?.ends(1)?;
    for words in [
        "Refused, or not served (2)",
        "antrea-agent.conf: line 8: trafficEncryptionMode",
        "AntreaNetworkPolicy:default/by-name: spec.egress[0].to[0].fqdn",
        "Traceflow yesterday: it is kept",
    ] {
        has_line(&report, words)?;
    }

    // The policy stays as it is, to show that even such a one is kept whole.
    apply_all(cluster, &[config(AGENT_CONFIG)])?;
    let (before, plan) = (
        objects(cluster)?,
        cluster.seine("migrate -o json")?.json(1)?,
    );
    assert_eq!((before.len(), &plan["objects"]), (9, &json!(9)));
    let folder = tempfile::tempdir()?;
    prepare(folder.path())?;
    let steps = plan["steps"].as_array().context("no steps")?;
    let (last, steps) = steps.split_last().context("no steps")?;
    for step in steps {
        if step["forEachNode"] == false {
            run(cluster, folder.path(), step, None)?;
            assert_eq!(agents(cluster, "antrea-agent")?, format!("{HOME} {AWAY}"));
            continue;
        }
        run(cluster, folder.path(), step, Some(HOME))?;
        let running = [
            agents(cluster, "seine-agent")?,
            agents(cluster, "antrea-agent")?,
        ];
        assert_eq!(running, [HOME.to_string(), AWAY.to_string()]);
        let is_cordoned = |node| {
            anyhow::Ok(cluster.get(&format!("node/{node}"))?["spec"]["unschedulable"] == true)
        };
        assert_eq!((is_cordoned(HOME)?, is_cordoned(AWAY)?), (false, true));
        run(cluster, folder.path(), step, Some(AWAY))?;
    }
    let after = objects(cluster)?;
    let lost = Vec::from_iter(before.iter().filter(|it| !after.contains(it)));
    ensure!(lost.is_empty(), "{lost:#?} are not among {after:#?}");
    let listing = || cluster.seine("get networkpolicy by-name")?.ends(0);
    has_line(
        &eventually("both controllers to answer", listing)?,
        "Failed",
    )?;
    cluster.kubectl("delete annp by-name")?;
    run(cluster, folder.path(), last, None)?;
    let left = cluster.kubectl("get validatingwebhookconfigurations,mutatingwebhookconfigurations,daemonsets,deployments --all-namespaces")?;
    ensure!(!left.contains("antrea"), "{left}");

    let [client, server] = cluster.pods([
        PodSpec::new("moved", HOME).app("moved"),
        PodSpec::new("moved", AWAY).app("moved"),
    ])?;
    client.reaches(&Server::on_port(&server, 8080)?)?;
    ensure!(
        client
            .connect(Server::on_port(&server, 9090)?.addresses[0])
            .is_err()
    );
    let outside = Server::start(&cluster.outside)?;
    eventually("the Egress to have its address still", || {
        let seen = client.greet(Protocol::Tcp, outside.addresses[0])?.source;
        ensure!(
            seen == Ipv4Addr::new(198, 18, 0, 242),
            "outside sees {seen}"
        );
        Ok(())
    })?;
    cluster.node(HOME)?.run("ip link show antrea-gw0").map(drop)
}
