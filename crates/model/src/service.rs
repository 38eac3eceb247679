//! The row that balances one Service port over its endpoints.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Deref;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Alias, Family};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// The protocol's number in an IP header.
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|protocol| protocol.number() == number)
    }

    /// The protocol's name in the Kubernetes API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|protocol| protocol.name() == name)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What a client dials, and the key of a Service's row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Frontend {
    pub address: SocketAddr,
    pub protocol: Protocol,
}

impl Frontend {
    /// A port at several of the Node's addresses, which the unspecified address stands for.
    pub fn on_node(family: Family, port: u16, protocol: Protocol) -> Self {
        let any: IpAddr = match family {
            Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
        };
        let address = SocketAddr::new(any, port);
        Self { address, protocol }
    }

    /// The same port, at every address of its family.
    pub fn widened(self) -> Self {
        Self::on_node(self.family(), self.address.port(), self.protocol)
    }

    pub fn is_on_node(&self) -> bool {
        self.address.ip().is_unspecified()
    }

    pub fn family(&self) -> Family {
        Family::of(self.address.ip())
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.protocol)
    }
}

/// A frontend that [`Frontend::is_on_node`] is a NodePort. It is served at each of
/// [`crate::DesiredState::node_port_addresses`] that has no frontend of its own for that port.
///
/// A Pod keeps its address, except when it reaches itself. A connection from the gateway takes the
/// gateway's address, unless [`Outside`] says otherwise, and [`crate::wiring::TURNAROUND_V4`] in any
/// case if its endpoint is behind the gateway too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// Those that a new connection from this Node may get. They have the frontend's family.
    pub endpoints: Endpoints,
    pub affinity: Option<Affinity>,
    pub when_empty: WhenEmpty,
    /// `Some` where the Node and outside clients are served too, and not only Pods. No two rows
    /// have the same.
    pub alias: Option<Alias>,
    /// `None` for a ClusterIP.
    pub external: Option<Box<External>>,
}

/// What a NodePort, an external IP or a load balancer's address has, and a ClusterIP has not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct External {
    /// The same port at the Service's ClusterIP. Affinity and `toServices` go by that.
    pub cluster_ip: SocketAddr,
    pub outside: Outside,
    /// Where any client must be, or be dropped. `None` admits all, and an empty list nobody. They
    /// have the frontend's family and their host bits zero, are in order, and do not overlap.
    pub sources: Option<Box<[IpNet]>>,
}

/// What a client gets that is neither this Node nor one of its Pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outside {
    /// The same endpoints as the others.
    Cluster,
    /// Endpoints on this Node, and it keeps its address.
    Local {
        endpoints: Endpoints,
        when_empty: WhenEmpty,
    },
    /// The one endpoint on this Node, which is on the host's network. The host translates to it
    /// without the datapath, which its replies to the client's address would not pass. To the
    /// datapath this is `Local` with that endpoint.
    Host(SocketAddr),
}

/// Endpoints in ascending order, each once, so that equal sets are equal rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Endpoints(Box<[SocketAddr]>);

impl FromIterator<SocketAddr> for Endpoints {
    fn from_iter<I: IntoIterator<Item = SocketAddr>>(endpoints: I) -> Self {
        let mut endpoints = Vec::from_iter(endpoints);
        endpoints.sort_unstable();
        endpoints.dedup();
        Self(endpoints.into())
    }
}

impl Deref for Endpoints {
    type Target = [SocketAddr];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// What a new connection meets while there is no endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenEmpty {
    /// A TCP reset, an SCTP abort, or an ICMP port unreachable.
    #[default]
    Refuse,
    /// Silence, which is what a `Local` traffic policy gives when all endpoints are elsewhere.
    Drop,
}

/// How long after its last new connection a client keeps its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affinity(u32);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("affinity timeout {0} is outside 1-86400 seconds")]
pub struct InvalidAffinity(i64);

impl Affinity {
    /// Kubernetes' default, three hours.
    pub const DEFAULT: Self = Self(10_800);

    pub fn from_seconds(seconds: i64) -> Result<Self, InvalidAffinity> {
        match seconds {
            1..=86_400 => Ok(Self(seconds as u32)),
            _ => Err(InvalidAffinity(seconds)),
        }
    }

    pub fn seconds(self) -> u32 {
        self.0
    }
}
