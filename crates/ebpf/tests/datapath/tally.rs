//! A connection counts its traffic in one word, which must not overflow while no agent sweeps.

use std::ops::Range;

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use seine_datapath::RuleCounts;
use seine_datapath::suite::bed::policy::rule;
use seine_datapath::suite::bed::{Bed, Node, Plan};
use seine_model::Family;
use seine_model::policy::{Action, Direction};

use crate::{BPFFS, EBPF};

/// Where `layout.txt` has a connection's `traffic`.
const TRAFFIC: Range<usize> = 16..24;
const BYTE_BITS: u32 = 40;

/// Stands in for hours of traffic on the Node's first connection.
fn set_traffic(node: &Node, packets: u64, bytes: u64) {
    let capacity = Plan::default().limits.capacity;
    let path = format!("{BPFFS}/seine/v1/connections_{capacity}");
    let map = node.run(|| MapHandle::from_pinned_path(path)).unwrap();
    let mut slot = map.lookup(&[0; 4], MapFlags::ANY).unwrap().unwrap();
    slot[TRAFFIC].copy_from_slice(&(packets << BYTE_BITS | bytes).to_ne_bytes());
    map.update(&[0; 4], &slot, MapFlags::ANY).unwrap();
}

#[test]
fn traffic_goes_to_its_rule_once_packets_or_bytes_are_half_full() {
    let bed = Bed::with(EBPF, Plan::one_node());
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let allow = [rule(Direction::Ingress, Action::Allow)];
    node.govern(&pods[0], &allow);
    let server = pods[0].serve(Family::V4);
    let socket = client.udp(server.address);
    // 32 bytes with its headers.
    let send = || {
        socket.send(b"four").unwrap();
        server.receives(b"four");
    };
    send();

    let mut expected = RuleCounts {
        connections: 1,
        ..RuleCounts::default()
    };
    for (packets, bytes) in [(1 << 23, 1000), (1000, 1 << (BYTE_BITS - 1))] {
        set_traffic(node, packets, bytes);
        send();
        expected.packets += packets + 1;
        expected.bytes += bytes + 32;
        assert_eq!(node.counters().rules[&allow[0].id], expected);
    }
}
