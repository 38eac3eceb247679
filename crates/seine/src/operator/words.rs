//! How tables name rules, protocols and the ends of connections.

use std::net::SocketAddr;

use seine_api::query::{End, Exposure, Parties, RuleName, RuleRef};
use seine_model::Protocol;

pub const ICMP: u8 = 1;
pub const ICMP_V6: u8 = 58;
/// In characters. JSON has the whole name.
const LONGEST_RULE_NAME: usize = 100;

pub fn rule(rule: &RuleName) -> String {
    match (&rule.name, rule.index) {
        (Some(name), _) => name.chars().take(LONGEST_RULE_NAME).collect(),
        _ if rule.isolation => "<isolation>".to_owned(),
        (None, Some(index)) => format!("{}[{index}]", rule.direction.name().to_lowercase()),
        (None, None) => "<none>".to_owned(),
    }
}

pub fn rule_of_policy(named: &RuleRef) -> String {
    format!("{} {}", named.policy, rule(&named.rule))
}

pub fn protocol(number: u8) -> String {
    match (Protocol::from_number(number), number) {
        (Some(protocol), _) => protocol.name().to_owned(),
        (None, ICMP) => "ICMP".to_owned(),
        (None, ICMP_V6) => "ICMPv6".to_owned(),
        (None, _) => number.to_string(),
    }
}

pub fn exposure(exposure: Exposure) -> &'static str {
    match exposure {
        Exposure::ClusterIp => "ClusterIP",
        Exposure::LoadBalancer => "LoadBalancer",
        Exposure::ExternalIp => "ExternalIP",
        Exposure::NodePort => "NodePort",
    }
}

/// Without a port of zero.
pub fn address(address: SocketAddr) -> String {
    match address.port() {
        0 => address.ip().to_string(),
        _ => address.to_string(),
    }
}

pub fn end(end: &End) -> String {
    match &end.pod {
        Some(pod) => format!("{pod} ({})", address(end.address)),
        None => address(end.address),
    }
}

/// Empty for a connection to no Service.
pub fn service(parties: &Parties) -> String {
    match (&parties.service, parties.dialled) {
        (Some(service), Some(dialled)) => format!("{service} ({dialled})"),
        (Some(service), None) => service.to_string(),
        (None, Some(dialled)) => dialled.to_string(),
        (None, None) => String::new(),
    }
}
