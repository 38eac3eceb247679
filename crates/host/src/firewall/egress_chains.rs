//! The chains that translate marked packets to Egress IPs, and shield pool addresses. No I/O.

use seine_model::wiring::{EGRESS_MARK_MASK, EGRESS_REPLY_MARK};
use seine_model::{EgressMode, Family, NodeNetwork};

use super::chains::Chain;
use super::words::{EGRESS_COUNTER, EGRESS_ZONES, POOL_COUNTER, Words, words};
use super::{egress_sets, egress_stuck, source_ports};

pub const NAT: &str = "egress_nat";
const TRANSLATE: &str = "egress_source";
const SHIELD: &str = "egress_shield";

/// The rules for hooks that are shared. `None` without Egress.
pub struct Calls {
    /// For prerouting, before connection tracking.
    pub zone: Option<String>,
    /// For prerouting, after connection tracking and before translation.
    pub shield: Option<String>,
    /// For forward.
    pub mark_reply: Option<String>,
}

impl Calls {
    pub fn of(node: &NodeNetwork, gateway: &str) -> Self {
        let ([mark, marked], zones) = (marks(gateway), egress_sets::zones());
        let on = node.egress.and(node.tunnel);
        Self {
            // Only one direction has the zone, because replies have no mark.
            zone: on.map(|_| format!("{marked} ct original zone set {mark} map @{EGRESS_ZONES}")),
            shield: on.map(|_| format!("jump {SHIELD}")),
            // Conntrack can outlive the datapath's entry, which must not take a late reply for a request.
            mark_reply: node.egress.map(|_| {
                format!(
                    "ct original zone {zones} ct direction reply oifname {gateway} \
                     meta mark set meta mark | {EGRESS_REPLY_MARK:#x}"
                )
            }),
        }
    }
}

/// A packet's Egress mark, and the test for one: by link too, since other programs use these bits on
/// other packets.
fn marks(gateway: &str) -> [String; 2] {
    let mark = format!("meta mark & {EGRESS_MARK_MASK:#x}");
    let marked = format!("{mark} != 0 iifname {gateway}");
    [mark, marked]
}

pub fn chains(node: &NodeNetwork, gateway: &str) -> Vec<Chain> {
    let (Some(mode), Some(tunnel)) = (node.egress, node.tunnel) else {
        return Vec::new();
    };
    let [mark, marked] = marks(gateway);
    let leaving = format!("{marked} oifname != {gateway}");
    vec![
        Chain::regular(SHIELD, shield(&marked, &mark, tunnel.port)),
        Chain::base(
            NAT,
            "nat hook postrouting priority 90",
            vec![format!("{leaving} goto {TRANSLATE}")],
        ),
        Chain::regular(TRANSLATE, translate(node, &mark, mode)),
        Chain::base(
            "egress_guard",
            "filter hook postrouting priority 300",
            guard(&leaving, &mark, tunnel.port),
        ),
    ]
}

/// After a failover, replies can arrive before the Pod's next packet. The Node's stack would answer
/// with a reset or an ICMP error, and their entries would hold the port that the Pod needs.
fn shield(marked: &str, mark: &str, tunnel_port: u16) -> Vec<String> {
    let mut rules = vec![
        "ct state established,related return".to_owned(),
        format!("udp dport {tunnel_port} return"),
    ];
    // Here, because kube-proxy drops invalid packets before they reach the guard.
    rules.extend(Family::ALL.map(|family| egress_stuck::rule(marked, mark, family)));
    rules.extend(Family::ALL.map(words).map(|words| {
        let Words {
            header: ip,
            icmp,
            egress_pool,
            ..
        } = words;
        format!(
            "{ip} daddr @{egress_pool} meta l4proto != {icmp} counter name \"{POOL_COUNTER}\" drop"
        )
    }));
    rules
}

fn translate(node: &NodeNetwork, mark: &str, mode: EgressMode) -> Vec<String> {
    let rules = Family::ALL.into_iter().flat_map(|family| {
        let (ip, sources) = (words(family).header, words(family).egress_sources);
        let snat = format!("snat {ip} to {mark} map @{sources}");
        source_ports::rules(node, family, mode.fully_random_ports, |ports| {
            ports.map_or_else(|| snat.clone(), |ports| format!("{snat} {ports}"))
        })
    });
    rules.collect()
}

/// Judges the result, so it does not matter why a packet was not translated or who else translated
/// it. The entry of a first packet that is dropped here is never stored.
fn guard(leaving: &str, mark: &str, tunnel_port: u16) -> Vec<String> {
    let drop = format!("counter name \"{EGRESS_COUNTER}\" drop");
    let mut rules = vec![
        format!("{mark} == 0 accept"),
        // Its replies would go to the tunnel device.
        format!("{leaving} udp sport {tunnel_port} {drop}"),
    ];
    rules.extend(Family::ALL.map(words).map(|words| {
        let Words {
            header: ip,
            egress_pairs,
            ..
        } = words;
        format!("{leaving} ct direction original {mark} . {ip} saddr @{egress_pairs} accept")
    }));
    rules.push(format!("{leaving} {drop}"));
    rules
}
