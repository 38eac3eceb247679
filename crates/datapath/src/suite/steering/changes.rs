//! Steered connections while endpoints, traffic policies, aliases and agents change.

use std::iter;
use std::net::SocketAddr;

use ipnet::IpNet;
use seine_model::{
    Alias, Family, Frontend, Kind, Outside, Protocol, RowKey, Service, Update, WhenEmpty,
};

use super::{Call, Client, End, Place, Stage};
use crate::DropReason::NoRoute;
use crate::Table;
use crate::suite::Backend;
use crate::suite::bed::steering::{admitting, local, on_node};
use crate::suite::bed::{Plan, families, repeat_during};
use crate::suite::policy::{ack, ack_back};

/// An established TCP connection.
struct Held<'a> {
    call: Call<'a>,
    end: End<'a>,
    seen: SocketAddr,
}

impl<'a> Held<'a> {
    #[track_caller]
    fn open(call: Call<'a>, end: End<'a>) -> Self {
        let seen = call.reaches(end);
        let held = Self { call, end, seen };
        held.talk();
        held
    }

    #[track_caller]
    fn talk(&self) {
        let Self { call, end, seen } = *self;
        call.send(&ack(call.from, call.dialled));
        assert_eq!(end.wire.receive(), ack(seen, end.address));
        end.wire.send(&ack_back(end.address, seen));
        assert_eq!(call.wire.receive(), ack_back(call.dialled, call.from));
    }
}

pub fn udp_follows_endpoints_and_traffic_policy_and_tcp_stays(backend: Backend) {
    let stage = Stage::new(backend, Plan::default());
    for family in families() {
        let frontend = stage.bed.external_ip(family);
        let [own, outside] = Client::STEERED.map(|it| stage.call(it, frontend, Protocol::Udp));
        let mut streams = Vec::new();
        let mut change = |end, policy, outsiders, source| {
            let row = stage.external(&[end], policy);
            stage.node().publish(frontend, Some(row));
            stage.node().expire();
            assert_eq!(own.reaches(end).ip(), end.masked);
            assert_eq!(outside.reaches(outsiders).ip(), source);
            let call = stage.call(Client::Outside, frontend, Protocol::Tcp);
            streams.push(Held::open(call, outsiders));
            streams.iter().for_each(Held::talk);
        };
        let here = stage.end(Place::LocalPod, family);
        for end in Place::ALL.map(|place| stage.end(place, family)) {
            change(end, Outside::Cluster, end, end.masked);
            let only_local = local(&[here.address], WhenEmpty::Drop);
            change(end, only_local.clone(), here, outside.from.ip());
            // Only the source changes.
            change(here, Outside::Cluster, here, here.masked);
            change(here, only_local, here, outside.from.ip());
            change(end, Outside::Cluster, end, end.masked);
        }

        stage.node().publish(frontend, None);
        stage.node().expire();
        outside.is_dropped(NoRoute);
        streams.iter().for_each(Held::talk);
    }
    stage.assert_quiet();
}

pub fn an_alias_changes_or_moves_without_a_gap(backend: Backend) {
    let stage = Stage::new(backend, Plan::one_node());
    let node = stage.node();
    for family in families() {
        let protocol = Protocol::Tcp;
        let [(first, a), (second, b)] = [(); 2].map(|()| {
            let address = stage.bed.external_ip(family);
            (
                Frontend { address, protocol },
                stage.end(Place::LocalPod, family),
            )
        });
        let mut aliases = iter::successors(Some(Alias::preferred(first)), |it| Some(it.next()));
        let [x, y, z] = [(); 3].map(|()| aliases.next().unwrap());
        let set = |frontend, end, alias| {
            let row = Service {
                alias,
                ..stage.external(&[end], Outside::Cluster)
            };
            node.apply([Update::Service(frontend, Some(row))]);
        };
        let call = |alias: Alias| Call {
            dialled: alias.address(family),
            ..stage.call(Client::Outside, first.address, protocol)
        };

        // The host goes on steering to the former one for a moment.
        set(first, a, Some(x));
        let stream = Held::open(call(x), a);
        for (former, newest) in [(x, y), (y, x), (x, y), (y, z)] {
            set(first, a, Some(newest));
            call(former).reaches(a);
            call(newest).reaches(a);
        }
        call(x).is_dropped(NoRoute);
        assert_eq!(node.sync(&[Kind::Service]), []);
        call(y).is_dropped(NoRoute);
        stream.talk();

        // Rows are written in any order, so the one that gives an alias up may come last.
        set(second, b, Some(z));
        node.apply([Update::Service(first, None)]);
        call(z).reaches(b);
        set(first, a, Some(z));
        set(second, b, None);
        call(z).reaches(a);
        set(first, a, None);
        call(z).is_dropped(NoRoute);
        stream.talk();
    }
    stage.assert_quiet();
}

pub fn steering_outlives_the_agent_and_the_next_writes_just_what_differs(backend: Backend) {
    let stage = Stage::new(backend, Plan::one_node());
    let (node, family, limits) = (stage.node(), Family::V4, Plan::default().limits);
    let [inner, outer] = [(); 2].map(|()| stage.end(Place::LocalPod, family));
    let everyone: IpNet = "0.0.0.0/0".parse().unwrap();
    let row = stage.external(&[inner], local(&[outer.address], WhenEmpty::Drop));
    let row = admitting(row, &[everyone]);
    let frontends = [1, 2, 3].map(|number| on_node(family, 30_000 + number));
    for frontend in frontends {
        node.publish(frontend, Some(row.clone()));
    }
    node.serve_node_ports(true);
    let entries = |table| node.counters().tables[&table].entries;
    assert_eq!([Table::Services, Table::Endpoints].map(entries), [9, 27]);

    let node_port = (node.address(family), frontends[0].port()).into();
    let ways = [
        (Client::Pod, node_port, inner),
        (Client::Node, frontends[0], inner),
        (Client::Outside, frontends[0], outer),
    ];
    let call = |client, frontend| stage.call(client, frontend, Protocol::Tcp);
    let streams = ways.map(|(client, frontend, end)| Held::open(call(client, frontend), end));
    let flows = ways.map(|(client, frontend, _)| stage.call(client, frontend, Protocol::Udp));
    let round = || {
        streams.iter().for_each(Held::talk);
        for (flow, (.., end)) in flows.iter().zip(ways) {
            flow.reaches(end);
        }
    };
    let of_services = |rows: Vec<RowKey>| {
        Vec::from_iter(rows.into_iter().filter(|row| row.kind() == Kind::Service))
    };
    repeat_during(round, || {
        node.open(backend, limits, &node.stop()).unwrap();
        assert_eq!(of_services(node.sync(&Kind::ALL)), []);
    });

    // One difference to a row, made while no agent runs.
    let mut wanted = node.stop();
    let rows = frontends[1..]
        .iter()
        .flat_map(|&address| Protocol::ALL.map(|protocol| Frontend { address, protocol }));
    let rows = Vec::from_iter(rows);
    let edits: [&dyn Fn(&mut Service); 5] = [
        &|row| row.alias = row.alias.map(Alias::next),
        &|row| row.external.as_mut().unwrap().sources = None,
        &|row| *row = admitting(row.clone(), &["0.0.0.0/1".parse().unwrap()]),
        &|row| row.external.as_mut().unwrap().outside = local(&[inner.address], WhenEmpty::Drop),
        &|row| row.external.as_mut().unwrap().cluster_ip.set_port(81),
    ];
    for (frontend, edit) in rows.iter().zip(edits) {
        edit(wanted.services.get_mut(frontend).unwrap());
    }
    wanted.services.remove(&rows[5]);
    let gone = node.address(Family::V6);
    wanted.node_port_addresses.remove(&gone);
    node.open(backend, limits, &wanted).unwrap();
    let mut written = of_services(node.sync(&Kind::ALL));
    written.sort();
    let expected = rows.iter().copied().map(RowKey::Service);
    let expected = iter::once(RowKey::NodePortAddress(gone)).chain(expected);
    assert_eq!(written, Vec::from_iter(expected));
    assert_eq!(node.sync(&Kind::ALL), []);
    assert_eq!([Table::Services, Table::Endpoints].map(entries), [8, 23]);

    for frontend in [rows[0], rows[5]] {
        let former = stage.call(Client::Outside, frontend.address, frontend.protocol);
        former.is_dropped(NoRoute);
    }
    for (client, frontend, end) in ways {
        call(client, frontend).reaches(end);
    }
    stage.assert_quiet();
}
