//! Both ends of a survey's SCTP probes, on raw sockets: an INIT, and its INIT ACK or refusal.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};
use seine_model::Protocol;
use socket2::Type;

use super::probe::sent;
use super::{Cell, Seen};
use crate::packet::raw_payload;
use crate::sctp::{self, ABORT, INIT, INIT_ACK};
use crate::{Greeting, Server, Stack};

pub(super) fn ruled_out() -> Option<&'static str> {
    if Path::new("/proc/net/sctp").exists() {
        Some("the kernel's own SCTP would abort what raw sockets open")
    } else if !Path::new("/proc/sys/net/netfilter/nf_conntrack_sctp_timeout_closed").exists() {
        Some("conntrack cannot translate it")
    } else {
        None
    }
}

/// A stack's sockets at one of its addresses. Raw, but `UdpSocket` has the safe `recv_from`.
struct End {
    sctp: UdpSocket,
    icmp: UdpSocket,
}

impl End {
    fn open(stack: &Stack, address: IpAddr) -> Result<Self> {
        let address = SocketAddr::new(address, 0);
        let open = |protocol: i32| -> Result<UdpSocket> {
            let socket = stack.socket(address, Type::RAW, Some(protocol.into()))?;
            socket.bind(&address.into())?;
            socket.set_nonblocking(true)?;
            setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20))?;
            setsockopt(&socket, sockopt::SndBufForce, &(16 << 20))?;
            Ok(socket.into())
        };
        Ok(Self {
            sctp: open(libc::IPPROTO_SCTP)?,
            icmp: open(match address {
                SocketAddr::V4(_) => libc::IPPROTO_ICMP,
                SocketAddr::V6(_) => libc::IPPROTO_ICMPV6,
            })?,
        })
    }
}

pub(super) struct Sctp<'a> {
    ends: BTreeMap<IpAddr, End>,
    servers: &'a [&'a Server],
    /// The index of each cell, by its source and what it dialled.
    cells: BTreeMap<(SocketAddr, SocketAddr), usize>,
    /// Each INIT's tag is this plus its cell's index. No translation changes it.
    first_tag: u32,
    arrived: BTreeMap<usize, Greeting>,
}

impl<'a> Sctp<'a> {
    pub fn send(cells: &[Cell], stacks: &[&Stack], servers: &'a [&'a Server]) -> Result<Self> {
        let mut this = Self {
            ends: BTreeMap::new(),
            servers,
            cells: BTreeMap::new(),
            first_tag: fastrand::u32(2..1 << 31),
            arrived: BTreeMap::new(),
        };
        let own = || {
            let all = cells.iter().enumerate();
            all.filter(|(_, cell)| cell.protocol == Protocol::Sctp)
        };
        let clients = own().map(|(_, cell)| cell.row.from);
        for stack in clients.chain(stacks.iter().copied()) {
            for &address in &stack.addresses {
                if let Entry::Vacant(entry) = this.ends.entry(address) {
                    entry.insert(End::open(stack, address)?);
                }
            }
        }
        for (index, cell) in own() {
            let from = SocketAddr::new(cell.row.from.address_for(cell.to), cell.source_port);
            let tag = this.first_tag + u32::try_from(index)?;
            let init = sctp::packet(from.port(), cell.to.port(), INIT, tag);
            sent(this.ends[&from.ip()].sctp.send_to(&init, (cell.to.ip(), 0)))?;
            this.cells.insert((from, cell.to), index);
        }
        Ok(this)
    }

    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let ends = self.ends.values();
        ends.flat_map(|end| [end.sctp.as_fd(), end.icmp.as_fd()])
    }

    /// Answers the INITs that have reached a server, and notes what has come back to a client.
    pub fn receive(&mut self, cells: &mut [Cell]) -> Result<()> {
        for (&own, end) in &self.ends {
            while let Some((sender, packet)) = next(&end.sctp)? {
                let Some((source, destination)) = ports(&packet) else {
                    continue;
                };
                let (here, there) = ((own, destination).into(), (sender, source).into());
                let seen = match (packet.get(12), self.cells.get(&(here, there))) {
                    (Some(&INIT), _) => {
                        let mut servers = self.servers.iter();
                        if let Some(server) = servers.find(|one| one.addresses.contains(&here))
                            && let Some(tag) = sctp::initiate_tag(&packet)
                        {
                            let greeting = Greeting {
                                server: server.name.clone(),
                                source: sender,
                            };
                            let index = tag.wrapping_sub(self.first_tag) as usize;
                            self.arrived.insert(index, greeting);
                            let answer = sctp::packet(destination, source, INIT_ACK, tag);
                            sent(end.sctp.send_to(&answer, (sender, 0)))?;
                        }
                        continue;
                    }
                    (None, _) | (_, None) => continue,
                    _ if !sctp::has_valid_checksum(&packet) => Seen::Other("bad checksum".into()),
                    (Some(&ABORT), _) => Seen::Refusal,
                    (_, Some(index)) => match self.arrived.get(index) {
                        Some(greeting) => Seen::Answer(greeting.clone()),
                        None => Seen::Other("an answer from no server".into()),
                    },
                };
                cells[self.cells[&(here, there)]].seen = seen;
            }
            while let Some((_, message)) = next(&end.icmp)? {
                if let Some(&index) = refused(own, &message).and_then(|key| self.cells.get(&key)) {
                    cells[index].seen = Seen::Refusal;
                }
            }
        }
        Ok(())
    }

    /// Tells a lost answer from a dropped INIT.
    pub fn note_unanswered(&self, cells: &mut [Cell]) {
        for (&index, Greeting { server, source }) in &self.arrived {
            if let Some(cell) = cells
                .get_mut(index)
                .filter(|cell| cell.seen == Seen::Silence)
            {
                cell.seen = Seen::Other(format!("reached {server} as {source}, then silence"));
            }
        }
    }
}

/// The sender and payload of a packet that is waiting.
fn next(socket: &UdpSocket) -> Result<Option<(IpAddr, Vec<u8>)>> {
    let mut buffer = [0; 256];
    let (length, sender) = match socket.recv_from(&mut buffer) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
        received => received?,
    };
    let payload = raw_payload(&buffer[..length], sender.is_ipv6());
    Ok(Some((sender.ip(), payload.into())))
}

fn ports(packet: &[u8]) -> Option<(u16, u16)> {
    let [a, b, c, d] = *packet.first_chunk()?;
    Some((u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
}

/// The two ends of the SCTP packet that a "port unreachable" quotes.
fn refused(own: IpAddr, message: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    let (head, quoted) = message.split_at_checked(8)?;
    let (kind, protocol, to, rest) = match own {
        IpAddr::V4(_) => {
            let to = IpAddr::from(*quoted.get(16..)?.first_chunk::<4>()?);
            ([3, 3], quoted[9], to, quoted.get(20..)?)
        }
        IpAddr::V6(_) => {
            let to = IpAddr::from(*quoted.get(24..)?.first_chunk::<16>()?);
            ([1, 4], quoted[6], to, quoted.get(40..)?)
        }
    };
    let (source, destination) = ports(rest)?;
    (head[..2] == kind && protocol == Protocol::Sctp.number())
        .then(|| ((own, source).into(), (to, destination).into()))
}
