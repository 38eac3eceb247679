//! `ovsdb-server` and `ovs-vswitchd`: how they are run, and how they are spoken to.

mod buffers;
mod control;
mod database;
mod error;
mod kernel;
pub mod ovsdb;
mod process;
mod supervisor;
mod tool;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

pub use self::control::Control;
pub(crate) use self::control::connect;
pub use self::error::Error;
pub use self::kernel::require_module;
use self::ovsdb::{RESTORE_WAIT, ROOT};
pub use self::process::Daemon;
pub use self::supervisor::{Stopper, Supervisor};

/// The folder with the database and every socket. The daemons and the agent share nothing else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunDir(PathBuf);

impl RunDir {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where a bridge speaks OpenFlow.
    pub fn management_socket(&self, bridge: &str) -> PathBuf {
        self.0.join(format!("{bridge}.mgmt"))
    }

    /// Opens a connection to `ovs-vswitchd`.
    pub fn connect(&self) -> Result<Control, Error> {
        Control::open(Daemon::Switch, &self.control_socket(Daemon::Switch))
    }

    pub(crate) fn database(&self) -> Result<ovsdb::Database, Error> {
        let server = Control::open(Daemon::Database, &self.database_socket())?;
        Ok(ovsdb::Database::new(self.clone(), server))
    }

    /// Does what `ovs-appctl` does, without a process.
    pub fn call(&self, command: &str, arguments: &[&str]) -> Result<String, Error> {
        self.connect()?.call(command, arguments)
    }

    /// Succeeds if both daemons answer, with or without flows.
    pub fn check(&self) -> Result<(), Error> {
        self.ping(Daemon::Database)?;
        self.ping(Daemon::Switch)
    }

    /// Whether `ovs-vswitchd` handles no packet, for lack of its flows.
    pub fn is_waiting(&self) -> Result<bool, Error> {
        #[derive(Deserialize)]
        struct Root {
            other_config: ovsdb::Map,
        }
        let mut roots = self.database()?.select::<Root>(ROOT, &["other_config"])?;
        Ok((roots.pop()).is_some_and(|root| root.other_config.get(RESTORE_WAIT) == Some("true")))
    }

    /// `socket` is a bridge's management socket.
    pub(crate) fn ofctl(
        &self,
        socket: &Path,
        command: &str,
        argument: Option<&str>,
        input: &str,
    ) -> Result<String, Error> {
        let bridge = format!("unix:{}", socket.display());
        let mut arguments = vec!["--no-names", "-O", "OpenFlow15", command, &bridge];
        arguments.extend(argument);
        self.run("ovs-ofctl", &arguments, input)
    }

    /// Runs one of Open vSwitch's programs to its end, and returns its output.
    pub fn run(&self, program: &str, arguments: &[&str], input: &str) -> Result<String, Error> {
        tool::run(self.command(program).args(arguments), input, tool::PATIENCE)
    }

    fn ping(&self, daemon: Daemon) -> Result<(), Error> {
        let mut control = Control::open(daemon, &self.control_socket(daemon))?;
        control.call("version", &[]).map(drop)
    }

    fn control_socket(&self, daemon: Daemon) -> PathBuf {
        self.0.join(format!("{daemon}.ctl"))
    }

    fn database_socket(&self) -> PathBuf {
        self.0.join("db.sock")
    }

    /// A program that looks for sockets here, and uses no file of the host's Open vSwitch.
    fn command(&self, program: &str) -> Command {
        let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
        path.push(":/usr/local/sbin:/usr/sbin");
        let mut command = Command::new(program);
        command.env("PATH", path).env("OVS_SYSLOG_METHOD", "null");
        for folder in ["OVS_RUNDIR", "OVS_DBDIR", "OVS_LOGDIR", "OVS_SYSCONFDIR"] {
            command.env(folder, &self.0);
        }
        command
    }
}
