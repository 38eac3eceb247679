//! The `seine` command where there is no cluster.

#![cfg(test)]

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const SEINE: &str = env!("CARGO_BIN_EXE_seine");

/// Its exit status, its output and its complaints.
fn run(program: &Path, folder: &Path, line: &str) -> (i32, String, String) {
    let mut command = Command::new(program);
    command
        .args(line.split_whitespace())
        .current_dir(folder)
        .env_clear();
    let output = command
        .env("HOME", folder)
        .env("KUBECONFIG", "kubeconfig")
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code().unwrap(), out, err)
}

fn with_files(files: &[(&str, &[u8])], line: &str) -> (i32, String, String) {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        fs::write(folder.path().join(name), content).unwrap();
    }
    run(Path::new(SEINE), folder.path(), line)
}

#[test]
fn what_is_wrong_is_named_and_has_its_own_exit_status() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let config = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": format!("http://{closed}")}}],
    });
    let config = config.to_string();
    let files: [(&str, &[u8]); 5] = [
        ("agent.conf", b""),
        ("agent2.conf", b""),
        ("closed", config.as_bytes()),
        ("broken.yaml", b"a: [\n"),
        ("empty.yaml", b""),
    ];
    for (line, status, cause) in [
        ("status -k closed", 3, "cannot reach the API server"),
        (
            "status -k closed --context b",
            3,
            "cannot use the kubeconfig",
        ),
        ("version -k absent", 3, "absent"),
        ("explain a/b c/d", 2, "give the destination's port"),
        ("explain a/b c/d:80/udp --protocol tcp", 2, "two protocols"),
        ("explain a/b c/d:80 -f broken.yaml", 3, "broken.yaml"),
        ("explain a/b c/d:80 -f empty.yaml", 3, "has no object"),
        ("check installation --run nothing", 2, "matches no check"),
        ("get netpol -o xml", 2, "json"),
        ("cleanup --node node2", 2, "the machine that it runs on"),
        ("migrate -f absent.yaml", 3, "absent.yaml"),
        ("migrate -f agent.conf --values closed", 3, "a new file"),
        ("migrate -f agent.conf -f agent2.conf", 3, "second config"),
    ] {
        let (code, _, complaint) = with_files(&files, line);
        assert!(
            code == status && complaint.contains(cause),
            "{line}: {code} {complaint}"
        );
    }
}

#[test]
fn it_is_a_plugin_of_kubectl_and_completes_its_commands() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = folder.path().join("kubectl-seine");
    std::os::unix::fs::symlink(SEINE, &plugin).unwrap();
    let (_, help, _) = run(&plugin, folder.path(), "get --help");
    assert!(help.contains("Usage: kubectl seine get"), "{help}");

    let (_, script, _) = with_files(&[], "completion bash");
    let ask = r#"COMP_WORDS=(seine get netw); COMP_CWORD=2; _seine seine netw get; echo "${COMPREPLY[@]}""#;
    fs::write(folder.path().join("script"), script + ask).unwrap();
    let offered = Command::new("bash")
        .arg(folder.path().join("script"))
        .output()
        .unwrap();
    assert!(
        String::from_utf8(offered.stdout)
            .unwrap()
            .contains("networkpolicy")
    );
}

const OBJECTS: &str = r#"
apiVersion: v1
kind: List
items:
- {apiVersion: crd.antrea.io/v1alpha1, kind: BGPPolicy, metadata: {name: routers}}
- {apiVersion: crd.antrea.io/v1alpha1, kind: Tier, metadata: {name: old}}
- {apiVersion: v1, kind: Service, metadata: {name: lb, annotations: {service.antrea.io/external-ip-pool: p}}}
- {apiVersion: v1, kind: Service, metadata: {name: plain, annotations: {service.antrea.io/load-balancer-mode: nat}}}
- {apiVersion: v1, kind: ConfigMap, metadata: {name: c}, data: {antrea-cni.conflist: '{"plugins": [{"type": "antrea"}, {"type": "tuning"}]}'}}
- {apiVersion: batch/v1, kind: CronJob, metadata: {name: idle}, spec: {jobTemplate: {spec: {template: {metadata: {annotations: {ipam.antrea.io/ippools: p}}}}}}}
---
apiVersion: crd.antrea.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: hosts}
spec: {priority: 1, appliedTo: [{nodeSelector: {}}], ingress: [{action: Drop}]}
---
apiVersion: crd.antrea.io/v1beta1
kind: NetworkPolicy
metadata: {name: fine}
spec: {tier: elsewhere, priority: 1, appliedTo: [{podSelector: {}}], ingress: [{action: Drop}]}
---
apiVersion: crd.antrea.io/v1beta1
kind: Egress
metadata: {name: slow}
spec: {appliedTo: {podSelector: {}}, egressIP: 192.0.2.1, bandwidth: {rate: 1M, burst: 1M}}
"#;

#[test]
fn migrate_lists_all_that_is_refused_in_files_however_they_were_saved() {
    let utf16 = format!("\u{feff}{}", OBJECTS.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes));
    for objects in [OBJECTS.as_bytes(), &utf16] {
        let files = [
            ("objects.yaml", objects),
            ("antrea-agent.conf", b"multicast: {enable: true}"),
        ];
        let (code, plan, complaint) = with_files(&files, "migrate -f . -o json --context staging");
        assert_eq!(code, 1, "{complaint}");
        let plan: Value = serde_json::from_str(&plan).unwrap();
        let findings = plan["findings"].as_array().unwrap().iter();
        let refused = findings.filter(|it| it["severity"] == "blocks");
        let subjects = Vec::from_iter(refused.map(|it| it["subject"].as_str().unwrap()));
        let expected = [
            "antrea-agent.conf",
            "antrea-cni.conflist",
            "BGPPolicy routers",
            "Tier old",
            "AntreaClusterNetworkPolicy:hosts",
            "Egress slow",
            "Service lb",
            "CronJob idle",
        ];
        assert_eq!(subjects, expected);
        let steps = plan["steps"].as_array().unwrap().iter();
        let mut commands = steps.flat_map(|it| it["commands"].as_array().unwrap());
        let is_aimed = |it: &str| it.contains("context=staging") || it.starts_with("ssh");
        assert_eq!(commands.find(|it| !is_aimed(it.as_str().unwrap())), None);
    }
}

#[test]
fn the_values_give_the_agent_the_config_that_they_came_from() {
    use seine_api::config::AgentConfig;

    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let sample = |name| fs::read(checkout.join("crates/api/tests/config").join(name)).unwrap();
    let quoted = br#"{apiPort: "10360", noSNAT: " Yes", tunnelType: "vxlan ", featureGates: {Egress: "false"},
        antreaProxy: {serviceProxyName: "7"}}"#;
    for original in [sample("defaults.conf"), sample("tuned.conf"), quoted.into()] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("antrea-agent.conf"), &original).unwrap();
        let (code, plan, complaint) = run(
            Path::new(SEINE),
            folder.path(),
            "migrate -f . --values values",
        );
        assert_eq!(code, 0, "{plan}{complaint}");

        let mut helm = Command::new("helm");
        helm.args(["template", "--show-only=templates/config.yaml", "--values"]);
        let output = helm
            .arg(folder.path().join("values"))
            .arg(checkout.join("chart"))
            .output();
        let output = output.expect("helm is on PATH, as under `make test`");
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let map: Value = serde_saphyr::from_slice(&output.stdout).unwrap();
        let rendered = map["data"]["antrea-agent.conf"].as_str().unwrap();
        let carried = AgentConfig::parse(rendered.as_bytes()).unwrap();
        let mut original = AgentConfig::parse(&original).unwrap();
        assert_eq!(
            plan.contains("clientConnection.kubeconfig"),
            original.kubeconfig.take().is_some()
        );
        // Antrea has no keys for these.
        (original.datapath, original.host_ports) = (carried.datapath.clone(), carried.host_ports);
        original.policy.fail_open = carried.policy.fail_open;
        assert_eq!(carried, original);
    }
}
