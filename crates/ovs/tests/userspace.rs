//! The behavioural suite against Open vSwitch's userspace datapath.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod common;

use seine_datapath::suite::{Backend, Difference};
use seine_ovs::DatapathType;

const DATAPATH: DatapathType = DatapathType::Netdev;

const OVS: Backend = common::backend(&[
    Difference::Reassembles,
    Difference::FewFragments,
    Difference::OneConnectionPerTuple,
    Difference::ErrorsAreTranslated,
    Difference::DeniedStayListed,
    Difference::LooseHeaders,
    Difference::NoTooBig,
    Difference::NoEviction,
    Difference::TracksFewIcmpMessages,
    Difference::SctpChunksUnread,
    Difference::SctpAlwaysJudged,
]);

seine_datapath::suite!(
    OVS,
    ignoring {
        segments_outside_the_window_do_not_end_a_connection: "its tracker either drops such segments or believes them",
        a_connection_whose_peer_has_vanished_does_not_last: "its tracker has no timeout for unacknowledged data",
        quiet_connections_survive_five_tables_of_short_ones: "its tracker evicts nothing",
        a_lasting_udp_flow_keeps_its_place_and_a_query_waits_for_its_answer: "its tracker evicts nothing",
    }
);
