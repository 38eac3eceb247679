//! An ICMP error follows the connection that it quotes, and is translated with it.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use seine_model::{DualStack, Update};

use super::Backend;
use super::bed::packet::{Packet, noise};
use super::bed::{Bed, Plan, Stack, address_commands, cases, families, host_behind, read_datagram};
use crate::DropReason;
use crate::suite::Difference;

pub fn a_closed_port_refuses_by_every_way(backend: Backend) {
    for masquerade in [true, false] {
        let plan = Plan {
            masquerade,
            ..Plan::default()
        };
        let bed = Bed::with(backend, plan);
        let (client, pods) = bed.pods();
        let hosts = pods.iter().chain([&client]).map(|pod| &**pod);
        for host in hosts.chain(bed.nodes.iter().map(|node| &**node)) {
            host.sysctl("ipv4/icmp_ratemask", "0");
            host.sysctl("ipv6/icmp/ratemask", "\n");
            for family in families() {
                for dialled in bed.ways_to(host.unused(family)) {
                    println!("{dialled} at {}", host.addresses);
                    for size in [1, 1000, 4000] {
                        let socket = client.udp(dialled);
                        socket.send(&noise(size)).unwrap();
                        let error = read_datagram(&socket).unwrap_err();
                        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
                    }
                    let error = client.dial(dialled).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
                }
            }
        }
        bed.assert_no_drops();
    }
}

/// The quotation's own transport checksum is left out: no receiver can check it.
#[track_caller]
pub(super) fn assert_error_about(error: &Packet, sender: IpAddr, from: SocketAddr, to: SocketAddr) {
    error.assert_checksum();
    assert_eq!((error.source, error.destination), (sender, from.ip()));
    let quoted = Packet::parse(&error.payload[8..]);
    assert_eq!((quoted.from(), quoted.to()), (from, to));
}

pub fn each_end_gets_errors_in_the_terms_that_it_knows(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let near = client.take_over();
    for (family, pod) in cases(&pods) {
        let far = pod.take_over();
        // One source port, so that the later ways get another.
        let (from, endpoint) = (client.unused(family), pod.unused(family));
        for dialled in bed.ways_to(endpoint) {
            near.send(&Packet::udp(from, dialled, b"query"));
            let query = far.receive();
            far.send(&query.port_unreachable(endpoint.ip()));
            assert_error_about(&near.receive(), dialled.ip(), from, dialled);

            far.send(&Packet::udp(endpoint, query.from(), b"reply"));
            near.send(&near.receive().port_unreachable(from.ip()));
            assert_error_about(&far.receive(), from.ip(), endpoint, query.from());
        }
    }
    bed.assert_no_drops();
}

pub fn an_error_about_no_connection_is_dropped(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let wire = client.tap();
    for (family, pod) in cases(&pods) {
        let overheard = pod.tap();
        let never_sent = Packet::udp(pod.unused(family), client.unused(family), b"never");
        wire.send(&never_sent.port_unreachable(client.address(family)));
        bed.nodes[0].assert_drops(&[(DropReason::NoConnection, 1)]);
        assert_eq!(overheard.drain(), []);
    }
}

/// A host that `outside` routes to, over a link of 1280 bytes.
pub(super) fn host_behind_a_narrow_link(bed: &Bed) -> Stack {
    let both = |host| -> DualStack<IpAddr> {
        let texts = [format!("198.19.0.{host}"), format!("fd5e:19::{host}")];
        texts
            .iter()
            .map(|text| text.parse::<IpAddr>().unwrap())
            .collect()
    };
    let far = host_behind(&bed.outside, "narrow", both(2), 1280);
    bed.outside.ip(&address_commands("add", "narrow", both(1)));
    bed.outside.sysctl("ipv4/conf/all/forwarding", "1");
    bed.outside.sysctl("ipv6/conf/all/forwarding", "1");
    // It claims to take large segments, so that only ICMP can tell the client otherwise.
    for router in both(1).iter() {
        far.ip(&format!("route add default via {router} advmss 1400"));
    }
    far
}

pub fn transfers_find_the_mtu_of_a_narrow_link_on_the_way(backend: Backend) {
    let bed = Bed::new(backend);
    let far = host_behind_a_narrow_link(&bed);
    for family in families() {
        for through_service in [true, false] {
            // A new Pod, which knows nothing of the path.
            let (client, server) = (bed.nodes[0].pod(), far.serve(family));
            let dialled = bed.ways_to(server.address)[usize::from(through_service)];
            client.connect(dialled, &server).transfer(10_000_000);
            let told = ["InDestUnreachs", "Icmp6InPktTooBigs"].map(|name| client.statistic(name));
            assert_ne!(told, [0, 0]);
        }
    }
    bed.assert_no_drops();
}

pub fn a_pod_that_started_before_the_mtu_fell_is_told_of_it(backend: Backend) {
    let bed = Bed::new(backend);
    let server_pod = bed.nodes[1].pod();
    let clients = [(); 4].map(|()| bed.nodes[0].pod());
    let mut network = bed.nodes[0].wanted().node.unwrap();
    network.mtu = 1300.try_into().unwrap();
    bed.nodes[0].apply([Update::Node(Box::new(network))]);

    // The underlay is as wide as before.
    let checks = !backend.has(Difference::NoTooBig);
    let mut clients = clients.iter();
    for family in families() {
        let server = server_pod.serve(family);
        for (dialled, client) in bed.ways_to(server.address).into_iter().zip(&mut clients) {
            client.connect(dialled, &server).transfer(1 << 20);
            let told = ["InDestUnreachs", "Icmp6InPktTooBigs"].map(|name| client.statistic(name));
            assert_eq!(told != [0, 0], checks);
            server.echo(&client.udp(dialled), &noise(1400));
        }
    }
    assert_eq!(
        Vec::from_iter(bed.nodes[0].new_drops().into_keys()),
        Vec::from_iter(checks.then_some(DropReason::TooBig))
    );
}
