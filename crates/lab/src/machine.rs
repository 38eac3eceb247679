//! One set of namespaces with its own disk and init, as seen from outside.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::cgroup::{Cgroup, LEAF};
use crate::error::Context;
use crate::init::{self, DAEMONS, Spec};
use crate::namespace::on_a_thread;
use crate::plan::API_PORT;
use crate::site::Site;
use crate::wait::PATIENCE;
use crate::{Error, Namespace, Result, files, tools, wait_for};

pub struct Machine {
    site: Site,
    name: String,
}

impl Machine {
    pub fn new(site: Site, name: impl ToString) -> Self {
        Self {
            site,
            name: name.to_string(),
        }
    }

    fn dir(&self) -> PathBuf {
        self.site.path(&self.name)
    }

    /// A path on the host's disk, which is there whether or not it runs.
    pub fn disk(&self, path: &str) -> PathBuf {
        self.dir().join("root").join(path)
    }

    pub fn cgroup(&self) -> Result<Cgroup> {
        Ok(self.site.cgroup()?.child(&self.name))
    }

    pub fn pid(&self) -> Result<Pid> {
        init::pid(&self.dir())
            .ok_or_else(|| Error::Invalid(format!("the lab has no running {}", self.name)))
    }

    /// The running host's root, with its mounts.
    pub fn root(&self) -> Result<PathBuf> {
        Ok(format!("/proc/{}/root", self.pid()?).into())
    }

    pub fn namespace(&self) -> Result<Namespace> {
        self.namespace_of(self.pid()?)
    }

    /// The network namespace of one of the host's processes.
    pub fn namespace_of(&self, pid: Pid) -> Result<Namespace> {
        Namespace::of(pid, self.cgroup()?.child(LEAF))
    }

    /// A command that runs in all of the host's namespaces.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = tools::command("nsenter")?;
        command
            .arg(format!("--target={}", self.pid()?))
            .args([
                "--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup", "--",
            ])
            .arg(program)
            .env_clear()
            .env("PATH", init::PATH);
        self.cgroup()?.child(LEAF).adopt(&mut command)?;
        Ok(command)
    }

    /// Calls `work` on a thread that has the host's files and network, so that it can start programs
    /// there at no extra cost. It cannot start threads.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        let pid = self.pid()?;
        let open = |kind| File::open(format!("/proc/{pid}/ns/{kind}"));
        let namespaces = ["net", "pid", "mnt"].map(open);
        let entered = on_a_thread(|| {
            unshare(CloneFlags::CLONE_FS)?;
            for namespace in namespaces {
                setns(namespace?, CloneFlags::empty())?;
            }
            std::io::Result::Ok(work())
        });
        entered.could_not(format_args!("enter {}", self.name))
    }

    /// Starts the host, with no link and no daemon. Connections to `api` reach its API port.
    pub fn boot(
        &self,
        programs: BTreeMap<String, PathBuf>,
        api: Option<TcpListener>,
    ) -> Result<()> {
        let name = &self.name;
        files::write(
            self.disk("etc/hosts"),
            "127.0.0.1 localhost\n::1 localhost\n",
        )?;
        files::write(self.disk("etc/resolv.conf"), "")?;
        files::write(self.disk("etc/os-release"), "PRETTY_NAME=\"Seine lab\"\n")?;
        let spec = Spec {
            name: name.clone(),
            cgroup: self.cgroup()?,
            programs,
            forward_to: api.as_ref().map(|_| API_PORT),
        };
        files::write_json(&self.dir().join("spec.json"), &spec)?;

        let log = self.disk("var/log/init.log");
        files::write(&log, "")?;
        let stderr = File::options()
            .append(true)
            .open(&log)
            .could_not("open init's log")?;
        let status = Command::new(self.site.path("seine-lab"))
            .arg("boot")
            .arg(self.dir())
            .env_clear()
            .stdin(api.map_or_else(Stdio::null, |api| OwnedFd::from(api).into()))
            .stdout(Stdio::null())
            .stderr(stderr)
            .status()
            .could_not(format_args!("boot {name}"))?;
        if !status.success() {
            let log = files::tail(&log, 5);
            return Err(Error::Failed(format!("could not boot {name}: {log}")));
        }
        Ok(())
    }

    /// Has init keep `program` running until the host stops. New arguments restart it.
    pub fn start(&self, program: &str, arguments: &[impl AsRef<str>]) -> Result<()> {
        let arguments: Vec<_> = arguments.iter().map(AsRef::as_ref).collect();
        let path = self.root()?.join(DAEMONS).join(format!("{program}.json"));
        let changed = files::read_json::<Vec<String>>(&path).is_ok_and(|old| old != arguments);
        files::write_json(&path, &arguments)?;
        if changed && let Some(pid) = self.find_program(program)? {
            // It may have ended by itself.
            let _ = kill(pid, Signal::SIGKILL);
        }
        Ok(())
    }

    /// Undoes [`start`](Self::start), and returns when the program has ended.
    pub fn stop(&self, program: &str) -> Result<()> {
        let path = self.root()?.join(DAEMONS).join(format!("{program}.json"));
        fs::remove_file(path).could_not(format_args!("stop {program} on {}", self.name))?;
        wait_for(&format!("{program} to end"), PATIENCE, || {
            let Some(pid) = self.find_program(program)? else {
                return Ok(());
            };
            let _ = kill(pid, Signal::SIGKILL);
            Err(Error::Failed("it is running".into()))
        })
    }

    /// Fails while the program has no process.
    pub fn pid_of(&self, program: &str) -> Result<Pid> {
        let absent = || Error::Failed(format!("{program} is not running on {}", self.name));
        self.find_program(program)?.ok_or_else(absent)
    }

    fn find_program(&self, program: &str) -> Result<Option<Pid>> {
        // The kernel keeps no more of a name.
        let kept = program.get(..15).unwrap_or(program);
        self.find_process("comm", |name| name.trim() == kept)
    }

    /// The first of the host's processes whose file `/proc/PID/{file}` passes `test`.
    pub fn find_process(&self, file: &str, test: impl Fn(&str) -> bool) -> Result<Option<Pid>> {
        Ok(self.cgroup()?.processes().into_iter().find(|pid| {
            fs::read_to_string(format!("/proc/{pid}/{file}")).is_ok_and(|text| test(&text))
        }))
    }

    /// Cuts the power. The disk stays.
    pub fn halt(&self) -> Result<()> {
        // PID 1 goes first, so that nothing sees another process die and reacts.
        if let Ok(pid) = self.pid() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        self.cgroup()?.destroy()
    }

    pub fn remove(&self) -> Result<()> {
        self.halt()?;
        files::remove_tree(&self.dir())
    }

    /// The ends of the logs of the daemons that have ended at least once.
    pub fn crash_logs(&self) -> String {
        let init = files::read_text(self.disk("var/log/init.log")).unwrap_or_default();
        let ended = tools::ON_CONTROL_PLANE.into_iter().chain(tools::ON_NODES);
        ended
            .filter(|program| init.contains(&format!("{program} ended")))
            .map(|program| self.log(program))
            .collect()
    }

    /// The end of a daemon's log, under a heading.
    pub fn log(&self, program: &str) -> String {
        let tail = files::tail(&self.disk(&format!("var/log/{program}.log")), 8);
        format!("\n\n{program} on {}:\n{tail}", self.name)
    }
}

/// Looks up programs for [`Machine::boot`].
pub fn programs(names: &[&str]) -> Result<BTreeMap<String, PathBuf>> {
    names
        .iter()
        .map(|&name| Ok((name.into(), tools::find(name)?)))
        .collect()
}
