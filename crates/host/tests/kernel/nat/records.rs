//! Adoption by a new agent, repair, and many rows.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use seine_model::{DesiredState, Kind, Writer};

use super::*;
use crate::fixture::assert_has;
use crate::monitor::Reports;

/// With an element in every set.
fn full_bed() -> Bed {
    let mut bed = Bed::new();
    for (family, sources) in [["198.18.0.0/24"], ["fd5e:18::/64"]].iter().enumerate() {
        let (number, node_port) = (2 * family as u16, udp(ANY[family], 30_000));
        bed.want_service(udp(CLUSTER_IP[family], 53), number);
        bed.want_service(node_port, number + 1);
        bed.serve_on_host(node_port, at(NODE[family], 53), Some(sources));
        bed.set_local_port(udp(ANY[family], 61_000), Some(80));
    }
    bed.set_host_ports(&ANY.map(|any| (tcp(any, 8080), 80)));
    bed.node.converge();
    bed
}

/// The words of the sets and maps, in an order that does not depend on the kernel's hash.
fn contents(node: &Node) -> Vec<String> {
    let text = node.sh("nft list table inet seine");
    let blocks = text
        .split("\n\t}")
        .filter(|b| b.contains("elements = ") && !b.contains("revision"));
    let words = blocks.flat_map(|block| block.split([' ', '\n', '\t', ',']));
    let mut words = Vec::from_iter(words.filter(|w| !w.is_empty()).map(str::to_owned));
    words.sort();
    words
}

#[test]
fn no_element_is_lost_to_the_node_row_or_to_damage_while_the_rows_are_not_in_sync() {
    let mut bed = full_bed();
    let before = contents(&bed.node);
    assert_has(&before.join(" "), &["61000", "198.18.0.0/24", "40003"]);
    let rows = bed.node.state.clone();
    bed.node.restart();
    bed.node.state = DesiredState {
        node: rows.node.clone(),
        pods: rows.pods.clone(),
        ..DesiredState::default()
    };
    bed.node.row().mtu = 1400.try_into().unwrap();
    bed.node.apply(&[RowKey::Node]);
    for damage in [
        "true",
        "nft delete table inet seine",
        "nft 'flush table inet seine; delete map inet seine services_v6'",
        "nft flush map inet seine local_ports_v4",
        "rules=$(nft --terse list ruleset); nft flush ruleset; echo \"$rules\" | nft -f -",
    ] {
        bed.node.sh(damage);
        // A Pod may go before the poll has noticed.
        assert_eq!(bed.node.resync(Kind::Pod), [], "{damage}");
        let dirty = bed.node.resync(Kind::Node);
        bed.node.apply(&dirty);
        assert_eq!(contents(&bed.node), before, "{damage}");
    }
    bed.node.state = DesiredState {
        node: bed.node.state.node.take(),
        ..rows
    };
    let generation = bed.node.generation();
    assert_eq!(bed.node.converge(), []);
    assert_eq!(bed.node.generation(), generation);
}

#[test]
fn a_new_agent_finds_the_aliases_and_writes_only_the_rows_that_differ() {
    let mut bed = full_bed();
    let services = bed.node.state.services.iter();
    let aliases = BTreeMap::from_iter(services.map(|(key, row)| (*key, row.alias.unwrap())));
    assert_eq!(bed.node.observer.aliases().unwrap(), aliases);

    bed.node.restart();
    let (gone, closed) = (udp(CLUSTER_IP[0], 53), udp(ANY[0], 61_000));
    bed.node.state.services.remove(&gone);
    bed.node.state.local_ports.remove(&closed);
    bed.node.state.node_port_addresses.remove(&ip(NODE[1]));
    bed.node.state.pods.get_mut(&link(1)).unwrap().host_ports[0].port = 81;
    let mut differing = vec![
        RowKey::Node,
        RowKey::Pod(link(1)),
        bed.want_service(udp(ANY[1], 30_000), 3),
        bed.want_service(tcp(CLUSTER_IP[1], 53), 9),
        RowKey::Service(gone),
        RowKey::NodePortAddress(ip(NODE[1])),
        RowKey::LocalPort(closed),
    ];
    let mut written = bed.node.converge();
    written.sort();
    differing.sort();
    assert_eq!(written, differing);
}

#[test]
fn damage_to_the_sets_is_undone_by_a_resync_or_by_the_next_write() {
    let mut bed = full_bed();
    let before = contents(&bed.node);
    for damage in [
        "flush map inet seine services_v4",
        "flush set inet seine admitted_v6",
        "flush set inet seine service_digest",
        "add element inet seine services_v4 { 10.96.0.1 . tcp . 1 : 10.0.0.1 . 1 }",
        "add element inet seine services_v4 { 10.96.0.1 . gre . 1 : 10.0.0.1 . 1 }",
        "add element inet seine admitted_v4 { 0.0.0.0 . udp . 30000 . 10.0.0.1-10.0.0.9 }",
        "add element inet seine hairpins_v4 { 10.0.0.1 . 10.0.0.2 }",
        "flush map inet seine host_ports_v6",
    ] {
        bed.node.sh(&format!("nft '{damage}'"));
        assert_eq!(bed.node.converge(), [], "{damage}");
        assert_eq!(contents(&bed.node), before, "{damage}");
    }
    let frontend = udp(CLUSTER_IP[0], 53);
    bed.node.sh("nft flush map inet seine services_v4");
    let switch = bed.serve(frontend, 9);
    exchange_at(&bed.outsider(0), frontend.address, &switch);
    assert_eq!(bed.node.observer.aliases().unwrap().len(), 4);
}

#[test]
fn the_monitor_reports_damage_to_the_sets_and_not_seines_own_writes() {
    let mut bed = full_bed();
    let mut reports = Reports::open(&bed.node);
    bed.withdraw(udp(CLUSTER_IP[0], 53));
    bed.node.sh("nft flush map inet seine local_ports_v6");
    assert_eq!(reports.next().kinds, [Kind::Pod]);
    bed.node.converge();
    bed.set_local_port(udp(ANY[0], 61_001), Some(80));
    for _ in 0..2 {
        bed.node.sh("nft flush map inet seine services_v6");
        assert_eq!(reports.next().kinds, [Kind::Service]);
        bed.node.converge();
    }
}

#[test]
fn a_batch_is_one_transaction_adds_no_rule_and_outlives_a_bad_row() {
    let mut bed = Bed::new();
    let rules = |node: &Node| node.sh("nft --terse list table inet seine");
    let (before, generation) = (rules(&bed.node), bed.node.generation());
    let frontend = |number: u16| Frontend {
        address: (Ipv4Addr::from_bits(0x0a60_0000 + u32::from(number)), 53).into(),
        protocol: Protocol::Udp,
    };
    let rows = Vec::from_iter((0..2560).map(|n| bed.want_service(frontend(n), n)));
    let bad = bed.node.state.services.get_mut(&frontend(7)).unwrap();
    bad.external = Some(Box::new(External {
        cluster_ip: frontend(7).address,
        outside: Outside::Host(at(NODE[1], 53)),
        sources: None,
    }));
    let batches = rows.chunks(256);
    let failures = batches.flat_map(|rows| bed.node.host.apply(&bed.node.state, rows));
    assert_eq!(Vec::from_iter(failures.map(|f| f.row)), [rows[7]]);
    assert_eq!(bed.node.generation(), generation + 10);
    assert_eq!(rules(&bed.node), before);
    assert_eq!(bed.node.resync(Kind::Service), [rows[7]]);
    let switch = bind(&bed.pod, alias_address(2559, 0));
    exchange_at(&bed.outsider(0), frontend(2559).address, &switch);
}
