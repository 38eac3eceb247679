//! What the proxy keeps of a Service.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1 as core;
use seine_api::config::{ProxyConfig, SkipService};
use seine_model::{Affinity, DualStack, Frontend, Protocol};

use seine_kubernetes::ObjectName;

const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceInfo {
    pub cluster_ips: DualStack<IpAddr>,
    pub ports: Box<[Port]>,
    pub affinity: Option<Affinity>,
    /// `internalTrafficPolicy: Local`.
    pub local_only: bool,
}

/// A port of a Service or of an EndpointSlice. The two are matched by name and protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
}

impl Port {
    pub fn new(name: Option<String>, protocol: Option<&str>, number: i32) -> Option<Self> {
        Some(Self {
            name: name.unwrap_or_default().into(),
            protocol: protocol.map_or(Some(Protocol::Tcp), Protocol::from_name)?,
            number: u16::try_from(number).ok().filter(|number| *number != 0)?,
        })
    }
}

impl ServiceInfo {
    pub fn frontends(&self) -> impl Iterator<Item = (Frontend, &Port)> {
        self.cluster_ips.iter().flat_map(|ip| {
            self.ports.iter().map(move |port| {
                (
                    Frontend {
                        address: SocketAddr::new(ip, port.number),
                        protocol: port.protocol,
                    },
                    port,
                )
            })
        })
    }
}

/// A Service, as far as it is this proxy's and as far as it is not.
pub struct Split {
    pub own: Option<ServiceInfo>,
    /// The ClusterIPs and load balancer addresses that are left to another proxy, if any. Not
    /// `externalIPs`: any tenant can set those, and would get round an Egress.
    pub left: Option<Vec<IpAddr>>,
}

pub fn split(service: core::Service, config: &ProxyConfig) -> Split {
    let all: DualStack<_> = service.spec.iter().flat_map(cluster_ips).collect();
    let balanced = Vec::from_iter(load_balancer_ips(&service));
    let own = project(service, config);
    let served = own.as_ref().map(|own| own.cluster_ips).unwrap_or_default();
    let left = all.iter().filter(|ip| served.iter().all(|it| it != *ip));
    let left = Some(Vec::from_iter(left.chain(balanced))).filter(|left| !left.is_empty());
    Split { own, left }
}

/// Those that kube-proxy translates on the Node.
fn load_balancer_ips(service: &core::Service) -> impl Iterator<Item = IpAddr> {
    let balancer = service.status.iter().flat_map(|it| &it.load_balancer);
    balancer
        .flat_map(|it| it.ingress.iter().flatten())
        .filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"))
        .filter_map(|ingress| ingress.ip.as_ref()?.parse::<IpAddr>().ok())
        .map(|ip| ip.to_canonical())
}

fn cluster_ips(spec: &core::ServiceSpec) -> impl Iterator<Item = IpAddr> {
    let listed = spec.cluster_ips.iter().flatten().chain(&spec.cluster_ip);
    listed
        .filter_map(|text| text.parse::<IpAddr>().ok())
        .map(|ip| ip.to_canonical())
}

/// `None` for a Service that is left alone: headless, ExternalName, another proxy's, or skipped.
pub fn project(service: core::Service, config: &ProxyConfig) -> Option<ServiceInfo> {
    let metadata = &service.metadata;
    let proxy_name = metadata
        .labels
        .as_ref()
        .and_then(|labels| labels.get(PROXY_NAME_LABEL));
    let skipped_by_name = config.skip_services.iter().any(|skip| {
        matches!(skip, SkipService::Name { namespace, name }
            if metadata.namespace.as_ref() == Some(namespace) && metadata.name.as_ref() == Some(name))
    });
    let spec = service.spec?;
    if proxy_name != config.service_proxy_name.as_ref()
        || skipped_by_name
        || spec.type_.as_deref() == Some("ExternalName")
    {
        return None;
    }

    let cluster_ips: DualStack<_> = cluster_ips(&spec)
        .filter(|ip| !config.skip_services.contains(&SkipService::ClusterIp(*ip)))
        .collect();
    if cluster_ips.is_empty() {
        return None;
    }

    let timeout = spec
        .session_affinity_config
        .and_then(|config| config.client_ip?.timeout_seconds);
    let affinity = (spec.session_affinity.as_deref() == Some("ClientIP")).then(|| {
        timeout.map_or(Ok(Affinity::DEFAULT), |seconds| Affinity::from_seconds(seconds.into())).unwrap_or_else(|error| {
            tracing::warn!(service = %ObjectName::of(metadata), %error, "using the default timeout");
            Affinity::DEFAULT
        })
    });
    let ports = spec.ports.into_iter().flatten();
    Some(ServiceInfo {
        cluster_ips,
        ports: ports
            .filter_map(|port| Port::new(port.name, port.protocol.as_deref(), port.port))
            .collect(),
        affinity,
        local_only: spec.internal_traffic_policy.as_deref() == Some("Local"),
    })
}
