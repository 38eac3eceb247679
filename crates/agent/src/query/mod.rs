//! What an operator's command asks the agent on its Node: one line of JSON each way, on a unix
//! socket that only root may use. Both sides are the same program, so the messages have no version.

pub(crate) mod server;

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use seine_model::policy::{Action, Direction, PolicyKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const SOCKET: &str = "/run/seine/agent.sock";

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
#[serde(tag = "get", rename_all = "camelCase")]
enum Request {
    NetworkPolicies,
}

/// A policy that applies to a Pod of this Node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkPolicy {
    #[serde(with = "KindName")]
    pub kind: PolicyKind,
    pub namespace: Option<String>,
    pub name: String,
    pub generation: i64,
    /// Ingress and then egress, each in the order in which they are tried.
    pub rules: Vec<PolicyRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyRule {
    #[serde(with = "DirectionName")]
    pub direction: Direction,
    /// `None` in a Kubernetes policy.
    pub name: Option<String>,
    /// Whether it is the Drop of all else that a Kubernetes policy implies.
    pub isolation: bool,
    #[serde(with = "ActionName")]
    pub action: Action,
    pub connections: u64,
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "PolicyKind")]
enum KindName {
    #[serde(rename = "K8sNetworkPolicy")]
    Kubernetes,
    #[serde(rename = "AntreaNetworkPolicy")]
    Namespaced,
    #[serde(rename = "AntreaClusterNetworkPolicy")]
    Cluster,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Direction")]
enum DirectionName {
    Ingress,
    Egress,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Action")]
enum ActionName {
    Drop,
    Reject,
    Pass,
    Allow,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the agent at {}; run this as root in a seine-agent Pod", path.display())]
    Connect { path: PathBuf, source: io::Error },
    #[error("the agent gave no readable answer")]
    Exchange(#[source] io::Error),
    #[error("the agent cannot answer: {0}")]
    Refused(String),
}

pub fn network_policies(socket: &Path) -> Result<Vec<NetworkPolicy>, Error> {
    ask(socket, &Request::NetworkPolicies)
}

fn ask<T: DeserializeOwned>(socket: &Path, request: &Request) -> Result<T, Error> {
    let mut stream = UnixStream::connect(socket).map_err(|source| Error::Connect {
        path: socket.to_owned(),
        source,
    })?;
    let exchange = || -> io::Result<Result<T, String>> {
        stream.set_read_timeout(Some(TIMEOUT))?;
        writeln!(stream, "{}", serde_json::to_string(request)?)?;
        Ok(serde_json::from_reader(BufReader::new(stream))?)
    };
    exchange().map_err(Error::Exchange)?.map_err(Error::Refused)
}
