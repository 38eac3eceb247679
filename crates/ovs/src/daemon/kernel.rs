//! What the kernel must have, and must not, for `ovs-vswitchd` to work in this network namespace.

use std::fs;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};
use nix::time::ClockId;

use super::Error;
use crate::DatapathType;

/// The size of `struct nlmsghdr`.
const HEADER: usize = 16;

/// Asking for the module's netlink family makes the kernel load it, if the Node has it.
pub fn require_module(datapath: DatapathType) -> Result<(), Error> {
    if datapath == DatapathType::Netdev {
        return Ok(());
    }
    match find_family("ovs_datapath") {
        Err(Errno::ENOENT) => Err(Error::NoModule),
        found => found.map_err(Error::failed_to("ask for the openvswitch module")),
    }
}

fn find_family(name: &str) -> Result<(), Errno> {
    let attribute = 4 + name.len() + 1;
    let length = HEADER + 4 + attribute.next_multiple_of(4);
    let mut request = [
        &(length as u32).to_ne_bytes()[..],
        &(libc::GENL_ID_CTRL as u16).to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0],
        &(attribute as u16).to_ne_bytes(),
        &(libc::CTRL_ATTR_FAMILY_NAME as u16).to_ne_bytes(),
        name.as_bytes(),
    ]
    .concat();
    request.resize(length, 0);

    let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkGeneric);
    let netlink = socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
    send(netlink.as_raw_fd(), &request, MsgFlags::empty())?;
    let mut reply = [0; HEADER + 4];
    recv(netlink.as_raw_fd(), &mut reply, MsgFlags::empty())?;
    let [_, _, _, _, kind_0, kind_1, .., a, b, c, d] = reply;
    if i32::from(u16::from_ne_bytes([kind_0, kind_1])) == libc::NLMSG_ERROR {
        return Err(Errno::from_raw(-i32::from_ne_bytes([a, b, c, d])));
    }
    Ok(())
}

/// Every `ovs-vswitchd` takes the namespace's one datapath for its own, and removes the ports that
/// it does not know. Its control socket shows here even if its files are in another container.
pub fn require_no_other_switch() -> Result<(), Error> {
    let sockets = fs::read("/proc/thread-self/net/unix");
    let sockets = sockets.map_err(Error::failed_to("list the Node's sockets"))?;
    let sockets = String::from_utf8_lossy(&sockets);
    let mut paths = sockets.lines().filter_map(|line| line.rsplit(' ').next());
    match paths.find(|path| path.contains("/ovs-vswitchd.") && path.ends_with(".ctl")) {
        Some(path) => Err(Error::OtherSwitch(path.to_owned())),
        None => Ok(()),
    }
}

/// In the first ten seconds after boot, `ovs-vswitchd` 3.1 counts no processor. It would then open no
/// socket for the kernel's upcalls, and never forward a packet.
pub fn outwait_boot(datapath: DatapathType) {
    const YOUNG: Duration = Duration::from_secs(10);
    if datapath == DatapathType::System
        && let Ok(uptime) = ClockId::CLOCK_MONOTONIC.now()
    {
        thread::sleep(YOUNG.saturating_sub(uptime.into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_says_which_families_it_has() {
        assert_eq!(find_family("nlctrl"), Ok(()));
        assert_eq!(find_family("seine_has_none"), Err(Errno::ENOENT));
    }
}
