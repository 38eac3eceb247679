//! JSON-RPC 1.0, which the control sockets and the database speak.

use std::io::{self, BufReader, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use serde::Deserialize;
use serde_json::{Value, json};
use socket2::{Domain, SockAddr, Socket, Type};

use super::tool::PATIENCE;
use super::{Daemon, Error};

/// A connection to one process. It never moves on to that one's successor.
pub struct Control {
    daemon: Daemon,
    socket: PathBuf,
    stream: BufReader<UnixStream>,
    calls: u64,
}

#[derive(Deserialize)]
struct Reply {
    id: Value,
    #[serde(default)]
    result: Value,
    #[serde(default)]
    error: Value,
}

impl Control {
    pub(super) fn open(daemon: Daemon, socket: &Path) -> Result<Self, Error> {
        let stream = connect(socket, PATIENCE).map_err(|cause| Error::Away {
            daemon,
            socket: socket.into(),
            cause,
        })?;
        Ok(Self {
            daemon,
            socket: socket.into(),
            stream: BufReader::new(stream),
            calls: 0,
        })
    }

    /// False once the process has ended. It sends nothing, and does not wait.
    pub fn is_alive(&self) -> bool {
        !self.has_news(PollFlags::empty(), 0)
    }

    pub fn call(&mut self, command: &str, arguments: &[&str]) -> Result<String, Error> {
        self.request(command, arguments.into()).map(text)
    }

    /// For a command that answers only after something else has happened. `prompt` is called at
    /// once, and then ever less often until the answer is there.
    pub fn wait(
        &mut self,
        command: &str,
        mut prompt: impl FnMut() -> io::Result<()>,
    ) -> Result<(), Error> {
        let mut sent = self.send(command, json!([]));
        for milliseconds in [1, 1, 2, 4, 8, 16, 32, 64, 128, 256] {
            sent = sent.and_then(|()| prompt());
            if sent.is_err() || self.has_news(PollFlags::POLLIN, milliseconds) {
                break;
            }
        }
        self.conclude(command, sent).map(drop)
    }

    /// A hang-up is always news.
    fn has_news(&self, wanted: PollFlags, milliseconds: u16) -> bool {
        let mut watched = [PollFd::new(self.stream.get_ref().as_fd(), wanted)];
        poll(&mut watched, milliseconds) == Ok(1)
    }

    pub(super) fn request(&mut self, command: &str, arguments: Value) -> Result<Value, Error> {
        let sent = self.send(command, arguments);
        self.conclude(command, sent)
    }

    fn conclude(&mut self, command: &str, sent: io::Result<()>) -> Result<Value, Error> {
        let reply = sent.and_then(|()| self.receive());
        let reply = reply.map_err(|cause| match cause.kind() {
            ErrorKind::WouldBlock => Error::Stalled {
                command: format!("{}'s {command}", self.daemon),
                limit: PATIENCE,
            },
            _ => Error::Away {
                daemon: self.daemon,
                socket: self.socket.clone(),
                cause,
            },
        })?;
        match reply.error {
            Value::Null => Ok(reply.result),
            complaint => Err(Error::refused(command, &text(complaint))),
        }
    }

    fn send(&mut self, command: &str, arguments: Value) -> io::Result<()> {
        self.calls += 1;
        let request = json!({"id": self.calls, "method": command, "params": arguments});
        let request = request.to_string();
        self.stream.get_mut().write_all(request.as_bytes())
    }

    fn receive(&mut self) -> io::Result<Reply> {
        loop {
            let mut parser = serde_json::Deserializer::from_reader(&mut self.stream);
            let reply = Reply::deserialize(&mut parser)?;
            // Any other answers a call that was given up.
            if reply.id == self.calls {
                return Ok(reply);
            }
        }
    }
}

fn text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// `patience` bounds each read and write.
pub fn connect(path: &Path, patience: Duration) -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_read_timeout(Some(patience))?;
    // This also bounds the wait for a daemon whose backlog is full.
    socket.set_write_timeout(Some(patience))?;
    socket.connect(&SockAddr::unix(path)?)?;
    Ok(socket.into())
}
