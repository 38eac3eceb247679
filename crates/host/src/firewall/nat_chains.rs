//! The chains that steer Service traffic into the gateway and map the Node's ports to Pods. No I/O.
//!
//! [`crate::nat`] has the same decisions in Rust, to tell which tracked connections are stale.

use std::collections::BTreeSet;
use std::net::IpAddr;

use seine_model::{Family, NodeNetwork};

use super::chains::{Chain, MASQUERADE};
use super::nat_sets::{MappingOwner, Role, Set};
use super::source_ports;
use super::words::{
    INTERNAL_COUNTER, LOOPBACK_COUNTER, SOURCES_COUNTER, STRAY_COUNTER, Words, words,
};
use crate::routes::internal_range;

const MAPPINGS: &str = "port_mappings";
const TURNAROUND: &str = "turnaround_source";
/// The kernel does not translate such a segment, and whoever gets it as it is answers with a reset.
const INVALID_TCP: &str = "ct state invalid meta l4proto tcp";
const LOOPBACK: &str = "127.0.0.0/8";
const TCP_HEADER: u32 = 20;

pub fn chains(node: &NodeNetwork, own: Option<&BTreeSet<IpAddr>>, gateway: &str) -> Vec<Chain> {
    // Ahead of kube-proxy, at -100. The first NAT chain that translates a packet is its last.
    let (nat_in, nat_out) = (
        "nat hook prerouting priority -120",
        "nat hook output priority -120",
    );
    vec![
        Chain::base(
            "alias_guard",
            "filter hook output priority -150",
            steered(node).map(guard_internal).collect(),
        ),
        Chain::base("steer_in", nat_in, steer_incoming(node, gateway)),
        Chain::base("steer_out", nat_out, steer_own(node)),
        Chain::regular(MAPPINGS, mappings(node, own)),
        Chain::base(
            "turnaround_in",
            "nat hook input priority 100",
            steered(node).map(|f| turned_around(f, gateway)).collect(),
        ),
        Chain::regular(
            TURNAROUND,
            steered(node).flat_map(|f| own_source(node, f)).collect(),
        ),
    ]
}

fn families(node: &NodeNetwork) -> impl Iterator<Item = Family> {
    node.pod_cidrs.iter().map(|cidr| cidr.family())
}

pub fn steered(node: &NodeNetwork) -> impl Iterator<Item = Family> {
    families(node).filter(|_| node.proxy_all)
}

fn drop_as(counter: &str) -> String {
    format!("counter name \"{counter}\" drop")
}

/// Before translation, when only the Node's own ICMP errors and resets can rightly have this address.
fn guard_internal(family: Family) -> String {
    let (ip, internal) = (words(family).header, internal_range(family));
    let drop = drop_as(INTERNAL_COUNTER);
    format!("{ip} daddr {internal} ct state != related {drop}")
}

/// Accept at once the packets of established connections that no rule of [`guard_incoming`] is for.
pub fn shortcuts(node: &NodeNetwork, gateway: &str) -> Vec<String> {
    let mut rules = Vec::new();
    for family in families(node) {
        let Words {
            header: ip,
            aliases,
            ..
        } = words(family);
        let ordinary = |end| {
            let not_internal = format!("{ip} {end} != {}", internal_range(family));
            match family {
                Family::V4 => format!("{not_internal} ip {end} != {LOOPBACK}"),
                Family::V6 => not_internal,
            }
        };
        let (from, to) = (ordinary("saddr"), ordinary("daddr"));
        rules.push(format!("{from} {to} ct state established accept"));
        if node.proxy_all {
            let answer = format!("{ip} saddr {aliases} {to} iifname {gateway}");
            rules.push(format!(
                "{answer} ct state established tcp flags & syn == 0 accept"
            ));
        }
    }
    rules
}

/// For prerouting, after connection tracking and before translation.
pub fn guard_incoming(node: &NodeNetwork, gateway: &str) -> Vec<String> {
    let mut rules = Vec::new();
    if node.pod_cidrs.get(Family::V4).is_some() {
        // A reply to a loopback client is still for the gateway's address here.
        rules.extend(["daddr", "saddr"].map(|end| {
            let drop = drop_as(LOOPBACK_COUNTER);
            format!("ip {end} {LOOPBACK} iifname {gateway} {drop}")
        }));
    }
    rules.extend(families(node).map(|family| {
        let (ip, mapped) = (words(family).header, Set(Role::Hairpins, family));
        let stray = drop_as(STRAY_COUNTER);
        format!("{INVALID_TCP} iifname {gateway} {ip} saddr . {ip} saddr @{mapped} {stray}")
    }));
    for family in steered(node) {
        let Words {
            header: ip,
            aliases,
            ..
        } = words(family);
        let from_internal = format!("{ip} saddr {}", internal_range(family));
        let stray = drop_as(STRAY_COUNTER);
        rules.extend([
            guard_internal(family),
            format!(
                "{from_internal} iifname != {gateway} {}",
                drop_as(INTERNAL_COUNTER)
            ),
            // No entry would give these their real source back.
            format!("{from_internal} ct state invalid {stray}"),
            format!("{ip} saddr {aliases} ct state new {stray}"),
            clamp(node, family, "saddr"),
        ]);
    }
    rules
}

/// For input: keeps the Node's own stack from resetting a connection to a port that it translates.
pub fn guard_input(node: &NodeNetwork) -> Vec<String> {
    let served = |family, role| {
        let [_, any] = addresses(family);
        format!("{any} . meta l4proto . th dport @{}", Set(role, family))
    };
    let host_ports = families(node).map(|family| served(family, Role::HostPorts));
    let node_ports = steered(node).map(|family| served(family, Role::NodePorts));
    let range = node.local_port_range;
    let range = range.map(|range| format!("th dport {}-{}", range.first(), range.last()));
    let ports = host_ports.chain(node_ports).chain(range);
    let stray = drop_as(STRAY_COUNTER);
    Vec::from_iter(ports.map(|port| format!("{INVALID_TCP} {port} {stray}")))
}

/// Lowers the MSS that a SYN from or to an alias offers, to what the gateway carries.
pub fn clamp(node: &NodeNetwork, family: Family, end: &str) -> String {
    let words = words(family);
    let size = node.mtu.get() - words.header_length - TCP_HEADER;
    let (ip, aliases) = (words.header, words.aliases);
    format!("{ip} {end} {aliases} tcp flags & syn != 0 tcp option maxseg size set {size}")
}

/// The address dialled, and in its place the one that stands for all of the Node's.
fn addresses(family: Family) -> [String; 2] {
    let (ip, any) = (words(family).header, words(family).any);
    [format!("{ip} daddr"), format!("{ip} daddr & {any}")]
}

fn translate(family: Family, address: &str, role: Role) -> String {
    let (ip, map) = (words(family).header, Set(role, family));
    format!("dnat {ip} to {address} . meta l4proto . th dport map @{map}")
}

/// A frontend's own address comes before a NodePort. `rules` serves the one that it is given.
fn each_frontend(family: Family, rules: impl Fn(&str) -> Vec<String>) -> Vec<String> {
    let [dialled, any] = addresses(family);
    let served = format!("{dialled} @{}", Set(Role::NodePortAddresses, family));
    let node_ports = rules(&any).into_iter();
    let node_ports = node_ports.map(|rule| format!("{served} {rule}"));
    rules(&dialled).into_iter().chain(node_ports).collect()
}

fn steer_incoming(node: &NodeNetwork, gateway: &str) -> Vec<String> {
    // Routing refuses these, but only if they are not translated first.
    let mut rules = vec![format!("ip daddr {LOOPBACK} accept")];
    rules.extend(families(node).map(words).map(|words| {
        let (ip, any) = (words.header, words.any);
        format!("{ip} daddr {any} accept")
    }));
    if node.proxy_all {
        rules.push(format!("iifname {gateway} goto {MAPPINGS}"));
    }
    for family in steered(node) {
        let (ip, protocol) = (words(family).header, words(family).protocol);
        let [restricted, admitted] = [Role::Restricted, Role::Admitted].map(|r| Set(r, family));
        rules.extend(each_frontend(family, |address| {
            // With `meta l4proto` in the key of an interval, nft 1.0.6 emits what new kernels refuse.
            let refused = format!(
                "{address} . meta l4proto . th dport @{restricted} \
                 {address} . {protocol} . th dport . {ip} saddr != @{admitted}"
            );
            vec![
                format!("{refused} {}", drop_as(SOURCES_COUNTER)),
                translate(family, address, Role::Endpoints),
                translate(family, address, Role::Aliases),
            ]
        }));
    }
    rules.push(format!("goto {MAPPINGS}"));
    rules
}

fn steer_own(node: &NodeNetwork) -> Vec<String> {
    let rules = steered(node).flat_map(|family| {
        each_frontend(family, |address| {
            vec![translate(family, address, Role::Aliases)]
        })
    });
    rules.chain([format!("goto {MAPPINGS}")]).collect()
}

fn mappings(node: &NodeNetwork, own: Option<&BTreeSet<IpAddr>>) -> Vec<String> {
    // Also for a hostIP, or a Pod could name any address and take what others send there.
    let mut rules = vec!["fib daddr type != local accept".to_owned()];
    for cidr in node.pod_cidrs.iter() {
        let family = cidr.family();
        let (ip, pool) = (words(family).header, words(family).egress_pool);
        if family == Family::V6 {
            // Linux would not forward what their clients send.
            rules.extend(["::1", "fe80::/10"].map(|range| format!("ip6 daddr {range} accept")));
        }
        rules.push(format!("{ip} daddr @{pool} accept"));
        if let Some(own) = own {
            let own = own
                .iter()
                .filter(|a| Family::of(**a) == family && !a.is_loopback());
            let loopback = if family == Family::V4 {
                LOOPBACK
            } else {
                "::1"
            };
            let own = own.fold(loopback.to_owned(), |list, address| {
                format!("{list}, {address}")
            });
            rules.push(format!("{ip} daddr != {{ {own} }} accept"));
        }
        for owner in MappingOwner::ALL {
            if owner == MappingOwner::NodePortLocal {
                // The datapath gives Service clients this address with any port, and late replies come here.
                rules.push(format!("{ip} daddr {} accept", cidr.gateway()));
            }
            let role = Role::Mappings(owner);
            rules.extend(addresses(family).map(|address| translate(family, &address, role)));
        }
    }
    rules
}

/// The endpoint is on this Node, so masquerade never sees the packet.
fn turned_around(family: Family, gateway: &str) -> String {
    let (ip, turnaround) = (words(family).header, words(family).turnaround);
    format!("{ip} saddr {turnaround} iifname {gateway} goto {TURNAROUND}")
}

fn own_source(node: &NodeNetwork, family: Family) -> Vec<String> {
    let ip = words(family).header;
    source_ports::rules(node, family, false, |ports| {
        format!("snat {ip} to {ip} daddr {}", ports.unwrap_or_default())
    })
}

/// For postrouting: the sources that a reply could not come back to.
pub fn masquerade_rules(node: &NodeNetwork, gateway: &str) -> Vec<String> {
    let mut cases = Vec::from_iter(steered(node).map(words).map(|words| {
        let (ip, turnaround) = (words.header, words.turnaround);
        format!("{ip} saddr {turnaround}")
    }));
    for family in families(node) {
        let (ip, hairpins) = (words(family).header, Set(Role::Hairpins, family));
        if family == Family::V4 {
            cases.push(format!("ip saddr {LOOPBACK} oifname {gateway}"));
        }
        cases.push(format!("{ip} saddr . {ip} daddr @{hairpins}"));
    }
    let rules = cases.iter().map(|case| format!("{case} goto {MASQUERADE}"));
    rules.collect()
}
