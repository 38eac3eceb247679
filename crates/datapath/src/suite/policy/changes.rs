//! What a change of policy does to connections that are open, and to those being opened.

use std::net::SocketAddr;

use seine_model::policy::Action::{Allow, Drop};
use seine_model::policy::Direction::{Egress, Ingress};
use seine_model::{DesiredState, Family, Kind};

use super::{
    Make, ack, ack_back, datagram, echo_types, icmp, init, init_ack, portless, syn, syn_ack,
};
use crate::DropReason;
use crate::suite::Backend;
use crate::suite::Difference;
use crate::suite::bed::packet::{Packet, SYN};
use crate::suite::bed::policy::{default_deny, denial, rule, rule_for};
use crate::suite::bed::{Bed, Node, Plan, Pod, eventually, families, repeat_during};

fn heartbeat(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::sctp(from, to, 7, &[4, 0, 0, 4])
}

fn cookie_echo(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::sctp(from, to, 7, &[10, 0, 0, 8, 1, 2, 3, 4])
}

fn cookie_ack(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::sctp(from, to, 7, &[11, 0, 0, 4])
}

pub fn an_answered_connection_stays_but_carries_no_new_one(backend: Backend) {
    let bed = Bed::new(backend);
    bed.each_path(|path| {
        path.passes(syn);
        path.passes_back(syn_ack);
        path.passes(init);
        path.passes_back(init_ack);
        // The kernel's tracker forgets half a handshake in three seconds.
        if backend.has(Difference::SctpChunksUnread) {
            path.passes(cookie_echo);
            path.passes_back(cookie_ack);
        }
        path.govern(&[Ingress, Egress].map(default_deny));
        let talk = || {
            path.passes(ack);
            path.passes_back(ack_back);
            if backend.has(Difference::SctpAlwaysJudged) {
                path.denies(heartbeat);
                path.denies_back(heartbeat);
            } else {
                path.passes(heartbeat);
                path.passes_back(heartbeat);
            }
        };
        talk();

        let another = |from, to| Packet::tcp(from, to, SYN, 90_000, 0);
        let init = (!backend.has(Difference::SctpChunksUnread)).then_some(init as Make);
        for make in [syn, another].into_iter().chain(init) {
            path.denies(make);
            // The server's would be a connection the other way.
            path.far.send(&make(path.endpoint, path.from));
            let other_way = if path.direction == Egress {
                Ingress
            } else {
                Egress
            };
            if backend.has(Difference::DropsStraySegments) {
                let dropper = || bed.nodes.iter().find(|it| !it.new_drops().is_empty());
                eventually("it is dropped", || dropper().is_some());
                let node = dropper().unwrap();
                node.assert_drops(&Vec::from_iter(node.new_drops()));
            } else {
                path.node.assert_drops(&[(denial(other_way), 1)]);
            }
        }
        talk();
    });
}

pub fn an_unanswered_connection_ends_whichever_end_sends_next(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        let (resent, answered) = (path, path.with_new_port());
        for path in [resent, answered] {
            path.passes(syn);
            path.passes(init);
        }
        path.govern(&[path.rule(Drop)]);
        for _ in 0..3 {
            resent.denies(syn);
            resent.denies(init);
            // The server may dial the client, but this must not pass for that.
            answered.denies_back(syn_ack);
            answered.denies_back(init_ack);
            answered.denies_back(heartbeat);
        }
        answered.denies(heartbeat);

        path.govern(&[]);
        resent.passes(syn);
        resent.passes_back(syn_ack);
    });
}

pub fn a_flow_that_is_now_denied_ends_and_its_server_cannot_reopen_it(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        let flows = [path, path.with_new_port()];
        for path in flows {
            path.passes(datagram);
            path.passes_back(datagram);
        }
        path.govern(&[path.rule(Drop)]);
        flows[0].denies(datagram);
        for path in flows.iter().chain(&flows) {
            path.denies_back(datagram);
            path.node.expire();
            path.denies(datagram);
        }
        let listed = path.node.connections();
        let is_listed = listed.iter().any(|c| c.dialled.source == path.from);
        assert_eq!(is_listed, backend.has(Difference::DeniedStayListed));

        path.govern(&[]);
        flows[0].passes(datagram);
        flows[1].passes_back(datagram);
        flows[0].passes_back(datagram);
        flows[1].passes(datagram);
    });
}

pub fn pings_and_other_protocols_are_judged_again_too(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        if !path.is_direct() {
            return;
        }
        let (request, reply) = echo_types(path.from);
        let id = path.from.port();
        path.passes(icmp(request, 0, id));
        path.passes(portless);
        path.govern(&[path.rule(Drop)]);
        path.denies_back(icmp(reply, 0, id));
        path.denies(icmp(request, 0, id));
        path.denies_back(portless);
        path.denies(portless);
    });
}

pub fn a_denied_pod_gains_nothing_from_the_address_and_ports_of_an_allowed_one(backend: Backend) {
    let bed = Bed::new(backend);
    let (home, server) = (&bed.nodes[0], bed.nodes[0].pod());
    let far = server.take_over();
    home.govern(
        &server,
        &[rule_for(1, Ingress, Allow), default_deny(Ingress)],
    );
    for (node, family) in bed
        .nodes
        .iter()
        .flat_map(|n| families().map(move |f| (n, f)))
    {
        let (old, endpoint) = (node.pod(), server.unused(family));
        home.apply(old.joins(1));
        let (wire, mut flows) = (old.take_over(), Vec::new());
        for dialled in bed.ways_to(endpoint) {
            for (ask, answer) in [(datagram as Make, datagram as Make), (syn, syn_ack)] {
                let from = old.unused(family);
                wire.send(&ask(from, dialled));
                assert_eq!(far.receive(), ask(from, endpoint));
                far.send(&answer(endpoint, from));
                assert_eq!(wire.receive(), answer(dialled, from));
                flows.push((ask, answer, from, dialled));
            }
        }
        node.remove(&old);
        node.expire();
        home.apply(old.joins(2));

        let heir = node.pod_at(old.addresses);
        let wire = heir.take_over();
        for (ask, answer, from, dialled) in flows {
            if ask(from, dialled) == datagram(from, dialled) {
                far.send(&answer(endpoint, from));
                home.assert_drops(&[(DropReason::IngressPolicy, 1)]);
            }
            for to in [endpoint, dialled] {
                wire.send(&ask(from, to));
                home.assert_drops(&[(DropReason::IngressPolicy, 1)]);
            }
        }
        assert_eq!([wire.drain(), far.drain()], [[], []]);
    }
    bed.assert_no_drops();
}

/// The rows of one step. Each step puts both clients into groups that meant the opposite before.
fn reshuffle(node: &Node, [good, bad, server]: [&Pod; 3], step: u64) {
    let (ours, theirs) = (1 + step % 3, 1 + (step + 2) % 3);
    let rules = match step % 2 {
        0 => [rule_for(ours, Ingress, Allow), default_deny(Ingress)],
        _ => [rule_for(theirs, Ingress, Drop), rule(Ingress, Allow)],
    };
    let members = [good.joins(ours), bad.joins(theirs)].concat();
    node.apply(members.into_iter().chain(server.governed_by(&rules)));
}

/// Opens connections all through `action`. Each allowed one is the marker for a denied one.
fn probe_during(backend: Backend, bed: &Bed, action: impl FnOnce([&Pod; 3]) + Send) {
    let node = &bed.nodes[0];
    let pods = [(); 3].map(|()| node.pod());
    let [good, bad, server] = pods.each_ref();
    let [good_wire, bad_wire, far] = pods.each_ref().map(|pod| pod.take_over());
    reshuffle(node, pods.each_ref(), 0);
    let endpoints = Family::ALL.map(|family| server.unused(family));
    let ways = endpoints.map(|endpoint| bed.ways_to(endpoint).map(|way| (way, endpoint)));
    let (mut ports, mut denied) = ((1024..=u16::MAX).cycle(), 0);
    let round = || {
        for (dialled, endpoint) in ways.concat() {
            let port = ports.next().unwrap();
            let from = |pod: &Pod| SocketAddr::new(pod.address(Family::of(dialled.ip())), port);
            bad_wire.send(&datagram(from(bad), dialled));
            good_wire.send(&datagram(from(good), dialled));
            let (arrived, mut source) = (far.receive(), from(good));
            // The ports come round.
            if backend.has(Difference::EndedHoldPorts) {
                source.set_port(arrived.from().port());
            }
            assert_eq!(arrived, datagram(source, endpoint));
            denied += 1;
        }
    };
    repeat_during(round, || action(pods.each_ref()));
    node.assert_drops(&[(DropReason::IngressPolicy, denied)]);
}

pub fn no_packet_is_judged_by_half_of_an_update(backend: Backend) {
    let bed = Bed::with(backend, Plan::one_node());
    probe_during(backend, &bed, |pods| {
        (1..backend.times(600) as u64).for_each(|step| reshuffle(&bed.nodes[0], pods, step));
    });
}

pub fn policy_holds_over_restarts_and_while_it_is_not_in_sync(backend: Backend) {
    let plan = Plan::one_node();
    let bed = Bed::with(backend, plan);
    let node = &bed.nodes[0];
    probe_during(backend, &bed, |pods| {
        let wanted = node.stop();
        let ignorant = DesiredState {
            policy: Default::default(),
            ..wanted.clone()
        };
        node.open(backend, plan.limits, &ignorant).unwrap();
        node.sync(&[Kind::Node, Kind::Peer, Kind::Pod, Kind::Service]);
        node.expire();

        // The rules change while no agent runs.
        node.stop();
        let mut changed = wanted;
        let rules = [rule_for(7, Ingress, Allow), default_deny(Ingress)];
        for update in pods[0]
            .joins(7)
            .into_iter()
            .chain(pods[2].governed_by(&rules))
        {
            changed.update(update);
        }
        node.open(backend, plan.limits, &changed).unwrap();
        node.sync(&Kind::ALL);
        reshuffle(node, pods, 1);
        node.restart(backend, plan.limits);
    });
}

/// A datapath that caches may check a packet's source before the removal, and judge it after.
pub fn a_pod_that_is_being_removed_gets_nothing_past_its_rules(backend: Backend) {
    let bed = Bed::with(backend, Plan::one_node());
    let (node, server) = (&bed.nodes[0], bed.nodes[0].pod());
    let (far, address) = (server.take_over(), server.address(Family::V4));
    for _ in 0..backend.times(10) {
        let client = node.pod();
        node.govern(&client, &[default_deny(Egress)]);
        let socket = client.socket(client.unused(Family::V4), socket2::Type::DGRAM, None);
        let mut ports = (1..=u16::MAX).cycle();
        let send = || {
            let to = SocketAddr::new(address, ports.next().unwrap());
            // It fails once the link has gone.
            let _ = socket.send_to(b"denied", &to.into());
        };
        let before = node.dropped(DropReason::EgressPolicy);
        repeat_during(send, || {
            eventually("a denial", || {
                node.dropped(DropReason::EgressPolicy) > before
            });
            node.remove(&client);
        });
        assert_eq!(far.drain(), []);
    }
}
