//! Real sockets, through the host's steering and the switch together.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};

use seine_model::{Family, Outside, Update, WhenEmpty};

use crate::DropReason;
use crate::suite::Backend;
use crate::suite::bed::packet::noise;
use crate::suite::bed::steering::{local, on_node};
use crate::suite::bed::{Bed, Plan, Stack, families, read_datagram, repeat_during, service};

fn steering(backend: Backend, plan: Plan) -> Bed {
    let bed = Bed::with(backend, plan);
    let node = &bed.nodes[0];
    node.edit_network(|network| network.proxy_all = true);
    node.serve_node_ports(true);
    node.apply([Update::NodePortAddress(Ipv4Addr::LOCALHOST.into(), true)]);
    bed
}

/// Makes a NodePort on the first Node, and returns it at that Node's address.
fn node_port(bed: &Bed, family: Family, endpoints: &[SocketAddr], outside: Outside) -> SocketAddr {
    let node = &bed.nodes[0];
    let dialled = node.unused(family);
    let row = bed.external(family, endpoints, outside);
    node.publish(on_node(family, dialled.port()), Some(row));
    dialled
}

#[track_caller]
fn assert_refused(client: &Stack, dialled: SocketAddr) {
    let socket = client.udp(dialled);
    socket.send(b"anyone").unwrap();
    let errors = [
        read_datagram(&socket).unwrap_err(),
        client.dial(dialled).unwrap_err(),
    ];
    assert_eq!(
        errors.map(|it| it.kind()),
        [ErrorKind::ConnectionRefused; 2]
    );
}

/// No router makes IPv6 fragments smaller, so the first large datagram from outside is lost. So
/// would the first large reply of an endpoint on the other Node be.
fn learn_the_gateways_mtu(bed: &Bed) {
    let (endpoint, mtu) = (bed.nodes[0].unused(Family::V6), bed.nodes[0].network.mtu);
    let route = format!("route add {} dev eth0 mtu {}", endpoint.ip(), mtu.get());
    bed.nodes[1].ip(&route);
    let dialled = node_port(bed, Family::V6, &[endpoint], Outside::Cluster);
    let socket = bed.outside.udp(dialled);
    socket.send(&noise(20_000)).unwrap();
    let error = read_datagram(&socket).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(nix::libc::EMSGSIZE));
}

/// With checksum offload off, so that the receivers check what was translated twice.
pub fn the_node_and_outside_clients_reach_every_kind_of_endpoint(backend: Backend) {
    for tunnel in [Some(Family::V4), None] {
        let plan = Plan {
            tunnel,
            tx_checksum_offload: tunnel.is_none(),
            ..Plan::default()
        };
        let bed = steering(backend, plan);
        let (node, pods) = (&bed.nodes[0], bed.pods().1);
        if tunnel.is_some() {
            learn_the_gateways_mtu(&bed);
        }
        // Each with whether the switch reaches it without the host.
        let hosts: [(&Stack, _); 4] = [
            (&pods[0], true),
            (&pods[1], tunnel.is_some()),
            (node, false),
            (&bed.nodes[1], false),
        ];
        for (family, (host, direct)) in families().flat_map(|it| hosts.map(|host| (it, host))) {
            host.sysctl("ipv4/icmp_ratemask", "0");
            host.sysctl("ipv6/icmp/ratemask", "\n");
            let (server, cluster_ip) = (host.serve(family), bed.cluster_ip(family));
            node.publish(cluster_ip, Some(service(&[server.address])));
            let dialled = node_port(&bed, family, &[server.address], Outside::Cluster);
            let closed = node_port(&bed, family, &[host.unused(family)], Outside::Cluster);
            let loopback = (Ipv4Addr::LOCALHOST, dialled.port()).into();
            let ways: [(&Stack, _); 4] = [
                (&bed.outside, dialled),
                (node, dialled),
                (node, cluster_ip),
                (node, loopback),
            ];
            let source = if direct {
                node.gateway(family)
            } else {
                node.address(family)
            };
            for (client, dialled) in ways
                .into_iter()
                .filter(|(_, to)| Family::of(to.ip()) == family)
            {
                println!("{} to {} as {dialled}", client.addresses, server.address);
                assert_eq!(client.reach(dialled, &server), source);
                client.connect(dialled, &server).transfer(1 << 18);
                server.echo(&client.udp(dialled), &noise(20_000));
            }
            assert_refused(&bed.outside, closed);
            assert_refused(node, closed);
        }
        bed.assert_no_drops();

        for family in families() {
            let empty = node_port(&bed, family, &[], Outside::Cluster);
            assert_refused(&bed.outside, empty);
            assert_refused(node, empty);
            node.assert_drops(&[(DropReason::NoEndpoint, 4)]);
        }
    }
}

pub fn no_connection_fails_over_restarts_and_changes_of_traffic_policy(backend: Backend) {
    let bed = steering(backend, Plan::one_node());
    let (node, pod) = (&bed.nodes[0], bed.nodes[0].pod());
    let services = Family::ALL.map(|family| {
        let server = pod.serve(family);
        let dialled = node_port(
            &bed,
            family,
            &[server.address],
            local(&[server.address], WhenEmpty::Drop),
        );
        assert_eq!(
            bed.outside.reach(dialled, &server),
            bed.outside.address(family)
        );
        let lasting = (
            bed.outside.connect(dialled, &server),
            bed.outside.udp(dialled),
        );
        (family, dialled, server, lasting)
    });
    let round = || {
        for (_, dialled, server, (stream, socket)) in &services {
            stream.talk();
            server.echo(socket, b"lasting");
            bed.outside.connect(*dialled, server).close();
        }
    };
    repeat_during(round, || {
        for is_local in [false, true, false] {
            for (family, dialled, server, _) in &services {
                let endpoints = [server.address];
                let outside = if is_local {
                    local(&endpoints, WhenEmpty::Drop)
                } else {
                    Outside::Cluster
                };
                let row = bed.external(*family, &endpoints, outside);
                node.publish(on_node(*family, dialled.port()), Some(row));
            }
            if is_local {
                node.restart(backend, Plan::default().limits);
            }
        }
    });
    for (family, _, server, (_, socket)) in &services {
        assert_eq!(server.echo(socket, b"last").ip(), node.gateway(*family));
    }
    assert_eq!(bed.outside.statistic("TCPSynRetrans"), 0);
    bed.assert_no_drops();
}
