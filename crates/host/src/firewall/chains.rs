//! The chains and rules that the Node row asks for. No I/O.

use std::collections::BTreeSet;
use std::net::IpAddr;

use seine_model::wiring::{EGRESS_REPLY_MARK, FROM_NODE_MARK, UNJUDGED_MARK};
use seine_model::{Family, NodeNetwork};

use super::words::{TUNNEL_COUNTER, UNJUDGED_COUNTER, Words, words};
use super::{egress_chains, egress_sets, nat_chains, source_ports, tunnel_mtu};

pub const MASQUERADE: &str = "node_source";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub name: &'static str,
    /// `None` for a chain that other chains go to.
    pub hook: Option<&'static str>,
    pub rules: Vec<String>,
}

impl Chain {
    pub fn base(name: &'static str, hook: &'static str, rules: Vec<String>) -> Self {
        let hook = Some(hook);
        Self { name, hook, rules }
    }

    pub fn regular(name: &'static str, rules: Vec<String>) -> Self {
        let hook = None;
        Self { name, hook, rules }
    }
}

/// A chain with no rules is left out, because even an empty hook costs every packet something.
/// `own` has the Node's addresses, if not all that are local are its own.
pub fn chains(node: &NodeNetwork, own: Option<&BTreeSet<IpAddr>>) -> Vec<Chain> {
    let gateway = format!("\"{}\"", node.gateway);
    let (mut tunnel_in, mut tunnel_out, mut guard) = (Vec::new(), Vec::new(), Vec::new());
    if let Some(tunnel) = node.tunnel {
        let port = format!("udp dport {}", tunnel.port);
        let drop = format!("counter name \"{TUNNEL_COUNTER}\" drop");
        // A real tunnel packet is not tracked, so it is never translated.
        let mut forbid = |target: &str| {
            let ways = [format!("iifname {gateway}"), "ct status dnat".to_owned()];
            guard.extend(ways.map(|way| format!("{port} {way} {target} {drop}")));
        };
        for address in node.transport.addresses.iter() {
            let ip = words(Family::of(address)).header;
            tunnel_in.push(format!(
                "{port} {ip} daddr {address} iifname != {gateway} notrack"
            ));
            tunnel_out.push(format!("{port} {ip} saddr {address} notrack"));
            forbid(&format!("{ip} daddr {address}"));
        }
        for Words {
            header: ip,
            peer_nodes,
            egress_ips,
            ..
        } in Family::ALL.map(words)
        {
            forbid(&format!("{ip} daddr @{peer_nodes}"));
            if node.egress.is_some() {
                let to_egress = format!("{ip} daddr @{egress_ips}");
                tunnel_in.push(format!("{port} {to_egress} iifname != {gateway} notrack"));
                // To an address of its own, the kernel may send from that address.
                tunnel_out.push(format!("{port} {to_egress} notrack"));
                forbid(&to_egress);
            }
        }
        guard.extend(tunnel_mtu::rules(node));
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
    forward
        .extend(nat_chains::steered(node).map(|family| nat_chains::clamp(node, family, "daddr")));
    if node.egress.is_some() {
        // Conntrack can outlive the datapath's entry, which must not take a late reply for a request.
        forward.push(format!(
            "oifname {gateway} ct direction reply ct original zone {} meta mark set meta mark | {EGRESS_REPLY_MARK:#x}",
            egress_sets::zones()
        ));
    }
    let mut input = vec![format!("{unjudged} {drop_unjudged}")];
    input.extend(nat_chains::guard_input(node));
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
        ("mark_input", "filter hook input priority -300", input),
    ];
    let chains = chains.map(|(name, hook, rules)| Chain::base(name, hook, rules));
    let chains = chains
        .into_iter()
        .chain([Chain::regular(MASQUERADE, masquerade(node))])
        .chain(nat_chains::chains(node, own, &gateway))
        .chain(egress_chains::chains(node, &gateway));
    chains.filter(|c| !c.rules.is_empty()).collect()
}

/// By destination, because the hook is still told the link that was chosen before translation. By
/// source too, because IPVS sends what it forwards through this hook.
fn mark_own_packets(node: &NodeNetwork) -> Vec<String> {
    let pods = node.pod_cidrs.iter().map(|cidr| {
        let ip = words(cidr.family()).header;
        format!("{ip} daddr {cidr} {ip} daddr != {}", cidr.gateway())
    });
    let aliases = nat_chains::steered(node).map(words);
    let aliases = aliases.map(|words| format!("{} daddr {}", words.header, words.aliases));
    let others = !(FROM_NODE_MARK | UNJUDGED_MARK | EGRESS_REPLY_MARK);
    let rules = pods.chain(aliases).flat_map(|to| {
        [
            format!("{to} meta mark set meta mark & {others:#x}"),
            format!("{to} fib saddr type local meta mark set meta mark | {FROM_NODE_MARK:#x}"),
        ]
    });
    let clamps = nat_chains::steered(node).map(|family| nat_chains::clamp(node, family, "daddr"));
    rules.chain(clamps).collect()
}

fn source_nat(node: &NodeNetwork, gateway: &str) -> Vec<String> {
    let mut rules = nat_chains::masquerade_rules(node, gateway);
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
        rules.push(format!(
            "{ip} saddr {cidr} oifname != {gateway} {destination} goto {MASQUERADE}"
        ));
    }
    rules
}

/// These rules also keep connection tracking on, and with it the reassembly of fragments.
fn masquerade(node: &NodeNetwork) -> Vec<String> {
    let fully_random = node.masquerade.is_some_and(|m| m.fully_random_ports);
    let rules = node.pod_cidrs.iter().flat_map(|cidr| {
        source_ports::rules(node, cidr.family(), fully_random, |ports| match ports {
            Some(ports) => format!("masquerade to {ports}"),
            None => "masquerade".into(),
        })
    });
    rules.collect()
}

#[cfg(test)]
mod tests {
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
    fn with_no_tunnel_and_no_feature_only_marks_and_port_mappings_hook_in() {
        let chains = chains(&node(false, None), None);
        let hooked = chains.iter().filter(|chain| chain.hook.is_some());
        assert_eq!(
            Vec::from_iter(hooked.map(|chain| chain.name)),
            [
                "source_nat",
                "mark_output",
                "mark_forward",
                "mark_input",
                "gateway_in",
                "steer_in",
                "steer_out"
            ]
        );
    }

    #[test]
    fn the_tunnel_follows_the_transport_family_and_masquerade_the_pod_family() {
        let random = Masquerade {
            fully_random_ports: true,
        };
        let chains = chains(&node(true, Some(random)), None);
        assert_eq!(
            chains[1].rules,
            ["udp dport 4789 ip saddr 198.18.0.11 notrack"]
        );
        assert_eq!(
            chains[3].rules[1],
            "ip6 saddr fd5e:1::/64 oifname != \"gw\" ip6 daddr != fd5e:1::/64 \
             ip6 daddr != @peer_cidrs_v6 goto node_source"
        );
    }
}
