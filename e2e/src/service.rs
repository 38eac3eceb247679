//! Services, with a selector or with EndpointSlices that the test writes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::cluster::{merge, unique};
use crate::{Cluster, Protocol, Server, Stack};

/// A Service's port, for TCP and for UDP, unless the test gives others.
pub const PORT: u16 = 80;

pub struct Service<'a> {
    cluster: &'a Cluster,
    pub name: String,
    /// Each ClusterIP, with [`PORT`].
    pub addresses: Vec<SocketAddr>,
    /// How many EndpointSlices it has in each family.
    slices: Cell<usize>,
}

/// A server's entry in an EndpointSlice: ready, and on its Node, unless `with` says otherwise.
pub struct Endpoint<'a> {
    server: &'a Server,
    overlay: Value,
}

impl<'a> Endpoint<'a> {
    pub fn ready(server: &'a Server) -> Self {
        Self::with(server, json!({}))
    }

    pub fn with(server: &'a Server, overlay: Value) -> Self {
        Self { server, overlay }
    }

    fn entry(&self, family: usize) -> Value {
        let mut entry = json!({
            "addresses": [self.server.addresses[family].ip()],
            "conditions": {"ready": true},
        });
        if let Some(node) = self.server.node {
            entry["nodeName"] = node.to_string().into();
        }
        merge(&mut entry, self.overlay.clone());
        entry
    }
}

impl<'a> Service<'a> {
    /// A Service with no selector and no endpoint. `overlay` is written over the object.
    pub fn create(cluster: &'a Cluster, overlay: Value) -> Result<Self> {
        let mut object = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": unique("service")},
            "spec": {"ipFamilyPolicy": "PreferDualStack", "ports": Self::ports(PORT, PORT)},
        });
        merge(&mut object, overlay);
        let created = cluster.store.create(&object)?;
        Ok(Self {
            cluster,
            name: created["metadata"]["name"]
                .as_str()
                .context("no name")?
                .into(),
            addresses: cluster_ips(&created),
            slices: Cell::new(0),
        })
    }

    /// A Service for these servers, once it works from the cluster's client.
    pub fn of(cluster: &'a Cluster, servers: &[&Server]) -> Result<Self> {
        let service = Self::create(cluster, json!({}))?;
        service.set_servers(servers)?;
        service.gives(&cluster.client, servers)?;
        Ok(service)
    }

    /// A Service for the Pods with the label `app`. `spec` is written over its spec.
    pub fn selecting(cluster: &'a Cluster, app: &str, target: u16, spec: Value) -> Result<Self> {
        let mut own = json!({"selector": {"app": app}, "ports": Self::ports(PORT, target)});
        merge(&mut own, spec);
        Self::create(cluster, json!({"spec": own}))
    }

    /// A value for `spec.ports`, with TCP and UDP.
    pub fn ports(port: u16, target: u16) -> Value {
        json!([
            {"name": "tcp", "protocol": "TCP", "port": port, "targetPort": target},
            {"name": "udp", "protocol": "UDP", "port": port, "targetPort": target},
        ])
    }

    /// Applies a JSON merge patch.
    pub fn patch(&self, patch: Value) -> Result<()> {
        self.cluster
            .patch(&format!("service/{}", self.name), &patch)
    }

    /// Reads the ClusterIPs again, after an edit that changes them.
    pub fn refresh(&mut self) -> Result<()> {
        self.addresses = cluster_ips(&self.cluster.get(&format!("service/{}", self.name))?);
        Ok(())
    }

    pub fn delete(&self) -> Result<()> {
        self.cluster
            .kubectl(&format!("delete service {}", self.name))?;
        Ok(())
    }

    /// Nothing collects the slices that a test wrote.
    pub fn delete_with_slices(&self) -> Result<()> {
        let store = &self.cluster.store;
        store.delete(&format!("service/{}", self.name))?;
        for index in 0..self.slices.get() {
            for address in &self.addresses {
                let slice = self.slice(index, address.ip(), PORT, Vec::new());
                let name = slice["metadata"]["name"].as_str().context("no name")?;
                store.delete(&format!("endpointslice/{name}"))?;
            }
        }
        Ok(())
    }

    pub fn set_servers(&self, servers: &[&Server]) -> Result<()> {
        let endpoints: Vec<_> = servers.iter().copied().map(Endpoint::ready).collect();
        self.set_endpoints(&endpoints)
    }

    /// Writes a slice for each port and family, so servers with one port change in one step.
    pub fn set_endpoints(&self, endpoints: &[Endpoint]) -> Result<()> {
        let mut by_port = BTreeMap::<u16, Vec<_>>::new();
        for endpoint in endpoints {
            by_port
                .entry(endpoint.server.port)
                .or_default()
                .push(endpoint);
        }
        self.slices.set(self.slices.get().max(by_port.len()));
        let (mut groups, mut slices) = (by_port.into_iter(), Vec::new());
        for index in 0..self.slices.get() {
            let (port, members) = groups.next().unwrap_or((PORT, Vec::new()));
            for (family, address) in self.addresses.iter().enumerate() {
                let entries = members.iter().map(|member| member.entry(family)).collect();
                slices.push(self.slice(index, address.ip(), port, entries));
            }
        }
        self.cluster.apply(&slices)
    }

    /// The object of the Service's slice number `index` in the family of `family`.
    pub fn slice(&self, index: usize, family: IpAddr, port: u16, endpoints: Vec<Value>) -> Value {
        let version = if family.is_ipv4() { 4 } else { 6 };
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": format!("{}-v{version}-{index}", self.name),
                "labels": {"kubernetes.io/service-name": self.name},
            },
            "addressType": format!("IPv{version}"),
            "ports": [
                {"name": "tcp", "protocol": "TCP", "port": port},
                {"name": "udp", "protocol": "UDP", "port": port},
                {"name": "sctp", "protocol": "SCTP", "port": port},
            ],
            "endpoints": endpoints,
        })
    }

    /// Each protocol with each address.
    pub fn frontends(&self) -> impl Iterator<Item = (Protocol, SocketAddr)> {
        let addresses = self.addresses.iter();
        addresses.flat_map(|&to| Protocol::BOTH.map(|protocol| (protocol, to)))
    }

    /// Waits until the client's new connections get each of `servers` and no other.
    pub fn gives(&self, client: &Stack, servers: &[&Server]) -> Result<()> {
        self.frontends()
            .try_for_each(|(protocol, to)| client.settles_on(protocol, to, servers))
    }

    /// Waits until they are refused at once.
    pub fn refuses(&self, client: &Stack) -> Result<()> {
        self.frontends().try_for_each(|(protocol, to)| {
            client.settles_on_error(protocol, to, ErrorKind::ConnectionRefused)
        })
    }

    /// A server on `outside` that holds the ClusterIPs. The Nodes' default route leads there, so it
    /// gets what no proxy translates, and shows that a packet was left alone rather than lost.
    pub fn decoy(&self) -> Result<Server> {
        let mut stack = self.cluster.outside.clone();
        stack.addresses = self.addresses.iter().map(SocketAddr::ip).collect();
        for address in &stack.addresses {
            stack.add_address(address, "lo")?;
        }
        // An IPv6 address can be bound only a moment after it is added.
        crate::eventually("the decoy's addresses", || Server::on_port(&stack, PORT))
    }
}

fn cluster_ips(service: &Value) -> Vec<SocketAddr> {
    let ips = service["spec"]["clusterIPs"]
        .as_array()
        .into_iter()
        .flatten();
    ips.filter_map(|ip| Some(SocketAddr::new(ip.as_str()?.parse().ok()?, PORT)))
        .collect()
}
