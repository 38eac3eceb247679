//! What becomes of open connections when a Pod's exit changes, and of the rows when the agent does.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::sync::Mutex;

use seine_model::policy::Action::Drop;
use seine_model::policy::Direction::Egress;
use seine_model::policy::Subject;
use seine_model::{DesiredState, DualStack, EgressIp, Family, Kind, RowKey, Update};

use super::{CLOSED, egress_ips};
use crate::DropReason;
use crate::suite::Backend;
use crate::suite::Difference;
use crate::suite::bed::egress::{from_pool, held};
use crate::suite::bed::packet::{Packet, SYN};
use crate::suite::bed::policy::rule;
use crate::suite::bed::{Bed, Plan, eventually, families, read_datagram, repeat_during, rows};

pub fn datagrams_follow_their_pods_exit_with_the_next_one(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let [first, second, third] = [0, 1, 2].map(egress_ips);
    bed.assign(first, &bed.nodes[0], 1);
    bed.assign(second, &bed.nodes[0], 3);
    bed.assign(third, &bed.nodes[1], 1);
    for node in &bed.nodes {
        let client = node.pod();
        let mut flows = Vec::new();
        for (family, way) in Family::ALL.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
            let server = bed.outside.serve(family);
            flows.push((family, client.udp(bed.ways_to(server.address)[way]), server));
        }
        let exits = [first, second, third, first].map(Some);
        for exit in [None].into_iter().chain(exits).chain([None, Some(second)]) {
            println!("{} by {exit:?}", client.addresses);
            node.send_by(&client, exit.unwrap_or_default());
            for (family, socket, server) in &flows {
                let seen = server.echo(socket, b"hello").ip();
                assert_eq!(Some(seen), exit.unwrap_or(node.addresses).get(*family));
            }
        }

        // A reply that was on its way when the Pod got its exit.
        for (family, socket, server) in &flows {
            node.set_exits(&client, []);
            let old = server.echo(socket, b"before");
            node.send_by(&client, third);
            let new = server.echo(socket, b"after");
            assert_eq!(Some(new.ip()), third.get(*family));
            server.udp.send_to(b"late", old).unwrap();
            assert_eq!(read_datagram(socket).unwrap().0, b"late");
            assert_eq!(server.echo(socket, b"again"), new);
        }

        // The server cannot turn the flow round, for the Pod's datagrams to pass as replies.
        for (_, socket, server) in &flows {
            node.send_by(&client, first);
            let seen = server.echo(socket, b"before");
            node.set_exits(&client, CLOSED);
            for _ in 0..2 {
                socket.send(b"closed").unwrap();
                node.assert_drops(&[(DropReason::NoEgressOwner, 1)]);
                server.udp.send_to(b"late", seen).unwrap();
                assert_eq!(read_datagram(socket).unwrap().0, b"late");
            }
            server.assert_untouched();
        }
    }
    bed.assert_no_drops();
}

pub fn only_tcp_that_was_opened_with_no_egress_keeps_its_way(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let [first, second] = [0, 1].map(egress_ips);
    bed.assign(first, &bed.nodes[0], 1);
    bed.assign(second, &bed.nodes[0], 3);
    for node in &bed.nodes {
        let client = node.pod();
        for family in families() {
            let server = bed.outside.serve(family);
            node.set_exits(&client, []);
            let old = client.connect(server.address, &server);
            for next in [Some(second), None] {
                node.send_by(&client, first);
                old.talk();
                let mut stream = client.connect(server.address, &server);

                // From another address, the server takes it for a stray segment.
                node.send_by(&client, next.unwrap_or_default());
                stream.client.write_all(b"hello").unwrap();
                let error = stream.client.read(&mut [0]).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::ConnectionReset);
            }

            node.send_by(&client, first);
            let stream = client.connect(server.address, &server);
            let selected = node.wanted().policy.subjects.remove(&client.link);
            node.apply([Update::Subject(client.link, Some(Subject::Isolated))]);
            stream.talk();
            node.apply([Update::Subject(client.link, selected)]);
            stream.abort();

            // A SYN on the old connection's ports is a new connection.
            node.set_exits(&client, CLOSED);
            old.talk();
            let from = old.client.local_addr().unwrap();
            client
                .tap()
                .send(&Packet::tcp(from, server.address, SYN, 1, 0));
            eventually("the SYN is dropped", || {
                let is_listed = node
                    .connections()
                    .iter()
                    .any(|it| it.dialled.source == from);
                node.dropped(DropReason::NoEgressOwner) > 0
                    && is_listed == backend.has(Difference::DeniedStayListed)
            });
        }
    }
}

pub fn no_step_of_a_change_lets_a_packet_leave_from_another_address(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let (node, [first, second]) = (&bed.nodes[0], [0, 1].map(egress_ips));
    bed.assign(first, node, 1);
    bed.assign(second, &bed.nodes[1], 1);
    let client = node.pod_leaving_by(first);
    let (wire, servers) = (client.tap(), Family::ALL.map(|it| bed.outside.serve(it)));
    for server in &servers {
        server.udp.set_nonblocking(true).unwrap();
    }

    let seen = Mutex::new(BTreeSet::new());
    let mut new_ports = (10_000..14_000).cycle();
    let round = || {
        for server in &servers {
            let source = client.address(Family::of(server.address.ip()));
            for port in [9999, new_ports.next().unwrap()] {
                wire.send(&Packet::udp((source, port).into(), server.address, b"who"));
            }
            while let Ok((_, from)) = server.udp.recv_from(&mut [0; 8]) {
                seen.lock().unwrap().insert(from.ip());
            }
        }
    };
    let leaves_by = |addresses: DualStack<IpAddr>| {
        node.send_by(&client, addresses);
        eventually("both families arrive", || {
            let seen = seen.lock().unwrap();
            addresses.iter().all(|address| seen.contains(&address))
        });
    };
    repeat_during(round, || {
        leaves_by(first);
        leaves_by(second);
        let open = node.wanted().policy.subjects.remove(&client.link);
        let denied = client.governed_by(&[rule(Egress, Drop)]);
        // In one transaction, the Pod loses both its exits and the right to send.
        let [_, denied_with_no_exit] = denied.clone();
        node.apply(denied);
        let subject = |subject| Update::Subject(client.link, subject);
        for step in [
            denied_with_no_exit,
            subject(Some(Subject::Isolated)),
            subject(None),
        ] {
            for _ in 0..10 {
                node.apply([subject(open.clone())]);
                node.apply([step.clone()]);
            }
        }
        node.apply([subject(open)]);
        node.set_exits(&client, CLOSED);
        node.send_by(&client, first);
        node.apply(held(first, 3, &from_pool()));
        node.restart(backend, Plan::default().limits);
        bed.assign(first, &bed.nodes[1], 3);
        bed.assign(first, node, 5);
        node.set_egress_ips(first, Some(EgressIp::Ownerless));
        node.set_egress_ips(first, None);
    });
    let egress_ips = BTreeSet::from_iter(first.iter().chain(second.iter()));
    assert_eq!(seen.into_inner().unwrap(), egress_ips);
}

pub fn egress_outlives_the_agent_and_the_next_adopts_or_prunes_it(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(1));
    let (node, limits) = (&bed.nodes[0], Plan::default().limits);
    let (addresses, ownerless) = (egress_ips(0), egress_ips(1));
    bed.assign(addresses, node, 1);
    node.set_egress_ips(ownerless, Some(EgressIp::Ownerless));
    let nets = [
        "192.0.2.0/24",
        "192.0.2.0/25",
        "2001:db8::/32",
        "::ffff:0:0/100",
    ];
    node.apply(nets.map(|net| Update::Exemption(net.parse().unwrap(), true)));
    let client = node.pod_leaving_by(addresses);
    let servers = Family::ALL.map(|family| bed.outside.serve(family));
    let streams = servers.each_ref().map(|it| client.connect(it.address, it));
    let seen = || {
        servers
            .iter()
            .map(|it| client.reach(it.address, it))
            .collect()
    };
    let round = || {
        streams.iter().for_each(|stream| stream.talk());
        assert_eq!(addresses, seen());
    };

    let mut wanted = node.wanted();
    repeat_during(round, || {
        node.stop();
        // As an agent does that cannot reach the API server.
        node.open(backend, limits, &DesiredState::default())
            .unwrap();
        let row = |(ip, row): (&_, &EgressIp)| Update::EgressIp(*ip, Some(row.clone()));
        node.apply_piecemeal(Kind::Egress, wanted.egress_ips.iter().map(row));
        node.apply(rows(wanted.clone()));
        node.sync(&Kind::ALL);
        assert_eq!(node.sync(&Kind::ALL), []);
    });
    bed.assert_no_drops();

    node.stop();
    wanted
        .egress_ips
        .retain(|_, row| *row != EgressIp::Ownerless);
    let gone = ownerless.iter().map(RowKey::EgressIp);
    let gone = gone.chain(wanted.exemptions.pop_first().map(RowKey::Exemption));
    let gone = Vec::from_iter(gone);
    let open = Subject::Selected(Default::default());
    wanted.policy.subjects.insert(client.link, open);
    node.open(backend, limits, &wanted).unwrap();
    let mut written = node.sync(&Kind::ALL);
    written.retain(|row| row.kind() == Kind::Egress);
    assert_eq!(written, gone);
    assert_eq!(node.addresses, seen());
    assert_eq!(node.sync(&Kind::ALL), []);
}
