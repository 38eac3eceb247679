//! What a new connection is judged by, and what a denied one leaves behind.

use std::net::SocketAddr;

use seine_model::policy::Action::{Allow, Drop};
use seine_model::policy::Direction::{self, Egress, Ingress};
use seine_model::policy::{Member, Port, PortRange, Rule, Subject, Traffic};
use seine_model::{Affinity, Protocol, Service, Update};

use super::{OPENERS, datagram, portless};
use crate::DropReason;
use crate::suite::Backend;
use crate::suite::Difference;
use crate::suite::bed::packet::{Packet, noise};
use crate::suite::bed::policy::{default_deny, denial, join, port, rule, rule_for};
use crate::suite::bed::{Bed, Plan, eventually, families, service};

pub fn only_what_is_allowed_passes_and_a_denial_takes_no_slot(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        let only = |number| Rule {
            traffic: port(number),
            ..path.rule(Allow)
        };
        // The Service's own port, which no rule is about.
        path.govern(&[only(80), default_deny(path.direction)]);
        let before = path.node.connections().len();
        OPENERS.into_iter().for_each(|make| path.denies(make));
        assert!(path.node.connections().len() <= before);

        let both_ways = Direction::ALL.map(default_deny);
        path.govern(&[&[only(path.endpoint.port())], &both_ways[..]].concat());
        OPENERS.into_iter().for_each(|make| path.passes(make));
        path.passes_back(datagram);
        if path.is_direct() {
            path.denies(portless);
        }
    });
}

pub fn a_link_with_no_subject_or_an_isolated_one_passes_nothing(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        for subject in [None, Some(Subject::Isolated)] {
            path.node
                .apply([Update::Subject(path.subject.link, subject)]);
            for make in OPENERS {
                path.near.send(&make(path.from, path.dialled));
            }
            path.node.assert_drops(&[(DropReason::PolicyMissing, 3)]);
        }
        path.govern(&[]);
        path.passes(datagram);
    });
}

pub fn a_hairpin_meets_egress_rules_alone(backend: Backend) {
    let bed = Bed::with(backend, Plan::one_node());
    let (node, pod) = (&bed.nodes[0], bed.nodes[0].pod());
    node.apply(pod.joins(1));
    for family in families() {
        let server = pod.serve(family);
        let dialled = bed.expose(&[server.address]);
        node.govern(&pod, &[default_deny(Ingress)]);
        assert_eq!(pod.reach(dialled, &server), node.gateway(family));

        node.govern(&pod, &[rule_for(1, Egress, Drop)]);
        pod.udp(dialled).send(b"denied").unwrap();
        node.assert_drops(&[(DropReason::EgressPolicy, 1)]);
        server.assert_untouched();
    }
}

pub fn affinity_holds_no_client_to_an_endpoint_that_it_may_not_use(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let (near, far) = (client.take_over(), pods[1].take_over());
    node.govern(&client, &[rule_for(1, Egress, Drop)]);
    for family in families() {
        let (denied, allowed) = (pods[0].address(family), pods[1].unused(family));
        node.apply([join(Member::Addresses(denied.into()), 1)]);
        let mut endpoints = Vec::from_iter((1..4).map(|port| SocketAddr::new(denied, port)));
        endpoints.push(allowed);
        for _ in 0..4 {
            let dialled = bed.cluster_ip(family);
            let sticky = Service {
                affinity: Some(Affinity::DEFAULT),
                ..service(&endpoints)
            };
            bed.set_service(dialled, Some(sticky));
            eventually("it finds the one that it may use", || {
                near.send(&datagram(client.unused(family), dialled));
                !far.drain().is_empty()
            });
            // And keeps that.
            for from in [(); 10].map(|()| client.unused(family)) {
                near.send(&datagram(from, dialled));
                far.receive_until(&datagram(from, allowed));
            }
        }
    }
}

pub fn no_fragment_of_a_denied_datagram_arrives(backend: Backend) {
    Bed::new(backend).each_path(|path| {
        let allowed = path.with_new_port();
        allowed.passes(datagram);
        let fragments = |from| Packet::udp(from, path.dialled, &noise(3000)).fragments(9, 1024);
        let deny_one_source = Rule {
            traffic: [Traffic::Ports {
                protocol: Protocol::Udp,
                destination: Port::Range(PortRange::ALL),
                source: PortRange::one(path.from.port()),
            }]
            .into(),
            ..rule(path.direction, Drop)
        };
        path.govern(&[deny_one_source]);
        let (bad, good) = (fragments(path.from), fragments(allowed.from));
        for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2], [2, 0, 1]] {
            order.iter().for_each(|at| path.near.send_ip(&bad[*at]));
            let mut denied = Some((denial(path.direction), 1));
            // One datagram with an id at a time, and fragments overtake each other in a daemon.
            if backend.has(Difference::Reassembles) {
                path.node.assert_drops(denied.take().as_slice());
                allowed.passes(datagram);
            }
            // An allowed datagram with the same id takes none of them along.
            good.iter().for_each(|fragment| path.near.send_ip(fragment));
            let whole = Packet::udp(allowed.from, path.endpoint, &noise(3000));
            assert!(path.far.receive_reassembled() == whole);
            allowed.passes(datagram);

            // Those that were held are counted only when their place is reused.
            let orphans = path
                .node
                .new_drops()
                .remove_entry(&DropReason::OrphanFragment);
            let drops = orphans.into_iter().chain(denied);
            path.node.assert_drops(&Vec::from_iter(drops));
        }
    });
}
