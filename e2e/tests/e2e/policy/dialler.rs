//! Pods whose first act is to open connections.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use seine_e2e::{PodSpec, Server, Stack, eventually};
use serde_json::{Value, json};

/// Dials every address of `servers` at once. What connects stays open, and the rest keeps trying.
pub fn dialling(pod: PodSpec, servers: &[&Server]) -> PodSpec {
    pod.container(script(servers, "sleep 3600"))
}

/// The same, but it ends once all have connected.
pub fn dialling_briefly(pod: PodSpec, servers: &[&Server]) -> PodSpec {
    pod.container(script(servers, "true"))
}

fn script(servers: &[&Server], then: &str) -> Value {
    let dial = |to: &SocketAddr| format!("nc {} {} -e {then} & ", to.ip(), to.port());
    let addresses = servers.iter().flat_map(|server| &server.addresses);
    json!({"command": ["sh", "-c", String::from_iter(addresses.map(dial)) + "wait"]})
}

/// Waits until the Pod has a connection to each address of `server`. Says whether any resent its SYN.
pub fn connects(pod: &Stack, server: &Server) -> Result<bool> {
    eventually(&format!("{} to reach {}", pod.name, server.name), || {
        let (open, mut resent) = (pod.run("ss -HOtin state established")?, false);
        for to in &server.addresses {
            let line = open.lines().find(|line| line.contains(&format!(" {to} ")));
            resent |= line
                .with_context(|| format!("it has {open}"))?
                .contains(" retrans:");
        }
        Ok(resent)
    })
}

pub fn connects_at_first_try(pod: &Stack, server: &Server) -> Result<()> {
    let resent = connects(pod, server)?;
    ensure!(!resent, "{} resent a SYN to {}", pod.name, server.name);
    Ok(())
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
