//! Session affinity for outside clients, which all reach their endpoints from one address.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::{
    Cluster, Exposed, HOME, Protocol, Routed, Server, Stack, Suite, TIMEOUT, eventually,
};
use serde_json::json;

/// Enough that a fair choice never gives them all one endpoint.
const CLIENTS: usize = 30;

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual], each_outside_client_keeps_an_endpoint_of_its_own);
}

fn each_outside_client_keeps_an_endpoint_of_its_own(cluster: &Cluster) -> Result<()> {
    let (home, routed) = (cluster.node(HOME)?, Routed::to_home(cluster)?);
    let servers = Server::group([&cluster.near, &cluster.far])?;
    let service = Exposed::load_balancer(cluster, json!({}))?;
    service.set_servers(&servers.each_ref())?;
    let frontends = [service.at(&home), service.balancer.clone()];
    let outside = &cluster.outside;
    outside.gets(&frontends.concat(), &servers.each_ref())?;
    service.patch(json!({"spec": {"sessionAffinity": "ClientIP"}}))?;
    for &to in frontends.iter().flatten() {
        eventually("affinity to begin", || {
            let answered = outside.sample(Protocol::Tcp, to)?;
            ensure!(answered.len() == 1, "{answered:?} answered");
            Ok(())
        })?;
    }

    let client = |_| Stack {
        addresses: routed.fresh(),
        ..outside.clone()
    };
    let clients = Vec::from_iter((0..CLIENTS).map(client));
    let addresses = clients.iter().flat_map(|client| &client.addresses);
    let script = addresses.map(|address| format!("address add {address} dev lo\n"));
    outside.feed("ip -batch -", &String::from_iter(script))?;

    for family in 0..home.addresses.len() {
        let mut used = BTreeSet::new();
        for client in &clients {
            // An IPv6 address can be bound only a moment after it is added.
            let own = SocketAddr::new(client.addresses[family], 0);
            eventually("the client's address", || {
                Ok(client.namespace.run(|| UdpSocket::bind(own))??)
            })?;
            let mut answered = BTreeSet::new();
            for to in frontends.iter().cycle().take(4) {
                let connection = client.connect_from(Server::free_port(), to[family], TIMEOUT)?;
                answered.insert(connection.greeting.server);
            }
            ensure!(answered.len() == 1, "{} got {answered:?}", own.ip());
            used.extend(answered);
        }
        ensure!(used.len() == servers.len(), "all clients got {used:?}");
    }
    Ok(())
}
