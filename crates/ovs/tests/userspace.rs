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
    Difference::EndedHoldPorts,
    Difference::TracksFewIcmpMessages,
    Difference::SctpChunksUnread,
    Difference::SctpAlwaysJudged,
]);

seine_datapath::suite!(
    OVS,
    ignoring {
        segments_outside_the_window_do_not_end_a_connection: "its tracker either drops such segments or believes them",
        a_connection_whose_peer_has_vanished_does_not_last: "its tracker has no timeout for unacknowledged data",
        a_flow_that_is_shut_out_is_remembered_while_it_sends: "such a flow times out of its tracker",
        quiet_connections_survive_five_tables_of_short_ones: "its tracker evicts nothing",
        a_lasting_udp_flow_keeps_its_place_and_a_query_waits_for_its_answer: "its tracker evicts nothing",
    }
);

/// A cluster with one Node of each datapath.
mod beside_ebpf {
    use std::fs;

    use seine_datapath::suite::behaviours::{egress_capture, forwarding, policy_reference};
    use seine_datapath::suite::{Backend, log_rate};
    use seine_ebpf::{Ebpf, Options};
    use seine_host::Host;
    use seine_model::wiring::Needs;

    use super::OVS;

    const EBPF: Backend = Backend {
        start_daemons: || Box::new(()),
        open_host: || Ok(Box::new(Host::open(Needs::PLAIN)?)),
        open_datapath: |connections| {
            fs::create_dir_all("/run/bpf")?;
            Ok(Box::new(Ebpf::open(&Options {
                bpffs: "/run/bpf".into(),
                connections,
                max_services: 4096,
                max_endpoints: 32_768,
                max_policy_entries: 524_288,
                tunnel_fast_path: true,
                log_rate: log_rate(),
            })?))
        },
        differences: &[],
        slowness: 1,
        partner: None,
    };

    const BOTH_WAYS: [Backend; 2] = [
        Backend {
            partner: Some(&EBPF),
            ..OVS
        },
        Backend {
            partner: Some(&OVS),
            ..EBPF
        },
    ];

    /// Each datapath takes each Node's part, with the same seeds.
    #[test]
    fn random_policies_agree_three_ways() {
        BOTH_WAYS
            .into_iter()
            .for_each(policy_reference::verdicts_and_counts_equal_the_reference_evaluators);
    }

    #[test]
    fn the_tunnel_joins_them() {
        forwarding::pods_and_nodes_reach_each_other_through_an_ipv4_tunnel(BOTH_WAYS[0]);
        forwarding::pods_and_nodes_reach_each_other_through_an_ipv6_tunnel(BOTH_WAYS[1]);
    }

    #[test]
    fn either_holds_the_others_egress_ip() {
        BOTH_WAYS
            .into_iter()
            .for_each(egress_capture::a_pod_leaves_from_its_egress_ip_whichever_node_holds_it);
    }
}
