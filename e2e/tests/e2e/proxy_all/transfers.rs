//! Bulk TCP between hosts whose link is wider than the gateway that it passes.

use anyhow::{Result, ensure};
use seine_e2e::Setup::{Dual, Ipv6, NoEncap};
use seine_e2e::{AWAY, Cluster, Exposed, HOME, Protocol, Server, Suite};
use seine_model::wiring::DEFAULT_GATEWAY;
use serde_json::json;
use socket2::SockRef;

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6, NoEncap],
        large_transfers_need_no_path_mtu_discovery,
    );
}

fn large_transfers_need_no_path_mtu_discovery(cluster: &Cluster) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let narrowest = home.mtu(DEFAULT_GATEWAY)?;
    for server in &Server::group([&away, &home, &cluster.far])? {
        let service = Exposed::node_port(cluster, json!({}))?;
        service.set_servers(&[server])?;
        for (client, addresses) in [
            (&home, &service.addresses),
            (&cluster.outside, &service.at(&home)),
        ] {
            for &to in addresses {
                client.settles_on(Protocol::Tcp, to, &[server])?;
                let connection = client.connect(to)?;
                let headers = if to.is_ipv4() { 40 } else { 60 };
                let size = SockRef::from(&connection.stream).tcp_mss()? as usize + headers;
                let path = format!("from {} by {to} to {}", client.name, server.name);
                ensure!(size <= narrowest, "packets of {size} bytes {path}");
                connection.echo(4 << 20)?;
            }
        }
    }
    // A small MTU learnt for a Node would hold for its tunnel packets too.
    for address in &home.addresses {
        let route = away.run(&format!("ip route get {address}"))?;
        ensure!(!route.contains(" mtu "), "{AWAY} has learnt {route}");
    }
    Ok(())
}
