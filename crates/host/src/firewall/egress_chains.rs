//! The chains that translate marked packets to Egress IPs, and shield pool addresses. No I/O.

use seine_model::wiring::EGRESS_MARK_MASK;
use seine_model::{EgressMode, Family, NodeNetwork};

use super::chains::Chain;
use super::words::{EGRESS_COUNTER, EGRESS_ZONES, POOL_COUNTER, Words, words};
use super::{egress_stuck, source_ports};

pub const NAT: &str = "egress_nat";
const TRANSLATE: &str = "egress_source";

pub fn chains(node: &NodeNetwork, gateway: &str) -> Vec<Chain> {
    let (Some(mode), Some(tunnel)) = (node.egress, node.tunnel) else {
        return Vec::new();
    };
    let mark = format!("meta mark & {EGRESS_MARK_MASK:#x}");
    // By link too, since other programs use these bits on other packets.
    let marked = format!("{mark} != 0 iifname {gateway}");
    let leaving = format!("{marked} oifname != {gateway}");
    // Only one direction has the zone, because replies have no mark.
    let zone = format!("{marked} ct original zone set {mark} map @{EGRESS_ZONES}");
    vec![
        Chain::base(
            "egress_zone",
            "filter hook prerouting priority -300",
            vec![zone],
        ),
        Chain::base(
            "egress_shield",
            "filter hook prerouting priority -190",
            shield(&marked, &mark, tunnel.port),
        ),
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
        "ct state established,related accept".to_owned(),
        format!("udp dport {tunnel_port} accept"),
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
    // Its replies would go to the tunnel device.
    let mut rules = vec![format!("{leaving} udp sport {tunnel_port} {drop}")];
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
