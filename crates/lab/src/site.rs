//! Where a cluster keeps its files, and the record from which it can always be removed.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::cgroup::Cgroup;
use crate::error::Context;
use crate::{Error, Result, files};

const HOME: &str = "/var/lib/seine-lab";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Main,
    /// One of the [`peers`](Self::peers) that a benchmark runs beside the main cluster.
    Peer(u8),
}

impl Site {
    pub fn peers() -> [Self; 3] {
        [1, 2, 3].map(Self::Peer)
    }

    fn name(self) -> String {
        match self {
            Self::Main => "seine-lab".into(),
            Self::Peer(number) => format!("seine-lab-peer-{number}"),
        }
    }

    pub fn dir(self) -> PathBuf {
        Path::new(HOME).join(match self {
            Self::Main => "main".into(),
            Self::Peer(number) => format!("peer-{number}"),
        })
    }

    pub fn path(self, file: &str) -> PathBuf {
        self.dir().join(file)
    }

    /// Makes the folder and the cgroup. The cgroup is on record before it exists.
    pub fn create(self) -> Result<()> {
        let dir = self.dir();
        DirBuilder::new()
            .mode(0o700)
            .create(&dir)
            .could_not(format_args!("create {}", dir.display()))?;
        let parent = Cgroup::of_caller()?;
        let cgroup = parent.child(&self.name());
        files::write_json(&self.path("cgroup.json"), &cgroup)?;
        parent.delegate()?;
        cgroup.create()?;
        cgroup.delegate()
    }

    pub fn cgroup(self) -> Result<Cgroup> {
        files::read_json(&self.path("cgroup.json"))
    }

    /// Removes whatever there is of the cluster, and says whether there was anything.
    ///
    /// Its mounts, links and namespaces go with its processes.
    pub fn destroy(self) -> Result<bool> {
        let existed = self.dir().exists();
        if let Ok(recorded) = self.cgroup() {
            recorded.destroy()?;
        }
        // The record may have been deleted by hand.
        Cgroup::of_caller()?.child(&self.name()).destroy()?;
        files::remove_tree(&self.dir())?;
        Ok(existed)
    }
}

pub fn require_root() -> Result<()> {
    if nix::unistd::geteuid().is_root() {
        Ok(())
    } else {
        Err(Error::NotRoot)
    }
}

/// The right to start, change or remove clusters.
pub struct Lock(File);

impl Lock {
    pub fn take() -> Result<Self> {
        Self::acquire(|file| match file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::Busy),
            result => result.could_not("lock the lab"),
        })
    }

    pub fn wait() -> Result<Self> {
        Self::acquire(|file| file.lock().could_not("lock the lab"))
    }

    fn acquire(lock: impl Fn(&File) -> Result<()>) -> Result<Self> {
        require_root()?;
        loop {
            files::create_dir(HOME)?;
            let home = File::open(HOME).could_not(format_args!("open {HOME}"))?;
            lock(&home)?;
            // The last holder may have removed the folder.
            if home.metadata().could_not("lock the lab")?.nlink() > 0 {
                return Ok(Self(home));
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Succeeds only when no cluster is left.
        let _ = fs::remove_dir(HOME);
        // Closing is not enough: another thread's child may hold a copy until it execs.
        let _ = self.0.unlock();
    }
}
