//! Renewing an Egress IP's lease costs the switch nothing.

use std::time::{Duration, Instant};

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use seine_datapath::suite::bed::egress::held;
use seine_datapath::suite::bed::{Bed, Node, Plan, underlay};
use seine_model::{Kind, Tenure};

use crate::{BPFFS, EBPF};

/// They include the epoch.
fn settings(node: &Node) -> Vec<u8> {
    let map = node.run(|| MapHandle::from_pinned_path(format!("{BPFFS}/seine/v1/node_1")));
    let settings = map.unwrap().lookup(&[0; 4], MapFlags::ANY);
    settings.unwrap().unwrap()
}

#[test]
fn a_renewal_has_no_connection_reviewed() {
    let bed = Bed::with(EBPF, Plan::with_egress(1));
    let node = &bed.nodes[0];
    let hold = |mark, seconds| {
        let tenure = Tenure::Pool {
            interface: "eth0".parse().unwrap(),
            until: Some(Instant::now() + Duration::from_secs(seconds)),
        };
        node.apply(held(underlay(200), mark, &tenure));
        node.sync(&[Kind::Egress]);
        settings(node)
    };
    let first = hold(1, 600);
    assert_eq!(hold(1, 900), first);
    assert_ne!(hold(3, 900), first);
}
