//! UDP sockets that keep sending while their Service changes. Each datagram renews the Node's
//! conntrack entry, so a stale one would never expire.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::{Cluster, Exposed, Flow, HOME, PORT, Routed, Server, Suite, eventually, with_port};
use serde_json::json;

use super::ports_at;

const NODE_PORT: u16 = 30071;

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual], a_sending_socket_follows_each_change_of_its_service);
}

/// Waits until every flow is answered by `server`, or with `None` by nobody.
fn all_reach(flows: &mut [Flow], server: Option<&Server>) -> Result<()> {
    let name = server.map(|server| server.name.as_str());
    let limit = Duration::from_millis(if server.is_some() { 500 } else { 50 });
    for flow in flows {
        eventually(
            &format!("{:?} to reach {name:?}", flow.socket),
            || match flow.ask(limit) {
                Ok(greeting) if Some(&*greeting.server) == name => Ok(()),
                Err(_) if name.is_none() => Ok(()),
                other => bail!("{other:?}"),
            },
        )?;
    }
    Ok(())
}

fn a_sending_socket_follows_each_change_of_its_service(cluster: &Cluster) -> Result<()> {
    let home = cluster.node(HOME)?;
    let [near, far, on_node] = Server::group([&cluster.near, &cluster.far, &home])?;
    let other_on_node = Server::start(&home)?;
    let routed = Routed::to_home(cluster)?;
    let (external, balancer) = (routed.fresh(), routed.fresh());
    let addresses: [Vec<SocketAddr>; 3] = [
        with_port(&home.addresses, NODE_PORT),
        with_port(&external, PORT),
        with_port(&balancer, PORT),
    ];
    let mut flows = Vec::new();
    for client in [&cluster.outside, &home, &cluster.client] {
        for &to in addresses.iter().flatten() {
            flows.push(client.flow(to)?);
        }
    }
    all_reach(&mut flows, None)?;

    let ports = ports_at(NODE_PORT);
    let mut service = Exposed::pending(cluster, json!({"ports": ports, "externalIPs": external}))?;
    service.set_balancer(&balancer, "VIP")?;
    // Under `Local`, the host alone translates to an endpoint on its own network.
    for (policy, server) in [
        ("Cluster", &far),
        ("Local", &near),
        ("Local", &on_node),
        ("Local", &other_on_node),
        ("Local", &near),
        ("Local", &on_node),
    ] {
        service.patch(json!({"spec": {"externalTrafficPolicy": policy}}))?;
        service.set_servers(&[server])?;
        all_reach(&mut flows, Some(server))?;
    }

    service.delete()?;
    eventually("a round in which nothing reaches the last endpoint", || {
        let before = on_node.datagrams();
        all_reach(&mut flows, None)?;
        // It takes its datagrams in order, so it has then counted all the earlier ones.
        home.flow(on_node.addresses[0])?.echo(1)?;
        home.flow(on_node.addresses[1])?.echo(1)?;
        ensure!(on_node.datagrams() == before + 2, "something did");
        Ok(())
    })?;
    // With the node port gone, a process of the Node may have it.
    let heir = Server::on_port(&home, NODE_PORT)?;
    flows.retain(|flow| {
        flow.socket
            .peer_addr()
            .is_ok_and(|to| to.port() == NODE_PORT)
    });
    all_reach(&mut flows, Some(&heir))
}
