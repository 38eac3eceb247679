//! Requests to the API server that end in time, and how they fail.

use std::time::Duration;

use seine_model::WriteError;
use tokio::time::timeout;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Someone else changed or created the object first.
    #[error("the object changed meanwhile")]
    Conflict,
    #[error("the API server did not answer within {0:?}")]
    Timeout(Duration),
    #[error("the API server answered {code}: {message:?}")]
    Refused { code: u16, message: String },
    #[error("{0} others are waiting for the API server")]
    Crowded(usize),
    #[error("{0}")]
    Other(WriteError),
}

/// The client has no time limit of its own, and a paused server keeps its connections alive.
pub async fn within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Failure> {
    match timeout(limit, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => Err(Failure::Conflict),
        Ok(Err(kube::Error::Api(status))) => Err(Failure::Refused {
            code: status.code,
            message: status.message,
        }),
        Ok(Err(error)) => Err(Failure::Other(error.into())),
        Err(_) => Err(Failure::Timeout(limit)),
    }
}
