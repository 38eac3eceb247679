//! What NodePortLocal keeps of Services, of this Node's Pods and of its Node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use seine_kubernetes::ObjectName;
use seine_model::{DualStack, Family, Frontend, Protocol};
use tracing::info;

use super::annotation;
use crate::peers::address;

const ENABLED_ANNOTATION: &str = "nodeportlocal.antrea.io/enabled";
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

type Labels = BTreeMap<String, String>;

/// A port of a Pod that needs a port of the Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub family: Family,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceInfo {
    pub selection: Option<Selection>,
    pub node_ports: Vec<Frontend>,
}

/// What a Service with NodePortLocal asks of the Pods in its Namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    selector: Labels,
    families: Vec<Family>,
    ports: Vec<(Protocol, TargetPort)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum TargetPort {
    Number(u16),
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodInfo {
    /// Of the object.
    pub uid: String,
    /// The UID that the runtime knows. For a static Pod it is not the object's.
    pub runtime_uid: String,
    labels: Labels,
    named_ports: Vec<NamedPort>,
    /// Those that its spec asks for, which it may not have yet.
    pub host_ports: Vec<Frontend>,
    pub host_network: bool,
    pub finished: bool,
    /// From its status, which lags behind its sandbox.
    pub addresses: DualStack<IpAddr>,
    pub annotation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct NamedPort {
    name: String,
    protocol: Protocol,
    number: u16,
}

impl Selection {
    pub fn selects(&self, pod: &PodInfo) -> bool {
        let mut selector = self.selector.iter();
        !pod.finished && selector.all(|(key, value)| pod.labels.get(key) == Some(value))
    }

    pub fn targets(&self, pod: &PodInfo) -> impl Iterator<Item = Target> {
        let ports = self.ports.iter().filter(|_| self.selects(pod));
        let ports =
            ports.filter_map(|(protocol, port)| Some((*protocol, pod.resolve(*protocol, port)?)));
        ports.flat_map(|(protocol, port)| {
            self.families.iter().map(move |&family| Target {
                family,
                protocol,
                port,
            })
        })
    }
}

impl PodInfo {
    /// The first port of that name counts, as it does for the Service's endpoints.
    fn resolve(&self, protocol: Protocol, port: &TargetPort) -> Option<u16> {
        match port {
            TargetPort::Number(number) => Some(*number),
            TargetPort::Name(name) => {
                let mut ports = self.named_ports.iter();
                let port = ports.find(|port| port.name == *name && port.protocol == protocol)?;
                Some(port.number)
            }
        }
    }
}

/// `None` for a Service that neither asks for ports nor has any on the Node.
pub fn service(service: core::Service) -> Option<ServiceInfo> {
    let enabled = service.annotations().get(ENABLED_ANNOTATION);
    let enabled = enabled.is_some_and(|value| value == "true");
    let spec = service.spec?;
    let ports = spec.ports.iter().flatten();
    let health = on_node(spec.health_check_node_port, None);
    let node_ports = ports.flat_map(|port| on_node(port.node_port, port.protocol.as_deref()));
    let node_ports = Vec::from_iter(node_ports.chain(health));
    let selection = match enabled {
        true => selection(&ObjectName::of(&service.metadata), spec),
        false => None,
    };
    (selection.is_some() || !node_ports.is_empty()).then_some(ServiceInfo {
        selection,
        node_ports,
    })
}

fn selection(service: &ObjectName, spec: core::ServiceSpec) -> Option<Selection> {
    if let Some(kind @ ("NodePort" | "ExternalName")) = spec.type_.as_deref() {
        info!(%service, "NodePortLocal ignores a Service of type {kind}");
        return None;
    }
    let Some(selector) = spec.selector.filter(|selector| !selector.is_empty()) else {
        info!(%service, "NodePortLocal ignores a Service without a selector");
        return None;
    };
    let target = |port: core::ServicePort| {
        let protocol = protocol(port.protocol.as_deref())?;
        if protocol == Protocol::Sctp {
            info!(%service, port = port.port, "NodePortLocal ignores an SCTP port");
            return None;
        }
        let target = match port.target_port {
            Some(IntOrString::String(name)) => TargetPort::Name(name),
            Some(IntOrString::Int(target)) => TargetPort::Number(number(target)?),
            None => TargetPort::Number(number(port.port)?),
        };
        Some((protocol, target))
    };
    let families = spec.ip_families.unwrap_or_default();
    let listed = |family: &Family| families.contains(&family.to_string());
    Some(Selection {
        selector,
        families: Family::ALL.into_iter().filter(listed).collect(),
        ports: spec
            .ports
            .into_iter()
            .flatten()
            .filter_map(target)
            .collect(),
    })
}

pub fn pod(pod: core::Pod) -> Option<PodInfo> {
    let (spec, status) = (pod.spec?, pod.status.unwrap_or_default());
    let uid = pod.metadata.uid?;
    let mut annotations = pod.metadata.annotations.unwrap_or_default();
    let finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));

    let sidecars = spec.init_containers.iter().flatten();
    let sidecars = sidecars.filter(|init| init.restart_policy.as_deref() == Some("Always"));
    let containers = spec.containers.iter().chain(sidecars);
    let ports = Vec::from_iter(containers.flat_map(|it| it.ports.iter().flatten()));
    let named_ports = ports.iter().filter_map(|port| {
        Some(NamedPort {
            name: port.name.clone()?,
            protocol: protocol(port.protocol.as_deref())?,
            number: number(port.container_port)?,
        })
    });
    let host_ports = ports.iter().filter(|_| !finished);
    let host_ports = host_ports.flat_map(|port| on_node(port.host_port, port.protocol.as_deref()));
    let addresses = status.pod_ips.iter().flatten();
    Some(PodInfo {
        runtime_uid: annotations.get(MIRROR_ANNOTATION).unwrap_or(&uid).clone(),
        uid,
        labels: pod.metadata.labels.unwrap_or_default(),
        named_ports: named_ports.collect(),
        host_ports: host_ports.collect(),
        host_network: spec.host_network == Some(true),
        finished,
        addresses: addresses.filter_map(|it| address(&it.ip)).collect(),
        annotation: annotations.remove(annotation::KEY),
    })
}

/// What the annotations name: for each family the external address, or else the internal one.
pub fn node_addresses(node: core::Node) -> Option<DualStack<IpAddr>> {
    let listed = node.status?.addresses?;
    let of_type = |wanted: &'static str| {
        let entries = listed.iter().filter(move |entry| entry.type_ == wanted);
        entries.filter_map(|entry| address(&entry.address))
    };
    let addresses: DualStack<_> = of_type("ExternalIP").chain(of_type("InternalIP")).collect();
    (!addresses.is_empty()).then_some(addresses)
}

fn on_node(port: Option<i32>, name: Option<&str>) -> impl Iterator<Item = Frontend> + use<> {
    let port = port.and_then(number).zip(protocol(name)).into_iter();
    port.flat_map(|(port, protocol)| Family::ALL.map(|it| Frontend::on_node(it, port, protocol)))
}

fn protocol(name: Option<&str>) -> Option<Protocol> {
    name.map_or(Some(Protocol::Tcp), Protocol::from_name)
}

fn number(port: i32) -> Option<u16> {
    u16::try_from(port).ok().filter(|port| *port != 0)
}
