//! What Seine's links in the Node's namespace have in common.

use std::fmt::Display;
use std::thread;
use std::time::{Duration, Instant};

use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use seine_model::wiring::{DUCTS, GATEWAY_PORT, TUNNEL};
use seine_model::{Family, MacAddr, PodLink};

use crate::Error;
use crate::error::Context;
use crate::mode::Mode;
use crate::netlink::{Address, Link, NextHop, Rtnetlink};
use crate::sysctl::Sysctl;

/// The name of a new tunnel device while it is tried out beside the working one.
pub const NEXT_TUNNEL: &str = "seine-tun1";

/// The kernel may put off a carrier event for a second, and longer when it is busy.
const PATIENCE: Duration = Duration::from_secs(5);

/// Whether a name is one of those that the switch's links have.
pub fn is_switch_side(name: &str) -> bool {
    [GATEWAY_PORT, TUNNEL, NEXT_TUNNEL].contains(&name)
        || DUCTS
            .iter()
            .any(|duct| [duct.port, duct.far].contains(&name))
        || PodLink::from_name(name).is_some()
}

pub fn describe(name: &str, mac: MacAddr, mtu: u32) -> Vec<LinkAttribute> {
    vec![
        LinkAttribute::IfName(name.into()),
        LinkAttribute::Address(mac.0.into()),
        LinkAttribute::Mtu(mtu),
    ]
}

/// Names a link to an ioctl. All else in it is zero.
pub fn ioctl_request(link: &str) -> libc::ifreq {
    // SAFETY: it holds only integers and raw pointers, for which zero is a value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = link.bytes().take(libc::IFNAMSIZ - 1);
    for (slot, byte) in request.ifr_name.iter_mut().zip(name) {
        *slot = byte as libc::c_char;
    }
    request
}

pub fn ensure_mac_and_mtu(
    netlink: &mut Rtnetlink,
    mode: Mode,
    link: &Link,
    mac: MacAddr,
    mtu: u32,
) -> Result<(), Error> {
    let name = &link.name;
    if link.mac != Some(mac) {
        mode.change(format_args!("the MAC of {name}"))?;
        netlink
            .set_link(link.index, LinkAttribute::Address(mac.0.into()))
            .to(format_args!("set the MAC of {name}"))?;
    }
    let mtu = link.max_mtu.map_or(mtu, |max| mtu.min(max));
    if link.mtu != mtu {
        mode.change(format_args!("the MTU of {name}"))?;
        netlink
            .set_link(link.index, LinkAttribute::Mtu(mtu))
            .to(format_args!("set the MTU of {name} to {mtu}"))?;
    }
    Ok(())
}

/// Comes before the link is up, so that it never gets a link-local address or says anything.
pub fn ensure_sysctls(mode: Mode, link: &str, ipv6: bool) -> Result<(), Error> {
    Sysctl::of(Family::V4, link, "send_redirects").ensure(mode, 0)?;
    // Loose. On a link with no address, it also makes the Node's stack refuse all IPv4 and ARP.
    Sysctl::of(Family::V4, link, "rp_filter").ensure(mode, 2)?;

    let disable = Sysctl::of(Family::V6, link, "disable_ipv6");
    if !disable.exists() {
        return match ipv6 {
            false => Ok(()),
            true => Err(Error::system(
                format_args!("use IPv6 on {link}"),
                "the kernel has IPv6 turned off, or the MTU is below 1280",
            )),
        };
    }
    // Needed even where IPv6 is off, since a write to `all/disable_ipv6` turns it on everywhere.
    Sysctl::of(Family::V6, link, "addr_gen_mode").ensure(mode, 1)?;
    if ipv6 {
        Sysctl::of(Family::V6, link, "accept_ra").ensure(mode, 0)?;
    }
    disable.ensure(mode, (!ipv6).into())
}

pub fn ensure_flag(
    netlink: &mut Rtnetlink,
    mode: Mode,
    link: &Link,
    flag: LinkFlags,
) -> Result<(), Error> {
    if link.flags.contains(flag) {
        return Ok(());
    }
    mode.change(format_args!("the state of {}", link.name))?;
    netlink
        .set_flag(link.index, flag, true)
        .to(format_args!("set {flag:?} on {}", link.name))
}

/// Leaves the link with `wanted` and no other address.
pub fn ensure_addresses(
    netlink: &mut Rtnetlink,
    mode: Mode,
    link: &Link,
    wanted: &[Address],
) -> Result<(), Error> {
    let name = &link.name;
    let found = netlink.addresses(Some(link.index))?;
    let fits =
        |is: &Address, should: &Address| is.net == should.net && is.flags.contains(should.flags);
    for stale in found
        .iter()
        .filter(|is| !wanted.iter().any(|w| fits(is, w)))
    {
        mode.change(format_args!("address {} of {name}", stale.net))?;
        netlink.delete_address(stale)?;
    }
    // Deleting an IPv4 address takes the others of its subnet with it, so look again.
    let found = netlink.addresses(Some(link.index))?;
    for missing in wanted
        .iter()
        .filter(|w| !found.iter().any(|is| fits(is, w)))
    {
        mode.change(format_args!("address {} of {name}", missing.net))?;
        netlink
            .add_address(missing)
            .to(format_args!("add address {} to {name}", missing.net))?;
        wait_until_local(netlink, missing)?;
    }
    Ok(())
}

pub fn rename(netlink: &mut Rtnetlink, link: &Link, name: &str) -> Result<(), Error> {
    // Before Linux 6.2, only a link that is down can be renamed.
    netlink
        .set_flag(link.index, LinkFlags::Up, false)
        .and_then(|()| netlink.set_link(link.index, LinkAttribute::IfName(name.into())))
        .to(format_args!("rename {} to {name}", link.name))
}

/// A veth drops what it is given until the kernel has, in the background, noticed its carrier.
pub fn wait_until_running(netlink: &mut Rtnetlink, link: &Link) -> Result<(), Error> {
    wait(format_args!("bring {} up", link.name), || {
        Ok(netlink.existing_link(&link.name)?.running)
    })
}

/// Even with `nodad`, it is in the background that the kernel starts to receive for an IPv6 address.
pub fn wait_until_local(netlink: &mut Rtnetlink, address: &Address) -> Result<(), Error> {
    let address = address.net.addr();
    wait(format_args!("use address {address}"), || {
        Ok(address.is_ipv4() || netlink.next_hop(address)? == NextHop::Local)
    })
}

fn wait(action: impl Display, mut done: impl FnMut() -> Result<bool, Error>) -> Result<(), Error> {
    let start = Instant::now();
    let mut pause = Duration::from_micros(50);
    while !done()? {
        if start.elapsed() > PATIENCE {
            let cause = format!("the kernel was not ready after {PATIENCE:?}");
            return Err(Error::system(action, cause));
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(10));
    }
    Ok(())
}
