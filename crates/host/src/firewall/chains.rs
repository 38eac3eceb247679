//! The chains and rules that the Node row asks for. No I/O.

use std::collections::BTreeSet;
use std::net::IpAddr;

use seine_model::NodeNetwork;
use seine_model::wiring::{EGRESS_REPLY_MARK, FROM_NODE_MARK, UNJUDGED_MARK};

use super::words::{UNJUDGED_COUNTER, Words, words};
use super::{egress_chains, nat_chains, source_ports, tunnel_chains};

pub const MASQUERADE: &str = "node_source";
const MARKED: &str = "marked_forward";
const OWN_MARKS: u32 = FROM_NODE_MARK | UNJUDGED_MARK | EGRESS_REPLY_MARK;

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

/// Each hook and each rule costs every packet something. So a chain with no rules is left out, and
/// what concerns few packets is in a chain that only those jump to.
/// `own` has the Node's addresses, if not all that are local are its own.
pub fn chains(node: &NodeNetwork, own: Option<&BTreeSet<IpAddr>>) -> Vec<Chain> {
    let gateway = format!("\"{}\"", node.gateway);
    let (tunnel, egress) = (
        tunnel_chains::Calls::of(node),
        egress_chains::Calls::of(node, &gateway),
    );
    let early = Vec::from_iter(tunnel.untrack.into_iter().chain(egress.zone));
    let mut tracked = nat_chains::shortcuts(node, &gateway);
    tracked.extend(egress.shield);
    tracked.extend(nat_chains::guard_incoming(node, &gateway));

    // These stay when no range is left to kube-proxy, as the datapath learns of that after us.
    let unjudged = format!("meta mark & {UNJUDGED_MARK:#x} != 0 iifname {gateway}");
    let drop_unjudged = format!("counter name \"{UNJUDGED_COUNTER}\" drop");
    let clear = |bits: u32, links: String| {
        format!(
            "meta mark & {bits:#x} != 0 {links} meta mark set meta mark & {:#x}",
            !bits
        )
    };
    let marked = vec![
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
    let mut forward = Vec::from_iter(tunnel.guard.clone());
    forward.push(format!("meta mark & {OWN_MARKS:#x} != 0 jump {MARKED}"));
    forward
        .extend(nat_chains::steered(node).map(|family| nat_chains::clamp(node, family, "daddr")));
    forward.extend(egress.mark_reply);

    let mut input = Vec::from_iter(tunnel.guard.into_iter().chain(tunnel.keep_mtu));
    input.push(format!("{unjudged} {drop_unjudged}"));
    input.extend(nat_chains::guard_input(node));
    let chains = [
        ("early_in", "filter hook prerouting priority -300", early),
        ("guard_in", "filter hook prerouting priority -190", tracked),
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
        .chain([
            Chain::regular(MARKED, marked),
            Chain::regular(MASQUERADE, masquerade(node)),
        ])
        .chain(tunnel_chains::chains(node, &gateway))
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
    let others = !OWN_MARKS;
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
                "guard_in",
                "source_nat",
                "mark_output",
                "mark_forward",
                "mark_input",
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
        let rules = |name| &chains.iter().find(|it| it.name == name).unwrap().rules[..];
        assert_eq!(
            rules("tunnel_out"),
            ["udp dport 4789 ip saddr 198.18.0.11 notrack"]
        );
        assert_eq!(
            rules("source_nat")[1],
            "ip6 saddr fd5e:1::/64 oifname != \"gw\" ip6 daddr != fd5e:1::/64 \
             ip6 daddr != @peer_cidrs_v6 goto node_source"
        );
    }
}
