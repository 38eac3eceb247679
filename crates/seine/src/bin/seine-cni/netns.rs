//! Opens the sandbox's network namespace, which the agent's container has no path to.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use nix::libc;
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};
use seine_api::cni::{Code, Error};

pub fn open(path: &str) -> Result<OwnedFd, Error> {
    let invalid = |reason: &dyn std::fmt::Display| {
        Error::new(Code::INVALID_ENVIRONMENT, "invalid CNI_NETNS")
            .because(format!("{path:?}: {reason}"))
    };
    // Without the flag, a path that names a FIFO would block for ever.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::new(
                Code::UNKNOWN_CONTAINER,
                format!("CNI_NETNS {path:?} does not exist"),
            ),
            _ => invalid(&error),
        })?;
    if !is_network_namespace(&file) {
        return Err(invalid(&"not a network namespace"));
    }
    // A Pod's default route must never land on the Node itself.
    let theirs = file.metadata().map_err(|error| invalid(&error))?;
    let ours = fs::metadata("/proc/self/ns/net");
    if ours.is_ok_and(|ours| (ours.dev(), ours.ino()) == (theirs.dev(), theirs.ino())) {
        return Err(invalid(&"the Node's own network namespace"));
    }
    Ok(file.into())
}

fn is_network_namespace(file: &File) -> bool {
    fstatfs(file).is_ok_and(|filesystem| filesystem.filesystem_type() == NSFS_MAGIC)
        // SAFETY: the descriptor is a namespace, on which this request takes no argument.
        && unsafe { libc::ioctl(file.as_raw_fd(), libc::NS_GET_NSTYPE) } == libc::CLONE_NEWNET
}
