//! A packet socket that hears only who claims an address.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libc::{
    BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_MISC, BPF_RET, BPF_TAX, BPF_W,
    BPF_X,
};
use nix::errno::Errno;
use nix::sys::socket::{LinkAddr, MsgFlags, SockaddrLike, bind, recvfrom, sendto};
use seine_model::{Family, MacAddr};
use socket2::{Domain, SockFilter, Socket, Type};

use super::packets::ADVERTISEMENT;
use crate::links;

/// It is bound to no link, so it outlives any.
#[derive(Debug)]
pub struct PacketSocket {
    socket: Socket,
    protocol: u16,
}

impl PacketSocket {
    pub fn open(family: Family) -> io::Result<Self> {
        let (protocol, filter) = match family {
            Family::V4 => (libc::ETH_P_ARP, ARP_FILTER),
            Family::V6 => (libc::ETH_P_IPV6, ADVERTISEMENT_FILTER),
        };
        let protocol = protocol as u16;
        // It hears nothing until it has a protocol, so nothing gets past the filter.
        let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        socket.attach_filter(filter)?;
        bind(
            socket.as_raw_fd(),
            &link_address(protocol, 0, MacAddr([0; 6]))?,
        )?;
        Ok(Self { socket, protocol })
    }

    pub fn send(&self, link: u32, to: MacAddr, packet: &[u8]) -> nix::Result<()> {
        let to = link_address(self.protocol, link, to)?;
        sendto(self.socket.as_raw_fd(), packet, &to, MsgFlags::empty()).map(drop)
    }

    /// The next packet and the index of its link, if one is waiting.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<(&'a [u8], usize)> {
        let (length, from) = recvfrom::<LinkAddr>(self.socket.as_raw_fd(), buffer).ok()?;
        Some((buffer.get(..length)?, from.map_or(0, |from| from.ifindex())))
    }

    /// A link's index, and its MAC if it is Ethernet. Netlink would wait for a lock that the kernel
    /// can hold for a long time, as when it removes a namespace.
    pub fn link(&self, name: &str) -> nix::Result<(u32, Option<MacAddr>)> {
        let ask = |command| {
            let mut request = links::ioctl_request(name);
            // SAFETY: both commands touch only `request`, which outlives the call.
            let result =
                unsafe { libc::ioctl(self.socket.as_raw_fd(), command as _, &mut request) };
            Errno::result(result).map(|_| request.ifr_ifru)
        };
        let (index, hardware) = (ask(libc::SIOCGIFINDEX)?, ask(libc::SIOCGIFHWADDR)?);
        // SAFETY: these are the members that the commands fill.
        let (index, hardware) = unsafe { (index.ifru_ifindex, hardware.ifru_hwaddr) };
        let mac = MacAddr(std::array::from_fn(|at| hardware.sa_data[at] as u8));
        Ok((
            index as u32,
            (hardware.sa_family == libc::ARPHRD_ETHER).then_some(mac),
        ))
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn link_address(
    protocol: u16,
    link: u32,
    MacAddr([a, b, c, d, e, f]): MacAddr,
) -> nix::Result<LinkAddr> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: link as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr: [a, b, c, d, e, f, 0, 0],
    };
    let length = Some(size_of_val(&address) as libc::socklen_t);
    // SAFETY: the pointer is to a whole `sockaddr_ll`, which is copied.
    unsafe { LinkAddr::from_raw((&raw const address).cast(), length) }.ok_or(Errno::EINVAL)
}

/// Offsets count from the network header.
const fn load(size: u32, offset: u32) -> SockFilter {
    SockFilter::new((BPF_LD | BPF_ABS | size) as u16, 0, 0, offset)
}

/// Skips `yes` or `no` instructions.
const fn jump(test: u32, value: u32, yes: u8, no: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | test) as u16, yes, no, value)
}

const PACKET_TYPE: SockFilter = load(BPF_W, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32);
/// The first of the types of packet that are for other hosts, or from this one.
const NOT_FOR_US: u32 = libc::PACKET_OTHERHOST as u32;
const KEEP: SockFilter = SockFilter::new(BPF_RET as u16, 0, 0, u32::MAX);
const DROP: SockFilter = SockFilter::new(BPF_RET as u16, 0, 0, 0);

/// Keeps answers to probes, whose target is 0.0.0.0, and announcements, whose target is the sender.
const ARP_FILTER: &[SockFilter] = &[
    PACKET_TYPE,
    jump(BPF_JGE, NOT_FOR_US, 6, 0),
    load(BPF_W, 24), // The target's address.
    jump(BPF_JEQ, 0, 3, 0),
    SockFilter::new((BPF_MISC | BPF_TAX) as u16, 0, 0, 0),
    load(BPF_W, 14), // The sender's.
    jump(BPF_JEQ | BPF_X, 0, 0, 1),
    KEEP,
    DROP,
];

/// Keeps advertisements with an option. Those that merely confirm a neighbour have none.
const ADVERTISEMENT_FILTER: &[SockFilter] = &[
    load(BPF_B, 6), // The next header.
    jump(BPF_JEQ, libc::IPPROTO_ICMPV6 as u32, 0, 7),
    load(BPF_B, 40), // The ICMPv6 type.
    jump(BPF_JEQ, ADVERTISEMENT as u32, 0, 5),
    load(BPF_H, 4), // The payload's length.
    jump(BPF_JGE, 32, 0, 3),
    PACKET_TYPE,
    jump(BPF_JGE, NOT_FOR_US, 1, 0),
    KEEP,
    DROP,
];
