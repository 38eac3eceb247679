//! The behavioural suite against Open vSwitch's kernel module. `make test-kernel` runs it.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod common;

use seine_datapath::suite::bed::{Bed, Node, Plan, eventually};
use seine_datapath::suite::{Backend, Difference};
use seine_model::{EgressMode, Family, Kind};
use seine_ovs::DatapathType;

use crate::common::switch::{is_waiting, kill_switch};

const DATAPATH: DatapathType = DatapathType::System;

const OVS: Backend = common::backend(&[
    Difference::Reassembles,
    Difference::OneConnectionPerTuple,
    Difference::ErrorsAreTranslated,
    Difference::DeniedStayListed,
    Difference::LooseHeaders,
    Difference::NoTooBig,
    Difference::NoEviction,
    Difference::TracksFewIcmpMessages,
    Difference::SctpChunksUnread,
    Difference::DropsStraySegments,
    Difference::LateAffinity,
]);

seine_datapath::suite!(
    OVS,
    ignoring {
        segments_outside_the_window_do_not_end_a_connection: "the module turns the tracker's window check off",
        quiet_connections_survive_five_tables_of_short_ones: "the table is the Node's own",
        a_lasting_udp_flow_keeps_its_place_and_a_query_waits_for_its_answer: "the table is the Node's own",
        a_full_table_refuses_and_counts_until_there_is_room: "the table is the Node's own",
        a_flow_that_is_shut_out_is_remembered_while_it_sends: "such a flow times out of its tracker",
    }
);

#[test]
fn cached_flows_carry_a_connection_while_a_new_switch_waits() {
    let bed = Bed::with(OVS, Plan::one_node());
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let server = pods[0].serve(Family::V4);
    let stream = client.connect(bed.expose(&[server.address]), &server);
    // A few, so that each kind of segment has its cached flow.
    (0..5).for_each(|_| stream.talk());
    kill_switch(node);
    stream.talk();
    assert!(is_waiting(node));
    node.sync(&[Kind::Peer]);
    stream.talk();
}

#[test]
fn what_a_dual_stack_peer_sends_gets_cached_flows() {
    let egress = Some(EgressMode {
        fallback_to_node: false,
        fully_random_ports: false,
    });
    let bed = Bed::with(
        OVS,
        Plan {
            egress,
            ..Plan::default()
        },
    );
    let (client, pods) = bed.pods();
    for family in Family::ALL {
        let server = pods[1].serve(family);
        let stream = client.connect(bed.expose(&[server.address]), &server);
        let upcalls = |node: &Node| {
            let text = node
                .run(|| common::run_dir().call("dpctl/show", &[]))
                .unwrap();
            let mut counts = text
                .split_whitespace()
                .filter_map(|it| it.strip_prefix("missed:"));
            counts.next().unwrap().to_owned()
        };
        eventually("the kernels carry it by themselves", || {
            let before = Vec::from_iter(bed.nodes.iter().map(upcalls));
            stream.talk();
            bed.nodes.iter().map(upcalls).eq(before)
        });
    }
}
