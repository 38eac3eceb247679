//! The agent's settings, once validated.

mod draft;
mod keys;
mod notice;
mod ports;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use seine_model::policy::PortRange;
use seine_model::{EgressMode, InterfaceName, Masquerade, Mtu, TransportSelector, Tunnel};

use self::draft::Draft;
pub use self::notice::Notice;
use super::{ConfigError, gates, reader};
use crate::query::FeatureGate;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentConfig {
    pub datapath: DatapathConfig,
    pub gateway: InterfaceName,
    /// `None` in `noEncap` mode.
    pub tunnel: Option<Tunnel>,
    /// `None` with `noSNAT`.
    pub masquerade: Option<Masquerade>,
    /// `None` where the MTU follows the transport interface's.
    pub default_mtu: Option<Mtu>,
    pub tx_checksum_offload: bool,
    /// `None` where the Node's addresses select the transport interface.
    pub transport: Option<TransportSelector>,
    /// `kubeAPIServerOverride`, as distinct URLs with no slash at their ends.
    pub api_servers: Vec<String>,
    pub kubeconfig: Option<PathBuf>,
    pub api_port: u16,
    pub metrics: bool,
    /// `None` where Services are left to kube-proxy.
    pub proxy: Option<ProxyConfig>,
    /// `nodePortLocal.portRange`. `None` where NodePortLocal is off.
    pub node_port_local: Option<PortRange>,
    /// Whether the runtime is asked for Pods' hostPorts.
    pub host_ports: bool,
    pub policy: PolicyConfig,
    /// `None` with the `Egress` gate off, and in `noEncap` mode.
    pub egress: Option<EgressConfig>,
    /// `serviceCIDR` and `serviceCIDRv6`: at most one of each IP family.
    pub service_cidrs: Vec<IpNet>,
    /// For the agent to log, once.
    pub notices: Vec<Notice>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DatapathConfig {
    Ebpf(EbpfConfig),
    Ovs(OvsConfig),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EbpfConfig {
    pub max_connections: u32,
    pub max_services: u32,
    pub max_endpoints: u32,
    pub max_policy_entries: u32,
    pub tunnel_fast_path: bool,
    pub tcp_idle_timeout: Duration,
    pub udp_idle_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OvsConfig {
    pub bridge: InterfaceName,
    pub datapath_type: OvsDatapathType,
    /// The folder of the daemons' sockets. It is absolute.
    pub run_dir: PathBuf,
    pub max_connections: u32,
    pub max_policy_flows: u32,
    pub tcp_idle_timeout: Duration,
    pub udp_idle_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OvsDatapathType {
    /// The kernel's module forwards.
    System,
    /// `ovs-vswitchd` forwards.
    Netdev,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProxyConfig {
    pub skip_services: Vec<SkipService>,
    /// A valid label value, never empty.
    pub service_proxy_name: Option<String>,
    /// The `PreferSameTrafficDistribution` gate.
    pub prefer_same_node: bool,
    /// `None` without `proxyAll`.
    pub all: Option<ProxyAllConfig>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProxyAllConfig {
    /// NodePorts are served at the Node's addresses in these, or at all if there are none.
    pub node_port_addresses: Vec<IpNet>,
    pub load_balancer_ips: bool,
    /// Where `/healthz` is served. `None` with `disableServiceHealthCheckServer`, which leaves that
    /// and every `healthCheckNodePort` to kube-proxy.
    pub health_address: Option<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyConfig {
    /// Whether a new Pod gets its network while no controller says what its policies are.
    pub fail_open: bool,
    /// `packetInRate`: the most packets that are logged in a second. Never 0.
    pub log_rate: u32,
    pub log: AuditLogConfig,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EgressConfig {
    /// Their host bits are zero.
    pub except_cidrs: Vec<IpNet>,
    /// Never 0.
    pub max_ips_per_node: u8,
    pub mode: EgressMode,
    /// The UDP port of the agents' gossip. Never 0.
    pub cluster_port: u16,
}

/// When `np.log` is rotated, and what is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditLogConfig {
    pub max_bytes: u64,
    /// `None` keeps any number of rotated files.
    pub max_backups: Option<u32>,
    /// `None` keeps rotated files of any age.
    pub max_age: Option<Duration>,
    pub compress: bool,
}

/// An entry of `antreaProxy.skipServices`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SkipService {
    ClusterIp(IpAddr),
    Name { namespace: String, name: String },
}

impl AgentConfig {
    /// Reads a config file. The error lists everything that is wrong with it.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        reader::load(path).map(Draft::finish)
    }

    /// Like [`Self::load`], from a file's content.
    pub fn parse(bytes: &[u8]) -> Result<Self, ConfigError> {
        reader::parse(bytes).map(Draft::finish)
    }

    pub fn feature_gates(&self) -> Vec<FeatureGate> {
        let proxy = self.proxy.as_ref();
        let own = [
            ("AntreaProxy", proxy.is_some()),
            ("Egress", self.egress.is_some()),
            ("NodePortLocal", self.node_port_local.is_some()),
            (
                "PreferSameTrafficDistribution",
                proxy.is_some_and(|it| it.prefer_same_node),
            ),
        ];
        gates::list(&own, Some(proxy.is_some()))
    }
}

impl Default for AgentConfig {
    fn default() -> Self {
        Draft::default().finish()
    }
}

impl Default for EbpfConfig {
    fn default() -> Self {
        Self {
            max_connections: 131_072,
            max_services: 65_536,
            max_endpoints: 262_144,
            max_policy_entries: 524_288,
            tunnel_fast_path: true,
            tcp_idle_timeout: Duration::from_hours(24),
            udp_idle_timeout: Duration::from_mins(2),
        }
    }
}

impl Default for OvsConfig {
    fn default() -> Self {
        let ebpf = EbpfConfig::default();
        Self {
            bridge: "br-int"
                .parse()
                .expect("the default bridge's name is valid"),
            datapath_type: OvsDatapathType::System,
            run_dir: "/var/run/openvswitch".into(),
            max_connections: ebpf.max_connections,
            max_policy_flows: 250_000,
            tcp_idle_timeout: ebpf.tcp_idle_timeout,
            udp_idle_timeout: ebpf.udp_idle_timeout,
        }
    }
}

impl Default for ProxyConfig {
    fn default() -> Self {
        Self {
            skip_services: Vec::new(),
            service_proxy_name: None,
            prefer_same_node: true,
            all: None,
        }
    }
}

impl Default for PolicyConfig {
    fn default() -> Self {
        Self {
            fail_open: false,
            log_rate: 5000,
            log: AuditLogConfig::default(),
        }
    }
}

impl Default for EgressConfig {
    fn default() -> Self {
        Self {
            except_cidrs: Vec::new(),
            max_ips_per_node: u8::MAX,
            mode: EgressMode::default(),
            cluster_port: 10351,
        }
    }
}

impl Default for AuditLogConfig {
    fn default() -> Self {
        Self {
            max_bytes: 500 << 20,
            max_backups: Some(3),
            max_age: Some(Duration::from_hours(28 * 24)),
            compress: true,
        }
    }
}
