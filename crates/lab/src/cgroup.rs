//! Control groups: each host has its own, which its kubelet takes for the root.
//!
//! Every process of the lab is in one, so they also tell what to end.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::wait::PATIENCE;
use crate::{Error, Result, files, wait_for};

pub const ROOT: &str = "/sys/fs/cgroup";
/// Holds a host's own processes: under cgroup v2 a group with processes cannot have Pods below it.
pub const LEAF: &str = "system";
const NEEDED_CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// One group, in each of the machine's hierarchies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroup(Vec<Branch>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Branch {
    pub mount_point: PathBuf,
    /// The mount options of a v1 hierarchy. None for v2.
    pub controllers: Option<String>,
    dir: PathBuf,
}

impl Cgroup {
    /// Where the caller's children go.
    pub fn of_caller() -> Result<Self> {
        let mounts = files::read_text("/proc/self/mountinfo")?;
        let branches = parse(&mounts, &files::read_text("/proc/self/cgroup")?);
        if branches.is_empty() {
            return Err(Error::Failed(format!(
                "the lab needs cgroups mounted at {ROOT}"
            )));
        }
        Ok(Self(branches))
    }

    pub fn branches(&self) -> &[Branch] {
        &self.0
    }

    pub fn child(&self, name: &str) -> Self {
        let mut child = self.clone();
        child.0.iter_mut().for_each(|branch| branch.dir.push(name));
        child
    }

    /// Makes the group, whose parent exists.
    pub fn create(&self) -> Result<()> {
        for branch in &self.0 {
            let parent = branch.dir.parent().unwrap_or(&branch.mount_point);
            files::create_dir(&branch.dir)?;
            // A new v1 cpuset is empty, and takes no process until it is filled.
            if branch.controllers.is_some() && branch.dir.join("cpuset.cpus").exists() {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    files::write(branch.dir.join(file), files::read(parent.join(file))?)?;
                }
            }
        }
        Ok(())
    }

    /// Under cgroup v2, passes the controllers that Pods need to the children of the group, which
    /// must hold no process.
    pub fn delegate(&self) -> Result<()> {
        let mut unified = self
            .0
            .iter()
            .filter(|branch| branch.mount_point == Path::new(ROOT));
        unified.try_for_each(|branch| delegate(&branch.dir))
    }

    fn entrances(&self) -> Result<Vec<File>> {
        let open = |branch: &Branch| {
            let path = branch.dir.join("cgroup.procs");
            File::options()
                .write(true)
                .open(&path)
                .could_not(format_args!("open {}", path.display()))
        };
        self.0.iter().map(open).collect()
    }

    /// Moves the calling process in.
    pub fn join(&self) -> Result<()> {
        enter(&self.entrances()?).could_not("join the lab's cgroup")
    }

    /// Makes `command` start in the group.
    pub fn adopt(&self, command: &mut Command) -> Result<()> {
        let entrances = self.entrances()?;
        // SAFETY: the closure only calls write(2), which is safe between fork and exec.
        unsafe { command.pre_exec(move || enter(&entrances)) };
        Ok(())
    }

    /// The group's folders and their descendants, children first.
    fn dirs(&self) -> Vec<PathBuf> {
        fn walk(dir: PathBuf, found: &mut Vec<PathBuf>) {
            let Ok(entries) = fs::read_dir(&dir) else {
                return;
            };
            for entry in entries.flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    walk(entry.path(), found);
                }
            }
            found.push(dir);
        }
        let mut found = Vec::new();
        self.0
            .iter()
            .for_each(|branch| walk(branch.dir.clone(), &mut found));
        found
    }

    /// The processes in the group and below it.
    pub fn processes(&self) -> BTreeSet<Pid> {
        let mut pids = BTreeSet::new();
        for dir in self.dirs() {
            let listed = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
            let numbers = listed.lines().filter_map(|line| line.parse().ok());
            // A process outside the caller's PID namespace shows as 0.
            pids.extend(numbers.filter(|&pid| pid > 0).map(Pid::from_raw));
        }
        pids
    }

    /// Kills every process in the group and removes it.
    pub fn destroy(&self) -> Result<()> {
        wait_for("the lab's processes to end", PATIENCE, || {
            // Failures here are races with exits; removing the folders is the real test.
            for pid in self.processes() {
                let _ = kill(pid, Signal::SIGKILL);
            }
            let dirs = self.dirs();
            // Under v1 a frozen process does not die.
            let freezers = dirs.iter().map(|dir| dir.join("freezer.state"));
            for state in freezers.filter(|state| state.exists()) {
                let _ = fs::write(state, "THAWED");
            }
            dirs.iter().try_for_each(|dir| match fs::remove_dir(dir) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                result => result.could_not(format_args!("remove {}", dir.display())),
            })
        })
    }
}

fn enter(entrances: &[File]) -> io::Result<()> {
    entrances
        .iter()
        .try_for_each(|mut file| file.write_all(b"0"))
}

fn delegate(dir: &Path) -> Result<()> {
    let control = dir.join("cgroup.subtree_control");
    let enabled = files::read_text(&control)?;
    let missing: Vec<_> = NEEDED_CONTROLLERS
        .into_iter()
        .filter(|needed| !enabled.split_whitespace().any(|name| name == *needed))
        .map(|needed| format!("+{needed}"))
        .collect();
    // One write, so that a refusal changes nothing.
    match fs::write(&control, missing.join(" ")) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Err(Error::Failed(format!(
            "the cgroup {} holds processes, so the lab can have no controllers below it; in a \
             container, move them into a child group first",
            dir.display()
        ))),
        result => result.could_not(format_args!("enable controllers in {}", control.display())),
    }
}

/// Joins /proc/self/mountinfo and /proc/self/cgroup.
fn parse(mountinfo: &str, membership: &str) -> Vec<Branch> {
    let branch = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let mut fields = mount.split(' ').skip(3);
        let (mount_root, mount_point) = (fields.next()?, Path::new(fields.next()?));
        let mut fields = filesystem.split(' ');
        let (kind, options) = (fields.next()?, fields.nth(1)?);
        if !matches!(kind, "cgroup" | "cgroup2") || !mount_point.starts_with(ROOT) {
            return None;
        }
        let (controllers, path) = membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let here = match kind {
                "cgroup2" => controllers.is_empty(),
                _ => options
                    .split(',')
                    .any(|option| controllers.split(',').next() == Some(option)),
            };
            here.then_some((controllers, Path::new(path)))
        })?;
        // With v2 alone, the caller's group has processes and so cannot pass controllers down.
        let below = match path.strip_prefix(mount_root) {
            Ok(below) if mount_point != Path::new(ROOT) => below,
            _ => Path::new(""),
        };
        Some(Branch {
            mount_point: mount_point.into(),
            controllers: (kind == "cgroup").then(|| controllers.into()),
            dir: mount_point.join(below),
        })
    };
    let mut branches: Vec<_> = mountinfo.lines().filter_map(branch).collect();
    branches.sort_by(|a, b| a.mount_point.cmp(&b.mount_point));
    branches.dedup_by(|a, b| a.mount_point == b.mount_point);
    branches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_v1_the_lab_goes_below_the_caller() {
        let mounts = "\
36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755
37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
40 36 0:36 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";
        let branches = parse(mounts, "4:memory:/box/job\n1:cpu,cpuacct:/\n0::/user");
        let found: Vec<_> = branches
            .iter()
            .map(|branch| (branch.controllers.as_deref(), branch.dir.as_path()))
            .collect();
        let expected = [
            (Some("cpu,cpuacct"), Path::new("/sys/fs/cgroup/cpu,cpuacct")),
            (Some("memory"), Path::new("/sys/fs/cgroup/memory/job")),
            (None, Path::new("/sys/fs/cgroup/unified/user")),
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn under_v2_the_lab_goes_below_the_root() {
        let mounts = "35 24 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate";
        let expected = Branch {
            mount_point: ROOT.into(),
            controllers: None,
            dir: ROOT.into(),
        };
        assert_eq!(parse(mounts, "0::/user.slice/session-1.scope"), [expected]);
    }
}
