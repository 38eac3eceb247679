//! A link's TX checksum offload.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

use crate::error::Context;
use crate::mode::Mode;
use crate::{Error, links};

const ETHTOOL_GTXCSUM: u32 = 0x16;
const ETHTOOL_STXCSUM: u32 = 0x17;

/// `socket` is any socket in the link's namespace.
pub fn ensure_tx_checksum(
    socket: BorrowedFd<'_>,
    mode: Mode,
    link: &str,
    on: bool,
) -> Result<(), Error> {
    let now = ethtool(socket, link, ETHTOOL_GTXCSUM, 0)
        .to(format_args!("read the TX checksum offload of {link}"))?;
    if (now != 0) != on {
        mode.change(format_args!("the TX checksum offload of {link}"))?;
        ethtool(socket, link, ETHTOOL_STXCSUM, on.into())
            .to(format_args!("set the TX checksum offload of {link}"))?;
    }
    Ok(())
}

fn ethtool(socket: BorrowedFd<'_>, link: &str, command: u32, data: u32) -> nix::Result<u32> {
    // The layout of `struct ethtool_value`.
    let mut value = [command, data];
    let mut request = links::ioctl_request(link);
    request.ifr_ifru.ifru_data = value.as_mut_ptr().cast();
    // SAFETY: both commands touch only `request` and the `ethtool_value` that it points to, and
    // both of those outlive the call.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
    Errno::result(result).map(|_| value[1])
}
