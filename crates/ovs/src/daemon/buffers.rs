//! The userspace datapath reads each port from a packet socket, which it leaves at the kernel's
//! default size. That holds some 250 small frames, and loses the rest of a burst.

use std::os::fd::{AsRawFd, RawFd};
use std::{fs, io};

use nix::sys::socket::{
    AddressFamily, SockaddrLike, SockaddrStorage, getsockname, setsockopt, sockopt,
};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// A limit, not an allocation.
const SIZE: usize = 4 << 20;

/// Enlarges the buffer of each packet socket that this child process has.
pub fn enlarge(process: u32) -> io::Result<()> {
    let pid = Pid::from_raw(process.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
    let handle = pidfd_open(pid, PidfdFlags::empty())?;
    let entries = fs::read_dir(format!("/proc/{process}/fd"))?.flatten();
    for number in entries.filter_map(|it| it.file_name().to_str()?.parse::<RawFd>().ok()) {
        let file = match pidfd_getfd(&handle, number, PidfdGetfdFlags::empty()) {
            Ok(file) => file,
            // It has been closed meanwhile.
            Err(rustix::io::Errno::BADF) => continue,
            Err(error) => return Err(error.into()),
        };
        let name = getsockname::<SockaddrStorage>(file.as_raw_fd());
        if name.is_ok_and(|name| name.family() == Some(AddressFamily::Packet)) {
            setsockopt(&file, sockopt::RcvBufForce, &SIZE)?;
        }
    }
    Ok(())
}
