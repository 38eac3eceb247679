//! The memory and CPU time of a process, from `/proc`.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

use crate::error::Context;
use crate::{Error, Result, files};

pub const MIB: f64 = (1 << 20) as f64;

pub struct Process(pub Pid);

impl Process {
    pub fn resident_bytes(&self) -> Result<u64> {
        self.memory("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> Result<u64> {
        self.memory("VmHWM:")
    }

    /// Of all its threads, also those that have ended, and not of its children.
    pub fn cpu_time(&self) -> Result<Duration> {
        let time = ClockId::pid_cpu_clock_id(self.0).and_then(clock_gettime);
        Ok(time.could_not("read a process's CPU time")?.into())
    }

    fn memory(&self, field: &str) -> Result<u64> {
        let status = files::read_text(format!("/proc/{}/status", self.0))?;
        let kib = number_after(&status, field);
        kib.map(|kib| kib << 10)
            .ok_or_else(|| Error::Failed(format!("process {} has ended", self.0)))
    }
}

/// In the first line that starts with `field`.
pub fn number_after(text: &str, field: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(field))?;
    rest.split_whitespace().next()?.parse().ok()
}
