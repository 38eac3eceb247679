//! Removes what agents have put on this Node. It can be run again after a failure.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use crate::{RUN_DIR, cni, datapath};

// As the chart has them. They are not options, since the first is removed with all that is in it.
const STATE_DIR: &str = "/var/lib/seine";
const SWITCH_DIR: &str = "/run/seine/ovs";
const CNI_CONF_DIR: &str = "/etc/cni/net.d";

#[derive(Clone, Debug)]
pub struct Options {
    pub cni_bin_dir: PathBuf,
    /// Go on although Pods would lose their network.
    pub force: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Complete,
    /// The Node ran Open vSwitch, whose own datapath and links last until a reboot.
    SwitchRemains,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("this needs root; run it with sudo")]
    NotRoot,
    #[error(
        "an agent is running on this Node, and would put everything back; run `helm uninstall` first"
    )]
    AgentRuns,
    #[error("Seine's Open vSwitch is running on this Node; wait until its seine-ovs Pod has gone")]
    SwitchRuns,
    #[error(
        "{0} of this Node's Pods would lose their network; drain the Node while its agent runs, or add --force"
    )]
    PodsRun(usize),
    #[error("cannot remove {}", path.display())]
    Remove { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Host(#[from] seine_host::Error),
    #[error(transparent)]
    Ebpf(#[from] seine_ebpf::Error),
}

/// Changes nothing if it refuses.
pub fn run(options: &Options) -> Result<Outcome, Error> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    if UnixStream::connect(seine_api::cni::SOCKET).is_ok() {
        return Err(Error::AgentRuns);
    }
    if seine_ovs::daemon::RunDir::new(SWITCH_DIR).check().is_ok() {
        return Err(Error::SwitchRuns);
    }
    match seine_host::attached_pods()? {
        pods @ 1.. if !options.force => return Err(Error::PodsRun(pods)),
        _ => {}
    }
    let outcome = match datapath::is_claimed_by_ovs() {
        true => Outcome::SwitchRemains,
        false => Outcome::Complete,
    };
    // First, so that the runtime gives new Pods to another plugin.
    remove(&Path::new(CNI_CONF_DIR).join(cni::CONFIG_NAME))?;
    seine_host::remove_everything()?;
    seine_ebpf::remove_everything(Path::new(datapath::BPFFS))?;
    remove(&options.cni_bin_dir.join(cni::PLUGIN))?;
    remove(Path::new(STATE_DIR))?;
    remove(Path::new(RUN_DIR))?;
    Ok(outcome)
}

fn remove(path: &Path) -> Result<(), Error> {
    let removed = match path.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    };
    match removed {
        Err(source) if source.kind() != ErrorKind::NotFound => Err(Error::Remove {
            path: path.to_owned(),
            source,
        }),
        _ => Ok(()),
    }
}
