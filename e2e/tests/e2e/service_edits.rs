//! An edit to a live Service takes effect as if the Service were new.

use std::net::SocketAddr;

use anyhow::Result;
use seine_e2e::Setup::Dual;
use seine_e2e::{Cluster, PORT, Protocol, Server, Service, Suite, TIMEOUT};
use serde_json::json;

use crate::affinity;
use crate::services::PROXY_NAME;

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual], a_new_port_opens_and_the_old_one_closes);
    suite.shared(
        &[Dual],
        a_new_target_port_gets_new_connections_and_running_udp,
    );
    suite.shared(&[Dual], a_port_can_change_its_protocol);
    suite.shared(&[Dual], affinity_can_be_turned_on_and_off);
    suite.shared(&[Dual], the_traffic_policy_can_change);
    suite.shared(&[Dual], a_label_hands_the_service_to_another_proxy_and_back);
    suite.shared(&[Dual], the_type_can_change);
    suite.shared(&[Dual], a_second_family_can_be_dropped_and_added);
    suite.shared(&[Dual], a_cluster_ip_can_pass_to_another_service);
}

/// A working Service for the Pods `near` and `far`.
fn live(cluster: &Cluster) -> Result<(Service<'_>, [Server; 2])> {
    let servers = Server::group([&cluster.near, &cluster.far])?;
    let service = Service::selecting(cluster, "backend", servers[0].port, json!({}))?;
    service.gives(&cluster.client, &servers.each_ref())?;
    Ok((service, servers))
}

fn a_new_port_opens_and_the_old_one_closes(cluster: &Cluster) -> Result<()> {
    let (service, servers) = live(cluster)?;
    service.patch(json!({"spec": {"ports": Service::ports(81, servers[0].port)}}))?;
    for (protocol, to) in service.frontends() {
        let moved = SocketAddr::new(to.ip(), 81);
        cluster
            .client
            .settles_on(protocol, moved, &servers.each_ref())?;
    }
    service.gives(&cluster.client, &[&service.decoy()?])
}

fn a_new_target_port_gets_new_connections_and_running_udp(cluster: &Cluster) -> Result<()> {
    let client = &cluster.client;
    let (service, _old) = live(cluster)?;
    let mut running = Vec::new();
    for &to in &service.addresses {
        let mut flow = client.flow(to)?;
        flow.ask(TIMEOUT)?;
        running.push((client.connect(to)?, flow));
    }
    let new = Server::group([&cluster.near, &cluster.far])?;
    service.patch(json!({"spec": {"ports": Service::ports(PORT, new[0].port)}}))?;
    service.gives(client, &new.each_ref())?;
    for (connection, flow) in &mut running {
        connection.echo(1)?;
        let answered = flow.ask(TIMEOUT)?.server;
        assert!(
            new.iter().any(|server| server.name == answered),
            "{answered}"
        );
    }
    Ok(())
}

fn a_port_can_change_its_protocol(cluster: &Cluster) -> Result<()> {
    let (service, servers) = live(cluster)?;
    let decoy = service.decoy()?;
    let (tcp, udp) = (Protocol::Tcp, Protocol::Udp);
    for (name, served, other) in [("TCP", tcp, udp), ("UDP", udp, tcp)] {
        let port =
            json!({"name": "only", "protocol": name, "port": PORT, "targetPort": servers[0].port});
        service.patch(json!({"spec": {"ports": [port]}}))?;
        for &to in &service.addresses {
            cluster.client.settles_on(other, to, &[&decoy])?;
            cluster.client.settles_on(served, to, &servers.each_ref())?;
        }
    }
    Ok(())
}

fn affinity_can_be_turned_on_and_off(cluster: &Cluster) -> Result<()> {
    let (service, servers) = live(cluster)?;
    service.patch(affinity::for_seconds(10_800))?;
    affinity::sticks(&cluster.client, &service)?;
    service.patch(json!({"spec": {"sessionAffinity": "None", "sessionAffinityConfig": null}}))?;
    service.gives(&cluster.client, &servers.each_ref())
}

fn the_traffic_policy_can_change(cluster: &Cluster) -> Result<()> {
    let (service, [near, far]) = live(cluster)?;
    service.patch(json!({"spec": {"internalTrafficPolicy": "Local"}}))?;
    service.gives(&cluster.client, &[&near])?;
    service.patch(json!({"spec": {"internalTrafficPolicy": "Cluster"}}))?;
    service.gives(&cluster.client, &[&near, &far])
}

fn a_label_hands_the_service_to_another_proxy_and_back(cluster: &Cluster) -> Result<()> {
    let (service, servers) = live(cluster)?;
    service.patch(json!({"metadata": {"labels": {PROXY_NAME: "other"}}}))?;
    service.gives(&cluster.client, &[&service.decoy()?])?;
    service.patch(json!({"metadata": {"labels": {PROXY_NAME: null}}}))?;
    service.gives(&cluster.client, &servers.each_ref())
}

fn the_type_can_change(cluster: &Cluster) -> Result<()> {
    let client = &cluster.client;
    let (mut service, [near, far]) = live(cluster)?;
    // The policy shows that the edit has arrived. The external one has no say over Pods.
    service.patch(json!({"spec": {"type": "NodePort", "internalTrafficPolicy": "Local"}}))?;
    service.gives(client, &[&near])?;
    service.patch(json!({"spec": {
        "type": "LoadBalancer",
        "internalTrafficPolicy": "Cluster",
        "externalTrafficPolicy": "Local",
    }}))?;
    service.gives(client, &[&near, &far])?;

    service.patch(json!({"spec": {"type": "ExternalName", "externalName": "db.example"}}))?;
    service.gives(client, &[&service.decoy()?])?;
    service.patch(json!({"spec": {
        "type": "ClusterIP",
        "externalName": null,
        "ipFamilyPolicy": "RequireDualStack",
    }}))?;
    service.refresh()?;
    assert_eq!(service.addresses.len(), 2);
    service.gives(client, &[&near, &far])
}

fn a_second_family_can_be_dropped_and_added(cluster: &Cluster) -> Result<()> {
    let client = &cluster.client;
    let (mut service, servers) = live(cluster)?;
    let decoy = service.decoy()?;
    service.patch(json!({"spec": {"ipFamilyPolicy": "SingleStack"}}))?;
    client.settles_on(Protocol::Tcp, service.addresses[1], &[&decoy])?;
    client.settles_on(Protocol::Tcp, service.addresses[0], &servers.each_ref())?;

    service.patch(json!({"spec": {"ipFamilyPolicy": "RequireDualStack"}}))?;
    service.refresh()?;
    assert_eq!(service.addresses.len(), 2);
    service.gives(client, &servers.each_ref())
}

fn a_cluster_ip_can_pass_to_another_service(cluster: &Cluster) -> Result<()> {
    let (old, _servers) = live(cluster)?;
    let ips: Vec<_> = old.addresses.iter().map(SocketAddr::ip).collect();
    old.delete()?;
    let servers = Server::group([&cluster.near, &cluster.far])?;
    let same = json!({"clusterIP": ips[0], "clusterIPs": ips});
    // Kubernetes frees the addresses a moment after the Service.
    let new = seine_e2e::eventually("the ClusterIPs to be free", || {
        Service::selecting(cluster, "backend", servers[0].port, same.clone())
    })?;
    new.gives(&cluster.client, &servers.each_ref())?;
    new.delete()?;
    new.gives(&cluster.client, &[&new.decoy()?])
}
