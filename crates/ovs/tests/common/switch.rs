//! What only a datapath with a daemon can go through.

use std::fs;
use std::net::SocketAddr;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use seine_datapath::Condition;
use seine_datapath::suite::bed::policy::{default_deny, rule_for};
use seine_datapath::suite::bed::{
    Bed, Node, Plan, Pod, Server, eventually, repeat_during, service,
};
use seine_model::policy::{Action, Direction};
use seine_model::{Family, Kind, RowKey};

use super::{BRIDGE, run_dir};
use crate::OVS;

fn tool(node: &Node, program: &str, arguments: &[&str]) -> String {
    node.run(|| run_dir().run(program, arguments, "")).unwrap()
}

pub fn is_waiting(node: &Node) -> bool {
    node.run(|| run_dir().is_waiting()).unwrap()
}

/// Returns when its successor answers.
pub fn kill_switch(node: &Node) {
    let old = node.run(|| run_dir().connect()).unwrap();
    let pid = node.run(|| fs::read_to_string(run_dir().path().join("ovs-vswitchd.pid")));
    kill(
        Pid::from_raw(pid.unwrap().trim().parse().unwrap()),
        Signal::SIGKILL,
    )
    .unwrap();
    eventually("another switch runs", || {
        !old.is_alive() && node.run(|| run_dir().check()).is_ok()
    });
}

/// A server that admits one of two clients, behind a Service.
struct Guarded {
    friend: Pod,
    stranger: Pod,
    server: Server,
    /// The stranger's alone.
    forbidden: Server,
    dialled: SocketAddr,
    _pod: Pod,
}

impl Guarded {
    fn on(bed: &Bed) -> Self {
        let node = &bed.nodes[0];
        let [friend, stranger, pod] = [(); 3].map(|()| node.pod());
        node.apply(friend.joins(1));
        let rules = [
            rule_for(1, Direction::Ingress, Action::Allow),
            default_deny(Direction::Ingress),
        ];
        node.govern(&pod, &rules);
        let [server, forbidden] = [(); 2].map(|()| pod.serve(Family::V4));
        Self {
            dialled: bed.expose(&[server.address]),
            friend,
            stranger,
            server,
            forbidden,
            _pod: pod,
        }
    }

    /// The stranger tries new connections all through `action`, after which the friend gets in.
    fn guard(&self, action: impl FnOnce() + Send) {
        let knock = || {
            let socket = self.stranger.udp(self.forbidden.address);
            socket.send(b"denied").unwrap();
            std::thread::yield_now();
        };
        repeat_during(knock, action);
        eventually("the friend gets in", || {
            let stream = self.friend.dial(self.dialled);
            stream.map(|it| self.server.accept(it).talk()).is_ok()
        });
        self.forbidden.assert_untouched();
    }
}

#[test]
fn a_running_agent_gives_a_new_switch_everything_at_once() {
    let bed = Bed::with(OVS, Plan::one_node());
    let (node, guarded) = (&bed.nodes[0], Guarded::on(&bed));
    guarded.guard(|| {
        kill_switch(node);
        assert!(is_waiting(node));
        assert_eq!(node.condition(), Condition::Away);
        node.sync(&[Kind::Peer]);
        assert!(!is_waiting(node));
    });
    assert_eq!(node.sync(&Kind::ALL), []);
}

#[test]
fn a_new_agent_keeps_a_new_switch_waiting_for_the_last_kind() {
    let bed = Bed::with(OVS, Plan::one_node());
    let (node, guarded) = (&bed.nodes[0], Guarded::on(&bed));
    for last in [Kind::Policy, Kind::Service, Kind::Peer, Kind::Pod] {
        guarded.guard(|| {
            let state = node.stop();
            kill_switch(node);
            node.open(OVS, Plan::default().limits, &state).unwrap();
            node.sync(&Vec::from_iter(
                Kind::ALL.into_iter().filter(|it| *it != last),
            ));
            assert!(is_waiting(node), "without {last:?}");
            assert_eq!(node.condition(), Condition::Waiting);
            node.sync(&[last]);
            assert!(!is_waiting(node), "with {last:?}");
            assert_eq!(node.condition(), Condition::Forwarding);
        });
    }
}

#[test]
fn a_switch_without_pods_waits_for_all_but_policy() {
    let bed = Bed::with(OVS, Plan::one_node());
    let node = &bed.nodes[0];
    let state = node.stop();
    kill_switch(node);
    node.open(OVS, Plan::default().limits, &state).unwrap();
    for kind in [Kind::Node, Kind::Peer, Kind::Egress, Kind::Service] {
        assert!(is_waiting(node), "without {kind:?}");
        node.sync(&[kind]);
    }
    assert!(!is_waiting(node));
}

#[test]
fn a_deleted_bridge_gets_everything_back_with_the_next_row() {
    let bed = Bed::with(OVS, Plan::one_node());
    let (node, guarded) = (&bed.nodes[0], Guarded::on(&bed));
    guarded.guard(|| {
        tool(node, "ovs-vsctl", &["del-br", BRIDGE]);
        drop(node.pod());
    });
}

#[test]
fn a_resync_mends_flows_that_were_changed_by_hand() {
    let bed = Bed::with(OVS, Plan::one_node());
    let (node, guarded) = (&bed.nodes[0], Guarded::on(&bed));
    let ofctl = |command, flow| {
        tool(
            node,
            "ovs-ofctl",
            &["-O", "OpenFlow15", command, BRIDGE, flow],
        )
    };
    ofctl("add-flow", "table=0,priority=999,actions=drop");
    ofctl("del-flows", "table=51");
    let mended = node.sync(&Kind::ALL);
    let pods = mended.iter().filter(|row| matches!(row, RowKey::Pod(_)));
    assert!(
        mended.contains(&RowKey::Node) && pods.count() == 3,
        "{mended:?}"
    );
    guarded.guard(|| assert_eq!(node.sync(&Kind::ALL), []));
}

/// One group's message has room for some 700.
#[test]
fn a_service_may_have_more_endpoints_than_a_message_holds() {
    let bed = Bed::with(OVS, Plan::one_node());
    let (client, pods) = bed.pods();
    let (address, far) = (pods[0].address(Family::V6), pods[0].take_over());
    let endpoints = Vec::from_iter((10_000..13_000).map(|port| SocketAddr::new(address, port)));
    let dialled = bed.cluster_ip(Family::V6);
    bed.set_service(dialled, Some(service(&endpoints)));
    let mut thirds = [0; 3];
    for _ in 0..90 {
        client.udp(dialled).send(b"which").unwrap();
        thirds[usize::from(far.receive().to().port() - 10_000) / 1000] += 1;
    }
    assert!(thirds.iter().all(|count| *count > 0), "{thirds:?}");
}
