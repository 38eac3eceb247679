//! The Pods, Services and policy of one cluster, and the ways between them that are measured.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use super::samples::{Carrier, Route};
use crate::bench::load::Ends;
use crate::bench::probe::{self, Outcome};
use crate::error::Context;
use crate::wait::PATIENCE;
use crate::workload::{PodSpec, Workload};
use crate::{Host, IpFamily, Lab, Namespace, Options, Result, wait_for};

const PORT: u16 = 5001;
/// Another, so that one path's closed connections never stand in another's way.
const EXPOSED_PORT: u16 = 5002;
const DENIED_PORT: u16 = 5003;

pub struct Path {
    pub carrier: Carrier,
    /// None for the veth pair.
    pub route: Option<Route>,
    pub ends: Ends,
}

impl Path {
    pub fn name(&self) -> String {
        match self.route {
            Some(route) => format!("{:?}, {route}", self.carrier),
            None => "the veth pair".into(),
        }
    }
}

pub fn veth(options: &Options) -> Result<Path> {
    let (client, server) = (Namespace::anonymous()?, Namespace::anonymous()?);
    let (near, far, suffix): (IpAddr, IpAddr, _) = match options.ip_family {
        IpFamily::Ipv6 => (
            [0xfd5e, 0, 0, 0x19, 0, 0, 0, 1].into(),
            [0xfd5e, 0, 0, 0x19, 0, 0, 0, 2].into(),
            "/64 nodad",
        ),
        _ => ([198, 19, 0, 1].into(), [198, 19, 0, 2].into(), "/24"),
    };
    let mtu = options.mtu;
    client.ip(&format!(
        "link add eth0 mtu {mtu} type veth peer name eth0 mtu {mtu} netns {}",
        server.path()
    ))?;
    for (namespace, address) in [(&client, near), (&server, far)] {
        namespace.ip(&format!(
            "address add {address}{suffix} dev eth0\nlink set eth0 up"
        ))?;
    }
    let address = SocketAddr::new(far, PORT);
    let ends = Ends {
        client,
        server,
        listen: address,
        dial: address,
    };
    Ok(Path {
        carrier: Carrier::Veth,
        route: None,
        ends,
    })
}

pub fn in_cluster(lab: &Lab, workload: &Workload, carrier: Carrier) -> Result<Vec<Path>> {
    let nodes = lab.nodes();
    let pod = |name, node: usize| PodSpec {
        name,
        node: nodes[node],
        app: name,
    };
    let [client, near, far] = workload.pods([pod("client", 0), pod("near", 0), pod("far", 1)])?;
    let (outside, beyond) = (
        lab.namespace(Host::Outside)?,
        lab.addresses(Host::Outside)?[0],
    );
    // The reference network enforces none.
    if carrier == Carrier::Seine {
        workload.create(&policy(beyond))?;
        wait_for("the policy to be in force", PATIENCE, || {
            probe::expect(Outcome::Dropped, &client, &far, DENIED_PORT)
        })?;
    }

    let path = |route, client: &Namespace, server: &Namespace, listen, dial| Path {
        carrier,
        route: Some(route),
        ends: Ends {
            client: client.clone(),
            server: server.clone(),
            listen,
            dial,
        },
    };
    let mut paths = Vec::new();
    for (route, server) in [
        (Route::SameNodeService, &near),
        (Route::AcrossNodesService, &far),
    ] {
        let cluster_ip = workload.service(&server.name, &[PORT])?[0];
        let [listen, dial] = [server.addresses[0], cluster_ip].map(|ip| SocketAddr::new(ip, PORT));
        paths.push(path(route, &client.network, &server.network, listen, dial));
    }
    let address = SocketAddr::new(beyond, PORT);
    paths.push(path(
        Route::Outside,
        &client.network,
        &outside,
        address,
        address,
    ));

    let mut exposed = workload.create(&json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "exposed"},
        "spec": {"type": "NodePort", "selector": {"app": near.name}, "ports": [{"port": EXPOSED_PORT}]},
    }))?;
    let node_port = serde_json::from_value(exposed["spec"]["ports"][0]["nodePort"].take());
    let dial = SocketAddr::new(
        lab.addresses(near.node)?[0],
        node_port.could_not("read a NodePort")?,
    );
    let listen = SocketAddr::new(near.addresses[0], EXPOSED_PORT);
    paths.push(path(Route::NodePort, &outside, &near.network, listen, dial));
    Ok(paths)
}

/// Isolates every Pod both ways, and allows only what is measured.
fn policy(outside: IpAddr) -> Value {
    let pods = json!({"podSelector": {}});
    let outside = json!({"ipBlock": {"cidr": ipnet::IpNet::from(outside)}});
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "measured"},
        "spec": {
            "podSelector": {},
            "ingress": [
                {"from": [pods], "ports": [{"port": PORT}]},
                {"ports": [{"port": EXPOSED_PORT}]},
            ],
            "egress": [{"to": [pods, outside], "ports": [{"port": PORT}]}],
        },
    })
}
