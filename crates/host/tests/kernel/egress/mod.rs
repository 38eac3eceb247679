//! Egress IPs, with real packets. A rule on the gateway marks them in the place of a datapath.

mod addresses;
mod failover;
mod translation;

use std::net::{IpAddr, UdpSocket};
use std::time::{Duration, Instant};

use seine_model::{EgressIp, EgressMode, RowKey, Tenure};

use crate::fixture::{FAMILIES, Netns, Node, OUTSIDE, POD, assert_silent, exchange, ip};

pub const EGRESS: [&str; 2] = ["198.18.0.200", "fd5e:18::200"];
const SECOND: [&str; 2] = ["198.18.0.201", "fd5e:18::201"];

fn held(mark: usize, tenure: Tenure) -> EgressIp {
    let mark = (mark as u32).try_into().unwrap();
    EgressIp::Held { mark, tenure }
}

fn pooled(mark: usize, until: Option<Instant>) -> EgressIp {
    let interface = "eth0".parse().unwrap();
    held(mark, Tenure::Pool { interface, until })
}

pub fn leased(mark: usize, seconds: u64) -> EgressIp {
    pooled(mark, Some(Instant::now() + Duration::from_secs(seconds)))
}

/// Holds [`EGRESS`], with the marks 1 and 2.
fn holder() -> Node {
    let mut node = Node::new();
    node.row().egress = Some(EgressMode::default());
    node.want_egress(EGRESS, |family| leased(1 + family, 300));
    node.converge();
    node
}

/// A holder whose Pod's packets have the marks of [`EGRESS`].
fn holder_and_pod() -> (Node, Netns) {
    let mut node = holder();
    let pod = node.wired_pod();
    node.mark([1, 2]);
    (node, pod)
}

impl Node {
    pub fn want_egress(
        &mut self,
        addresses: [&str; 2],
        row: impl Fn(usize) -> EgressIp,
    ) -> [RowKey; 2] {
        FAMILIES.map(|family| {
            self.state
                .egress_ips
                .insert(ip(addresses[family]), row(family));
            RowKey::EgressIp(ip(addresses[family]))
        })
    }

    #[track_caller]
    fn write_egress(&mut self, addresses: [&str; 2], row: impl Fn(usize) -> EgressIp) {
        let rows = self.want_egress(addresses, row);
        self.apply(&rows);
    }

    pub fn mark(&self, [v4, v6]: [u32; 2]) {
        self.sh(&format!(
            "nft 'add table inet switch; flush table inet switch
                  add chain inet switch in {{ type filter hook prerouting priority -500; }}
                  add rule inet switch in iifname seine-gw0 meta nfproto ipv4 meta mark set {v4}
                  add rule inet switch in iifname seine-gw0 meta nfproto ipv6 meta mark set {v6}'"
        ));
    }

    /// The line of `ip address` for one address, or nothing.
    fn address(&self, address: &str) -> String {
        self.sh(&format!("ip -o address show to {address}"))
    }
}

/// One UDP flow from a Pod to `outside`.
struct Flow {
    client: UdpSocket,
    server: UdpSocket,
}

impl Flow {
    fn both(node: &Node, pod: &Netns, port: u16) -> [Self; 2] {
        FAMILIES.map(|family| Self {
            client: pod.udp(POD[family], port),
            server: node.outside.udp(OUTSIDE[family], 0),
        })
    }

    fn send(&self) {
        self.client
            .send_to(b"?", self.server.local_addr().unwrap())
            .unwrap();
    }

    #[track_caller]
    fn source(&self) -> IpAddr {
        exchange(&self.client, &self.server).ip()
    }

    #[track_caller]
    fn port(&self) -> u16 {
        exchange(&self.client, &self.server).port()
    }
}

#[track_caller]
fn assert_sources(flows: &[Flow; 2], wanted: [&str; 2]) {
    assert_eq!([flows[0].source(), flows[1].source()], wanted.map(ip));
}
