//! ClientIP affinity: a client's new connections get the endpoint of its last one.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use seine_model::{Affinity, Family, Service};

use super::bed::{Bed, Pod, Server, accept_at_any, addresses_of, echo_at_any, families, service};
use super::{Backend, Difference};

fn sticky(endpoints: &[SocketAddr], seconds: i64) -> Option<Service> {
    Some(Service {
        affinity: Some(Affinity::from_seconds(seconds).unwrap()),
        ..service(endpoints)
    })
}

/// Sixteen, on both Nodes.
fn servers_in(pods: &[Pod], family: Family) -> Vec<Server> {
    let pods = pods.iter().cycle().take(16);
    pods.map(|pod| pod.serve(family)).collect()
}

/// The servers that twenty new connections get.
fn picks(client: &Pod, dialled: SocketAddr, servers: &[Server]) -> BTreeSet<SocketAddr> {
    let pick = |_| accept_at_any(servers, client.dial(dialled).unwrap()).0;
    (0..20)
        .map(pick)
        .map(|index| servers[index].address)
        .collect()
}

pub fn a_client_keeps_its_endpoint_while_the_service_has_it(backend: Backend) {
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    for family in families() {
        let servers = servers_in(&pods, family);
        let mut endpoints = addresses_of(&servers);
        let dialled = bed.cluster_ip(family);
        bed.set_service(dialled, sticky(&endpoints[4..], 86_400));
        let first = picks(&client, dialled, &servers);
        assert_eq!(first.len(), 1);

        bed.set_service(dialled, sticky(&endpoints, 86_400));
        assert_eq!(picks(&client, dialled, &servers), first);

        endpoints.retain(|endpoint| !first.contains(endpoint));
        bed.set_service(dialled, sticky(&endpoints, 86_400));
        let second = picks(&client, dialled, &servers);
        assert_eq!(second.len(), 1);
        assert_ne!(second, first);

        bed.set_service(dialled, sticky(&addresses_of(&servers), 86_400));
        assert_eq!(picks(&client, dialled, &servers), second);

        bed.set_service(dialled, Some(service(&endpoints)));
        assert!(picks(&client, dialled, &servers).len() > 1);
    }
    bed.assert_no_drops();
}

pub fn each_client_gets_an_endpoint_of_its_own(backend: Backend) {
    let bed = Bed::new(backend);
    let (_, pods) = bed.pods();
    let clients: Vec<_> = (0..8).map(|_| bed.nodes[0].pod()).collect();
    for family in families() {
        let servers = servers_in(&pods, family);
        let dialled = bed.cluster_ip(family);
        bed.set_service(dialled, sticky(&addresses_of(&servers), 10_800));
        let round = || {
            Vec::from_iter(
                clients
                    .iter()
                    .map(|pod| echo_at_any(&servers, &pod.udp(dialled))),
            )
        };
        let first = round();
        assert!(first.iter().any(|pick| *pick != first[0]), "{first:?}");
        assert_eq!(round(), first);
    }
    bed.assert_no_drops();
}

pub fn the_timeout_runs_from_the_clients_last_new_connection(backend: Backend) {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let bed = Bed::new(backend);
    let (client, pods) = bed.pods();
    let servers = Family::ALL.map(|family| servers_in(&pods, family));
    let mut services = Vec::new();
    for (family, servers) in Family::ALL.into_iter().zip(&servers) {
        for _ in 0..6 {
            let dialled = bed.cluster_ip(family);
            bed.set_service(dialled, sticky(&addresses_of(servers), 1));
            services.push((dialled, servers));
        }
    }
    // From a new port each time, as a port that came round again would find its old flow.
    let round = || -> Vec<_> {
        let pick = |&(dialled, servers): &(SocketAddr, &Vec<Server>)| {
            let from = client.unused(Family::of(dialled.ip()));
            echo_at_any(servers, &client.udp_from(from, dialled))
        };
        services.iter().map(pick).collect()
    };

    let (mut last_start, mut last) = (Instant::now(), round());
    let mut kept_since = last_start;
    while kept_since.elapsed() < 2 * TIMEOUT {
        thread::sleep(TIMEOUT / 10);
        let (start, picks) = (Instant::now(), round());
        if last_start.elapsed() < TIMEOUT * 9 / 10 {
            assert_eq!(picks, last);
        } else {
            // The machine stalled, so the timeout may have passed.
            kept_since = start;
        }
        (last_start, last) = (start, picks);
    }

    let late = Duration::from_secs(backend.has(Difference::LateAffinity).into());
    thread::sleep(TIMEOUT * 11 / 10 + late);
    for (now, before) in round().chunks(6).zip(last.chunks(6)) {
        assert_ne!(now, before);
    }
}
