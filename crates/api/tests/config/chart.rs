//! What the chart's values do to the agent, with its config read by its own loader.

use seine_api::config::AgentConfig;
use serde_json::{Value, json};

use crate::release::{checkout, render, try_render};
use crate::{DEFAULTS, TUNED, assert_refused, load, tuned};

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
        top.entry("ovs").or_insert(json!({}))["bridgeName"] = bridge;
    }
    if let Some(host_port) = top.remove("hostPort") {
        let plugins = json!({"plugins": {"portmap": host_port["enable"]}});
        top.insert("cni".to_owned(), plugins);
    }
    // The schema holds this one to its default.
    top.remove("tlsCipherSuites");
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
        "ovsRunDir",
    ] {
        top.remove(key);
    }
    values.to_string()
}

#[test]
fn the_default_values_are_the_default_config() {
    assert_eq!(load(render("").agent_config()), AgentConfig::default());
}

#[test]
fn the_default_image_is_this_version() {
    assert_eq!(
        render("").agent_pod()["spec"]["containers"][0]["image"],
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
    assert_eq!(load(release.agent_config()), expected);
    let port = &release.agent_pod()["spec"]["containers"][0]["ports"][0];
    assert_eq!(port["containerPort"], 10360);
}

#[test]
fn no_value_with_a_config_key_is_lost_on_the_way() {
    let values = values_for(DEFAULTS);
    let release = render(&values);
    let parse = |text: &str| serde_saphyr::from_str::<Value>(text).unwrap();
    let mut arrived = parse(&values_for(release.agent_config()));
    let controller = parse(release.controller_config());
    for (gate, on) in controller["featureGates"].as_object().unwrap() {
        arrived["featureGates"][gate] = on.clone();
    }
    arrived["tlsMinVersion"] = controller["tlsMinVersion"].clone();
    assert_eq!(arrived, parse(&values));
    assert_eq!(load(release.agent_config()), AgentConfig::default());
}

#[test]
fn a_value_for_a_missing_feature_is_refused_by_the_agent_or_the_schema() {
    let release = render("antreaProxy: {defaultLoadBalancerMode: dsr}");
    assert_refused(release.agent_config(), "line ", "does not implement DSR");
    let values = "ovs: {hwOffload: true}\nnodeIPAM: {enable: true}\nclientCAFile: /ca.crt\n\
                  controller: {selfSignedCert: false}\ntlsMinVersion: VersionTLS12\ntlsCipherSuites: A";
    let error = try_render(values).err().unwrap();
    for name in [
        "hwOffload",
        "nodeIPAM",
        "clientCAFile",
        "selfSignedCert",
        "tlsMinVersion",
        "tlsCipherSuites",
    ] {
        assert!(error.contains(name), "{name} is not in {error}");
    }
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

/// The rights that every agent has, and then `more`.
fn rights(more: &[Value]) -> Value {
    let always = [
        read("nodes"),
        json!([["events"], ["create"]]),
        json!([["antreaagentinfos"], ["get", "create", "update"]]),
    ];
    [&always, more].concat().into()
}

fn read(resource: &str) -> Value {
    json!([[resource], ["list", "watch"]])
}

#[test]
fn the_agent_gets_only_the_rights_that_its_config_needs() {
    assert_eq!(
        render("featureGates: {Egress: false}").agent_rights(),
        rights(&[read("services"), read("endpointslices")])
    );
    let gate_off = render("featureGates: {AntreaProxy: false, Egress: false}");
    assert_eq!(gate_off.agent_rights(), rights(&[]));
    for transport in [
        "transportInterface: eth1",
        "transportInterfaceCIDRs: [198.18.0.0/24]",
    ] {
        let rest = "antreaProxy: {enable: false}\ntrafficEncapMode: noEncap";
        assert_eq!(
            render(&format!("{transport}\n{rest}")).agent_rights(),
            rights(&[json!([["nodes/status"], ["patch"]])])
        );
    }
}

#[test]
fn only_node_port_local_opens_pods_to_the_agent() {
    let rest = "antreaProxy: {enable: false}\ntrafficEncapMode: noEncap";
    let enabled = format!("nodePortLocal: {{enable: true}}\n{rest}");
    assert_eq!(
        render(&enabled).agent_rights(),
        rights(&[
            read("services"),
            read("pods"),
            json!([["pods/status"], ["patch"]])
        ])
    );
    let gate_off = format!("{enabled}\nfeatureGates: {{NodePortLocal: false}}");
    assert_eq!(render(&gate_off).agent_rights(), rights(&[]));
    assert_eq!(
        render("antreaProxy: {proxyAll: true}").agent_rights(),
        render("").agent_rights()
    );
}

#[test]
fn placement_values_reach_the_pod() {
    let term = json!({"matchExpressions": [{"key": "edge", "operator": "DoesNotExist"}]});
    let affinity = json!({"nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}
    }});
    let values = json!({"agent": {"affinity": affinity, "nodeSelector": {"rack": "1"}}});
    let release = render(&values.to_string());
    let spec = &release.agent_pod()["spec"];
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
    assert_eq!(load(release.agent_config()), AgentConfig::default());
    assert!(!release.agent_config().contains("a-secret"));
    let (metadata, spec) = (
        &release.agent_pod()["metadata"],
        &release.agent_pod()["spec"],
    );
    assert_eq!(metadata["annotations"]["note"], text);
    assert_eq!(metadata["labels"]["component"], "seine-agent");
    let container = &spec["containers"][0];
    assert_eq!(container["args"][2], text);
    assert_eq!(container["env"][3]["value"], text);
    assert_eq!(container["env"][4]["value"], "12000000");
    assert_eq!(spec["volumes"][5]["hostPath"]["path"], format!("/{text}"));
}

#[test]
fn every_example_renders_and_loads() {
    let folder = checkout().join("examples/values");
    let examples: Vec<_> = folder.read_dir().unwrap().collect();
    assert!(!examples.is_empty());
    for example in examples {
        let values = std::fs::read_to_string(example.unwrap().path()).unwrap();
        assert_ne!(load(render(&values).agent_config()), AgentConfig::default());
    }
}
