//! What can go wrong between the agent and the kernel's BPF subsystem.

use std::io;
use std::path::PathBuf;

use seine_model::policy::Direction;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot mount the BPF file system on {path}; the agent must be privileged")]
    Mount { path: PathBuf, source: nix::Error },
    #[error("cannot use the pinned maps at {path}")]
    Pins { path: PathBuf, source: io::Error },
    #[error("cannot load the eBPF programs, which need a privileged agent and Linux 6.1 or later")]
    Load(#[source] libbpf_rs::Error),
    #[error("cannot use the eBPF map {name}")]
    Map {
        name: String,
        source: libbpf_rs::Error,
    },
    #[error("the pinned eBPF map {name} has a layout that this version does not know")]
    Layout { name: String },
    #[error("cannot list the links")]
    Links { source: nix::Error },
    #[error("cannot take the eBPF program off link {link}")]
    Detach {
        link: String,
        source: libbpf_rs::Error,
    },
    #[error("cannot find link {link}")]
    Link { link: String, source: nix::Error },
    #[error(
        "cannot attach to link {link}; the kernel needs the clsact qdisc and the bpf classifier"
    )]
    Attach {
        link: String,
        source: libbpf_rs::Error,
    },
    #[error("cannot find the eBPF programs that are being replaced")]
    Former(#[source] libbpf_rs::Error),
    #[error("cannot read the events of the eBPF programs")]
    Events(#[source] libbpf_rs::Error),
    #[error("cannot run upkeep on the connection table")]
    Upkeep(#[source] libbpf_rs::Error),
    #[error("{needed} entries are needed and {key} is {capacity}; raise it")]
    Full {
        key: &'static str,
        needed: usize,
        capacity: u32,
    },
    #[error(
        "its {} rules do not fit, so the Pod is isolated in that direction: at least {needed} \
         entries are needed and ebpf.maxPolicyEntries is {capacity}; raise it",
        direction.name()
    )]
    PolicyFull {
        direction: Direction,
        needed: usize,
        capacity: u32,
    },
}
