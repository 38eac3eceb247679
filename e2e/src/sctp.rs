//! The first exchange of an SCTP association, on raw sockets, since not every kernel has SCTP.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use crate::packet::Raw;
use crate::{Server, Stack};

pub(crate) const INIT: u8 = 1;
pub(crate) const INIT_ACK: u8 = 2;
pub(crate) const ABORT: u8 = 6;

/// Sends an INIT from `client` to `to`, expects it in `server` at `port`, and answers it. Both
/// packets must arrive with the right addresses, ports and checksum.
pub fn exchange(client: &Stack, to: SocketAddr, server: &Stack, port: u16) -> Result<()> {
    let from = SocketAddr::new(client.address_for(to), Server::free_port());
    let at_client = Raw::open(client, to, libc::IPPROTO_SCTP.into())?;
    let at_server = Raw::open(server, from, libc::IPPROTO_SCTP.into())?;
    let tag = fastrand::u32(1..);
    let arrives = |socket: &Raw, expected: Vec<u8>| {
        let received = socket.receive(|packet| packet.get(12..) == expected.get(12..))?;
        ensure!(
            received == expected,
            "got {received:02x?}, not {expected:02x?}"
        );
        Ok(())
    };

    at_client.send(&packet(from.port(), to.port(), INIT, tag))?;
    arrives(&at_server, packet(from.port(), port, INIT, tag))
        .with_context(|| format!("SCTP to {to}"))?;
    at_server.send(&packet(port, from.port(), INIT_ACK, tag))?;
    arrives(&at_client, packet(to.port(), from.port(), INIT_ACK, tag))
        .with_context(|| format!("SCTP from {to}"))
}

pub(crate) fn init(source: u16, destination: u16) -> Vec<u8> {
    packet(source, destination, INIT, 1)
}

pub(crate) fn answer(source: u16, destination: u16) -> Vec<u8> {
    packet(source, destination, INIT_ACK, 1)
}

pub(crate) fn is_answer(packet: &[u8]) -> bool {
    packet.get(12) == Some(&INIT_ACK)
}

pub(crate) fn initiate_tag(packet: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(*packet.get(16..)?.first_chunk()?))
}

/// `packet` has at least its common header.
pub(crate) fn has_valid_checksum(packet: &[u8]) -> bool {
    let zeroed = [&packet[..8], &[0; 4], &packet[12..]].concat();
    packet[8..12] == crc32c(&zeroed).to_le_bytes()
}

pub(crate) fn packet(source: u16, destination: u16, chunk: u8, tag: u32) -> Vec<u8> {
    let verification = if chunk == INIT { 0 } else { tag };
    let mut packet = [
        &source.to_be_bytes()[..],
        &destination.to_be_bytes(),
        &verification.to_be_bytes(),
        &[0; 4],
        &[chunk, 0, 0, 20],
        &tag.to_be_bytes(),
        // The window, one stream each way, and the first sequence number.
        &[0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1],
    ]
    .concat();
    let checksum = crc32c(&packet);
    packet[8..12].copy_from_slice(&checksum.to_le_bytes());
    packet
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    !bytes
        .iter()
        .fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}
