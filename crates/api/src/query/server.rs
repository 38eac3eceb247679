//! An agent's or a controller's end of the query socket.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use nix::unistd::geteuid;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::{Line, LogControl, Request};

/// Served at once. Others wait in the socket's backlog.
const MAX_CALLS: usize = 32;
const REQUEST_BYTES: u64 = 4096;
/// For a caller to send its request, and to take each part of the answer.
const PATIENCE: Duration = Duration::from_secs(30);

/// Why an answer ends early.
#[derive(Debug)]
pub enum Refusal {
    Because(String),
    CallerLeft,
}

impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self::Because(reason)
    }
}

pub struct Reply(BufWriter<OwnedWriteHalf>);

impl Reply {
    /// It may stay in a buffer until the next [`Self::flush`], or the answer's end.
    pub async fn send(&mut self, item: impl Serialize) -> Result<(), Refusal> {
        self.write(Line::Item(item)).await
    }

    pub async fn send_all(
        &mut self,
        items: impl IntoIterator<Item: Serialize>,
    ) -> Result<(), Refusal> {
        for item in items {
            self.send(item).await?;
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<(), Refusal> {
        taken(self.0.flush()).await
    }

    async fn write(&mut self, line: Line<impl Serialize>) -> Result<(), Refusal> {
        let mut line = serde_json::to_vec(&line).map_err(|error| error.to_string())?;
        line.push(b'\n');
        taken(self.0.write_all(&line)).await
    }
}

async fn taken(write: impl Future<Output = io::Result<()>>) -> Result<(), Refusal> {
    let written = timeout(PATIENCE, write).await;
    written.ok().and_then(Result::ok).ok_or(Refusal::CallerLeft)
}

/// Replaces whatever is at `path`.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    // If that fails for any reason but its absence, so does the next step.
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Answers for the version and the log level itself, and leaves the rest to `answer`. Only root
/// and this process's own user are served.
pub async fn serve(
    listener: &UnixListener,
    log: &LogControl,
    answer: impl AsyncFn(Request, &mut Reply) -> Result<(), Refusal>,
) -> Infallible {
    let mut calls = FuturesUnordered::new();
    loop {
        tokio::select! {
            // A caller that is slow or leaves is not this program's failure.
            Some(_) = calls.next() => {}
            accepted = listener.accept(), if calls.len() < MAX_CALLS => match accepted {
                Ok((stream, _)) => calls.push(call(stream, log, &answer)),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a query");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

async fn call(
    stream: UnixStream,
    log: &LogControl,
    answer: &impl AsyncFn(Request, &mut Reply) -> Result<(), Refusal>,
) -> io::Result<()> {
    // The socket's mode says the same, but is set only after it begins to listen.
    let user = stream.peer_cred()?.uid();
    if user != 0 && user != geteuid().as_raw() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let (reader, writer) = stream.into_split();
    let (mut reader, mut line) = (BufReader::new(reader.take(REQUEST_BYTES)), Vec::new());
    timeout(PATIENCE, reader.read_until(b'\n', &mut line)).await??;

    let mut reply = Reply(BufWriter::new(writer));
    let version = env!("CARGO_PKG_VERSION");
    let answered = async {
        match serde_json::from_slice(&line) {
            Ok(Request::Version) => reply.send(version).await,
            Ok(Request::LogLevel { set }) => reply.send((log.0)(set)).await,
            Ok(request) => answer(request, &mut reply).await,
            Err(error) => {
                Err(format!("release {version} does not know the request: {error}").into())
            }
        }
    };
    let last = tokio::select! {
        biased;
        answered = answered => match answered {
            Ok(()) => Line::<()>::End,
            Err(Refusal::Because(reason)) => Line::Error(reason),
            Err(Refusal::CallerLeft) => return Ok(()),
        },
        // A caller sends nothing more, so this is its leaving.
        _ = reader.read_u8() => return Ok(()),
    };
    if reply.write(last).await.is_ok() {
        let _ = reply.flush().await;
    }
    Ok(())
}
