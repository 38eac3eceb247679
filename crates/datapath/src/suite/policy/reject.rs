//! A Reject answers each attempt once, from the address that was dialled.

use std::io::ErrorKind;
use std::net::SocketAddr;

use seine_model::policy::Action::Reject;
use seine_model::policy::Direction::{self, Egress, Ingress};

use super::{OPENERS, ack, datagram, echo_types, icmp, portless};
use crate::DropReason;
use crate::suite::Backend;
use crate::suite::Difference;
use crate::suite::bed::packet::{Packet, RST, SCTP, TCP, noise};
use crate::suite::bed::policy::{denial, rule};
use crate::suite::bed::{Bed, Stack, families, read_datagram};
use crate::suite::clashes::translate_on;
use crate::suite::sctp;

#[track_caller]
pub fn assert_rejects(backend: Backend, answer: &Packet, sent: &Packet) {
    answer.assert_checksum();
    assert_eq!(
        (answer.source, answer.destination),
        (sent.destination, sent.source)
    );
    if sent.protocol == TCP {
        assert_eq!((answer.from(), answer.to()), (sent.to(), sent.from()));
        assert!(answer.tcp_header().rst);
        return;
    }
    if answer.protocol == SCTP && backend.has(Difference::SctpAlwaysJudged) {
        assert_eq!(
            *answer,
            Packet::sctp(sent.to(), sent.from(), 7, &sctp::ABORT)
        );
        return;
    }
    let (prohibited, addresses) = match sent.source.is_ipv4() {
        true => ([3, 10], 12..20),
        false => ([1, 1], 8..40),
    };
    assert_eq!(answer.payload[..2], prohibited);
    // The addresses, and then the ports or what stands in their place.
    let quoted = addresses.start..addresses.end + 4;
    assert_eq!(answer.payload[8..][quoted.clone()], sent.bytes()[quoted]);
}

pub fn each_attempt_gets_one_answer_though_both_directions_reject(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        path.govern(&Direction::ALL.map(|direction| rule(direction, Reject)));
        let mut attempts = Vec::from(OPENERS.map(|make| make(path.from, path.dialled)));
        if path.is_direct() {
            let ping = icmp(echo_types(path.from).0, 0, path.from.port());
            attempts.push(ping(path.from, path.dialled));
            attempts.push(portless(path.from, path.dialled));
            attempts.push(ack(path.with_new_port().from, path.dialled));
        }
        for sent in attempts.iter().chain(&attempts) {
            path.near.send(sent);
            assert_rejects(backend, &path.near.receive(), sent);
            path.node.assert_drops(&[(denial(path.direction), 1)]);
        }
    });
}

pub fn resets_errors_and_later_fragments_get_no_answer(backend: Backend) {
    let bed = Bed::new(backend);
    bed.each_path(|path| {
        path.govern(&[path.rule(Reject)]);
        let large = Packet::udp(path.from, path.dialled, &noise(3000));
        for fragment in large.fragments(path.from.port(), 1024) {
            path.near.send_ip(&fragment);
        }
        let is_far = !std::ptr::eq(path.node, &bed.nodes[0]);
        if is_far && backend.has(Difference::FewFragments) {
            bed.nodes[0].assert_drops(&[(DropReason::NoConnection, 1)]);
        } else {
            assert_eq!(path.near.receive().source, path.dialled.ip());
        }
        let drops = [(denial(path.direction), 1), (DropReason::OrphanFragment, 2)];
        path.node.assert_drops(&drops);

        if path.is_direct() {
            let reset = |from, to| Packet::tcp(from, to, RST, 1, 0);
            if backend.has(Difference::DropsStraySegments) {
                path.near.send(&reset(path.from, path.dialled));
                bed.nodes[0].assert_drops(&[(DropReason::NoConnection, 1)]);
            } else {
                path.denies(reset);
            }
            let never_sent = datagram(path.endpoint, path.with_new_port().from);
            path.near.send(&never_sent.port_unreachable(path.from.ip()));
            bed.nodes[0].assert_drops(&[(DropReason::NoConnection, 1)]);
        }
    });
}

#[track_caller]
fn assert_refused(client: &Stack, dialled: SocketAddr) {
    println!("{} to {dialled}", client.addresses);
    let error = client.dial(dialled).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    let socket = client.udp(dialled);
    socket.send(b"anyone").unwrap();
    let expected = match dialled.is_ipv4() {
        true => ErrorKind::HostUnreachable,
        false => ErrorKind::PermissionDenied,
    };
    assert_eq!(read_datagram(&socket).unwrap_err().kind(), expected);
}

/// The clients leave their checksums to a device, and the answers cross one that has no offload.
pub fn sockets_are_refused_at_once_by_every_way(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    bed.nodes
        .iter()
        .for_each(|node| node.sum_in_software("eth0"));
    for (node, pod) in bed.nodes.iter().zip(&pods) {
        node.govern(pod, &[rule(Ingress, Reject)]);
        for family in families() {
            let server = pod.serve(family);
            let (proxied, node_port) = (bed.cluster_ip(family), node.unused(family));
            translate_on(&bed.nodes[0], proxied, server.address);
            translate_on(node, node_port, server.address);
            let [direct, ours] = bed.ways_to(server.address);
            for dialled in [direct, ours, proxied] {
                assert_refused(&client, dialled);
            }
            assert_refused(&bed.outside, node_port);
            node.assert_drops(&[(DropReason::IngressPolicy, 8)]);

            bed.nodes[0].govern(&client, &[rule(Egress, Reject)]);
            assert_refused(&client, ours);
            bed.nodes[0].assert_drops(&[(DropReason::EgressPolicy, 2)]);
            bed.nodes[0].govern(&client, &[]);
            server.assert_untouched();
        }
    }
}
