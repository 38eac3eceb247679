//! The lab's names and addresses.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Error, IpFamily};

/// Nodes' addresses end in 11 to 99, between the control plane's and `outside`'s.
pub(crate) const MAX_NODES: u8 = 89;
pub(crate) const API_PORT: u16 = 6443;

/// A Node, by its number: `Node(1)` is `node1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Node(pub u8);

/// A machine on the lab's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    ControlPlane,
    Node(Node),
    /// A host beyond the cluster, with no route to Pods or ClusterIPs.
    Outside,
}

/// Something with a network namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Host(Host),
    Pod { namespace: String, name: String },
}

impl Target {
    pub fn pod(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self::Pod {
            namespace: namespace.into(),
            name: name.into(),
        }
    }
}

impl Host {
    /// The last number of the host's addresses.
    fn number(self) -> u8 {
        match self {
            Self::ControlPlane => 10,
            Self::Node(Node(number)) => number.saturating_add(10),
            Self::Outside => 100,
        }
    }

    /// Fixed, so that neighbour caches stay right across a reboot.
    pub(crate) fn mac(self) -> String {
        format!("02:5e:00:00:00:{:02x}", self.number())
    }

    /// The host's addresses, with the link's prefix lengths.
    pub(crate) fn networks(self, family: IpFamily) -> Vec<IpNet> {
        Self::numbered(self.number(), family)
    }

    /// A Node's addresses after it has been given others: they end in 111 to 199.
    pub(crate) fn spare_networks(self, family: IpFamily) -> Vec<IpNet> {
        Self::numbered(self.number().saturating_add(100), family)
    }

    fn numbered(number: u8, family: IpFamily) -> Vec<IpNet> {
        // 198.18.0.11 pairs with ::11, so decimal digits become hexadecimal ones.
        let digits = u16::from(number);
        let last = ((digits / 100) << 8) | ((digits / 10 % 10) << 4) | (digits % 10);
        family.pick(
            IpNet::new_assert(Ipv4Addr::new(198, 18, 0, number).into(), 24),
            IpNet::new_assert(Ipv6Addr::new(0xfd5e, 0, 0, 0x18, 0, 0, 0, last).into(), 64),
        )
    }

    pub(crate) fn addresses(self, family: IpFamily) -> Vec<IpAddr> {
        self.networks(family).iter().map(IpNet::addr).collect()
    }

    pub(crate) fn primary_address(self, family: IpFamily) -> IpAddr {
        self.addresses(family)[0]
    }
}

impl IpFamily {
    /// One or both, IPv4 first.
    pub(crate) fn pick<T>(self, v4: T, v6: T) -> Vec<T> {
        match self {
            Self::Ipv4 => vec![v4],
            Self::Ipv6 => vec![v6],
            Self::Dual => vec![v4, v6],
        }
    }

    pub(crate) fn pod_ranges(self) -> Vec<&'static str> {
        self.pick("10.244.0.0/16", "fd5e:244::/56")
    }

    pub(crate) fn service_ranges(self) -> Vec<&'static str> {
        self.pick("10.96.0.0/16", "fd5e:96::/112")
    }

    /// The ClusterIP of the `kubernetes` Service.
    pub(crate) fn api_cluster_ip(self) -> IpAddr {
        self.pick(
            Ipv4Addr::new(10, 96, 0, 1).into(),
            Ipv6Addr::new(0xfd5e, 0x96, 0, 0, 0, 0, 0, 1).into(),
        )[0]
    }

    /// The API server, as the lab's hosts reach it.
    pub(crate) fn api_url(self) -> String {
        let address = Host::ControlPlane.primary_address(self);
        format!("https://{}", std::net::SocketAddr::new(address, API_PORT))
    }
}

/// The items with commas between, as flags take lists.
pub(crate) fn commas<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(",")
}

impl From<Node> for Host {
    fn from(node: Node) -> Self {
        Self::Node(node)
    }
}

impl From<Host> for Target {
    fn from(host: Host) -> Self {
        Self::Host(host)
    }
}

impl From<Node> for Target {
    fn from(node: Node) -> Self {
        Self::Host(node.into())
    }
}

impl Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node{}", self.0)
    }
}

impl Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ControlPlane => f.write_str("control-plane"),
            Self::Node(node) => node.fmt(f),
            Self::Outside => f.write_str("outside"),
        }
    }
}

impl FromStr for Node {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        (1..=MAX_NODES)
            .map(Self)
            .find(|node| node.to_string() == text)
            .ok_or_else(|| Error::Invalid("Nodes are named node1, node2 and so on".into()))
    }
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text {
            "control-plane" => Ok(Self::ControlPlane),
            "outside" => Ok(Self::Outside),
            _ => text.parse().map(Self::Node).map_err(|_| {
                Error::Invalid("expected a Node such as node1, outside or control-plane".into())
            }),
        }
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.split('/').collect::<Vec<_>>()[..] {
            ["pod", namespace, name] if !namespace.is_empty() && !name.is_empty() => {
                Ok(Self::pod(namespace, name))
            }
            _ => text.parse().map(Self::Host).map_err(|_| {
                Error::Invalid(
                    "expected a Node such as node1, outside, control-plane or pod/NAMESPACE/NAME"
                        .into(),
                )
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_of_a_hosts_addresses_end_in_the_same_digits() {
        let addresses = |host: Host| commas(host.addresses(IpFamily::Dual));
        assert_eq!(addresses(Host::ControlPlane), "198.18.0.10,fd5e:0:0:18::10");
        assert_eq!(addresses(Node(89).into()), "198.18.0.99,fd5e:0:0:18::99");
        assert_eq!(addresses(Host::Outside), "198.18.0.100,fd5e:0:0:18::100");
    }

    #[test]
    fn only_exact_names_are_targets() {
        assert_eq!("node2".parse::<Target>().unwrap(), Node(2).into());
        assert_eq!("pod/a/b".parse::<Target>().unwrap(), Target::pod("a", "b"));
        for text in [
            "",
            "node0",
            "node01",
            "node90",
            "pod/a",
            "pod//b",
            "pod/a/b/c",
        ] {
            assert!(text.parse::<Target>().is_err(), "{text:?}");
        }
    }
}
