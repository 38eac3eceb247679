//! Which Services Seine serves, and on which paths.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::{Dual, Iptables, Ipv6, NoEncap, Tuned};
use seine_e2e::{
    AWAY, Cluster, HOME, PORT, PodSpec, Protocol, Server, Service, Suite, eventually, sctp,
};
use serde_json::{Value, json};

pub const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6, NoEncap],
        a_cluster_ip_leads_to_the_selected_pods_which_see_the_client,
    );
    suite.shared(&[Dual], a_named_target_port_may_differ_between_pods);
    suite.shared(&[Dual, Ipv6], one_port_number_serves_three_protocols_apart);
    suite.shared(
        &[Dual, Ipv6, NoEncap, Iptables],
        the_kubernetes_service_leads_to_the_api_server,
    );
    suite.shared(&[Dual, Ipv6, NoEncap], host_network_pods_are_endpoints);
    suite.shared(&[Dual, Ipv6], a_pod_reaches_itself_through_its_service);
    suite.shared(&[Dual], another_proxys_service_is_left_alone);
    suite.alone(&[Dual], headless_and_external_name_services_get_no_entry);
    suite
        .with_values(
            &[Tuned],
            &["antreaProxy.serviceProxyName=mine"],
            with_a_proxy_name_only_services_of_that_name_are_served,
        )
        .extended();
}

fn a_cluster_ip_leads_to_the_selected_pods_which_see_the_client(cluster: &Cluster) -> Result<()> {
    let client = &cluster.client;
    let [near, far, _unselected] = Server::group([&cluster.near, &cluster.far, client])?;
    let service = Service::selecting(cluster, "backend", near.port, json!({}))?;
    service.gives(client, &[&near, &far])?;
    for (protocol, to) in service.frontends() {
        for _ in 0..20 {
            assert_eq!(client.greet(protocol, to)?.source, client.address_for(to));
        }
    }
    Ok(())
}

fn a_named_target_port_may_differ_between_pods(cluster: &Cluster) -> Result<()> {
    let spec = |node, port: u16| {
        let ports = json!([{"name": "web", "containerPort": port}]);
        let container =
            json!({"name": "toolbox", "image": seine_lab::image::TOOLBOX, "ports": ports});
        PodSpec::new("named", node)
            .app("named")
            .with(json!({"spec": {"containers": [container]}}))
    };
    let [one, other] = cluster.pods([spec(HOME, 8001), spec(AWAY, 8002)])?;
    let servers = [Server::on_port(&one, 8001)?, Server::on_port(&other, 8002)?];
    let ports = json!({"ports": [{"port": PORT, "targetPort": "web"}]});
    for to in Service::selecting(cluster, "named", PORT, ports)?.addresses {
        cluster
            .client
            .settles_on(Protocol::Tcp, to, &servers.each_ref())?;
    }
    Ok(())
}

fn one_port_number_serves_three_protocols_apart(cluster: &Cluster) -> Result<()> {
    let Cluster { client, .. } = cluster;
    let [pod] = cluster.pods([PodSpec::new("three", AWAY).app("three")])?;
    let (tcp, udp, sctp_port) = (
        Server::start(&pod)?,
        Server::start(&pod)?,
        Server::free_port(),
    );
    let port = |protocol: &str, target: u16| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": PORT, "targetPort": target});
    let [tcp_port, udp_port] = [port("TCP", tcp.port), port("UDP", udp.port)];
    let ports = json!({"ports": [tcp_port, udp_port, port("SCTP", sctp_port)]});
    let service = Service::selecting(cluster, "three", PORT, ports)?;
    let decoy = service.decoy()?;
    for &to in &service.addresses {
        client.settles_on(Protocol::Tcp, to, &[&tcp])?;
        client.settles_on(Protocol::Udp, to, &[&udp])?;
        sctp::exchange(client, to, &pod, sctp_port)?;
    }

    service.patch(json!({"spec": {"ports": [tcp_port, port("SCTP", sctp_port)]}}))?;
    for &to in &service.addresses {
        client.settles_on(Protocol::Udp, to, &[&decoy])?;
        assert_eq!(client.greet(Protocol::Tcp, to)?.server, tcp.name);
        sctp::exchange(client, to, &pod, sctp_port)?;
    }
    Ok(())
}

fn the_kubernetes_service_leads_to_the_api_server(cluster: &Cluster) -> Result<()> {
    let mut service = cluster.get("service/kubernetes")?;
    let address: IpAddr = serde_json::from_value(service["spec"]["clusterIP"].take())?;
    let version = cluster.kubectl("get --raw=/version")?;
    for pod in [&cluster.client, &cluster.far] {
        let mut get = cluster.lab.kubectl().command()?;
        get.args(["get", "--raw=/version", "--request-timeout=10s"])
            .arg(format!(
                "--server=https://{}",
                SocketAddr::new(address, 443)
            ))
            .env("NO_PROXY", "*");
        assert_eq!(pod.run_command(&mut get)?, version);
    }
    Ok(())
}

fn host_network_pods_are_endpoints(cluster: &Cluster) -> Result<()> {
    let spec = |node| {
        PodSpec::new("host", node)
            .app("host")
            .with(json!({"spec": {"hostNetwork": true}}))
    };
    let pods = cluster.pods([spec(HOME), spec(AWAY)])?;
    let servers = Server::group(pods.each_ref())?;
    let service = Service::selecting(cluster, "host", servers[0].port, json!({}))?;
    service.gives(&cluster.client, &servers.each_ref())?;
    service.gives(&cluster.far, &servers.each_ref())
}

fn a_pod_reaches_itself_through_its_service(cluster: &Cluster) -> Result<()> {
    let (client, own) = (&cluster.client, Server::start(&cluster.client)?);
    let service = Service::of(cluster, &[&own])?;
    for (&to, cidr) in service.addresses.iter().zip(cluster.pod_cidrs(HOME)?) {
        let gateway = cidr.hosts().find(|&address| address != cidr.network());
        let connection = client.connect(to)?;
        assert_eq!(Some(connection.greeting.source), gateway);
        connection.echo(1 << 20)?;
    }
    Ok(())
}

/// Checks that of two Services with these labels, the first is left alone and the second served.
fn tells_apart(cluster: &Cluster, foreign: Value, own: Value) -> Result<()> {
    let server = Server::start(&cluster.far)?;
    let create = |labels| {
        let service = Service::create(cluster, json!({"metadata": {"labels": labels}}))?;
        service.set_servers(&[&server])?;
        anyhow::Ok(service)
    };
    // An agent that serves the later one has seen the earlier.
    let foreign = create(foreign)?;
    create(own)?.gives(&cluster.client, &[&server])?;
    foreign.gives(&cluster.client, &[&foreign.decoy()?])
}

fn another_proxys_service_is_left_alone(cluster: &Cluster) -> Result<()> {
    tells_apart(cluster, json!({PROXY_NAME: "other"}), json!({}))
}

fn with_a_proxy_name_only_services_of_that_name_are_served(cluster: &Cluster) -> Result<()> {
    tells_apart(cluster, json!({}), json!({PROXY_NAME: "mine"}))?;
    tells_apart(
        cluster,
        json!({PROXY_NAME: "other"}),
        json!({PROXY_NAME: "mine"}),
    )
}

fn headless_and_external_name_services_get_no_entry(cluster: &Cluster) -> Result<()> {
    let server = Server::start(&cluster.far)?;
    Service::selecting(
        cluster,
        "backend",
        server.port,
        json!({"clusterIP": "None"}),
    )?;
    let alias =
        json!({"type": "ExternalName", "externalName": "db.example", "ipFamilyPolicy": null});
    Service::create(cluster, json!({"spec": alias}))?;
    // An agent that serves this one has seen those.
    Service::of(cluster, &[&server])?;

    let services = cluster.get(&format!(
        "services --all-namespaces --selector=!{PROXY_NAME}"
    ))?;
    let frontends = |service: &Value| {
        let (spec, status) = (&service["spec"], &service["status"]);
        let count = |list: &Value| list.as_array().map_or(0, Vec::len) as u64;
        let families = count(&spec["clusterIPs"]);
        let node_ports = u64::from(spec["ports"][0]["nodePort"].is_u64()) * families;
        let external = count(&spec["externalIPs"]) + count(&status["loadBalancer"]["ingress"]);
        let headless = spec["clusterIP"] == "None";
        if headless {
            0
        } else {
            (families + node_ports + external) * count(&spec["ports"])
        }
    };
    let expected: u64 = services["items"]
        .as_array()
        .context("no list")?
        .iter()
        .map(frontends)
        .sum();
    let agent = cluster.agent(HOME);
    eventually(&format!("{expected} Service entries"), || {
        let entries = agent.entries("services")?;
        ensure!(entries == expected, "there are {entries}");
        Ok(())
    })?;
    assert_eq!(agent.metric("seine_rows_failed{")?, 0);
    // The Service's port on a Pod's own address is not translated to the target port.
    let direct = SocketAddr::new(cluster.far.addresses[0], PORT);
    cluster
        .client
        .settles_on_error(Protocol::Tcp, direct, ErrorKind::ConnectionRefused)
}
