//! Shows with a packet whether a policy is in force.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};

use crate::error::Context;
use crate::workload::Pod;
use crate::{Error, Result};

/// Shorter than the kernel waits to repeat a SYN.
pub const FIRST_TRY: Duration = Duration::from_millis(900);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Accepted,
    Rejected,
    Dropped,
}

/// Dials once, to a port that listens, so that only a policy can refuse.
pub fn expect(expected: Outcome, client: &Pod, server: &Pod, port: u16) -> Result<()> {
    let timeout = match expected {
        Outcome::Dropped => Duration::from_millis(100),
        Outcome::Accepted | Outcome::Rejected => FIRST_TRY,
    };
    let address = SocketAddr::new(server.addresses[0], port);
    let _listener = server
        .network
        .run(|| TcpListener::bind(address))?
        .could_not("listen")?;
    let outcome = match client
        .network
        .run(|| TcpStream::connect_timeout(&address, timeout))?
    {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Outcome::Rejected,
        Err(error) if error.kind() == ErrorKind::TimedOut => Outcome::Dropped,
        result => result
            .map(|_| Outcome::Accepted)
            .could_not(format_args!("reach {address}"))?,
    };
    if outcome == expected {
        return Ok(());
    }
    Err(Error::Failed(format!(
        "a connection from {} to {address} was {outcome:?}, and its policy says {expected:?}",
        client.name
    )))
}

/// Isolates the selected Pods both ways, but for `port` within their namespace.
pub fn policy_allowing(port: u16, selector: Value) -> Value {
    let (pods, ports) = (json!([{"podSelector": {}}]), json!([{"port": port}]));
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "measured"},
        "spec": {
            "podSelector": selector,
            "ingress": [{"from": pods, "ports": ports}],
            "egress": [{"to": pods, "ports": ports}],
        },
    })
}
