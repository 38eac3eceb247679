//! An allowed ICMP message opens the way for its own reply alone, and errors need no rule.

use std::io::ErrorKind;
use std::net::SocketAddr;

use seine_model::Family;
use seine_model::policy::Action::{Allow, Drop};
use seine_model::policy::Direction::{self, Egress, Ingress};
use seine_model::policy::{Rule, Traffic};

use super::{datagram, echo_types, icmp};
use crate::suite::Backend;
use crate::suite::Difference;
use crate::suite::bed::packet::Packet;
use crate::suite::bed::policy::{Path, default_deny, denial, port, rule};
use crate::suite::bed::{Bed, Plan, families, read_datagram};
use crate::suite::icmp_errors::host_behind_a_narrow_link;

/// With all else denied, in both directions.
fn allow_only(path: &Path<'_>, kind: Option<u8>, code: Option<u8>) {
    let allow = Rule {
        traffic: [Traffic::Icmp { kind, code }].into(),
        ..path.rule(Allow)
    };
    path.govern(&[allow, default_deny(Ingress), default_deny(Egress)]);
}

/// The server's packet is denied as a connection of its own.
#[track_caller]
fn opens_nothing(path: &Path<'_>, make: impl Fn(SocketAddr, SocketAddr) -> Packet) {
    let direction = if path.direction == Egress {
        Ingress
    } else {
        Egress
    };
    Path { direction, ..*path }.denies_back(make);
}

pub fn a_request_opens_the_way_for_its_own_reply_alone(backend: Backend) {
    let mut codes = (0..).step_by(2);
    Bed::new(backend).each_path(|path| {
        // The paths share addresses and the id 0, so only this keeps their flows apart.
        let (mut code, mut ids) = (codes.next().unwrap(), vec![0, path.from.port()]);
        if backend.has(Difference::TracksFewIcmpMessages) {
            (code, ids) = (0, vec![path.from.port()]);
        }
        let timestamp = (path.family() == Family::V4).then_some((13, 14));
        let pairs = [echo_types(path.from)].into_iter().chain(timestamp);
        for (request, reply) in pairs.filter(|_| path.is_direct()) {
            allow_only(&path, Some(request), Some(code));
            for &id in &ids {
                path.passes(icmp(request, code, id));
                path.passes_back(icmp(reply, code, id));
                for (kind, code) in [(request, code + 1), (reply, code), (200, code)] {
                    path.denies(icmp(kind, code, id));
                }
                for (kind, code) in [(request, code), (reply, code + 1), (200, code)] {
                    opens_nothing(&path, icmp(kind, code, id));
                }
                opens_nothing(&path, icmp(reply, code, id + 1000));
            }
        }
    });
}

pub fn no_other_message_opens_a_way_back(backend: Backend) {
    let mut codes = 0..;
    Bed::new(backend).each_path(|path| {
        let code = codes.next().unwrap();
        let (request, reply) = echo_types(path.from);
        for kind in [reply, 200].into_iter().filter(|_| path.is_direct()) {
            allow_only(&path, Some(kind), None);
            for id in [0, path.from.port()] {
                path.passes(icmp(kind, code, id));
                for back in [request, reply, 200] {
                    opens_nothing(&path, icmp(back, code, id));
                }
            }
        }
    });
}

pub fn the_other_familys_icmp_is_not_icmp(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        if !path.is_direct() {
            return;
        }
        let foreign = |from: SocketAddr, to| Packet {
            protocol: if from.is_ipv4() { 58 } else { 1 },
            ..icmp(0, 0, 0)(from, to)
        };
        allow_only(&path, None, None);
        path.denies(foreign);
        path.govern(&[path.rule(Allow), default_deny(path.direction)]);
        path.passes(foreign);
    });
}

pub fn an_error_does_not_follow_a_flow_that_is_now_denied(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        path.passes(datagram);
        path.govern(&[path.rule(Drop)]);
        let error = datagram(path.from, path.endpoint).port_unreachable(path.endpoint.ip());
        path.far.send(&error);
        path.node.assert_drops(&[(denial(path.direction), 1)]);
    });
}

fn only_port(direction: Direction, number: u16) -> [Rule; 3] {
    let allow = Rule {
        traffic: port(number),
        ..rule(direction, Allow)
    };
    [allow, default_deny(Ingress), default_deny(Egress)]
}

pub fn a_closed_port_refuses_under_default_deny(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for (node, pod) in bed.nodes.iter().zip(&pods) {
        for family in families() {
            let closed = pod.unused(family);
            bed.nodes[0].govern(&client, &only_port(Egress, closed.port()));
            node.govern(pod, &only_port(Ingress, closed.port()));
            for dialled in bed.ways_to(closed) {
                let socket = client.udp(dialled);
                socket.send(b"anyone").unwrap();
                let error = read_datagram(&socket).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
            }
        }
    }
    bed.assert_no_drops();
}

pub fn transfers_find_a_narrow_links_mtu_under_default_deny(backend: Backend) {
    let bed = Bed::with(backend, Plan::one_node());
    let far = host_behind_a_narrow_link(&bed);
    for family in families() {
        for way in [0, 1] {
            // A new Pod, which knows nothing of the path.
            let (client, server) = (bed.nodes[0].pod(), far.serve(family));
            bed.nodes[0].govern(&client, &only_port(Egress, server.address.port()));
            let dialled = bed.ways_to(server.address)[way];
            client.connect(dialled, &server).transfer(10_000_000);
            let told = ["InDestUnreachs", "Icmp6InPktTooBigs"].map(|name| client.statistic(name));
            assert_ne!(told, [0, 0]);
        }
    }
    bed.assert_no_drops();
}
