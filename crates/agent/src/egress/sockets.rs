//! The gossip thread's sockets on the transport: UDP for each family, and ARP and ND.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use seine_host::Neighbours;
use seine_membership::{MAX_DATAGRAM, Membership};
use seine_model::{MacAddr, WriteError};
use socket2::SockRef;
use tracing::{debug, info, warn};

use super::saved::Link;

const RETRY: Duration = Duration::from_secs(1);
/// From one socket in one turn, so that a flood leaves room for timers. It is more than a full
/// receive buffer holds, so that no timeout is judged while its answer waits there.
const BURST: usize = 4096;
const RECEIVE_BUFFER: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
enum Unopened {
    #[error("clusterPort is in use at {0}; is Antrea's agent running?")]
    InUse(SocketAddr),
    #[error("cannot listen on {0}")]
    Bind(SocketAddr, #[source] io::Error),
    #[error("cannot open sockets for ARP and ND")]
    Neighbours(#[from] seine_host::Error),
}

pub struct Sockets {
    port: u16,
    link: Option<Link>,
    udp: Vec<(IpAddr, UdpSocket)>,
    neighbours: Option<Neighbours>,
    /// `None` while nothing is missing.
    retry_at: Option<Instant>,
    complaint: Option<WriteError>,
}

impl Sockets {
    pub fn new(port: u16) -> Self {
        Self {
            port,
            link: None,
            udp: Vec::new(),
            neighbours: None,
            retry_at: None,
            complaint: None,
        }
    }

    pub fn set_link(&mut self, link: &Link, now: Instant) {
        let before = self.link.replace(link.clone());
        if before.as_ref() == Some(link) {
            return;
        }
        if before.is_some_and(|before| before.interface != link.interface) {
            self.neighbours = None;
        }
        let stays = |address: IpAddr| link.addresses.iter().any(|it| it == address);
        self.udp.retain(|(address, _)| stays(*address));
        self.retry_at = Some(now);
    }

    /// Opens what is missing, if that is due.
    pub fn mend(&mut self, now: Instant) {
        let due = self.retry_at.is_some_and(|at| at <= now);
        let Some(link) = self.link.as_ref().filter(|_| due).cloned() else {
            return;
        };
        match self.open(&link).map_err(WriteError::from) {
            Ok(()) => {
                info!(interface = %link.interface, addresses = %link.addresses, port = self.port, "listening for gossip");
                (self.retry_at, self.complaint) = (None, None);
            }
            Err(error) => {
                if self.complaint.replace(error.clone()).as_ref() != Some(&error) {
                    warn!(%error, "cannot gossip, so this Node takes no Egress IP from a pool; will retry");
                }
                self.retry_at = Some(now + RETRY);
            }
        }
    }

    pub fn are_open(&self) -> bool {
        self.link.is_some() && self.retry_at.is_none()
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let udp = self.udp.iter().map(|(_, socket)| socket.as_fd());
        udp.chain(self.neighbours.iter().flat_map(Neighbours::fds))
    }

    /// Passes on what has arrived.
    pub fn drain(&mut self, membership: &mut Membership, now: Instant) {
        let mut buffer = [0; MAX_DATAGRAM + 1];
        for (_, socket) in &self.udp {
            for _ in 0..BURST {
                match socket.recv(&mut buffer) {
                    Ok(length) => membership.receive(&buffer[..length], now),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => debug!(%error, "cannot receive a datagram"),
                }
            }
        }
        if let Some(neighbours) = &mut self.neighbours {
            for answer in std::iter::from_fn(|| neighbours.receive()).take(BURST) {
                membership.answered(answer.address, answer.mac, now);
            }
        }
    }

    // What cannot be sent is as good as lost on the way, which membership expects.

    pub fn send(&self, to: SocketAddr, datagram: &[u8]) {
        let mut sockets = self.udp.iter();
        if let Some((_, socket)) = sockets.find(|(own, _)| own.is_ipv4() == to.is_ipv4())
            && let Err(error) = socket.send_to(datagram, to)
        {
            debug!(%to, %error, "cannot send a datagram");
        }
    }

    pub fn probe(&mut self, address: IpAddr, mac: Option<MacAddr>) {
        if let Some(Err(error)) = self.neighbours.as_mut().map(|it| it.probe(address, mac)) {
            debug!(%address, %error, "cannot probe");
        }
    }

    pub fn announce(&mut self, address: IpAddr) {
        if let Some(Err(error)) = self.neighbours.as_mut().map(|it| it.announce(address)) {
            warn!(%address, error = %WriteError::from(error), "cannot announce an Egress IP");
        }
    }

    fn open(&mut self, link: &Link) -> Result<(), Unopened> {
        if self.neighbours.is_none() {
            self.neighbours = Some(Neighbours::open(&link.interface)?);
        }
        for address in link.addresses.iter() {
            if self.udp.iter().all(|(own, _)| *own != address) {
                self.udp.push((address, bind((address, self.port).into())?));
            }
        }
        Ok(())
    }
}

/// To one address, so that nothing is sent from an Egress IP, or heard on another network.
fn bind(address: SocketAddr) -> Result<UdpSocket, Unopened> {
    let open = || -> io::Result<UdpSocket> {
        let socket = UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        SockRef::from(&socket).set_recv_buffer_size(RECEIVE_BUFFER)?;
        Ok(socket)
    };
    open().map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => Unopened::InUse(address),
        _ => Unopened::Bind(address, error),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_in_use_is_named_and_can_be_had_once_it_is_free() {
        let other = UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = other.local_addr().unwrap();
        let message = bind(address).unwrap_err().to_string();
        assert!(message.starts_with(&format!("clusterPort is in use at {address}")));
        drop(other);
        assert_eq!(bind(address).unwrap().local_addr().unwrap(), address);
    }
}
