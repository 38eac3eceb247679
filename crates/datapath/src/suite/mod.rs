//! The behaviour that every datapath has, as tests against the real kernel.
//!
//! A backend runs them with `seine_datapath::suite!(BACKEND)`, and builds tests of its own on
//! [`bed`]. They need root, `ip`, `nft` and `ethtool`, and touch only namespaces of their own.
//! `SEINE_TEST_TUNNEL=geneve` runs them with Geneve instead of VXLAN.

#![allow(clippy::unwrap_used, reason = "these are tests")]

pub mod bed;

mod affinity;
mod checksums;
mod clashes;
mod difference;
mod egress;
mod forwarding;
mod fragments;
mod headers;
mod icmp_errors;
mod lifetimes;
mod neighbours;
mod policy;
mod pressure;
mod restart;
mod sctp;
mod service_changes;
mod services;
mod sources;
mod steering;
mod tunnels;
mod watching;

use std::any::Any;

use seine_model::{WriteError, Writer};

pub use self::difference::Difference;
use self::egress::{capture as egress_capture, changes as egress_changes, holder as egress_holder};
use self::policy::{
    changes as policy_changes, counters as policy_counters, gateway as policy_gateway,
    icmp as policy_icmp, order as policy_order, reference as policy_reference,
    reject as policy_reject,
};
use self::steering::{
    changes as steering_changes, node_ports as steering_node_ports, paths as steering_paths,
    policy as steering_policy, sockets as steering_sockets, sources as steering_sources,
};
use crate::{ConnectionLimits, Datapath};

/// The events a second that a backend under test lets through. A test has to exceed it.
pub fn log_rate() -> u32 {
    100 / bed::slowdown().min(10)
}

/// What a backend runs on a Node beside the agent. Dropping it must end that.
pub type Daemons = Box<dyn Any + Send>;

/// How a Node starts. Each function runs in its namespaces, on a thread that ends afterwards.
///
/// What should outlive an agent belongs under `/run`, which each Node has to itself.
#[derive(Clone, Copy)]
pub struct Backend {
    /// Once, before the first agent. The others run again after each restart.
    pub start_daemons: fn() -> Daemons,
    pub open_host: fn() -> Result<Box<dyn Writer + Send>, WriteError>,
    pub open_datapath: fn(ConnectionLimits) -> Result<Box<dyn Datapath>, WriteError>,
    pub differences: &'static [Difference],
    /// Divides repetitions, for a backend whose writes and new connections take longer. At least 1.
    pub slowness: usize,
    /// What every second Node runs instead, for a cluster of two datapaths.
    pub partner: Option<&'static Backend>,
}

impl Backend {
    /// How often to repeat what only gains from repetition: `full`, or less where that is slow.
    pub fn times(&self, full: usize) -> usize {
        const FEWEST: usize = 10;
        let slowness = self.slowness.max(self.second().slowness);
        (full / slowness / bed::slowdown() as usize).max(full.min(FEWEST))
    }

    pub fn has(&self, difference: Difference) -> bool {
        self.differences.contains(&difference) || self.second().differences.contains(&difference)
    }

    fn second(&self) -> Self {
        *self.partner.unwrap_or(self)
    }
}

/// The topics are private, so a behaviour that is missing from the list is reported as dead code.
/// The first token is a `$`, for the inner macro.
macro_rules! behaviours {
    ($d:tt $($topic:ident { $($(#[$attribute:meta])* $name:ident,)* })*) => {
        #[doc(hidden)]
        pub mod behaviours {
            $(pub mod $topic {
                pub use crate::suite::$topic::{$($name),*};
            })*
        }

        /// Expands to a module of tests for each topic, given the name of a constant [`Backend`].
        ///
        /// After it may come `ignoring { test_name: "reason", }`.
        #[macro_export]
        macro_rules! suite {
            ($d backend:ident $d(, ignoring { $d($d ignored:ident: $d reason:literal,)* })?) => {
                // A name that no test has is reported as an unused rule.
                #[deny(unused_macro_rules)]
                macro_rules! behaviour {
                    $d($d(($d ignored, $d test:item) => { #[ignore = $d reason] $d test };)*)?
                    ($d other:ident, $d test:item) => { $d test };
                }

                $(mod $topic {
                    $(behaviour!($name,
                        #[test]
                        $(#[$attribute])*
                        fn $name() {
                            ::seine_datapath::suite::behaviours::$topic::$name(super::$d backend);
                        }
                    );)*
                })*
            };
        }
    };
}

behaviours! {
    $
    affinity {
        a_client_keeps_its_endpoint_while_the_service_has_it,
        each_client_gets_an_endpoint_of_its_own,
        the_timeout_runs_from_the_clients_last_new_connection,
    }
    checksums {
        the_kernels_packets_stay_right_with_offload_off,
        udp_never_gains_or_loses_its_checksum,
        the_switchs_own_refusals_are_right_to_the_byte,
    }
    clashes {
        one_source_port_reaches_one_backend_by_every_way,
        a_source_port_is_used_again_after_an_orderly_close,
        a_hairpin_does_not_disturb_the_nodes_own_connection,
        a_connection_that_the_node_translated_returns_by_the_gateway,
        a_client_outside_keeps_its_address_and_gets_its_replies,
    }
    egress_capture {
        a_pod_leaves_from_its_egress_ip_whichever_node_holds_it,
        nothing_is_captured_but_what_a_pod_opens_to_the_outside,
        a_pod_with_no_usable_exit_is_dropped_or_falls_back,
        policy_judges_a_captured_connection_first_and_once,
    }
    egress_changes {
        datagrams_follow_their_pods_exit_with_the_next_one,
        only_tcp_that_was_opened_with_no_egress_keeps_its_way,
        no_step_of_a_change_lets_a_packet_leave_from_another_address,
        egress_outlives_the_agent_and_the_next_adopts_or_prunes_it,
    }
    egress_holder {
        a_holder_relays_only_from_a_nodes_own_pods_to_the_outside,
        every_packet_has_the_mark_that_its_address_has_now,
        tcp_survives_each_move_of_its_egress_ip,
        a_flow_that_the_holders_switch_forgot_keeps_its_address_and_port,
        a_late_reply_opens_no_way_round_the_pods_exit,
        both_ends_find_the_mtu_of_the_path_through_an_egress_ip,
    }
    forwarding {
        pods_and_nodes_reach_each_other_through_an_ipv4_tunnel,
        pods_and_nodes_reach_each_other_through_an_ipv6_tunnel,
        pods_and_nodes_reach_each_other_without_a_tunnel,
        pods_and_nodes_reach_each_other_without_masquerade,
        a_pod_reaches_outside_under_its_nodes_address,
        a_pod_answers_a_nodes_own_address_the_way_it_was_asked,
        a_protocol_without_ports_passes_both_ways,
        packets_of_the_pods_mtu_pass_whole_on_any_underlay,
        connections_follow_a_node_to_its_new_address,
        a_removed_node_is_neither_heard_nor_sent_to,
        pods_stay_connected_when_the_tunnel_goes_or_is_made_anew,
        an_address_that_no_pod_has_is_dropped_and_counted,
        a_pod_that_takes_over_an_address_inherits_no_connection,
    }
    fragments {
        datagrams_of_every_size_near_the_mtu_and_far_above_return_whole,
        fragments_may_come_in_any_order_and_use_one_id_again,
        interleaved_datagrams_each_reach_their_own_endpoint,
        no_fragment_passes_unless_the_first_one_does,
        orphans_are_counted_and_do_not_keep_other_fragments_out,
    }
    headers {
        a_packet_cut_short_anywhere_is_dropped_and_counted,
        headers_that_cannot_be_trusted_are_dropped_and_counted,
        options_extension_headers_and_frame_padding_pass_through_a_service,
        a_socket_with_options_is_served_and_refused_like_any_other,
        random_damage_never_stops_the_switch,
        no_damaged_or_disguised_packet_gets_past_policy,
    }
    icmp_errors {
        a_closed_port_refuses_by_every_way,
        each_end_gets_errors_in_the_terms_that_it_knows,
        an_error_about_no_connection_is_dropped,
        transfers_find_the_mtu_of_a_narrow_link_on_the_way,
        a_pod_that_started_before_the_mtu_fell_is_told_of_it,
    }
    lifetimes {
        segments_outside_the_window_do_not_end_a_connection,
        a_connection_whose_peer_has_vanished_does_not_last,
        segments_that_the_switch_never_saw_do_not_keep_a_connection_from_ending,
        a_half_closed_connection_stays_established,
        connections_that_end_in_any_way_leave_the_table_soon,
        an_idle_connection_times_out_and_then_never_hangs,
        the_connections_of_a_removed_pod_leave_the_table,
    }
    neighbours {
        the_gateway_and_other_pods_have_the_gateways_hardware_address,
        nobody_answers_for_a_vacant_address_or_the_pods_own,
        a_pod_cannot_poison_anothers_neighbour_cache,
        redirects_router_advertisements_and_multicast_go_nowhere,
    }
    policy_changes {
        a_pod_that_is_being_removed_gets_nothing_past_its_rules,
        an_answered_connection_stays_but_carries_no_new_one,
        an_unanswered_connection_ends_whichever_end_sends_next,
        a_flow_that_is_now_denied_ends_and_its_server_cannot_reopen_it,
        pings_and_other_protocols_are_judged_again_too,
        a_denied_pod_gains_nothing_from_the_address_and_ports_of_an_allowed_one,
        no_packet_is_judged_by_half_of_an_update,
        policy_holds_over_restarts_and_while_it_is_not_in_sync,
    }
    policy_counters {
        each_rule_counts_exactly_what_it_decides,
        counts_outlive_their_connections_and_the_agent,
        a_logged_rule_reports_each_connection_or_attempt_once,
        the_log_limit_loses_events_and_no_connection,
    }
    watching {
        a_watcher_sees_each_new_connection_and_denial_with_its_rule,
        a_watcher_sees_why_else_a_packet_is_dropped,
        nothing_is_seen_once_nobody_watches_or_the_agent_is_new,
    }
    policy_gateway {
        a_node_reaches_its_own_pods_whatever_their_policy,
        what_a_node_forwards_is_judged_even_under_the_gateways_address,
        egress_rules_see_the_endpoint_that_kube_proxy_chose,
        a_denied_cluster_ip_leads_nowhere_but_to_a_second_judgement,
    }
    policy_icmp {
        a_request_opens_the_way_for_its_own_reply_alone,
        no_other_message_opens_a_way_back,
        the_other_familys_icmp_is_not_icmp,
        an_error_does_not_follow_a_flow_that_is_now_denied,
        a_closed_port_refuses_under_default_deny,
        transfers_find_a_narrow_links_mtu_under_default_deny,
    }
    policy_order {
        only_what_is_allowed_passes_and_a_denial_takes_no_slot,
        a_link_with_no_subject_or_an_isolated_one_passes_nothing,
        a_hairpin_meets_egress_rules_alone,
        affinity_holds_no_client_to_an_endpoint_that_it_may_not_use,
        no_fragment_of_a_denied_datagram_arrives,
    }
    policy_reference {
        verdicts_and_counts_equal_the_reference_evaluators,
    }
    policy_reject {
        each_attempt_gets_one_answer_though_both_directions_reject,
        resets_errors_and_later_fragments_get_no_answer,
        sockets_are_refused_at_once_by_every_way,
    }
    pressure {
        quiet_connections_survive_five_tables_of_short_ones,
        a_lasting_udp_flow_keeps_its_place_and_a_query_waits_for_its_answer,
        a_full_table_refuses_and_counts_until_there_is_room,
    }
    restart {
        restarts_under_traffic_lose_nothing,
        writing_rows_that_are_right_already_loses_nothing,
        the_switch_works_with_no_agent_and_keeps_its_counters_and_affinities,
        a_kind_is_left_alone_until_it_is_in_sync_and_then_pruned,
        a_resync_finds_just_the_rows_that_differ_among_thousands,
    }
    sctp {
        the_crc_is_right_after_translation_for_every_length,
        an_association_keeps_a_removed_endpoint_until_it_ends,
        an_empty_service_aborts_the_association,
        #[ignore = "needs a kernel with SCTP sockets; `make test-kernel` runs it"]
        the_kernels_sockets_work_through_a_service,
    }
    service_changes {
        tcp_keeps_its_endpoint_whatever_becomes_of_the_service,
        a_retransmitted_syn_leaves_only_a_removed_endpoint,
        udp_moves_off_a_removed_endpoint_with_its_next_datagram,
        a_sender_that_started_before_the_service_finds_it,
        a_connect_that_started_before_the_service_completes,
        no_connection_fails_while_endpoints_are_replaced_as_fast_as_can_be,
    }
    services {
        a_cluster_ip_leads_to_its_endpoint_and_keeps_the_clients_address,
        connections_are_spread_evenly,
        thousands_of_endpoints_are_all_used_and_flows_stay_on_theirs,
        a_pod_reaches_itself_through_its_service,
        an_endpoint_may_be_a_node_or_outside_the_cluster,
        an_empty_service_refuses_at_once,
        an_empty_service_that_drops_says_nothing,
        each_protocol_of_a_port_has_its_own_endpoint,
    }
    sources {
        a_pod_cannot_send_under_any_other_address,
        a_pod_cannot_send_errors_about_anothers_connection,
        an_ipv4_address_inside_an_ipv6_header_is_dropped,
        only_a_node_may_use_the_tunnel_and_only_to_reach_pods,
    }
    steering_changes {
        udp_follows_endpoints_and_traffic_policy_and_tcp_stays,
        an_alias_changes_or_moves_without_a_gap,
        steering_outlives_the_agent_and_the_next_writes_just_what_differs,
    }
    steering_node_ports {
        a_pod_finds_node_ports_at_the_nodes_chosen_addresses_alone,
    }
    steering_paths {
        each_client_reaches_each_endpoint_under_the_right_source,
        without_a_tunnel_a_remote_endpoint_is_behind_the_gateway,
        an_alias_counts_on_the_gateway_alone_and_nothing_else_does,
        clients_with_one_source_port_each_get_their_own_replies,
        a_client_that_comes_by_gateway_and_by_tunnel_has_two_connections,
        each_list_refuses_or_drops_by_itself_when_it_is_empty,
        errors_and_fragments_follow_a_steered_flow_both_ways,
    }
    steering_policy {
        ingress_rules_judge_an_outside_client_by_the_address_that_the_pod_sees,
        a_rule_that_names_a_service_holds_at_each_of_its_frontends,
        a_client_keeps_its_endpoint_across_a_services_frontends,
    }
    steering_sockets {
        the_node_and_outside_clients_reach_every_kind_of_endpoint,
        no_connection_fails_over_restarts_and_changes_of_traffic_policy,
    }
    steering_sources {
        a_client_is_served_just_if_a_range_holds_it,
        a_flow_that_is_no_longer_admitted_stops_both_ways_and_a_stream_stays,
        a_flow_that_is_shut_out_is_remembered_while_it_sends,
        ranges_and_endpoints_change_in_one_step,
    }
    tunnels {
        vxlan_has_its_standard_port_and_header,
        #[ignore = "needs a kernel with Geneve; `make test-kernel` runs it"]
        geneve_has_its_standard_port_and_no_options,
    }
}
