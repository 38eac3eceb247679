//! Pods whose first act is to open connections.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use seine_e2e::{PodSpec, Server, Stack, eventually};
use serde_json::json;

/// Dials every address of `servers` at once. What connects stays open, and the rest keeps trying.
pub fn dialling(pod: PodSpec, servers: &[&Server]) -> PodSpec {
    pod.container(script(servers, "sleep 3600"))
}

/// The same, but it ends once all have connected.
pub fn dialling_briefly(pod: PodSpec, servers: &[&Server]) -> PodSpec {
    pod.container(script(servers, "true"))
}

fn script(servers: &[&Server], then: &str) -> serde_json::Value {
    let dial = |to: &SocketAddr| format!("nc {} {} -e {then} & ", to.ip(), to.port());
    let addresses = servers.iter().flat_map(|server| &server.addresses);
    json!({"command": ["sh", "-c", String::from_iter(addresses.map(dial)) + "wait"]})
}

/// Waits until the Pod has a connection to each address of `server`, and returns what `ss` says.
pub fn connections(pod: &Stack, server: &Server) -> Result<String> {
    let list = format!("ss -HOtin state established dport = :{}", server.port);
    eventually(&format!("{} to reach {}", pod.name, server.name), || {
        let open = pod.run(&list)?;
        ensure!(
            open.lines().count() == server.addresses.len(),
            "it has {open:?}"
        );
        Ok(open)
    })
}

/// Waits until the Pod has sent a SYN to each address of `servers`.
pub fn has_dialled(pod: &Stack, servers: &[&Server]) -> Result<()> {
    let all: usize = servers.iter().map(|server| server.addresses.len()).sum();
    eventually(&format!("{} to dial", pod.name), || {
        let dialled = pod.counter("TcpActiveOpens")?;
        ensure!(dialled >= all as u64, "it has dialled {dialled} times");
        Ok(())
    })
}
