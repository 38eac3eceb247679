//! The behaviour that every datapath has, as tests against the real kernel.
//!
//! A backend runs them with `seine_datapath::suite!(BACKEND)`, and builds tests of its own on
//! [`bed`]. They need root, `ip` and `nft`, and touch only namespaces of their own.
//! `SEINE_TEST_TUNNEL=geneve` runs them with Geneve instead of VXLAN.

#![allow(clippy::unwrap_used, reason = "these are tests")]

pub mod bed;

mod forwarding;
mod sctp;
mod services;

use seine_model::{WriteError, Writer};

use crate::{ConnectionLimits, Datapath};

/// How an agent starts. Both run in the Node's namespaces, again after each restart.
///
/// What should outlive an agent belongs under `/run`, which each Node has to itself.
#[derive(Clone, Copy)]
pub struct Backend {
    pub open_host: fn() -> Result<Box<dyn Writer + Send>, WriteError>,
    pub open_datapath: fn(ConnectionLimits) -> Result<Box<dyn Datapath>, WriteError>,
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
        #[macro_export]
        macro_rules! suite {
            ($d backend:ident) => {
                $(mod $topic {
                    $(#[test]
                    $(#[$attribute])*
                    fn $name() {
                        ::seine_datapath::suite::behaviours::$topic::$name(super::$d backend);
                    })*
                })*
            };
        }
    };
}

behaviours! {
    $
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
    sctp {
        the_crc_is_right_after_translation_for_every_length,
        an_association_keeps_a_removed_endpoint_until_it_ends,
        an_empty_service_aborts_the_association,
        #[ignore = "needs a kernel with SCTP sockets"]
        the_kernels_sockets_work_through_a_service,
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
}
