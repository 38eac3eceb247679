//! Gives each agent its Node's view, and takes its reports.
//!
//! A [`Hub`] owns the index, on a thread of its own, and all else reaches it through a [`Handle`].
//! It needs no API server: whoever holds a handle tells it about the cluster.

mod followers;
mod handle;
mod hub;
mod stream;
mod token;

use seine_model::WriteError;
use seine_policy::Name;
use tonic::{Code, Status};

pub use self::handle::{Handle, Update};
pub use self::hub::Hub;
pub use self::stream::Streams;
pub(crate) use self::token::TokenReviewer;

pub trait Authenticator: Send + Sync + 'static {
    /// The one Node that the bearer of `token` may follow.
    fn node_of(&self, token: &str) -> impl Future<Output = Result<Name, Refusal>> + Send;
}

/// Why a stream is refused or ended. The client is told this, so it names nothing in the cluster.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the request has no bearer token")]
    NoToken,
    #[error("the token is invalid, expired or not meant for the controller")]
    BadToken,
    #[error("the token is not that of the agent's ServiceAccount")]
    OtherAccount,
    #[error("the token is not bound to a Pod on a Node")]
    Unbound,
    #[error("the token belongs to another Node")]
    OtherNode,
    #[error("the API server cannot check the token now")]
    Unchecked(WriteError),
    #[error("this replica is not the leader, or is not in sync yet")]
    NotServing,
    #[error("another stream for this Node has opened")]
    Replaced,
    #[error("this Node's object was deleted")]
    NodeDeleted,
    #[error("a stream must have one Hello, at its start")]
    MisplacedHello,
    #[error("{0}")]
    Malformed(String),
    #[error("the agent has attached more Pods than a Node can have")]
    TooManyPods,
    #[error("the agent closed the stream, or stopped answering")]
    Ended,
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        use Refusal::*;
        let code = match refusal {
            NoToken | BadToken => Code::Unauthenticated,
            OtherAccount | Unbound | OtherNode => Code::PermissionDenied,
            Unchecked(_) | NotServing => Code::Unavailable,
            Replaced | NodeDeleted | Ended => Code::Aborted,
            MisplacedHello | Malformed(_) => Code::InvalidArgument,
            TooManyPods => Code::ResourceExhausted,
        };
        Self::new(code, refusal.to_string())
    }
}
