//! The addresses by which the host hands traffic to the datapath are no way into a Service.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use seine_e2e::Expected::Silence;
use seine_e2e::Setup::Dual;
use seine_e2e::{Cluster, Expected, Exposed, HOME, Server, Service, Stack, Suite, Survey};
use seine_model::Alias;
use seine_model::wiring::{TURNAROUND_V4, TURNAROUND_V6};
use serde_json::json;

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual], nobody_reaches_a_service_by_its_alias);
}

/// What the Node's conntrack made of the connections to `frontend`.
fn alias_of(node: &Stack, protocol: &str, frontend: SocketAddr) -> Result<SocketAddr> {
    let family = if frontend.is_ipv4() { "ipv4" } else { "ipv6" };
    let entries = node.run(&format!(
        "conntrack --dump --dst-nat --family {family} --proto {protocol} --orig-dst {}",
        frontend.ip()
    ))?;
    // The reply's fields come last.
    let last = |key| {
        let mut words = entries.split_whitespace().rev();
        let value = words.find_map(|word| word.strip_prefix(key));
        value.with_context(|| format!("no entry for {frontend}"))
    };
    let alias = SocketAddr::new(last("src=")?.parse()?, last("sport=")?.parse()?);
    ensure!(Alias::at(alias).is_some(), "{frontend} led to {alias}");
    Ok(alias)
}

fn misuses(node: &Stack) -> Result<usize> {
    let counter = node.run("nft list counter inet seine internal_address_misused")?;
    let mut words = counter
        .split_whitespace()
        .skip_while(|word| *word != "packets");
    Ok(words.nth(1).context("no count")?.parse()?)
}

fn nobody_reaches_a_service_by_its_alias(cluster: &Cluster) -> Result<()> {
    let (home, outside) = (cluster.node(HOME)?, &cluster.outside);
    let server = Server::start(&cluster.near)?;
    let service = Exposed::load_balancer(cluster, json!({}))?;
    service.set_servers(&[&server])?;
    outside.gets(&service.balancer, &[&server])?;

    let mut hidden: Vec<SocketAddr> = vec![
        (TURNAROUND_V4, server.port).into(),
        (TURNAROUND_V6, server.port).into(),
    ];
    for &frontend in &service.balancer {
        for protocol in ["tcp", "udp"] {
            hidden.push(alias_of(&home, protocol, frontend)?);
        }
    }
    for &to in &hidden {
        let via = home.address_for(to);
        outside.run(&format!("ip route replace {} via {via}", to.ip()))?;
    }
    // The API server refuses a link-local endpoint, so this can be tried in IPv6 only.
    let (indirect, alias) = (
        Service::create(cluster, json!({}))?,
        hidden[hidden.len() - 1],
    );
    let entry = json!({"addresses": [alias.ip()]});
    cluster.apply(&[indirect.slice(0, alias.ip(), alias.port(), vec![entry])])?;

    let mut survey = Survey::of(&[&server]);
    for client in [outside, &home, &cluster.client] {
        survey.row(
            "frontend",
            client,
            &service.balancer,
            Expected::answer(&server),
        );
        for &to in &hidden {
            survey.row("hidden", client, &[to], Silence);
        }
    }
    for client in [&home, &cluster.client] {
        survey.row("as an endpoint", client, &indirect.addresses[1..], Silence);
    }
    let before = misuses(&home)?;
    survey.becomes()?;
    // Three clients over two protocols.
    let (counted, least) = (misuses(&home)? - before, 6 * hidden.len());
    ensure!(counted >= least, "{counted} of {least} drops were counted");
    Ok(())
}
