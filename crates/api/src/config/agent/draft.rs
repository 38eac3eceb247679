//! The settings while a file is being read: one field for each key, before keys are combined.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use seine_model::policy::PortRange;
use seine_model::{InterfaceName, Masquerade, Mtu, TransportSelector, Tunnel, TunnelKind, wiring};

use super::{
    AgentConfig, DatapathConfig, EbpfConfig, EgressConfig, Notice, OvsConfig, PolicyConfig,
    ProxyAllConfig, ProxyConfig, keys, ports,
};
use crate::config::table::{Conflict, GateSetter, Key, Settings};

pub const DEFAULT_API_PORT: u16 = 10350;
const DEFAULT_HEALTH_ADDRESS: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 10256);
const DEFAULT_SERVICE_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12);

pub struct Draft {
    pub on_ovs: bool,
    pub ebpf: EbpfConfig,
    pub ovs: OvsConfig,
    pub gateway: InterfaceName,
    pub encapsulate: bool,
    pub tunnel_kind: TunnelKind,
    pub tunnel_port: Option<u16>,
    pub tunnel_checksum: bool,
    pub snat: bool,
    pub masquerade: Masquerade,
    pub default_mtu: Option<Mtu>,
    pub tx_checksum_offload: bool,
    pub transport_interface: Option<InterfaceName>,
    pub transport_cidrs: Vec<IpNet>,
    pub api_servers: Vec<String>,
    pub kubeconfig: Option<PathBuf>,
    pub api_port: u16,
    pub metrics: bool,
    pub proxy_enabled: bool,
    pub proxy: ProxyConfig,
    pub proxy_all: bool,
    pub node_port_addresses: Vec<IpNet>,
    pub load_balancer_ips: bool,
    pub health_server: bool,
    pub health_bind_address: SocketAddr,
    pub node_port_local_gate: bool,
    pub node_port_local_enabled: bool,
    pub local_port_range: PortRange,
    pub host_ports: bool,
    pub policy: PolicyConfig,
    pub egress_gate: bool,
    pub egress: EgressConfig,
    pub service_cidr_v4: Ipv4Net,
    pub service_cidr_v6: Option<Ipv6Net>,
}

impl Default for Draft {
    fn default() -> Self {
        Self {
            on_ovs: false,
            ebpf: EbpfConfig::default(),
            ovs: OvsConfig::default(),
            gateway: wiring::DEFAULT_GATEWAY
                .parse()
                .expect("the default gateway's name is valid"),
            encapsulate: true,
            tunnel_kind: TunnelKind::Vxlan,
            tunnel_port: None,
            tunnel_checksum: false,
            snat: true,
            masquerade: Masquerade::default(),
            default_mtu: None,
            tx_checksum_offload: true,
            transport_interface: None,
            transport_cidrs: Vec::new(),
            api_servers: Vec::new(),
            kubeconfig: None,
            api_port: DEFAULT_API_PORT,
            metrics: true,
            proxy_enabled: true,
            proxy: ProxyConfig::default(),
            proxy_all: false,
            node_port_addresses: Vec::new(),
            load_balancer_ips: true,
            health_server: true,
            health_bind_address: DEFAULT_HEALTH_ADDRESS,
            node_port_local_gate: true,
            node_port_local_enabled: false,
            local_port_range: PortRange::new(61000, 62000).expect("the default range is valid"),
            host_ports: true,
            policy: PolicyConfig::default(),
            egress_gate: true,
            egress: EgressConfig::default(),
            service_cidr_v4: DEFAULT_SERVICE_CIDR,
            service_cidr_v6: None,
        }
    }
}

impl Settings for Draft {
    const FILE: &str = "antrea-agent.conf";
    const KEYS: &[(&str, Key<Self>)] = keys::KEYS;
    const GATES: &[(&str, GateSetter<Self>)] = &[
        ("AntreaProxy", |draft, on| draft.proxy_enabled = on),
        ("Egress", |draft, on| draft.egress_gate = on),
        ("NodePortLocal", |draft, on| draft.node_port_local_gate = on),
        ("PreferSameTrafficDistribution", |draft, on| {
            draft.proxy.prefer_same_node = on
        }),
    ];

    fn has_proxy(&self) -> bool {
        self.proxy_enabled
    }

    fn conflicts(&self) -> Vec<Conflict> {
        let mut conflicts = ports::conflicts(self);
        conflicts.extend(self.bridge_conflict());
        conflicts.extend(self.deadlock());
        conflicts
    }
}

impl Draft {
    pub fn has_egress(&self) -> bool {
        self.egress_gate && self.encapsulate
    }

    pub fn tunnel(&self) -> Option<Tunnel> {
        self.encapsulate.then_some(Tunnel {
            kind: self.tunnel_kind,
            port: self.tunnel_port.unwrap_or(self.tunnel_kind.default_port()),
            checksum: self.tunnel_checksum,
        })
    }

    /// Whether the agent reaches the API server by a ClusterIP that it serves.
    fn dials_through_itself(&self) -> bool {
        self.has_proxy_all() && self.api_servers.is_empty() && self.kubeconfig.is_none()
    }

    fn deadlock(&self) -> Option<Conflict> {
        (self.on_ovs && self.dials_through_itself()).then(|| Conflict {
            keys: &["antreaProxy.proxyAll", "datapath"],
            cause: "antreaProxy.proxyAll with datapath: ovs needs kubeAPIServerOverride, also beside \
                    kube-proxy: an agent and a switch that restart together would wait for each other"
                .into(),
        })
    }

    /// A bridge comes with a link of its own name.
    fn bridge_conflict(&self) -> Option<Conflict> {
        let bridge = &self.ovs.bridge;
        let (keys, other): (&[_], _) = if *bridge == self.gateway {
            (&["ovsBridge", "hostGateway"], "hostGateway")
        } else if Some(bridge) == self.transport_interface.as_ref() {
            (&["ovsBridge", "transportInterface"], "transportInterface")
        } else {
            return None;
        };
        self.on_ovs.then(|| Conflict {
            keys,
            cause: format!("ovsBridge and {other} are both \"{bridge}\"; change one"),
        })
    }

    fn has_proxy_all(&self) -> bool {
        self.proxy_enabled && self.proxy_all
    }

    pub fn health_address(&self) -> Option<SocketAddr> {
        (self.has_proxy_all() && self.health_server).then_some(self.health_bind_address)
    }

    pub fn node_port_local(&self) -> Option<PortRange> {
        (self.node_port_local_enabled && self.node_port_local_gate).then_some(self.local_port_range)
    }

    fn notices(&self) -> Vec<Notice> {
        let mut notices = Vec::new();
        if self.node_port_local_enabled && !self.node_port_local_gate {
            notices.push(Notice::NodePortLocalIgnored);
        }
        if self.proxy_all && !self.proxy_enabled {
            notices.push(Notice::ProxyAllIgnored);
        }
        if self.dials_through_itself() {
            notices.push(Notice::ProxyAllWithoutApiServer);
        }
        notices
    }

    pub fn finish(mut self) -> AgentConfig {
        let (tunnel, has_egress) = (self.tunnel(), self.has_egress());
        let (node_port_local, notices) = (self.node_port_local(), self.notices());
        let health_address = self.health_address();
        self.proxy.all = self.has_proxy_all().then_some(ProxyAllConfig {
            node_port_addresses: self.node_port_addresses,
            load_balancer_ips: self.load_balancer_ips,
            health_address,
        });
        let cidrs = Some(self.transport_cidrs).filter(|cidrs| !cidrs.is_empty());
        let mut service_cidrs = vec![IpNet::V4(self.service_cidr_v4)];
        service_cidrs.extend(self.service_cidr_v6.map(IpNet::V6));
        AgentConfig {
            datapath: match self.on_ovs {
                true => DatapathConfig::Ovs(self.ovs),
                false => DatapathConfig::Ebpf(self.ebpf),
            },
            gateway: self.gateway,
            tunnel,
            masquerade: self.snat.then_some(self.masquerade),
            default_mtu: self.default_mtu,
            tx_checksum_offload: self.tx_checksum_offload,
            transport: self
                .transport_interface
                .map(TransportSelector::Interface)
                .or(cidrs.map(TransportSelector::Cidrs)),
            api_servers: self.api_servers,
            kubeconfig: self.kubeconfig,
            api_port: self.api_port,
            metrics: self.metrics,
            proxy: self.proxy_enabled.then_some(self.proxy),
            node_port_local,
            host_ports: self.host_ports,
            policy: self.policy,
            egress: has_egress.then_some(self.egress),
            service_cidrs,
            notices,
        }
    }
}
