//! A small connection table, and no agent to tidy it: nothing here calls `expire`.

use super::Backend;
use super::bed::packet::{Packet, SYN};
use super::bed::{Bed, Plan, Stream, cases, eventually, limits};
use crate::suite::Difference;
use crate::{ConnectionState, DropReason};

fn bed_of(backend: Backend, capacity: u32) -> Bed {
    let plan = Plan {
        limits: limits(capacity),
        ..Plan::default()
    };
    Bed::with(backend, plan)
}

pub fn quiet_connections_survive_five_tables_of_short_ones(backend: Backend) {
    const CAPACITY: u32 = 512;
    let bed = bed_of(backend, CAPACITY);
    let (client, pods) = bed.pods();
    let wire = client.tap();
    let services = cases(&pods).map(|(family, pod)| {
        let server = pod.serve(family);
        (family, bed.expose(&[server.address]), server)
    });
    let services = Vec::from_iter(services);
    let in_turn = |count: u32| services.iter().cycle().take(count as usize);
    let quiet = in_turn(100).map(|(_, dialled, server)| client.connect(*dialled, server));
    let quiet = Vec::from_iter(quiet);

    for (_, dialled, server) in in_turn(5 * CAPACITY) {
        client.connect(*dialled, server).close();
    }
    for (_, dialled, server) in in_turn(5 * CAPACITY) {
        server.echo(&client.udp(*dialled), b"query");
    }
    // Handshakes that never finish: nothing answers for these addresses.
    for (family, ..) in in_turn(5 * CAPACITY) {
        let nowhere = bed.cluster_ip(*family);
        wire.send(&Packet::tcp(client.unused(*family), nowhere, SYN, 1, 0));
    }

    quiet.iter().for_each(Stream::talk);
    for (_, dialled, server) in &services {
        client.reach(*dialled, server);
    }
    assert_eq!(client.statistic("TCPSynRetrans"), 0);
    bed.assert_no_drops();
}

pub fn a_lasting_udp_flow_keeps_its_place_and_a_query_waits_for_its_answer(backend: Backend) {
    const CAPACITY: usize = 256;
    let bed = bed_of(backend, CAPACITY as u32);
    let (client, pods) = bed.pods();
    let flows = cases(&pods).map(|(family, pod)| {
        let server = pod.serve(family);
        let dialled = bed.expose(&[server.address]);
        (family, dialled, client.udp(dialled), server)
    });
    let flows = Vec::from_iter(flows);
    let mut seen = Vec::new();
    eventually("the flows count as established", || {
        seen = Vec::from_iter(
            flows
                .iter()
                .map(|(.., socket, server)| server.echo(socket, b"on")),
        );
        let mut all = bed.nodes.iter().flat_map(|node| node.connections());
        all.all(|one| one.state == ConnectionState::Established)
    });

    // Twenty queries are open at a time, in a table that is always full of older ones.
    for (family, dialled, _, server) in flows.iter().cycle().take(5 * CAPACITY / 20) {
        let sockets = [(); 20].map(|()| client.udp_from(client.unused(*family), *dialled));
        let asked = sockets.each_ref().map(|socket| {
            socket.send(b"query").unwrap();
            server.receives(b"query")
        });
        for (socket, from) in sockets.iter().zip(asked) {
            server.udp.send_to(b"answer", from).unwrap();
            socket.recv(&mut [0; 8]).expect("no answer");
        }
    }

    // The server speaks first, which works only if the flow is remembered.
    for ((.., socket, server), from) in flows.iter().zip(seen) {
        server.udp.send_to(b"news", from).unwrap();
        socket.recv(&mut [0; 8]).expect("no news");
    }
    bed.assert_no_drops();
}

pub fn a_full_table_refuses_and_counts_until_there_is_room(backend: Backend) {
    const CAPACITY: usize = 64;
    let bed = bed_of(backend, CAPACITY as u32);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let services = cases(&pods).map(|(family, pod)| {
        let server = pod.serve(family);
        (bed.expose(&[server.address]), server)
    });
    let services = Vec::from_iter(services);

    let mut open = Vec::new();
    let (waiting, server) = loop {
        let (dialled, server) = &services[open.len() % services.len()];
        let stream = client.start_dialling(*dialled);
        let is_refused = || node.new_drops().contains_key(&DropReason::TableFull);
        eventually("it is let in or refused", || {
            stream.peer_addr().is_ok() || is_refused()
        });
        if is_refused() {
            break (stream, server);
        }
        open.push(server.accept(stream));
        assert!(open.len() <= CAPACITY);
    };
    assert!(
        open.len() >= CAPACITY * 9 / 10,
        "refused after {}",
        open.len()
    );
    open.iter().for_each(Stream::talk);

    if !backend.has(Difference::NoEviction) {
        open.drain(..CAPACITY / 2).for_each(Stream::close);
        server.accept(waiting);
        open.iter().for_each(Stream::talk);
    }
    assert_eq!(
        Vec::from_iter(node.new_drops().into_keys()),
        [DropReason::TableFull]
    );
}
