//! Rule sets of any size that a datapath can neither merge nor leave early.
//!
//! Half the rules are ingress and half egress, and they apply to the client and the server alike.
//! Each has a port of its own, next to no other. Of every ten, one is for any peer, one for a block
//! that holds the real peer, and eight for blocks of their own. The last in each direction is the
//! only one that allows the measured connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde_json::{Value, json};

pub const MEASURED_PORT: u16 = 5001;
/// The probes' ports lie between this and the measured one.
const LAST_ALLOWED_PORT: u16 = 5999;
const FIRST_OTHER_PORT: usize = 10_000;
/// About 120 kB, well within what the API server stores.
const RULES_IN_A_POLICY: usize = 1000;

pub struct RuleSet {
    /// Of policies, in order of priority.
    pub specs: Vec<Value>,
    /// One for each policy and direction, which a rule there rejects.
    pub rejected_ports: Vec<u16>,
}

impl RuleSet {
    /// `count` is even, and if over a policy's share, a multiple of it.
    pub fn new(count: usize, app: &str, client: IpAddr, server: IpAddr) -> Self {
        let pods = json!([{"podSelector": {"matchLabels": {"app": app}}}]);
        let policies = count.div_ceil(RULES_IN_A_POLICY);
        let mut serials = 0..;
        let (mut specs, mut rejected_ports) = (Vec::new(), Vec::new());
        for priority in 1..=policies {
            let mut spec = json!({"priority": priority, "appliedTo": pods});
            for (direction, side, peer) in [("ingress", "from", client), ("egress", "to", server)] {
                let port = MEASURED_PORT + 1 + rejected_ports.len() as u16;
                rejected_ports.push(port);
                let mut last =
                    vec![json!({"action": "Reject", side: pods, "ports": [{"port": port}]})];
                if priority == policies {
                    // A range, so that an ingress probe gets past the client's egress rules.
                    let ports = json!([{"port": MEASURED_PORT, "endPort": LAST_ALLOWED_PORT}]);
                    last.push(json!({"action": "Allow", side: pods, "ports": ports}));
                }
                let others = serials.by_ref().take(count / policies / 2 - last.len());
                spec[direction] = others
                    .map(|serial| other_rule(serial, side, peer))
                    .chain(last)
                    .collect();
            }
            specs.push(spec);
        }
        Self {
            specs,
            rejected_ports,
        }
    }
}

fn other_rule(serial: usize, side: &str, peer: IpAddr) -> Value {
    let action = ["Drop", "Allow", "Reject"][serial % 3];
    let mut rule = json!({"action": action, "ports": [{"port": FIRST_OTHER_PORT + 2 * serial}]});
    let (address, host_bits) = match (serial % 10, peer) {
        (0, _) => return rule,
        (1, _) => (peer, serial / 10 % 16),
        (_, IpAddr::V4(_)) => {
            let first = Ipv4Addr::new(100, 64, 0, 0).to_bits();
            (
                Ipv4Addr::from_bits(first + 256 * serial as u32).into(),
                serial % 8,
            )
        }
        (_, IpAddr::V6(_)) => (
            Ipv6Addr::new(0xfd5e, 0xb, serial as u16, 0, 0, 0, 0, 0).into(),
            64,
        ),
    };
    let length = IpNet::from(address).max_prefix_len() - host_bits as u8;
    rule[side] = json!([{"ipBlock": {"cidr": IpNet::new_assert(address, length).trunc()}}]);
    rule
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_two_rules_share_a_port_and_only_the_last_has_the_measured_one() {
        for (count, peer) in [
            (10, "10.244.0.2"),
            (10_000, "10.244.0.2"),
            (10_000, "fd5e:244::2"),
        ] {
            let peer = peer.parse().unwrap();
            let set = RuleSet::new(count, "app", peer, peer);
            for direction in ["ingress", "egress"] {
                let rules = set
                    .specs
                    .iter()
                    .flat_map(|spec| spec[direction].as_array().unwrap());
                let ports: Vec<_> = rules
                    .map(|rule| rule["ports"][0]["port"].as_u64().unwrap())
                    .collect();
                assert_eq!(ports.len(), count / 2);
                assert_eq!(BTreeSet::from_iter(&ports).len(), ports.len());
                assert_eq!(ports.last(), Some(&MEASURED_PORT.into()));
            }
        }
    }

    #[test]
    fn most_rules_have_a_block_that_joins_no_other() {
        let peer = "10.244.0.2".parse().unwrap();
        let blocks: Vec<IpNet> = (0..10_000)
            .filter_map(|serial| {
                other_rule(serial, "to", peer)["to"][0]["ipBlock"]["cidr"]
                    .as_str()?
                    .parse()
                    .ok()
            })
            .collect();
        assert_eq!(blocks.len(), 9000);
        assert_eq!(IpNet::aggregate(&blocks).len(), 8001);
    }
}
