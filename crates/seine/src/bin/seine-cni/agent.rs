//! Puts one request to the agent, and waits out a restart.

use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use seine_api::cni::{Code, Error, MAX_MESSAGE, Reply, Request};

const RETRY: Duration = Duration::from_millis(50);

struct Patience {
    /// For an agent to be listening.
    restart: Duration,
    /// For its answer.
    answer: Duration,
}

impl Patience {
    fn of(request: &Request) -> Self {
        let (restart, answer) = match request {
            // kubelet calls the runtime down once its status is 30 s old.
            Request::Status => (10, 10),
            // kubelet gives a runtime's request two minutes.
            _ => (20, 90),
        };
        Self {
            restart: Duration::from_secs(restart),
            answer: Duration::from_secs(answer),
        }
    }
}

/// The agent's own failure is an `Err` too.
pub fn ask(socket: &Path, request: &Request, netns: Option<OwnedFd>) -> Result<Reply, Error> {
    let patience = Patience::of(request);
    let deadline = Instant::now() + patience.restart;
    let line = request.encode();
    let later = |msg: String| Error::new(Code::TRY_AGAIN_LATER, msg);
    loop {
        let error = match exchange(socket, &line, netns.as_ref(), patience.answer) {
            Ok(answer) => {
                return match Reply::decode(&answer)? {
                    Reply::Failed(error) => Err(error),
                    reply => Ok(reply),
                };
            }
            Err(error) => error,
        };
        let reason = format!("{}: {error}", socket.display());
        match error.kind() {
            // The agent read it and may have done it. Every other request can be repeated.
            ErrorKind::UnexpectedEof if matches!(request, Request::Add { .. }) => {
                return Err(later("the Seine agent stopped during ADD".into()).because(reason));
            }
            ErrorKind::NotFound
            | ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::BrokenPipe
            | ErrorKind::Interrupted
            | ErrorKind::UnexpectedEof => {
                if Instant::now() >= deadline {
                    let msg = "the Seine agent is not running on this Node";
                    return Err(
                        later(msg.into()).because(format!("{reason}, for {:?}", patience.restart))
                    );
                }
                thread::sleep(RETRY);
            }
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                let waited = patience.answer;
                return Err(later(format!(
                    "the Seine agent gave no answer in {waited:?}"
                )));
            }
            _ => return Err(Error::new(Code::IO, "cannot reach the Seine agent").because(reason)),
        }
    }
}

fn exchange(
    socket: &Path,
    line: &[u8],
    netns: Option<&OwnedFd>,
    timeout: Duration,
) -> io::Result<Vec<u8>> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_write_timeout(Some(timeout))?;
    stream.set_read_timeout(Some(timeout))?;

    let descriptors = netns.map(|netns| [netns.as_raw_fd()]);
    let rights = descriptors
        .as_ref()
        .map(|fds| ControlMessage::ScmRights(fds));
    let sent = sendmsg::<()>(
        stream.as_raw_fd(),
        &[IoSlice::new(line)],
        rights.as_slice(),
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    stream.write_all(&line[sent..])?;

    let mut answer = Vec::new();
    BufReader::new(stream.take(MAX_MESSAGE as u64)).read_until(b'\n', &mut answer)?;
    if answer.ends_with(b"\n") {
        Ok(answer)
    } else {
        Err(ErrorKind::UnexpectedEof.into())
    }
}
