//! What a datapath tells whoever watches.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use seine_model::policy::Action::{Allow, Drop, Reject};
use seine_model::policy::{Direction, Log, Rule};
use seine_model::{Family, Protocol};

use super::Backend;
use super::bed::policy::{denial, rule};
use super::bed::{Bed, Plan, eventually, families};
use super::policy::{ack, datagram, init, syn, syn_ack};
use crate::{DropReason, Ends, Event, Events, Fate, Sighting};

/// Waits for at least one. Every Pod's kernel sends some multicast when it likes.
#[track_caller]
fn next(events: &mut dyn Events) -> Vec<Event> {
    let mut found = Vec::new();
    eventually("an event is there", || {
        found = events.receive(Duration::from_millis(100)).unwrap();
        let noise = Fate::Dropped(DropReason::NotUnicast);
        found.retain(|event| !matches!(event, Event::Seen(it) if it.fate == noise));
        !found.is_empty()
    });
    found
}

#[track_caller]
fn expect(events: &mut dyn Events, mut expected: Sighting) {
    let found = next(events);
    if let Event::Seen(first) = found[0] {
        let slack = Duration::from_secs(60);
        assert!((expected.at - slack..expected.at + slack).contains(&first.at));
        expected.at = first.at;
    }
    assert_eq!(found, [Event::Seen(expected)]);
}

fn plain(protocol: Protocol, source: SocketAddr, destination: SocketAddr, fate: Fate) -> Sighting {
    Sighting {
        at: SystemTime::now(),
        protocol: protocol.number(),
        ends: Ends {
            source,
            destination,
        },
        endpoint: None,
        fate,
        egress_rule: None,
        ingress_rule: None,
    }
}

pub fn a_watcher_sees_each_new_connection_and_denial_with_its_rule(backend: Backend) {
    let bed = Bed::new(backend);
    bed.each_path(|path| {
        let mut events = path.node.events();
        path.node.watch(true);
        // Another Node has translated what comes through the tunnel.
        let is_first_node = std::ptr::eq(path.node, &bed.nodes[0]);
        let mut sees = |protocol, from, rule: &Rule, fate| {
            let by = |direction| (rule.direction == direction).then_some(rule.id);
            let dialled = [path.endpoint, path.dialled][usize::from(is_first_node)];
            let expected = Sighting {
                endpoint: (dialled != path.endpoint).then_some(path.endpoint),
                egress_rule: by(Direction::Egress),
                ingress_rule: by(Direction::Ingress),
                ..plain(protocol, from, dialled, fate)
            };
            expect(&mut *events, expected);
        };

        let allow = [path.rule(Allow)];
        path.govern(&allow);
        path.passes(syn);
        path.passes_back(syn_ack);
        path.passes(ack);
        sees(Protocol::Tcp, path.from, &allow[0], Fate::Forwarded);
        path.passes(init);
        sees(Protocol::Sctp, path.from, &allow[0], Fate::Forwarded);

        let (drop, reason) = ([path.rule(Drop)], denial(path.direction));
        path.govern(&drop);
        path.denies(datagram);
        sees(Protocol::Udp, path.from, &drop[0], Fate::Dropped(reason));

        let (reject, path) = ([path.rule(Reject)], path.with_new_port());
        path.govern(&reject);
        path.denies(syn);
        path.near.receive();
        sees(Protocol::Tcp, path.from, &reject[0], Fate::Refused(reason));
        path.node.watch(false);
    });
}

pub fn a_watcher_sees_why_else_a_packet_is_dropped(backend: Backend) {
    let bed = Bed::with(backend, Plan::one_node());
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let (near, mut events) = (client.take_over(), node.events());
    node.watch(true);
    for family in families() {
        let (from, empty) = (client.unused(family), bed.cluster_ip(family));
        bed.set_service(empty, Some(Default::default()));
        near.send(&syn(from, empty));
        let refused = Fate::Refused(DropReason::NoEndpoint);
        expect(&mut *events, plain(Protocol::Tcp, from, empty, refused));

        let (forged, to) = (bed.outside.unused(family), pods[0].unused(family));
        near.send(&datagram(forged, to));
        let spoofed = Fate::Dropped(DropReason::SpoofedSource);
        expect(&mut *events, plain(Protocol::Udp, forged, to, spoofed));
    }
}

pub fn nothing_is_seen_once_nobody_watches_or_the_agent_is_new(backend: Backend) {
    let plan = Plan::one_node();
    let bed = Bed::with(backend, plan);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let near = client.take_over();
    let marker = Rule {
        log: Some(Log::default()),
        ..rule(Direction::Ingress, Drop)
    };
    node.govern(&pods[0], &[marker]);
    let is_seen = || {
        let mut events = node.events();
        let mut seen = false;
        // What the first packet leaves has come by the time that the second is logged.
        for _ in 0..2 {
            let from = client.unused(Family::V4);
            near.send(&syn(from, pods[0].unused(Family::V4)));
            eventually("the packet is logged", || {
                let found = next(&mut *events);
                seen |= found.iter().any(|it| matches!(it, Event::Seen(_)));
                (found.iter()).any(|it| matches!(it, Event::Logged(it) if it.ends.source == from))
            });
        }
        seen
    };
    assert!(!is_seen());
    node.watch(true);
    node.watch(false);
    assert!(!is_seen());
    node.watch(true);
    node.restart(backend, plan.limits);
    assert!(!is_seen());
    node.watch(true);
    assert!(is_seen());
}
