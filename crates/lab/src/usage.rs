//! The memory and CPU time of a process, and of the machine, from `/proc`.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use socket2::{Socket, Type};

use crate::error::Context;
use crate::{Error, Result, files};

pub const MIB: f64 = (1 << 20) as f64;
/// The unit of the times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

pub struct Process(pub Pid);

impl Process {
    pub fn resident_bytes(&self) -> Result<u64> {
        self.memory("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> Result<u64> {
        self.memory("VmHWM:")
    }

    /// Without the pages of its program, which the kernel reads in and drops as it likes.
    pub fn private_bytes(&self) -> Result<u64> {
        self.memory("RssAnon:")
    }

    pub fn descriptors(&self) -> Result<Vec<RawFd>> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.0));
        let entries = entries.could_not("list a process's files")?.flatten();
        Ok(Vec::from_iter(
            entries.filter_map(|it| it.file_name().to_str()?.parse().ok()),
        ))
    }

    /// Copies of its descriptors, which need not all be sockets. One that is only bound is in no
    /// list of the kernel's.
    fn sockets(&self) -> Result<impl Iterator<Item = Socket>> {
        let own = |result: libc::c_long| {
            // SAFETY: each of the two calls gives a new descriptor, or -1.
            (result >= 0).then(|| unsafe { OwnedFd::from_raw_fd(result as RawFd) })
        };
        // SAFETY: it takes numbers only.
        let process = own(unsafe { libc::syscall(libc::SYS_pidfd_open, self.0.as_raw(), 0) });
        let process =
            process.ok_or_else(|| Error::Failed(format!("process {} has ended", self.0)))?;
        let copy = move |number: RawFd| {
            // SAFETY: as above.
            let copy =
                unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), number, 0) };
            own(copy).map(Socket::from)
        };
        Ok(self.descriptors()?.into_iter().filter_map(copy))
    }

    pub fn connections_to(&self, port: u16) -> Result<usize> {
        let peer = |socket: Socket| socket.peer_addr().ok()?.as_socket();
        let peers = self.sockets()?.filter_map(peer);
        Ok(peers.filter(|it| it.port() == port).count())
    }

    /// Its sockets that have a port and no peer.
    pub fn served_ports(&self) -> Result<Vec<String>> {
        let port = |socket: Socket| {
            let address = socket.local_addr().ok()?.as_socket()?;
            let kind = if socket.r#type().ok()? == Type::STREAM {
                "TCP"
            } else {
                "UDP"
            };
            socket
                .peer_addr()
                .is_err()
                .then(|| format!("{kind} {address}"))
        };
        Ok(self.sockets()?.filter_map(port).collect())
    }

    /// Of all its threads, also those that have ended, and not of its children.
    pub fn cpu_time(&self) -> Result<Duration> {
        let time = ClockId::pid_cpu_clock_id(self.0).and_then(clock_gettime);
        Ok(time.could_not("read a process's CPU time")?.into())
    }

    /// Of the eBPF maps that it has open, each once.
    pub fn map_bytes(&self) -> Result<u64> {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", self.0));
        let maps = entries
            .could_not("list a process's files")?
            .filter_map(|entry| {
                let text = fs::read_to_string(entry.ok()?.path()).ok()?;
                number_after(&text, "map_id:").zip(number_after(&text, "memlock:"))
            });
        Ok(BTreeMap::from_iter(maps).into_values().sum())
    }

    /// When it was forked, rounded down to a tick.
    pub fn started(&self) -> Result<Instant> {
        let stat = files::read_text(format!("/proc/{}/stat", self.0))?;
        let fields = stat.rsplit(')').next().unwrap_or_default();
        let ticks = fields.split_whitespace().nth(19).unwrap_or_default();
        let since_boot = TICK * ticks.parse().could_not("read when a process started")?;
        let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).could_not("read the clock")?;
        Ok(Instant::now() - Duration::from(uptime).saturating_sub(since_boot))
    }

    fn memory(&self, field: &str) -> Result<u64> {
        let status = files::read_text(format!("/proc/{}/status", self.0))?;
        let kib = number_after(&status, field);
        kib.map(|kib| kib << 10)
            .ok_or_else(|| Error::Failed(format!("process {} has ended", self.0)))
    }
}

/// Waits for the work that the last step caused to end. A machine with other work never falls
/// idle, and is measured as it is.
pub fn settle() -> Result<()> {
    const WINDOW: Duration = Duration::from_millis(400);
    const LONGEST: Duration = Duration::from_secs(20);
    let busy_ticks = || {
        let stat = files::read_text("/proc/stat")?;
        let user_nice_system = stat.split_whitespace().skip(1).take(3);
        Ok::<u64, Error>(
            user_nice_system
                .filter_map(|it| it.parse::<u64>().ok())
                .sum(),
        )
    };
    let start = Instant::now();
    while start.elapsed() < LONGEST {
        let before = busy_ticks()?;
        thread::sleep(WINDOW);
        if TICK * (busy_ticks()?.saturating_sub(before) as u32) < WINDOW / 3 {
            break;
        }
    }
    Ok(())
}

/// In the first line that starts with `field`.
fn number_after(text: &str, field: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(field))?;
    rest.split_whitespace().next()?.parse().ok()
}
