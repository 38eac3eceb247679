//! ClientIP session affinity, at both ends of its range.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::{Dual, Ipv6};
use seine_e2e::{Cluster, HOME, Protocol, Server, Service, Stack, Suite, eventually};
use serde_json::{Value, json};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6],
        a_client_keeps_its_endpoint_for_a_day_unless_that_is_removed,
    );
    suite.shared(
        &[Dual],
        a_second_of_affinity_holds_while_in_use_and_then_lapses,
    );
    suite.alone(&[Dual], affinity_survives_a_restart_of_the_agent);
}

pub fn for_seconds(seconds: u32) -> Value {
    json!({"spec": {
        "sessionAffinity": "ClientIP",
        "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": seconds}},
    }})
}

/// Waits until each frontend gives the client one server only, and returns those.
pub fn sticks(client: &Stack, service: &Service) -> Result<Vec<String>> {
    let one = |(protocol, to)| {
        eventually(&format!("{protocol:?} to {to} to keep one server"), || {
            let mut servers = client.sample(protocol, to)?;
            ensure!(servers.len() == 1, "{servers:?} answered");
            servers.pop_first().context("none answered")
        })
    };
    service.frontends().map(one).collect()
}

/// A Service with affinity and three servers, all of which the client's Node knows of.
fn sticky(cluster: &Cluster, seconds: u32) -> Result<(Service<'_>, [Server; 3])> {
    let servers = Server::group([&cluster.client, &cluster.near, &cluster.far])?;
    let service = Service::of(cluster, &servers.each_ref())?;
    service.patch(for_seconds(seconds))?;
    Ok((service, servers))
}

fn a_client_keeps_its_endpoint_for_a_day_unless_that_is_removed(cluster: &Cluster) -> Result<()> {
    let client = &cluster.client;
    let (service, servers) = sticky(cluster, 86_400)?;
    let first = sticks(client, &service)?;

    let others: Vec<_> = servers
        .iter()
        .filter(|server| server.name != first[0])
        .collect();
    service.set_servers(&others)?;
    // An agent that serves a later slice has seen that one.
    Service::of(cluster, &others)?;
    let second = sticks(client, &service)?;
    for (before, after) in first.iter().zip(&second) {
        assert_eq!(
            before == after,
            *before != first[0],
            "{first:?}, then {second:?}"
        );
    }

    // The endpoint's return takes no client back.
    service.set_servers(&servers.each_ref())?;
    Service::of(cluster, &others)?;
    assert_eq!(sticks(client, &service)?, second);
    Ok(())
}

fn a_second_of_affinity_holds_while_in_use_and_then_lapses(cluster: &Cluster) -> Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    let client = &cluster.client;
    let (service, _servers) = sticky(cluster, 1)?;
    sticks(client, &service)?;
    let ask = || -> Result<Vec<_>> {
        let addresses = service.addresses.iter();
        addresses
            .map(|&to| Ok(client.greet(Protocol::Tcp, to)?.server))
            .collect()
    };

    // Each connection starts the second anew. Only a stall of this test may let it run out.
    let mut last = (Instant::now(), ask()?);
    for _ in 0..10 {
        thread::sleep(SECOND / 4);
        let next = (Instant::now(), ask()?);
        assert!(
            next.1 == last.1 || last.0.elapsed() >= SECOND,
            "{last:?}, then {next:?}"
        );
        last = next;
    }

    let mut seen: Vec<_> = last
        .1
        .into_iter()
        .map(|name| BTreeSet::from([name]))
        .collect();
    eventually("another endpoint after a pause", || {
        thread::sleep(2 * SECOND);
        for (names, name) in seen.iter_mut().zip(ask()?) {
            names.insert(name);
        }
        ensure!(
            seen.iter().all(|names| names.len() > 1),
            "only {seen:?} answered"
        );
        Ok(())
    })
}

fn affinity_survives_a_restart_of_the_agent(cluster: &Cluster) -> Result<()> {
    let (service, _servers) = sticky(cluster, 86_400)?;
    let choices = || {
        anyhow::Ok([
            sticks(&cluster.client, &service)?,
            sticks(&cluster.near, &service)?,
        ])
    };
    let before = choices()?;
    cluster.agent(HOME).restart()?;
    assert_eq!(choices()?, before);
    Ok(())
}
