//! hostPort, which the plugin serves by itself.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use seine_e2e::Protocol::{Tcp, Udp};
use seine_e2e::Setup::{Dual, Tuned};
use seine_e2e::{AWAY, Cluster, CniError, HOME, Plugin, PodSpec, Sandbox, Server, Suite, TIMEOUT};
use serde_json::{Value, json};

use super::ways::{self, behind_a_host_port, free_host_port, mapping};
use crate::endpoints::{is_refused, moves_to};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual],
        the_installed_config_has_the_capability_and_no_chained_plugin,
    );
    suite.shared(
        &[Dual],
        one_number_leads_to_a_pod_for_each_host_ip_and_protocol,
    );
    suite.shared(&[Dual], it_closes_with_its_pod_and_a_flow_moves_to_the_next);
    suite.shared(
        &[Dual],
        it_works_when_add_returns_and_a_second_claim_is_refused,
    );
    suite
        .with_values(
            &[Tuned],
            &["cni.plugins.portmap=false"],
            turned_off_it_is_not_served,
        )
        .extended();
}

fn the_installed_config_has_the_capability_and_no_chained_plugin(cluster: &Cluster) -> Result<()> {
    let root = cluster.lab.node_root(HOME)?;
    let file = fs::read(root.join("etc/cni/net.d/10-seine.conflist"))?;
    let plugins: Vec<Value> =
        serde_json::from_value(serde_json::from_slice::<Value>(&file)?["plugins"].take())?;
    assert_eq!(plugins.len(), 1, "{plugins:?}");
    assert_eq!(plugins[0]["type"], "seine-cni");
    assert_eq!(plugins[0]["capabilities"]["portMappings"], true);
    Ok(())
}

fn one_number_leads_to_a_pod_for_each_host_ip_and_protocol(cluster: &Cluster) -> Result<()> {
    let (node, outside) = (cluster.node(AWAY)?, &cluster.outside);
    let (number, port) = (free_host_port(), Server::free_port());
    let (loopback, ipv4, ipv6) = (
        IpAddr::from(Ipv4Addr::LOCALHOST),
        node.addresses[0],
        node.addresses[1],
    );
    let claims = [
        [(Tcp, ipv4), (Udp, ipv6), (Udp, loopback)],
        [(Udp, ipv4), (Tcp, ipv6), (Tcp, loopback)],
    ];
    let (private, private_port) = (free_host_port(), Server::free_port());
    let entry = |protocol, host_ip: IpAddr, host_port: u16, port: u16| {
        let protocol = if protocol == Tcp { "TCP" } else { "UDP" };
        json!({"protocol": protocol, "hostIP": host_ip, "hostPort": host_port, "containerPort": port})
    };
    let mut ports = claims.map(|claims| {
        Vec::from(claims.map(|(protocol, host_ip)| entry(protocol, host_ip, number, port)))
    });
    ports[0].push(entry(Tcp, loopback, private, private_port));
    let specs =
        ports.map(|ports| PodSpec::new("claimant", AWAY).container(json!({"ports": ports})));
    let pods = cluster.pods(specs)?;

    for (pod, claims) in pods.iter().zip(claims) {
        let server = Server::on_port(pod, port)?;
        for (protocol, host_ip) in claims {
            let to = SocketAddr::new(host_ip, number);
            node.is_answered_by(&server, protocol, to)?;
            if host_ip != loopback {
                for from in [outside, &cluster.far, pod] {
                    from.is_answered_by(&server, protocol, to)?;
                }
            }
        }
    }

    let server = Server::on_port(&pods[0], private_port)?;
    node.is_answered_by(&server, Tcp, (loopback, private).into())?;
    for from in [outside, &node, &cluster.far] {
        for address in [ipv4, ipv6] {
            let refusal = from
                .connect((address, private).into())
                .err()
                .map(|error| error.kind());
            assert_eq!(
                refusal,
                Some(ErrorKind::ConnectionRefused),
                "{} to {address}",
                from.name
            );
        }
    }
    Ok(())
}

fn it_closes_with_its_pod_and_a_flow_moves_to_the_next(cluster: &Cluster) -> Result<()> {
    let outside = &cluster.outside;
    let (pod, old, entrances) = behind_a_host_port(cluster, PodSpec::new("old", AWAY))?;
    let flows = entrances.iter().map(|entrance| outside.flow(entrance.udp));
    let mut flows = flows.collect::<Result<Vec<_>, _>>()?;
    for flow in &mut flows {
        assert_eq!(flow.ask(TIMEOUT)?.server, old.name);
    }

    ways::delete(cluster, &pod)?;
    for entrance in &entrances {
        let refusal = outside
            .connect(entrance.tcp)
            .err()
            .map(|error| error.kind());
        assert_eq!(refusal, Some(ErrorKind::ConnectionRefused));
    }
    // This leaves connection entries that lead to the Node itself.
    flows.iter_mut().try_for_each(is_refused)?;

    let same = mapping(entrances[0].tcp.port(), old.port);
    let [successor] = cluster.pods([PodSpec::new("new", AWAY).container(same)])?;
    let new = Server::on_port(&successor, old.port)?;
    outside.enters(&entrances, &new)?;
    flows
        .iter_mut()
        .try_for_each(|flow| moves_to(flow, &new, Duration::from_secs(2)))
}

fn it_works_when_add_returns_and_a_second_claim_is_refused(cluster: &Cluster) -> Result<()> {
    let (number, port) = (free_host_port(), Server::free_port());
    let at = SocketAddr::new(cluster.lab.addresses(HOME)?[0], number);
    let add = |plugin: &Plugin, sandbox: &mut Sandbox| {
        let mappings = json!([{"hostPort": number, "containerPort": port, "protocol": "tcp"}]);
        plugin.add_with(
            sandbox,
            json!({"runtimeConfig": {"portMappings": mappings}}),
        )?;
        let server = Server::on_port(&sandbox.stack, port)?;
        cluster.outside.is_answered_by(&server, Tcp, at)?;
        anyhow::Ok(server)
    };
    let plugins = [(); 2].map(|()| Plugin::new(cluster, HOME, "1.0.0"));
    let (mut first, mut second) = (plugins[0].sandbox()?, plugins[1].sandbox()?);
    let server = add(&plugins[0], &mut first)?;

    let conflict = CniError::of(add(&plugins[1], &mut second))?;
    let said = conflict.to_string();
    assert!(
        said.contains(&format!("hostPort {number}/TCP is already in use")),
        "{said}"
    );
    assert!(!second.has_interface()?);
    // The runtime follows a failed ADD with DEL.
    plugins[1].del(&second)?;
    cluster.outside.is_answered_by(&server, Tcp, at)?;

    plugins[0].del(&first)?;
    add(&plugins[1], &mut second)?;
    plugins[1].del(&second)
}

fn turned_off_it_is_not_served(cluster: &Cluster) -> Result<()> {
    let (pod, server, entrances) = behind_a_host_port(cluster, PodSpec::new("unserved", AWAY))?;
    cluster.client.reaches(&server)?;
    for entrance in entrances {
        let refusal = cluster
            .outside
            .connect(entrance.tcp)
            .err()
            .map(|error| error.kind());
        assert_eq!(refusal, Some(ErrorKind::ConnectionRefused));
    }
    ways::delete(cluster, &pod)
}
