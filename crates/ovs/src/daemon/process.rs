//! One running daemon.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use tracing::{error, info, warn};

use super::tool::{self, PATIENCE};
use super::{Error, RunDir, buffers, database};

const GLANCE: Duration = Duration::from_millis(3);
/// How long a daemon may take over SIGTERM.
const GRACE: Duration = Duration::from_secs(5);
const LINES_KEPT: usize = 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Database,
    Switch,
}

impl Daemon {
    fn program(self) -> &'static str {
        match self {
            Self::Database => "ovsdb-server",
            Self::Switch => "ovs-vswitchd",
        }
    }

    fn arguments(self, run_dir: &RunDir) -> Vec<OsString> {
        let with =
            |prefix: &str, path: &Path| OsString::from_iter([prefix.as_ref(), path.as_os_str()]);
        let socket = run_dir.database_socket();
        let shared = [
            "--pidfile",
            "-vsyslog:off",
            "-vconsole:info",
            "-vPATTERN:console:%p %c: %m",
        ];
        let mut arguments = Vec::from(shared.map(OsString::from));
        arguments.extend(match self {
            Self::Database => [
                database::file(run_dir).into(),
                with("--remote=punix:", &socket),
            ],
            // `connmgr` would log each bundle.
            Self::Switch => [with("unix:", &socket), "-vconnmgr:console:warn".into()],
        });
        arguments.push(with("--unixctl=", &run_dir.control_socket(self)));
        arguments
    }
}

impl fmt::Display for Daemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.program())
    }
}

/// The last lines of a daemon's log.
#[derive(Default)]
struct Tail(Mutex<VecDeque<String>>);

impl Tail {
    fn push(&self, line: String) {
        let mut lines = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if lines.len() == LINES_KEPT {
            lines.pop_front();
        }
        lines.push_back(line);
    }

    fn lines(&self) -> Vec<String> {
        let lines = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        lines.iter().cloned().collect()
    }
}

/// It is stopped when dropped, and killed if the thread that started it ends.
pub struct Process {
    child: Child,
    started: Instant,
    /// The name under which `ovs-appctl` looks for the control socket.
    alias: PathBuf,
    tail: Arc<Tail>,
    relay: Option<JoinHandle<()>>,
}

impl Process {
    /// Returns once the daemon answers. `on_end` gets its [`Self::id`] when it has ended.
    pub fn start(
        daemon: Daemon,
        run_dir: &RunDir,
        on_end: impl FnOnce(u32) + Send + 'static,
    ) -> Result<Self, Error> {
        let mut command = run_dir.command(daemon.program());
        command.args(daemon.arguments(run_dir)).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        // SAFETY: both are plain system calls, which take no lock and allocate nothing.
        unsafe {
            command.pre_exec(|| {
                SigSet::empty().thread_set_mask()?;
                Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
            })
        };
        let mut child = tool::spawn(command.stderr(Stdio::piped()))?;
        let (id, log, tail) = (child.id(), child.stderr.take(), Arc::<Tail>::default());
        let mut process = Self {
            alias: run_dir.path().join(format!("{daemon}.{id}.ctl")),
            child,
            started: Instant::now(),
            tail: tail.clone(),
            relay: None,
        };
        process.relay = Some(thread::spawn(move || {
            log.into_iter()
                .for_each(|log| relay(daemon, id, log, &tail));
            on_end(id);
        }));
        process.wait_for_answer(daemon, run_dir)?;
        drop(symlink(format!("{daemon}.ctl"), &process.alias));
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn recent_log(&self) -> Vec<String> {
        self.tail.lines()
    }

    /// On SIGTERM, unlike on its `exit` command, `ovs-vswitchd` leaves the kernel's datapath just
    /// as it is.
    pub fn stop(&mut self) -> Option<ExitStatus> {
        let deadline = Instant::now() + GRACE;
        if self.is_running() {
            let _ = kill(
                Pid::from_raw(self.child.id().cast_signed()),
                Signal::SIGTERM,
            );
        }
        while self.is_running() && Instant::now() < deadline {
            thread::sleep(GLANCE);
        }
        drop(self.child.kill());
        let status = self.child.wait().ok();
        drop(self.relay.take().map(JoinHandle::join));
        drop(fs::remove_file(&self.alias));
        status
    }

    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    fn wait_for_answer(&mut self, daemon: Daemon, run_dir: &RunDir) -> Result<(), Error> {
        loop {
            let answer = run_dir.ping(daemon);
            if !self.is_running() {
                self.stop();
                let lines = self.recent_log();
                let last_words = lines[lines.len().saturating_sub(3)..].join("; ");
                return Err(Error::Stillborn { daemon, last_words });
            }
            if answer.is_ok() || self.age() > PATIENCE {
                return answer;
            }
            thread::sleep(GLANCE);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Passes a daemon's lines on, each at its own level.
fn relay(daemon: Daemon, id: u32, log: impl Read, tail: &Tail) {
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        match line.split_once(' ') {
            Some(("DBG" | "INFO", text)) => info!("{daemon}: {text}"),
            Some(("WARN", text)) => warn!("{daemon}: {text}"),
            Some(("ERR" | "EMER", text)) => error!("{daemon}: {text}"),
            _ => warn!("{daemon}: {line}"),
        }
        // It says so once it has opened the port's socket.
        if line.contains(": added interface ")
            && let Err(error) = buffers::enlarge(id)
        {
            warn!(%error, "cannot enlarge {daemon}'s buffers, so bursts may lose packets");
        }
        tail.push(line);
    }
}
