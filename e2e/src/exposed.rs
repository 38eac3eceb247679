//! Services that are reached from beyond the cluster: by node port, load balancer or external IP.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Deref;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result};
use ipnet::{Ipv4Net, Ipv6Net};
use serde_json::{Value, json};

use crate::cluster::merge;
use crate::{Cluster, HOME, PORT, Protocol, Server, Service, Stack};

const ROUTED_V4: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 64, 0), 18);
const ROUTED_V6: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfd5e, 0, 0, 0x64, 0, 0, 0, 0), 64);

/// A NodePort or LoadBalancer Service. It has no endpoint at first, unless it has a selector.
pub struct Exposed<'a> {
    cluster: &'a Cluster,
    pub service: Service<'a>,
    /// That of its first port. Ports with one number share it.
    pub node_port: u16,
    pub health_port: Option<u16>,
    /// The load balancer's addresses, with [`PORT`]. `outside` routes them to [`HOME`].
    pub balancer: Vec<SocketAddr>,
}

impl<'a> Exposed<'a> {
    /// `spec` is written over the Service's.
    pub fn node_port(cluster: &'a Cluster, spec: Value) -> Result<Self> {
        Self::create(cluster, "NodePort", spec)
    }

    /// The same, with a load balancer's address in each family.
    pub fn load_balancer(cluster: &'a Cluster, spec: Value) -> Result<Self> {
        let mut exposed = Self::pending(cluster, spec)?;
        exposed.set_balancer(&Routed::to_home(cluster)?.fresh(), "VIP")?;
        Ok(exposed)
    }

    /// A LoadBalancer Service that has no address yet.
    pub fn pending(cluster: &'a Cluster, spec: Value) -> Result<Self> {
        Self::create(cluster, "LoadBalancer", spec)
    }

    fn create(cluster: &'a Cluster, kind: &str, spec: Value) -> Result<Self> {
        let mut own = json!({"type": kind});
        merge(&mut own, spec);
        let service = Service::create(cluster, json!({"spec": own}))?;
        let spec = &cluster.get(&format!("service/{}", service.name))?["spec"];
        let port = |value: &Value| u16::try_from(value.as_u64()?).ok();
        Ok(Self {
            cluster,
            service,
            node_port: port(&spec["ports"][0]["nodePort"]).context("no node port")?,
            health_port: port(&spec["healthCheckNodePort"]),
            balancer: Vec::new(),
        })
    }

    /// Writes the status as a load balancer's controller would. `mode` is the `ipMode`.
    pub fn set_balancer(&mut self, addresses: &[IpAddr], mode: &str) -> Result<()> {
        let entry = |address| json!({"ip": address, "ipMode": mode});
        let ingress = Vec::from_iter(addresses.iter().map(entry));
        let patch = json!({"status": {"loadBalancer": {"ingress": ingress}}});
        let status = format!("--subresource=status service/{}", self.name);
        self.cluster.patch(&status, &patch)?;
        self.balancer = with_port(addresses, PORT);
        Ok(())
    }

    /// The node port at each of a Node's addresses.
    pub fn at(&self, node: &Stack) -> Vec<SocketAddr> {
        with_port(&node.addresses, self.node_port)
    }
}

impl<'a> Deref for Exposed<'a> {
    type Target = Service<'a>;

    fn deref(&self) -> &Service<'a> {
        &self.service
    }
}

pub fn with_port(addresses: &[IpAddr], port: u16) -> Vec<SocketAddr> {
    addresses.iter().map(|&ip| (ip, port).into()).collect()
}

/// Addresses that no host holds, and that `outside` routes to [`HOME`] as a load balancer would.
pub struct Routed(Vec<IpAddr>);

impl Routed {
    pub fn to_home(cluster: &Cluster) -> Result<Self> {
        let home = cluster.lab.addresses(HOME)?;
        for via in &home {
            let range = match via {
                IpAddr::V4(_) => ROUTED_V4.to_string(),
                IpAddr::V6(_) => ROUTED_V6.to_string(),
            };
            let route = format!("ip route replace {range} via {via}");
            cluster.outside.run(&route)?;
        }
        Ok(Self(home))
    }

    /// One in each family, which no other test has.
    pub fn fresh(&self) -> Vec<IpAddr> {
        static NEXT: AtomicU16 = AtomicU16::new(1);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let v4 = Ipv4Addr::from_bits(ROUTED_V4.addr().to_bits() + u32::from(number));
        let v6 = Ipv6Addr::from_bits(ROUTED_V6.addr().to_bits() + u128::from(number));
        let like = |other: &IpAddr| match other {
            IpAddr::V4(_) => v4.into(),
            IpAddr::V6(_) => v6.into(),
        };
        self.0.iter().map(like).collect()
    }
}

impl Stack {
    /// Waits until new connections to each address get each of `servers` and no other.
    pub fn gets(&self, addresses: &[SocketAddr], servers: &[&Server]) -> Result<()> {
        for &to in addresses {
            for protocol in Protocol::BOTH {
                self.settles_on(protocol, to, servers)?;
            }
        }
        Ok(())
    }
}
