//! What the monitor reports, and what it does not.

use std::sync::mpsc;
use std::thread;

use seine_host::{Drift, Monitor};
use seine_model::Kind;

use crate::fixture::{Netns, Node, PATIENCE, POD};

/// Takes one report at a time, so that a test decides what happens between two of them.
struct Reports(Option<Monitor>);

impl Reports {
    fn open(node: &Node) -> Self {
        Self(Some(node.netns.run(Monitor::open).unwrap()))
    }

    #[track_caller]
    fn next(&mut self) -> Drift {
        let mut monitor = self.0.take().unwrap();
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || sender.send((monitor.wait().unwrap(), monitor)).ok());
        let (drift, monitor) = receiver.recv_timeout(PATIENCE).expect("no report");
        self.0 = Some(monitor);
        drift
    }
}

fn node() -> Node {
    let mut node = Node::new();
    node.want_peer("10.244.2.0/24", "198.18.0.12");
    node.converge();
    node
}

#[test]
fn changes_to_routes_links_and_addresses_are_reported() {
    let mut node = node();
    for (change, transport) in [
        ("ip route del 10.244.2.0/24", false),
        ("ip route replace 10.244.2.0/24 via 198.18.0.100", false),
        ("ip link set eth0 mtu 1400", true),
        ("ip addr add 198.18.0.21/24 dev eth0", true),
        ("ip link del seine-gw0", true),
    ] {
        let mut reports = Reports::open(&node);
        node.sh(change);
        let kinds = vec![Kind::Node, Kind::Peer];
        assert_eq!(reports.next(), Drift { kinds, transport }, "{change}");
        node.converge();
    }
}

#[test]
fn pod_churn_concerns_only_pods() {
    let mut node = node();
    let mut reports = Reports::open(&node);
    let pod = Netns::new();
    let row = node.want_pod(1, &POD, pod.sandbox());
    node.apply(&[row]);
    node.state.pods.clear();
    node.apply(&[row]);
    let drift = reports.next();
    assert_eq!((drift.kinds, drift.transport), (vec![Kind::Pod], false));
}

#[test]
fn another_programs_rules_are_not_drift() {
    let node = node();
    node.sh("iptables-nft -A FORWARD -i a; iptables-legacy -w -A FORWARD -i a");
    let mut reports = Reports::open(&node);
    node.sh(
        "nft 'add table inet proxy; add chain inet proxy a; add rule inet proxy a accept'
        iptables-nft -A FORWARD -i b; iptables-legacy -w -A FORWARD -i b
        nft flush set inet seine peer_nodes_v4",
    );
    assert_eq!(reports.next().kinds, [Kind::Peer]);
}

#[test]
fn damage_that_is_repeated_straight_after_its_repair_is_reported_again() {
    let cases = [
        ("nft delete table inet seine", Kind::Node),
        ("nft flush chain inet seine source_nat", Kind::Node),
        ("nft flush set inet seine peer_cidrs_v4", Kind::Peer),
        ("iptables-nft -F; iptables-nft -P FORWARD DROP", Kind::Node),
        (
            "ip6tables-legacy -w -F; ip6tables-legacy -w -P FORWARD DROP",
            Kind::Node,
        ),
    ];
    let twice = |(damage, kind): (&str, Kind)| {
        let mut node = node();
        let mut reports = Reports::open(&node);
        for _ in 0..2 {
            node.sh(damage);
            assert!(reports.next().kinds.contains(&kind), "{damage}");
            assert_ne!(node.converge(), [], "{damage}");
        }
    };
    thread::scope(|scope| {
        for case in cases {
            scope.spawn(move || twice(case));
        }
    });
}

#[test]
fn lost_events_put_everything_in_doubt() {
    let node = node();
    let mut reports = Reports::open(&node);
    // None of these matters by itself, but a socket's default buffer cannot hold their events.
    node.sh("seq 0 19999 | awk '{printf \"route add 10.96.%d.%d via 198.18.0.100\\n\", $1/256, $1%256}' |
        ip -batch -");
    let kinds = vec![Kind::Node, Kind::Peer, Kind::Pod];
    assert_eq!(
        reports.next(),
        Drift {
            kinds,
            transport: true
        }
    );
}
