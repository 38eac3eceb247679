//! The chains that keep tunnel packets out of connection tracking, and Pods off the tunnel. No I/O.

use seine_model::{Family, NodeNetwork};

use super::chains::Chain;
use super::tunnel_mtu;
use super::words::{TUNNEL_COUNTER, Words, words};

const UNTRACK: &str = "tunnel_in";
const GUARD: &str = "tunnel_guard";
const KEEP_MTU: &str = "tunnel_mtu";

/// The rules that lead to these chains from hooks that are shared. `None` without a tunnel.
pub struct Calls {
    /// For prerouting, before connection tracking.
    pub untrack: Option<String>,
    /// For input and forward, where destination NAT is done.
    pub guard: Option<String>,
    /// For input.
    pub keep_mtu: Option<String>,
}

impl Calls {
    pub fn of(node: &NodeNetwork) -> Self {
        // The port alone is the cheapest test. The rules there check the protocol.
        let by_port = |chain| Some(format!("th dport {} jump {chain}", node.tunnel?.port));
        Self {
            untrack: by_port(UNTRACK)
                .filter(|_| !node.transport.addresses.is_empty() || node.egress.is_some()),
            guard: by_port(GUARD),
            keep_mtu: node
                .tunnel
                .map(|_| format!("icmpv6 type packet-too-big jump {KEEP_MTU}")),
        }
    }
}

pub fn chains(node: &NodeNetwork, gateway: &str) -> Vec<Chain> {
    let Some(tunnel) = node.tunnel else {
        return Vec::new();
    };
    let (mut incoming, mut outgoing, mut guard) = (Vec::new(), Vec::new(), Vec::new());
    let port = format!("udp dport {}", tunnel.port);
    let drop = format!("counter name \"{TUNNEL_COUNTER}\" drop");
    // A real tunnel packet is not tracked, so it is never translated.
    let mut forbid = |target: &str| {
        let ways = [format!("iifname {gateway}"), "ct status dnat".to_owned()];
        guard.extend(ways.map(|way| format!("{port} {way} {target} {drop}")));
    };
    for address in node.transport.addresses.iter() {
        let ip = words(Family::of(address)).header;
        incoming.push(format!(
            "{port} {ip} daddr {address} iifname != {gateway} notrack"
        ));
        outgoing.push(format!("{port} {ip} saddr {address} notrack"));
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
            incoming.push(format!("{port} {to_egress} iifname != {gateway} notrack"));
            // To an address of its own, the kernel may send from that address.
            outgoing.push(format!("{port} {to_egress} notrack"));
            forbid(&to_egress);
        }
    }
    vec![
        Chain::regular(UNTRACK, incoming),
        Chain::base("tunnel_out", "filter hook output priority -300", outgoing),
        Chain::regular(GUARD, guard),
        Chain::regular(KEEP_MTU, tunnel_mtu::rules(node)),
    ]
}
