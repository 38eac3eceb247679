//! hostPorts and the ports of NodePortLocal.

use seine_host::{FoundMapping, MappingOwner};
use seine_model::wiring::FROM_NODE_MARK;
use seine_model::{Kind, Writer};

use super::*;
use crate::fixture::{LINK, assert_has};
use crate::marks::count_marked;

#[test]
fn a_mapping_keeps_the_clients_address_unless_the_reply_could_not_come_back() {
    let mut bed = Bed::new();
    bed.node.row().proxy_all = false;
    bed.node.converge();
    bed.pod
        .sh("cd /proc/sys/net/ipv4/conf; echo 1 > eth0/accept_local; echo 2 > eth0/rp_filter");
    bed.set_host_ports(&[
        (udp(ANY[0], 8080), 80),
        (udp(ANY[1], 8080), 80),
        (tcp(ANY[0], 8080), 81),
    ]);
    for (family, neighbour) in ["10.244.1.3", "fd5e:244:1::3"].into_iter().enumerate() {
        bed.set_local_port(udp(ANY[family], 61_000), Some(80));
        let server = bed.pod.udp(POD[family], 80);
        add_address(&bed.pod, ip(neighbour));
        let other_pod = bed.pod.udp(neighbour, 0);
        for port in [8080, 61_000] {
            let dialled = at(NODE[family], port);
            for client in [bed.outsider(family), bed.own(family)] {
                let seen = exchange_at(&client, dialled, &server);
                assert_eq!(seen.ip(), client.local_addr().unwrap().ip());
            }
            let hairpin = exchange_at(&bed.pods(family), dialled, &server);
            assert_eq!(hairpin.ip(), ip(GATEWAY[family]));
            // A reply would not pass the gateway, as the two Pods are one namespace here.
            other_pod.send_to(b"?", dialled).unwrap();
            assert_eq!(server.recv_from(&mut [0; 8]).unwrap().1.ip(), ip(neighbour));
        }
    }
    let server = listen(&bed.pod, at(POD[0], 81));
    let [_, outsiders] = connect(&bed.node.outside, at(NODE[0], 8080), &server);
    assert_eq!(outsiders.peer_addr().unwrap().ip(), ip(OUTSIDE[0]));
    let [_, own] = connect(&bed.node.netns, at(LOOPBACK, 8080), &server);
    assert_eq!(own.peer_addr().unwrap().ip(), ip(GATEWAY[0]));

    let server = bed.pod.udp(POD[0], 80);
    let was_marked = count_marked(&bed.node, &server, FROM_NODE_MARK);
    exchange_at(
        &bed.node.netns.udp(LOOPBACK, 0),
        at(LOOPBACK, 61_000),
        &server,
    );
    assert!(was_marked(&bed.node));
    bed.assert_untranslated(&bed.node.netns.udp("::1", 0), at("::1", 8080));
}

#[test]
fn one_flow_follows_whatever_has_the_best_claim_to_a_port() {
    let mut bed = Bed::new();
    for family in FAMILIES {
        let (any, own) = (udp(ANY[family], 61_000), udp(NODE[family], 61_000));
        let client = bed.outsider(family);
        let [local, host, specific] = [80, 81, 82].map(|port| bed.pod.udp(POD[family], port));
        let leads_to = |server| exchange_at(&client, own.address, server);

        bed.assert_untranslated(&client, own.address);
        bed.set_local_port(any, Some(80));
        leads_to(&local);
        bed.set_host_ports(&[(any, 81)]);
        leads_to(&host);
        bed.set_host_ports(&[(any, 81), (own, 82)]);
        leads_to(&specific);
        let node_port = bed.serve(any, 1);
        leads_to(&node_port);
        bed.withdraw(any);
        leads_to(&specific);
        bed.set_host_ports(&[]);
        leads_to(&local);
        bed.set_local_port(any, Some(81));
        leads_to(&host);
        bed.set_local_port(any, None);
        bed.assert_untranslated(&client, own.address);
    }
    assert!(!bed.node.table().contains(" . 61000"));
}

#[test]
fn a_pods_removal_closes_its_ports_and_connections_while_node_port_local_is_not_in_sync() {
    for veth_is_gone in [false, true] {
        let mut bed = Bed::new();
        bed.set_host_ports(&[(tcp(ANY[0], 8080), 80)]);
        bed.set_local_port(udp(ANY[1], 61_000), Some(80));
        let listener = listen(&bed.pod, at(POD[0], 80));
        let _open = connect(&bed.node.outside, at(NODE[0], 8080), &listener);
        let (client, dialled) = (bed.outsider(1), at(NODE[1], 61_000));
        exchange_at(&client, dialled, &bed.pod.udp(POD[1], 80));

        bed.node.restart();
        bed.node.state.local_ports.clear();
        bed.node.apply(&[RowKey::Node]);
        assert_eq!(bed.node.resync(Kind::Pod), []);
        let found = |owner, frontend, family: usize| FoundMapping {
            owner,
            frontend,
            target: at(POD[family], 80),
        };
        assert_eq!(
            bed.node.observer.port_mappings().unwrap(),
            [
                found(MappingOwner::HostPort, tcp(ANY[0], 8080), 0),
                found(MappingOwner::NodePortLocal, udp(ANY[1], 61_000), 1)
            ]
        );
        assert_has(&bed.node.tracked(), &POD);

        bed.node.state.pods.clear();
        let successor = Netns::new();
        match veth_is_gone {
            true => drop(bed.node.sh(&format!("ip link del {LINK}"))),
            // Its addresses are spoken for already.
            false => drop(bed.node.want_pod(2, &POD, successor.sandbox())),
        }
        bed.node.apply(&[RowKey::Pod(link(1))]);
        assert_eq!(bed.node.observer.port_mappings().unwrap(), []);
        let tracked = bed.node.tracked();
        assert!(POD.iter().all(|pod| !tracked.contains(pod)), "{tracked}");
        bed.assert_untranslated(&client, dialled);
    }
}

#[test]
fn a_port_without_its_pod_fails_alone_and_opens_when_the_pod_is_back() {
    let mut bed = Bed::new();
    let (good, bad) = (udp(ANY[0], 61_000), udp(ANY[1], 61_000));
    bed.set_local_port(good, Some(80));
    bed.set_local_port(bad, Some(80));
    let sandbox = Netns::new();
    bed.node.state.local_ports.get_mut(&bad).unwrap().pod = link(2);
    assert_has(&bed.node.refusal(RowKey::LocalPort(bad)), &["no Pod"]);
    let row = bed.node.want_pod(2, &["10.244.1.3"], sandbox.sandbox());
    bed.node.apply(&[row]);
    assert_has(&bed.node.refusal(RowKey::LocalPort(bad)), &["no IPv6"]);
    let open = |bed: &Bed| {
        let found = bed.node.observer.port_mappings().unwrap();
        Vec::from_iter(found.iter().map(|mapping| mapping.frontend))
    };
    assert_eq!(open(&bed), [good]);

    let pod = bed.node.state.pods.remove(&link(1)).unwrap();
    bed.node.apply(&[RowKey::Pod(link(1))]);
    assert_eq!(open(&bed), []);
    bed.node.state.pods.insert(link(1), pod);
    bed.node.apply(&[RowKey::Pod(link(1))]);
    assert_eq!(open(&bed), [good]);

    bed.node.state.local_ports.clear();
    bed.node.row().local_port_range = None;
    bed.node.apply(&[RowKey::Node]);
    assert_eq!(open(&bed), []);
}

#[test]
fn a_pod_with_no_mapping_comes_and_goes_while_the_table_cannot_be_written() {
    let mut bed = Bed::new();
    bed.set_host_ports(&[(udp(ANY[0], 8080), 80)]);
    bed.node.sh("nft delete table inet seine");
    bed.node.state.pods.clear();
    let (sandbox, mapped) = (Netns::new(), RowKey::Pod(link(1)));
    let plain = bed.node.want_pod(2, &["10.244.1.3"], sandbox.sandbox());
    for _ in ["ADD", "DEL"] {
        let failures = bed.node.host.apply(&bed.node.state, &[mapped, plain]);
        assert_eq!(Vec::from_iter(failures.iter().map(|f| f.row)), [mapped]);
        bed.node.state.pods.clear();
    }
    assert_eq!(bed.node.converge(), [RowKey::Node, mapped]);
    assert_eq!(bed.node.observer.port_mappings().unwrap(), []);
}

#[test]
fn the_addresses_that_ipvs_makes_local_are_not_the_nodes() {
    let mut bed = Bed::new();
    bed.set_host_ports(&ANY.map(|any| (udp(any, 443), 80)));
    bed.node
        .sh("ip link add kube-ipvs0 up type veth peer name spare; ip link set spare up");
    for (family, second) in ["198.18.0.12", "fd5e:18::12"].into_iter().enumerate() {
        add_address_to(&bed.node.netns, "kube-ipvs0", ip(CLUSTER_IP[family]));
        add_address(&bed.node.netns, ip(second));
        assert_eq!(bed.node.converge(), [RowKey::Node]);
        let (pod, client) = (bed.pod.udp(POD[family], 80), bed.own(family));
        bed.assert_untranslated(&client, at(CLUSTER_IP[family], 443));
        exchange_at(&client, at(second, 443), &pod);
        let listed = bed.node.observer.addresses().unwrap();
        assert!(listed.contains(&ip(second)) && !listed.contains(&ip(CLUSTER_IP[family])));
    }
    let client = bed.node.netns.udp(LOOPBACK, 0);
    exchange_at(&client, at(LOOPBACK, 443), &bed.pod.udp(POD[0], 80));
}
