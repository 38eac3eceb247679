//! The keys for traffic from outside: `proxyAll`, NodePortLocal and hostPort.

use seine_api::config::{Notice, ProxyAllConfig};

use crate::{assert_refused, load, setting};

const HEALTH_ADDRESS: &str = "antreaProxy.serviceHealthCheckServerBindAddress";

fn with_range(range: &str, rest: &str) -> String {
    format!("nodePortLocal:\n  enable: true\n  portRange: {range}\n{rest}")
}

fn range(file: &str) -> Option<(u16, u16)> {
    let range = load(file).node_port_local?;
    Some((range.first(), range.last()))
}

#[test]
fn proxy_all_serves_every_address_and_kube_proxys_health_port() {
    let all = |more: &str| {
        let file = format!("antreaProxy: {{proxyAll: true, {more}}}");
        load(file).proxy.unwrap().all.unwrap()
    };
    let expected = ProxyAllConfig {
        node_port_addresses: Vec::new(),
        load_balancer_ips: true,
        health_address: Some("0.0.0.0:10256".parse().unwrap()),
    };
    assert_eq!(all("serviceHealthCheckServerBindAddress: ''"), expected);
    let without_server = all("disableServiceHealthCheckServer: true");
    assert_eq!(without_server.health_address, None);
}

#[test]
fn proxy_all_gets_a_notice_where_it_cannot_work_alone() {
    let on = "antreaProxy: {proxyAll: true}";
    assert_eq!(load(on).notices, [Notice::ProxyAllWithoutApiServer]);
    for (more, notices) in [
        ("kubeAPIServerOverride: api.example", &[][..]),
        ("clientConnection: {kubeconfig: /kubeconfig}", &[]),
        (
            "featureGates: {AntreaProxy: false}",
            &[Notice::ProxyAllIgnored],
        ),
    ] {
        assert_eq!(load(format!("{on}\n{more}")).notices, notices);
    }
}

#[test]
fn a_bad_address_is_refused_with_what_was_expected() {
    for (path, value, cause) in [
        ("antreaProxy.nodePortAddresses", "[198.18.0.1]", "a CIDR"),
        ("antreaProxy.nodePortAddresses", "198.18.0.0/24", "a list"),
        (HEALTH_ADDRESS, "10256", "IP:PORT"),
        (HEALTH_ADDRESS, "0.0.0.0", "IP:PORT"),
        (HEALTH_ADDRESS, "localhost:10256", "IP:PORT"),
        (HEALTH_ADDRESS, "0.0.0.0:0", "1 to 65535"),
    ] {
        assert_refused(setting(path, value), &format!("line 1: {path}: "), cause);
    }
}

#[test]
fn the_health_server_cannot_share_the_api_port() {
    let file = "apiPort: 10256\nantreaProxy:\n  proxyAll: true\n";
    assert_refused(file, "line 1: apiPort: ", HEALTH_ADDRESS);
    let without_server = format!("{file}  disableServiceHealthCheckServer: true");
    assert_eq!(load(without_server).api_port, 10256);
}

#[test]
fn node_port_local_needs_both_its_key_and_its_gate() {
    for (key, gate) in [(true, true), (true, false), (false, true), (false, false)] {
        let file =
            format!("nodePortLocal: {{enable: {key}}}\nfeatureGates: {{NodePortLocal: {gate}}}");
        assert_eq!(range(&file), (key && gate).then_some((61000, 62000)));
        let notice = (key && !gate).then_some(Notice::NodePortLocalIgnored);
        assert_eq!(load(file).notices, notice.as_slice());
    }
}

#[test]
fn a_range_is_read_as_people_type_it() {
    for (written, ends) in [
        ("'40000 - 41000'", (40000, 41000)),
        ("40000–41000", (40000, 41000)),
        ("40000-40000", (40000, 40000)),
        ("20000-29999", (20000, 29999)),
        ("32768-65535", (32768, 65535)),
        ("''", (61000, 62000)),
    ] {
        assert_eq!(range(&with_range(written, "")), Some(ends), "{written}");
    }
}

#[test]
fn a_bad_range_is_refused_with_its_fault() {
    for (written, cause) in [
        ("61000", "FIRST-LAST"),
        ("61000:62000", "FIRST-LAST"),
        ("61000-", "FIRST-LAST"),
        ("-1-62000", "FIRST-LAST"),
        ("61,000-62,000", "FIRST-LAST"),
        ("61000-62000,63000-64000", "FIRST-LAST"),
        ("[61000, 62000]", "a single value"),
        ("62000-61000", "reversed; write 61000-62000"),
        ("0-1000", "out of bounds"),
        ("61000-65536", "out of bounds"),
        ("61000-99999999999999999999999", "out of bounds"),
        ("29000-30000", "overlaps the NodePort range, 30000-32767"),
        ("32767-33000", "overlaps the NodePort range"),
        ("20000-40000", "overlaps the NodePort range"),
        ("4000-5000", "port 4789, which Seine uses (see tunnelPort)"),
        ("10350-10350", "(see apiPort)"),
        ("10351-10400", "(see clusterPort)"),
    ] {
        let start = "line 3: nodePortLocal.portRange: ";
        assert_refused(with_range(written, ""), start, cause);
    }
}

#[test]
fn only_a_port_in_use_is_kept_out_of_the_range() {
    let proxy_all = with_range("10200-10300", "antreaProxy: {proxyAll: true}");
    assert_refused(proxy_all, "line 3: ", HEALTH_ADDRESS);
    let default_range = "nodePortLocal: {enable: true}\ntunnelPort: 61500";
    assert_refused(default_range, "line 1: nodePortLocal.enable: ", "61500");
    for file in [
        with_range("10200-10300", ""),
        with_range("4000-5000", "trafficEncapMode: noEncap"),
        with_range("10351-10400", "featureGates: {Egress: false}"),
    ] {
        assert!(range(&file).is_some(), "{file}");
    }
    assert_eq!(range("nodePortLocal: {portRange: 30000-31000}"), None);
}
