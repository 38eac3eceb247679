//! The row that balances one Service port over its endpoints.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Deref;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    pub address: SocketAddr,
    pub protocol: Protocol,
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.protocol)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// Those that a new connection from this Node may get. They have the frontend's family.
    pub endpoints: Endpoints,
    pub affinity: Option<Affinity>,
    pub when_empty: WhenEmpty,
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
