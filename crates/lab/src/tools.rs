//! Finding the programs that the lab runs, and installing them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::Context;
use crate::{Datapath, Error, Result};

/// Where the set-up script puts programs. It comes before PATH, which may hold other versions.
const INSTALLED: &str = "/usr/local/lib/seine-lab/bin";
const SYSTEM: [&str; 5] = ["/usr/local/sbin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
const CNI: [&str; 3] = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"];

pub const ON_CONTROL_PLANE: [&str; 4] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];
pub const ON_NODES: [&str; 6] = [
    "containerd",
    "containerd-shim-runc-v2",
    "ctr",
    "runc",
    "kubelet",
    "kube-proxy",
];
const ON_MACHINE: [&str; 10] = [
    "kubectl",
    "helm",
    "ip",
    "nsenter",
    "busybox",
    "nft",
    "iptables-nft",
    "iptables-legacy",
    "gzip",
    "ldd",
];
/// What the image variant has of Open vSwitch.
pub const OPEN_VSWITCH: [&str; 6] = [
    "ovsdb-server",
    "ovs-vswitchd",
    "ovsdb-tool",
    "ovs-vsctl",
    "ovs-ofctl",
    "ovs-appctl",
];
pub const CNI_PLUGINS: [&str; 3] = ["loopback", "bridge", "host-local"];

fn first_with(name: &str, dirs: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    let mut paths = dirs.into_iter().map(|dir| dir.join(name));
    paths.find(|path| path.is_absolute() && path.is_file())
}

pub fn find(name: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = [INSTALLED.into()].into_iter();
    let dirs = dirs
        .chain(env::split_paths(&path))
        .chain(SYSTEM.map(PathBuf::from));
    first_with(name, dirs).ok_or_else(|| Error::Missing(vec![name.into()]))
}

pub fn find_cni_plugin(name: &str) -> Result<PathBuf> {
    first_with(name, CNI.map(PathBuf::from))
        .ok_or_else(|| Error::Missing(vec![format!("the CNI plugin {name}")]))
}

pub fn command(name: &str) -> Result<Command> {
    find(name).map(Command::new)
}

/// Fails with everything that is missing at once.
pub fn check(datapath: Datapath) -> Result<()> {
    let switch = OPEN_VSWITCH
        .into_iter()
        .filter(|_| datapath == Datapath::Ovs);
    let programs = ON_CONTROL_PLANE
        .into_iter()
        .chain(ON_NODES)
        .chain(ON_MACHINE)
        .chain(switch);
    let mut missing = Vec::new();
    for found in programs.map(find).chain(CNI_PLUGINS.map(find_cni_plugin)) {
        if let Err(Error::Missing(names)) = found {
            missing.extend(names);
        }
    }
    if missing.is_empty() {
        Ok(())
    } else {
        Err(Error::Missing(missing))
    }
}

/// One of Seine's own programs, from `folder` or else from beside the running program.
pub fn own_binary(folder: Option<&Path>, name: &str) -> Result<PathBuf> {
    let mut path = match folder {
        Some(folder) => folder.to_owned(),
        None => {
            let mut path = env::current_exe().could_not("find the running program")?;
            path.pop();
            if path.ends_with("deps") {
                path.pop();
            }
            path
        }
    };
    path.push(name);
    if path.is_file() {
        return Ok(path);
    }
    Err(Error::Invalid(format!(
        "{} is missing; seine, seine-cni and seine-lab belong in one folder, so build or install \
         both packages, as with `cargo build -p seine -p seine-lab`",
        path.display()
    )))
}

/// Installs the programs that the lab needs, reporting on standard error.
pub fn setup() -> Result<()> {
    let script = include_str!("../../../scripts/setup");
    let status = Command::new("bash")
        .args(["-c", script, "setup", "--lab-only"])
        .status()
        .could_not("run bash")?;
    if !status.success() {
        return Err(Error::Failed("set-up did not finish".into()));
    }
    check(Datapath::Ovs)
}
