//! Decodes the keys and values of nftables' sets. No I/O.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use seine_model::Family;
use seine_model::numeric::bits;

/// The parts of a concatenation, in turn. Each is padded to four bytes.
pub struct Fields<'a> {
    family: Family,
    rest: &'a [u8],
}

impl<'a> Fields<'a> {
    pub fn new(family: Family, rest: &'a [u8]) -> Self {
        Self { family, rest }
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*field)
    }

    pub fn word(&mut self) -> Option<[u8; 4]> {
        self.take()
    }

    pub fn address(&mut self) -> Option<IpAddr> {
        match self.family {
            Family::V4 => self.take::<4>().map(IpAddr::from),
            Family::V6 => self.take::<16>().map(IpAddr::from),
        }
    }

    pub fn port(&mut self) -> Option<u16> {
        let [high, low, ..] = self.word()?;
        Some(u16::from_be_bytes([high, low]))
    }

    pub fn socket_address(&mut self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address()?, self.port()?))
    }
}

/// `None` unless the addresses from `first` to `last` are a whole prefix.
pub fn prefix(first: IpAddr, last: IpAddr) -> Option<IpNet> {
    let host_bits = u8::try_from((bits(first) ^ bits(last)).count_ones()).ok()?;
    let length = IpNet::from(first).max_prefix_len().checked_sub(host_bits)?;
    let net = IpNet::new(first, length).ok()?;
    (net.network() == first && net.broadcast() == last).then_some(net)
}
