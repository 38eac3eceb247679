//! A Node: containerd, kubelet and perhaps kube-proxy.

use std::net::IpAddr;

use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
use serde_json::{Value, json};

use crate::error::Context;
use crate::image::TOOLBOX;
use crate::machine;
use crate::pki::{Authority, Identity};
use crate::plan::commas;
use crate::wait::PATIENCE;
use crate::{KubeProxy, Lab, Network, Node, Result};
use crate::{api, files, process, tools, underlay, wait_for, wait_until};

/// Writes a new Node's disk.
pub fn install(lab: &Lab, node: Node) -> Result<()> {
    let host = lab.machine(node);
    let dir = host.disk("etc/kubernetes");
    let server = lab.options.ip_family.api_url();
    let authority = Authority::load(lab.site)?;
    let user = format!("system:node:{node}");
    authority.kubeconfig(
        &dir,
        "kubelet",
        &Identity {
            user: &user,
            group: "system:nodes",
        },
        &server,
    )?;
    let proxy = Identity {
        user: "system:kube-proxy",
        group: "system:node-proxier",
    };
    authority.kubeconfig(&dir, "kube-proxy", &proxy, &server)?;

    files::write_json(&dir.join("kubelet.json"), &kubelet_config())?;
    files::write(
        host.disk("etc/containerd/config.toml"),
        containerd_config(snapshotter(lab)?),
    )?;
    files::write(host.disk("etc/machine-id"), format!("{:032x}\n", node.0))?;
    files::create_dir(dir.join("manifests"))?;
    files::create_dir(host.disk("etc/cni/net.d"))?;
    let plugins: &[&str] = match lab.options.network {
        Network::Seine => &["loopback"],
        Network::Reference => &tools::CNI_PLUGINS,
    };
    plugins.iter().try_for_each(|name| {
        files::copy(
            &tools::find_cni_plugin(name)?,
            &host.disk("opt/cni/bin").join(name),
        )
    })
}

/// Powers a Node on, and returns when its container runtime listens.
pub fn boot(lab: &Lab, node: Node) -> Result<()> {
    let host = lab.machine(node);
    let mut programs = machine::programs(&tools::ON_NODES)?;
    // kubelet and kube-proxy run whichever `iptables` is first on PATH.
    let iptables = tools::find(match lab.options.kube_proxy {
        KubeProxy::IptablesLegacy => "iptables-legacy",
        _ => "iptables-nft",
    })?;
    for name in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            programs.insert(format!("{name}{suffix}"), iptables.clone());
        }
    }
    host.boot(programs, None)?;
    underlay::plug(lab, node.into())?;
    host.start("containerd", &["--config=/etc/containerd/config.toml"])?;
    let socket = host.root()?.join("run/containerd/containerd.sock");
    wait_until(&format!("containerd on {node}"), PATIENCE, || {
        socket.exists()
    })
}

pub fn import_images(lab: &Lab, node: Node) -> Result<()> {
    let snapshotter = format!("--snapshotter={}", snapshotter(lab)?);
    for archive in lab
        .site
        .path("images")
        .read_dir()
        .could_not("list the images")?
    {
        let archive = files::read(archive.could_not("list the images")?.path())?;
        let mut ctr = lab.machine(node).command("ctr")?;
        ctr.args(["--namespace=k8s.io", "images", "import", &snapshotter, "-"]);
        process::pipe(&mut ctr, &archive)?;
    }
    Ok(())
}

/// Starts the Kubernetes daemons, and returns when this boot of the Node has reported in.
pub fn join(lab: &Lab, node: Node) -> Result<()> {
    let addresses = lab.addresses(node)?;
    let host = lab.machine(node);
    host.start(
        "kubelet",
        &[
            "--config=/etc/kubernetes/kubelet.json",
            "--kubeconfig=/etc/kubernetes/kubelet.conf",
            &format!("--node-ip={}", commas(&addresses)),
        ],
    )?;
    let boot_id = files::read_text(host.root()?.join("proc/sys/kernel/random/boot_id"))?;
    wait_for(&format!("{node} to register"), PATIENCE, || {
        let object = api::get(lab, &format!("/api/v1/nodes/{node}"));
        let object = object.map_err(|error| error.to_string())?;
        if object["status"]["nodeInfo"]["bootID"] != boot_id.trim() {
            return Err("its kubelet has not reported since the boot".to_owned());
        }
        let reported = object["status"]["addresses"]
            .as_array()
            .into_iter()
            .flatten();
        let reported =
            reported.filter_map(|entry| entry["address"].as_str()?.parse::<IpAddr>().ok());
        if !reported.eq(addresses.iter().copied()) {
            return Err("its kubelet has not reported its addresses".to_owned());
        }
        object["spec"]["podCIDRs"]
            .as_array()
            .map(drop)
            .ok_or("it has no Pod CIDR".into())
    })?;
    start_kube_proxy(lab, node, &[])
}

/// In the lab's mode, if it has one.
pub fn start_kube_proxy(lab: &Lab, node: Node, extra_flags: &[&str]) -> Result<()> {
    let mode = match lab.options.kube_proxy {
        KubeProxy::Off => return Ok(()),
        KubeProxy::Iptables | KubeProxy::IptablesLegacy => "iptables",
        KubeProxy::Nftables => "nftables",
    };
    let flags = [
        "--kubeconfig=/etc/kubernetes/kube-proxy.conf",
        &format!("--proxy-mode={mode}"),
        &format!(
            "--cluster-cidr={}",
            commas(lab.options.ip_family.pod_ranges())
        ),
        // The size of the conntrack table is the machine's to set.
        "--conntrack-max-per-core=0",
    ];
    lab.machine(node)
        .start("kube-proxy", &[&flags, extra_flags].concat())
}

/// Why the Node in `object` cannot take Pods yet, if it cannot.
pub fn unready(object: &Value) -> Option<String> {
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    let list = |list: &Value| list.as_array().cloned().unwrap_or_default().into_iter();
    let ready =
        list(&object["status"]["conditions"]).find(|condition| condition["type"] == "Ready");
    let ready = ready.unwrap_or_default();
    if ready["status"] != "True" {
        return Some(format!(
            "{name} is not Ready: {}",
            ready["message"].as_str().unwrap_or_default()
        ));
    }
    list(&object["spec"]["taints"])
        .any(|taint| taint["key"] == "node.kubernetes.io/not-ready")
        .then(|| format!("{name} is still tainted as not ready"))
}

fn snapshotter(lab: &Lab) -> Result<&'static str> {
    let filesystem = statfs(&lab.site.dir()).could_not("examine the lab's filesystem")?;
    // Overlays do not stack, and inside a container the disk often is one.
    Ok(if filesystem.filesystem_type() == OVERLAYFS_SUPER_MAGIC {
        "native"
    } else {
        "overlayfs"
    })
}

fn containerd_config(snapshotter: &str) -> String {
    format!(
        r#"version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{TOOLBOX}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "{snapshotter}"

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
conf_dir = "/etc/cni/net.d"
"#
    )
}

fn kubelet_config() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/ca.crt"}},
        "cgroupDriver": "cgroupfs",
        "failSwapOn": false,
        "staticPodPath": "/etc/kubernetes/manifests",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "nodeStatusUpdateFrequency": "2s",
        // The disk is the machine's, and images that are collected cannot be pulled again.
        "evictionHard": {"nodefs.available": "0%", "nodefs.inodesFree": "0%", "imagefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        // Killing the agent again and again should not take minutes.
        "featureGates": {"KubeletCrashLoopBackOffMax": true},
        "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
    })
}
