//! Shows with a packet whether a policy is in force.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use crate::error::Context;
use crate::workload::Pod;
use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Accepted,
    Rejected,
}

/// Dials once, to a port that listens, so that only a policy can refuse.
pub fn expect(expected: Outcome, client: &Pod, server: &Pod, port: u16) -> Result<()> {
    let address = SocketAddr::new(server.addresses[0], port);
    let _listener = server
        .network
        .run(|| TcpListener::bind(address))?
        .could_not("listen")?;
    let outcome = match client
        .network
        .run(|| TcpStream::connect_timeout(&address, TIMEOUT))?
    {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Outcome::Rejected,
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
