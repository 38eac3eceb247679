//! The row that connects one Pod sandbox to the switch.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{DualStack, Frontend, InterfaceName, MacAddr};

/// The Node's end of a Pod's veth, and the key of its row: `seine` and ten hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PodLink([u8; 5]);

impl PodLink {
    const PREFIX: &str = "seine";
    /// Unicast, and locally administered.
    pub const MAC_PREFIX: u8 = 0x0a;

    pub fn new(id: [u8; 5]) -> Self {
        Self(id)
    }

    /// `None` for the name of any link that is not a Pod's.
    pub fn from_name(name: &str) -> Option<Self> {
        let digits = name.strip_prefix(Self::PREFIX)?;
        let [.., a, b, c, d, e] = u64::from_str_radix(digits, 16).ok()?.to_be_bytes();
        let link = Self([a, b, c, d, e]);
        (link.to_string() == name).then_some(link)
    }

    /// The hardware address of the Pod's own end.
    pub fn pod_mac(self) -> MacAddr {
        let [a, b, c, d, e] = self.0;
        MacAddr([Self::MAC_PREFIX, a, b, c, d, e])
    }

    /// The inverse of [`Self::pod_mac`].
    pub fn from_pod_mac(mac: MacAddr) -> Option<Self> {
        let [prefix, id @ ..] = mac.0;
        (prefix == Self::MAC_PREFIX).then_some(Self(id))
    }
}

impl fmt::Display for PodLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::PREFIX)?;
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl TryFrom<String> for PodLink {
    type Error = String;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        Self::from_name(&name).ok_or_else(|| format!("{name:?} is not the name of a Pod's link"))
    }
}

impl From<PodLink> for String {
    fn from(link: PodLink) -> Self {
        link.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub addresses: DualStack<IpAddr>,
    /// Where to make the veth. `None` once it exists: a veth that vanishes is never made again,
    /// because the path may by then name another sandbox.
    pub sandbox: Option<Sandbox>,
    /// In order. No two Pods have the same frontend.
    pub host_ports: Vec<HostPort>,
}

/// A port of the Node that leads to a port of the Pod whose row has it.
///
/// Here and in a [`PodPort`]'s key, a frontend that [`Frontend::is_on_node`] is at every address of
/// the Node. The host translates to the Pod's address of that family, and the client keeps its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostPort {
    pub frontend: Frontend,
    pub port: u16,
}

/// Where a port of NodePortLocal leads. The row's key is the Node's port.
///
/// It names a veth and not an address, so that the port closes with the Pod's row, before another
/// Pod can get the address. While that row is missing, this one fails and leads nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PodPort {
    pub pod: PodLink,
    pub port: u16,
}

/// The Pod's side of its veth.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sandbox {
    /// Opens the network namespace, in this process.
    pub netns: PathBuf,
    pub interface: InterfaceName,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_spelling_is_a_pod_link() {
        let link = PodLink::new([0, 1, 0xab, 0xcd, 0xef]);
        assert_eq!(link.to_string(), "seine0001abcdef");
        assert_eq!(PodLink::from_name("seine0001abcdef"), Some(link));
        for other in [
            "seine-gw0",
            "seine1abcdef",
            "seine0001ABCDEF",
            "seine+001abcdef",
            "eth0",
        ] {
            assert_eq!(PodLink::from_name(other), None, "{other}");
        }
    }
}
