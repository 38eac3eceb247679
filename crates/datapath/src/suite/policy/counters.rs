//! What each rule counts and logs.

use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use seine_model::Family;
use seine_model::policy::Action::{Allow, Drop, Pass};
use seine_model::policy::Direction::Ingress;
use seine_model::policy::{Log, Rank, Rule};

use super::{ack, datagram, echo_types, icmp, syn, syn_ack};
use crate::suite::Difference;
use crate::suite::bed::packet::Packet;
use crate::suite::bed::policy::{default_deny, rule};
use crate::suite::bed::{Bed, Plan, eventually, limits, next_events};
use crate::suite::{Backend, log_rate};
use crate::{Ends, Judged, RuleCounts};

fn counts(connections: u64, packets: &[Packet]) -> RuleCounts {
    RuleCounts {
        connections,
        packets: packets.len() as u64,
        bytes: packets.iter().map(|p| p.bytes().len() as u64).sum(),
    }
}

fn logged(rule: Rule) -> Rule {
    Rule {
        log: Some(Log::default()),
        ..rule
    }
}

pub fn each_rule_counts_exactly_what_it_decides(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        let allow = Rule {
            rank: Rank::Kubernetes,
            ..path.rule(Allow)
        };
        let (pass, skipped) = (path.rule(Pass), path.rule(Drop));
        let rules = [pass, skipped, allow, default_deny(path.direction)];
        path.govern(&rules);
        path.passes(syn);
        path.passes(syn);
        path.passes_back(syn_ack);
        path.passes(ack);
        path.passes(datagram);
        // Judged again, and not counted again.
        path.govern(&rules);
        path.passes_back(datagram);
        path.passes(datagram);
        let sent = [syn, syn, syn_ack, ack, datagram, datagram, datagram];
        let all = counts(2, &sent.map(|make| make(path.from, path.dialled)));
        let none = RuleCounts::default();
        let found = rules.each_ref().map(|rule| path.node.counts_of(rule));
        assert_eq!(found, [all, none, all, none]);

        let drop = [path.rule(Drop)];
        path.govern(&drop);
        let path = path.with_new_port();
        let sent = [syn, syn, datagram];
        sent.into_iter().for_each(|make| path.denies(make));
        let all = counts(3, &sent.map(|make| make(path.from, path.dialled)));
        assert_eq!(path.node.counts_of(&drop[0]), all);
    });
}

pub fn counts_outlive_their_connections_and_the_agent(backend: Backend) {
    let plan = Plan {
        limits: limits(if backend.has(Difference::NoEviction) {
            512
        } else {
            128
        }),
        ..Plan::one_node()
    };
    let bed = Bed::with(backend, plan);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let (near, far) = (client.take_over(), pods[0].take_over());
    let allow = [rule(Ingress, Allow)];
    node.govern(&pods[0], &allow);
    let (endpoint, mut sent) = (pods[0].unused(Family::V6), Vec::new());
    for round in 0..500 {
        let packet = datagram(client.unused(Family::V6), endpoint);
        for _ in 0..2 {
            near.send(&packet);
            sent.push(far.receive());
        }
        if round == 250 {
            node.restart(backend, plan.limits);
        }
    }
    assert_eq!(node.counts_of(&allow[0]), counts(500, &sent));
}

pub fn a_logged_rule_reports_each_connection_or_attempt_once(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        let (mut events, start) = (path.node.events(), SystemTime::now());
        let mut expect = |rule: &Rule, packet: Packet, ends| {
            let found = next_events(&mut *events);
            let slack = Duration::from_secs(1);
            assert!((start - slack..SystemTime::now() + slack).contains(&found[0].at));
            let expected = Judged {
                at: found[0].at,
                rule: rule.id,
                subject: path.subject.link,
                protocol: packet.protocol,
                ends,
                length: packet.bytes().len() as u32,
            };
            assert_eq!(found, [expected]);
        };
        let (source, destination) = (path.from, path.endpoint);
        let ends = Ends {
            source,
            destination,
        };
        let allow = [logged(path.rule(Allow))];
        path.govern(&allow);
        path.passes(datagram);
        path.govern(&allow);
        path.passes(datagram);
        path.passes_back(datagram);
        expect(&allow[0], datagram(source, destination), ends);

        path.govern(&[path.rule(Drop)]);
        path.denies(syn);
        let drop = [logged(path.rule(Drop))];
        path.govern(&drop);
        path.denies(syn);
        expect(&drop[0], syn(source, destination), ends);
        if path.is_direct() {
            let ping = icmp(echo_types(source).0, 0, source.port());
            path.denies(ping);
            let ends = Ends {
                source: SocketAddr::new(source.ip(), 0),
                destination: SocketAddr::new(destination.ip(), 0),
            };
            expect(&drop[0], ping(source, destination), ends);
        }
    });
}

pub fn the_log_limit_loses_events_and_no_connection(backend: Backend) {
    let bed = Bed::with(backend, Plan::one_node());
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let (near, far) = (client.take_over(), pods[0].take_over());
    node.govern(
        &pods[0],
        &[logged(rule(Ingress, Allow)), default_deny(Ingress)],
    );
    let (mut events, start) = (node.events(), Instant::now());
    let (mut opened, rate) = (0, u64::from(log_rate()));
    eventually("many events are lost", || {
        for family in Family::ALL.into_iter().cycle().take(500) {
            let packet = syn(client.unused(family), pods[0].unused(family));
            near.send(&packet);
            assert_eq!(far.receive(), packet);
            opened += 1;
        }
        node.counters().events_lost > 5 * rate
    });
    let (mut received, mut lost) = (0, 0);
    eventually("each event is received or lost", || {
        received += events.receive(Duration::ZERO).unwrap().len() as u64;
        lost = node.counters().events_lost;
        received + lost >= opened
    });
    assert_eq!(received + lost, opened);
    let most = rate * (2 + start.elapsed().as_secs() + 1);
    assert!((2 * rate..=most).contains(&received), "{received}");
    bed.assert_no_drops();
}
