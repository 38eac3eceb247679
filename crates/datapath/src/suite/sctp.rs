//! SCTP through a Service. Most of it is made by hand, because many kernels have no SCTP sockets.

use std::io::ErrorKind;
use std::net::SocketAddr;

use seine_model::Service;
use socket2::{Protocol, Type};

use super::Backend;
use super::bed::packet::{Packet, noise};
use super::bed::wire::Wire;
use super::bed::{Bed, Plan, Stream, cases, families, service};
use crate::suite::Difference;
use crate::{ConnectionState, DropReason};

const COOKIE_ECHO: [u8; 4] = [10, 0, 0, 4];
const COOKIE_ACK: [u8; 4] = [11, 0, 0, 4];
pub(super) const ABORT: [u8; 4] = [6, 0, 0, 4];
/// The packet bears the tag of the one that it answers.
const REFLECTED_ABORT: [u8; 4] = [6, 1, 0, 4];

pub(super) fn init(tag: u32) -> Vec<u8> {
    let rest = [0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1];
    [&[1, 0, 0, 20], &tag.to_be_bytes()[..], &rest].concat()
}

pub(super) fn init_ack(tag: u32) -> Vec<u8> {
    [&[2], &init(tag)[1..]].concat()
}

/// The whole handshake. The client's packets then bear the tag 7, and the server's 9.
#[track_caller]
fn associate(near: &Wire, far: &Wire, [from, dialled, endpoint]: [SocketAddr; 3]) {
    for (tag, question, answer) in [
        (0, init(9), init_ack(7)),
        (7, COOKIE_ECHO.into(), COOKIE_ACK.into()),
    ] {
        near.send(&Packet::sctp(from, dialled, tag, &question));
        assert_eq!(far.receive(), Packet::sctp(from, endpoint, tag, &question));
        far.send(&Packet::sctp(endpoint, from, 9, &answer));
        assert_eq!(near.receive(), Packet::sctp(dialled, from, 9, &answer));
    }
}

pub(super) fn data(length: usize) -> Vec<u8> {
    let header = [[0, 3], (4 + length as u16).to_be_bytes()].concat();
    [header, noise(length)].concat()
}

pub fn the_crc_is_right_after_translation_for_every_length(backend: Backend) {
    let plan = Plan {
        underlay_mtu: 9000,
        ..Plan::default()
    };
    let bed = Bed::with(backend, plan);
    let (client, pods) = bed.pods();
    let near = client.take_over();
    for (family, pod) in cases(&pods) {
        let far = pod.take_over();
        let (from, endpoint) = (client.unused(family), pod.unused(family));
        let dialled = bed.expose(&[endpoint]);
        associate(&near, &far, [from, dialled, endpoint]);
        for length in (0..70).chain((70..8800).step_by(173)) {
            let chunk = data(length);
            near.send(&Packet::sctp(from, dialled, 7, &chunk));
            assert_eq!(far.receive(), Packet::sctp(from, endpoint, 7, &chunk));
            far.send(&Packet::sctp(endpoint, from, 9, &chunk));
            assert_eq!(near.receive(), Packet::sctp(dialled, from, 9, &chunk));
        }
    }
    bed.assert_no_drops();
}

pub fn an_association_keeps_a_removed_endpoint_until_it_ends(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let near = client.take_over();
    for (family, pod) in cases(&pods) {
        let far = pod.take_over();
        let (from, old, new) = (
            client.unused(family),
            pod.unused(family),
            pod.unused(family),
        );
        let dialled = bed.expose(&[old]);
        let endpoint_for = |tag, chunk: &[u8]| {
            near.send(&Packet::sctp(from, dialled, tag, chunk));
            far.receive().to()
        };
        let state = || {
            let mut all = bed.nodes[0].connections().into_iter();
            all.find(|found| found.dialled.source == from)
                .map(|found| found.state)
        };
        associate(&near, &far, [from, dialled, old]);

        bed.set_service(dialled, Some(service(&[new])));
        assert_eq!(endpoint_for(7, &data(4)), old);
        let is_listed = !backend.has(Difference::SctpAlwaysJudged);
        assert_eq!(state(), is_listed.then_some(ConnectionState::Established));
        assert_eq!(endpoint_for(7, &ABORT), old);
        assert_ne!(state(), Some(ConnectionState::Established));
        let reads_chunks = !backend.has(Difference::SctpChunksUnread);
        assert_eq!(
            endpoint_for(0, &init(11)),
            if reads_chunks { new } else { old }
        );
    }
    bed.assert_no_drops();
}

/// SCTP ignores an ICMP port unreachable, and would go on trying.
pub fn an_empty_service_aborts_the_association(backend: Backend) {
    let bed = Bed::new(backend);
    let client = bed.nodes[0].pod();
    let wire = client.take_over();
    for family in families() {
        let (from, dialled) = (client.unused(family), bed.cluster_ip(family));
        bed.set_service(dialled, Some(Service::default()));
        wire.send(&Packet::sctp(from, dialled, 0, &init(0x0102_0304)));
        assert_eq!(
            wire.receive(),
            Packet::sctp(dialled, from, 0x0102_0304, &ABORT)
        );
        wire.send(&Packet::sctp(from, dialled, 7, &data(100)));
        assert_eq!(
            wire.receive(),
            Packet::sctp(dialled, from, 7, &REFLECTED_ABORT)
        );
        wire.send(&Packet::sctp(from, dialled, 7, &ABORT));
        bed.nodes[0].assert_drops(&[(DropReason::NoEndpoint, 3)]);
        assert_eq!(wire.drain(), []);
    }
}

pub fn the_kernels_sockets_work_through_a_service(backend: Backend) {
    for tx_checksum_offload in [true, false] {
        let plan = Plan {
            tx_checksum_offload,
            ..Plan::default()
        };
        let bed = Bed::with(backend, plan);
        let (client, pods) = bed.pods();
        for (family, pod) in cases(&pods) {
            let endpoint = pod.unused(family);
            let listener = pod.socket(endpoint, Type::STREAM, Some(Protocol::SCTP));
            listener.listen(8).unwrap();
            let dial = |to: SocketAddr| {
                let from = client.unused(family);
                let socket = client.socket(from, Type::STREAM, Some(Protocol::SCTP));
                socket.connect(&to.into()).map(|()| socket)
            };
            for dialled in bed.ways_to(endpoint) {
                let stream = Stream {
                    client: dial(dialled).unwrap().into(),
                    server: listener.accept().unwrap().0.into(),
                };
                stream.talk();
                stream.transfer(60_000);
                stream.close();
            }
            bed.assert_no_drops();

            let empty = bed.cluster_ip(family);
            bed.set_service(empty, Some(Service::default()));
            assert_eq!(
                dial(empty).unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
            bed.nodes[0].assert_drops(&[(DropReason::NoEndpoint, 1)]);
        }
    }
}
