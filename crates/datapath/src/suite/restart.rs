//! What is in the kernel outlives the agent, and the next one adopts it.

use std::net::SocketAddr;

use seine_model::{
    Affinity, DesiredState, Family, Frontend, Kind, Protocol, RowKey, Service, Update,
};

use super::Backend;
use super::bed::packet::{Packet, noise};
use super::bed::{
    Bed, Plan, accept_at_any, addresses_of, cases, echo_at_any, eventually, families,
    repeat_during, rows, service,
};
use crate::{DropReason, Table};

/// Keeps old connections talking and new ones opening, by every way. Nothing may be lost.
fn lose_nothing_during(bed: &Bed, action: impl FnOnce() + Send) {
    let (client, pods) = bed.pods();
    let mut paths = Vec::new();
    for family in Family::ALL {
        let hosts = pods.iter().map(|pod| &**pod);
        for host in hosts.chain([&*bed.nodes[0], &bed.outside]) {
            let servers = [(); 3].map(|()| host.serve(family));
            let ways = [servers[0].address, bed.expose(&addresses_of(&servers))];
            let open = ways.map(|dialled| {
                let socket = client.udp_from(client.unused(family), dialled);
                let stream = accept_at_any(&servers, client.dial(dialled).unwrap()).1;
                (dialled, stream, echo_at_any(&servers, &socket), socket)
            });
            paths.push((servers, open));
        }
    }
    let round = || {
        for (servers, open) in &paths {
            for (dialled, stream, index, socket) in open {
                stream.talk();
                assert_eq!(echo_at_any(servers, socket), *index);
                accept_at_any(servers, client.dial(*dialled).unwrap())
                    .1
                    .close();
            }
        }
    };
    repeat_during(round, action);
    assert_eq!(client.statistic("TCPSynRetrans"), 0);
    bed.assert_no_drops();
}

pub fn restarts_under_traffic_lose_nothing(backend: Backend) {
    let bed = Bed::new(backend);
    lose_nothing_during(&bed, || {
        for node in bed.nodes.iter().cycle().take(4) {
            node.restart(backend, Plan::default().limits);
            node.expire();
        }
    });
}

pub fn writing_rows_that_are_right_already_loses_nothing(backend: Backend) {
    let bed = Bed::new(backend);
    lose_nothing_during(&bed, || {
        for node in bed.nodes.iter().cycle().take(10) {
            node.apply(rows(node.wanted()));
            node.expire();
        }
    });
}

pub fn the_switch_works_with_no_agent_and_keeps_its_counters_and_affinities(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    for family in families() {
        let servers = Vec::from_iter(pods.iter().cycle().take(30).map(|pod| pod.serve(family)));
        let dialled = bed.cluster_ip(family);
        let sticky = Service {
            affinity: Some(Affinity::DEFAULT),
            ..service(&addresses_of(&servers))
        };
        bed.set_service(dialled, Some(sticky));
        let pick = || echo_at_any(&servers, &client.udp_from(client.unused(family), dialled));
        let first = pick();
        let lie = Packet::udp(pods[0].unused(family), dialled, &noise(4));
        client.tap().send(&lie);

        let wanted = node.stop();
        assert_eq!(pick(), first);
        client.tap().send(&lie);
        node.open(backend, Plan::default().limits, &wanted).unwrap();
        node.sync(&Kind::ALL);
        assert_eq!(pick(), first);
        node.assert_drops(&[(DropReason::SpoofedSource, 2)]);
    }
}

pub fn a_kind_is_left_alone_until_it_is_in_sync_and_then_pruned(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let services = cases(&pods).map(|(family, pod)| {
        let server = pod.serve(family);
        (bed.expose(&[server.address]), server)
    });
    let services = Vec::from_iter(services);
    let everything_works = || {
        for (dialled, server) in &services {
            client.reach(*dialled, server);
        }
    };

    let before = node.stop();
    let only_the_node = DesiredState {
        node: before.node.clone(),
        ..DesiredState::default()
    };
    node.open(backend, Plan::default().limits, &only_the_node)
        .unwrap();
    everything_works();
    node.sync(&[Kind::Node]);
    node.expire();
    everything_works();

    let keys = Vec::from_iter(rows(before).map(|update| update.key()));
    let of_kind = |kind| Vec::from_iter(keys.iter().copied().filter(|key| key.kind() == kind));
    assert_eq!(node.sync(&[Kind::Service]), of_kind(Kind::Service));
    let tables = node.counters().tables;
    assert_eq!(
        (
            tables[&Table::Services].entries,
            tables[&Table::Endpoints].entries
        ),
        (0, 0)
    );
    for (_, server) in &services {
        client.reach(server.address, server);
    }

    assert_eq!(node.sync(&[Kind::Peer]), of_kind(Kind::Peer));
    let local = &services[0].1;
    client.reach(local.address, local);
    pods[1].udp(local.address).send(b"from afar").unwrap();
    eventually("the former peer is refused", || {
        node.new_drops()
            .contains_key(&DropReason::UnknownTunnelPeer)
    });

    assert_eq!(node.sync(&[Kind::Pod]), of_kind(Kind::Pod));
    node.expire();
    assert_eq!(node.connections(), []);
    assert_eq!(node.sync(&Kind::ALL), []);
}

pub fn a_resync_finds_just_the_rows_that_differ_among_thousands(backend: Backend) {
    let plan = Plan {
        nodes: 1,
        ..Plan::default()
    };
    let bed = Bed::with(backend, plan);
    let (node, pod) = (&bed.nodes[0], bed.nodes[0].pod());
    let mut frontends = Vec::new();
    node.apply(Family::ALL.into_iter().cycle().take(4000).map(|family| {
        let frontend = Frontend {
            address: bed.cluster_ip(family),
            protocol: Protocol::Tcp,
        };
        frontends.push(frontend);
        let endpoints: [SocketAddr; 3] = [(); 3].map(|()| pod.unused(family));
        Update::Service(frontend, Some(service(&endpoints)))
    }));
    assert_eq!(node.sync(&Kind::ALL), []);

    let mut wanted = node.stop();
    let mut removed = Vec::from_iter(frontends.into_iter().step_by(2));
    for frontend in &removed {
        wanted.services.remove(frontend);
    }
    node.open(backend, plan.limits, &wanted).unwrap();
    let mut written = node.sync(&Kind::ALL);
    written.retain(|row| !wanted.contains(row));
    removed.sort();
    assert_eq!(
        written,
        Vec::from_iter(removed.into_iter().map(RowKey::Service))
    );
    let tables = node.counters().tables;
    assert_eq!(
        (
            tables[&Table::Services].entries,
            tables[&Table::Endpoints].entries
        ),
        (2000, 6000)
    );
    assert_eq!(node.sync(&Kind::ALL), []);
}
