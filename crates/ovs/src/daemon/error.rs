//! What can go wrong with the daemons, their bridge and their connection tracker.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::Daemon;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this kernel has no openvswitch module, which ovsDatapathType: system needs. Install it \
         and run `modprobe openvswitch` on the Node, or choose datapath: ebpf, or \
         ovsDatapathType: netdev, which is much slower"
    )]
    NoModule,
    #[error("ovs-vswitchd has ended, or has not been given its flows yet")]
    Detached,
    #[error("{0} is not installed: datapath: ovs needs the image that has Open vSwitch")]
    NotInstalled(String),
    #[error("{daemon} does not answer at {}: {cause}. Is the seine-ovs Pod running?", socket.display())]
    Away {
        daemon: Daemon,
        socket: PathBuf,
        cause: io::Error,
    },
    #[error("{command} failed: {complaint}")]
    Refused { command: String, complaint: String },
    #[error("{command} did not finish within {limit:?}")]
    Stalled { command: String, limit: Duration },
    #[error("cannot understand what {command} said: {text:?}")]
    Unreadable { command: &'static str, text: String },
    #[error("{daemon} ended as it started. It said: {last_words}")]
    Stillborn { daemon: Daemon, last_words: String },
    #[error("another `seine ovs run` uses {}", .0.display())]
    RunDirInUse(PathBuf),
    #[error(
        "another ovs-vswitchd runs on this Node, at {0}. The two would take each other's ports, so \
         stop that one first"
    )]
    OtherSwitch(String),
    #[error("the bridge {0} is not Seine's: delete it, or set ovsBridge to another name")]
    ForeignBridge(String),
    #[error("Open vSwitch cannot make the bridge {name}: {cause}. Does a link have that name?")]
    BadBridge { name: String, cause: String },
    #[error("Open vSwitch cannot use {name} as a port: {cause}")]
    BadPort { name: String, cause: String },
    #[error("the bridge has no free port number")]
    NoPortNumber,
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
}

impl Error {
    /// For `map_err`.
    pub(crate) fn failed_to<E: Into<io::Error>>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| Self::System {
            action: action.to_string(),
            cause: cause.into(),
        }
    }

    pub(crate) fn unreadable(command: &'static str, text: &str) -> Self {
        Self::Unreadable {
            command,
            text: excerpt(text),
        }
    }

    pub(super) fn refused(command: &str, complaint: &str) -> Self {
        Self::Refused {
            command: command.to_owned(),
            complaint: excerpt(complaint),
        }
    }
}

/// One line that fits a log: a complaint can quote a whole bundle.
fn excerpt(text: &str) -> String {
    let words = text.split_whitespace();
    let spaced = words.flat_map(|word| " ".chars().chain(word.chars()));
    spaced.skip(1).take(1000).collect()
}
