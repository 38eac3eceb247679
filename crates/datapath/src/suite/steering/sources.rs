//! A Service's source ranges, which hold for every client.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use seine_model::{Family, Outside, Protocol, WhenEmpty};

use super::{Call, Client, Place, Stage};
use crate::DropReason::{OrphanFragment, SourceNotAllowed};
use crate::suite::Backend;
use crate::suite::bed::packet::{Packet, noise};
use crate::suite::bed::steering::{admitting, local};
use crate::suite::bed::{Plan, eventually, families, repeat_during};
use crate::suite::policy::ack;

/// Within ranges that are set aside for tests.
fn numbered(family: Family, number: u128) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::from_bits(0xc613_0000 | u32::from(number as u16)).into(),
        Family::V6 => Ipv6Addr::from_bits(0xfd5e_0019 << 96 | number & u128::MAX >> 32).into(),
    }
}

fn number_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub fn a_client_is_served_just_if_a_range_holds_it(backend: Backend) {
    let stage = Stage::new(backend, Plan::one_node());
    let mut random = fastrand::Rng::with_seed(5);
    for family in families() {
        let end = stage.end(Place::LocalPod, family);
        let service = stage.external(&[end], local(&[end.address], WhenEmpty::Drop));
        let frontend = stage.bed.external_ip(family);
        let admit = |sources: &[IpNet]| {
            let row = admitting(service.clone(), sources);
            stage.node().publish(frontend, Some(row));
        };
        let check = |call: Call<'_>, sources: &[IpNet]| {
            if sources.iter().any(|range| range.contains(&call.from.ip())) {
                call.reaches(end);
            } else {
                call.is_dropped(SourceNotAllowed);
            }
        };

        let only = |client| IpNet::from(stage.call(client, frontend, Protocol::Tcp).from.ip());
        let everyone = IpNet::new(end.address.ip(), 0).unwrap().trunc();
        let lists = Client::ALL.map(|client| vec![only(client)]);
        for sources in lists.into_iter().chain([vec![], vec![everyone]]) {
            admit(&sources);
            for (client, protocol) in Client::ALL.into_iter().zip(Protocol::ALL) {
                check(stage.call(client, frontend, protocol), &sources);
            }
        }

        let lengths = if family == Family::V4 {
            22..=32
        } else {
            38..=128
        };
        let range = |_| {
            let address = numbered(family, random.u128(..));
            IpNet::new(address, random.u8(lengths.clone()))
                .unwrap()
                .trunc()
        };
        let sources = IpNet::aggregate(&Vec::from_iter((0..40).map(range)));
        admit(&sources);
        for range in &sources {
            let [first, last] = [range.network(), range.broadcast()].map(number_of);
            for number in [first - 1, first, last, last + 1] {
                let call = stage.call(Client::Outside, frontend, Protocol::Udp);
                let from = SocketAddr::new(numbered(family, number), call.from.port());
                check(Call { from, ..call }, &sources);
            }
        }
        stage.assert_quiet();

        // A client that is not admitted learns nothing, and gets no fragment through.
        let empty = stage.bed.external(family, &[], Outside::Cluster);
        let empty = stage.publish(family, admitting(empty, &[]));
        let call = stage.call(Client::Outside, empty, Protocol::Tcp);
        call.ask();
        call.send(&ack(call.from, call.dialled));
        stage.node().assert_drops(&[(SourceNotAllowed, 2)]);
        let call = stage.call(Client::Outside, frontend, Protocol::Udp);
        for fragment in Packet::udp(call.from, call.dialled, &noise(3000)).fragments(1, 1200) {
            call.wire.send_ip(&fragment);
        }
        let drops = [(SourceNotAllowed, 1), (OrphanFragment, 2)];
        stage.node().assert_drops(&drops);
        stage.assert_quiet();
    }
}

pub fn a_flow_that_is_no_longer_admitted_stops_both_ways_and_a_stream_stays(backend: Backend) {
    let stage = Stage::new(backend, Plan::one_node());
    for (family, client) in families().flat_map(|family| Client::ALL.map(|it| (family, it))) {
        let end = stage.end(Place::LocalPod, family);
        let open = stage.external(&[end], Outside::Cluster);
        let frontend = stage.publish(family, open.clone());
        let [stream, flow] =
            [Protocol::Tcp, Protocol::Udp].map(|it| stage.call(client, frontend, it));
        let [stream_source, flow_source] = [stream, flow].map(|call| call.reaches(end));

        stage
            .node()
            .publish(frontend, Some(admitting(open.clone(), &[])));
        for _ in 0..2 {
            end.wire.send(&flow.answer(end.address, flow_source));
            stage.node().assert_drops(&[(SourceNotAllowed, 1)]);
            flow.is_dropped(SourceNotAllowed);
            stream.send(&ack(stream.from, stream.dialled));
            assert_eq!(end.wire.receive(), ack(stream_source, end.address));
            // It would be a new connection.
            stream.is_dropped(SourceNotAllowed);
        }
        stage.assert_quiet();

        stage.node().publish(frontend, Some(open));
        flow.reaches(end);
    }
}

pub fn a_flow_that_is_shut_out_is_remembered_while_it_sends(backend: Backend) {
    let mut plan = Plan::one_node();
    plan.limits.udp_idle = Duration::from_secs(4);
    let stage = Stage::new(backend, plan);
    let (node, end) = (stage.node(), stage.end(Place::LocalPod, Family::V4));
    let open = stage.external(&[end], Outside::Cluster);
    let frontend = stage.publish(Family::V4, open.clone());
    let [flow, quiet] = [(); 2].map(|()| stage.call(Client::Outside, frontend, Protocol::Udp));
    let [source, _] = [flow, quiet].map(|call| call.reaches(end));
    node.publish(frontend, Some(admitting(open, &[])));
    eventually("the quiet flow is forgotten", || {
        flow.is_dropped(SourceNotAllowed);
        node.expire();
        node.connections().len() < 2
    });
    end.wire.send(&flow.answer(end.address, source));
    node.assert_drops(&[(SourceNotAllowed, 1)]);
}

/// Each row admits the client to one endpoint or to none. Half of each would lead to the other.
pub fn ranges_and_endpoints_change_in_one_step(backend: Backend) {
    let stage = Stage::new(backend, Plan::one_node());
    let family = Family::V6;
    let [allowed, forbidden] = [(); 2].map(|()| stage.end(Place::LocalPod, family));
    let (always, sometimes) = (
        stage.node().address(family),
        stage.bed.outside.address(family),
    );
    let padding = (0..20).map(|number| numbered(family, 2 * number));
    let row = |end, clients: &[IpAddr]| {
        let sources = padding.clone().chain(clients.iter().copied());
        let sources = Vec::from_iter(sources.map(IpNet::from));
        admitting(stage.external(&[end], Outside::Cluster), &sources)
    };
    let rows = [
        row(allowed, &[always, sometimes]),
        row(forbidden, &[always]),
    ];
    let frontend = stage.publish(family, rows[0].clone());
    let [outside, node] =
        [Client::Outside, Client::Node].map(|client| stage.call(client, frontend, Protocol::Udp));
    let mut ports = (10_000..14_000).cycle();
    let round = || {
        let port = ports.next().unwrap();
        for (call, data) in [(outside, &b"outside"[..]), (node, b"node")] {
            call.send(&Packet::udp(
                (call.from.ip(), port).into(),
                call.dialled,
                data,
            ));
        }
        let mut arrived = allowed.wire.receive();
        while !arrived.payload.ends_with(b"node") {
            assert_eq!(arrived.to(), allowed.address);
            arrived = allowed.wire.receive();
        }
    };
    repeat_during(round, || {
        for row in rows.iter().cycle().take(backend.times(100)) {
            stage.node().publish(frontend, Some(row.clone()));
        }
    });
    let reasons = stage.node().new_drops().into_keys();
    assert_eq!(Vec::from_iter(reasons), [SourceNotAllowed]);
}
