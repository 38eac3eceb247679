//! The chains and rules that the Node row asks for. No I/O.

use seine_model::wiring::{EGRESS_REPLY_MARK, FROM_NODE_MARK, UNJUDGED_MARK};
use seine_model::{Family, NodeNetwork};

use super::words::{TUNNEL_COUNTER, UNJUDGED_COUNTER, Words, words};
use super::{egress_chains, egress_sets};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub name: &'static str,
    pub hook: &'static str,
    pub rules: Vec<String>,
}

/// A chain with no rules is left out, because even an empty hook costs every packet something.
pub fn chains(node: &NodeNetwork) -> Vec<Chain> {
    let gateway = format!("\"{}\"", node.gateway);
    let (mut tunnel_in, mut tunnel_out, mut guard) = (Vec::new(), Vec::new(), Vec::new());
    if let Some(tunnel) = node.tunnel {
        let port = format!("udp dport {}", tunnel.port);
        let drop = format!("counter name \"{TUNNEL_COUNTER}\" drop");
        for address in node.transport.addresses.iter() {
            let ip = words(Family::of(address)).header;
            tunnel_in.push(format!(
                "{port} {ip} daddr {address} iifname != {gateway} notrack"
            ));
            tunnel_out.push(format!("{port} {ip} saddr {address} notrack"));
            guard.push(format!(
                "{port} iifname {gateway} {ip} daddr {address} {drop}"
            ));
        }
        for Words {
            header: ip,
            peer_nodes,
            egress_ips,
            ..
        } in Family::ALL.map(words)
        {
            guard.push(format!(
                "{port} iifname {gateway} {ip} daddr @{peer_nodes} {drop}"
            ));
            if node.egress.is_some() {
                let to_egress = format!("{ip} daddr @{egress_ips}");
                tunnel_in.push(format!("{port} {to_egress} iifname != {gateway} notrack"));
                // To an address of its own, the kernel may send from that address.
                tunnel_out.push(format!("{port} {to_egress} notrack"));
                guard.push(format!("{port} iifname {gateway} {to_egress} {drop}"));
            }
        }
    }
    // These stay when no range is left to kube-proxy, as the datapath learns of that after us.
    let unjudged = format!("meta mark & {UNJUDGED_MARK:#x} != 0 iifname {gateway}");
    let drop_unjudged = format!("counter name \"{UNJUDGED_COUNTER}\" drop");
    let clear = |bits: u32, links: String| {
        format!(
            "meta mark & {bits:#x} != 0 {links} meta mark set meta mark & {:#x}",
            !bits
        )
    };
    let mut forward = vec![
        format!("{unjudged} oifname != {gateway} {drop_unjudged}"),
        clear(
            FROM_NODE_MARK | EGRESS_REPLY_MARK,
            format!("oifname {gateway}"),
        ),
        clear(
            UNJUDGED_MARK,
            format!("iifname != {gateway} oifname {gateway}"),
        ),
    ];
    if node.egress.is_some() {
        // Conntrack can outlive the datapath's entry, which must not take a late reply for a request.
        forward.push(format!(
            "oifname {gateway} ct direction reply ct original zone {} meta mark set meta mark | {EGRESS_REPLY_MARK:#x}",
            egress_sets::zones()
        ));
    }
    let chains = [
        (
            "tunnel_in",
            "filter hook prerouting priority -300",
            tunnel_in,
        ),
        ("tunnel_out", "filter hook output priority -300", tunnel_out),
        ("tunnel_guard", "filter hook prerouting priority -90", guard),
        (
            "source_nat",
            "nat hook postrouting priority 100",
            source_nat(node, &gateway),
        ),
        (
            "mark_output",
            "filter hook output priority 300",
            mark_own_packets(node),
        ),
        ("mark_forward", "filter hook forward priority 300", forward),
        (
            "mark_input",
            "filter hook input priority -300",
            vec![format!("{unjudged} {drop_unjudged}")],
        ),
    ];
    let chains = chains.map(|(name, hook, rules)| Chain { name, hook, rules });
    let chains = chains
        .into_iter()
        .chain(egress_chains::chains(node, &gateway));
    chains.filter(|c| !c.rules.is_empty()).collect()
}

/// By destination, because the hook is still told the link that was chosen before translation. By
/// source too, because IPVS sends what it forwards through this hook.
fn mark_own_packets(node: &NodeNetwork) -> Vec<String> {
    let rules = node.pod_cidrs.iter().flat_map(|cidr| {
        let ip = words(cidr.family()).header;
        let to_pods = format!("{ip} daddr {cidr} {ip} daddr != {}", cidr.gateway());
        let others = !(FROM_NODE_MARK | UNJUDGED_MARK | EGRESS_REPLY_MARK);
        [
            format!("{to_pods} meta mark set meta mark & {others:#x}"),
            format!("{to_pods} fib saddr type local meta mark set meta mark | {FROM_NODE_MARK:#x}"),
        ]
    });
    rules.collect()
}

fn source_nat(node: &NodeNetwork, gateway: &str) -> Vec<String> {
    let mut rules = Vec::new();
    for cidr in node.pod_cidrs.iter() {
        let Words {
            header: ip,
            peer_cidrs,
            peer_nodes,
            ..
        } = words(cidr.family());
        let destination = match (node.masquerade, node.tunnel) {
            (Some(_), _) => format!("{ip} daddr != {cidr} {ip} daddr != @{peer_cidrs}"),
            // That Node would answer a Pod's address through the tunnel, not the way it was asked.
            (None, Some(_)) => format!("{ip} daddr @{peer_nodes}"),
            (None, None) => continue,
        };
        let leaving = format!("{ip} saddr {cidr} oifname != {gateway} {destination}");
        if node.masquerade.is_some_and(|m| m.fully_random_ports) {
            rules.push(format!("{leaving} masquerade fully-random"));
            continue;
        }
        // If this source port were kept, the replies would go to the tunnel device.
        if let Some(tunnel) = node.tunnel {
            rules.push(format!(
                "{leaving} udp sport {} masquerade fully-random",
                tunnel.port
            ));
        }
        rules.push(format!("{leaving} masquerade"));
    }
    // The kernel tracks connections, and reassembles fragments, only while some rule needs it to.
    rules.push("ct state new accept comment \"keeps connection tracking on\"".into());
    rules
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use seine_model::{Masquerade, PodCidr, Transport, Tunnel, TunnelKind};

    use super::*;

    fn node(tunnel: bool, masquerade: Option<Masquerade>) -> NodeNetwork {
        let address: IpAddr = "198.18.0.11".parse().unwrap();
        let cidr: PodCidr = "fd5e:1::/64".parse().unwrap();
        NodeNetwork {
            pod_cidrs: [cidr].into_iter().collect(),
            gateway: "gw".parse().unwrap(),
            transport: Transport {
                interface: "eth0".parse().unwrap(),
                addresses: [address].into_iter().collect(),
                mtu: 1500.try_into().unwrap(),
            },
            mtu: 1450.try_into().unwrap(),
            tunnel: tunnel.then_some(Tunnel {
                kind: TunnelKind::Vxlan,
                port: 4789,
                checksum: false,
            }),
            masquerade,
            tx_checksum_offload: true,
            proxy_all: false,
            local_port_range: None,
            kube_proxy_cidrs: Vec::new(),
            egress: None,
        }
    }

    #[test]
    fn with_no_tunnel_and_no_masquerade_only_connection_tracking_and_marks_are_left() {
        let chains = chains(&node(false, None));
        assert_eq!(
            Vec::from_iter(chains.iter().map(|chain| chain.name)),
            ["source_nat", "mark_output", "mark_forward", "mark_input"]
        );
        assert_eq!(chains[0].rules.len(), 1);
        assert!(chains[0].rules[0].starts_with("ct state"));
    }

    #[test]
    fn the_tunnel_follows_the_transport_family_and_masquerade_the_pod_family() {
        let random = Masquerade {
            fully_random_ports: true,
        };
        let chains = chains(&node(true, Some(random)));
        assert_eq!(
            chains[1].rules,
            ["udp dport 4789 ip saddr 198.18.0.11 notrack"]
        );
        assert_eq!(
            chains[3].rules[0],
            "ip6 saddr fd5e:1::/64 oifname != \"gw\" ip6 daddr != fd5e:1::/64 \
             ip6 daddr != @peer_cidrs_v6 masquerade fully-random"
        );
    }
}
