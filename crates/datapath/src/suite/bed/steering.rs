//! Services that the Node and outside clients use too: their rows, and their aliases.

use std::net::SocketAddr;

use ipnet::IpNet;
use seine_model::{
    Alias, External, Family, Frontend, Outside, Protocol, Service, Update, WhenEmpty,
};

use super::{Bed, Node, service, underlay};

const LOAD_BALANCER: u8 = 200;

/// Where the host would steer a frontend that [`Node::publish`] has made.
pub fn alias_of(address: SocketAddr, protocol: Protocol) -> SocketAddr {
    let frontend = Frontend { address, protocol };
    Alias::preferred(frontend).address(frontend.family())
}

/// The address of a NodePort's row.
pub fn on_node(family: Family, port: u16) -> SocketAddr {
    Frontend::on_node(family, port, Protocol::Tcp).address
}

pub fn local(endpoints: &[SocketAddr], when_empty: WhenEmpty) -> Outside {
    Outside::Local {
        endpoints: endpoints.iter().copied().collect(),
        when_empty,
    }
}

/// `service` must be external.
pub fn admitting(mut service: Service, sources: &[IpNet]) -> Service {
    let mut sources = sources.to_vec();
    sources.sort();
    service.external.as_mut().unwrap().sources = Some(sources.into());
    service
}

impl Bed {
    /// With a port that no Service has yet. No host holds the address.
    pub fn external_ip(&self, family: Family) -> SocketAddr {
        let port = self.outside.unused(family).port();
        SocketAddr::new(underlay(LOAD_BALANCER).get(family).unwrap(), port)
    }

    /// The row for a NodePort or an external address of a new Service.
    pub fn external(&self, family: Family, endpoints: &[SocketAddr], outside: Outside) -> Service {
        let external = External {
            cluster_ip: self.cluster_ip(family),
            outside,
            sources: None,
        };
        Service {
            external: Some(external.into()),
            ..service(endpoints)
        }
    }
}

impl Node {
    /// For every protocol, each with the alias that it prefers.
    #[track_caller]
    pub fn publish(&self, address: SocketAddr, service: Option<Service>) {
        self.apply(Protocol::ALL.map(|protocol| {
            let frontend = Frontend { address, protocol };
            let row = service.clone().map(|service| Service {
                alias: Some(Alias::preferred(frontend)),
                ..service
            });
            Update::Service(frontend, row)
        }));
    }

    #[track_caller]
    pub fn serve_node_ports(&self, wanted: bool) {
        let addresses = self.addresses.iter();
        self.apply(addresses.map(|address| Update::NodePortAddress(address, wanted)));
    }
}
