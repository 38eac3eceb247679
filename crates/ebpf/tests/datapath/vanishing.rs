//! A Pod's entry can go between the lookup that routes a packet and the one that judges it.

use std::net::IpAddr;

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use seine_datapath::suite::bed::packet::Packet;
use seine_datapath::suite::bed::policy::default_deny;
use seine_datapath::suite::bed::{Bed, Plan, repeat_during};
use seine_model::Family;
use seine_model::policy::Direction::{Egress, Ingress};

use crate::{BPFFS, EBPF};

#[test]
fn a_pod_that_is_being_removed_keeps_its_policy() {
    let bed = Bed::with(EBPF, Plan::one_node());
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let (near, far) = (client.take_over(), pods[0].take_over());
    let _deaf = node.take_over_gateway();
    let entries = node.run(|| MapHandle::from_pinned_path(format!("{BPFFS}/seine/v1/pods_8192")));
    let entries = entries.unwrap();

    for (subject, direction) in [(&client, Egress), (&pods[0], Ingress)] {
        node.govern(subject, &[default_deny(direction)]);
        let IpAddr::V6(address) = subject.address(Family::V6) else {
            unreachable!();
        };
        let key = address.octets();
        let entry = entries.lookup(&key, MapFlags::ANY).unwrap().unwrap();
        let (mut from, to) = (client.unused(Family::V6), pods[0].unused(Family::V6));
        let mut ports = (1024..=u16::MAX).cycle();
        let round = || {
            from.set_port(ports.next().unwrap());
            near.send(&Packet::udp(from, to, b"denied"));
        };
        // A row's removal takes the link with it, and so could be tried but once.
        repeat_during(round, || {
            for _ in 0..200_000 {
                entries.delete(&key).unwrap();
                entries.update(&key, &entry, MapFlags::ANY).unwrap();
            }
        });
        assert_eq!(far.drain().len(), 0, "{direction:?}");
        node.govern(subject, &[]);
    }
}
