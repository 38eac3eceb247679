//! The receiving end: raw sockets that see what reaches a target, answered or not.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Type;

use super::probe::{Probe, protocol};
use super::{Outcome, Path, Port};
use crate::{packet, sctp};

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// A target's name, a port, and whether the family is IPv6.
type Key<'a> = (&'a str, Port, bool);

pub struct Taps<'a>(BTreeMap<Key<'a>, Tap>);

struct Tap {
    /// Raw, but `UdpSocket` has the safe `recv_from`.
    socket: UdpSocket,
    senders: BTreeSet<SocketAddr>,
}

fn key<'a>(path: &Path<'a>) -> Key<'a> {
    (&path.to.name, path.port, path.ipv6)
}

impl<'a> Taps<'a> {
    pub fn open(paths: &[Path<'a>]) -> Result<Self> {
        let mut taps = BTreeMap::new();
        for path in paths {
            if let Entry::Vacant(entry) = taps.entry(key(path)) {
                let protocol = protocol(path.port, path.ipv6).into();
                let stack = &path.to.stack;
                let socket = stack.socket(path.dialled(), Type::RAW, Some(protocol))?;
                socket.set_nonblocking(true)?;
                // It gets every packet of its protocol, and must lose none.
                setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20))?;
                entry.insert(Tap {
                    socket: socket.into(),
                    senders: BTreeSet::new(),
                });
            }
        }
        Ok(Self(taps))
    }

    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.values().map(|tap| tap.socket.as_fd())
    }

    /// Notes what has arrived, and answers SCTP, for which there is no server.
    pub fn read(&mut self) -> Result<()> {
        let mut buffer = [0; 128];
        for (&(_, port, ipv6), tap) in &mut self.0 {
            loop {
                let (length, sender) = match tap.socket.recv_from(&mut buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    received => received?,
                };
                let payload = packet::raw_payload(&buffer[..length], ipv6);
                if let Some(source) = opener(port, ipv6, payload) {
                    tap.senders.insert(SocketAddr::new(sender.ip(), source));
                    if let Port::Sctp(number) = port {
                        tap.socket.send_to(&sctp::answer(number, source), sender)?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn outcomes(&self, paths: &[Path], probes: &[Probe]) -> Vec<Outcome> {
        let answered = |probe: &Probe| probe.answer == Some(Outcome::Connected);
        let arrived = |path: &Path, probe: &Probe| {
            let senders = &self.0[&key(path)].senders;
            senders.contains(&probe.source)
        };
        // A probe whose source was translated cannot be told by it, so count: each arrival must be
        // from a known source, or belong to a probe that connected.
        let mut strays: BTreeMap<_, _> = (self.0.iter())
            .map(|(key, tap)| (*key, tap.senders.len() as isize))
            .collect();
        for (path, probe) in paths.iter().zip(probes) {
            if arrived(path, probe) || answered(probe) {
                *strays.entry(key(path)).or_default() -= 1;
            }
        }
        let outcome = |(path, probe): (&Path, &Probe)| match probe.answer {
            Some(outcome @ (Outcome::Connected | Outcome::Late)) => outcome,
            _ if arrived(path, probe) || strays[&key(path)] > 0 => Outcome::Leaked,
            answer => answer.unwrap_or(Outcome::Dropped),
        };
        paths.iter().zip(probes).map(outcome).collect()
    }
}

/// The source port or identifier of a packet that opens a connection to `port`.
fn opener(port: Port, ipv6: bool, payload: &[u8]) -> Option<u16> {
    let word = |at| {
        Some(u16::from_be_bytes([
            *payload.get(at)?,
            *payload.get(at + 1)?,
        ]))
    };
    let (opens, source) = match port {
        Port::Tcp(number) => (
            word(2)? == number && payload.get(13)? & (SYN | ACK) == SYN,
            word(0),
        ),
        Port::Udp(number) | Port::Sctp(number) => (word(2)? == number, word(0)),
        Port::Ping => (*payload.first()? == if ipv6 { 128 } else { 8 }, word(4)),
    };
    source.filter(|_| opens)
}
