//! Renders transactions on Seine's table for `nft -f`. No I/O.
//!
//! All that is interpolated is numbers, addresses and validated names, so no input becomes syntax.

use std::fmt::Display;

use seine_model::wiring::{FROM_NODE_MARK, UNJUDGED_MARK};
use seine_model::{Family, NodeNetwork};

use super::peer_sets::{Change, Elements};

const TABLE: &str = "inet seine";
const TUNNEL_COUNTER: &str = "pods_to_tunnel_port";
const UNJUDGED_COUNTER: &str = "denied_by_egress_policy";
/// Holds a number that each change to the peer sets replaces. By it the monitor can tell sets that
/// were repaired and damaged again from sets that nobody touched.
pub const REVISION: &str = "revision";

/// The words for one family.
pub struct Words {
    header: &'static str,
    datatype: &'static str,
    pub peer_cidrs: &'static str,
    pub peer_nodes: &'static str,
}

pub fn words(family: Family) -> Words {
    match family {
        Family::V4 => Words {
            header: "ip",
            datatype: "ipv4_addr",
            peer_cidrs: "peer_cidrs_v4",
            peer_nodes: "peer_nodes_v4",
        },
        Family::V6 => Words {
            header: "ip6",
            datatype: "ipv6_addr",
            peer_cidrs: "peer_cidrs_v6",
            peer_nodes: "peer_nodes_v6",
        },
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub name: &'static str,
    hook: &'static str,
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
            ..
        } in Family::ALL.map(words)
        {
            guard.push(format!(
                "{port} iifname {gateway} {ip} daddr @{peer_nodes} {drop}"
            ));
        }
    }
    // These stay when no range is left to kube-proxy, as the datapath learns of that after us.
    let unjudged = format!("meta mark & {UNJUDGED_MARK:#x} != 0 iifname {gateway}");
    let drop_unjudged = format!("counter name \"{UNJUDGED_COUNTER}\" drop");
    let clear = |bit: u32, links: String| {
        format!(
            "meta mark & {bit:#x} != 0 {links} meta mark set meta mark & {:#x}",
            !bit
        )
    };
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
        (
            "mark_forward",
            "filter hook forward priority 300",
            vec![
                format!("{unjudged} oifname != {gateway} {drop_unjudged}"),
                clear(FROM_NODE_MARK, format!("oifname {gateway}")),
                clear(
                    UNJUDGED_MARK,
                    format!("iifname != {gateway} oifname {gateway}"),
                ),
            ],
        ),
        (
            "mark_input",
            "filter hook input priority -300",
            vec![format!("{unjudged} {drop_unjudged}")],
        ),
    ];
    let chains = chains.map(|(name, hook, rules)| Chain { name, hook, rules });
    chains.into_iter().filter(|c| !c.rules.is_empty()).collect()
}

/// By destination, because the hook is still told the link that was chosen before translation. By
/// source too, because IPVS sends what it forwards through this hook.
fn mark_own_packets(node: &NodeNetwork) -> Vec<String> {
    let rules = node.pod_cidrs.iter().flat_map(|cidr| {
        let ip = words(cidr.family()).header;
        let to_pods = format!("{ip} daddr {cidr} {ip} daddr != {}", cidr.gateway());
        let others = !(FROM_NODE_MARK | UNJUDGED_MARK);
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

/// One transaction.
#[derive(Debug, Default)]
pub struct Script(String);

impl Script {
    pub fn text(&self) -> &str {
        &self.0
    }

    fn line(&mut self, verb: &str, rest: impl Display) {
        self.0 += format!("{verb} {TABLE} {rest}").trim_end();
        self.0.push('\n');
    }

    /// Works whether or not there is a table.
    pub fn delete_table(&mut self) {
        self.line("add table", "");
        self.line("delete table", "");
    }

    /// Makes what is missing and replaces every rule. Elements and counts stay.
    pub fn fill_table(&mut self, chains: &[Chain]) {
        self.line("add table", "");
        self.line("flush table", "");
        self.line("add counter", TUNNEL_COUNTER);
        self.line("add counter", UNJUDGED_COUNTER);
        self.line("add set", format_args!("{REVISION} {{ type mark; }}"));
        for Words {
            datatype,
            peer_cidrs,
            peer_nodes,
            ..
        } in Family::ALL.map(words)
        {
            self.line(
                "add set",
                format_args!("{peer_cidrs} {{ type {datatype}; flags interval; }}"),
            );
            self.line(
                "add set",
                format_args!("{peer_nodes} {{ type {datatype}; }}"),
            );
        }
        for Chain { name, hook, rules } in chains {
            self.line(
                "add chain",
                format_args!("{name} {{ type {hook}; policy accept; }}"),
            );
            for rule in rules {
                self.line("add rule", format_args!("{name} {rule}"));
            }
        }
    }

    /// By handle, since the name may be anybody's text.
    pub fn delete_chain(&mut self, handle: u64) {
        self.line("delete chain", format_args!("handle {handle}"));
    }

    pub fn flush_peers(&mut self) {
        for words in Family::ALL.map(words) {
            self.line("flush set", words.peer_cidrs);
            self.line("flush set", words.peer_nodes);
        }
    }

    pub fn change_peers(&mut self, change: &Change, revision: u32) {
        self.elements("delete element", &change.deleted);
        self.elements("add element", &change.added);
        self.line("flush set", REVISION);
        self.line("add element", format_args!("{REVISION} {{ {revision} }}"));
    }

    fn elements(&mut self, verb: &str, elements: &Elements) {
        for family in Family::ALL {
            let cidrs = elements.cidrs.iter().filter(|c| c.family() == family);
            self.list(verb, words(family).peer_cidrs, cidrs);
            let nodes = elements.nodes.iter().filter(|n| Family::of(**n) == family);
            self.list(verb, words(family).peer_nodes, nodes);
        }
    }

    fn list(&mut self, verb: &str, set: &str, values: impl Iterator<Item = impl Display>) {
        let values: Vec<_> = values.map(|value| value.to_string()).collect();
        if !values.is_empty() {
            self.line(verb, format_args!("{set} {{ {} }}", values.join(", ")));
        }
    }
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
            kube_proxy_cidrs: Vec::new(),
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

    #[test]
    fn a_change_to_the_peers_names_only_its_own_elements_and_deletes_first() {
        let mut change = Change::default();
        change.added.cidrs.insert("10.244.2.0/23".parse().unwrap());
        change.added.nodes.insert("fd5e::12".parse().unwrap());
        change
            .deleted
            .cidrs
            .insert("10.244.2.0/24".parse().unwrap());
        let mut script = Script::default();
        script.change_peers(&change, 7);
        assert_eq!(
            script.text(),
            "delete element inet seine peer_cidrs_v4 { 10.244.2.0/24 }\n\
             add element inet seine peer_cidrs_v4 { 10.244.2.0/23 }\n\
             add element inet seine peer_nodes_v6 { fd5e::12 }\n\
             flush set inet seine revision\n\
             add element inet seine revision { 7 }\n"
        );
    }
}
