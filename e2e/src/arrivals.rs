//! Who has sent anything to a port, whether or not it was answered.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Protocol, Type};

use crate::{Stack, packet};

/// Sees every TCP and UDP packet that reaches one port of a stack.
pub struct Arrivals {
    name: String,
    port: u16,
    /// Raw, but `UdpSocket` has the safe `recv_from`.
    sockets: Vec<UdpSocket>,
}

impl Arrivals {
    pub fn at(stack: &Stack, port: u16) -> Result<Self> {
        let mut sockets = Vec::new();
        for &address in &stack.addresses {
            for protocol in [Protocol::TCP, Protocol::UDP] {
                let socket = stack.socket((address, port).into(), Type::RAW, Some(protocol))?;
                socket.set_nonblocking(true)?;
                // It gets every packet of its protocol, and must lose none.
                setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20))?;
                sockets.push(socket.into());
            }
        }
        Ok(Self {
            name: format!("{}:{port}", stack.name),
            port,
            sockets,
        })
    }

    /// The senders since the last call.
    pub fn take(&self) -> Result<BTreeSet<SocketAddr>> {
        let (mut senders, mut buffer) = (BTreeSet::new(), [0; 128]);
        for socket in &self.sockets {
            loop {
                let (length, sender) = match socket.recv_from(&mut buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    received => received?,
                };
                if let [a, b, c, d, ..] = *packet::raw_payload(&buffer[..length], sender.is_ipv6())
                    && u16::from_be_bytes([c, d]) == self.port
                {
                    senders.insert(SocketAddr::new(sender.ip(), u16::from_be_bytes([a, b])));
                }
            }
        }
        Ok(senders)
    }

    /// The same without the ports.
    pub fn take_addresses(&self) -> Result<BTreeSet<IpAddr>> {
        Ok(self.take()?.iter().map(SocketAddr::ip).collect())
    }

    /// Fails if anything has arrived since the last call.
    pub fn none(&self) -> Result<()> {
        let senders = self.take()?;
        ensure!(senders.is_empty(), "{senders:?} reached {}", self.name);
        Ok(())
    }
}
