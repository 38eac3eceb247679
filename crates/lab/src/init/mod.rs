//! The two stages of a host's boot, which run as hidden commands of `seine-lab`.
//!
//! [`boot`] makes the namespaces and exits. [`init`] is PID 1 inside them: it builds the root and
//! keeps the host's daemons running. The rest of the lab talks to it through files alone.

mod forward;
mod root;
mod supervise;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, sethostname, setsid};
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroup, LEAF};
use crate::error::Context;
use crate::{Error, Result, files};

/// Where a host has the programs of its [`Spec`].
pub(crate) const PROGRAMS: &str = "opt/lab/bin";
pub(crate) const PATH: &str =
    "/opt/lab/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A file `PROGRAM.json` here, holding a list of arguments, starts a daemon.
pub(crate) const DAEMONS: &str = "run/daemons";

/// What a host is made of. Kept in its folder as `spec.json`, beside its `root`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Spec {
    pub name: String,
    pub cgroup: Cgroup,
    /// The machine's programs, by the name that the host has for each.
    pub programs: BTreeMap<String, PathBuf>,
    /// Standard input is a listening socket, to be forwarded to this port of the host's loopback.
    pub forward_to: Option<u16>,
}

/// Starts the host whose folder is `dir`, and returns when its root is ready.
pub fn boot(dir: &Path) -> Result<()> {
    let spec: Spec = files::read_json(&dir.join("spec.json"))?;
    // A pipe inherited from the caller would stay open for as long as the lab runs.
    // SAFETY: nothing in this process owns a descriptor above 2 yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    setsid().could_not("leave the terminal")?;
    umask(Mode::from_bits_truncate(0o022));

    spec.cgroup.create()?;
    spec.cgroup.join()?;
    unshare(CloneFlags::CLONE_NEWCGROUP).could_not("make a cgroup namespace")?;
    // The namespace is now rooted at the host's group, which is left empty for kubelet.
    let leaf = spec.cgroup.child(LEAF);
    leaf.create()?;
    leaf.join()?;
    unshare(
        CloneFlags::CLONE_NEWNET
            | CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWUTS
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWPID,
    )
    .could_not("make namespaces")?;

    let mut init = Command::new("/proc/self/exe")
        .arg0("seine-lab")
        .arg("init")
        .arg(dir)
        .stdout(Stdio::piped())
        .spawn()
        .could_not("start init")?;
    match init
        .stdout
        .take()
        .and_then(|out| BufReader::new(out).lines().next())
    {
        Some(Ok(_)) => Ok(()),
        _ => Err(Error::Failed("init ended early".into())),
    }
}

/// Runs as PID 1 of the host whose folder is `dir`. Returns only on failure.
pub fn init(dir: &Path) -> Result<()> {
    // Anywhere else, what follows would rearrange the machine's own mounts.
    if std::process::id() != 1 {
        return Err(Error::Invalid(
            "only the lab itself runs this command".into(),
        ));
    }
    let spec: Spec = files::read_json(&dir.join("spec.json"))?;
    let alive = File::create(dir.join("alive")).could_not("create the host's lock")?;
    fcntl(&alive, FcntlArg::F_SETLK(&whole_file())).could_not("take the host's lock")?;
    sethostname(&spec.name).could_not("set the host name")?;
    root::enter(&dir.join("root"), &spec)?;
    if let Some(port) = spec.forward_to {
        forward::start(port)?;
    }
    println!("ready");
    supervise::forever()
}

/// The PID 1 of the host whose folder is `dir`, if it runs.
///
/// The kernel names the holder of a lock, so unlike a PID file this is never stale.
pub(crate) fn pid(dir: &Path) -> Option<Pid> {
    let mut lock = whole_file();
    fcntl(
        File::open(dir.join("alive")).ok()?,
        FcntlArg::F_GETLK(&mut lock),
    )
    .ok()?;
    (lock.l_pid > 0).then(|| Pid::from_raw(lock.l_pid))
}

fn whole_file() -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}
