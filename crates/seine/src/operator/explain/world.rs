//! As much of the cluster as one question needs. Pods and EndpointSlices are fetched on demand.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use seine_agent::{NodeInfo, Served, port_annotation, service_rows};
use seine_api::config::{AgentConfig, ProxyAllConfig, ProxyConfig};
use seine_api::query::Name;
use seine_controller::project;
use seine_model::{Family, Frontend, Protocol};
use seine_policy::Input;
use seine_policy::reference::Cluster;

use super::policies::{Policies, namespaced};
use crate::operator::api::{Among, Api};

/// What must be fetched before a question can be answered.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Need {
    #[error("the Pods on {0} are not known")]
    PodsOn(String),
    /// Its slices, and its Namespace's Pods.
    #[error("the endpoints of {0} are not known")]
    Endpoints(Name),
}

pub struct Node {
    pub name: String,
    pub info: NodeInfo,
    /// All that its object lists.
    addresses: Vec<IpAddr>,
    object: core::Node,
}

impl Node {
    pub fn gateway(&self, family: Family) -> Option<IpAddr> {
        self.info.pod_cidrs.get(family).map(|it| it.gateway())
    }

    pub fn is_gateway(&self, address: IpAddr) -> bool {
        self.gateway(Family::of(address)) == Some(address)
    }
}

pub struct Pod {
    pub name: Name,
    pub facts: seine_policy::Pod,
    pub object: core::Pod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    Seine,
    Other,
}

pub struct World {
    pub config: AgentConfig,
    pub policies: Policies,
    pub evaluator: Cluster,
    pub nodes: Vec<Node>,
    /// Those that policy knows: running, and not on the host network.
    pub pods: BTreeMap<Name, Pod>,
    slices: BTreeMap<Name, Vec<EndpointSlice>>,
    fetched: BTreeSet<Need>,
}

pub fn name_of(object: &impl ResourceExt) -> Name {
    Name::new(&object.namespace().unwrap_or_default(), &object.name_any())
}

impl World {
    pub fn new(config: AgentConfig, mut policies: Policies) -> Self {
        let evaluator = policies.evaluator();
        let nodes = std::mem::take(&mut policies.nodes)
            .into_iter()
            .map(|object| Node {
                name: object.name_any(),
                info: NodeInfo::from(&object),
                addresses: project::node(&object).addresses,
                object,
            });
        Self {
            nodes: nodes.collect(),
            config,
            policies,
            evaluator,
            pods: BTreeMap::new(),
            slices: BTreeMap::new(),
            fetched: BTreeSet::new(),
        }
    }

    pub fn add_pod(&mut self, object: core::Pod) {
        if let Some(facts) = project::pod(&object) {
            (self.evaluator).update(Input::Pod(namespaced(&object), Some(facts.clone())));
            let name = name_of(&object);
            self.pods.insert(
                name.clone(),
                Pod {
                    name,
                    facts,
                    object,
                },
            );
        }
    }

    pub async fn fetch(&mut self, api: &Api, need: Need) -> Result<()> {
        let pods = match &need {
            Need::PodsOn(node) => Among {
                node: Some(node),
                ..Among::default()
            },
            Need::Endpoints(service) => {
                let labels = format!("kubernetes.io/service-name={}", service.name);
                let slices = api
                    .list(Among::namespace(&service.namespace).labelled(&labels))
                    .await?;
                self.slices.insert(service.clone(), slices);
                Among::namespace(&service.namespace)
            }
        };
        api.list(pods)
            .await?
            .into_iter()
            .for_each(|pod| self.add_pod(pod));
        self.fetched.insert(need);
        Ok(())
    }

    fn require(&self, need: Need) -> Result<(), Need> {
        if self.fetched.contains(&need) {
            Ok(())
        } else {
            Err(need)
        }
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name)
    }

    /// Its gateway's counts too.
    pub fn node_at(&self, address: IpAddr) -> Option<&Node> {
        (self.nodes.iter())
            .find(|node| node.addresses.contains(&address) || node.is_gateway(address))
    }

    /// The Node whose Pod CIDR has it.
    pub fn node_around(&self, address: IpAddr) -> Option<&Node> {
        let holds = |node: &&Node| {
            node.info
                .pod_cidrs
                .iter()
                .any(|it| it.net().contains(&address))
        };
        self.nodes.iter().find(holds)
    }

    /// The one that it sends from, to anything but Pods.
    pub fn address_of(&self, node: &Node, family: Family) -> Option<IpAddr> {
        node.info
            .transport(self.config.transport.is_some())
            .get(family)
    }

    pub fn pod_at(&self, address: IpAddr) -> Result<Option<&Pod>, Need> {
        let holders = self
            .pods
            .values()
            .filter(|pod| pod.facts.addresses.iter().any(|it| it == address));
        let found = holders.max_by_key(|pod| (!pod.facts.terminating, pod.facts.created));
        match (found, self.node_around(address)) {
            (None, Some(node)) if !node.is_gateway(address) => {
                self.require(Need::PodsOn(node.name.clone())).map(|()| None)
            }
            _ => Ok(found),
        }
    }

    pub fn service(&self, name: &Name) -> Option<&core::Service> {
        self.policies
            .services
            .iter()
            .find(|it| name_of(*it) == *name)
    }

    /// Why a packet for this address goes nowhere if no proxy has translated it.
    pub fn unserved(&self, address: IpAddr) -> Option<String> {
        let cluster_ips = || {
            self.policies.services.iter().flat_map(|service| {
                let listed = service.spec.iter().flat_map(|it| it.cluster_ips.iter());
                let addresses = listed.flatten().filter_map(|it| it.parse::<IpAddr>().ok());
                addresses.map(move |it| (it, service))
            })
        };
        if let Some((_, service)) = cluster_ips().find(|(it, _)| *it == address) {
            let name = name_of(service);
            return Some(format!("the Service {name} has no such port and protocol"));
        }
        // The config's default may not be this cluster's range.
        let range = (self.config.service_cidrs.iter()).find(|range| {
            range.contains(&address) && cluster_ips().any(|(it, _)| range.contains(&it))
        })?;
        Some(format!(
            "it is in the Service range {range}, and no Service has it"
        ))
    }

    pub fn endpoints_of(&self, service: &Name) -> Result<Vec<IpAddr>, Need> {
        self.require(Need::Endpoints(service.clone()))?;
        let endpoints = self.slices[service]
            .iter()
            .flat_map(|it| it.endpoints.iter());
        let addresses = endpoints.filter_map(|it| it.addresses.first()?.parse().ok());
        Ok(Vec::from_iter(BTreeSet::from_iter(addresses)))
    }

    /// The row that a proxy on `node` has for what was dialled.
    pub fn served(
        &self,
        proxy: Proxy,
        node: &Node,
        dialled: Frontend,
    ) -> Result<Option<Served>, Need> {
        let like_kube_proxy = ProxyConfig {
            all: Some(ProxyAllConfig {
                node_port_addresses: Vec::new(),
                load_balancer_ips: true,
                health_address: None,
            }),
            ..ProxyConfig::default()
        };
        let config = match (proxy, &self.config.proxy) {
            (Proxy::Seine, Some(own)) => own,
            (Proxy::Seine, None) => return Ok(None),
            (Proxy::Other, _) => &like_kube_proxy,
        };
        let address = dialled.address.ip();
        let ranges = config
            .all
            .as_ref()
            .map_or(&[][..], |it| &it.node_port_addresses);
        let is_on_node = node.addresses.contains(&address)
            && (ranges.is_empty() || ranges.iter().any(|it| it.contains(&address)));
        let services = self.policies.services.iter();
        let services = Vec::from_iter(
            services
                .filter(|it| may_have(it, dialled.address, is_on_node))
                .cloned(),
        );
        let mut slices = Vec::new();
        for service in services.iter().map(name_of) {
            self.require(Need::Endpoints(service.clone()))?;
            slices.extend(self.slices[&service].iter().cloned());
        }
        let mut rows = service_rows(config, &node.object, services, slices);
        Ok((rows.remove(&dialled))
            .or_else(|| rows.remove(&dialled.widened()).filter(|_| is_on_node)))
    }

    /// Where a hostPort or a port of NodePortLocal leads, and which of the two it is.
    pub fn mapped(
        &self,
        node: &Node,
        dialled: Frontend,
    ) -> Result<Option<(&'static str, SocketAddr)>, Need> {
        self.require(Need::PodsOn(node.name.clone()))?;
        let mut pods = self
            .pods
            .values()
            .filter(|pod| *pod.facts.node == node.name);
        Ok(pods.find_map(|pod| {
            let address = pod.facts.addresses.get(dialled.family())?;
            let by_host_port = host_port(&pod.object, dialled).filter(|_| self.config.host_ports);
            let by_local_port =
                local_port(&pod.object, dialled).filter(|_| self.config.node_port_local.is_some());
            let found = (by_host_port.map(|it| ("hostPort", it)))
                .or(by_local_port.map(|it| ("NodePortLocal", it)));
            found.map(|(kind, port)| (kind, SocketAddr::new(address, port)))
        }))
    }
}

/// It may say yes in vain.
fn may_have(service: &core::Service, dialled: SocketAddr, is_on_node: bool) -> bool {
    let Some(spec) = &service.spec else {
        return false;
    };
    let balancers = (service.status.iter())
        .flat_map(|it| &it.load_balancer)
        .flat_map(|it| it.ingress.iter().flatten());
    let mut addresses = (spec.cluster_ips.iter().flatten())
        .chain(spec.external_ips.iter().flatten())
        .chain(balancers.filter_map(|it| it.ip.as_ref()));
    let mut ports = spec.ports.iter().flatten();
    addresses.any(|it| it.parse() == Ok(dialled.ip()))
        || is_on_node && ports.any(|it| it.node_port == Some(dialled.port().into()))
}

pub fn container_ports(
    pod: &core::Pod,
    protocol: Protocol,
) -> impl Iterator<Item = &core::ContainerPort> {
    let containers = (pod.spec.iter()).flat_map(|it| {
        it.containers
            .iter()
            .chain(it.init_containers.iter().flatten())
    });
    let ports = containers.flat_map(|it| it.ports.iter().flatten());
    ports.filter(move |it| it.protocol.as_deref().unwrap_or("TCP") == protocol.name())
}

fn host_port(pod: &core::Pod, dialled: Frontend) -> Option<u16> {
    let port = container_ports(pod, dialled.protocol).find(|it| {
        let only = it.host_ip.as_ref().and_then(|it| it.parse::<IpAddr>().ok());
        it.host_port == Some(dialled.address.port().into())
            && only
                .is_none_or(|it| it == dialled.address.ip() || it == dialled.widened().address.ip())
    });
    port?.container_port.try_into().ok()
}

fn local_port(pod: &core::Pod, dialled: Frontend) -> Option<u16> {
    let entries = port_annotation::parse(pod.annotations().get(port_annotation::KEY)?);
    let found = entries.into_iter().find(|it| {
        it.node_port == dialled.address.port()
            && Family::of(it.node_ip) == dialled.family()
            && it.protocol == dialled.protocol
    });
    found.map(|it| it.pod_port)
}
