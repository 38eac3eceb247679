//! The Open vSwitch datapath's keys, and what the chart runs for it.

use std::time::Duration;

use seine_api::config::{AgentConfig, DatapathConfig, OvsConfig, OvsDatapathType};
use serde_json::{Value, json};

use crate::release::{Release, render, try_render};
use crate::{assert_refused, load};

const LIMITS: &str =
    "maxConnections: 1000, maxPolicyFlows: 2000, tcpIdleTimeout: 90m, udpIdleTimeout: 5s";

fn tuned() -> OvsConfig {
    OvsConfig {
        bridge: "br-pods".parse().unwrap(),
        datapath_type: OvsDatapathType::Netdev,
        max_connections: 1000,
        max_policy_flows: 2000,
        tcp_idle_timeout: Duration::from_mins(90),
        udp_idle_timeout: Duration::from_secs(5),
        ..OvsConfig::default()
    }
}

fn on_ovs(values: &str) -> Release {
    render(&format!("datapath: ovs\n{values}"))
}

fn switch_pod(release: &Release) -> &Value {
    &release.object("DaemonSet", "seine-ovs")["spec"]["template"]
}

#[test]
fn its_keys_count_only_when_it_is_chosen() {
    let keys = format!(
        "ovsBridge: br-pods\novsDatapathType: netdev\novsRunDir: /run/switch\novs: {{{LIMITS}}}"
    );
    assert_eq!(load(&keys), AgentConfig::default());
    let run_dir = "/run/switch".into();
    assert_eq!(
        load(format!("{keys}\ndatapath: ovs\nebpf: {{maxServices: 16}}")).datapath,
        DatapathConfig::Ovs(OvsConfig { run_dir, ..tuned() })
    );
}

#[test]
fn a_value_that_the_switch_cannot_use_is_refused() {
    for (key, value, cause) in [
        ("ovsBridge", "a-name-of-16-byte", "15"),
        ("ovsBridge", "br/int", "br/int"),
        ("ovsBridge", "--help", "an interface name"),
        ("ovsBridge", "_br", "a bridge's name"),
        ("ovsBridge", "lo", "taken"),
        ("ovsBridge", "ovs-system", "reserved"),
        ("hostGateway", "br-int", "ovsBridge and hostGateway"),
        ("transportInterface", "br-int", "ovsBridge and transport"),
        ("ovsDatapathType", "dpdk", "netdev"),
        ("ovsRunDir", "run", "absolute"),
    ] {
        let file = format!("{key}: \"{value}\"\ndatapath: ovs");
        assert_refused(file, &format!("line 1: {key}: "), cause);
    }
    load("hostGateway: br-int");
}

#[test]
fn proxy_all_needs_a_way_to_the_api_server_past_the_switch() {
    let keys = "antreaProxy: {proxyAll: true}\ndatapath: ovs";
    assert_refused(keys, "line 1: ", "needs kubeAPIServerOverride");
    let error = try_render(keys).err().unwrap();
    assert!(error.contains("needs kubeAPIServerOverride"), "{error}");
    load(
        render(&format!(
            "{keys}\nkubeAPIServerOverride: https://198.18.0.10:6443"
        ))
        .agent_config(),
    );
}

#[test]
fn its_values_reach_the_agent() {
    let config = |values: &str| load(on_ovs(values).agent_config()).datapath;
    assert_eq!(config(""), DatapathConfig::Ovs(OvsConfig::default()));
    for bridge in [
        format!("ovs: {{bridgeName: br-pods, {LIMITS}}}"),
        format!("ovsBridge: br-pods\novs: {{{LIMITS}}}"),
    ] {
        let values = format!("ovsDatapathType: netdev\n{bridge}");
        assert_eq!(config(&values), DatapathConfig::Ovs(tuned()));
    }
    let error = try_render("datapath: ovs\novs: {hwOffload: true}\novsDatapathType: dpdk");
    let error = error.err().unwrap();
    assert!(error.contains("hwOffload") && error.contains("ovsDatapathType"));
}

#[test]
fn the_switch_runs_wherever_the_agent_does_and_shares_its_sockets() {
    assert!(!render("").has("DaemonSet", "seine-ovs"));
    let release =
        on_ovs("agent: {nodeSelector: {rack: a}, antreaOVS: {resources: {limits: {memory: 1Gi}}}}");
    let (agent, switch) = (&release.agent_pod()["spec"], &switch_pod(&release)["spec"]);
    for field in [
        "nodeSelector",
        "tolerations",
        "priorityClassName",
        "hostNetwork",
    ] {
        assert!(!agent[field].is_null() && agent[field] == switch[field]);
    }
    let resources = &switch["containers"][0]["resources"];
    assert_eq!(resources["limits"]["memory"], "1Gi");

    let run_dir = json!(OvsConfig::default().run_dir);
    let find = |list: &Value, key: &str, value: &Value| {
        let mut items = list.as_array().unwrap().iter();
        items.find(|item| item[key] == *value).unwrap().clone()
    };
    let [ours, theirs] = [agent, switch].map(|pod| {
        let mounts = &pod["containers"][0]["volumeMounts"];
        let mount = find(mounts, "mountPath", &run_dir);
        find(&pod["volumes"], "name", &mount["name"])["hostPath"]["path"].take()
    });
    assert_eq!(ours, theirs);
    assert!(ours.as_str().unwrap().starts_with("/run/"));
}

#[test]
fn a_change_to_the_agent_leaves_the_switch_running() {
    let before = on_ovs("");
    let after = on_ovs(&format!(
        "tunnelType: geneve\nlogVerbosity: 4\novsBridge: br-pods\novs: {{{LIMITS}}}\n\
         agent: {{podAnnotations: {{a: b}}, antreaAgent: {{extraEnv: {{A: b}}}}}}"
    ));
    assert_ne!(before.agent_pod(), after.agent_pod());
    assert_eq!(switch_pod(&before), switch_pod(&after));
}

#[test]
fn every_pod_runs_the_image_variant() {
    for (values, image) in [
        ("", concat!("seine:", env!("CARGO_PKG_VERSION"), "-ovs")),
        ("agentImage: {repository: a/b, tag: c}", "a/b:c-ovs"),
        ("agentImage: {tag: c-ovs}", "seine:c-ovs"),
        ("agentImage: {tag: c@sha256:00}", "seine:c@sha256:00"),
        ("ovsImage: {repository: d, tag: e}", "d:e"),
    ] {
        let release = on_ovs(values);
        let switch = switch_pod(&release);
        for pod in [release.agent_pod(), release.controller_pod(), switch] {
            assert_eq!(pod["spec"]["containers"][0]["image"], image, "{values}");
        }
    }
}
