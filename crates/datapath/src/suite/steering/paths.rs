//! Where a steered connection goes, under which source, and how all that belongs to it gets back.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use seine_model::{Family, Outside, Protocol, Service, WhenEmpty};

use super::{Call, Client, End, Place, Stage};
use crate::DropReason;
use crate::suite::Backend;
use crate::suite::Difference;
use crate::suite::bed::packet::{ACK, Packet, RST, noise};
use crate::suite::bed::steering::{alias_of, local};
use crate::suite::bed::{Plan, families, service, underlay};
use crate::suite::icmp_errors::assert_error_about;
use crate::suite::policy::ack;
use crate::suite::sctp::ABORT;

fn each_client_reaches_each_endpoint(stage: &Stage) {
    for (family, place) in families().flat_map(|family| Place::ALL.map(|place| (family, place))) {
        let [end, own] = [place, Place::LocalPod].map(|place| stage.end(place, family));
        let host = stage.end(Place::Host, family);
        let cluster_ip = stage.bed.cluster_ip(family);
        stage
            .node()
            .publish(cluster_ip, Some(service(&[end.address])));
        let external = |outside| stage.publish(family, stage.external(&[end], outside));
        let only_local = local(&[own.address], WhenEmpty::Drop);
        // What an outside client gets, and whether it keeps its address.
        for (frontend, outsiders, kept) in [
            (cluster_ip, end, false),
            (external(Outside::Cluster), end, false),
            (external(only_local), own, true),
            (external(Outside::Host(host.address)), host, false),
        ] {
            for protocol in Protocol::ALL {
                println!("{protocol} to {frontend}, with an endpoint at {place:?}");
                let [pod, node, outside] = Client::ALL.map(|it| stage.call(it, frontend, protocol));
                assert_eq!(pod.reaches(end).ip(), pod.from.ip());
                assert_eq!(node.reaches(end).ip(), end.masked);
                let source = if kept {
                    outside.from.ip()
                } else {
                    outsiders.masked
                };
                assert_eq!(outside.reaches(outsiders).ip(), source);
            }
        }
    }
    stage.assert_quiet();
}

/// The remote Pod has an exit, which its answers to this Node's gateway must not take.
pub fn each_client_reaches_each_endpoint_under_the_right_source(backend: Backend) {
    let stage = Stage::new(backend, Plan::with_egress(2));
    let remote = &stage.bed.nodes[1];
    stage.bed.assign(underlay(201), remote, 1);
    remote.send_by(&stage.servers[1].0, underlay(201));
    each_client_reaches_each_endpoint(&stage);
}

pub fn without_a_tunnel_a_remote_endpoint_is_behind_the_gateway(backend: Backend) {
    let plan = Plan {
        tunnel: None,
        ..Plan::default()
    };
    each_client_reaches_each_endpoint(&Stage::new(backend, plan));
}

pub fn an_alias_counts_on_the_gateway_alone_and_nothing_else_does(backend: Backend) {
    let stage = Stage::new(backend, Plan::one_node());
    for family in families() {
        let end = stage.end(Place::LocalPod, family);
        let frontend = stage.publish(family, stage.external(&[end], Outside::Cluster));
        let call = stage.call(Client::Outside, frontend, Protocol::Udp);
        call.reaches(end);

        // A Pod's goes to the host as it is, which drops it.
        let pod = Call {
            dialled: call.dialled,
            ..stage.call(Client::Pod, frontend, Protocol::Udp)
        };
        assert_eq!(pod.lands(&stage.gateway), call.dialled);

        let unknown = alias_of(stage.bed.external_ip(family), Protocol::Udp);
        for dialled in [frontend, unknown, alias_of(frontend, Protocol::Tcp)] {
            Call { dialled, ..call }.is_dropped(DropReason::NoRoute);
        }
    }
    stage.assert_quiet();
}

pub fn clients_with_one_source_port_each_get_their_own_replies(backend: Backend) {
    let stage = Stage::new(backend, Plan::default());
    for (family, place) in families().flat_map(|family| Place::ALL.map(|place| (family, place))) {
        let end = stage.end(place, family);
        let frontends =
            [(); 2].map(|()| stage.publish(family, stage.external(&[end], Outside::Cluster)));
        for protocol in Protocol::ALL {
            let call = |(host, frontend)| Call {
                from: SocketAddr::new(underlay(host).get(family).unwrap(), 40_000),
                ..stage.call(Client::Outside, frontend, protocol)
            };
            let ways = (101..105).flat_map(|host| frontends.map(|frontend| (host, frontend)));
            let calls = Vec::from_iter(ways.map(call));
            let seen = Vec::from_iter(calls.iter().map(|call| call.reaches(end)));
            assert_eq!(BTreeSet::from_iter(&seen).len(), calls.len());
            for (call, seen) in calls.iter().zip(seen) {
                call.hears(end, seen);
            }
        }
    }
    stage.assert_quiet();
}

/// As another Node does that dials a Pod's hostPort, which the host translates, and the Pod itself.
pub fn a_client_that_comes_by_gateway_and_by_tunnel_has_two_connections(backend: Backend) {
    let stage = Stage::new(backend, Plan::default());
    let remote = &stage.bed.nodes[1];
    let afar = remote.take_over_gateway();
    for family in families() {
        let end = stage.end(Place::LocalPod, family);
        let calls = [&stage.gateway, &afar].map(|wire| Call {
            wire,
            from: SocketAddr::new(remote.address(family), 40_000),
            dialled: end.address,
            ..stage.call(Client::Outside, end.address, Protocol::Udp)
        });
        let seen = calls.map(|call| call.reaches(end));
        let are_one = backend.has(Difference::OneConnectionPerTuple);
        assert_eq!(seen[0] == seen[1], are_one);
        assert_eq!(calls.map(|call| call.reaches(end)), seen);
    }
    stage.assert_quiet();
}

#[track_caller]
fn assert_refused(call: Call<'_>) {
    call.is_dropped(DropReason::NoEndpoint);
    let (answer, Call { from, dialled, .. }) = (call.wire.receive(), call);
    match call.protocol {
        Protocol::Tcp => {
            answer.assert_checksum();
            assert_eq!((answer.from(), answer.to()), (dialled, from));
            let header = answer.tcp_header();
            assert_eq!((header.rst, header.acknowledgment_number), (true, 101));
        }
        Protocol::Udp => {
            let query = call.question(from, dialled);
            assert_eq!(answer, query.port_unreachable(dialled.ip()));
        }
        Protocol::Sctp => assert_eq!(answer, Packet::sctp(dialled, from, 7, &ABORT)),
    }
}

pub fn each_list_refuses_or_drops_by_itself_when_it_is_empty(backend: Backend) {
    let stage = Stage::new(backend, Plan::one_node());
    for family in families() {
        let end = stage.end(Place::LocalPod, family);
        for (when_empty, other) in [
            (WhenEmpty::Refuse, WhenEmpty::Drop),
            (WhenEmpty::Drop, WhenEmpty::Refuse),
        ] {
            let empty_inside = |outside| Service {
                when_empty,
                ..stage.bed.external(family, &[], outside)
            };
            let empty_outside = Service {
                when_empty: other,
                ..stage.external(&[end], local(&[], when_empty))
            };
            for (service, served) in [
                (empty_inside(Outside::Cluster), &[][..]),
                (
                    empty_inside(local(&[end.address], other)),
                    &[Client::Outside],
                ),
                (empty_outside, &[Client::Pod, Client::Node]),
            ] {
                let frontend = stage.publish(family, service);
                for client in Client::ALL {
                    for call in Protocol::ALL.map(|it| stage.call(client, frontend, it)) {
                        if served.contains(&client) {
                            call.reaches(end);
                        } else if when_empty == WhenEmpty::Refuse {
                            assert_refused(call);
                        } else {
                            call.is_dropped(DropReason::NoEndpoint);
                        }
                    }
                }
                stage.assert_quiet();
            }
        }

        // Nothing says which endpoint a forgotten connection had.
        let frontend = stage.publish(family, stage.external(&[end], Outside::Cluster));
        let call = stage.call(Client::Outside, frontend, Protocol::Tcp);
        call.send(&ack(call.from, call.dialled));
        stage.node().assert_drops(&[(DropReason::NoConnection, 1)]);
        let reset = call.wire.receive();
        assert_eq!((reset.from(), reset.to()), (call.dialled, call.from));
        assert_eq!(reset.payload[13] & (RST | ACK), RST);
    }
}

/// An open UDP flow of an outside client to each place, and one that keeps its address.
fn each_flow(stage: &Stage, mut test: impl FnMut(Call<'_>, End<'_>, SocketAddr, Family)) {
    for family in families() {
        let masked = Place::ALL.map(|place| (stage.end(place, family), Outside::Cluster));
        let own = stage.end(Place::LocalPod, family);
        let kept = (own, local(&[own.address], WhenEmpty::Drop));
        for (end, outside) in masked.into_iter().chain([kept]) {
            println!("to {}, {outside:?}", end.address);
            let frontend = stage.publish(family, stage.external(&[end], outside));
            let call = stage.call(Client::Outside, frontend, Protocol::Udp);
            test(call, end, call.reaches(end), family);
            stage.assert_quiet();
        }
    }
}

pub fn errors_and_fragments_follow_a_steered_flow_both_ways(backend: Backend) {
    let stage = Stage::new(backend, Plan::default());
    each_flow(&stage, |call, end, seen, family| {
        let Call { from, dialled, .. } = call;
        let query = call.question(seen, end.address);
        end.wire.send(&query.port_unreachable(end.address.ip()));
        assert_error_about(&call.wire.receive(), dialled.ip(), from, dialled);
        let reply = call.answer(dialled, from);
        call.send(&reply.port_unreachable(from.ip()));
        assert_error_about(&end.wire.receive(), seen.ip(), end.address, seen);

        // The Node, as a router on the way, would not take its own address from the gateway.
        let router = stage.node().address(family);
        let turns = end.masked != stage.node().gateway(family);
        call.send(&reply.port_unreachable(router));
        let is_translated =
            turns || seen.ip() != from.ip() && backend.has(Difference::ErrorsAreTranslated);
        let sender = if is_translated { seen.ip() } else { router };
        assert_error_about(&end.wire.receive(), sender, end.address, seen);
        if turns {
            end.wire.send(&query.port_unreachable(router));
            assert_error_about(&call.wire.receive(), dialled.ip(), from, dialled);
        }

        let data = noise(5000);
        for (id, reversed) in [(1, false), (2, true)] {
            for (sender, sent, receiver, received) in [
                (call.wire, (from, dialled), end.wire, (seen, end.address)),
                (end.wire, (end.address, seen), call.wire, (dialled, from)),
            ] {
                let mut fragments = Packet::udp(sent.0, sent.1, &data).fragments(id, 1200);
                if reversed {
                    fragments.reverse();
                }
                fragments.iter().for_each(|bytes| sender.send_ip(bytes));
                let whole = Packet::udp(received.0, received.1, &data);
                assert!(receiver.receive_reassembled() == whole);
            }
        }
    });
}
