//! Every key of the config file, and how each is treated.
//!
//! A new feature changes its keys' rows from `Missing…` or `Idle` to `Read`.

use seine_model::{PodLink, TunnelKind, wiring};

use super::draft::{DEFAULT_API_PORT, Draft};
use super::error::{lacks, quoted};
use super::scalar::{self, Parsed, boolean, idle_timeout, mode, number, port};

pub type Setter = fn(&mut Draft, &str) -> Parsed<()>;

pub enum Key {
    /// A single value that has an effect.
    Read(Setter),
    /// A list whose entries have an effect.
    ReadEach(Setter),
    /// Asks for nothing: it tunes a feature that is off, or turns off what Seine lacks.
    Idle(Shape),
    /// True asks for this missing feature, unless the function finds the feature off all the same.
    MissingSwitch(&'static str, fn(&Draft) -> bool),
    /// Any value but the listed ones asks for this missing feature.
    MissingUnless(&'static str, &'static [&'static str]),
}

/// What the value of an idle key must look like.
pub enum Shape {
    Bool,
    Number,
    Port,
    Text,
    Mode(&'static [&'static str]),
    Cidrs,
    Texts,
    /// A list of maps with these keys.
    Records(&'static [&'static str]),
}

use Key::{Idle, MissingSwitch, MissingUnless, Read, ReadEach};
use Shape::{Bool, Cidrs, Mode, Number, Port, Records, Text, Texts};

const MAX_TABLE: u32 = 1 << 24;
const JSON: &[&str] = &["application/json"];

/// Applied in this order, whatever the file's, so a row may depend on the rows above it.
#[rustfmt::skip]
pub const KEYS: &[(&str, Key)] = &[
    ("datapath", Read(datapath)),
    ("ebpf.maxConnections", Read(|d, v| set(&mut d.ebpf.max_connections, number(v, 128..=MAX_TABLE)?))),
    ("ebpf.maxServices", Read(|d, v| set(&mut d.ebpf.max_services, number(v, 16..=MAX_TABLE)?))),
    ("ebpf.maxEndpoints", Read(|d, v| set(&mut d.ebpf.max_endpoints, number(v, 16..=MAX_TABLE)?))),
    ("ebpf.tcpIdleTimeout", Read(|d, v| set(&mut d.ebpf.tcp_idle_timeout, idle_timeout(v)?))),
    ("ebpf.udpIdleTimeout", Read(|d, v| set(&mut d.ebpf.udp_idle_timeout, idle_timeout(v)?))),

    ("trafficEncapMode", Read(encap_mode)),
    ("tunnelType", Read(tunnel_type)),
    ("tunnelPort", Read(|d, v| set(&mut d.tunnel_port, port(v)?))),
    ("tunnelCsum", Read(|d, v| set(&mut d.tunnel_checksum, boolean(v)?))),
    ("noSNAT", Read(|d, v| set(&mut d.snat, !boolean(v)?))),
    ("snatFullyRandomPorts", Read(|d, v| set(&mut d.masquerade.fully_random_ports, boolean(v)?))),
    ("defaultMTU", Read(|d, v| set(&mut d.default_mtu, scalar::mtu(v)?))),
    ("disableTXChecksumOffload", Read(|d, v| set(&mut d.tx_checksum_offload, !boolean(v)?))),
    ("hostGateway", Read(gateway)),
    ("transportInterface", Read(transport_interface)),
    ("transportInterfaceCIDRs", ReadEach(|d, v| add(&mut d.transport_cidrs, scalar::cidr(v)?))),

    ("kubeAPIServerOverride", Read(|d, v| set(&mut d.api_server, Some(scalar::api_server(v)?)))),
    ("clientConnection.kubeconfig", Read(|d, v| set(&mut d.kubeconfig, Some(v.into())))),
    ("apiPort", Read(|d, v| set(&mut d.api_port, port(v)?.unwrap_or(DEFAULT_API_PORT)))),
    ("enablePrometheusMetrics", Read(|d, v| set(&mut d.metrics, boolean(v)?))),

    ("antreaProxy.enable", Read(|d, v| boolean(v).map(|on| d.proxy_enabled &= on))),
    ("antreaProxy.skipServices", ReadEach(|d, v| add(&mut d.proxy.skip_services, scalar::skip_service(v)?))),
    ("antreaProxy.serviceProxyName", Read(|d, v| set(&mut d.proxy.service_proxy_name, Some(scalar::label_value(v)?)))),

    ("antreaProxy.proxyAll", MissingSwitch("proxying for Nodes and outside clients", |d| !d.proxy_enabled)),
    ("antreaProxy.defaultLoadBalancerMode", MissingUnless("other load balancer modes", &["nat"])),
    ("nodePortLocal.enable", MissingSwitch("NodePortLocal", |d| d.closes("NodePortLocal"))),
    ("multicast.enable", MissingSwitch("multicast", |d| d.closes("Multicast"))),
    ("flowExporter.enable", MissingSwitch("the flow exporter", |d| d.closes("FlowExporter"))),
    ("multicluster.enableGateway", MissingSwitch("multi-cluster", |d| d.closes("Multicluster"))),
    ("multicluster.enablePodToPodConnectivity", MissingSwitch("multi-cluster", |d| d.closes("Multicluster"))),
    ("multicluster.enableStretchedNetworkPolicy", MissingSwitch("multi-cluster", |d| d.closes("Multicluster"))),
    ("enableBridgingMode", MissingSwitch("bridging mode", |_| false)),
    ("trafficEncryptionMode", MissingUnless("traffic encryption", &["none"])),
    ("nodeType", MissingUnless("hosts outside the cluster", &["k8sNode"])),
    ("cniSocket", MissingUnless("moving the CNI socket", &["/run/seine/cni.sock", "/var/run/antrea/cni.sock"])),
    ("ovsDatapathType", MissingUnless("Open vSwitch", &["system"])),
    ("tlsCipherSuites", MissingUnless("TLS on apiPort", &[])),
    ("tlsMinVersion", MissingUnless("TLS on apiPort", &[])),
    ("clientConnection.qps", MissingUnless("a rate limit on API requests", &["0", "0.0"])),
    ("clientConnection.burst", MissingUnless("a rate limit on API requests", &["0"])),
    // Kubernetes documents these two in camel case, and Antrea reads them in lower case.
    ("clientConnection.acceptContentTypes", MissingUnless("other API encodings", JSON)),
    ("clientConnection.acceptcontenttypes", MissingUnless("other API encodings", JSON)),
    ("clientConnection.contentType", MissingUnless("other API encodings", JSON)),
    ("clientConnection.contenttype", MissingUnless("other API encodings", JSON)),

    // Seine reaches the same end without these.
    ("serviceCIDR", Idle(Text)),
    ("serviceCIDRv6", Idle(Text)),
    ("hostProcPathPrefix", Idle(Text)),
    ("hostNetworkMode", Idle(Mode(&["iptables", "nftables"]))),

    // On in Antrea by default, so only "off" is a request, and Seine has neither.
    ("antreaProxy.proxyLoadBalancerIPs", Idle(Bool)),
    ("hostNetworkAcceleration.enable", Idle(Bool)),

    // These tune features that are off.
    ("antreaClientConnection.kubeconfig", Idle(Text)),
    ("antreaClientConnection.qps", Idle(Text)),
    ("antreaClientConnection.burst", Idle(Number)),
    ("antreaClientConnection.acceptContentTypes", Idle(Text)),
    ("antreaClientConnection.acceptcontenttypes", Idle(Text)),
    ("antreaClientConnection.contentType", Idle(Text)),
    ("antreaClientConnection.contenttype", Idle(Text)),
    ("antreaProxy.nodePortAddresses", Idle(Texts)),
    ("antreaProxy.disableServiceHealthCheckServer", Idle(Bool)),
    ("antreaProxy.serviceHealthCheckServerBindAddress", Idle(Text)),
    ("auditLogging.compress", Idle(Bool)),
    ("auditLogging.maxAge", Idle(Number)),
    ("auditLogging.maxBackups", Idle(Number)),
    ("auditLogging.maxSize", Idle(Number)),
    ("clusterPort", Idle(Port)),
    ("memberlist.gossipVerifyIncoming", Idle(Bool)),
    ("memberlist.gossipVerifyOutgoing", Idle(Bool)),
    ("dnsServerOverride", Idle(Text)),
    ("fqdnCacheMinTTL", Idle(Number)),
    ("egress.exceptCIDRs", Idle(Cidrs)),
    ("egress.maxEgressIPsPerNode", Idle(Number)),
    ("egress.snatFullyRandomPorts", Idle(Bool)),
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
    ("nodePortLocal.portRange", Idle(Text)),
    ("ovsBridge", Idle(Text)),
    ("ovsRunDir", Idle(Text)),
    ("packetInRate", Idle(Number)),
    ("podCIDRs", Idle(Text)),
    ("secondaryNetwork.ovsBridges", Idle(Records(&["bridgeName", "physicalInterfaces", "enableMulticastSnooping"]))),
];

impl Key {
    pub fn is_list(&self) -> bool {
        matches!(self, ReadEach(_) | Idle(Cidrs | Texts | Records(_)))
    }

    /// Takes the key's value, or one entry of its list.
    pub fn apply(&self, draft: &mut Draft, text: &str) -> Parsed<()> {
        match self {
            Read(read) | ReadEach(read) => read(draft, text),
            Idle(Bool) => boolean(text).map(drop),
            Idle(Number) => number(text, 0..=u32::MAX).map(drop),
            Idle(Port) => port(text).map(drop),
            Idle(Mode(names)) => mode(text, names).map(drop),
            Idle(Cidrs) => scalar::cidr(text).map(drop),
            Idle(Text | Texts | Records(_)) => Ok(()),
            MissingSwitch(feature, off_anyway) => match boolean(text)? && !off_anyway(draft) {
                true => Err(format!("{}; set it to false", lacks(feature))),
                false => Ok(()),
            },
            MissingUnless(_, harmless) if mode(text, harmless).is_ok() => Ok(()),
            MissingUnless(feature, harmless) => Err(refusal(text, feature, harmless)),
        }
    }
}

fn refusal(text: &str, feature: &str, instead: &[&str]) -> String {
    let (text, lacks) = (quoted(text), lacks(feature));
    match instead.first() {
        Some(instead) => format!("{text} is refused: {lacks}; use {instead}"),
        None => format!("{text} is refused: {lacks}; leave it empty"),
    }
}

fn set<T>(field: &mut T, value: T) -> Parsed<()> {
    *field = value;
    Ok(())
}

fn add<T>(list: &mut Vec<T>, value: T) -> Parsed<()> {
    list.push(value);
    Ok(())
}

fn datapath(_: &mut Draft, text: &str) -> Parsed<()> {
    match text {
        "ebpf" => Ok(()),
        "ovs" => Err(refusal(text, "the Open vSwitch datapath", &["ebpf"])),
        _ => Err(scalar::none_of(text, &["ebpf"])),
    }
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
    // "all" and "default" name sysctl folders, so the kernel gives them to no link.
    let taken = [wiring::GATEWAY_PORT, wiring::TUNNEL, "lo", "all", "default"];
    if taken.contains(&text) || PodLink::from_name(text).is_some() {
        return Err(format!("the name {} is taken", quoted(text)));
    }
    set(&mut draft.gateway, scalar::interface(text)?)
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
