//! `seine cleanup`, on a Node that has one of everything.

use std::fs;
use std::net::TcpStream;

use anyhow::{Result, ensure};
use seine_e2e::Setup::Tuned;
use seine_e2e::{Cluster, HOME, Suite, eventually};
use seine_lab::Datapath;
use serde_json::json;

const EGRESS_IP: &str = "198.18.0.2";
const FILES: [&str; 5] = [
    "etc/cni/net.d/10-seine.conflist",
    "opt/cni/bin/seine-cni",
    "var/lib/seine",
    "run/seine",
    "sys/fs/bpf/seine",
];
/// Each command, and what it shows of Seine.
const TRACES: [(&str, &str); 7] = [
    ("ip link", "seine"),
    ("ip address", "198.18.0.2/32"),
    ("ip route show table all", "proto 94"),
    ("nft list tables", "seine"),
    ("iptables-nft -S FORWARD", "seine"),
    ("tc filter show dev eth0 ingress", "from_transport"),
    ("conntrack -L", "169.254.94."),
];

pub fn register(suite: &mut Suite) {
    suite
        .last(
            &[Tuned],
            it_refuses_a_node_in_use_and_then_removes_only_what_is_seines,
        )
        .only_on(Datapath::Ebpf)
        .extended();
}

fn it_refuses_a_node_in_use_and_then_removes_only_what_is_seines(cluster: &Cluster) -> Result<()> {
    let (lab, node) = (&cluster.lab, cluster.node(HOME)?);
    let root = lab.node_root(HOME)?;
    fs::copy(
        format!("/proc/{}/exe", lab.agent_pid(HOME)?),
        root.join("opt/seine"),
    )?;
    let cleanup = |flags: &[&str]| {
        let output = lab
            .node_command(HOME, "/opt/seine")?
            .arg("cleanup")
            .args(flags)
            .output()?;
        anyhow::Ok((output.status.code(), String::from_utf8(output.stderr)?))
    };
    let all_are = |present: bool| {
        for (command, trace) in TRACES {
            let shown = node.run(command)?;
            ensure!(shown.contains(trace) == present, "{command}: {shown}");
        }
        for file in FILES {
            ensure!(root.join(file).exists() == present, "{file}");
        }
        Ok(())
    };

    node.run("iptables-nft -P FORWARD DROP")?;
    node.run("iptables-nft -A FORWARD -i theirs -j ACCEPT")?;
    node.run("tc filter add dev eth0 ingress prio 50000 protocol ip u32 match u8 0 0")?;
    let object = |kind, spec| json!({"apiVersion": "crd.antrea.io/v1beta1", "kind": kind, "metadata": {"name": "left"}, "spec": spec});
    let home = json!({"matchLabels": {"kubernetes.io/hostname": HOME.to_string()}});
    let range = json!({"start": EGRESS_IP, "end": EGRESS_IP});
    cluster.apply(&[object(
        "ExternalIPPool",
        json!({"ipRanges": [range], "nodeSelector": home}),
    )])?;
    let nobody = json!({"podSelector": {"matchLabels": {"app": "nobody"}}});
    cluster.apply(&[object(
        "Egress",
        json!({"appliedTo": nobody, "externalIPPool": "left"}),
    )])?;
    let _steered = node
        .namespace
        .run(|| TcpStream::connect("10.96.0.1:443"))??;
    eventually("the Node to have one of everything", || all_are(true))?;

    let (code, complaint) = cleanup(&["--force"])?;
    ensure!(
        code == Some(1) && complaint.contains("agent is running"),
        "{complaint}"
    );
    cluster.kubectl("delete daemonset seine-agent --namespace kube-system --cascade=foreground")?;
    let (code, complaint) = cleanup(&[])?;
    ensure!(
        code == Some(1) && complaint.contains("lose their network"),
        "{complaint}"
    );
    all_are(true)?;

    for flags in [&["--force"][..], &[]] {
        assert_eq!(cleanup(flags)?, (Some(0), String::new()));
        all_are(false)?;
    }
    ensure!(node.run("iptables-nft -S FORWARD")?.contains("theirs"));
    ensure!(node.run("tc filter show dev eth0 ingress")?.contains("u32"));
    ensure!(root.join("opt/cni/bin/loopback").exists());
    Ok(())
}
