//! The sending end of one cell. Nothing here blocks.

use std::io::{self, ErrorKind, Read};
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags};
use socket2::{Socket, Type};

use super::{Outcome, Path, Port};
use crate::{packet, sctp};

pub struct Probe {
    socket: Socket,
    port: Port,
    /// A ping's identifier stands for its port.
    pub source: SocketAddr,
    pub answer: Option<Outcome>,
}

impl Probe {
    pub fn send(path: &Path, source_port: Option<u16>) -> Result<Self> {
        let (stack, to) = (&path.from.stack, path.dialled());
        let send = || -> io::Result<Self> {
            let socket = match path.port {
                Port::Tcp(_) => stack.socket(to, Type::STREAM, None)?,
                Port::Udp(_) => stack.socket(to, Type::DGRAM, None)?,
                raw => stack.socket(to, Type::RAW, Some(protocol(raw, path.ipv6).into()))?,
            };
            socket.set_nonblocking(true)?;
            // A reset leaves no TIME_WAIT behind.
            socket.set_linger(Some(Duration::ZERO))?;
            let source = match path.port {
                Port::Tcp(_) | Port::Udp(_) => dial(&socket, path.port, source_port, to)?,
                Port::Sctp(_) | Port::Ping => dial_raw(&socket, path.port, source_port, to)?,
            };
            Ok(Self {
                socket,
                port: path.port,
                source,
                answer: None,
            })
        };
        send().with_context(|| format!("{:?} from {} to {to}", path.port, path.from.name))
    }

    /// What to poll for, while there is no answer.
    pub fn awaited(&self) -> Option<PollFd<'_>> {
        let event = match self.port {
            Port::Tcp(_) => PollFlags::POLLOUT,
            _ => PollFlags::POLLIN,
        };
        let file = PollFd::new(self.socket.as_fd(), event);
        self.answer.is_none().then_some(file)
    }

    pub fn check(&mut self) -> Result<()> {
        if self.answer.is_some() {
            return Ok(());
        }
        let outcome = match self.receive() {
            Ok(()) => Outcome::Connected,
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::NotConnected => return Ok(()),
                ErrorKind::ConnectionRefused
                | ErrorKind::HostUnreachable
                | ErrorKind::PermissionDenied => Outcome::Rejected,
                _ => return Err(error).context(format!("{:?} from {}", self.port, self.source)),
            },
        };
        let late = matches!(self.port, Port::Tcp(_)) && retransmissions(&self.socket)? > 0;
        self.answer = Some(if late { Outcome::Late } else { outcome });
        Ok(())
    }

    fn receive(&self) -> io::Result<()> {
        if let Port::Tcp(_) = self.port {
            let connected = self.socket.peer_addr().map(drop);
            return self.socket.take_error()?.map_or(connected, Err);
        }
        let (ipv6, own) = (self.source.is_ipv6(), self.source.port().to_be_bytes());
        let mut buffer = [0; 256];
        // A raw socket also hears the other probes between its two addresses.
        loop {
            let length = (&self.socket).read(&mut buffer)?;
            let raw = || packet::raw_payload(&buffer[..length], ipv6);
            let answered = match self.port {
                Port::Sctp(_) => sctp::is_answer(raw()) && raw()[2..4] == own,
                Port::Ping => raw()[0] == if ipv6 { 129 } else { 0 } && raw()[4..6] == own,
                _ => true,
            };
            if answered {
                return Ok(());
            }
        }
    }
}

/// The number in the IP header.
pub fn protocol(port: Port, ipv6: bool) -> i32 {
    match port {
        Port::Tcp(_) => libc::IPPROTO_TCP,
        Port::Udp(_) => libc::IPPROTO_UDP,
        Port::Sctp(_) => libc::IPPROTO_SCTP,
        Port::Ping if ipv6 => libc::IPPROTO_ICMPV6,
        Port::Ping => libc::IPPROTO_ICMP,
    }
}

fn dial(socket: &Socket, port: Port, from: Option<u16>, to: SocketAddr) -> io::Result<SocketAddr> {
    // Binding first gives each probe a port of its own, which `connect` alone would not.
    let any = match to {
        SocketAddr::V4(_) => SocketAddr::from(([0; 4], from.unwrap_or(0))),
        SocketAddr::V6(_) => SocketAddr::from(([0_u8; 16], from.unwrap_or(0))),
    };
    socket.bind(&any.into())?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    let source = local_address(socket)?;
    if let Port::Udp(_) = port {
        socket.send(b"probe")?;
    }
    Ok(source)
}

fn dial_raw(
    socket: &Socket,
    port: Port,
    from: Option<u16>,
    to: SocketAddr,
) -> io::Result<SocketAddr> {
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    let from = from.unwrap_or_else(|| NEXT.fetch_add(1, Ordering::Relaxed));
    socket.connect(&SocketAddr::new(to.ip(), 0).into())?;
    socket.send(&match port {
        Port::Ping => packet::echo_request(from, to.is_ipv6()),
        _ => sctp::init(from, to.port()),
    })?;
    Ok(SocketAddr::new(local_address(socket)?.ip(), from))
}

fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    let address = socket.local_addr()?.as_socket();
    address.ok_or_else(|| io::Error::other("not an IP socket"))
}

fn retransmissions(socket: &Socket) -> io::Result<u32> {
    // SAFETY: `tcp_info` holds only integers, so zeroes are valid.
    let mut info: libc::tcp_info = unsafe { mem::zeroed() };
    let mut size = size_of_val(&info) as libc::socklen_t;
    let (file, into) = (socket.as_raw_fd(), (&raw mut info).cast());
    // SAFETY: the kernel writes at most `size` bytes, which is what `info` has.
    match unsafe { libc::getsockopt(file, libc::SOL_TCP, libc::TCP_INFO, into, &mut size) } {
        0 => Ok(info.tcpi_total_retrans),
        _ => Err(io::Error::last_os_error()),
    }
}
