//! The TCP and UDP sockets of a survey. Nothing here blocks.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use seine_api::open_files;
use seine_model::{Family, Frontend, Protocol};
use socket2::{Domain, Socket, Type};

use super::{Cell, Seen};
use crate::Greeting;

/// A port that has not been used for long, so that no probe meets what conntrack made of an earlier
/// one. They are below the node ports and the ephemeral ones.
pub(super) fn source_port() -> u16 {
    /// A prime, so that a port comes round to another row.
    const COUNT: u32 = 6997;
    static NEXT: AtomicU32 = AtomicU32::new(0);
    23_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % COUNT) as u16
}

pub(super) struct Probe {
    /// Its index.
    pub cell: usize,
    socket: Socket,
}

impl Probe {
    /// One for each cell but those of SCTP.
    pub fn send(cells: &[Cell]) -> Result<Vec<Self>> {
        open_files::raise_limit()?;
        let mut by_client = BTreeMap::<_, Vec<_>>::new();
        for (index, cell) in cells.iter().enumerate() {
            if cell.protocol != Protocol::Sctp {
                let own = by_client.entry(&cell.row.from.name).or_default();
                own.push((index, cell));
            }
        }
        let mut probes = Vec::new();
        for (name, own) in by_client {
            own[0].1.row.from.namespace.run(|| {
                for &(index, cell) in &own {
                    let path = || format!("{} from {name} to {}", cell.protocol, cell.to);
                    probes.push(Self {
                        cell: index,
                        socket: dial(cell).with_context(path)?,
                    });
                }
                anyhow::Ok(())
            })??;
        }
        Ok(probes)
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn receive(&self) -> Seen {
        let mut buffer = [0; 256];
        // An ICMP error that comes while `connect` holds the socket shows only in `SO_ERROR`.
        let failed = self
            .socket
            .take_error()
            .and_then(|error| error.map_or(Ok(()), Err));
        let length = failed.and_then(|()| (&self.socket).read(&mut buffer));
        let greeting = length.and_then(|length| {
            Greeting::parse(String::from_utf8_lossy(&buffer[..length]).trim_start_matches('?'))
        });
        match greeting {
            Ok(greeting) => Seen::Answer(greeting),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Seen::Silence,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Seen::Refusal,
            Err(error) => Seen::Other(error.to_string()),
        }
    }
}

fn dial(cell: &Cell) -> io::Result<Socket> {
    let tcp = cell.protocol == Protocol::Tcp;
    let kind = if tcp { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::for_address(cell.to), kind.nonblocking(), None)?;
    if cell.to.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    // A reset leaves no TIME_WAIT behind.
    socket.set_linger(Some(Duration::ZERO))?;
    let any: SocketAddr =
        Frontend::on_node(Family::of(cell.to.ip()), cell.source_port, cell.protocol).address;
    socket.bind(&any.into())?;
    match socket.connect(&cell.to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ if tcp => {}
        _ => sent(socket.send(b"?"))?,
    }
    Ok(socket)
}

/// A packet that the sender's own firewall drops or rejects fails its call. It counts as sent, so
/// that a Node's probe is judged by what comes back, as any other is.
pub(super) fn sent(result: io::Result<usize>) -> io::Result<()> {
    match result {
        Err(error) if error.raw_os_error() != Some(libc::EPERM) => Err(error),
        _ => Ok(()),
    }
}
