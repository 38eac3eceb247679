//! Whether this Node could run an agent. It leaves the Node as it is.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;
use std::time::Instant;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use seine_api::config::{AgentConfig, ControllerConfig, DatapathConfig};
use seine_datapath::Datapath;
use seine_host::Host;
use seine_model::{
    Kind, Mtu, NodeNetwork, Outcome, Reconciler, Transport, Update, WriteError, Writers,
};

use crate::{antrea, datapath};

const OWN_CNI_CONFIG: &str = "10-seine.conflist";
/// For documentation, and so no Node's. They exist only in the rehearsal's namespace.
const REHEARSAL_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const REHEARSAL_PODS: &str = "198.51.100.0/24";

/// What was found to be right, or what is wrong and what to do.
pub type Finding = Result<String, String>;

/// A controller may be scheduled on any Node, so its port counts too.
pub fn ports(config: &AgentConfig) -> Finding {
    let any = Ipv4Addr::UNSPECIFIED;
    let tcp = |port, key| {
        (
            format!("TCP {port}"),
            key,
            TcpListener::bind((any, port)).is_ok(),
        )
    };
    let udp = |port, key| {
        (
            format!("UDP {port}"),
            key,
            UdpSocket::bind((any, port)).is_ok(),
        )
    };
    let mut ports = vec![
        tcp(config.api_port, "agent.apiPort"),
        tcp(ControllerConfig::default().api_port, "controller.apiPort"),
    ];
    ports.extend(config.tunnel.map(|it| udp(it.port, "tunnelPort")));
    ports.extend((config.egress.iter()).map(|it| udp(it.cluster_port, "agent.clusterPort")));
    let taken = ports.iter().filter(|(.., is_free)| !is_free);
    let taken = Vec::from_iter(
        taken.map(|(port, key, _)| format!("{port} is taken: free it, or set {key}")),
    );
    match taken.is_empty() {
        true => {
            Ok(Vec::from_iter(ports.into_iter().map(|(port, ..)| port)).join(", ") + " are free")
        }
        false => Err(taken.join("; ")),
    }
}

pub fn other_plugins(cni_conf_dir: &Path) -> Finding {
    antrea::require_absent().map_err(|error| error.to_string())?;
    let entries = fs::read_dir(cni_conf_dir).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().to_string_lossy().into_owned()));
    let is_config = |name: &str| {
        [".conf", ".conflist", ".json"]
            .iter()
            .any(|it| name.ends_with(it))
    };
    names.retain(|name| is_config(name) && name != OWN_CNI_CONFIG);
    names.sort();
    match names.first() {
        Some(first) if first.as_str() < OWN_CNI_CONFIG => Err(format!(
            "the runtime would use /etc/cni/net.d/{first} and not Seine's {OWN_CNI_CONFIG}: remove it, and its plugin"
        )),
        Some(_) => Ok(format!(
            "Seine's CNI config comes before {}",
            names.join(", ")
        )),
        None => Ok("there is no other CNI config".to_owned()),
    }
}

pub fn loopback_plugin(cni_bin_dir: &Path) -> Finding {
    match cni_bin_dir.join("loopback").exists() {
        true => Ok("the loopback plugin is there".to_owned()),
        false => Err(
            "the runtime's loopback plugin is missing: install the standard CNI plugins".to_owned(),
        ),
    }
}

/// Sets a Node up as an agent would, in namespaces that go with the process. The process must have
/// one thread, and stays in them.
pub fn kernel(config: &AgentConfig) -> Finding {
    if let DatapathConfig::Ovs(ovs) = &config.datapath {
        let module = seine_ovs::daemon::require_module(datapath::datapath_type(ovs));
        module.map_err(|error| WriteError::from(error).to_string())?;
    }
    rehearse(config)
        .map_err(|error| format!("{error}: see the requirements in docs/installation.md"))?;
    Ok("it takes Seine's links, nftables rules and eBPF programs".to_owned())
}

fn rehearse(config: &AgentConfig) -> Result<(), WriteError> {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    // A new one, so that no map of a running agent is found.
    mount(
        Some("bpf"),
        datapath::BPFFS,
        Some("bpf"),
        MsFlags::empty(),
        none,
    )?;
    let ebpf = match &config.datapath {
        DatapathConfig::Ebpf(ebpf) => ebpf.clone(),
        DatapathConfig::Ovs(_) => Default::default(),
    };
    let mut datapath = datapath::open_ebpf(&ebpf, config.policy.log_rate)?;
    let mut host = Host::open(datapath.needs())?;
    let mut reconciler = Reconciler::default();
    reconciler.update(Update::Node(Box::new(NodeNetwork {
        pod_cidrs: [REHEARSAL_PODS.parse()?].into_iter().collect(),
        gateway: config.gateway.clone(),
        transport: Transport {
            interface: "lo".parse()?,
            addresses: [REHEARSAL_ADDRESS.into()].into_iter().collect(),
            mtu: Mtu::try_from(1500)?,
        },
        mtu: Mtu::MIN_IPV6,
        tunnel: config.tunnel,
        masquerade: config.masquerade,
        tx_checksum_offload: config.tx_checksum_offload,
        kube_proxy_cidrs: Vec::new(),
        egress: config.egress.as_ref().map(|it| it.mode),
        proxy_all: config.proxy.as_ref().is_some_and(|it| it.all.is_some()),
        local_port_range: config.node_port_local,
    })));
    reconciler.mark_in_sync(Kind::Node);
    let mut writers = Writers {
        host: &mut host,
        datapath: &mut datapath,
    };
    let outcomes = reconciler.pass(&mut writers, Instant::now());
    outcomes.into_iter().try_for_each(|outcome| match outcome {
        Outcome::Written(_) => Ok(()),
        Outcome::Failed { failure, .. } => Err(failure.error),
        Outcome::ResyncFailed { error, .. } => Err(error),
    })
}
