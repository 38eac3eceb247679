//! A ClusterIP leads to one of its endpoints, or says that it has none.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::SocketAddr;

use seine_model::{Frontend, Protocol, Service, Update, WhenEmpty};

use super::Backend;
use super::bed::packet::{Packet, SYN, noise};
use super::bed::{
    Bed, Plan, accept_at_any, addresses_of, cases, echo_at_any, families, read_datagram,
    repeat_during, service, slowdown,
};
use crate::{Connection, ConnectionState, DropReason, Ends, Table};

pub fn a_cluster_ip_leads_to_its_endpoint_and_keeps_the_clients_address(backend: Backend) {
    for tunnel in [Plan::default().tunnel, None] {
        let plan = Plan {
            tunnel,
            ..Plan::default()
        };
        let bed = Bed::with(backend, plan);
        let (client, pods) = bed.pods();
        for (family, pod) in cases(&pods) {
            let server = pod.serve(family);
            let dialled = bed.expose(&[server.address]);
            assert_eq!(client.reach(dialled, &server), client.address(family));

            let stream = client.connect(dialled, &server);
            stream.transfer(1 << 20);
            let ends = |destination| Ends {
                source: stream.client.local_addr().unwrap(),
                destination,
            };
            let mut all = bed.nodes[0].connections().into_iter();
            let is_ours = |one: &Connection| {
                one.protocol == Protocol::Tcp.number() && one.dialled == ends(dialled)
            };
            let connection = all.find(is_ours).unwrap();
            assert_eq!(connection.delivered, ends(server.address));
            assert_eq!(connection.state, ConnectionState::Established);
        }
        let tables = bed.nodes[0].counters().tables;
        assert_eq!(tables[&Table::Services].entries, 12);
        assert_eq!(tables[&Table::Endpoints].entries, 12);
        bed.assert_no_drops();
    }
}

pub fn connections_are_spread_evenly(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for family in families() {
        let servers = [0, 1, 1].map(|node| pods[node].serve(family));
        let dialled = bed.expose(&addresses_of(&servers));
        let mut counts = [0; 3];
        for _ in 0..750 {
            counts[accept_at_any(&servers, client.dial(dialled).unwrap()).0] += 1;
            counts[echo_at_any(&servers, &client.udp(dialled))] += 1;
        }
        // Six standard deviations.
        assert!(counts.iter().all(|n| (390..=610).contains(n)), "{counts:?}");
    }
    bed.assert_no_drops();
}

pub fn thousands_of_endpoints_are_all_used_and_flows_stay_on_theirs(backend: Backend) {
    const ENDPOINTS: usize = 3000;
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let (near, far) = (client.take_over(), pods[1].take_over());
    for family in families() {
        let mut endpoints: Vec<_> = (0..ENDPOINTS).map(|_| pods[1].unused(family)).collect();
        let dialled = bed.expose(&endpoints);
        let endpoint_of = |from: &SocketAddr| {
            near.send(&Packet::udp(*from, dialled, b"which"));
            far.receive().to()
        };
        let sources: Vec<_> = (0..2 * ENDPOINTS).map(|_| client.unused(family)).collect();
        let picked: Vec<_> = sources.iter().map(endpoint_of).collect();
        let used: BTreeSet<_> = picked.iter().collect();
        // Picked at random, 86% of each part are used.
        for part in endpoints.chunks(300) {
            let count = part.iter().filter(|one| used.contains(one)).count();
            assert!(count > 215, "{count} of the 300 from {} on", part[0]);
        }

        let removed: BTreeSet<_> = endpoints
            .extract_if(.., |one| one.port() % 7 == 0)
            .collect();
        // An unanswered flow lasts 30 s. So a slow machine takes the latest, and keeps them going.
        let count = backend.times(sources.len()) / slowdown().pow(2) as usize;
        let latest = Vec::from_iter(sources.iter().zip(picked).rev().take(count.max(10)));
        let stay = || {
            for (source, before) in latest.iter().filter(|(_, to)| !removed.contains(to)) {
                assert_eq!(endpoint_of(source), *before);
            }
        };
        repeat_during(stay, || bed.set_service(dialled, Some(service(&endpoints))));
        for (source, before) in latest {
            let now = endpoint_of(source);
            assert!(!removed.contains(&now));
            assert!(now == before || removed.contains(&before));
        }
    }
    bed.assert_no_drops();
}

pub fn a_pod_reaches_itself_through_its_service(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, pod) = (&bed.nodes[0], bed.nodes[0].pod());
    for family in families() {
        let server = pod.serve(family);
        let dialled = bed.expose(&[server.address]);
        assert_eq!(pod.reach(dialled, &server), node.gateway(family));
        pod.connect(dialled, &server).transfer(1 << 20);
        server.echo(&pod.udp(dialled), &noise(4000));
    }
    bed.assert_no_drops();
}

pub fn an_endpoint_may_be_a_node_or_outside_the_cluster(backend: Backend) {
    let bed = Bed::new(backend);
    let client = bed.nodes[0].pod();
    for family in families() {
        let masqueraded = bed.nodes[0].address(family);
        for (host, seen) in [
            (&*bed.nodes[0], client.address(family)),
            (&*bed.nodes[1], masqueraded),
            (&bed.outside, masqueraded),
        ] {
            let server = host.serve(family);
            let dialled = bed.expose(&[server.address]);
            assert_eq!(client.reach(dialled, &server), seen);
            client.connect(dialled, &server).transfer(1 << 20);
        }
    }
    bed.assert_no_drops();
}

pub fn an_empty_service_refuses_at_once(backend: Backend) {
    let bed = Bed::new(backend);
    let client = bed.nodes[0].pod();
    for family in families() {
        let dialled = bed.cluster_ip(family);
        bed.set_service(dialled, Some(Service::default()));
        let error = client.dial(dialled).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        for size in [0, 1, 1000, 4000] {
            let socket = client.udp(dialled);
            socket.send(&noise(size)).unwrap();
            let error = read_datagram(&socket).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "{size} bytes");
        }
        bed.nodes[0].assert_drops(&[(DropReason::NoEndpoint, 5)]);
    }
    assert_eq!(client.statistic("TCPSynRetrans"), 0);
    assert_eq!(bed.nodes[0].connections(), []);
}

pub fn an_empty_service_that_drops_says_nothing(backend: Backend) {
    let bed = Bed::new(backend);
    let client = bed.nodes[0].pod();
    let wire = client.tap();
    for family in families() {
        let dialled = bed.cluster_ip(family);
        let silent = Service {
            when_empty: WhenEmpty::Drop,
            ..Service::default()
        };
        bed.set_service(dialled, Some(silent));
        wire.send(&Packet::tcp(client.unused(family), dialled, SYN, 1, 0));
        wire.send(&Packet::udp(client.unused(family), dialled, b"anyone"));
        bed.nodes[0].assert_drops(&[(DropReason::NoEndpoint, 2)]);
        assert_eq!(wire.drain(), []);
    }
}

pub fn each_protocol_of_a_port_has_its_own_endpoint(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let near = client.take_over();
    for (family, pod) in cases(&pods) {
        let far = pod.take_over();
        let address = bed.cluster_ip(family);
        let targets = Protocol::ALL.map(|protocol| (protocol, pod.unused(family)));
        let row = |protocol, service| Update::Service(Frontend { address, protocol }, service);
        let packet = |protocol, from, to| match protocol {
            Protocol::Tcp => Packet::tcp(from, to, SYN, 1, 0),
            Protocol::Udp => Packet::udp(from, to, b"which"),
            Protocol::Sctp => Packet::sctp(from, to, 0, &super::sctp::init(1)),
        };
        for removed in Protocol::ALL {
            bed.nodes[0].apply(targets.map(|(protocol, to)| row(protocol, Some(service(&[to])))));
            bed.nodes[0].apply([row(removed, None)]);
            let from = client.unused(family);
            for (protocol, target) in targets {
                near.send(&packet(protocol, from, address));
                if protocol != removed {
                    assert_eq!(far.receive(), packet(protocol, from, target));
                }
            }
        }
        assert_eq!(far.drain(), []);
    }
}
