//! Starts a host's daemons as they are asked for, restarts those that end, and reaps orphans.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use super::{DAEMONS, PATH};
use crate::error::Context;
use crate::{Result, files};

const TICK: Duration = Duration::from_millis(100);
const RESTART_INTERVAL: Duration = Duration::from_secs(1);

struct Run {
    /// None once it has ended.
    pid: Option<Pid>,
    started: Instant,
}

pub fn forever() -> ! {
    let mut runs = BTreeMap::<String, Run>::new();
    loop {
        while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG))
            && status.pid().is_some()
        {
            for (program, run) in runs.iter_mut().filter(|(_, run)| run.pid == status.pid()) {
                eprintln!("{program} ended: {status:?}");
                run.pid = None;
            }
        }
        for entry in fs::read_dir(DAEMONS).into_iter().flatten().flatten() {
            let file = entry.file_name();
            let Some(program) = file.to_str().and_then(|name| name.strip_suffix(".json")) else {
                continue;
            };
            let due = |run: &Run| run.pid.is_none() && run.started.elapsed() >= RESTART_INTERVAL;
            if runs.get(program).is_none_or(due) {
                let pid = start(program, &entry.path()).inspect_err(|error| eprintln!("{error}"));
                runs.insert(
                    program.into(),
                    Run {
                        pid: pid.ok(),
                        started: Instant::now(),
                    },
                );
            }
        }
        thread::sleep(TICK);
    }
}

fn start(program: &str, arguments: &Path) -> Result<Pid> {
    let action = format!("start {program}");
    let log = File::options()
        .create(true)
        .append(true)
        .open(format!("/var/log/{program}.log"))
        .could_not(&action)?;
    let child = Command::new(program)
        .args(files::read_json::<Vec<String>>(arguments)?)
        .env("PATH", PATH)
        .stdin(Stdio::null())
        .stdout(log.try_clone().could_not(&action)?)
        .stderr(log)
        .spawn()
        .could_not(&action)?;
    Ok(Pid::from_raw(child.id().cast_signed()))
}
