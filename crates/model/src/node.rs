//! The rows that describe this Node's place in the network, and the way to the others.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::policy::PortRange;
use crate::{DualStack, EgressMode, Family, InterfaceName, Mtu, PodCidr};

/// The one row that every other row depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeNetwork {
    /// Never empty.
    pub pod_cidrs: DualStack<PodCidr>,
    /// The link through which the Node reaches the switch. It holds each Pod CIDR's first address.
    pub gateway: InterfaceName,
    pub transport: Transport,
    /// Of the gateway, the tunnel and new Pods.
    pub mtu: Mtu,
    /// `None` where the underlay carries Pod addresses as they are.
    pub tunnel: Option<Tunnel>,
    /// `None` where Pods keep their addresses outside the cluster.
    pub masquerade: Option<Masquerade>,
    /// Of the gateway and new Pods.
    pub tx_checksum_offload: bool,
    /// Where the ClusterIPs are, if they are left to kube-proxy. See [`crate::wiring::UNJUDGED_MARK`].
    pub kube_proxy_cidrs: Vec<IpNet>,
    /// `None` where Egress is off, and Pods' exits are ignored. It needs a tunnel.
    pub egress: Option<EgressMode>,
    /// Whether the host steers the Node's and outside clients' Service traffic into the gateway.
    pub proxy_all: bool,
    /// NodePortLocal's range, if that is on. No translated connection leaves from a port in it.
    pub local_port_range: Option<PortRange>,
}

/// The link and addresses that carry traffic between Nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transport {
    pub interface: InterfaceName,
    pub addresses: DualStack<IpAddr>,
    pub mtu: Mtu,
}

/// How to find the [`Transport`] among a Node's links.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TransportSelector {
    /// The link that holds the addresses of the Node object.
    NodeAddresses(DualStack<IpAddr>),
    Interface(InterfaceName),
    /// The first link with an address in one of these.
    Cidrs(Vec<IpNet>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub kind: TunnelKind,
    pub port: u16,
    /// Whether the outer UDP header has a checksum over IPv4. Over IPv6 it always has.
    pub checksum: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TunnelKind {
    Vxlan,
    Geneve,
}

impl TunnelKind {
    /// The UDP port that IANA assigned.
    pub fn default_port(self) -> u16 {
        match self {
            Self::Vxlan => 4789,
            Self::Geneve => 6081,
        }
    }

    /// Bytes added to each packet: outer IP, UDP, the tunnel's header and the inner Ethernet.
    pub fn overhead(self, outer: Family) -> u32 {
        let ip = match outer {
            Family::V4 => 20,
            Family::V6 => 40,
        };
        ip + 8 + 8 + 14
    }
}

impl fmt::Display for TunnelKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vxlan => "vxlan",
            Self::Geneve => "geneve",
        })
    }
}

/// Source translation of what Pods send out of the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Masquerade {
    pub fully_random_ports: bool,
}

/// The way to one Pod CIDR of another Node. Its row's key is that CIDR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// That Node's transport address. Without a tunnel it has the CIDR's family.
    pub address: IpAddr,
}
