//! The unix socket on which `seine-cni` reaches the agent: one request a connection, one thread each.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, IoSliceMut, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, getsockopt, recvmsg};
use nix::unistd::geteuid;
use seine_api::cni::{self, Code, MAX_MESSAGE, Reply, Request};
use tracing::{debug, warn};

use super::Error;

/// Requests served at once. Others wait in the socket's backlog.
const MAX_CALLS: usize = 128;
/// For a request to arrive whole, and for its reply to be taken.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
/// After running out of descriptors or threads, which trying again at once would not cure.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub struct Server {
    listener: UnixListener,
    /// Locked for as long as this process serves.
    _lock: File,
}

pub struct Call<'a> {
    pub request: Request,
    pub netns: Option<OwnedFd>,
    pub caller: Caller<'a>,
}

pub struct Caller<'a>(&'a UnixStream);

impl Caller<'_> {
    pub fn has_left(&self) -> bool {
        let mut socket = [PollFd::new(self.0.as_fd(), PollFlags::empty())];
        // With no event asked for, only a hang-up or an error counts.
        poll(&mut socket, PollTimeout::ZERO) == Ok(1)
    }
}

/// Counts as one call in progress, until it is dropped.
struct Slot(mpsc::Sender<()>);

impl Drop for Slot {
    fn drop(&mut self) {
        // The receiver outlives every call.
        let _ = self.0.send(());
    }
}

impl Server {
    /// Takes over the socket of an agent that has ended, but never that of a live one.
    pub fn bind(path: &Path) -> Result<Self, Error> {
        if let Some(folder) = path.parent() {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
            made.map_err(Error::io("create", folder))?;
        }
        // Of two agents that start together, both would find the socket dead.
        let lock_path = path.with_extension("lock");
        let mut options = File::options();
        let lock = options
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&lock_path);
        let lock = lock.map_err(Error::io("open", &lock_path))?;
        match lock.try_lock() {
            Err(TryLockError::Error(error)) => return Err(Error::io("lock", &lock_path)(error)),
            Ok(()) if UnixStream::connect(path).is_err() => {}
            _ => return Err(Error::AnotherAgent(path.to_owned())),
        }
        match fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.map_err(Error::io("remove", path))?,
        }
        let listener = UnixListener::bind(path).map_err(Error::io("listen on", path))?;
        fs::set_permissions(path, Permissions::from_mode(0o600))
            .map_err(Error::io("restrict", path))?;
        Ok(Self {
            listener,
            _lock: lock,
        })
    }

    pub fn spawn(
        self,
        serve: impl Fn(Call<'_>) -> Reply + Send + Sync + 'static,
    ) -> io::Result<()> {
        let thread = thread::Builder::new().name("cni".into());
        thread.spawn(move || self.accept(&serve)).map(drop)
    }

    fn accept(&self, serve: &(impl Fn(Call<'_>) -> Reply + Sync)) {
        let (free, slots) = mpsc::channel();
        (0..MAX_CALLS).for_each(|_| drop(Slot(free.clone())));
        thread::scope(|scope| {
            for () in &slots {
                let slot = Slot(free.clone());
                let started = self.listener.accept().and_then(|(stream, _)| {
                    let thread = thread::Builder::new().name("cni-call".into());
                    thread.spawn_scoped(scope, move || {
                        let _slot = slot;
                        if let Err(error) = answer(&stream, serve) {
                            debug!(%error, "a CNI connection ended early");
                        }
                    })
                });
                if let Err(error) = started {
                    warn!(%error, "cannot take a CNI request");
                    thread::sleep(ACCEPT_BACKOFF);
                }
            }
        });
    }
}

fn answer(mut stream: &UnixStream, serve: impl Fn(Call<'_>) -> Reply) -> io::Result<()> {
    // The socket's mode says the same, but is set only after it begins to listen.
    let user = getsockopt(stream, PeerCredentials)?.uid();
    if user != 0 && user != geteuid().as_raw() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let (line, netns) = receive(stream)?;
    let request = if line.len() > MAX_MESSAGE {
        let msg = format!("the request is larger than {MAX_MESSAGE} bytes");
        Err(cni::Error::new(Code::UNDECODABLE, msg))
    } else {
        Request::decode(&line)
    };
    let reply = request.map_or_else(Reply::Failed, |request| {
        serve(Call {
            request,
            netns,
            caller: Caller(stream),
        })
    });
    stream.set_write_timeout(Some(TRANSFER_TIMEOUT))?;
    stream.write_all(&reply.encode())
}

/// Reads to the end of a line, or to just past the largest message. Keeps the first descriptor.
fn receive(stream: &UnixStream) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    let deadline = Instant::now() + TRANSFER_TIMEOUT;
    let (mut line, mut netns) = (Vec::new(), None);
    let mut chunk = [0; 4096];
    // The most that Linux passes at once. With less room, those that did fit would be leaked.
    let mut control = nix::cmsg_space!([RawFd; 253]);
    while !line.ends_with(b"\n") && line.len() <= MAX_MESSAGE {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(ErrorKind::TimedOut.into());
        }
        stream.set_read_timeout(Some(left))?;
        let mut buffers = [IoSliceMut::new(&mut chunk)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message =
            match recvmsg::<()>(stream.as_raw_fd(), &mut buffers, Some(&mut control), flags) {
                Err(Errno::EINTR) => continue,
                message => message?,
            };
        for control in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(descriptors) = control {
                for descriptor in descriptors {
                    // SAFETY: the kernel has just made this descriptor, and nothing else has it.
                    netns.get_or_insert(unsafe { OwnedFd::from_raw_fd(descriptor) });
                }
            }
        }
        match message.bytes {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => line.extend_from_slice(&chunk[..count]),
        }
    }
    Ok((line, netns))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, IoSlice, Read};
    use std::path::PathBuf;

    use nix::sys::socket::{ControlMessage, sendmsg};
    use tempfile::TempDir;

    use super::*;

    fn serving(serve: impl Fn(Call<'_>) -> Reply + Send + Sync + 'static) -> (TempDir, PathBuf) {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("run/cni.sock");
        Server::bind(&path).unwrap().spawn(serve).unwrap();
        (folder, path)
    }

    fn ask(path: &Path, line: &[u8]) -> Reply {
        let mut stream = UnixStream::connect(path).unwrap();
        stream.write_all(line).unwrap();
        let mut reply = Vec::new();
        let mut reader = BufReader::new(stream);
        reader.read_until(b'\n', &mut reply).unwrap();
        Reply::decode(&reply).unwrap()
    }

    #[test]
    fn a_dead_agents_socket_is_taken_over_and_a_live_ones_is_not() {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("cni.sock");
        let dead = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
        drop(dead);
        Server::bind(&path).unwrap().spawn(|_| Reply::Done).unwrap();
        let mode = fs::metadata(&path).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);

        assert!(matches!(Server::bind(&path), Err(Error::AnotherAgent(_))));
        fs::remove_file(path.with_extension("lock")).unwrap();
        assert!(matches!(Server::bind(&path), Err(Error::AnotherAgent(_))));
        assert_eq!(ask(&path, &Request::Status.encode()), Reply::Done);
    }

    #[test]
    fn bad_and_silent_callers_hold_up_nobody() {
        let (_folder, path) = serving(|_| Reply::Done);
        let _silent = UnixStream::connect(&path).unwrap();
        for line in [&b"\n"[..], b"\xff{\n", &vec![b' '; MAX_MESSAGE + 1]] {
            let reply = ask(&path, line);
            assert!(matches!(reply, Reply::Failed(error) if error.code == Code::UNDECODABLE));
        }
        for _ in 0..2 * MAX_CALLS {
            assert_eq!(ask(&path, &Request::Status.encode()), Reply::Done);
        }
    }

    #[test]
    fn the_descriptor_arrives_and_a_caller_that_leaves_is_noticed() {
        let (plugin, agent) = UnixStream::pair().unwrap();
        let (mut near, far) = UnixStream::pair().unwrap();
        let line = Request::Status.encode();
        let (head, tail) = line.split_at(5);
        let descriptors = [far.as_raw_fd()];
        let rights = [ControlMessage::ScmRights(&descriptors)];
        let (head, flags) = ([IoSlice::new(head)], MsgFlags::empty());
        sendmsg::<()>(plugin.as_raw_fd(), &head, &rights, flags, None).unwrap();
        (&plugin).write_all(tail).unwrap();

        let (received, descriptor) = receive(&agent).unwrap();
        assert_eq!(received, line);
        File::from(descriptor.unwrap()).write_all(b"x").unwrap();
        let mut byte = [0];
        near.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"x");

        assert!(!Caller(&agent).has_left());
        plugin.shutdown(std::net::Shutdown::Both).unwrap();
        assert!(Caller(&agent).has_left());
    }
}
