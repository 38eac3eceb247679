//! What an edit to a live Service does to open connections and to new ones.

use std::io::ErrorKind;
use std::net::SocketAddr;

use seine_model::{Frontend, Protocol, Service, Update};

use super::Backend;
use super::bed::packet::{Packet, SYN};
use super::bed::{
    Bed, accept_at_any, addresses_of, cases, echo_at_any, eventually, families, read_datagram,
    repeat_during, service,
};
use crate::DropReason;

pub fn tcp_keeps_its_endpoint_whatever_becomes_of_the_service(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        let (old, new) = (pod.serve(family), pod.serve(family));
        let dialled = bed.expose(&[old.address]);
        let stream = client.connect(dialled, &old);

        bed.set_service(dialled, Some(service(&[new.address])));
        stream.talk();
        client.reach(dialled, &new);
        for row in [Some(Service::default()), None] {
            bed.set_service(dialled, row);
            bed.nodes[0].expire();
            stream.talk();
        }
        old.assert_untouched();
    }
    bed.assert_no_drops();
}

pub fn a_retransmitted_syn_leaves_only_a_removed_endpoint(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let near = client.take_over();
    for (family, pod) in cases(&pods) {
        let far = pod.take_over();
        let mut endpoints: Vec<_> = (0..50).map(|_| pod.unused(family)).collect();
        let (from, dialled) = (client.unused(family), bed.expose(&endpoints));
        let syn = || {
            near.send(&Packet::tcp(from, dialled, SYN, 1, 0));
            far.receive().to()
        };
        let first = syn();
        assert_eq!(syn(), first);
        endpoints.push(pod.unused(family));
        bed.set_service(dialled, Some(service(&endpoints)));
        assert_eq!(syn(), first);

        endpoints.retain(|endpoint| *endpoint != first);
        bed.set_service(dialled, Some(service(&endpoints)));
        assert!(endpoints.contains(&syn()));
    }
    bed.assert_no_drops();
}

pub fn udp_moves_off_a_removed_endpoint_with_its_next_datagram(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for family in families() {
        let servers = [0, 1, 0, 1].map(|node| pods[node].serve(family));
        let dialled = bed.expose(&[servers[0].address]);
        let socket = client.udp(dialled);
        servers[0].echo(&socket, b"first");
        for pair in servers.windows(2) {
            socket.send(b"query").unwrap();
            let from = pair[0].receives(b"query");
            bed.set_service(dialled, Some(service(&[pair[1].address])));
            pair[0].udp.send_to(b"late answer", from).unwrap();
            assert_eq!(read_datagram(&socket).unwrap().0, b"late answer");
            pair[1].echo(&socket, b"moved");
        }

        bed.set_service(dialled, Some(Service::default()));
        socket.send(b"anyone").unwrap();
        let error = read_datagram(&socket).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        bed.nodes[0].assert_drops(&[(DropReason::NoEndpoint, 1)]);
        servers.iter().for_each(|server| server.assert_untouched());
    }
}

pub fn a_sender_that_started_before_the_service_finds_it(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for (family, pod) in cases(&pods) {
        // The Node holds the address, to show when a packet has passed the switch untranslated.
        let (server, dialled) = (pod.serve(family), bed.nodes[0].unused(family));
        let untranslated = bed.nodes[0].serve_at(dialled);
        let socket = client.udp(dialled);
        untranslated.echo(&socket, b"too early");

        bed.set_service(dialled, Some(Service::default()));
        socket.send(b"empty").unwrap();
        let error = read_datagram(&socket).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        bed.nodes[0].assert_drops(&[(DropReason::NoEndpoint, 1)]);

        bed.set_service(dialled, Some(service(&[server.address])));
        server.echo(&socket, b"at last");

        bed.set_service(dialled, None);
        untranslated.echo(&socket, b"deleted");
        client.reach(dialled, &untranslated);
        server.assert_untouched();
    }
}

pub fn a_connect_that_started_before_the_service_completes(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let waiting = cases(&pods).map(|(family, pod)| {
        let dialled = bed.cluster_ip(family);
        // An ICMP error would end the attempt.
        bed.outside
            .ip(&format!("route add blackhole {}", dialled.ip()));
        let stream = client.start_dialling(dialled);
        let server = pod.serve(family);
        eventually("the SYN has passed", || {
            let connections = bed.nodes[0].connections();
            connections
                .iter()
                .any(|one| one.delivered.destination == dialled)
        });
        bed.set_service(dialled, Some(service(&[server.address])));
        (server, stream)
    });
    for (server, stream) in Vec::from_iter(waiting) {
        server.accept(stream);
    }
}

pub fn no_connection_fails_while_endpoints_are_replaced_as_fast_as_can_be(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for family in families() {
        let servers = [0, 1, 0, 1, 0].map(|node| pods[node].serve(family));
        let endpoints = addresses_of(&servers);
        let dialled = bed.expose(&endpoints[2..3]);
        let lasting = client.udp_from(client.unused(family), dialled);
        assert_eq!(echo_at_any(&servers, &lasting), 2);
        // Another Service's entries come and go in between, and must never be mistaken for these.
        let (other, decoy) = (bed.cluster_ip(family), pods[0].serve(family));
        let rows = |address, endpoints: &[SocketAddr]| {
            Protocol::ALL.map(|protocol| {
                Update::Service(Frontend { address, protocol }, Some(service(endpoints)))
            })
        };
        let round = || {
            accept_at_any(&servers, client.dial(dialled).unwrap())
                .1
                .close();
            echo_at_any(&servers, &client.udp(dialled));
            assert_eq!(echo_at_any(&servers, &lasting), 2);
        };
        repeat_during(round, || {
            for turn in 0..backend.times(1500) {
                let ours = rows(dialled, &endpoints[turn % 3..][..3]);
                let others = rows(other, &[decoy.address][..turn % 2]);
                bed.nodes[0].apply(ours.into_iter().chain(others));
            }
        });
        decoy.assert_untouched();
    }
    assert_eq!(client.statistic("TCPSynRetrans"), 0);
    bed.assert_no_drops();
}
