//! The ports from which translated connections leave.

use seine_model::{EgressMode, Masquerade};

use super::*;
use crate::egress::{EGRESS, leased};
use crate::fixture::exchange;

// The ports that the Node serves here are below the tunnel's, where no draw can meet them.

fn is_published(port: u16) -> bool {
    (61_000..=62_000).contains(&port)
}

#[test]
fn neither_masquerade_nor_egress_leaves_from_a_port_that_the_node_serves() {
    let mut bed = Bed::new();
    bed.node.row().egress = Some(EgressMode::default());
    bed.node.want_egress(EGRESS, |f| leased(1 + f, 300));
    let other = Netns::new();
    let addresses = ["10.244.1.3", "fd5e:244:1::3"];
    bed.node.want_pod(2, &addresses, other.sandbox());
    let ports = ANY.map(|any| HostPort {
        frontend: udp(any, 2080),
        port: 80,
    });
    bed.node.state.pods.get_mut(&link(2)).unwrap().host_ports = ports.into();
    bed.want_service(udp(ANY[0], 3000), 1);
    bed.want_service(udp(ANY[1], 3000), 2);
    bed.node.apply(&[RowKey::Node, RowKey::Pod(link(2))]);
    bed.node.converge();
    bed.set_host_ports(&ANY.map(|any| (udp(any, 5060), 5060)));

    for (marks, source) in [([0, 0], NODE), ([1, 2], EGRESS)] {
        bed.node.mark(marks);
        for family in FAMILIES {
            let server = bed.outsider(family);
            let seen = |port| exchange(&bed.pod.udp(POD[family], port), &server);
            // The last is the Pod's own hostPort.
            for port in [123, 700, 3001, 60_999, 62_001, 5060] {
                assert_eq!(seen(port), at(source[family], port));
            }
            for port in [61_000, 61_500, 62_000, 3000, 2080] {
                let seen = seen(port).port();
                assert!(seen != port && !is_published(seen), "{port} left as {seen}");
            }
        }
    }
}

#[test]
fn a_port_that_is_drawn_at_random_or_after_a_clash_is_not_in_the_range() {
    let mut bed = Bed::new();
    // Nearly every port, so that a draw that ignored it would show.
    let range = PortRange::new(2000, 65_000).unwrap();
    bed.node.row().local_port_range = Some(range);
    for fully_random_ports in [false, true] {
        bed.node.row().masquerade = Some(Masquerade { fully_random_ports });
        bed.node.converge();
        for family in FAMILIES {
            let server = bed.outsider(family);
            for port in [1500, 1501, 40_000, 65_100, 65_101] {
                for source in [ip(POD[family]), TURNAROUND[family]] {
                    let seen = exchange(&bind(&bed.pod, (source, port).into()), &server);
                    assert!(!range.contains(seen.port()), "{port} left as {seen}");
                }
            }
        }
    }
}

#[test]
fn a_flow_that_left_from_a_port_gives_it_up_when_the_node_comes_to_serve_it() {
    let mut bed = Bed::new();
    for family in FAMILIES {
        let (client, peer) = (bed.pod.udp(POD[family], 3000), bed.outsider(family));
        let node_port = at(NODE[family], 3000);
        assert_eq!(exchange(&client, &peer), node_port);
        let switch = bed.serve(udp(ANY[family], 3000), 1);
        exchange_at(&peer, node_port, &switch);
        assert_ne!(exchange(&client, &peer), node_port);
    }
}
