//! Shows that no agent or controller is still waiting for news from the API server.
//!
//! Each watch has a connection of its own. After a cut they come back one by one, over many seconds,
//! as TCP sends again what was lost or finds that the server has gone.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::plan::API_PORT;
use crate::{Error, Host, Lab, Result, process, tools};

struct Connection {
    unacknowledged: u64,
    local: SocketAddr,
    peer: SocketAddr,
    is_seines: bool,
}

impl Connection {
    fn parse(line: &str) -> Option<Self> {
        let address = |text: &str| {
            let address: SocketAddr = text.parse().ok()?;
            Some((address.ip().to_canonical(), address.port()).into())
        };
        let mut columns = line.split_whitespace().skip(2);
        Some(Self {
            unacknowledged: columns.next()?.parse().ok()?,
            local: address(columns.next()?)?,
            peer: address(columns.next()?)?,
            is_seines: columns.next().is_some_and(|it| it.contains("\"seine\"")),
        })
    }
}

/// Those that are open or being opened, and have the API server's port at this end.
fn connections(lab: &Lab, host: Host, end: &str) -> Result<Vec<Connection>> {
    let arguments = format!("-HOtnp state established state syn-sent {end} = :{API_PORT}");
    let list = || process::run(tools::command("ss")?.args(arguments.split(' ')), "");
    let listed = lab.namespace(host)?.run(list)??;
    let parse =
        |line| Connection::parse(line).ok_or_else(|| Error::Failed(format!("ss printed {line:?}")));
    listed.lines().map(parse).collect()
}

/// Fails until the API server has each of their connections, with nothing on its way.
pub fn require_current(lab: &Lab) -> Result<()> {
    let served = connections(lab, Host::ControlPlane, "sport")?.into_iter();
    let served = BTreeMap::from_iter(served.map(|it| (it.peer, it.unacknowledged)));
    for node in lab.nodes() {
        let is_behind = |it: &Connection| it.is_seines && served.get(&it.local) != Some(&0);
        if connections(lab, node.into(), "dport")?
            .iter()
            .any(is_behind)
        {
            return Err(Error::Failed(format!(
                "a connection from {node} to the API server is dead or behind"
            )));
        }
    }
    Ok(())
}
