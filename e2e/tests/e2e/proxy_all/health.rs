//! What a load balancer's health checks are told.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::{Dual, Reference};
use seine_e2e::{
    AWAY, Cluster, Endpoint, Exposed, HOME, Server, Stack, Suite, TIMEOUT, eventually, repeating,
    with_port,
};
use seine_lab::Node;
use serde_json::{Value, json};
use socket2::Type;

use super::terminating::terminating;

const PROXY_PORT: u16 = 10256;

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Reference],
        a_health_check_node_port_counts_ready_local_endpoints,
    );
    suite
        .alone(&[Dual], a_restarting_agent_never_reports_a_failure)
        .extended();
    suite.alone(&[Dual], port_10256_turns_away_from_a_node_being_deleted);
    suite.alone(
        &[Reference],
        port_10256_turns_away_from_a_node_being_deleted,
    );
}

#[derive(Debug)]
struct Page {
    status: u16,
    /// By their names in lower case.
    headers: BTreeMap<String, String>,
    body: Value,
}

fn get(from: &Stack, to: SocketAddr, path: &str) -> Result<Page> {
    let mut socket = from.socket(to, Type::STREAM, None)?;
    let connected = socket.connect_timeout(&to.into(), TIMEOUT);
    connected.with_context(|| format!("connect to {to}"))?;
    write!(socket, "GET {path} HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer)?;
    let (head, body) = answer.split_once("\r\n\r\n").context("not HTTP")?;
    let headers = head.lines().filter_map(|line| line.split_once(": "));
    let page = Page {
        status: head.split(' ').nth(1).context("no status")?.parse()?,
        headers: BTreeMap::from_iter(
            headers.map(|(name, text)| (name.to_lowercase(), text.into())),
        ),
        body: serde_json::from_str(body).with_context(|| format!("{to} said {answer:?}"))?,
    };
    let is_json = page.header("content-type") == "application/json";
    let is_final = page.header("x-content-type-options") == "nosniff";
    ensure!(is_json && is_final, "{page:?}");
    Ok(page)
}

impl Page {
    fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

fn a_health_check_node_port_counts_ready_local_endpoints(cluster: &Cluster) -> Result<()> {
    let [near, second, far] = Server::group([&cluster.near, &cluster.client, &cluster.far])?;
    let service = Exposed::load_balancer(cluster, json!({"externalTrafficPolicy": "Local"}))?;
    let port = service.health_port.context("no healthCheckNodePort")?;
    let counts = |node: Node, count: u8| {
        let body = json!({
            "service": {"namespace": "default", "name": service.name},
            "localEndpoints": count,
            "serviceProxyHealthy": true,
        });
        let status = if count > 0 { 200 } else { 503 };
        for to in with_port(&cluster.lab.addresses(node)?, port) {
            eventually(&format!("{to} to count {count}"), || {
                for path in ["/", "/healthz"] {
                    let page = get(&cluster.outside, to, path)?;
                    let weight = page.header("x-load-balancing-endpoint-weight");
                    let right = (page.status, &page.body) == (status, &body);
                    ensure!(right && weight == count.to_string(), "{page:?}");
                }
                Ok(())
            })?;
        }
        anyhow::Ok(())
    };
    counts(HOME, 0)?;
    service.set_servers(&[&near, &second])?;
    counts(HOME, 2)?;
    counts(AWAY, 0)?;
    // A terminating endpoint still serves, but the load balancer is to move away.
    service.set_endpoints(&[terminating(&near, true), Endpoint::ready(&far)])?;
    counts(HOME, 0)?;
    counts(AWAY, 1)?;

    service.patch(json!({"spec": {"externalTrafficPolicy": "Cluster"}}))?;
    health_port_closes(cluster, &with_port(&cluster.lab.addresses(HOME)?, port))
}

fn is_refusal(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    kind == Some(ErrorKind::ConnectionRefused)
}

pub fn health_port_closes(cluster: &Cluster, addresses: &[SocketAddr]) -> Result<()> {
    addresses.iter().try_for_each(|&to| {
        eventually(&format!("{to} to close"), || {
            let result = get(&cluster.outside, to, "/healthz");
            ensure!(result.as_ref().is_err_and(is_refusal), "{result:?}");
            Ok(())
        })
    })
}

pub fn health_port_answers(cluster: &Cluster, addresses: &[SocketAddr], status: u16) -> Result<()> {
    addresses.iter().try_for_each(|&to| {
        eventually(&format!("{to} to answer {status}"), || {
            let page = get(&cluster.outside, to, "/healthz")?;
            ensure!(page.status == status, "{page:?}");
            Ok(())
        })
    })
}

/// Its ports are closed for a moment, but it does not answer before it knows.
fn a_restarting_agent_never_reports_a_failure(cluster: &Cluster) -> Result<()> {
    let server = Server::start(&cluster.near)?;
    let service = Exposed::load_balancer(cluster, json!({"externalTrafficPolicy": "Local"}))?;
    service.set_servers(&[&server])?;
    let port = service.health_port.context("no healthCheckNodePort")?;
    let home = cluster.lab.addresses(HOME)?;
    let addresses = [with_port(&home, port), with_port(&home, PROXY_PORT)].concat();
    health_port_answers(cluster, &addresses, 200)?;
    let check = || {
        let pages = addresses.iter();
        for page in pages.flat_map(|&to| get(&cluster.outside, to, "/healthz")) {
            ensure!(page.status == 200, "{page:?}");
        }
        Ok(())
    };
    repeating(check, || {
        cluster.agent(HOME).restart()?;
        health_port_answers(cluster, &addresses, 200)
    })
}

/// Waits until port 10256 of `node` says that the proxy is healthy, and whether the Node is eligible.
pub fn proxy_reports(cluster: &Cluster, node: Node, eligible: bool) -> Result<()> {
    let healthz = if eligible { 200 } else { 503 };
    for to in with_port(&cluster.lab.addresses(node)?, PROXY_PORT) {
        eventually(&format!("{to} to answer {healthz}"), || {
            for (path, status, eligible) in [
                ("/healthz", healthz, json!(eligible)),
                ("/livez", 200, Value::Null),
            ] {
                let page = get(&cluster.outside, to, path)?;
                let body = &page.body;
                ensure!(
                    page.status == status
                        && body["nodeEligible"] == eligible
                        && body["healthy"] == true
                        && body["lastUpdated"].is_string()
                        && body["currentTime"].is_string(),
                    "{path}: {page:?}"
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn port_10256_turns_away_from_a_node_being_deleted(cluster: &Cluster) -> Result<()> {
    let taint = |taints| {
        cluster.patch(
            &format!("node/{AWAY}"),
            &json!({"spec": {"taints": taints}}),
        )
    };
    proxy_reports(cluster, AWAY, true)?;
    taint(json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]))?;
    proxy_reports(cluster, AWAY, false)?;
    proxy_reports(cluster, HOME, true)?;
    taint(Value::Null)?;
    proxy_reports(cluster, AWAY, true)
}
