//! A handle on a network namespace, and the way to run code in it.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::{panic, thread};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};

use crate::Error;
use crate::error::Context;
use crate::netlink::Rtnetlink;

const CURRENT: &str = "/proc/thread-self/ns/net";

#[derive(Debug)]
pub struct Netns {
    file: File,
    identity: (u64, u64),
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

impl Netns {
    /// The calling thread's.
    pub fn current() -> Result<Self, Error> {
        Self::open(Path::new(CURRENT))
    }

    /// A sandbox's namespace, which must not be `self`, and a socket in it.
    pub fn open_sandbox(&self, path: &Path) -> Result<(Self, Rtnetlink), Error> {
        let sandbox = Self::open(path)?;
        if sandbox.identity == self.identity {
            return Err(Error::NodeNamespace(path.into()));
        }
        let netlink = match sandbox.enter(Rtnetlink::open)? {
            Err(Errno::EINVAL) => return Err(Error::NotANamespace(path.into())),
            entered => entered.to(format_args!("enter network namespace {path:?}"))??,
        };
        Ok((sandbox, netlink))
    }

    fn open(path: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::system(format_args!("open network namespace {path:?}"), cause);
        // Merely opening a device or a pipe can block, or have effects.
        if !fs::metadata(path).map_err(failed)?.is_file() {
            return Err(Error::NotANamespace(path.into()));
        }
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NONBLOCK);
        let file = options.open(path).map_err(failed)?;
        let identity = identity(&file.metadata().map_err(failed)?);
        Ok(Self { file, identity })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Runs `work` where sockets, `/proc/sys/net` and child processes belong to this namespace.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
        if fs::metadata(CURRENT).is_ok_and(|current| identity(&current) == self.identity) {
            return work();
        }
        self.enter(work)?.to("enter a network namespace")?
    }

    /// Only a thread made for the purpose changes namespace, so none can be left in the wrong one.
    fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<nix::Result<T>, Error> {
        thread::scope(|scope| {
            let inside = || setns(&self.file, CloneFlags::CLONE_NEWNET).map(|()| work());
            let thread = thread::Builder::new()
                .spawn_scoped(scope, inside)
                .to("start a thread")?;
            Ok(thread.join().unwrap_or_else(|e| panic::resume_unwind(e)))
        })
    }
}
