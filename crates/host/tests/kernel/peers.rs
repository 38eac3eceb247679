//! Peer rows.

use seine_model::{Kind, RowKey, Writer};

use crate::fixture::{Node, assert_has, cidr};

#[test]
fn with_a_tunnel_peers_are_routed_through_the_gateway() {
    let mut node = Node::written();
    let local = node.routes();
    let rows = [
        node.want_peer("10.244.2.0/24", "198.18.0.12"),
        node.want_peer("fd5e:244:2::/64", "198.18.0.12"),
    ];
    node.apply(&rows);
    let routes = [
        "10.244.2.0/24 via 169.254.94.1 dev seine-gw0 src 10.244.1.1",
        "fd5e:244:2::/64 via fe80::5e:1 dev seine-gw0 src fd5e:244:1::1",
    ];
    assert_has(&node.routes(), &routes);
    assert_eq!(node.converge(), []);

    node.state.peers.remove(&cidr("10.244.2.0/24"));
    node.apply(&rows);
    assert_eq!(node.elements(), ["198.18.0.12", "fd5e:244:2::/64"]);
    node.want_peer("fd5e:244:2::/64", "198.18.0.22");
    node.apply(&rows);
    assert_eq!(node.elements(), ["198.18.0.22", "fd5e:244:2::/64"]);
    node.state.peers.clear();
    node.apply(&rows);
    assert_eq!((node.elements().len(), node.routes()), (0, local));
}

#[test]
fn without_a_tunnel_only_a_neighbour_gets_a_route() {
    let mut node = Node::written();
    node.sh("ip route add 198.19.0.0/24 via 198.18.0.100");
    node.want_peer("10.244.2.0/24", "198.18.0.12");
    node.want_peer("fd5e:244:2::/64", "fd5e:18::12");
    node.want_peer("10.244.3.0/24", "198.19.0.13");
    node.want_peer("fd5e:244:3::/64", "fd5e:19::13");
    node.converge();
    node.row().tunnel = None;
    node.converge();
    let routes = node.routes();
    assert_has(&routes, &["10.244.2.0/24 via 198.18.0.12 dev eth0"]);
    assert_has(&routes, &["fd5e:244:2::/64 via fd5e:18::12 dev eth0"]);
    assert_eq!(routes.lines().count(), 4, "{routes}");

    node.sh("ip route replace 198.19.0.0/24 dev eth0");
    assert_eq!(node.converge(), [RowKey::Peer(cidr("10.244.3.0/24"))]);
    assert_has(&node.routes(), &["10.244.3.0/24 via 198.19.0.13 dev eth0"]);
}

#[test]
fn a_cidr_that_conflicts_fails_alone() {
    let mut node = Node::written();
    let first = node.want_peer("10.244.2.0/24", "198.18.0.12");
    node.apply(&[first]);
    let bad = [
        node.want_peer("10.244.1.0/24", "198.18.0.13"),
        node.want_peer("10.244.2.0/23", "198.18.0.14"),
        node.want_peer("198.18.0.0/24", "198.19.0.15"),
    ];
    let good = node.want_peer("10.244.6.0/24", "198.18.0.16");
    let failures = node.host.apply(&node.state, &[&bad[..], &[good]].concat());
    assert_eq!(failures.iter().map(|f| f.row).collect::<Vec<_>>(), bad);
    assert_has(
        &failures[1].error.to_string(),
        &["10.244.2.0/23 overlaps 10.244.2.0/24"],
    );
    assert_eq!(
        node.elements(),
        [
            "10.244.2.0/24",
            "10.244.6.0/24",
            "198.18.0.12",
            "198.18.0.16"
        ]
    );
    assert_eq!(node.resync(Kind::Peer), bad);

    node.state.peers.remove(&cidr("10.244.1.0/24"));
    node.state.peers.remove(&cidr("10.244.2.0/24"));
    node.state.peers.remove(&cidr("198.18.0.0/24"));
    node.apply(&[&bad[..], &[first]].concat());
    assert_eq!(node.converge(), []);
    assert_has(
        &node.sh("ip route"),
        &[
            "10.244.1.0/24 via",
            "10.244.2.0/23",
            "198.18.0.0/24 dev eth0",
        ],
    );
}

#[test]
fn lost_and_stray_routes_and_elements_are_put_right_and_foreign_routes_stay() {
    let mut node = Node::written();
    node.sh("ip route add 10.244.99.0/24 via 198.18.0.100");
    node.want_peer("10.244.2.0/24", "198.18.0.12");
    node.want_peer("10.244.3.0/24", "198.18.0.13");
    node.want_peer("fd5e:244:2::/64", "fd5e:18::12");
    node.converge();
    let snapshot = |node: &Node| (node.sh("ip route; ip -6 route"), node.elements());
    let before = snapshot(&node);
    for (damage, rows) in [
        ("ip route del 10.244.2.0/24", 1),
        ("ip route replace 10.244.2.0/24 via 198.18.0.100", 1),
        ("ip route replace fd5e:244:2::/64 via fd5e:18::100", 1),
        ("ip route add 10.244.8.0/24 dev eth0 proto 94", 1),
        ("ip route add 10.244.8.8 dev eth0 proto 94", 0),
        ("ip route add 10.244.2.0/24 dev eth0 proto 94 metric 5", 0),
        ("nft flush set inet seine peer_cidrs_v4", 2),
        ("nft flush set inet seine peer_nodes_v6", 1),
        (
            "nft add element inet seine peer_cidrs_v4 { 10.244.99.0/24 }",
            1,
        ),
        (
            "nft add element inet seine peer_cidrs_v4 { 10.244.4.0-10.244.4.9 }",
            0,
        ),
        (
            "nft add element inet seine peer_cidrs_v4 { 255.255.255.0/24 }",
            1,
        ),
        (
            "nft add element inet seine peer_nodes_v4 { 198.18.0.99 }",
            0,
        ),
    ] {
        node.sh(damage);
        assert_eq!(node.converge().len(), rows, "{damage}");
        assert_eq!(snapshot(&node), before, "{damage}");
    }
}

#[test]
fn a_row_is_removed_even_if_its_elements_are_gone_already() {
    let mut node = Node::written();
    let row = node.want_peer("10.244.2.0/24", "198.18.0.12");
    node.apply(&[row]);
    node.sh("nft flush set inet seine peer_cidrs_v4");
    node.state.peers.clear();
    node.apply(&[row]);
    assert_eq!(node.elements().len(), 0);
}

#[test]
fn a_new_host_prunes_the_peers_that_left_among_thousands() {
    let mut node = Node::written();
    for n in 16..2064 {
        let range = format!("10.244.{}.{}/28", 2 + n / 16, n % 16 * 16);
        node.want_peer(&range, &format!("198.19.{}.{}", n / 256, n % 256));
    }
    assert_eq!(node.converge().len(), 2048);

    node.restart();
    let mut keep = false;
    node.state.peers.retain(|_, _| {
        keep = !keep;
        keep
    });
    assert_eq!(node.converge().len(), 1 + 1024);
    assert_eq!(node.elements().len(), 2 * 1024);
    assert_eq!(node.routes().lines().count(), 2 + 1024);
}
