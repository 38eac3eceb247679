//! The behavioural suite against Open vSwitch's kernel module. `make test-kernel` runs it.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod common;

use seine_datapath::suite::{Backend, Difference};
use seine_ovs::DatapathType;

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
]);

seine_datapath::suite!(
    OVS,
    ignoring {
        segments_outside_the_window_do_not_end_a_connection: "the module turns the tracker's window check off",
        quiet_connections_survive_five_tables_of_short_ones: "the table is the Node's own",
        a_lasting_udp_flow_keeps_its_place_and_a_query_waits_for_its_answer: "the table is the Node's own",
        a_full_table_refuses_and_counts_until_there_is_room: "the table is the Node's own",
    }
);
