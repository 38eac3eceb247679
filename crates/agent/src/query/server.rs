//! The agent's end of the query socket.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use nix::unistd::geteuid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::{Request, TIMEOUT};
use crate::{Error, policy};

/// Served at once. Others wait in the socket's backlog.
const MAX_CALLS: usize = 8;
const REQUEST_BYTES: u64 = 4096;

/// Only for the agent that holds the CNI socket, since it replaces whatever is at `path`.
pub fn listen(path: &Path) -> Result<UnixListener, Error> {
    let open = || {
        // If that fails for any reason but its absence, so does the next step.
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(listener)
    };
    open().map_err(|source| Error::QuerySocket {
        path: path.to_owned(),
        source,
    })
}

pub async fn serve(listener: UnixListener, policy: &policy::Feature) -> Infallible {
    let mut calls = FuturesUnordered::new();
    loop {
        tokio::select! {
            // A caller that is slow or leaves is not the agent's failure.
            Some(_) = calls.next() => {}
            accepted = listener.accept(), if calls.len() < MAX_CALLS => match accepted {
                Ok((stream, _)) => calls.push(timeout(TIMEOUT, answer(stream, policy))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a query");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

async fn answer(mut stream: UnixStream, policy: &policy::Feature) -> io::Result<()> {
    // The socket's mode says the same, but is set only after it begins to listen.
    let user = stream.peer_cred()?.uid();
    if user != 0 && user != geteuid().as_raw() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut stream).take(REQUEST_BYTES));
    reader.read_until(b'\n', &mut line).await?;
    let reply = match serde_json::from_slice(&line) {
        Ok(Request::NetworkPolicies) => policy.list().await,
        Err(error) => Err(format!("it does not know the request: {error}")),
    };
    let mut reply = serde_json::to_vec(&reply)?;
    reply.push(b'\n');
    stream.write_all(&reply).await
}
