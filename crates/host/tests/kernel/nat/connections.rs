//! Which tracked connections a change deletes, and which it leaves.

use std::io::{Read, Write};

use seine_model::Kind;

use super::*;

/// Makes an entry whose destination is translated to `server`, if that differs.
fn track(node: &Node, protocol: &str, port: u16, [dialled, server]: [SocketAddr; 2]) {
    let client = OUTSIDE[0];
    let (address, dport) = (dialled.ip(), dialled.port());
    let translation = match dialled == server {
        true => String::new(),
        false => format!("--dst-nat {server}"),
    };
    node.sh(&format!(
        "conntrack -I -p {protocol} -s {client} --sport {port} -d {address} --dport {dport} \
         -t 300 {translation}"
    ));
}

fn is_tracked(node: &Node, port: u16) -> bool {
    node.tracked().contains(&format!(" sport={port} "))
}

#[test]
fn a_service_takes_over_kube_proxys_udp_flows_and_leaves_it_established_tcp() {
    let mut bed = Bed::new();
    for family in FAMILIES {
        let (frontends, backend) = (
            [udp, tcp].map(|frontend| frontend(CLUSTER_IP[family], 53)),
            at(POD[family], 5353),
        );
        for frontend in frontends {
            translate_as_kube_proxy(&bed.node, frontend, backend);
        }
        let (dialled, old) = (frontends[0].address, bind(&bed.pod, backend));
        let clients = [bed.own(family), bed.outsider(family)];
        let all_reach = |server: &UdpSocket| {
            for client in &clients {
                exchange_at(client, dialled, server);
            }
        };
        all_reach(&old);
        let [mut client, mut server] =
            connect(&bed.node.outside, dialled, &listen(&bed.pod, backend));

        let row = bed.want_service(frontends[1], 1);
        bed.node.apply(&[row]);
        all_reach(&old);
        all_reach(&bed.serve(frontends[0], 2));
        all_reach(&bed.serve(frontends[0], 3));
        bed.withdraw(frontends[0]);
        all_reach(&old);
        client.write_all(b"?").unwrap();
        server.read_exact(&mut [0]).unwrap();
    }
}

#[test]
fn an_unanswered_handshake_is_forgotten_when_its_frontend_appears() {
    let mut bed = Bed::new();
    let (dialled, other) = (at(CLUSTER_IP[0], 80), at(CLUSTER_IP[0], 81));
    let protocols = [
        (Protocol::Tcp, "tcp --state SYN_SENT"),
        (
            Protocol::Sctp,
            "sctp --state COOKIE_WAIT --orig-vtag 0 --reply-vtag 1",
        ),
    ];
    for (number, (protocol, words)) in (1..).zip(protocols) {
        track(&bed.node, words, 1000 + number, [dialled; 2]);
        track(&bed.node, words, 2000 + number, [other; 2]);
        let address = dialled;
        let row = bed.want_service(Frontend { address, protocol }, number);
        bed.node.apply(&[row]);
        assert!(!is_tracked(&bed.node, 1000 + number));
        assert!(is_tracked(&bed.node, 2000 + number));
    }
}

#[test]
fn a_new_agent_deletes_what_the_last_one_had_no_time_to_and_nothing_that_is_right() {
    let mut bed = Bed::new();
    let (service, pod) = (udp(CLUSTER_IP[0], 53), at(POD[0], 80));
    let _switch = bed.serve(service, 1);
    bed.set_local_port(udp(ANY[0], 61_000), Some(80));
    // As the transaction that closed this port would have left it.
    bed.node.sh(&format!(
        "nft 'add element inet seine retired_v4 {{ 0.0.0.0 . udp . 61001 . {} . 80 }}'",
        POD[0]
    ));
    let node = |port| at(NODE[0], port);
    let entries = [
        ([service.address, alias_address(1, 0)], true),
        ([service.address, alias_address(2, 0)], false),
        ([service.address, service.address], false),
        ([service.address, pod], false),
        ([at(CLUSTER_IP[0], 54), alias_address(3, 0)], false),
        ([node(61_000), pod], true),
        ([node(61_000), node(61_000)], false),
        ([node(61_001), pod], false),
        // Another program's, and nobody's.
        ([at(CLUSTER_IP[0], 61_001), pod], true),
        ([node(30_000), pod], true),
        ([node(61_001), node(61_001)], true),
    ];
    for (port, (ends, _)) in (1000..).zip(entries) {
        track(&bed.node, "udp", port, ends);
    }
    bed.node.restart();
    bed.node.state.services.clear();
    bed.node.apply(&[RowKey::Node]);
    for (port, (ends, stays)) in (1000..).zip(entries) {
        assert_eq!(is_tracked(&bed.node, port), stays, "{ends:?}");
    }
    assert!(!bed.node.table().contains("61001"));
}

#[test]
fn rows_that_leave_the_host_as_it_is_cost_no_transaction_and_no_walk() {
    let mut bed = Bed::new();
    let frontend = udp(CLUSTER_IP[0], 53);
    let _switch = bed.serve(frontend, 1);
    bed.set_host_ports(&[(udp(ANY[0], 8080), 80)]);
    bed.set_local_port(udp(ANY[0], 61_000), Some(80));
    // Any walk for that Service, or for the Pod that goes, would delete these.
    track(&bed.node, "udp", 1000, [frontend.address; 2]);
    track(&bed.node, "udp", 1001, [at("10.244.1.3", 80); 2]);
    let before = bed.node.generation();

    let service = bed.node.state.services.get_mut(&frontend).unwrap();
    service.endpoints = [at(POD[0], 53)].into_iter().collect();
    bed.node.apply(&[RowKey::Service(frontend)]);
    bed.set_host_ports(&[(udp(ANY[0], 8080), 80)]);
    bed.set_local_port(udp(ANY[0], 61_000), Some(80));
    let sandbox = Netns::new();
    let row = bed.node.want_pod(2, &["10.244.1.3"], sandbox.sandbox());
    bed.node.apply(&[row]);
    bed.node.state.pods.remove(&link(2));
    bed.node.apply(&[row]);
    for kind in [Kind::Pod, Kind::Service, Kind::LocalPort] {
        assert_eq!(bed.node.resync(kind), []);
    }
    assert_eq!(bed.node.generation(), before);
    assert!(is_tracked(&bed.node, 1000) && is_tracked(&bed.node, 1001));
}

#[test]
fn a_flow_to_an_address_that_is_local_by_a_route_follows_its_mapping() {
    let mut bed = Bed::new();
    let (dialled, client) = (at("198.19.0.7", 8080), bed.outsider(0));
    bed.node.sh("ip route add local 198.19.0.0/24 dev eth0");
    bed.assert_untranslated(&client, dialled);
    bed.set_host_ports(&[(udp(ANY[0], 8080), 80)]);
    exchange_at(&client, dialled, &bed.pod.udp(POD[0], 80));
    bed.set_host_ports(&[]);
    bed.assert_untranslated(&client, dialled);
}
