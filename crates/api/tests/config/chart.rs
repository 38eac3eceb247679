//! The chart, rendered by Helm, and its config, read by the agent's loader.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use seine_api::config::AgentConfig;
use serde_json::{Value, json};

use crate::{DEFAULTS, TUNED, assert_refused, load, tuned};

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

struct Release(Vec<Value>);

/// The objects that the values give, or Helm's complaint.
fn try_render(values: &str) -> Result<Release, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(values.as_bytes()).unwrap();
    let output = Command::new("helm")
        .args(["template", "seine", "--namespace", "kube-system"])
        .arg(checkout().join("chart"))
        .arg("--values")
        .arg(file.path())
        .output()
        .expect("the chart's tests need `helm` on PATH; `make test` puts it there");
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    let manifests = String::from_utf8(output.stdout).unwrap();
    Ok(Release(serde_saphyr::from_multiple(&manifests).unwrap()))
}

fn render(values: &str) -> Release {
    try_render(values).unwrap_or_else(|error| panic!("{error}"))
}

impl Release {
    fn object(&self, kind: &str) -> &Value {
        self.0.iter().find(|object| object["kind"] == kind).unwrap()
    }

    fn config(&self) -> &str {
        let data = &self.object("ConfigMap")["data"];
        data["antrea-agent.conf"].as_str().unwrap()
    }

    fn pod(&self) -> &Value {
        &self.object("DaemonSet")["spec"]["template"]
    }

    /// Each rule's resources and verbs.
    fn rights(&self) -> Value {
        let rules = self.object("ClusterRole")["rules"].as_array().unwrap();
        let right = |rule: &Value| json!([rule["resources"], rule["verbs"]]);
        rules.iter().map(right).collect()
    }
}

/// The Helm values that say what a config file says.
fn values_for(config: &str) -> String {
    let mut values: Value = serde_saphyr::from_str(config).unwrap();
    let top = values.as_object_mut().unwrap();
    let agent: Value = [
        "apiPort",
        "clusterPort",
        "enablePrometheusMetrics",
        "memberlist",
    ]
    .into_iter()
    .filter_map(|key| top.remove_entry(key))
    .collect();
    top.insert("agent".to_owned(), agent);
    if let Some(bridge) = top.remove("ovsBridge") {
        top.insert("ovs".to_owned(), json!({"bridgeName": bridge}));
    }
    // Antrea's chart has no value for these either.
    for key in [
        "activeFlowExportTimeout",
        "antreaClientConnection",
        "clientConnection",
        "cniSocket",
        "externalNode",
        "flowCollectorAddr",
        "flowPollInterval",
        "hostProcPathPrefix",
        "idleFlowExportTimeout",
        "nodeType",
        "ovsDatapathType",
        "ovsRunDir",
    ] {
        top.remove(key);
    }
    values.to_string()
}

#[test]
fn the_default_values_are_the_default_config() {
    assert_eq!(load(render("").config()), AgentConfig::default());
}

#[test]
fn the_default_image_is_this_version() {
    assert_eq!(
        render("").pod()["spec"]["containers"][0]["image"],
        concat!("seine:", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn every_working_value_reaches_the_agent() {
    let release = render(&values_for(TUNED));
    let kubeconfig = None;
    let expected = AgentConfig {
        kubeconfig,
        ..tuned()
    };
    assert_eq!(load(release.config()), expected);
    let port = &release.pod()["spec"]["containers"][0]["ports"][0];
    assert_eq!(port["containerPort"], 10360);
}

#[test]
fn no_value_with_a_config_key_is_lost_on_the_way() {
    let values = values_for(DEFAULTS);
    let release = render(&values);
    assert_eq!(values_for(release.config()), values);
    assert_eq!(load(release.config()), AgentConfig::default());
}

#[test]
fn a_value_for_a_missing_feature_is_refused_by_the_agent_or_the_schema() {
    let release = render("nodePortLocal: {enable: true}");
    assert_refused(release.config(), "line ", "nodePortLocal.enable");
    let error = try_render("ovs: {hwOffload: true}\nnodeIPAM: {enable: true}").err();
    let error = error.unwrap();
    assert!(error.contains("hwOffload") && error.contains("nodeIPAM"));
}

#[test]
fn the_schema_refuses_a_misspelt_value() {
    let values = "tunelType: vxlan\nantreaProxy: {enabel: true}\nfeatureGates: {Egres: true}\n\
                  agent: {antreaAgent: {resources: {reqests: {}}}}\ntrafficEncapMode: no-encap";
    let error = try_render(values).err().unwrap();
    for typo in [
        "tunelType",
        "enabel",
        "Egres",
        "reqests",
        "trafficEncapMode",
    ] {
        assert!(error.contains(typo), "{typo} is not in {error}");
    }
}

#[test]
fn the_agent_gets_only_the_rights_that_its_config_needs() {
    let read = |resource: &str| json!([[resource], ["list", "watch"]]);
    assert_eq!(
        render("").rights(),
        json!([read("nodes"), read("services"), read("endpointslices")])
    );
    let gate_off = render("featureGates: {AntreaProxy: false}");
    assert_eq!(gate_off.rights(), json!([read("nodes")]));
    for transport in [
        "transportInterface: eth1",
        "transportInterfaceCIDRs: [198.18.0.0/24]",
    ] {
        assert_eq!(
            render(&format!("{transport}\nantreaProxy: {{enable: false}}")).rights(),
            json!([read("nodes"), [["nodes/status"], ["patch"]]])
        );
    }
}

#[test]
fn a_config_change_rolls_the_agents() {
    let before = render("");
    assert_eq!(before.pod(), render("tunnelType: vxlan").pod());
    assert_ne!(before.pod(), render("tunnelType: geneve").pod());
}

#[test]
fn placement_values_reach_the_pod() {
    let term = json!({"matchExpressions": [{"key": "edge", "operator": "DoesNotExist"}]});
    let affinity = json!({"nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}
    }});
    let values = json!({"agent": {"affinity": affinity, "nodeSelector": {"rack": "1"}}});
    let release = render(&values.to_string());
    let spec = &release.pod()["spec"];
    assert_eq!(spec["affinity"], affinity);
    assert_eq!(
        spec["nodeSelector"],
        json!({"kubernetes.io/os": "linux", "rack": "1"})
    );
}

#[test]
fn a_users_text_stays_text() {
    let text = "a: \"b\" #c\nnoSNAT: true\n---\n{{ .Release }}";
    let values = json!({
        "ovs": {"bridgeName": text},
        "cni": {"hostBinPath": format!("/{text}")},
        "ipsec": {"authenticationMode": "psk", "psk": "a-secret"},
        "agent": {
            "podAnnotations": {"note": text},
            "podLabels": {"component": "other"},
            "antreaAgent": {"extraArgs": [text], "extraEnv": {"A": text, "B": 12_000_000}},
        },
    });
    let release = render(&values.to_string());
    assert_eq!(load(release.config()), AgentConfig::default());
    assert!(!release.config().contains("a-secret"));
    let (metadata, spec) = (&release.pod()["metadata"], &release.pod()["spec"]);
    assert_eq!(metadata["annotations"]["note"], text);
    assert_eq!(metadata["labels"]["component"], "seine-agent");
    let container = &spec["containers"][0];
    assert_eq!(container["args"][2], text);
    assert_eq!(container["env"][1]["value"], text);
    assert_eq!(container["env"][2]["value"], "12000000");
    assert_eq!(spec["volumes"][5]["hostPath"]["path"], format!("/{text}"));
}

#[test]
fn every_example_renders_and_loads() {
    let folder = checkout().join("examples/values");
    let examples: Vec<_> = folder.read_dir().unwrap().collect();
    assert!(!examples.is_empty());
    for example in examples {
        let values = std::fs::read_to_string(example.unwrap().path()).unwrap();
        assert_ne!(load(render(&values).config()), AgentConfig::default());
    }
}
