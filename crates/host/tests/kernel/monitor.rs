//! What the monitor reports, and what it does not.

use std::sync::mpsc;
use std::thread;

use ipnet::IpNet;
use seine_host::{Drift, Monitor};
use seine_model::{EgressMode, Kind};

use crate::egress::{EGRESS, leased};
use crate::fixture::{Netns, Node, PATIENCE, POD, ip};

/// Takes one report at a time, so that a test decides what happens between two of them.
pub struct Reports(Option<Monitor>);

impl Reports {
    pub fn open(node: &Node) -> Self {
        Self(Some(node.netns.run(Monitor::open).unwrap()))
    }

    #[track_caller]
    pub fn next(&mut self) -> Drift {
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
    node.row().egress = Some(EgressMode::default());
    node.want_egress(EGRESS, |family| leased(1 + family, 300));
    node.converge();
    node
}

#[test]
fn changes_to_routes_links_and_addresses_are_reported() {
    let mut node = node();
    for (change, transport, addresses) in [
        ("ip route del 10.244.2.0/24", false, false),
        (
            "ip route replace 10.244.2.0/24 via 198.18.0.100",
            false,
            false,
        ),
        ("ip link set eth0 mtu 1400", true, false),
        ("ip addr add 198.18.0.21/24 dev eth0", true, true),
        ("ip link del seine-gw0", true, true),
    ] {
        let mut reports = Reports::open(&node);
        node.sh(change);
        let mut kinds = vec![Kind::Node, Kind::Peer];
        kinds.extend(addresses.then_some(Kind::Egress));
        assert_eq!(
            reports.next(),
            Drift {
                kinds,
                transport,
                addresses
            },
            "{change}"
        );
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
fn a_renewal_is_not_drift_and_a_lost_pool_address_concerns_only_egress() {
    let mut node = node();
    let mut reports = Reports::open(&node);
    let rows = node.want_egress(EGRESS, |family| leased(1 + family, 600));
    node.apply(&rows);
    node.sh("ip route del 10.244.2.0/24");
    let drift = |kinds: &[Kind]| Drift {
        kinds: kinds.into(),
        ..Drift::default()
    };
    assert_eq!(reports.next(), drift(&[Kind::Node, Kind::Peer]));
    for address in EGRESS {
        node.sh(&format!(
            "ip addr del {} dev eth0",
            IpNet::from(ip(address))
        ));
        assert_eq!(reports.next(), drift(&[Kind::Egress]));
    }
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
        ("nft flush map inet seine egress_sources_v6", Kind::Egress),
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
    let kinds = vec![Kind::Node, Kind::Peer, Kind::Egress, Kind::Pod];
    assert_eq!(
        reports.next(),
        Drift {
            kinds,
            transport: true,
            addresses: true
        }
    );
}
