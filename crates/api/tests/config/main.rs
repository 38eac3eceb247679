//! The config files, as users write them and as the chart renders them.

#![cfg(test)]

mod api_servers;
mod chart;
mod controller;
mod egress;
mod files;
mod keys;
mod outside;
mod ovs;
mod release;
mod workloads;

use std::time::Duration;

use seine_api::config::{
    AgentConfig, AuditLogConfig, DatapathConfig, EbpfConfig, EgressConfig, PolicyConfig,
    ProxyAllConfig, ProxyConfig, SkipService,
};
use seine_model::policy::PortRange;
use seine_model::{EgressMode, Masquerade, Mtu, TransportSelector, Tunnel, TunnelKind};

const DEFAULTS: &str = include_str!("defaults.conf");
const TUNED: &str = include_str!("tuned.conf");

/// What [`TUNED`] says.
fn tuned() -> AgentConfig {
    AgentConfig {
        datapath: DatapathConfig::Ebpf(EbpfConfig {
            max_connections: 1 << 24,
            max_services: 1000,
            max_endpoints: 2000,
            max_policy_entries: 3000,
            tunnel_fast_path: false,
            tcp_idle_timeout: Duration::from_mins(90),
            udp_idle_timeout: Duration::from_millis(1500),
        }),
        gateway: "antrea-gw0".parse().unwrap(),
        tunnel: Some(Tunnel {
            kind: TunnelKind::Geneve,
            port: 7000,
            checksum: true,
        }),
        masquerade: Some(Masquerade {
            fully_random_ports: true,
        }),
        default_mtu: Some(Mtu::try_from(1400).unwrap()),
        tx_checksum_offload: false,
        transport: Some(TransportSelector::Cidrs(vec![
            "198.18.0.0/24".parse().unwrap(),
            "fd5e:1::/64".parse().unwrap(),
        ])),
        api_servers: vec!["https://198.18.0.10:6443".to_owned()],
        kubeconfig: Some("/etc/seine/kubeconfig".into()),
        api_port: 10360,
        metrics: false,
        node_port_local: Some(PortRange::new(40000, 41000).unwrap()),
        host_ports: false,
        notices: Vec::new(),
        proxy: Some(ProxyConfig {
            all: Some(ProxyAllConfig {
                node_port_addresses: vec!["198.18.0.0/24".parse().unwrap()],
                load_balancer_ips: false,
                health_address: Some("[::1]:10266".parse().unwrap()),
            }),
            skip_services: vec![
                SkipService::ClusterIp("10.96.0.10".parse().unwrap()),
                SkipService::Name {
                    namespace: "kube-system".to_owned(),
                    name: "kube-dns".to_owned(),
                },
            ],
            service_proxy_name: Some("seine".to_owned()),
            prefer_same_node: false,
        }),
        policy: PolicyConfig {
            fail_open: true,
            log_rate: 100,
            log: AuditLogConfig {
                max_bytes: 5000 << 20,
                max_backups: Some(7),
                max_age: Some(Duration::from_hours(48)),
                compress: false,
            },
        },
        egress: Some(EgressConfig {
            except_cidrs: vec![
                "198.51.100.0/24".parse().unwrap(),
                "2001:db8::/32".parse().unwrap(),
            ],
            max_ips_per_node: 10,
            mode: EgressMode {
                fallback_to_node: true,
                fully_random_ports: false,
            },
            cluster_port: 10361,
        }),
        service_cidrs: vec![
            "172.20.0.0/16".parse().unwrap(),
            "fd5e:96::/112".parse().unwrap(),
        ],
    }
}

#[track_caller]
fn load(file: impl AsRef<[u8]>) -> AgentConfig {
    match AgentConfig::parse(file.as_ref()) {
        Ok(config) => config,
        Err(error) => panic!("{error}\nin:\n{}", String::from_utf8_lossy(file.as_ref())),
    }
}

#[track_caller]
fn refusal(file: impl AsRef<[u8]>) -> String {
    match AgentConfig::parse(file.as_ref()) {
        Ok(_) => panic!("loaded:\n{}", String::from_utf8_lossy(file.as_ref())),
        Err(error) => error.to_string(),
    }
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, start: &str, cause: &str) {
    let message = refusal(file);
    assert!(
        message.starts_with(start) && message.contains(cause),
        "expected {start:?} and {cause:?} in {message:?}"
    );
}

/// A one-line file that sets a dotted key.
fn setting(path: &str, value: &str) -> String {
    path.rsplit('.')
        .fold(value.to_owned(), |inner, key| format!("{{{key}: {inner}}}"))
}
