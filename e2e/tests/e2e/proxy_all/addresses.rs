//! At which addresses a Service is served, and which are left alone.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use seine_e2e::Expected::{Refusal, Silence};
use seine_e2e::Setup::{Dual, Tuned};
use seine_e2e::{
    AWAY, Arrivals, Cluster, Expected, Exposed, HOME, PORT, Routed, Server, Service, Stack, Suite,
    Survey, eventually, packet, with_port,
};
use serde_json::json;

use super::health::{health_port_answers, health_port_closes};
use super::{lift_icmp_limit, ports_at};

pub fn register(suite: &mut Suite) {
    suite.alone(&[Dual], node_ports_follow_the_nodes_addresses);
    suite.shared(&[Dual], a_node_reaches_its_node_ports_at_127_0_0_1);
    suite.shared(&[Dual], nobody_else_reaches_a_nodes_loopback);
    suite.shared(&[Dual], an_address_with_ip_mode_proxy_is_left_alone);
    suite.shared(&[Dual], a_nodes_address_as_a_services_keeps_its_other_ports);
    suite.shared(&[Dual], a_load_balancer_needs_no_node_port);
    suite.with_values(
        &[Tuned],
        &[
            "antreaProxy.nodePortAddresses={198.18.64.0/18,fd5e:0:0:64::/64}",
            "antreaProxy.proxyLoadBalancerIPs=false",
            "antreaProxy.serviceHealthCheckServerBindAddress=198.18.0.11:10257",
        ],
        settings_narrow_the_addresses_that_are_served,
    );
}

/// Gives a Node `addresses` on a link of their own while `test` runs.
fn holding(node: &Stack, addresses: &[IpAddr], test: impl FnOnce() -> Result<()>) -> Result<()> {
    node.run("ip link add second up type bridge")?;
    for address in addresses {
        node.add_address(address, "second")?;
    }
    test()?;
    node.run("ip link delete second").map(drop)
}

/// The load balancer itself, on `outside`, where the Nodes' default route leads.
fn load_balancer(cluster: &Cluster, addresses: &[SocketAddr]) -> Result<Server> {
    let mut stack = cluster.outside.clone();
    stack.addresses = addresses.iter().map(SocketAddr::ip).collect();
    for address in &stack.addresses {
        stack.add_address(address, "lo")?;
    }
    eventually("its addresses", || Server::on_port(&stack, PORT))
}

fn node_ports_follow_the_nodes_addresses(cluster: &Cluster) -> Result<()> {
    let (home, server) = (cluster.node(HOME)?, Server::start(&cluster.far)?);
    let service = Exposed::node_port(cluster, json!({}))?;
    service.set_servers(&[&server])?;
    let added = Routed::to_home(cluster)?.fresh();
    let is_served = |served| {
        let mut survey = Survey::of(&[&server]);
        for client in [&cluster.outside, &home, &cluster.client] {
            let answer = || Expected::answer(&server);
            survey.row("eth0", client, &service.at(&home), answer());
            let to = with_port(&added, service.node_port);
            survey.row("added", client, &to, answer().only_if(served));
        }
        survey.becomes()
    };
    holding(&home, &added, || is_served(true))?;
    is_served(false)
}

fn a_node_reaches_its_node_ports_at_127_0_0_1(cluster: &Cluster) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let servers = Server::group([&cluster.near, &cluster.far, &home, &away])?;
    let mut survey = Survey::of(&servers.each_ref());
    for policy in ["Cluster", "Local"] {
        for server in servers.iter().map(Some).chain([None]) {
            let service = Exposed::node_port(cluster, json!({"externalTrafficPolicy": policy}))?;
            service.set_servers(server.as_slice())?;
            let at = |ip: IpAddr| [SocketAddr::new(ip, service.node_port)];
            let expected = server.map_or(Refusal, Expected::answer);
            survey.row(policy, &home, &at(Ipv4Addr::LOCALHOST.into()), expected);
            // Linux cannot route from ::1, so a client must be able to fall back at once.
            survey.row(policy, &home, &at(Ipv6Addr::LOCALHOST.into()), Refusal);
        }
    }
    survey.becomes()
}

/// The gateway has `route_localnet` for the sake of the above.
fn nobody_else_reaches_a_nodes_loopback(cluster: &Cluster) -> Result<()> {
    let home = cluster.node(HOME)?;
    let (private, public) = (Server::free_port(), Server::free_port());
    let backend = Server::start(&cluster.near)?;
    let service = Exposed::node_port(cluster, json!({}))?;
    service.set_servers(&[&backend])?;
    cluster.outside.gets(&service.at(&home), &[&backend])?;

    let at_node = Arrivals::at(&home, private)?;
    let (control, received) = (Server::on_port(&home, public)?, backend.datagrams());
    for client in [&cluster.client, &cluster.outside] {
        let from = SocketAddr::new(client.addresses[0], Server::free_port());
        let send = |to: SocketAddr| {
            let datagram = packet::udp(from, to, b"hello")?;
            anyhow::Ok(packet::send(client, control.addresses[0], &datagram)?)
        };
        let before = control.datagrams();
        send((Ipv4Addr::LOCALHOST, private).into())?;
        send((Ipv4Addr::LOCALHOST, service.node_port).into())?;
        send(control.addresses[0])?;
        eventually("the last datagram", || {
            ensure!(control.datagrams() > before, "it has not arrived");
            Ok(())
        })?;
    }
    at_node.none()?;
    // The server takes its datagrams in order.
    cluster.client.flow(backend.addresses[0])?.echo(1)?;
    assert_eq!(backend.datagrams(), received + 1);
    Ok(())
}

fn an_address_with_ip_mode_proxy_is_left_alone(cluster: &Cluster) -> Result<()> {
    let (home, server) = (cluster.node(HOME)?, Server::start(&cluster.far)?);
    let mut service = Exposed::pending(cluster, json!({}))?;
    service.set_servers(&[&server])?;
    let addresses = Routed::to_home(cluster)?.fresh();
    let to = with_port(&addresses, PORT);
    let balancer = load_balancer(cluster, &to)?;
    for (ingress, mode, expected) in [
        (&addresses[..], "VIP", &server),
        (&addresses, "Proxy", &balancer),
        (&addresses, "VIP", &server),
        (&[], "VIP", &balancer),
    ] {
        service.set_balancer(ingress, mode)?;
        let mut survey = Survey::of(&[&server, &balancer]);
        for client in [&cluster.client, &home] {
            survey.row(mode, client, &to, Expected::answer(expected));
        }
        let (outside, node_port) = (&cluster.outside, service.at(&home));
        survey.row(mode, outside, &node_port, Expected::answer(&server));
        survey.becomes()?;
    }
    Ok(())
}

fn a_load_balancer_needs_no_node_port(cluster: &Cluster) -> Result<()> {
    let (home, server) = (cluster.node(HOME)?, Server::start(&cluster.far)?);
    let service = Exposed::load_balancer(cluster, json!({"ports": ports_at(30072)}))?;
    service.set_servers(&[&server])?;
    cluster.outside.gets(&service.at(&home), &[&server])?;

    // The API server keeps a node port that an edit leaves out, unless it is told not to allocate.
    let ports = Service::ports(PORT, PORT);
    service.patch(json!({"spec": {"allocateLoadBalancerNodePorts": false, "ports": ports}}))?;
    let on_node = Server::on_port(&home, service.node_port)?;
    let mut survey = Survey::of(&[&server, &on_node]);
    for client in [&cluster.outside, &home, &cluster.client] {
        survey.row(
            "load balancer",
            client,
            &service.balancer,
            Expected::answer(&server),
        );
        survey.row(
            "node port",
            client,
            &service.at(&home),
            Expected::answer(&on_node),
        );
    }
    survey.becomes()
}

/// As with k3s' load balancer, which lists the Nodes' own addresses.
fn a_nodes_address_as_a_services_keeps_its_other_ports(cluster: &Cluster) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let server = Server::start(&cluster.far)?;
    let [hidden_home, hidden_away] = Server::group([&home, &away])?;
    let [other_home, other_away] = Server::group([&home, &away])?;
    let port = hidden_home.port;
    let spec = json!({"ports": Service::ports(port, port), "externalIPs": home.addresses});
    let mut service = Exposed::pending(cluster, spec)?;
    service.set_balancer(&away.addresses, "VIP")?;
    service.set_servers(&[&server])?;

    let is_served = |served| {
        let servers = [
            &server,
            &hidden_home,
            &hidden_away,
            &other_home,
            &other_away,
        ];
        let mut survey = Survey::of(&servers);
        for client in [&cluster.outside, &home, &away, &cluster.client] {
            for (label, hidden, other) in [
                ("external IP", &hidden_home, &other_home),
                ("load balancer", &hidden_away, &other_away),
            ] {
                let expected = Expected::answer(if served { &server } else { hidden });
                survey.row(label, client, &hidden.addresses, expected);
                survey.row(label, client, &other.addresses, Expected::answer(other));
            }
        }
        survey.becomes()
    };
    is_served(true)?;
    service.delete()?;
    is_served(false)
}

fn settings_narrow_the_addresses_that_are_served(cluster: &Cluster) -> Result<()> {
    let (home, server) = (cluster.node(HOME)?, Server::start(&cluster.far)?);
    let routed = Routed::to_home(cluster)?;
    let (chosen, external) = (routed.fresh(), routed.fresh());
    let service = Exposed::load_balancer(cluster, json!({"externalIPs": external}))?;
    service.set_servers(&[&server])?;
    let balancer = load_balancer(cluster, &service.balancer)?;

    let is_served = |served| {
        let answer = || Expected::answer(&server);
        let mut survey = Survey::of(&[&server, &balancer]);
        let chosen = with_port(&chosen, service.node_port);
        for client in [&cluster.outside, &home, &cluster.client] {
            survey.row(
                "in range",
                client,
                &chosen,
                if served { answer() } else { Silence },
            );
            survey.row("out of range", client, &service.at(&home), Refusal);
            survey.row("external IP", client, &with_port(&external, PORT), answer());
            let expected = Expected::answer(&balancer);
            survey.row("load balancer", client, &service.balancer, expected);
        }
        let loopback = (Ipv4Addr::LOCALHOST, service.node_port).into();
        survey.row("out of range", &home, &[loopback], Refusal);
        survey.becomes()
    };
    let (bound, unbound) = home.addresses.split_at(1);
    health_port_answers(cluster, &with_port(bound, 10257), 200)?;
    health_port_closes(cluster, &with_port(unbound, 10257))?;
    health_port_closes(cluster, &with_port(&home.addresses, 10256))?;

    lift_icmp_limit(&home)?;
    holding(&home, &chosen, || {
        is_served(true)?;
        let checked = Exposed::pending(cluster, json!({"externalTrafficPolicy": "Local"}))?;
        let port = checked.health_port.context("no healthCheckNodePort")?;
        health_port_answers(cluster, &with_port(&chosen, port), 503)?;
        health_port_closes(cluster, &with_port(&home.addresses, port))
    })?;
    is_served(false)
}
