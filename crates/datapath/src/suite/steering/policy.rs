//! Policy and affinity for a Service with several frontends, and for clients from the gateway.

use std::collections::BTreeSet;

use seine_model::policy::Action::{Allow, Drop, Reject};
use seine_model::policy::Direction::{Egress, Ingress};
use seine_model::policy::{Log, Member, Rule};
use seine_model::{Affinity, Frontend, Outside, Protocol, Service, WhenEmpty};

use super::{Call, Client, Place, Stage};
use crate::DropReason::{EgressPolicy, IngressPolicy};
use crate::suite::Backend;
use crate::suite::bed::policy::{default_deny, join, rule, rule_for};
use crate::suite::bed::steering::{local, on_node};
use crate::suite::bed::{Plan, families, next_events, service};

const GATEWAY: u64 = 1;
const OUTSIDER: u64 = 2;

pub fn ingress_rules_judge_an_outside_client_by_the_address_that_the_pod_sees(backend: Backend) {
    let stage = Stage::new(backend, Plan::default());
    let nodes = &stage.bed.nodes;
    let admit_only = |group| {
        for (node, (pod, _)) in nodes.iter().zip(&stage.servers) {
            node.govern(
                pod,
                &[rule_for(group, Ingress, Allow), default_deny(Ingress)],
            );
        }
    };
    for family in families() {
        let (gateway, outsider) = (nodes[0].gateway(family), stage.bed.outside.address(family));
        for node in nodes {
            let groups = [(gateway, GATEWAY), (outsider, OUTSIDER)];
            node.apply(groups.map(|(ip, group)| join(Member::Addresses(ip.into()), group)));
        }
        let [here, away] = [Place::LocalPod, Place::RemotePod].map(|it| stage.end(it, family));
        let only_local = local(&[here.address], WhenEmpty::Drop);
        for (end, outside, judge, seen, other) in [
            (here, Outside::Cluster, &nodes[0], GATEWAY, OUTSIDER),
            (away, Outside::Cluster, &nodes[1], GATEWAY, OUTSIDER),
            (here, only_local, &nodes[0], OUTSIDER, GATEWAY),
        ] {
            let frontend = stage.publish(family, stage.external(&[end], outside));
            let call = |client, protocol| stage.call(client, frontend, protocol);
            admit_only(seen);
            let lasting = call(Client::Outside, Protocol::Udp);
            lasting.reaches(end);
            admit_only(other);
            lasting.ask();
            call(Client::Outside, Protocol::Tcp).ask();
            judge.assert_drops(&[(IngressPolicy, 2)]);

            // The Node's own skips its own Pods' rules, and no outside client inherits that.
            admit_only(0);
            let own = call(Client::Node, Protocol::Udp);
            if end.address == here.address {
                own.reaches(end);
                Call { mark: 0, ..own }.is_dropped(IngressPolicy);
            } else {
                own.ask();
                judge.assert_drops(&[(IngressPolicy, 1)]);
            }
            stage.assert_quiet();
        }

        let mut events = nodes[0].events();
        let logged = Rule {
            log: Some(Log::default()),
            ..rule(Ingress, Reject)
        };
        nodes[0].govern(&stage.servers[0].0, &[logged]);
        let frontend = stage.publish(family, stage.external(&[here], Outside::Cluster));
        let call = stage.call(Client::Outside, frontend, Protocol::Tcp);
        call.is_dropped(IngressPolicy);
        let reset = call.wire.receive();
        assert_eq!((reset.from(), reset.to()), (call.dialled, call.from));
        let logged = next_events(&mut *events);
        let ends = logged.iter().map(|it| it.ends);
        let ends = Vec::from_iter(ends.map(|ends| (ends.source.ip(), ends.destination)));
        assert_eq!(ends, [(gateway, here.address)]);
    }
}

pub fn a_rule_that_names_a_service_holds_at_each_of_its_frontends(backend: Backend) {
    let stage = Stage::new(backend, Plan::one_node());
    let (node, pod) = (stage.node(), &stage.client.0);
    node.serve_node_ports(true);
    for family in families() {
        let end = stage.end(Place::LocalPod, family);
        let [named, other] = [(); 2].map(|()| stage.external(&[end], Outside::Cluster));
        let address = named.external.as_ref().unwrap().cluster_ip;
        let member = |protocol| join(Member::Service(Frontend { address, protocol }), 1);
        node.apply(Protocol::ALL.map(member));
        node.publish(on_node(family, 30_080), Some(named.clone()));
        let node_port = (node.address(family), 30_080).into();
        let other = stage.publish(family, other);
        for frontend in [node_port, stage.publish(family, named)] {
            let call = |frontend, protocol| stage.call(Client::Pod, frontend, protocol);
            let allow = [rule_for(1, Egress, Allow), default_deny(Egress)];
            node.govern(pod, &allow);
            let lasting = call(frontend, Protocol::Udp);
            let seen = lasting.reaches(end);
            call(other, Protocol::Udp).is_dropped(EgressPolicy);
            // It is judged again, by either end's packet.
            node.govern(pod, &allow);
            lasting.hears(end, seen);
            lasting.reaches(end);

            node.govern(pod, &[rule_for(1, Egress, Drop)]);
            lasting.is_dropped(EgressPolicy);
            call(frontend, Protocol::Tcp).is_dropped(EgressPolicy);
            call(other, Protocol::Tcp).reaches(end);
        }
    }
    stage.assert_quiet();
}

pub fn a_client_keeps_its_endpoint_across_a_services_frontends(backend: Backend) {
    let stage = Stage::new(backend, Plan::one_node());
    let wire = &stage.servers[0].1;
    let sticky = |service| Service {
        affinity: Some(Affinity::DEFAULT),
        ..service
    };
    for family in families() {
        let endpoints = [(); 50].map(|()| stage.end(Place::LocalPod, family).address);
        let row = sticky(stage.bed.external(family, &endpoints, Outside::Cluster));
        let cluster_ip = row.external.as_ref().unwrap().cluster_ip;
        stage
            .node()
            .publish(cluster_ip, Some(sticky(service(&endpoints))));
        let [first, second] = [(); 2].map(|()| stage.publish(family, row.clone()));
        let pick = |client, frontend| stage.call(client, frontend, Protocol::Tcp).lands(wire);
        for client in Client::ALL {
            let frontends = [first, cluster_ip, second].into_iter().cycle().take(9);
            let picked = BTreeSet::from_iter(frontends.map(|frontend| pick(client, frontend)));
            assert_eq!(picked.len(), 1, "{client:?}");
        }

        // It is not held to one that is not on its list.
        let last = pick(Client::Outside, first);
        let others = Vec::from_iter(endpoints.into_iter().filter(|it| *it != last));
        let mut row = row;
        row.external.as_mut().unwrap().outside = local(&others, WhenEmpty::Drop);
        stage.node().publish(first, Some(row));
        let picked = [first, second, first].map(|frontend| pick(Client::Outside, frontend));
        assert_ne!(picked[0], last);
        assert_eq!(picked, [picked[0]; 3]);
    }
    stage.assert_quiet();
}
