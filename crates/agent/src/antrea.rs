//! Keeps the agent off a Node on which Antrea's runs. Both would hand out the Node's Pod addresses.

use std::fs;

use crate::Error;

/// The end of the path at which Antrea's agent serves its CNI plugin.
const SOCKET: &str = "/run/antrea/cni.sock";

/// An open socket shows in its network namespace even if its file is in another container, and a
/// file that an ended agent left does not.
pub fn require_absent() -> Result<(), Error> {
    let sockets = fs::read("/proc/net/unix").map_err(Error::Sockets)?;
    let mut lines = sockets.split(|byte| *byte == b'\n');
    match lines.any(|line| line.ends_with(SOCKET.as_bytes())) {
        true => Err(Error::AntreaRuns),
        false => Ok(()),
    }
}
