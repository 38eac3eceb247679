//! The chains that translate marked packets to Egress IPs, and shield pool addresses. No I/O.

use seine_model::wiring::EGRESS_MARK_MASK;
use seine_model::{EgressMode, Family, NodeNetwork};

use super::chains::Chain;
use super::egress_stuck;
use super::words::{EGRESS_COUNTER, EGRESS_ZONES, POOL_COUNTER, Words, words};

pub const NAT: &str = "egress_nat";
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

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
        Chain {
            name: "egress_zone",
            hook: "filter hook prerouting priority -300",
            rules: vec![zone],
        },
        Chain {
            name: "egress_shield",
            hook: "filter hook prerouting priority -190",
            rules: shield(&marked, &mark, tunnel.port),
        },
        Chain {
            name: NAT,
            hook: "nat hook postrouting priority 90",
            rules: translate(&leaving, &mark, mode, tunnel.port),
        },
        Chain {
            name: "egress_guard",
            hook: "filter hook postrouting priority 300",
            rules: guard(&leaving, &mark, tunnel.port),
        },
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

fn translate(leaving: &str, mark: &str, mode: EgressMode, tunnel_port: u16) -> Vec<String> {
    let ports = ports_beside(tunnel_port);
    let mut rules = Vec::new();
    for Words {
        header: ip,
        nfproto,
        egress_sources,
        ..
    } in Family::ALL.map(words)
    {
        let leaving = format!("{leaving} meta nfproto {nfproto}");
        let snat = format!("snat {ip} to {mark} map @{egress_sources}");
        rules.extend(match mode.fully_random_ports {
            true => vec![
                format!("{leaving} meta l4proto udp {snat} : {ports} fully-random"),
                format!("{leaving} {snat} fully-random"),
            ],
            // The kernel keeps a port that is free and in the range.
            false => vec![
                format!("{leaving} udp sport {tunnel_port} {snat} : {ports}"),
                format!("{leaving} udp sport {ports} {snat} : {ports}"),
                format!("{leaving} {snat}"),
            ],
        });
    }
    rules
}

/// Judges the result, so it does not matter why a packet was not translated or who else translated
/// it. The entry of a first packet that is dropped here is never stored.
fn guard(leaving: &str, mark: &str, tunnel_port: u16) -> Vec<String> {
    let drop = format!("counter name \"{EGRESS_COUNTER}\" drop");
    // Outside `ports_beside`, a clash can yield this port. The flow's next packet draws again.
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

/// The widest range of unprivileged ports without the tunnel's, whose replies the tunnel would get.
fn ports_beside(tunnel_port: u16) -> String {
    let below = tunnel_port.saturating_sub(FIRST_UNPRIVILEGED_PORT);
    let (first, last) = match below > u16::MAX - tunnel_port {
        true => (FIRST_UNPRIVILEGED_PORT, tunnel_port - 1),
        false => (FIRST_UNPRIVILEGED_PORT.max(tunnel_port + 1), u16::MAX),
    };
    format!("{first}-{last}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_range_of_ports_is_on_the_wider_side_of_the_tunnels() {
        assert_eq!(
            [1, 1024, 4789, 50000, 65535].map(ports_beside),
            [
                "1024-65535",
                "1025-65535",
                "4790-65535",
                "1024-49999",
                "1024-65534"
            ]
        );
    }
}
