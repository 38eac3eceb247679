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
fn the_layout_changes_only_with_a_new_format() {
    let structs = describe_structs! {
        addr { word }
        flow { src, dst, sport, dport, link, protocol, zero }
        hop { flow, node, mac, zero }
        side { flow, epoch, sent, acked, asked, fin, mac, seen, finished }
        connection { version, opened, expires, service, established, closed, picked_up, node, side }
        node_settings {
            epoch, gateway_ifindex, tunnel_ifindex, tunnel_checksum, mtu,
            moving_connections, gateway, transport
        }
        pod { ifindex, mac, zero }
        prefix { length, addr }
        frontend { addr, port, protocol, zero }
        service { revision, count, affinity_seconds, drop_when_empty }
        endpoint_key { frontend, revision, index }
        endpoint { addr, port, zero }
        affinity_key { frontend, client }
        affinity { used_ns, endpoint, zero }
        datagram_key { src, dst, id, link }
        datagram { held, expires, bytes_seen, bytes_total, hop }
        held_fragment { ticket, next, length, bytes }
        cursors { connection, fragment }
    };
    let phases = describe_enum! { slot_phase { SLOT_FREE, SLOT_BUSY, SLOT_LIVE, SLOT_PHASE_MASK } };
    let reasons = describe_enum! {
        drop_reason {
            DROP_MALFORMED, DROP_UNSUPPORTED, DROP_NOT_UNICAST, DROP_SPOOFED_SOURCE,
            DROP_UNKNOWN_TUNNEL_PEER, DROP_NO_ROUTE, DROP_NO_ENDPOINT, DROP_NO_CONNECTION,
            DROP_TABLE_FULL, DROP_NO_SOURCE_PORT, DROP_ORPHAN_FRAGMENT, DROP_INTERNAL,
            DROP_TOO_BIG
        }
    };
    let found = format!("format {FORMAT}\n{structs}{phases}{reasons}");
    assert!(
        found == include_str!("../tests/layout.txt"),
        "a changed layout needs a new FORMAT, a migration and a new layout.txt:\n{found}"
    );
}
