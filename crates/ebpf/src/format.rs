//! Holds the types in the maps to the layout of their format, which pinned maps on Nodes have.

use std::fmt::Write;
use std::mem::offset_of;

use crate::pins::FORMAT;
use crate::skeleton::types;

/// A line for each struct: its size, then each field's offset and size.
macro_rules! describe_structs {
    ($($name:ident { $($field:ident),* })*) => {{
        let mut text = String::new();
        $(
            let types::$name { $($field),* } = types::$name::default();
            write!(text, "{} {}:", stringify!($name), size_of::<types::$name>()).unwrap();
            $(
                let (offset, size) = (offset_of!(types::$name, $field), size_of_val(&$field));
                write!(text, " {} {offset}+{size}", stringify!($field)).unwrap();
            )*
            text.push('\n');
        )*
        text
    }};
}

macro_rules! describe_enum {
    ($name:ident { $($value:ident),* }) => {
        [$(format!("{} {}\n", stringify!($value), types::$name::$value.0)),*].concat()
    };
}

#[test]
fn the_layout_changes_only_on_purpose() {
    let structs = describe_structs! {
        addr { word }
        flow { src, dst, sport, dport, link, protocol, icmp_type, icmp_code, icmp_reply }
        hop { flow, node, mac, unjudged, zero }
        side { flow, epoch, sent, acked, asked, fin, mac, seen, finished }
        connection {
            version, opened, expires, traits, established, closed, revoked, traffic, node, side, rules
        }
        node_settings {
            epoch, gateway_ifindex, tunnel_ifindex, tunnel_checksum, mtu,
            moving_connections, gateway, transport, turnaround, kube_proxy_range, kube_proxy_mask
        }
        fast_path { ifindex, kind, port, zero }
        pod { ifindex, mac, zero }
        prefix { length, addr }
        egress_settings { mode, pod_range, pod_mask }
        exit_key { length, mac, ipv6, zero }
        block { length, ipv6, addr }
        egress_ip { mark }
        frontend { addr, port, protocol, zero }
        alias_key { length, frontend }
        service {
            revision, endpoints, local_endpoints, sources, affinity_seconds, traits, cluster_ip
        }
        endpoint_key { frontend, revision, index }
        endpoint { addr, port, host_bits, zero }
        affinity_key { frontend, client }
        affinity { used_ns, endpoint, zero }
        datagram_key { src, dst, id, link }
        datagram { held, expires, bytes_seen, bytes_total, hop }
        held_fragment { ticket, next, length, bytes }
        cursors { connection, fragment }
        event { at_ns, rule, src, dst, sport, dport, length, subject, protocol, zero }
        sighting {
            at_ns, egress_rule, ingress_rule, src, dst, server, sport, dport, server_port, protocol,
            reason, refused, zero
        }
        log_budget { full_ns, lost }
        handover { client, pass, rule }
        policy_key { length, space, variant, port, bytes }
        policy_entry { before, after, revision }
        policy_state { revision }
        port_key { length, table, protocol, port, zero }
        verdict { rank, rule, index, action, log, zero }
        port_entry { tiered, later, by_source }
        rule_counts { connections, packets, bytes }
    };
    let phases = describe_enum! { slot_phase { SLOT_FREE, SLOT_BUSY, SLOT_LIVE, SLOT_PHASE_MASK } };
    let reasons = describe_enum! {
        drop_reason {
            DROP_MALFORMED, DROP_UNSUPPORTED, DROP_NOT_UNICAST, DROP_SPOOFED_SOURCE,
            DROP_UNKNOWN_TUNNEL_PEER, DROP_NO_ROUTE, DROP_NO_ENDPOINT, DROP_NO_CONNECTION,
            DROP_TABLE_FULL, DROP_NO_SOURCE_PORT, DROP_ORPHAN_FRAGMENT, DROP_INTERNAL,
            DROP_TOO_BIG, DROP_EGRESS_POLICY, DROP_INGRESS_POLICY, DROP_POLICY_MISSING,
            DROP_NO_EGRESS_OWNER, DROP_SOURCE_NOT_ALLOWED
        }
    };
    let policy = [
        describe_enum! {
            connection_trait {
                TRAIT_SERVICE, TRAIT_PICKED_UP, TRAIT_FROM_NODE, TRAIT_UNJUDGED, TRAIT_COUNTED,
                TRAIT_REPEATS_PASS, TRAIT_REPEATS_RULE
            }
        },
        describe_enum! {
            rule_place { RULE_EGRESS_PASS, RULE_EGRESS, RULE_INGRESS_PASS, RULE_INGRESS }
        },
        describe_enum! { policy_direction { POLICY_INGRESS, POLICY_EGRESS } },
        describe_enum! {
            policy_space {
                POLICY_SUBJECT, POLICY_HOST, POLICY_BLOCK, POLICY_ENDPOINT, POLICY_SERVICE,
                POLICY_PAIR
            }
        },
        describe_enum! { policy_constant { POLICY_KEY_BITS, PORT_KEY_BITS, PROFILE_OPEN } },
        describe_enum! { rule_action { RULE_DROP, RULE_REJECT, RULE_PASS, RULE_ALLOW } },
    ]
    .concat();
    let egress = [
        describe_enum! { egress_mode { EGRESS_OFF, EGRESS_STRICT, EGRESS_FALLS_BACK } },
        describe_enum! { egress_constant { EXIT_KEY_BITS, BLOCK_KEY_BITS } },
    ]
    .concat();
    let services = [
        describe_enum! {
            service_trait { SERVICE_DROPS, SERVICE_LOCAL, SERVICE_LOCAL_DROPS, SERVICE_RESTRICTED }
        },
        describe_enum! { service_constant { ALIAS_KEY_BITS } },
    ]
    .concat();
    let found = format!("format {FORMAT}\n{structs}{phases}{reasons}{policy}{egress}{services}");
    assert!(
        found == include_str!("../tests/layout.txt"),
        "see Maps in docs/ebpf.md for what may change, and then update layout.txt:\n{found}"
    );
}
