//! Running code and programs in a network namespace.

use std::ffi::OsStr;
use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{panic, thread};

use nix::ifaddrs::getifaddrs;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;

use crate::cgroup::Cgroup;
use crate::error::Context;
use crate::{Result, files, process, tools};

/// The network namespace of a host or a Pod. Get it again after a reboot or a new sandbox.
#[derive(Clone, Debug)]
pub struct Namespace {
    file: Arc<File>,
    /// Where programs started here go, so that they end with their host.
    cgroup: Option<Cgroup>,
}

impl Namespace {
    pub(crate) fn of(pid: Pid, cgroup: Cgroup) -> Result<Self> {
        let file =
            File::open(format!("/proc/{pid}/ns/net")).could_not("open a network namespace")?;
        Ok(Self {
            file: Arc::new(file),
            cgroup: Some(cgroup),
        })
    }

    /// The namespace that a file stands for, such as one in a Node's `/run/netns`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).could_not(format_args!("open {}", path.display()))?;
        Ok(Self {
            file: Arc::new(file),
            cgroup: None,
        })
    }

    /// A new, empty namespace that lasts as long as its handles and sockets.
    pub fn anonymous() -> Result<Self> {
        let file = on_a_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open("/proc/thread-self/ns/net")
        });
        let file = file.could_not("make a network namespace")?;
        Ok(Self {
            file: Arc::new(file),
            cgroup: None,
        })
    }

    /// Calls `work` on a thread in the namespace, and waits for it.
    ///
    /// Sockets and threads that it makes stay in the namespace, and `/proc/sys/net` is the
    /// namespace's. [`Kubectl`](crate::Kubectl) does not work from there. A panic passes to the
    /// caller.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        on_a_thread(|| {
            setns(&*self.file, CloneFlags::CLONE_NEWNET).could_not("enter a network namespace")?;
            Ok(work())
        })
    }

    /// A command for one of the machine's programs, which sees the machine's files and this
    /// namespace's network, in `/sys` too. It is killed when its host stops.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = Command::new(program);
        if let Some(cgroup) = &self.cgroup {
            cgroup.adopt(&mut command)?;
        }
        let file = Arc::clone(&self.file);
        let enter = move || {
            let none = None::<&str>;
            setns(&*file, CloneFlags::CLONE_NEWNET)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)?;
            Ok(mount(
                Some("sysfs"),
                "/sys",
                Some("sysfs"),
                MsFlags::empty(),
                none,
            )?)
        };
        // SAFETY: the closure makes system calls only; nix keeps short paths on the stack.
        unsafe { command.pre_exec(enter) };
        Ok(command)
    }

    /// Those of all its links.
    pub(crate) fn addresses(&self) -> Result<Vec<IpAddr>> {
        let entries = self.run(|| {
            let addresses = getifaddrs()?.filter_map(|entry| {
                let address = entry.address?;
                let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
                v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
            });
            nix::Result::Ok(addresses.collect())
        })?;
        entries.could_not("list a namespace's addresses")
    }

    /// Runs `ip` commands, one a line.
    pub(crate) fn ip(&self, script: &str) -> Result<()> {
        self.feed("ip", &["-batch", "-"], script)
    }

    /// Runs a tool briefly. It stays out of the host's cgroup, which is slow to join.
    pub(crate) fn feed(&self, tool: &str, arguments: &[&str], input: &str) -> Result<()> {
        self.run(|| process::run(tools::command(tool)?.args(arguments), input))??;
        Ok(())
    }

    /// Sets one of the namespace's own sysctls, named from `net/`.
    pub(crate) fn sysctl(&self, name: &str, value: u8) -> Result<()> {
        self.run(|| files::write(format!("/proc/sys/net/{name}"), value.to_string()))?
    }

    /// The namespace's name for `ip link ... netns`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }
}

pub(crate) fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| finish(scope.spawn(work)))
}

/// Waits for a thread, passing its panic on.
pub(crate) fn finish<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| panic::resume_unwind(panic))
}
