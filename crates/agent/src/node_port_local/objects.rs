//! What NodePortLocal keeps of Services, of this Node's Pods and of its Node.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use seine_kubernetes::ObjectName;
use seine_model::policy::PortRange;
use seine_model::{DualStack, Family, Frontend, Protocol};
use tracing::info;

use super::annotation;
use crate::peers::address;
use crate::proxy::port_number;

const ENABLED_ANNOTATION: &str = "nodeportlocal.antrea.io/enabled";
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
const EVERYWHERE: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::UNSPECIFIED),
    IpAddr::V6(Ipv6Addr::UNSPECIFIED),
];

type Labels = BTreeMap<String, String>;

/// What decides whether another's port is in NodePortLocal's way.
#[derive(Clone, Copy)]
pub struct Scope {
    pub range: PortRange,
    /// Whether hostPorts are served.
    pub host_ports: bool,
}

/// A port of a Pod that needs a port of the Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub port: u16,
    pub protocol: Protocol,
    pub family: Family,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceInfo {
    pub selection: Option<Selection>,
    /// Its node ports and external frontends that have a port of the range.
    pub frontends: Vec<Frontend>,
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
    /// Those in the range that its spec asks for, which it may not have yet.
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

impl Target {
    /// Where `frontend` leads, if that is to `port`.
    pub fn of(frontend: Frontend, port: u16) -> Self {
        Self {
            port,
            protocol: frontend.protocol,
            family: frontend.family(),
        }
    }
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

/// `None` for a Service that neither asks for ports nor has any in the range.
pub fn service(service: core::Service, scope: Scope) -> Option<ServiceInfo> {
    let enabled = service.annotations().get(ENABLED_ANNOTATION);
    let enabled = enabled.is_some_and(|value| value == "true");
    let spec = service.spec?;
    let ingress = service.status.and_then(|it| it.load_balancer?.ingress);
    let balanced = ingress.iter().flatten().flat_map(|it| &it.ip);
    let external = spec.external_ips.iter().flatten().chain(balanced);
    let external = Vec::from_iter(external.filter_map(|it| address(it)));

    let mut frontends = scope.frontends(&EVERYWHERE, spec.health_check_node_port, None);
    for port in spec.ports.iter().flatten() {
        let protocol = port.protocol.as_deref();
        frontends.extend(scope.frontends(&EVERYWHERE, port.node_port, protocol));
        frontends.extend(scope.frontends(&external, Some(port.port), protocol));
    }
    let selection = match enabled {
        true => selection(&ObjectName::of(&service.metadata), spec),
        false => None,
    };
    (selection.is_some() || !frontends.is_empty()).then_some(ServiceInfo {
        selection,
        frontends,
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
            Some(IntOrString::Int(target)) => TargetPort::Number(port_number(target)?),
            None => TargetPort::Number(port_number(port.port)?),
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

pub fn pod(pod: core::Pod, scope: Scope) -> Option<PodInfo> {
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
            number: port_number(port.container_port)?,
        })
    });
    let host_network = spec.host_network == Some(true);
    let uses_host_ports = !finished && (host_network || scope.host_ports);
    let host_ports = ports.iter().filter(|_| uses_host_ports).flat_map(|port| {
        // On the host's network, what the process binds is not known.
        let host_ip = port.host_ip.as_ref().filter(|_| !host_network);
        let host_ip = host_ip.and_then(|text| text.parse::<IpAddr>().ok());
        let addresses = host_ip.map_or(EVERYWHERE.into(), |ip| vec![ip.to_canonical()]);
        scope.frontends(&addresses, port.host_port, port.protocol.as_deref())
    });
    let addresses = status.pod_ips.iter().flatten();
    Some(PodInfo {
        runtime_uid: annotations.get(MIRROR_ANNOTATION).unwrap_or(&uid).clone(),
        uid,
        labels: pod.metadata.labels.unwrap_or_default(),
        named_ports: named_ports.collect(),
        host_ports: host_ports.collect(),
        host_network,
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

impl Scope {
    fn frontends(
        self,
        addresses: &[IpAddr],
        port: Option<i32>,
        name: Option<&str>,
    ) -> Vec<Frontend> {
        let port = port
            .and_then(port_number)
            .filter(|port| self.range.contains(*port));
        let Some((port, protocol)) = port.zip(protocol(name)) else {
            return Vec::new();
        };
        let frontend = |ip: &IpAddr| Frontend {
            address: SocketAddr::new(*ip, port),
            protocol,
        };
        addresses.iter().map(frontend).collect()
    }
}

fn protocol(name: Option<&str>) -> Option<Protocol> {
    name.map_or(Some(Protocol::Tcp), Protocol::from_name)
}
