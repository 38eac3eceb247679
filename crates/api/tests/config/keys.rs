//! What each of the agent's keys and gates does.

use seine_api::config::AgentConfig;
use seine_model::{Masquerade, TransportSelector, Tunnel, TunnelKind};

use crate::{DEFAULTS, TUNED, assert_refused, load, setting, tuned};

#[test]
fn the_default_is_vxlan_with_masquerade_and_the_proxy() {
    let config = AgentConfig::default();
    let vxlan = Tunnel {
        kind: TunnelKind::Vxlan,
        port: 4789,
        checksum: false,
    };
    assert_eq!(config.tunnel, Some(vxlan));
    assert_eq!(config.masquerade, Some(Masquerade::default()));
    assert!(config.proxy.unwrap().prefer_same_node);
}

#[test]
fn every_key_at_its_default_changes_nothing() {
    assert_eq!(load(DEFAULTS), AgentConfig::default());
}

/// Its chart renders the other keys as [`DEFAULTS`] has them, and all of the controller's.
#[test]
fn what_antreas_chart_renders_by_default_loads() {
    let mut file: serde_json::Value = serde_saphyr::from_str(DEFAULTS).unwrap();
    let collector = "flow-aggregator/flow-aggregator:14739:grpc";
    for (path, value) in [
        ("/hostGateway", Some("antrea-gw0")),
        ("/tunnelType", Some("geneve")),
        ("/serviceCIDR", Some("")),
        ("/antreaProxy/serviceHealthCheckServerBindAddress", Some("")),
        ("/flowExporter/flowCollectorAddr", Some(collector)),
        ("/antreaProxy/nodePortAddresses", None),
        ("/antreaProxy/skipServices", None),
        ("/egress/exceptCIDRs", None),
        ("/featureGates", None),
        ("/multicast/multicastInterfaces", None),
        ("/secondaryNetwork/ovsBridges", None),
        ("/transportInterfaceCIDRs", None),
    ] {
        *file.pointer_mut(path).unwrap() = value.into();
    }
    let differences = "hostGateway: antrea-gw0\ntunnelType: geneve";
    assert_eq!(load(file.to_string()), load(differences));
}

#[test]
fn every_working_key_reaches_its_field() {
    assert_eq!(load(TUNED), tuned());
}

#[test]
fn port_zero_is_the_default_port() {
    let config = load("tunnelPort: 0\ntunnelType: geneve\napiPort: 0");
    assert_eq!(config.tunnel.unwrap().port, 6081);
    assert_eq!(config.api_port, 10350);
}

#[test]
fn zero_is_the_default_size_or_rate_but_no_limit_on_old_logs() {
    let policy =
        load("packetInRate: 0\nauditLogging: {maxSize: 0, maxBackups: 0, maxAge: 0}").policy;
    assert_eq!((policy.log_rate, policy.log.max_bytes), (5000, 500 << 20));
    assert_eq!((policy.log.max_backups, policy.log.max_age), (None, None));
}

#[test]
fn the_ipv4_service_range_has_a_default_and_the_ipv6_one_none() {
    let ranges = |file| {
        load(file)
            .service_cidrs
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
    };
    assert_eq!(ranges("serviceCIDR: ''"), ["10.96.0.0/12"]);
    assert_eq!(
        ranges("serviceCIDRv6: fd5e:96::1/112"),
        ["10.96.0.0/12", "fd5e:96::/112"]
    );
}

#[test]
fn no_encap_in_any_case_has_no_tunnel() {
    for mode in ["noEncap", "NoEncap", "noencap"] {
        let config = load(format!("tunnelType: gre\ntrafficEncapMode: {mode}"));
        assert_eq!(config.tunnel, None);
    }
}

#[test]
fn no_snat_works_in_both_modes() {
    for mode in ["encap", "noEncap"] {
        let config = load(format!("trafficEncapMode: {mode}\nnoSNAT: true"));
        assert_eq!(config.masquerade, None);
    }
}

#[test]
fn a_named_transport_interface_wins_over_cidrs() {
    let config = load("transportInterface: eth1\ntransportInterfaceCIDRs: [198.18.0.0/24]");
    let eth1 = TransportSelector::Interface("eth1".parse().unwrap());
    assert_eq!(config.transport, Some(eth1));
}

#[test]
fn the_proxy_needs_both_its_key_and_its_gate() {
    for (key, gate) in [(true, true), (true, false), (false, true), (false, false)] {
        let file = format!("antreaProxy: {{enable: {key}}}\nfeatureGates: {{AntreaProxy: {gate}}}");
        assert_eq!(load(file).proxy.is_some(), key && gate);
    }
}

#[test]
fn a_request_for_a_missing_feature_is_refused_by_name() {
    for (path, value) in [
        ("antreaProxy.defaultLoadBalancerMode", "DSR"),
        ("clientConnection.qps", "50"),
        ("cniSocket", "/run/other.sock"),
        ("enableBridgingMode", "true"),
        ("featureGates.AllAlpha", "true"),
        ("flowExporter.enable", "true"),
        ("memberlist.gossipVerifyIncoming", "false"),
        ("memberlist.gossipVerifyOutgoing", "false"),
        ("multicast.enable", "true"),
        ("multicluster.enableGateway", "true"),
        ("multicluster.enablePodToPodConnectivity", "true"),
        ("multicluster.enableStretchedNetworkPolicy", "true"),
        ("nodeType", "externalNode"),
        ("tlsMinVersion", "VersionTLS13"),
        ("trafficEncapMode", "hybrid"),
        ("trafficEncapMode", "networkPolicyOnly"),
        ("trafficEncryptionMode", "ipsec"),
        ("trafficEncryptionMode", "wireGuard"),
        ("tunnelType", "gre"),
        ("tunnelType", "stt"),
    ] {
        let start = format!("line 1: {path}: ");
        assert_refused(setting(path, value), &start, "Seine does not implement");
    }
}

#[test]
fn a_gate_that_is_off_by_default_cannot_be_turned_on() {
    let (_, gates) = DEFAULTS.split_once("featureGates:").unwrap();
    let off = gates
        .lines()
        .filter_map(|line| line.strip_suffix(": false"));
    let accepted: Vec<&str> = off
        .map(str::trim)
        .filter(|gate| {
            let file = setting(&format!("featureGates.{gate}"), "true");
            AgentConfig::parse(file.as_bytes()).is_ok()
        })
        .collect();
    assert_eq!(accepted, ["AllBeta", "NFTablesHostNetworkMode"]);
}

#[test]
fn a_gate_without_a_switch_cannot_be_turned_off() {
    for (gate, cause) in [
        ("EndpointSlice", "locked"),
        ("ServiceTrafficDistribution", "locked"),
        ("TopologyAwareHints", "locked"),
        ("CleanupStaleUDPSvcConntrack", "cannot be turned off"),
    ] {
        let path = format!("featureGates.{gate}");
        assert_refused(setting(&path, "false"), &format!("line 1: {path}: "), cause);
    }
}

#[test]
fn what_asks_for_nothing_loads() {
    for file in [
        "nodePortLocal: {portRange: 40000-41000}",
        "multicast: {enable: true}\nfeatureGates: {Multicast: false}",
        "featureGates: {Multicast: false, Traceflow: false, AntreaPolicy: false}",
        "antreaProxy: {proxyLoadBalancerIPs: false, defaultLoadBalancerMode: NAT}",
        "hostNetworkAcceleration: {enable: false}",
        "hostNetworkMode: nftables\ntrafficEncryptionMode: None",
        "wireGuard: {port: 5000}\nipsec: {authenticationMode: cert}",
        "secondaryNetwork: {ovsBridges: [{bridgeName: br1, physicalInterfaces: [eth1]}]}",
    ] {
        assert_eq!(load(file), AgentConfig::default(), "{file}");
    }
    let proxy_off = "featureGates: {CleanupStaleUDPSvcConntrack: false}\n\
                     antreaProxy: {proxyAll: true, enable: false}";
    assert_eq!(load(proxy_off).proxy, None);
}

#[test]
fn a_bad_value_is_refused_with_what_was_expected() {
    for (path, value, cause) in [
        ("antreaProxy", "false", "expected keys"),
        ("antreaProxy.serviceProxyName", "'a,b!=c'", "label value"),
        ("antreaProxy.skipServices", "kube-system/dns", "a list"),
        ("antreaProxy.skipServices", "[kube-dns]", "NAMESPACE/NAME"),
        ("antreaProxy.skipServices", "[10.96.0.0/16]", "ClusterIP"),
        ("antreaProxy.skipServices", "[~]", "empty entry"),
        ("apiPort", "65536", "from 0 to 65535"),
        ("apiPort", "-1", "from 0 to 65535"),
        ("apiPort", "[1]", "a single value"),
        ("auditLogging.maxAge", "-1", "whole number"),
        ("auditLogging.maxSize", "500M", "whole number"),
        ("clusterPort", "4789", "the tunnel's"),
        ("defaultMTU", "100", "576"),
        ("defaultMTU", "01400", "octal"),
        ("defaultMTU", "1.400", "whole number"),
        ("ebpf.maxConnections", "127", "from 128 to 16777216"),
        ("ebpf.maxConnections", "16777217", "from 128 to 16777216"),
        ("ebpf.maxEndpoints", "15", "from 16"),
        ("ebpf.maxPolicyEntries", "15", "from 16"),
        ("ebpf.maxServices", "0", "from 16"),
        ("ebpf.tcpIdleTimeout", "300", "such as 90s"),
        ("ebpf.tcpIdleTimeout", "2d", "such as 90s"),
        ("ebpf.tcpIdleTimeout", "720h1s", "between 1s and 720h"),
        ("ebpf.tcpIdleTimeout", "99999999999999999999h", "between"),
        ("ebpf.udpIdleTimeout", "999ms", "between 1s and 720h"),
        ("egress.exceptCIDRs", "[192.0.2.1]", "CIDR"),
        ("egress.maxEgressIPsPerNode", "256", "from 0 to 255"),
        ("featureGates.AntreaProxy", "~", "true or false"),
        ("hostGateway", "'gw; flush'", "interface name"),
        ("hostGateway", "seine-tun0", "taken"),
        ("hostGateway", "seine0123456789", "taken"),
        ("kubeAPIServerOverride", "api.example:0", "HOST:PORT"),
        ("kubeAPIServerOverride", "api.example:port", "HOST:PORT"),
        ("kubeAPIServerOverride", "198.18.0.256", "HOST:PORT"),
        ("kubeAPIServerOverride", "ftp://api.example", "HOST:PORT"),
        ("kubeAPIServerOverride", "'https://'", "HOST:PORT"),
        ("networkPolicy.failOpen", "open", "true or false"),
        ("noSNAT", "maybe", "true or false"),
        ("packetInRate", "1000001", "from 0 to 1000000"),
        ("serviceCIDR", "fd5e:96::/112", "an IPv4 CIDR"),
        ("serviceCIDRv6", "10.96.0.0/12", "an IPv6 CIDR"),
        ("trafficEncapMode", "no-encap", "encap, noEncap"),
        ("transportInterface", "seine-gw0", "a link that Seine makes"),
        ("transportInterfaceCIDRs", "[198.18.0.1]", "CIDR"),
        ("transportInterfaceCIDRs", "[198.018.0.0/24]", "CIDR"),
        ("tunnelType", "vxlna", "vxlan, geneve"),
        ("wireGuard.port", "high", "whole number"),
    ] {
        assert_refused(setting(path, value), &format!("line 1: {path}: "), cause);
    }
}

#[test]
fn an_unknown_name_gets_the_nearest_known_one() {
    for (typed, nearest) in [
        ("tunelType", "tunnelType"),
        ("defaultMtu", "defaultMTU"),
        ("antreaProxy.enabled", "antreaProxy.enable"),
        ("antreaProxi", "antreaProxy"),
        ("proxyAll", "antreaProxy.proxyAll"),
        ("antreaProxy.noSNAT", "noSNAT"),
        ("featureGates.Egres", "featureGates.Egress"),
        ("featureGates.antreaProxy", "featureGates.AntreaProxy"),
        ("AntreaPolicy", "featureGates.AntreaPolicy"),
    ] {
        let cause = format!("the nearest known name is {nearest}");
        let start = format!("line 1: {typed}: unknown");
        assert_refused(setting(typed, "true"), &start, &cause);
    }
    assert_refused(
        "secondaryNetwork:\n  ovsBridges:\n    - bridgename: br1",
        "line 3: secondaryNetwork.ovsBridges.bridgename: ",
        "ovsBridges.bridgeName",
    );
    assert_refused("antreaProxy.enable: false", "line 1: ", "dotted name");
}

#[test]
fn every_problem_is_reported_with_its_file_line_and_key() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("antrea-agent.conf");
    let file = "antreaProxy:\n  defaultLoadBalancerMode: dsr\n  skipServices:\n    - a/b\n    - c\n    - d\n\
                nosnat: true\nfeatureGates:\n  BGPPolicy: true\n";
    std::fs::write(&path, file).unwrap();
    let message = AgentConfig::load(&path).unwrap_err().to_string();
    let expected = [
        "line 2: antreaProxy.defaultLoadBalancerMode: ",
        "line 5: antreaProxy.skipServices: \"c\"",
        "line 6: antreaProxy.skipServices: \"d\"",
        "line 7: nosnat: ",
        "line 9: featureGates.BGPPolicy: ",
    ];
    assert_eq!(message.lines().count(), expected.len(), "{message}");
    for (line, start) in message.lines().zip(expected) {
        let start = format!("{}: {start}", path.display());
        assert!(line.starts_with(&start), "{line}");
    }
}
