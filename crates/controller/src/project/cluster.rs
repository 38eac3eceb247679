//! The objects that policies select or refer to.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use seine_api::crd;
use seine_model::policy::{NamedPort, PodId};
use seine_model::{DualStack, Frontend, PodCidr, Protocol};
use seine_policy::{Namespace, Node, Pod, Service};

use super::block::{address, cidr};
use super::{selector, shared};

const LOGGING_ANNOTATION: &str = "networkpolicy.antrea.io/enable-logging";
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
const TRANSPORT_ANNOTATION: &str = "node.antrea.io/transport-addresses";

pub fn namespace(namespace: &core::Namespace) -> Namespace {
    let logging = namespace.annotations().get(LOGGING_ANNOTATION);
    Namespace {
        labels: shared::labels(namespace.labels()),
        // Each spelling that Antrea takes.
        logging: logging
            .is_some_and(|it| matches!(&**it, "true" | "True" | "TRUE" | "t" | "T" | "1")),
    }
}

/// `None` for a Pod that is on the host network, is not bound to a Node, or has finished.
pub fn pod(pod: &core::Pod) -> Option<Pod> {
    let (metadata, spec, status) = (&pod.metadata, pod.spec.as_ref()?, pod.status.as_ref());
    let node = spec.node_name.as_deref().filter(|name| !name.is_empty())?;
    let phase = status.and_then(|status| status.phase.as_deref());
    if spec.host_network == Some(true) || matches!(phase, Some("Succeeded" | "Failed")) {
        return None;
    }

    let mirror = pod.annotations().get(MIRROR_ANNOTATION);
    let uid = mirror.or(metadata.uid.as_ref());
    let [namespace, name, uid] = [metadata.namespace.as_ref(), metadata.name.as_ref(), uid]
        .map(|part| part.map_or("", String::as_str));
    let addresses = status.into_iter().flat_map(|status| {
        let listed = status.pod_ips.iter().flatten().map(|entry| &entry.ip);
        listed.chain(&status.pod_ip)
    });
    Some(Pod {
        id: PodId::of(namespace, name, uid),
        node: shared::name(node),
        labels: shared::labels(pod.labels()),
        service_account: shared::name(spec.service_account_name.as_deref().unwrap_or_default()),
        addresses: addresses.filter_map(|text| address(text)).collect(),
        ports: shared::ports(&named_ports(spec)),
        terminating: metadata.deletion_timestamp.is_some(),
        created: pod.creation_timestamp().map_or(0, |at| at.0.as_second()),
    })
}

fn named_ports(spec: &core::PodSpec) -> Vec<NamedPort> {
    let init = spec.init_containers.iter().flatten();
    let sidecars = init.filter(|container| container.restart_policy.as_deref() == Some("Always"));
    let containers = spec.containers.iter().chain(sidecars);
    let ports = containers.flat_map(|container| container.ports.iter().flatten());
    let mut ports = Vec::from_iter(ports.filter_map(|port| {
        let name = port.name.as_deref().filter(|name| !name.is_empty())?;
        Some(NamedPort {
            name: shared::name(name),
            protocol: protocol(port.protocol.as_deref())?,
            number: port_number(port.container_port)?,
        })
    }));
    ports.sort_unstable();
    ports.dedup();
    ports
}

pub(super) fn protocol(name: Option<&str>) -> Option<Protocol> {
    name.map_or(Some(Protocol::Tcp), Protocol::from_name)
}

fn port_number(number: i32) -> Option<u16> {
    u16::try_from(number).ok().filter(|number| *number != 0)
}

pub fn node(node: &core::Node) -> Node {
    let listed = node
        .status
        .iter()
        .flat_map(|it| it.addresses.iter().flatten());
    let own = listed.filter(|entry| matches!(&*entry.type_, "InternalIP" | "ExternalIP"));
    let transport = node.annotations().get(TRANSPORT_ANNOTATION).into_iter();
    let addresses = own
        .map(|entry| entry.address.as_str())
        .chain(transport.flat_map(|list| list.split(',')));
    let mut addresses = Vec::from_iter(addresses.filter_map(|text| address(text.trim())));
    addresses.sort_unstable();
    addresses.dedup();

    let specs = node.spec.iter();
    let cidrs = specs.flat_map(|spec| spec.pod_cidrs.iter().flatten().chain(&spec.pod_cidr));
    Node {
        labels: shared::labels(node.labels()),
        addresses,
        pod_cidrs: cidrs
            .filter_map(|text| PodCidr::try_from(cidr(text)?).ok())
            .collect(),
    }
}

pub fn service(service: &core::Service) -> Service {
    // Kubernetes ignores the selector of an ExternalName.
    let spec = service.spec.as_ref();
    let Some(spec) = spec.filter(|spec| spec.type_.as_deref() != Some("ExternalName")) else {
        return Service::default();
    };
    let listed = spec.cluster_ips.iter().flatten().chain(&spec.cluster_ip);
    let cluster_ips = DualStack::from_iter(listed.filter_map(|text| address(text)));
    let frontends = cluster_ips.iter().flat_map(|ip| {
        spec.ports.iter().flatten().filter_map(move |port| {
            Some(Frontend {
                address: SocketAddr::new(ip, port_number(port.port)?),
                protocol: protocol(port.protocol.as_deref())?,
            })
        })
    });
    let mut frontends = Vec::from_iter(frontends);
    frontends.sort_unstable();
    let labels = spec.selector.as_ref().filter(|labels| !labels.is_empty());
    Service {
        selector: labels.map(|it| it.iter().map(|(k, v)| selector::equals(k, v)).collect()),
        frontends,
    }
}

/// Its priority.
pub fn tier(tier: &crd::Tier) -> u8 {
    tier.spec.priority
}
