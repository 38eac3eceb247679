//! Policy that does not fit isolates its own Pods, and no others, until it does.

use seine_datapath::suite::Backend;
use seine_datapath::suite::bed::policy::{default_deny, port, rule};
use seine_datapath::suite::bed::{Bed, Node, Plan, Pod, Server, families};
use seine_datapath::{DropReason, Table};
use seine_model::policy::Action::{Allow, Drop};
use seine_model::policy::Direction::Ingress;
use seine_model::policy::Rule;
use seine_model::{Exit, Family, RowKey};

use crate::capacity::failures;
use crate::{EBPF, open};

const ENTRIES: u32 = 200;
const SMALL: Backend = Backend {
    open_datapath: |connections| open(connections, 4096, 32768, ENTRIES),
    ..EBPF
};

fn on_port(number: u16, rule: Rule) -> Rule {
    Rule {
        traffic: port(number),
        ..rule
    }
}

/// Only the Pod's subject fails, with the key that would help.
#[track_caller]
fn overflow(node: &Node, pod: &Pod, rules: &[Rule]) {
    let failed = failures(node.try_apply(pod.governed_by(rules)));
    assert_eq!(failed.len(), 1, "{failed:?}");
    assert_eq!(failed[0].0, RowKey::Subject(pod.link));
    assert!(failed[0].1.contains("ebpf.maxPolicyEntries is 200"));
    assert!(node.counters().tables[&Table::Policy].entries <= ENTRIES);
}

#[test]
fn rules_that_do_not_fit_lose_no_denial_and_shrinking_or_more_room_recovers() {
    let bed = Bed::with(SMALL, Plan::one_node());
    let node = &bed.nodes[0];
    let [client, crowded, modest] = [(); 3].map(|()| node.pod());
    let servers = |pod: &Pod| {
        let at = |family, port| pod.serve_at((pod.address(family), port).into());
        Vec::from_iter(families().map(|family| [at(family, 80), at(family, 81)]))
    };
    let (crowded_servers, modest_servers) = (servers(&crowded), servers(&modest));
    let few = [on_port(80, rule(Ingress, Allow)), default_deny(Ingress)];
    let denials = (0..300).map(|index| on_port(81 + 2 * index, rule(Ingress, Drop)));
    let many = Vec::from_iter(denials);
    let assert_enforced = |servers: &[[Server; 2]]| {
        for [allowed, denied] in servers {
            client.reach(allowed.address, allowed);
            client.udp(denied.address).send(b"denied").unwrap();
            node.assert_drops(&[(DropReason::IngressPolicy, 1)]);
            denied.assert_untouched();
        }
    };
    node.govern(&modest, &few);
    node.govern(&crowded, &few);
    let open = client.connect(crowded_servers[0][0].address, &crowded_servers[0][0]);

    overflow(node, &crowded, &many);
    assert_enforced(&modest_servers);
    open.talk();
    for server in crowded_servers.iter().flatten() {
        client.udp(server.address).send(b"isolated").unwrap();
        node.assert_drops(&[(DropReason::PolicyMissing, 1)]);
        node.reach(server.address, server);
    }

    node.govern(&crowded, &many[..5]);
    assert_enforced(&crowded_servers);

    overflow(node, &crowded, &many);
    node.restart(EBPF, Plan::default().limits);
    assert_enforced(&crowded_servers);
    assert_enforced(&modest_servers);
    assert!(node.counters().tables[&Table::Policy].entries > ENTRIES);
}

#[test]
fn a_pod_whose_ingress_rules_do_not_fit_still_loses_its_exit() {
    let bed = Bed::with(SMALL, Plan::with_egress(1));
    let (node, closed) = (&bed.nodes[0], Family::ALL.map(Exit::Closed));
    let pod = node.pod();
    node.set_exits(&pod, closed);
    let server = bed.outside.serve(Family::V4);
    pod.udp(server.address).send(b"captured").unwrap();
    node.assert_drops(&[(DropReason::NoEgressOwner, 1)]);

    let denials = (0..300).map(|index| on_port(81 + 2 * index, rule(Ingress, Drop)));
    // These rows have no exit.
    overflow(node, &pod, &Vec::from_iter(denials));
    let seen = server.echo(&pod.udp(server.address), b"free");
    assert_eq!(seen.ip(), node.address(Family::V4));
}
