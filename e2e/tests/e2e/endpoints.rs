//! Which endpoint a connection gets, as endpoints come and go.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use seine_e2e::Setup::{Dual, Ipv6};
use seine_e2e::{
    AWAY, Cluster, Endpoint, Flow, HOME, PodSpec, SILENCE, Server, Service, Suite, TIMEOUT,
    eventually, within,
};
use seine_lab::image::TOOLBOX;
use serde_json::json;
use socket2::{Domain, Socket, Type};

pub fn register(suite: &mut Suite) {
    suite.alone(&[Dual], over_a_thousand_endpoints_are_picked_evenly);
    suite.shared(
        &[Dual, Ipv6],
        an_empty_service_refuses_and_the_same_socket_works_once_it_is_filled,
    );
    suite.shared(
        &[Dual],
        terminating_endpoints_that_still_serve_are_the_last_resort,
    );
    suite.shared(&[Dual], a_deleted_pod_serves_until_its_successor_is_ready);
    suite.shared(
        &[Dual, Ipv6],
        open_tcp_keeps_a_removed_endpoint_and_new_tcp_never_gets_it,
    );
    suite.shared(&[Dual, Ipv6], udp_moves_off_a_removed_endpoint);
    suite.shared(&[Dual], udp_stays_while_other_endpoints_come_and_go);
}

fn over_a_thousand_endpoints_are_picked_evenly(cluster: &Cluster) -> Result<()> {
    const ENDPOINTS: usize = 1100;
    const EACH: usize = 25;
    let service = Service::create(cluster, json!({}))?;
    for &to in &service.addresses {
        // `outside` answers for a whole range, and one socket there sees which address was picked.
        let (range, any): (IpNet, IpAddr) = match to {
            SocketAddr::V4(_) => ("198.19.0.0/21".parse()?, Ipv4Addr::UNSPECIFIED.into()),
            SocketAddr::V6(_) => ("fd5e:0:0:19::/112".parse()?, Ipv6Addr::UNSPECIFIED.into()),
        };
        cluster
            .outside
            .run(&format!("ip route add local {range} dev lo"))?;
        let port = Server::free_port();
        let listener = cluster.outside.socket(to, Type::STREAM, None)?;
        listener.bind(&SocketAddr::new(any, port).into())?;
        listener.listen(16)?;
        let listener = TcpListener::from(listener);
        // A datapath that picks by hash repeats its choice for a source port, so each is used once.
        let mut ports = (33_000..=u16::MAX).cycle();
        let mut pick = || {
            let stream = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
            let mut free = ports.by_ref().take(1000);
            free.find(|&port| stream.bind(&SocketAddr::new(any, port).into()).is_ok());
            stream.connect_timeout(&to.into(), TIMEOUT)?;
            stream.set_linger(Some(Duration::ZERO))?;
            anyhow::Ok(listener.accept()?.0.local_addr()?.ip())
        };

        let addresses: Vec<_> = range.hosts().skip(1).take(ENDPOINTS).collect();
        // A slice holds 1000 at most. Those that are in both must not count twice.
        for (index, part) in [&addresses[..700], &addresses[400..]]
            .into_iter()
            .enumerate()
        {
            let entries = part.iter().map(|address| json!({"addresses": [address]}));
            cluster.apply(&[service.slice(index, to.ip(), port, entries.collect())])?;
        }
        let mut counts = BTreeMap::<IpAddr, usize>::new();
        cluster.client.namespace.run(|| {
            eventually("the second slice", || {
                ensure!(pick()? >= addresses[700], "the first one answered");
                Ok(())
            })?;
            (0..ENDPOINTS * EACH)
                .try_for_each(|_| pick().map(|ip| *counts.entry(ip).or_default() += 1))
        })??;

        assert!(counts.keys().eq(&addresses), "{} were picked", counts.len());
        // Pearson's statistic. A fair choice gives 1099, give or take 47.
        let squares = counts.values().map(|&count| count.abs_diff(EACH).pow(2));
        let statistic = squares.sum::<usize>() / EACH;
        assert!(statistic < 1400, "uneven: {statistic}");
    }
    Ok(())
}

fn flows(cluster: &Cluster, addresses: &[SocketAddr]) -> Result<Vec<Flow>> {
    addresses
        .iter()
        .map(|&to| Ok(cluster.client.flow(to)?))
        .collect()
}

pub fn moves_to(flow: &mut Flow, server: &Server, limit: Duration) -> Result<()> {
    within(limit, &format!("UDP to move to {}", server.name), || {
        let answered = flow.ask(SILENCE)?.server;
        ensure!(answered == server.name, "{answered} answered");
        Ok(())
    })
}

pub fn is_refused(flow: &mut Flow) -> Result<()> {
    eventually("an ICMP error", || match flow.ask(SILENCE) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(()),
        other => bail!("{other:?}"),
    })
}

fn an_empty_service_refuses_and_the_same_socket_works_once_it_is_filled(
    cluster: &Cluster,
) -> Result<()> {
    // From the bottom of the range, where Kubernetes allocates last.
    let fixed = |family: &IpAddr| {
        if family.is_ipv4() {
            "10.96.0.40"
        } else {
            "fd5e:96::40"
        }
    };
    let ips: Vec<_> = cluster.client.addresses.iter().map(fixed).collect();
    let addresses = ips
        .iter()
        .map(|ip| Ok(SocketAddr::new(ip.parse()?, seine_e2e::PORT)));
    let mut flows = flows(cluster, &addresses.collect::<Result<Vec<_>>>()?)?;
    for flow in &mut flows {
        assert!(flow.ask(SILENCE).is_err());
    }

    let drops = cluster.agent(HOME).drops("no_endpoint")?;
    let service = Service::create(
        cluster,
        json!({"spec": {"clusterIP": ips[0], "clusterIPs": ips}}),
    )?;
    flows.iter_mut().try_for_each(is_refused)?;
    service.refuses(&cluster.client)?;
    cluster.agent(HOME).counts_drops("no_endpoint", drops + 3)?;

    let server = Server::start(&cluster.far)?;
    service.set_servers(&[&server])?;
    service.gives(&cluster.client, &[&server])?;
    for flow in &mut flows {
        assert_eq!(flow.ask(TIMEOUT)?.server, server.name);
    }
    Ok(())
}

fn terminating_endpoints_that_still_serve_are_the_last_resort(cluster: &Cluster) -> Result<()> {
    let client = &cluster.client;
    let [a, b, c] = Server::group([&cluster.near, &cluster.far, client])?;
    let state = |server, serving, terminating| {
        let conditions = json!({"ready": false, "serving": serving, "terminating": terminating});
        Endpoint::with(server, json!({"conditions": conditions}))
    };
    let service = Service::create(cluster, json!({}))?;
    service.set_endpoints(&[
        Endpoint::ready(&a),
        state(&b, true, true),
        state(&c, false, false),
    ])?;
    service.gives(client, &[&a])?;
    service.set_endpoints(&[
        state(&a, false, true),
        state(&b, true, true),
        state(&c, false, false),
    ])?;
    service.gives(client, &[&b])?;
    service.set_endpoints(&[state(&b, false, true), state(&c, false, false)])?;
    service.refuses(client)
}

fn a_deleted_pod_serves_until_its_successor_is_ready(cluster: &Cluster) -> Result<()> {
    // As PID 1, sleep ignores SIGTERM.
    let container = json!({"name": "toolbox", "image": TOOLBOX, "command": ["sleep", "3600"]});
    let lingering =
        json!({"spec": {"terminationGracePeriodSeconds": 3600, "containers": [container]}});
    let [pod] = cluster.pods([PodSpec::new("old", AWAY).app("rolled").with(lingering)])?;
    let old = Server::start(&pod)?;
    let service = Service::selecting(cluster, "rolled", old.port, json!({}))?;
    service.gives(&cluster.client, &[&old])?;

    cluster.kubectl(&format!("delete pod {} --wait=false", pod.name))?;
    eventually("the endpoint to be terminating", || {
        let slices = format!(
            "endpointslices --selector=kubernetes.io/service-name={}",
            service.name
        );
        let slices = cluster.get(&slices)?.to_string();
        ensure!(!slices.contains(r#""terminating":false"#), "it is not");
        Ok(())
    })?;
    // An agent that serves a later slice has seen that.
    Service::of(cluster, &[&old])?;
    service.gives(&cluster.client, &[&old])?;

    let [successor] = cluster.pods([PodSpec::new("new", AWAY).app("rolled")])?;
    service.gives(&cluster.client, &[&Server::on_port(&successor, old.port)?])
}

fn open_tcp_keeps_a_removed_endpoint_and_new_tcp_never_gets_it(cluster: &Cluster) -> Result<()> {
    let client = &cluster.client;
    let [old, new] = Server::group([&cluster.far, &cluster.near])?;
    let service = Service::of(cluster, &[&old])?;
    let port = Server::free_port();
    let mut open = Vec::new();
    for &to in &service.addresses {
        open.push(client.connect(to)?);
        client.connect_from(port, to, TIMEOUT)?.abort()?;
    }

    service.set_servers(&[&new])?;
    service.gives(client, &[&new])?;
    open.iter()
        .try_for_each(|connection| connection.echo(10_000))?;
    for &to in &service.addresses {
        // Not even from a port that the table still knows.
        assert_eq!(
            client.connect_from(port, to, TIMEOUT)?.greeting.server,
            new.name
        );
    }
    service.set_servers(&[])?;
    service.refuses(client)?;
    Ok(open
        .iter()
        .try_for_each(|connection| connection.echo(10_000))?)
}

fn udp_moves_off_a_removed_endpoint(cluster: &Cluster) -> Result<()> {
    let [old, new] = Server::group([&cluster.far, &cluster.near])?;
    let service = Service::of(cluster, &[&old])?;
    udp_follows_the_backend(
        flows(cluster, &service.addresses)?,
        0,
        &old,
        || service.set_servers(&[&new]).map(|()| &new),
        || service.set_servers(&[]),
    )
}

/// Checks that flows to `old` move to the server that `replace` returns, and are refused after
/// `remove`. Once it has moved, each may lose `losses` answers.
pub fn udp_follows_the_backend<S: Borrow<Server>>(
    mut flows: Vec<Flow>,
    losses: usize,
    old: &Server,
    replace: impl FnOnce() -> Result<S>,
    remove: impl FnOnce() -> Result<()>,
) -> Result<()> {
    for flow in &mut flows {
        assert_eq!(flow.ask(TIMEOUT)?.server, old.name);
    }

    let new = replace()?;
    let new = new.borrow();
    for flow in &mut flows {
        moves_to(flow, new, Duration::from_secs(2))?;
    }
    let at_old = old.datagrams();
    for flow in &mut flows {
        let mut lost = 0;
        for _ in 0..20 {
            match flow.ask(TIMEOUT) {
                Err(error) if error.kind() == ErrorKind::TimedOut && lost < losses => lost += 1,
                answer => assert_eq!(answer?.server, new.name),
            }
        }
    }

    remove()?;
    flows.iter_mut().try_for_each(is_refused)?;
    let at_new = new.datagrams();
    flows.iter_mut().try_for_each(is_refused)?;
    assert_eq!((old.datagrams(), new.datagrams()), (at_old, at_new));
    Ok(())
}

fn udp_stays_while_other_endpoints_come_and_go(cluster: &Cluster) -> Result<()> {
    let [kept, a, b] = Server::group([&cluster.far, &cluster.near, &cluster.client])?;
    let service = Service::of(cluster, &[&kept])?;
    let mut flows = flows(cluster, &service.addresses.repeat(10))?;
    for servers in [&[&kept][..], &[&kept, &a, &b], &[&kept, &b]] {
        service.set_servers(servers)?;
        service.gives(&cluster.client, servers)?;
        for flow in &mut flows {
            assert_eq!(flow.ask(TIMEOUT)?.server, kept.name);
        }
    }
    Ok(())
}
