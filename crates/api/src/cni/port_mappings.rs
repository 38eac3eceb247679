//! The `portMappings` capability: a Pod's hostPorts, as a runtime lists them in `runtimeConfig`.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use seine_model::{Family, Frontend, HostPort, Protocol};
use serde::Deserialize;

/// As many as fit in a message to the agent.
const MAX_MAPPINGS: usize = 10_000;

#[derive(Default, Deserialize)]
pub(super) struct RuntimeConfig {
    #[serde(rename = "portMappings")]
    port_mappings: Option<Vec<PortMapping>>,
}

/// CRI-O spells the keys as the CNI conventions do. containerd sends the names of its Go fields.
#[derive(Deserialize)]
struct PortMapping {
    #[serde(rename = "hostPort", alias = "HostPort")]
    host_port: Option<i64>,
    #[serde(rename = "containerPort", alias = "ContainerPort")]
    container_port: Option<i64>,
    #[serde(alias = "Protocol")]
    protocol: Option<String>,
    #[serde(rename = "hostIP", alias = "HostIP")]
    host_ip: Option<String>,
}

impl RuntimeConfig {
    /// In order, and in every family that the runtime allows. The Pod may have fewer.
    pub(super) fn host_ports(self) -> Result<Vec<HostPort>, String> {
        let mappings = self.port_mappings.unwrap_or_default();
        if mappings.len() > MAX_MAPPINGS {
            return Err(format!("it has more than {MAX_MAPPINGS} entries"));
        }
        let mut ports = BTreeMap::new();
        for mapping in mappings {
            for HostPort { frontend, port } in mapping.host_ports()? {
                if let Some(other) = ports.insert(frontend, port).filter(|other| *other != port) {
                    return Err(format!(
                        "{frontend} leads to both containerPort {other} and {port}"
                    ));
                }
            }
        }
        let host_port = |(frontend, port)| HostPort { frontend, port };
        Ok(ports.into_iter().map(host_port).collect())
    }
}

impl PortMapping {
    fn host_ports(self) -> Result<Vec<HostPort>, String> {
        // kubelet lists every containerPort, and gives 0 for those that have no hostPort.
        let Some(host_port) = self.host_port.filter(|port| *port != 0) else {
            return Ok(Vec::new());
        };
        let host_port = port_number("hostPort", host_port)?;
        let port = port_number("containerPort", self.container_port.unwrap_or_default())?;
        let protocol = match self.protocol.as_deref() {
            None | Some("") => Protocol::Tcp,
            Some(name) => Protocol::from_name(&name.to_ascii_uppercase())
                .ok_or_else(|| format!("protocol {name:?} is not TCP, UDP or SCTP"))?,
        };
        let frontends = match self.host_ip.as_deref() {
            None | Some("") => {
                Vec::from(Family::ALL.map(|family| Frontend::on_node(family, host_port, protocol)))
            }
            Some(text) => {
                let ip: IpAddr = text
                    .parse()
                    .map_err(|_| format!("hostIP {text:?} is not an IP address"))?;
                let address = SocketAddr::new(ip.to_canonical(), host_port);
                vec![Frontend { address, protocol }]
            }
        };
        let host_port = |frontend| HostPort { frontend, port };
        Ok(frontends.into_iter().map(host_port).collect())
    }
}

fn port_number(key: &str, number: i64) -> Result<u16, String> {
    let port = u16::try_from(number).ok().filter(|port| *port != 0);
    port.ok_or_else(|| format!("{key} {number} is outside 1-65535"))
}
