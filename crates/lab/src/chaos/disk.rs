//! Gives each Node's `/var/lib/seine` a small file system of its own, which can be filled.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sys::signal::{Signal, kill};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use super::plan::Damage;
use crate::error::Context;
use crate::wait::PATIENCE;
use crate::{Error, Lab, Node, Result, files, wait_for};

const STATE: &str = "/var/lib/seine";
const FILLER: &str = "filler";

pub fn mounted(lab: &Lab, node: Node) -> Result<PathBuf> {
    Ok(lab.node_root(node)?.join(&STATE[1..]))
}

/// The folder on the Node's real disk, which the mount hides.
pub fn underneath(lab: &Lab, node: Node) -> PathBuf {
    lab.machine(node).disk(&STATE[1..])
}

/// A file that is replaced meanwhile is copied as it was or as it is.
fn mirror(from: &Path, to: &Path) -> Result<()> {
    let list = |folder: &Path| {
        let entries = fs::read_dir(folder).could_not(format_args!("list {}", folder.display()))?;
        Ok::<_, Error>(entries.flatten())
    };
    list(to)?.for_each(|entry| drop(fs::remove_file(entry.path())));
    for entry in list(from)?.filter(|it| it.file_name() != FILLER) {
        let _ = fs::copy(entry.path(), to.join(entry.file_name()));
    }
    Ok(())
}

fn is_mounted(lab: &Lab, node: Node) -> Result<bool> {
    let kind = |path: &Path| statfs(path).map(|it| it.filesystem_type());
    Ok(kind(&mounted(lab, node)?) == Ok(TMPFS_MAGIC)
        && kind(&underneath(lab, node)) != Ok(TMPFS_MAGIC))
}

/// An agent that runs keeps the folder that it has.
pub fn mount(lab: &Lab, node: Node) -> Result<()> {
    let (kind, options) = (Some("tmpfs"), Some("size=2m,mode=755"));
    let mount = || nix::mount::mount(kind, STATE, kind, MsFlags::empty(), options);
    (lab.machine(node).inside(mount)?).could_not("mount a state disk")?;
    mirror(&underneath(lab, node), &mounted(lab, node)?)
}

/// Cuts the power, and leaves on the real disk what the state disk had at that moment.
pub fn power_off(lab: &Lab, node: Node) -> Result<()> {
    // It keeps the file system alive.
    let folder = File::open(mounted(lab, node)?).could_not("open a state disk")?;
    lab.power_off(node)?;
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&folder));
    mirror(Path::new(&path), &underneath(lab, node))
}

pub fn damage(folder: PathBuf, damage: Damage) -> Result<()> {
    let path = folder.join(damage.file);
    match fs::read(&path).map(|bytes| damage.done_to(bytes)) {
        Ok(Some(bytes)) => files::write(path, bytes),
        Ok(None) => fs::remove_file(path).could_not("delete a saved file"),
        Err(_) => Ok(()),
    }
}

/// Takes all free space until it is dropped.
pub struct Filler(File, PathBuf);

impl Filler {
    pub fn new(lab: &Lab, node: Node) -> Result<Self> {
        let path = mounted(lab, node)?.join(FILLER);
        let file = File::options().create(true).append(true).open(&path);
        Ok(Self(file.could_not("fill a state disk")?, path))
    }

    pub fn top_up(&self) {
        while (&self.0).write_all(&[0; 4096]).is_ok() {}
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.1);
    }
}

/// Does `work` on each Node while its agent is stopped, and waits for the next agents.
pub fn between_agents(lab: &Lab, work: impl Fn(Node) -> Result<()>) -> Result<()> {
    let mut ended = Vec::new();
    for node in lab.nodes() {
        let agent = wait_for("an agent", PATIENCE, || lab.agent_pid(node))?;
        kill(agent, Signal::SIGSTOP).could_not("stop an agent")?;
        let done = work(node);
        let _ = kill(agent, Signal::SIGKILL);
        done?;
        ended.push((node, agent));
    }
    for (node, old) in ended {
        wait_for("a new agent", PATIENCE, || match lab.agent_pid(node)? {
            new if new == old => Err(Error::Failed("the old one is there".into())),
            _ => super::kernel::require_caught_up(lab, node),
        })?;
    }
    lab.wait_ready()
}

/// Puts the Nodes' folders back when it is dropped.
pub struct StateDisks<'a>(&'a Lab);

impl<'a> StateDisks<'a> {
    pub fn mount(lab: &'a Lab) -> Result<Self> {
        let disks = Self(lab);
        // A run that was killed has left its own.
        between_agents(lab, |node| match is_mounted(lab, node)? {
            true => Ok(()),
            false => mount(lab, node),
        })?;
        Ok(disks)
    }

    /// While the Node's agent is stopped.
    pub fn unmount(&self, node: Node) -> Result<()> {
        let lab = self.0;
        if is_mounted(lab, node)? {
            mirror(&mounted(lab, node)?, &underneath(lab, node))?;
            let unmount = || umount2(STATE, MntFlags::MNT_DETACH);
            (lab.machine(node).inside(unmount)?).could_not("unmount a state disk")?;
        }
        Ok(())
    }
}

impl Drop for StateDisks<'_> {
    fn drop(&mut self) {
        let mut nodes = self.0.nodes().into_iter();
        if nodes.any(|node| is_mounted(self.0, node).unwrap_or(false))
            && let Err(error) = between_agents(self.0, |node| self.unmount(node))
        {
            eprintln!("{error}");
        }
    }
}
