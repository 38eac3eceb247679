//! What a server says of itself.

use std::fmt;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::{Request, StatusCode, Uri};
use kube::client::Body;
use seine_model::WriteError;
use tokio::time::timeout;
use tower::{BoxError, ServiceExt};

use crate::transport::Transport;

pub enum Health {
    Ready,
    /// It is starting or shutting down, has lost etcd, or will not tell. It may still serve.
    Unready(StatusCode),
    Unreachable(WriteError),
    Silent(Duration),
}

impl Health {
    pub async fn of(transport: &Transport, server: &Uri, limit: Duration) -> Self {
        match timeout(limit, readyz(transport, server)).await {
            Ok(Ok(StatusCode::OK)) => Self::Ready,
            Ok(Ok(status)) => Self::Unready(status),
            Ok(Err(error)) => Self::Unreachable(WriteError::from(&*error)),
            Err(_) => Self::Silent(limit),
        }
    }

    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Ready)
    }

    /// Equals are not worth a move: all servers are unready together when etcd is down.
    pub fn is_better_than(&self, other: &Self) -> bool {
        self.rank() > other.rank()
    }

    fn rank(&self) -> u8 {
        match self {
            Self::Ready => 2,
            Self::Unready(_) => 1,
            Self::Unreachable(_) | Self::Silent(_) => 0,
        }
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready => f.write_str("ready"),
            Self::Unready(status) => write!(f, "/readyz answered {}", status.as_u16()),
            Self::Unreachable(error) => error.fmt(f),
            Self::Silent(time) => write!(f, "no answer in {time:.1?}"),
        }
    }
}

async fn readyz(transport: &Transport, server: &Uri) -> Result<StatusCode, BoxError> {
    let request = Request::get("/readyz").body(Body::empty())?;
    let (head, mut body) = transport.to(server).oneshot(request).await?.into_parts();
    // A connection is used again only once its answer has been read.
    while body.frame().await.transpose()?.is_some() {}
    Ok(head.status)
}
