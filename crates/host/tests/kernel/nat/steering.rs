//! Who is steered where, and under which address.

use std::io::{Read, Write};
use std::thread;

use nix::sys::socket::{getsockopt, sockopt};
use seine_model::Kind;
use seine_model::wiring::FROM_NODE_MARK;

use super::*;
use crate::fixture::{assert_has, assert_silent, exchange};
use crate::marks::count_marked;

#[test]
fn the_node_and_outsiders_reach_the_alias_ahead_of_kube_proxy_and_only_the_node_is_marked() {
    let mut bed = Bed::new();
    for (family, number) in [(0, 1), (1, 2)] {
        let frontend = udp(CLUSTER_IP[family], 53);
        translate_as_kube_proxy(&bed.node, frontend, at(POD[family], 5353));
        let switch = bed.serve(frontend, number);
        let one_was_marked = count_marked(&bed.node, &switch, FROM_NODE_MARK);
        for client in [bed.own(family), bed.outsider(family)] {
            let seen = exchange_at(&client, frontend.address, &switch);
            assert_eq!(seen, client.local_addr().unwrap());
            assert!(one_was_marked(&bed.node));
        }
        // What the datapath has let through is not sent back to it.
        bed.pods(family).send_to(b"?", frontend.address).unwrap();
        eventually("kube-proxy has translated it", || {
            let translated = format!("src={} dst={0} sport=5353", POD[family]);
            bed.node.tracked().contains(&translated)
        });
        assert_silent(&switch);
    }
}

#[test]
fn a_node_port_is_served_at_the_listed_addresses_that_have_no_frontend_of_their_own() {
    let mut bed = Bed::new();
    for (family, second) in ["198.18.0.12", "fd5e:18::12"].into_iter().enumerate() {
        add_address(&bed.node.netns, ip(second));
        let node_port = bed.serve(udp(ANY[family], 30_000), 1);
        for client in [bed.own(family), bed.outsider(family)] {
            exchange_at(&client, at(NODE[family], 30_000), &node_port);
            let dialled = at(second, 30_000);
            bed.assert_untranslated(&client, dialled);
            bed.serve_node_ports_at(second, true);
            exchange_at(&client, dialled, &node_port);
            let own = bed.serve(udp(second, 30_000), 2);
            exchange_at(&client, dialled, &own);
            bed.withdraw(udp(second, 30_000));
            exchange_at(&client, dialled, &node_port);
            bed.serve_node_ports_at(second, false);
            bed.assert_untranslated(&client, dialled);
        }
    }
    let dialled = at(NODE[0], 30_000);
    connect(
        &bed.node.outside,
        dialled,
        &listen(&bed.node.netns, dialled),
    );
}

#[test]
fn the_node_reaches_a_node_port_at_its_loopback_address_if_that_is_listed() {
    let mut bed = Bed::new();
    let switch = bed.serve(udp(ANY[0], 30_000), 1);
    let (client, dialled) = (bed.node.netns.udp(LOOPBACK, 0), at(LOOPBACK, 30_000));
    bed.assert_untranslated(&client, dialled);
    bed.serve_node_ports_at(LOOPBACK, true);
    let was_marked = count_marked(&bed.node, &switch, FROM_NODE_MARK);
    assert_eq!(exchange_at(&client, dialled, &switch).ip(), ip(GATEWAY[0]));
    assert!(was_marked(&bed.node));
}

#[test]
fn the_turnaround_address_becomes_the_nodes_even_without_masquerade() {
    let mut bed = Bed::new();
    bed.node.row().masquerade = None;
    bed.node.converge();
    bed.set_host_ports(&ANY.map(|any| (udp(any, 8080), 80)));
    for family in FAMILIES {
        let client = bind(&bed.pod, (TURNAROUND[family], 0).into());
        for server in [bed.outsider(family), bed.own(family)] {
            assert_eq!(exchange(&client, &server).ip(), ip(NODE[family]));
        }
        let pod = bed.pod.udp(POD[family], 80);
        let seen = exchange_at(&client, at(NODE[family], 8080), &pod);
        assert_eq!(seen.ip(), ip(GATEWAY[family]));
    }
}

#[test]
fn the_nodes_own_icmp_errors_reach_the_turnaround_address_and_the_aliases() {
    let mut bed = Bed::new();
    for (family, far) in ["198.19.0.1", "fd5e:19::1"].into_iter().enumerate() {
        bed.node.sh(&format!("ip route add prohibit {far}"));
        for dialled in [NODE[family], OUTSIDE[family], far] {
            let client = bind(&bed.pod, (TURNAROUND[family], 0).into());
            client.connect(at(dialled, 9)).unwrap();
            client.send(b"?").unwrap();
            let error = client.recv(&mut [0; 8]).unwrap_err().raw_os_error();
            let refusals = [libc::ECONNREFUSED, libc::EHOSTUNREACH, libc::EACCES];
            assert!(refusals.map(Some).contains(&error), "{dialled}: {error:?}");
        }

        let frontend = udp(CLUSTER_IP[family], 53);
        let (switch, client) = (bed.serve(frontend, 1), bed.outsider(family));
        let seen = exchange_at(&client, frontend.address, &switch);
        let narrow = format!("ip route add {} dev eth0 mtu lock 1300", OUTSIDE[family]);
        bed.node.sh(&narrow);
        switch.connect(seen).unwrap();
        switch.send(&[0; 1400]).unwrap();
        let error = switch.recv(&mut [0; 8]).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE));
    }
    assert_eq!(bed.node.count("internal_address_misused"), 0);
}

#[test]
fn outsiders_go_straight_to_a_host_endpoint_if_their_source_is_admitted() {
    let mut bed = Bed::new();
    let ranges = [
        ["198.18.0.96/28", "10.0.0.0/8", "0.0.0.0/0"],
        ["fd5e:18::100/128", "fd00::/16", "::/0"],
    ];
    let mut dropped = 0;
    for (family, [theirs, others, all]) in ranges.into_iter().enumerate() {
        for (frontend, dialled) in [(CLUSTER_IP, CLUSTER_IP), (ANY, NODE)] {
            let (frontend, dialled) = (udp(frontend[family], 53), at(dialled[family], 53));
            let (switch, endpoint) = (bed.serve(frontend, 1), bed.own(family));
            // One flow throughout, which has to follow each change.
            let client = bed.outsider(family);
            for (sources, admitted) in [
                (None, true),
                (Some(&[others][..]), false),
                (Some(&[others, theirs]), true),
                (Some(&[]), false),
                (Some(&[all, theirs]), true),
            ] {
                bed.serve_on_host(frontend, endpoint.local_addr().unwrap(), sources);
                if admitted {
                    let seen = exchange_at(&client, dialled, &endpoint);
                    assert_eq!(seen.ip(), ip(OUTSIDE[family]));
                    continue;
                }
                client.send_to(b"?", dialled).unwrap();
                dropped += 1;
                bed.node.expect_count("source_not_allowed", dropped);
                assert_silent(&endpoint);
            }
            exchange_at(&bed.own(family), dialled, &switch);
            bed.node.restart();
            assert_eq!(bed.node.resync(Kind::Service), []);
            bed.withdraw(frontend);
        }
    }
}

#[test]
fn both_ends_of_steered_tcp_learn_a_segment_size_that_fits_the_gateway() {
    let mut bed = Bed::new();
    for (family, largest) in [(0, 1410), (1, 1390)] {
        let row = bed.want_service(tcp(ANY[family], 30_000), 1);
        bed.node.apply(&[row]);
        // As an endpoint beyond the gateway would, it offers more than the gateway carries.
        bed.pod.sh(&format!(
            "ip link set eth0 mtu 1500; ip route replace default via {} advmss 9000",
            GATEWAY[family]
        ));
        let server = listen(&bed.pod, alias_address(1, family));
        for from in [&bed.node.outside, &bed.node.netns] {
            let [mut client, mut server] = connect(from, at(NODE[family], 30_000), &server);
            for end in [&client, &server] {
                let size = getsockopt(end, sockopt::TcpMaxSeg).unwrap();
                assert!((largest - 12..=largest).contains(&size), "{size}");
            }
            thread::scope(|scope| {
                scope.spawn(|| client.write_all(&[0; 100_000]).unwrap());
                server.read_exact(&mut [0; 100_000]).unwrap();
            });
        }
        let route = format!("ip route get {}", NODE[family]);
        assert!(!bed.node.outside.sh(&route).contains("mtu"));
    }
}

#[test]
fn the_route_to_the_aliases_is_the_node_rows_and_goes_with_proxy_all() {
    let mut bed = Bed::new();
    let (frontend, client) = (udp(ANY[0], 30_000), bed.outsider(0));
    let switch = bed.serve(frontend, 1);
    let routes = bed.node.routes();
    assert_has(
        &routes,
        &["169.254.94.0/27 via", "fd5e:10e0:5e5e::/123 via"],
    );
    for damage in [
        "ip route del 169.254.94.0/27",
        "ip route replace fd5e:10e0:5e5e::/123 dev eth0",
        "ip route add 169.254.94.0/27 dev eth0 metric 5 proto 94",
        "echo 0 > /proc/sys/net/ipv4/conf/seine-gw0/route_localnet",
    ] {
        bed.node.sh(damage);
        assert_eq!(bed.node.converge(), [RowKey::Node], "{damage}");
        assert_eq!(bed.node.routes(), routes);
    }
    exchange_at(&client, at(NODE[0], 30_000), &switch);

    bed.node.restart();
    bed.node.row().proxy_all = false;
    bed.node.apply(&[RowKey::Node]);
    assert!(!bed.node.routes().contains("169.254.94.0/27"));
    assert_eq!(bed.node.observer.aliases().unwrap(), [].into());
    bed.assert_untranslated(&client, at(NODE[0], 30_000));
    assert_eq!(bed.node.converge(), []);
}
