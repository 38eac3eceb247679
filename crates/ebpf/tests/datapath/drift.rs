//! Programs that something else has detached are noticed and attached again.

use std::fmt::Display;
use std::process::Command;

use seine_datapath::ConnectionState;
use seine_datapath::suite::bed::{Bed, Node, Plan, cases, eventually, limits};
use seine_model::wiring::{GATEWAY_PORT, TUNNEL};
use seine_model::{Family, Kind, Outcome, RowKey};

use crate::EBPF;
use crate::capacity::{failures, pins};

fn tc(node: &Node, arguments: &str) {
    let status = node.run(|| Command::new("tc").args(arguments.split(' ')).status());
    assert!(status.unwrap().success(), "tc {arguments}");
}

/// Puts a filter of another kind in the place of Seine's, which then cannot replace it.
fn occupy(node: &Node, link: impl Display) {
    tc(node, &format!("filter delete dev {link} ingress"));
    tc(
        node,
        &format!("filter add dev {link} ingress prio 1 protocol ip u32 match u8 0 0"),
    );
}

#[test]
fn a_pod_link_that_takes_no_program_fails_alone() {
    let bed = Bed::new(EBPF);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let link = pods[0].link;
    occupy(node, link);

    node.open(EBPF, Plan::default().limits, &node.stop())
        .unwrap();
    let failed = node
        .try_sync(&Kind::ALL)
        .into_iter()
        .filter_map(|outcome| match outcome {
            Outcome::Failed { failure, .. } => Some(failure.row),
            _ => None,
        });
    assert_eq!(Vec::from_iter(failed), [RowKey::Pod(link)]);
    let server = pods[1].serve(Family::V4);
    client.reach(server.address, &server);
}

#[test]
fn a_gateway_that_takes_no_program_keeps_no_other_link_on_the_old_table() {
    let bed = Bed::new(EBPF);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let server = pods[1].serve(Family::V4);
    let dialled = bed.expose(&[server.address]);
    let (before, count) = (client.connect(dialled, &server), pins(node).len());
    let ending = client.connect(dialled, &server);
    occupy(node, GATEWAY_PORT);

    node.open(EBPF, limits(512), &node.stop()).unwrap();
    let failed = failures(node.try_sync(&[Kind::Node]));
    assert!(
        matches!(&failed[..], [(RowKey::Node, why)] if why.contains(GATEWAY_PORT)),
        "{failed:?}"
    );
    before.talk();
    let during = client.connect(dialled, &server);
    during.talk();
    ending.abort();

    tc(node, &format!("filter delete dev {GATEWAY_PORT} ingress"));
    eventually("the row is tried again", || {
        node.sync(&Kind::ALL).contains(&RowKey::Node)
    });
    before.talk();
    during.talk();
    // The old table still has it as open, for an hour.
    let mut ended = node.connections();
    ended.retain(|it| it.state == ConnectionState::Closed);
    assert!(
        matches!(&ended[..], [it] if it.expires_in.as_secs() < 60),
        "{ended:?}"
    );
    node.reach(server.address, &server);
    assert_eq!(pins(node).len(), count);
}

#[test]
fn a_resync_attaches_a_program_that_was_removed() {
    let bed = Bed::new(EBPF);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    for (link, row) in [
        (GATEWAY_PORT.to_owned(), RowKey::Node),
        (TUNNEL.to_owned(), RowKey::Node),
        (client.link.to_string(), RowKey::Pod(client.link)),
    ] {
        tc(node, &format!("qdisc delete dev {link} clsact"));
        assert_eq!(node.sync(&Kind::ALL), [row]);
        for (family, pod) in cases(&pods) {
            let server = pod.serve(family);
            client.reach(server.address, &server);
            node.reach(server.address, &server);
        }
    }
}
