//! The maps have fixed capacities, which the operator can change from one agent to the next.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;

use seine_datapath::suite::bed::packet::Packet;
use seine_datapath::suite::bed::steering::{admitting, alias_of, local};
use seine_datapath::suite::bed::{
    Bed, Node, Plan, Server, Stream, accept_at_any, addresses_of, cases, echo_at_any, limits,
    repeat_during, service,
};
use seine_datapath::{ConnectionState, Table};
use seine_model::{Family, Frontend, Kind, Outcome, Protocol, RowKey, Update, WhenEmpty};

use crate::{BPFFS, EBPF, sized};

pub fn pins(node: &Node) -> BTreeSet<String> {
    node.run(|| {
        let entries = fs::read_dir(format!("{BPFFS}/seine/v1")).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.collect()
    })
}

fn row(address: SocketAddr, endpoints: Option<&[SocketAddr]>) -> Update {
    let protocol = Protocol::Udp;
    Update::Service(Frontend { address, protocol }, endpoints.map(service))
}

/// Each failed row, with its error.
pub fn failures(outcomes: Vec<Outcome>) -> Vec<(RowKey, String)> {
    let failed = outcomes.into_iter().filter_map(|outcome| match outcome {
        Outcome::Failed { failure, .. } => Some((failure.row, failure.error.to_string())),
        _ => None,
    });
    failed.collect()
}

#[test]
fn new_capacities_keep_connections_and_services_and_leave_no_old_pin() {
    let bed = Bed::new(EBPF);
    let (client, pods) = bed.pods();
    let services = cases(&pods).map(|(family, pod)| {
        let servers = [(); 4].map(|()| pod.serve(family));
        let dialled = bed.expose(&addresses_of(&servers));
        let socket = client.udp(dialled);
        (dialled, echo_at_any(&servers, &socket), socket, servers)
    });
    let services = Vec::from_iter(services);
    let connect = |dialled: &SocketAddr, servers: &[Server]| {
        accept_at_any(servers, client.dial(*dialled).unwrap()).1
    };
    let streams = services.iter().cycle().take(200);
    let streams = Vec::from_iter(streams.map(|(dialled, .., servers)| connect(dialled, servers)));

    for (backend, capacity) in [
        (sized::<16, 64>(), 256),
        (sized::<9000, 64>(), 512),
        (sized::<9000, 100>(), 1024),
    ] {
        let round = || {
            streams[..4].iter().for_each(Stream::talk);
            for (_, index, socket, servers) in &services {
                assert_eq!(echo_at_any(servers, socket), *index);
            }
        };
        repeat_during(round, || {
            for node in &bed.nodes {
                node.open(backend, limits(capacity), &node.stop()).unwrap();
                // Services are served from the new maps long before they are in sync.
                node.sync(&[Kind::Node]);
            }
        });
        streams.iter().for_each(Stream::talk);
        for (dialled, .., servers) in &services {
            connect(dialled, servers).close();
        }
        bed.nodes[0].sync(&Kind::ALL);
        assert_eq!(
            bed.nodes[0].counters().tables[&Table::Connections].capacity,
            capacity
        );
    }

    let expected = [
        "affinities_65536",
        "aliases_4194304",
        "connections_1024",
        "cursors_1",
        "drops_64",
        "egress_ips_1048576",
        "egress_node_1",
        "endpoints_200",
        "events_524288",
        "exemptions_1048576",
        "exits_65536",
        "fast_path_1",
        "flows_2048",
        "fragments_256",
        "handovers_1024",
        "log_budget_1",
        "node_1",
        "node_addresses_1048576",
        "peer_nodes_32768",
        "peers_65536",
        "pods_8192",
        "policy_index_67108864",
        "policy_ports_67108864",
        "policy_state_1",
        "rule_counts_131072",
        "services_9000",
        "sightings_262144",
        "watch_budget_1",
        "watched_1",
    ];
    // This one's capacity depends on the machine.
    let mut found = pins(&bed.nodes[0]);
    found.retain(|name| !name.starts_with("datagrams_"));
    assert_eq!(found, expected.map(String::from).into());
    bed.assert_no_drops();
}

#[test]
fn a_connection_opened_while_the_table_is_resized_loses_no_packet() {
    let bed = Bed::new(EBPF);
    let (client, pods) = bed.pods();
    let services = cases(&pods).map(|(family, pod)| {
        let server = pod.serve(family);
        (bed.expose(&[server.address]), server)
    });
    let services = Vec::from_iter(services);
    let round = || {
        for (dialled, server) in &services {
            let stream = client.connect(*dialled, server);
            stream.talk();
            stream.close();
            server.echo(&client.udp(*dialled), b"query");
        }
    };
    repeat_during(round, || {
        for (node, capacity) in bed.nodes.iter().cycle().zip(60_000..60_004) {
            node.restart(EBPF, limits(capacity));
        }
    });
    bed.assert_no_drops();
}

#[test]
fn an_agent_that_dies_before_it_switches_to_new_maps_loses_nothing() {
    let bed = Bed::with(EBPF, Plan::one_node());
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let server = pods[0].serve(Family::V4);
    let dialled = bed.expose(&[server.address]);
    let original = pins(node);
    let mut streams = Vec::new();
    for (backend, capacity) in [(sized::<100, 100>(), 100), (sized::<200, 200>(), 200)] {
        node.open(backend, limits(capacity), &node.stop()).unwrap();
        streams.push(client.connect(dialled, &server));
    }
    node.restart(sized::<100, 100>(), limits(100));
    assert_eq!(pins(node).len(), original.len());
    streams.iter().for_each(Stream::talk);
    client.reach(dialled, &server);
    bed.assert_no_drops();
}

#[test]
fn a_smaller_table_takes_the_established_connections_before_the_others() {
    let bed = Bed::with(EBPF, Plan::one_node());
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let server = pods[0].serve(Family::V6);
    let dialled = bed.expose(&[server.address]);
    let streams = (0..40).map(|_| {
        for _ in 0..10 {
            server.echo(&client.udp(dialled), b"query");
            client.connect(dialled, &server).close();
        }
        client.connect(dialled, &server)
    });
    let streams = Vec::from_iter(streams);
    node.restart(EBPF, limits(64));
    let connections = node.connections();
    let established = connections
        .iter()
        .filter(|one| one.state == ConnectionState::Established);
    assert!(established.count() >= streams.len());
    streams.iter().for_each(Stream::talk);
}

#[test]
fn a_row_that_does_not_fit_names_the_setting_and_harms_no_other() {
    let bed = Bed::with(sized::<3, 8>(), Plan::one_node());
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let servers = [(); 9].map(|()| pods[0].serve(Family::V4));
    let endpoints = addresses_of(&servers);
    let [a, b, c, d] = [(); 4].map(|()| bed.cluster_ip(Family::V4));
    let pick = |dialled| echo_at_any(&servers, &client.udp(dialled));
    node.apply([
        row(a, Some(&endpoints[..1])),
        row(b, Some(&endpoints[1..7])),
    ]);

    let (grown, fitting) = (
        row(a, Some(&endpoints[6..])),
        row(c, Some(&endpoints[7..8])),
    );
    let error = "9 entries are needed and ebpf.maxEndpoints is 8; raise it";
    assert_eq!(
        failures(node.try_apply([grown.clone(), fitting])),
        [(grown.key(), error.into())]
    );
    assert_eq!((pick(a), pick(c)), (0, 7));

    // A full table still takes a list of the same length, which exists beside the old for a moment.
    node.try_apply([row(b, Some(&endpoints[3..]))]);
    assert!(pick(b) >= 3);

    let extra = row(d, Some(&[]));
    let error = "4 entries are needed and ebpf.maxServices is 3; raise it";
    assert!(failures(node.try_apply([extra.clone()])).contains(&(extra.key(), error.into())));

    node.apply([row(b, None), grown, extra]);
    assert!(pick(a) >= 6);
    let tables = node.counters().tables;
    assert_eq!(
        (
            tables[&Table::Services].entries,
            tables[&Table::Endpoints].entries
        ),
        (3, 4)
    );
}

#[test]
fn capacities_too_small_for_the_node_stop_the_agent_and_not_the_traffic() {
    let bed = Bed::with(EBPF, Plan::one_node());
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let server = pods[0].serve(Family::V4);
    let services = [(); 2].map(|()| bed.expose(&[server.address]));
    let (wanted, original) = (node.stop(), pins(node));
    for (backend, error) in [
        (
            sized::<5, 6>(),
            "6 entries are needed and ebpf.maxServices is 5; raise it",
        ),
        (
            sized::<6, 5>(),
            "6 entries are needed and ebpf.maxEndpoints is 5; raise it",
        ),
    ] {
        let refused = node
            .open(backend, Plan::default().limits, &wanted)
            .unwrap_err();
        assert_eq!(refused.to_string(), error);
        client.reach(services[0], &server);
    }

    node.open(EBPF, Plan::default().limits, &wanted).unwrap();
    node.sync(&Kind::ALL);
    assert_eq!(pins(node), original);
    bed.set_service(services[1], None);
    node.restart(sized::<5, 5>(), Plan::default().limits);
    client.reach(services[0], &server);
    assert_eq!(node.counters().tables[&Table::Services].entries, 3);
}

#[test]
fn local_endpoints_and_source_ranges_take_room_and_move_to_new_maps() {
    let bed = Bed::with(sized::<8, 9>(), Plan::one_node());
    let (node, pod, family) = (&bed.nodes[0], bed.nodes[0].pod(), Family::V4);
    let (gateway, far) = (node.take_over_gateway(), pod.take_over());
    let (frontend, endpoint) = (bed.external_ip(family), pod.unused(family));
    let service = bed.external(family, &[endpoint], local(&[endpoint], WhenEmpty::Drop));
    let ranges = ["198.18.0.0/24", "198.19.0.0/24"].map(|text| text.parse().unwrap());
    node.publish(frontend, Some(admitting(service, &ranges[..1])));
    let is_served = || {
        let from = bed.outside.unused(family);
        gateway.send(&Packet::udp(from, alias_of(frontend, Protocol::Udp), b"?"));
        assert_eq!(far.receive(), Packet::udp(from, endpoint, b"?"));
    };

    let mut rows = node.wanted().services.into_iter();
    let (key, row) = rows.find(|(key, _)| key.protocol == Protocol::Udp).unwrap();
    let grown = Update::Service(key, Some(admitting(row, &ranges)));
    let error = "10 entries are needed and ebpf.maxEndpoints is 9; raise it";
    assert_eq!(
        failures(node.try_apply([grown])),
        [(RowKey::Service(key), error.into())]
    );
    is_served();

    node.open(sized::<16, 10>(), Plan::default().limits, &node.stop())
        .unwrap();
    node.sync(&[Kind::Node]);
    is_served();
    assert_eq!(node.sync(&[Kind::Service]), [RowKey::Service(key)]);
    assert_eq!(node.counters().tables[&Table::Endpoints].entries, 10);
    is_served();
}

#[test]
fn source_ranges_shut_clients_out_even_if_their_row_does_not_fit() {
    let bed = Bed::with(sized::<8, 6>(), Plan::one_node());
    let (node, pod, family) = (&bed.nodes[0], bed.nodes[0].pod(), Family::V4);
    let (gateway, far) = (node.take_over_gateway(), pod.take_over());
    let (frontend, endpoint) = (bed.external_ip(family), pod.unused(family));
    let service = bed.external(family, &[endpoint], local(&[endpoint], WhenEmpty::Drop));
    node.publish(frontend, Some(service));
    let rows = node.wanted().services;
    let of = |protocol| rows.iter().find(|(key, _)| key.protocol == protocol);
    let (key, row) = of(Protocol::Udp).unwrap();
    let restrict = |ranges: &[&str]| {
        let ranges = Vec::from_iter(ranges.iter().map(|text| text.parse().unwrap()));
        let update = Update::Service(*key, Some(admitting(row.clone(), &ranges)));
        assert_eq!(failures(node.try_apply([update])).len(), 1);
    };
    let send = |from: &str| {
        let from = from.parse().unwrap();
        gateway.send(&Packet::udp(from, alias_of(frontend, Protocol::Udp), b"?"));
        Packet::udp(from, endpoint, b"?")
    };
    let arrives = |from| {
        let sent = send(from);
        assert_eq!(far.receive(), sent);
    };
    arrives("198.19.1.1:1000");

    // With no room at all, nobody is admitted. Only the last packet arrives.
    restrict(&["198.19.2.0/24"]);
    send("198.19.1.1:1001");
    send("198.19.2.1:1001");
    node.try_apply([Update::Service(*of(Protocol::Tcp).unwrap().0, None)]);
    restrict(&["198.19.2.0/24", "198.19.3.0/24", "198.19.4.0/24"]);
    send("198.19.1.1:1002");
    arrives("198.19.3.1:1002");

    // A range that stays keeps its place, and one that goes gives its place up.
    let more = ["198.19.0.0/24", "198.19.1.0/24", "198.19.3.0/24"];
    restrict(&more);
    send("198.19.2.1:1003");
    arrives("198.19.3.1:1003");
    arrives("198.19.0.1:1003");
    assert_eq!(node.counters().tables[&Table::Endpoints].entries, 6);
}
