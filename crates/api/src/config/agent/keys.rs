//! Every key of the agent's file, and how each is treated.

use std::time::Duration;

use seine_model::{InterfaceName, PodLink, TunnelKind, wiring};

use super::OvsDatapathType;
use super::draft::{DEFAULT_API_PORT, Draft};
use crate::config::error::{lacks, quoted};
use crate::config::scalar::{self, Parsed, boolean, idle_timeout, mode, number, port, positive};
use crate::config::table::Key::{
    self, Idle, MissingGated, MissingSwitch, MissingUnless, Read, ReadEach, ReadSeveral,
};
use crate::config::table::Shape::{Bool, Mode, Number, Port, Records, Text, Texts};
use crate::config::table::{add, refusal, set};

const MAX_TABLE: u32 = 1 << 24;
const MAX_LOG_RATE: u32 = 1_000_000;

#[rustfmt::skip]
pub const KEYS: &[(&str, Key<Draft>)] = &[
    ("datapath", Read(datapath)),
    ("ebpf.maxConnections", Read(|d, v| set(&mut d.ebpf.max_connections, number(v, 128..=MAX_TABLE)?))),
    ("ebpf.maxServices", Read(|d, v| set(&mut d.ebpf.max_services, number(v, 16..=MAX_TABLE)?))),
    ("ebpf.maxEndpoints", Read(|d, v| set(&mut d.ebpf.max_endpoints, number(v, 16..=MAX_TABLE)?))),
    ("ebpf.maxPolicyEntries", Read(|d, v| set(&mut d.ebpf.max_policy_entries, number(v, 16..=MAX_TABLE)?))),
    ("ebpf.tcpIdleTimeout", Read(|d, v| set(&mut d.ebpf.tcp_idle_timeout, idle_timeout(v)?))),
    ("ebpf.tunnelFastPath", Read(|d, v| set(&mut d.ebpf.tunnel_fast_path, boolean(v)?))),
    ("ebpf.udpIdleTimeout", Read(|d, v| set(&mut d.ebpf.udp_idle_timeout, idle_timeout(v)?))),
    ("ovs.maxConnections", Read(|d, v| set(&mut d.ovs.max_connections, number(v, 128..=MAX_TABLE)?))),
    ("ovs.maxPolicyFlows", Read(|d, v| set(&mut d.ovs.max_policy_flows, number(v, 16..=MAX_TABLE)?))),
    ("ovs.tcpIdleTimeout", Read(|d, v| set(&mut d.ovs.tcp_idle_timeout, idle_timeout(v)?))),
    ("ovs.udpIdleTimeout", Read(|d, v| set(&mut d.ovs.udp_idle_timeout, idle_timeout(v)?))),
    ("ovsBridge", Read(ovs_bridge)),
    ("ovsDatapathType", Read(ovs_datapath_type)),
    ("ovsRunDir", Read(ovs_run_dir)),

    ("trafficEncapMode", Read(encap_mode)),
    ("tunnelType", Read(tunnel_type)),
    ("tunnelPort", Read(|d, v| set(&mut d.tunnel_port, port(v)?))),
    ("tunnelCsum", Read(|d, v| set(&mut d.tunnel_checksum, boolean(v)?))),
    ("noSNAT", Read(|d, v| set(&mut d.snat, !boolean(v)?))),
    ("snatFullyRandomPorts", Read(random_ports)),
    ("defaultMTU", Read(|d, v| set(&mut d.default_mtu, scalar::mtu(v)?))),
    ("disableTXChecksumOffload", Read(|d, v| set(&mut d.tx_checksum_offload, !boolean(v)?))),
    ("hostGateway", Read(gateway)),
    ("transportInterface", Read(transport_interface)),
    ("transportInterfaceCIDRs", ReadEach(|d, v| add(&mut d.transport_cidrs, scalar::cidr(v)?))),

    ("kubeAPIServerOverride", ReadSeveral(|d, v| scalar::api_servers(&mut d.api_servers, v))),
    ("clientConnection.kubeconfig", Read(|d, v| set(&mut d.kubeconfig, Some(v.into())))),
    ("apiPort", Read(|d, v| set(&mut d.api_port, port(v)?.unwrap_or(DEFAULT_API_PORT)))),
    ("enablePrometheusMetrics", Read(|d, v| set(&mut d.metrics, boolean(v)?))),

    ("antreaProxy.enable", Read(|d, v| boolean(v).map(|on| d.proxy_enabled &= on))),
    ("antreaProxy.skipServices", ReadEach(|d, v| add(&mut d.proxy.skip_services, scalar::skip_service(v)?))),
    ("antreaProxy.serviceProxyName", Read(|d, v| set(&mut d.proxy.service_proxy_name, Some(scalar::label_value(v)?)))),
    ("antreaProxy.proxyAll", Read(|d, v| set(&mut d.proxy_all, boolean(v)?))),
    ("antreaProxy.nodePortAddresses", ReadEach(|d, v| add(&mut d.node_port_addresses, scalar::cidr(v)?))),
    ("antreaProxy.proxyLoadBalancerIPs", Read(|d, v| set(&mut d.load_balancer_ips, boolean(v)?))),
    ("antreaProxy.disableServiceHealthCheckServer", Read(|d, v| set(&mut d.health_server, !boolean(v)?))),
    ("antreaProxy.serviceHealthCheckServerBindAddress", Read(|d, v| set(&mut d.health_bind_address, scalar::bind_address(v)?))),

    ("nodePortLocal.enable", Read(|d, v| set(&mut d.node_port_local_enabled, boolean(v)?))),
    ("nodePortLocal.portRange", Read(|d, v| set(&mut d.local_port_range, scalar::port_range(v)?))),
    ("hostPort.enable", Read(|d, v| set(&mut d.host_ports, boolean(v)?))),

    ("networkPolicy.failOpen", Read(|d, v| set(&mut d.policy.fail_open, boolean(v)?))),
    ("serviceCIDR", Read(|d, v| set(&mut d.service_cidr_v4, scalar::cidr_v4(v)?))),
    ("serviceCIDRv6", Read(|d, v| set(&mut d.service_cidr_v6, Some(scalar::cidr_v6(v)?)))),
    ("packetInRate", Read(log_rate)),
    ("auditLogging.maxSize", Read(log_size)),
    ("auditLogging.maxBackups", Read(|d, v| set(&mut d.policy.log.max_backups, positive(v, u32::MAX)?))),
    ("auditLogging.maxAge", Read(|d, v| set(&mut d.policy.log.max_age, positive(v, u32::MAX)?.map(days)))),
    ("auditLogging.compress", Read(|d, v| set(&mut d.policy.log.compress, boolean(v)?))),

    ("egress.exceptCIDRs", ReadEach(|d, v| add(&mut d.egress.except_cidrs, scalar::cidr(v)?))),
    ("egress.maxEgressIPsPerNode", Read(max_egress_ips)),
    ("egress.snatFullyRandomPorts", Read(|d, v| set(&mut d.egress.mode.fully_random_ports, boolean(v)?))),
    ("egress.fallbackToNodeIP", Read(|d, v| set(&mut d.egress.mode.fallback_to_node, boolean(v)?))),
    ("clusterPort", Read(cluster_port)),
    ("memberlist.gossipVerifyIncoming", Read(verify_gossip)),
    ("memberlist.gossipVerifyOutgoing", Read(verify_gossip)),

    ("antreaProxy.defaultLoadBalancerMode", MissingUnless("DSR, or any load balancer mode but NAT", &["nat"])),
    ("multicast.enable", MissingGated("multicast", "Multicast")),
    ("flowExporter.enable", MissingGated("the flow exporter", "FlowExporter")),
    ("multicluster.enableGateway", MissingGated("multi-cluster", "Multicluster")),
    ("multicluster.enablePodToPodConnectivity", MissingGated("multi-cluster", "Multicluster")),
    ("multicluster.enableStretchedNetworkPolicy", MissingGated("multi-cluster", "Multicluster")),
    ("enableBridgingMode", MissingSwitch("bridging mode")),
    ("trafficEncryptionMode", MissingUnless("traffic encryption", &["none"])),
    ("nodeType", MissingUnless("hosts outside the cluster", &["k8sNode"])),
    ("cniSocket", MissingUnless("moving the CNI socket", &["/run/seine/cni.sock", "/var/run/antrea/cni.sock"])),
    ("tlsCipherSuites", MissingUnless("TLS on apiPort", &[])),
    ("tlsMinVersion", MissingUnless("TLS on apiPort", &[])),

    // Seine reaches the same end without these.
    ("hostProcPathPrefix", Idle(Text)),
    ("hostNetworkMode", Idle(Mode(&["iptables", "nftables"]))),

    // On in Antrea by default, so only "off" is a request, and Seine does not have it.
    ("hostNetworkAcceleration.enable", Idle(Bool)),

    // These tune features that are off.
    ("antreaClientConnection.kubeconfig", Idle(Text)),
    ("antreaClientConnection.qps", Idle(Text)),
    ("antreaClientConnection.burst", Idle(Number)),
    ("antreaClientConnection.acceptContentTypes", Idle(Text)),
    ("antreaClientConnection.acceptcontenttypes", Idle(Text)),
    ("antreaClientConnection.contentType", Idle(Text)),
    ("antreaClientConnection.contenttype", Idle(Text)),
    ("dnsServerOverride", Idle(Text)),
    ("fqdnCacheMinTTL", Idle(Number)),
    ("egress.uniqueMACForSubInterfaces", Idle(Bool)),
    ("externalNode.externalNodeNamespace", Idle(Text)),
    ("externalNode.policyBypassRules", Idle(Records(&["direction", "protocol", "cidr", "port"]))),
    ("flowExporter.activeFlowExportTimeout", Idle(Text)),
    ("flowExporter.flowCollectorAddr", Idle(Text)),
    ("flowExporter.flowPollInterval", Idle(Text)),
    ("flowExporter.idleFlowExportTimeout", Idle(Text)),
    ("flowExporter.protocolFilter", Idle(Texts)),
    ("activeFlowExportTimeout", Idle(Text)),
    ("flowCollectorAddr", Idle(Text)),
    ("flowPollInterval", Idle(Text)),
    ("idleFlowExportTimeout", Idle(Text)),
    ("ipsec.authenticationMode", Idle(Mode(&["psk", "cert"]))),
    ("wireGuard.port", Idle(Port)),
    ("multicast.igmpQueryInterval", Idle(Text)),
    ("multicast.igmpQueryVersions", Idle(Texts)),
    ("multicast.multicastInterfaces", Idle(Texts)),
    ("multicluster.namespace", Idle(Text)),
    ("multicluster.trafficEncryptionMode", Idle(Mode(&["none", "wireGuard"]))),
    ("multicluster.wireGuard.port", Idle(Port)),
    ("podCIDRs", Idle(Text)),
    ("secondaryNetwork.ovsBridges", Idle(Records(&["bridgeName", "physicalInterfaces", "enableMulticastSnooping"]))),
];

fn datapath(draft: &mut Draft, text: &str) -> Parsed<()> {
    match text {
        "ebpf" | "ovs" => set(&mut draft.on_ovs, text == "ovs"),
        _ => Err(scalar::none_of(text, &["ebpf", "ovs"])),
    }
}

fn ovs_bridge(draft: &mut Draft, text: &str) -> Parsed<()> {
    if !draft.on_ovs {
        return Ok(());
    }
    let name = new_link(text)?;
    // Open vSwitch names its datapaths' links so, and the agent its own.
    if ["ovs-system", "ovs-netdev"].contains(&text) || text.starts_with("seine-") {
        return Err(format!("the name {} is reserved", quoted(text)));
    }
    // It also names a socket, and Open vSwitch's tools read other marks as options or addresses.
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if !text.starts_with(|c: char| c.is_ascii_alphanumeric()) || !text.chars().all(plain) {
        return Err(format!(
            "{} is not a bridge's name: start with a letter or digit, and use only those, \"-\", \
             \"_\" and \".\"",
            quoted(text)
        ));
    }
    set(&mut draft.ovs.bridge, name)
}

fn ovs_datapath_type(draft: &mut Draft, text: &str) -> Parsed<()> {
    match text {
        "system" => set(&mut draft.ovs.datapath_type, OvsDatapathType::System),
        "netdev" => set(&mut draft.ovs.datapath_type, OvsDatapathType::Netdev),
        _ => Err(scalar::none_of(text, &["system", "netdev"])),
    }
}

fn ovs_run_dir(draft: &mut Draft, text: &str) -> Parsed<()> {
    if draft.on_ovs && !text.starts_with('/') {
        return Err(format!("{} is not an absolute path", quoted(text)));
    }
    set(&mut draft.ovs.run_dir, text.into())
}

fn encap_mode(draft: &mut Draft, text: &str) -> Parsed<()> {
    match mode(text, &["encap", "noEncap", "hybrid", "networkPolicyOnly"]) {
        Ok("encap") => set(&mut draft.encapsulate, true),
        Ok("noEncap") => set(&mut draft.encapsulate, false),
        Ok(_) => Err(refusal(text, "this mode", &["encap or noEncap"])),
        Err(_) => Err(scalar::none_of(text, &["encap", "noEncap"])),
    }
}

fn tunnel_type(draft: &mut Draft, text: &str) -> Parsed<()> {
    match text {
        "vxlan" => set(&mut draft.tunnel_kind, TunnelKind::Vxlan),
        "geneve" => set(&mut draft.tunnel_kind, TunnelKind::Geneve),
        "gre" | "stt" if !draft.encapsulate => Ok(()),
        "gre" | "stt" => Err(refusal(text, "this tunnel", &["vxlan or geneve"])),
        _ => Err(scalar::none_of(text, &["vxlan", "geneve"])),
    }
}

fn gateway(draft: &mut Draft, text: &str) -> Parsed<()> {
    set(&mut draft.gateway, new_link(text)?)
}

/// The name of a link that Seine is to make.
fn new_link(text: &str) -> Parsed<InterfaceName> {
    // "all" and "default" name sysctl folders, so the kernel gives them to no link.
    let taken = [wiring::GATEWAY_PORT, wiring::TUNNEL, "lo", "all", "default"];
    if taken.contains(&text) || PodLink::from_name(text).is_some() {
        return Err(format!("the name {} is taken", quoted(text)));
    }
    scalar::interface(text)
}

fn transport_interface(draft: &mut Draft, text: &str) -> Parsed<()> {
    if [wiring::GATEWAY_PORT, wiring::TUNNEL, draft.gateway.as_str()].contains(&text) {
        return Err(format!(
            "{} is a link that Seine makes (see hostGateway); name the one that reaches other Nodes",
            quoted(text)
        ));
    }
    set(
        &mut draft.transport_interface,
        Some(scalar::interface(text)?),
    )
}

/// It is the default of `egress.snatFullyRandomPorts` too, whose row comes later.
fn random_ports(draft: &mut Draft, text: &str) -> Parsed<()> {
    let on = boolean(text)?;
    draft.egress.mode.fully_random_ports = on;
    set(&mut draft.masquerade.fully_random_ports, on)
}

/// 0 is the default, as in Antrea.
fn max_egress_ips(draft: &mut Draft, text: &str) -> Parsed<()> {
    match number(text, 0..=u8::MAX)? {
        0 => Ok(()),
        count => set(&mut draft.egress.max_ips_per_node, count),
    }
}

fn cluster_port(draft: &mut Draft, text: &str) -> Parsed<()> {
    let port = port(text)?.unwrap_or(draft.egress.cluster_port);
    if draft.has_egress() && draft.tunnel().is_some_and(|tunnel| tunnel.port == port) {
        return Err(format!(
            "UDP port {port} is the tunnel's (see tunnelPort); choose another"
        ));
    }
    set(&mut draft.egress.cluster_port, port)
}

fn verify_gossip(draft: &mut Draft, text: &str) -> Parsed<()> {
    match boolean(text)? || !draft.has_egress() {
        true => Ok(()),
        false => Err(format!("{}; set it to true", lacks("unencrypted gossip"))),
    }
}

/// 0 is the default rate, as in Antrea.
fn log_rate(draft: &mut Draft, text: &str) -> Parsed<()> {
    if let Some(rate) = positive(text, MAX_LOG_RATE)? {
        draft.policy.log_rate = rate;
    }
    Ok(())
}

/// In MiB. 0 is the default size, as in Antrea.
fn log_size(draft: &mut Draft, text: &str) -> Parsed<()> {
    if let Some(mebibytes) = positive(text, u32::MAX)? {
        draft.policy.log.max_bytes = u64::from(mebibytes) << 20;
    }
    Ok(())
}

fn days(count: u32) -> Duration {
    Duration::from_hours(24 * u64::from(count))
}
