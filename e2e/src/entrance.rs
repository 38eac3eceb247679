//! Where a server is dialled, when the port may depend on the protocol, as with NodePortLocal.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};

use crate::{Greeting, Protocol, SILENCE, Server, Stack, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entrance {
    pub tcp: SocketAddr,
    pub udp: SocketAddr,
}

impl From<SocketAddr> for Entrance {
    fn from(address: SocketAddr) -> Self {
        Self {
            tcp: address,
            udp: address,
        }
    }
}

impl Entrance {
    /// One at each address, for both protocols.
    pub fn each(addresses: &[SocketAddr]) -> Vec<Self> {
        addresses.iter().copied().map(Self::from).collect()
    }

    /// The same ports at another address.
    pub fn at(self, address: IpAddr) -> Self {
        Self {
            tcp: (address, self.tcp.port()).into(),
            udp: (address, self.udp.port()).into(),
        }
    }

    pub fn frontends(self) -> [(Protocol, SocketAddr); 2] {
        [(Protocol::Tcp, self.tcp), (Protocol::Udp, self.udp)]
    }
}

impl Stack {
    /// Checks that `server` answers the first packet.
    pub fn is_answered_by(
        &self,
        server: &Server,
        protocol: Protocol,
        to: SocketAddr,
    ) -> Result<Greeting> {
        let greeting = match protocol {
            Protocol::Tcp => self.connect_from(0, to, SILENCE)?.greeting,
            Protocol::Udp => self.greet(protocol, to)?,
        };
        let answered = &greeting.server;
        ensure!(*answered == server.name, "{answered} answered at {to}");
        Ok(greeting)
    }

    /// The same at each entrance, over both protocols.
    pub fn enters(&self, entrances: &[Entrance], server: &Server) -> Result<()> {
        let mut frontends = entrances.iter().flat_map(|entrance| entrance.frontends());
        frontends.try_for_each(|(protocol, to)| self.is_answered_by(server, protocol, to).map(drop))
    }

    /// Waits until `server` answers at each entrance.
    pub fn comes_to_enter(&self, entrances: &[Entrance], server: &Server) -> Result<()> {
        for (protocol, to) in entrances.iter().flat_map(|entrance| entrance.frontends()) {
            eventually(&format!("{} to answer", server.name), || {
                let answered = self.greet_within(SILENCE, protocol, to)?.server;
                ensure!(answered == server.name, "{answered} answered at {to}");
                Ok(())
            })?;
        }
        Ok(())
    }
}
