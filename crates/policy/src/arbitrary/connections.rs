//! Random connections that the site can really make.

use std::net::{IpAddr, SocketAddr};

use seine_model::Family;
use seine_model::policy::PodId;

use super::Generator;
use crate::reference::Connection;

/// Echo requests of ICMP and of ICMPv6, and a timestamp request.
pub const ICMP_TYPES: [u8; 3] = [8, 128, 13];
pub const ICMP_CODES: [u8; 2] = [0, 1];
/// Kept for experiments by RFC 3692. Only a rule for all traffic matches it.
const OTHER_PROTOCOL: u8 = 253;

impl Generator {
    /// It has a Pod at one end at least, and its ends differ. Only a Pod dials a Service. It is
    /// TCP, UDP, SCTP, an echo request with code 0 or 1, or protocol 253.
    ///
    /// # Panics
    /// If the site has no two addresses that could connect.
    pub fn connection(&mut self) -> Connection {
        let found = (0..10_000).find_map(|_| self.try_connection());
        found.expect("the site has a Pod, and another address of its family")
    }

    fn try_connection(&self) -> Option<Connection> {
        let (dice, site) = (&self.dice, &self.site);
        let pods = site.pods.iter().flat_map(|pod| pod.addresses.iter());
        let ends = Vec::from_iter(pods.chain(site.outside.iter().copied()));
        let source = dice.pick(&ends);
        let from = self.pod_at(source);
        let (icmp, echo) = match Family::of(source) {
            Family::V4 => (1, 8),
            Family::V6 => (58, 128),
        };
        let frontends = Vec::from_iter(site.services.iter().flat_map(|s| &s.frontends));
        let direct = |protocol, port| {
            let destination = SocketAddr::new(dice.pick(&ends), port);
            (protocol, destination, destination)
        };
        let (protocol, dialled, destination) = match dice.below(20) {
            0 => direct(OTHER_PROTOCOL, 0),
            1..=3 => direct(icmp, 0),
            4..=7 if from.is_some() && !frontends.is_empty() => {
                let (frontend, endpoint) = dice.pick(&frontends);
                (frontend.protocol.number(), frontend.address, *endpoint)
            }
            _ => direct(dice.protocol().number(), dice.pick(&site.ports)),
        };
        let source_port = match dialled.port() {
            0 => 0,
            _ => dice.port(site.source_ports.first()..=site.source_ports.last()),
        };
        let (icmp_type, icmp_code) = match protocol == icmp {
            true => (echo, dice.pick(&ICMP_CODES)),
            false => (0, 0),
        };
        let to = self.pod_at(destination.ip());
        (from != to && source.is_ipv4() == destination.is_ipv4()).then_some(Connection {
            from,
            to,
            protocol,
            source: SocketAddr::new(source, source_port),
            dialled,
            destination,
            icmp_type,
            icmp_code,
        })
    }

    fn pod_at(&self, address: IpAddr) -> Option<PodId> {
        let mut pods = self.site.pods.iter();
        let index = pods.position(|pod| pod.addresses.iter().any(|held| held == address))?;
        Some(self.pod_id(index))
    }
}
