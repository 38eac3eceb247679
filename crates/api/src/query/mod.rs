//! What the `seine` command asks an agent or a controller, on a unix socket in that program's Pod.
//!
//! A request is a line of JSON. The answer is a [`Line`] for each item, and then one that ends it.
//! The command may be of another release than the program, so a field that is added needs a default.

mod items;
mod log_level;
mod names;
pub mod server;
mod status;

use std::io;

use futures::Stream;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

pub use self::items::*;
pub use self::log_level::{LogControl, LogLevel};
pub use self::names::{ActionName, DirectionName, KindName, Name, PolicyRef, Scope};
pub use self::status::*;

pub const AGENT_SOCKET: &str = "/run/seine/agent.sock";
pub const CONTROLLER_SOCKET: &str = "/run/seine/controller.sock";

/// Each says what its answer's items are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "camelCase")]
pub enum Request {
    /// One string.
    Version,
    /// One [`LogLevel`], which is the new one if it was set.
    LogLevel { set: Option<LogLevel> },
    /// [`FeatureGate`].
    FeatureGates,
    /// One [`AgentStatus`] or [`ControllerStatus`].
    Status,
    /// [`File`].
    Files,
    /// [`Lag`], from the controller that leads.
    Lags,
    /// [`NetworkPolicy`]. This and the rest are for agents.
    NetworkPolicies { pod: Option<Name> },
    /// [`Group`], of Pods.
    AppliedToGroups,
    /// [`Group`], of peers.
    AddressGroups,
    /// [`PodInterface`].
    PodInterfaces,
    /// [`ServicePort`].
    Services { scope: Scope },
    /// [`EgressIp`].
    EgressIps,
    /// [`Member`].
    Members,
    /// [`Connection`], with an end at one of those Pods.
    Connections { scope: Scope },
    /// [`FlowLine`].
    Flows { of: Option<FlowsOf> },
    /// [`Watched`], until the caller leaves.
    Watch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FlowsOf {
    Pod(Name),
    Service(Name),
    Policy(PolicyRef),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Line<T> {
    Item(T),
    End,
    Error(String),
}

#[derive(Debug, thiserror::Error)]
pub enum AnswerError {
    #[error("{0}")]
    Refused(String),
    #[error("its answer broke off")]
    BrokeOff,
    #[error("its answer broke off: {0}")]
    Read(io::Error),
    #[error("its answer is unreadable, so compare the releases in `seine version`: {0}")]
    Unreadable(serde_json::Error),
}

/// A whole answer of one item, or of an error.
pub fn short_answer(result: Result<impl Serialize, String>) -> serde_json::Result<String> {
    let lines = match result {
        Ok(item) => vec![Line::Item(item), Line::End],
        Err(reason) => vec![Line::Error(reason)],
    };
    let lines = lines.iter().map(|it| Ok(serde_json::to_string(it)? + "\n"));
    lines.collect()
}

/// The items of an answer. An error is the last.
pub fn answer<T: DeserializeOwned>(
    from: impl AsyncRead + Unpin,
) -> impl Stream<Item = Result<T, AnswerError>> {
    futures::stream::try_unfold(BufReader::new(from).lines(), async |mut lines| {
        let line = lines.next_line().await.map_err(AnswerError::Read)?;
        let line = serde_json::from_str(&line.ok_or(AnswerError::BrokeOff)?);
        match line.map_err(AnswerError::Unreadable)? {
            Line::Item(item) => Ok(Some((item, lines))),
            Line::End => Ok(None),
            Line::Error(reason) => Err(AnswerError::Refused(reason)),
        }
    })
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt};

    use super::*;

    fn read(text: &str) -> Vec<Result<u8, String>> {
        let items = answer(text.as_bytes()).map(|it| it.map_err(|it| it.to_string()));
        items.collect().now_or_never().unwrap()
    }

    #[test]
    fn an_answer_that_is_cut_short_never_passes_for_a_whole_one() {
        assert_eq!(read("{\"item\":1}\n\"end\"\n"), [Ok(1)]);
        let cut = [Ok(1), Err("its answer broke off".to_owned())];
        assert_eq!(read("{\"item\":1}\n"), cut);
        assert_eq!(read("{\"error\":\"no\"}\n"), [Err("no".to_owned())]);
        assert!(read("{\"item\":1")[0].is_err());
    }
}
