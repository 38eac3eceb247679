//! A private network namespace. Only a file descriptor holds it, so none outlives the process.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::{self, Command, Stdio};
use std::{panic, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

const NEEDS_ROOT: &str = "the datapath suite makes namespaces, so it must run as root";

pub struct Namespace {
    network: File,
    mounts: Option<File>,
}

impl Namespace {
    pub(super) fn new() -> Self {
        let network = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect(NEEDS_ROOT);
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let namespace = Self {
            network,
            mounts: None,
        };
        namespace.ip("link set lo up");
        namespace.sysctl("ipv4/ping_group_range", "0 0");
        namespace
    }

    /// Also has mounts of its own, and an empty `/run`.
    pub(super) fn with_own_mounts() -> Self {
        let mounts = on_own_thread(|| {
            let none = None::<&str>;
            unshare(CloneFlags::CLONE_NEWNS).expect(NEEDS_ROOT);
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
            mount(Some("run"), "/run", Some("tmpfs"), MsFlags::empty(), none).unwrap();
            File::open("/proc/thread-self/ns/mnt").unwrap()
        });
        Self {
            mounts: Some(mounts),
            ..Self::new()
        }
    }

    pub(super) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.network.as_raw_fd())
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            if let Some(mounts) = &self.mounts {
                unshare(CloneFlags::CLONE_FS).unwrap();
                setns(mounts, CloneFlags::CLONE_NEWNS).unwrap();
            }
            setns(&self.network, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        })
    }

    /// Runs `ip` commands, one a line.
    pub fn ip(&self, script: &str) {
        self.feed("ip", "-batch", script);
    }

    pub fn nft(&self, script: &str) {
        self.feed("nft", "-f", script);
    }

    /// Has a link finish the checksums that were left to it, as a NIC does and a veth does not.
    pub fn sum_in_software(&self, link: &str) {
        let output = self.run(|| {
            Command::new("ethtool")
                .args(["-K", link, "tx", "off"])
                .output()
        });
        assert!(output.expect("cannot run ethtool").status.success());
    }

    pub fn sysctl(&self, key: &str, value: &str) {
        self.run(|| fs::write(format!("/proc/sys/net/{key}"), value).unwrap());
    }

    fn feed(&self, program: &str, file_flag: &str, script: &str) {
        let output = self.run(|| {
            let mut child = Command::new(program)
                .args([file_flag, "-"])
                .stdin(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
            writeln!(child.stdin.take().unwrap(), "{script}").unwrap();
            child.wait_with_output().unwrap()
        });
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{program}: {complaint}{script}");
    }
}

/// No thread but these changes namespace, so none can be left in the wrong one.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|e| panic::resume_unwind(e))
}
