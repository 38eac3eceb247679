//! The Pod annotation that load balancers read, byte for byte as Antrea writes it.

use std::net::IpAddr;

use seine_model::{Family, Frontend, HostPort, Protocol};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const KEY: &str = "nodeportlocal.antrea.io";

/// One way to a Pod's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub pod_port: u16,
    pub node_ip: IpAddr,
    pub node_port: u16,
    pub protocol: Protocol,
}

impl Entry {
    pub fn port(self) -> HostPort {
        HostPort {
            frontend: Frontend::on_node(Family::of(self.node_ip), self.node_port, self.protocol),
            port: self.pod_port,
        }
    }
}

/// The order of the fields is Antrea's.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Json {
    pod_port: u16,
    #[serde(rename = "nodeIP")]
    node_ip: IpAddr,
    node_port: u16,
    protocol: String,
    /// Antrea wrote none before it had IPv6.
    #[serde(with = "FamilyName", default = "ipv4")]
    ip_family: Family,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Family")]
pub enum FamilyName {
    #[serde(rename = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    V6,
}

fn ipv4() -> Family {
    Family::V4
}

/// `None` for no entries: the Pod then has no annotation at all.
pub fn render(mut entries: Vec<Entry>) -> Option<String> {
    if entries.is_empty() {
        return None;
    }
    entries.sort_by_key(|it| (it.node_port, Family::of(it.node_ip), it.protocol));
    let json = entries.into_iter().map(|entry| Json {
        pod_port: entry.pod_port,
        node_ip: entry.node_ip,
        node_port: entry.node_port,
        protocol: entry.protocol.name().to_ascii_lowercase(),
        ip_family: Family::of(entry.node_ip),
    });
    serde_json::to_string(&Vec::from_iter(json)).ok()
}

/// The valid entries of `text`. Anyone who can edit the Pod may have written it.
pub fn parse(text: &str) -> Vec<Entry> {
    let entries: Vec<Value> = serde_json::from_str(text).unwrap_or_default();
    let entry = |entry| {
        let entry: Json = serde_json::from_value(entry).ok()?;
        Some(Entry {
            pod_port: entry.pod_port,
            node_ip: entry.node_ip,
            node_port: entry.node_port,
            protocol: Protocol::from_name(&entry.protocol.to_ascii_uppercase())?,
        })
    };
    entries.into_iter().filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(text: &str) -> Vec<String> {
        let ports = parse(text).into_iter().map(Entry::port);
        Vec::from_iter(ports.map(|it| format!("{} {}", it.frontend, it.port)))
    }

    #[test]
    fn the_text_is_antreas_and_is_ordered_by_node_port_then_family() {
        let entry = |node_ip: &str, node_port, protocol| Entry {
            pod_port: 8080,
            node_ip: node_ip.parse().unwrap(),
            node_port,
            protocol,
        };
        let text = render(vec![
            entry("198.18.0.1", 61001, Protocol::Tcp),
            entry("fd5e::1", 61000, Protocol::Tcp),
            entry("198.18.0.1", 61000, Protocol::Udp),
        ]);
        let expected = concat!(
            r#"[{"podPort":8080,"nodeIP":"198.18.0.1","nodePort":61000,"protocol":"udp","ipFamily":"IPv4"},"#,
            r#"{"podPort":8080,"nodeIP":"fd5e::1","nodePort":61000,"protocol":"tcp","ipFamily":"IPv6"},"#,
            r#"{"podPort":8080,"nodeIP":"198.18.0.1","nodePort":61001,"protocol":"tcp","ipFamily":"IPv4"}]"#,
        );
        assert_eq!(text.as_deref(), Some(expected));
        assert_eq!(named(expected)[1], "[::]:61000/TCP 8080");
        assert_eq!(render(Vec::new()), None);
    }

    #[test]
    fn an_older_entry_is_read_and_a_bad_one_is_passed_over() {
        let text = r#"[
            {"podPort":80,"nodeIP":"198.18.0.1","nodePort":70000,"protocol":"tcp"},
            {"podPort":80,"nodeIP":"198.18.0.1","nodePort":61000,"protocol":"icmp"},
            7,
            {"podPort":80,"nodeIP":"198.18.0.1","nodePort":61002,"protocol":"tcp","protocols":["tcp"]}
        ]"#;
        assert_eq!(named(text), ["0.0.0.0:61002/TCP 80"]);
        for nonsense in ["", "{}", "[", "null"] {
            assert!(named(nonsense).is_empty());
        }
    }

    #[test]
    fn what_is_read_from_any_text_can_be_written_and_read_again() {
        let sample = r#"[{"podPort":80,"nodeIP":"fd5e::1","nodePort":61000,"protocol":"udp","ipFamily":"IPv6"}]"#;
        let json = seine_damage::json(serde_json::from_str(sample).unwrap(), 1000);
        for text in json
            .map(|it| it.to_string())
            .chain(seine_damage::text(sample, 1000))
        {
            let entries = parse(&text);
            assert_eq!(parse(&render(entries.clone()).unwrap_or_default()), entries);
        }
    }
}
