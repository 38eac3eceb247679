//! What the proxy keeps of an EndpointSlice.

use std::net::IpAddr;

use k8s_openapi::api::discovery::v1 as discovery;

use super::service::Port;
use seine_kubernetes::ObjectName;

const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: ObjectName,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub health: Health,
    /// It runs on this Node.
    pub local: bool,
    /// Whether its hints name this Node. `None` if they name no Node at all.
    pub for_this_node: Option<bool>,
    pub for_zones: Box<[Box<str>]>,
}

/// An endpoint that is neither of these is not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Ready,
    /// Terminating, but still serving.
    Draining,
}

/// `None` for a slice of no Service, or of names rather than addresses.
pub fn project(
    slice: discovery::EndpointSlice,
    node_name: &str,
    node_hints: bool,
) -> Option<Slice> {
    let service = slice.metadata.labels.as_ref()?.get(SERVICE_NAME_LABEL)?;
    if !matches!(slice.address_type.as_str(), "IPv4" | "IPv6") {
        return None;
    }

    let endpoint = |endpoint: discovery::Endpoint| {
        // The API says that a missing condition means ready, serving and not terminating.
        let conditions = endpoint.conditions.unwrap_or_default();
        let health = match conditions {
            _ if conditions.ready != Some(false) => Health::Ready,
            _ if conditions.serving != Some(false) && conditions.terminating == Some(true) => {
                Health::Draining
            }
            _ => return None,
        };
        // It gives no meaning to any address but the first.
        let text = endpoint.addresses.first()?;
        let Ok(address) = text.parse::<IpAddr>() else {
            tracing::warn!(slice = %ObjectName::of(&slice.metadata), address = ?text, "ignoring an endpoint");
            return None;
        };
        let hints = endpoint.hints.unwrap_or_default();
        let nodes = hints
            .for_nodes
            .filter(|nodes| node_hints && !nodes.is_empty());
        Some(Endpoint {
            address: address.to_canonical(),
            health,
            local: endpoint.node_name.as_deref() == Some(node_name),
            for_this_node: nodes.map(|nodes| nodes.iter().any(|node| node.name == node_name)),
            for_zones: hints
                .for_zones
                .into_iter()
                .flatten()
                .map(|zone| zone.name.into())
                .collect(),
        })
    };
    let ports = slice.ports.into_iter().flatten();
    Some(Slice {
        service: ObjectName::new(slice.metadata.namespace.as_deref(), service),
        ports: ports
            .filter_map(|port| Port::new(port.name, port.protocol.as_deref(), port.port?))
            .collect(),
        endpoints: slice.endpoints.into_iter().filter_map(endpoint).collect(),
    })
}
