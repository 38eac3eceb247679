//! Turns the switch's copies of packets into events.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::SyncSender;
use std::time::SystemTime;

use seine_datapath::{DropReason, Ends, Event, Fate, Judged, Sighting};
use seine_model::PodLink;

use super::answer::Packet;
use crate::pipeline::{REASONS, reason_code};
use crate::render::policy::{Number, Numbers};
use crate::render::trap;

/// Between a packet's two copies come only those of other CPUs.
const AWAITED: usize = 256;

#[derive(Clone)]
pub struct Notes {
    numbers: Numbers,
    events: SyncSender<Event>,
    unlogged: Arc<AtomicU64>,
    unseen: Arc<AtomicU64>,
    /// The endpoints of packets whose second copy is yet to come.
    endpoints: VecDeque<(Client, IpAddr)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Client {
    protocol: u8,
    address: IpAddr,
    ports: Option<(u16, u16)>,
}

impl Client {
    fn of(packet: &Packet<'_>) -> Self {
        Self {
            protocol: packet.protocol.0,
            address: packet.source,
            ports: packet.ports(),
        }
    }
}

impl Notes {
    pub fn new(numbers: Numbers, events: SyncSender<Event>) -> Self {
        Self {
            numbers,
            events,
            unlogged: Arc::default(),
            unseen: Arc::default(),
            endpoints: VecDeque::new(),
        }
    }

    pub fn unlogged(&self) -> u64 {
        self.unlogged.load(Ordering::Relaxed)
    }

    pub fn unseen(&self) -> u64 {
        self.unseen.load(Ordering::Relaxed)
    }

    pub fn log(&self, packet: &Packet<'_>, details: u128, subject: PodLink) {
        let Some(rule) = self.numbers.rule(Number(trap::RULE.read(details) as u32)) else {
            self.unlogged.fetch_add(1, Ordering::Relaxed);
            return;
        };
        let server_port = trap::SERVER_PORT.read(details) as u16;
        let (from, to) = packet
            .ports()
            .map_or((0, 0), |(from, _)| (from, server_port));
        let event = Event::Logged(Judged {
            at: SystemTime::now(),
            rule,
            subject,
            protocol: packet.protocol.0,
            ends: Ends {
                source: SocketAddr::new(packet.source, from),
                destination: SocketAddr::new(packet.destination, to),
            },
            length: packet.length,
        });
        if self.events.try_send(event).is_err() {
            self.unlogged.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn expect(&mut self, packet: &Packet<'_>) {
        self.endpoints.truncate(AWAITED - 1);
        (self.endpoints).push_front((Client::of(packet), packet.destination));
    }

    /// `source` and `destination` are the copy's hardware addresses.
    pub fn sight(&mut self, packet: &Packet<'_>, source: u128, destination: u128) {
        let code = trap::REASON.read(source) as u8;
        let reason = REASONS.into_iter().find(|it| reason_code(*it) == code);
        let by_rule = matches!(
            reason,
            None | Some(DropReason::EgressPolicy | DropReason::IngressPolicy)
        );
        let rule = |number: u128| self.numbers.rule(Number(number as u32)).filter(|_| by_rule);
        let client = Client::of(packet);
        let awaited = self.endpoints.iter().position(|(it, _)| *it == client);
        let endpoint = awaited.and_then(|index| self.endpoints.remove(index));
        let server_port = trap::SERVER_PORT.read(destination) as u16;
        let (from, to) = client.ports.unwrap_or_default();
        let event = Event::Seen(Sighting {
            at: SystemTime::now(),
            protocol: client.protocol,
            ends: Ends {
                source: SocketAddr::new(packet.source, from),
                destination: SocketAddr::new(packet.destination, to),
            },
            endpoint: endpoint.map(|(_, address)| SocketAddr::new(address, server_port)),
            fate: match (reason, trap::ANSWER.read(source)) {
                (None, _) => Fate::Forwarded,
                (Some(reason), 0) => Fate::Dropped(reason),
                (Some(reason), _) => Fate::Refused(reason),
            },
            egress_rule: rule(trap::EGRESS_RULE.read(source)),
            ingress_rule: rule(trap::RULE.read(destination)),
        });
        if self.events.try_send(event).is_err() {
            self.unseen.fetch_add(1, Ordering::Relaxed);
        }
    }
}
