//! What the proxy keeps of a Service.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1 as core;
use seine_api::config::{ProxyConfig, SkipService};
use seine_kubernetes::ObjectName;
use seine_model::{Affinity, DualStack, Family, Frontend, Protocol};

use super::exposure::{self, Exposure};

const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceInfo {
    /// In seconds since 1970.
    pub created: i64,
    /// Those that this proxy serves. It serves nothing in a family that has none.
    pub cluster_ips: DualStack<IpAddr>,
    pub ports: Box<[ServicePort]>,
    pub affinity: Option<Affinity>,
    /// `internalTrafficPolicy: Local`.
    pub local_only: bool,
    /// `None` without `proxyAll`, and for a Service that has only ClusterIPs, all served here.
    pub exposure: Option<Box<Exposure>>,
}

/// A port of a Service or of an EndpointSlice. The two are matched by name and protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub port: Port,
    /// `None` without `proxyAll`.
    pub node_port: Option<u16>,
}

/// Why a Service wants a frontend. Of two that want the same, the earlier role here has it: the API
/// server gives out ClusterIPs and a controller a load balancer's address, but any tenant can write
/// an external IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Handling {
    Served,
    /// It gets no row, and keeps the frontend from other Services' external IPs.
    Reserved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub ip: IpAddr,
    pub role: Role,
    pub handling: Handling,
}

/// A frontend that a Service wants.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub frontend: Frontend,
    pub role: Role,
    pub handling: Handling,
    /// An index into the Service's ports.
    pub port: u32,
}

impl Port {
    pub fn new(name: Option<String>, protocol: Option<&str>, number: i32) -> Option<Self> {
        Some(Self {
            name: name.unwrap_or_default().into(),
            protocol: protocol.map_or(Some(Protocol::Tcp), Protocol::from_name)?,
            number: port_number(number)?,
        })
    }
}

impl ServiceInfo {
    pub fn wants(&self) -> impl Iterator<Item = Want> {
        self.ports.iter().zip(0..).flat_map(|(it, port)| {
            let (number, protocol) = (it.port.number, it.port.protocol);
            let at_addresses = self.addresses().map(move |address| Want {
                frontend: Frontend {
                    address: SocketAddr::new(address.ip, number),
                    protocol,
                },
                role: address.role,
                handling: address.handling,
                port,
            });
            let on_node = self.cluster_ips.iter().filter_map(move |ip| {
                Some(Want {
                    frontend: Frontend::on_node(Family::of(ip), it.node_port?, protocol),
                    role: Role::NodePort,
                    handling: Handling::Served,
                    port,
                })
            });
            at_addresses.chain(on_node)
        })
    }

    pub fn health_port(&self) -> Option<u16> {
        self.exposure.as_ref()?.health_port
    }

    fn addresses(&self) -> impl Iterator<Item = Address> {
        let cluster_ips = self.cluster_ips.iter().map(|ip| Address {
            ip,
            role: Role::ClusterIp,
            handling: Handling::Served,
        });
        let others = self.exposure.iter().flat_map(|it| &it.addresses);
        cluster_ips.chain(others.copied())
    }
}

/// A Service, as far as it is this proxy's and as far as it is not.
pub struct Split {
    /// `None` for a Service that neither gets a row nor reserves a frontend.
    pub own: Option<ServiceInfo>,
    /// The ClusterIPs and load balancer addresses that are left to another proxy, if any. Not
    /// `externalIPs`: any tenant can set those, and would get round an Egress.
    pub left: Option<Vec<IpAddr>>,
}

pub fn split(service: core::Service, config: &ProxyConfig) -> Split {
    let all: DualStack<_> = service.spec.iter().flat_map(cluster_ips).collect();
    let ours = is_ours(&service, config);
    let is_served =
        |ip: &IpAddr| ours && !config.skip_services.contains(&SkipService::ClusterIp(*ip));
    let served: DualStack<_> = all.iter().filter(is_served).collect();
    let unserved: DualStack<_> = all.iter().filter(|ip| !is_served(ip)).collect();

    // With proxyAll, an address of our own Service is served here or else really is outside.
    let balanced = exposure::balancers(&service)
        .filter(|it| it.is_vip)
        .map(|it| it.ip)
        .filter(|ip| config.all.is_none() || unserved.get(Family::of(*ip)).is_some());
    let left = Vec::from_iter(unserved.iter().chain(balanced));

    let exposure = (config.all.as_ref())
        .and_then(|config| Exposure::new(&service, served, unserved, config))
        .map(Box::new);
    let wanted = !served.is_empty() || exposure.is_some();
    Split {
        own: wanted.then(|| project(service, served, exposure, config)),
        left: Some(left).filter(|left| !left.is_empty()),
    }
}

/// Not if it is an ExternalName, another proxy's, or skipped by name.
fn is_ours(service: &core::Service, config: &ProxyConfig) -> bool {
    let metadata = &service.metadata;
    let proxy_name = metadata
        .labels
        .as_ref()
        .and_then(|labels| labels.get(PROXY_NAME_LABEL));
    let skipped_by_name = config.skip_services.iter().any(|skip| {
        matches!(skip, SkipService::Name { namespace, name }
            if metadata.namespace.as_ref() == Some(namespace) && metadata.name.as_ref() == Some(name))
    });
    let kind = service.spec.as_ref().and_then(|spec| spec.type_.as_deref());
    proxy_name == config.service_proxy_name.as_ref()
        && !skipped_by_name
        && kind != Some("ExternalName")
}

fn project(
    service: core::Service,
    cluster_ips: DualStack<IpAddr>,
    exposure: Option<Box<Exposure>>,
    config: &ProxyConfig,
) -> ServiceInfo {
    let (metadata, spec) = (service.metadata, service.spec.unwrap_or_default());
    let timeout = spec
        .session_affinity_config
        .and_then(|config| config.client_ip?.timeout_seconds);
    let affinity = (spec.session_affinity.as_deref() == Some("ClientIP")).then(|| {
        timeout.map_or(Ok(Affinity::DEFAULT), |seconds| Affinity::from_seconds(seconds.into())).unwrap_or_else(|error| {
            tracing::warn!(service = %ObjectName::of(&metadata), %error, "using the default timeout");
            Affinity::DEFAULT
        })
    });
    let port = |port: core::ServicePort| {
        let node_port = port.node_port.filter(|_| config.all.is_some());
        Some(ServicePort {
            node_port: node_port.and_then(port_number),
            port: Port::new(port.name, port.protocol.as_deref(), port.port)?,
        })
    };
    ServiceInfo {
        created: (metadata.creation_timestamp.as_ref()).map_or(0, |time| time.0.as_second()),
        cluster_ips,
        ports: spec.ports.into_iter().flatten().filter_map(port).collect(),
        affinity,
        local_only: spec.internal_traffic_policy.as_deref() == Some("Local"),
        exposure,
    }
}

fn cluster_ips(spec: &core::ServiceSpec) -> impl Iterator<Item = IpAddr> {
    let listed = spec.cluster_ips.iter().flatten().chain(&spec.cluster_ip);
    listed
        .filter_map(|text| text.parse::<IpAddr>().ok())
        .map(|ip| ip.to_canonical())
}

pub fn port_number(number: i32) -> Option<u16> {
    u16::try_from(number).ok().filter(|number| *number != 0)
}
