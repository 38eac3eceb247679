//! The result of ADD, as earlier plugins hand it to us and as each version wants it back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use seine_model::InterfaceName;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Address, Attached, Version};

/// Only what Seine reads has a type. All else is another plugin's, and passes through unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddResult {
    interfaces: Option<Vec<Interface>>,
    ips: Option<Vec<Ip>>,
    routes: Option<Vec<Value>>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Interface {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox: Option<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Ip {
    address: IpNet,
    /// Signed, because versions before 1.0.0 allow -1 for "none".
    #[serde(skip_serializing_if = "Option::is_none")]
    interface: Option<i64>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl AddResult {
    /// Adds our veth, addresses and routes after those of earlier plugins.
    pub fn with(
        mut self,
        attached: &Attached,
        interface: &InterfaceName,
        netns: &str,
        version: Version,
    ) -> Self {
        let end = |name: String, mac: &str, sandbox: Option<&str>| {
            let mut other = Map::from_iter([("mac".into(), mac.into())]);
            if version >= Version::V1_1_0 {
                other.insert("mtu".into(), attached.mtu.into());
            }
            Interface {
                name,
                sandbox: sandbox.map(str::to_owned),
                other,
            }
        };
        let interfaces = self.interfaces.get_or_insert_default();
        interfaces.push(end(attached.link.to_string(), &attached.host_mac, None));
        let index = interfaces.len() as i64;
        interfaces.push(end(interface.to_string(), &attached.pod_mac, Some(netns)));

        let ips = self.ips.get_or_insert_default();
        let routes = self.routes.get_or_insert_default();
        for &Address { address, gateway } in &attached.addresses {
            let (family, anywhere): (_, IpAddr) = match address {
                IpNet::V4(_) => ("4", Ipv4Addr::UNSPECIFIED.into()),
                IpNet::V6(_) => ("6", Ipv6Addr::UNSPECIFIED.into()),
            };
            let mut other = Map::from_iter([("gateway".into(), json!(gateway))]);
            if version < Version::V1_0_0 {
                other.insert("version".into(), family.into());
            }
            ips.push(Ip {
                address,
                interface: Some(index),
                other,
            });
            routes.push(json!({ "dst": format!("{anywhere}/0"), "gw": gateway }));
        }
        self.other
            .insert("cniVersion".into(), version.name().into());
        self
    }

    /// The addresses of the sandbox's interface of this name, and those that name no interface.
    pub(super) fn addresses_of(&self, name: &InterfaceName) -> Vec<IpAddr> {
        let interfaces = self.interfaces.as_deref().unwrap_or_default();
        let is_ours = |interface: &Interface| {
            let sandbox = interface.sandbox.as_deref().unwrap_or_default();
            interface.name == name.as_str() && !sandbox.is_empty()
        };
        let ips = self.ips.iter().flatten();
        ips.filter(|ip| {
            let index = ip.interface.and_then(|index| usize::try_from(index).ok());
            index.is_none_or(|index| interfaces.get(index).is_some_and(is_ours))
        })
        .map(|ip| ip.address.addr())
        .collect()
    }
}
