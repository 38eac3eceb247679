//! What each of the controller's keys and gates does.

use std::time::Duration;

use seine_api::config::ControllerConfig;

use crate::release::render;
use crate::{DEFAULTS, setting};

#[track_caller]
fn load(file: &str) -> ControllerConfig {
    ControllerConfig::parse(file.as_bytes()).unwrap_or_else(|error| panic!("{error}\nin:\n{file}"))
}

#[track_caller]
fn assert_refused(path: &str, value: &str, cause: &str) {
    let message = ControllerConfig::parse(setting(path, value).as_bytes())
        .unwrap_err()
        .to_string();
    assert!(
        message.starts_with(&format!("line 1: {path}: ")) && message.contains(cause),
        "{message}"
    );
}

fn tuned() -> ControllerConfig {
    ControllerConfig {
        api_port: 10400,
        api_servers: vec!["https://198.18.0.10:6443".to_owned()],
        kubeconfig: None,
        metrics: false,
        antrea_policy: false,
        egress: false,
        certificate_lifetime: Duration::from_secs(10),
    }
}

#[test]
fn every_key_and_gate_at_its_default_changes_nothing() {
    let (_, gates) = DEFAULTS.split_once("featureGates:").unwrap();
    for file in [
        include_str!("controller-defaults.conf"),
        &format!("featureGates:{gates}"),
        render("").controller_config(),
    ] {
        assert_eq!(load(file), ControllerConfig::default());
    }
}

#[test]
fn every_working_key_reaches_its_field() {
    let file = "apiPort: 10400\nkubeAPIServerOverride: 198.18.0.10:6443\n\
                clientConnection: {kubeconfig: /kubeconfig}\nenablePrometheusMetrics: false\n\
                featureGates: {AntreaPolicy: false, Egress: false}\ncertificateLifetime: 10s";
    let kubeconfig = Some("/kubeconfig".into());
    assert_eq!(
        load(file),
        ControllerConfig {
            kubeconfig,
            ..tuned()
        }
    );
}

#[test]
fn every_working_value_reaches_the_controller() {
    let release = render(
        "controller: {apiPort: 10400, enablePrometheusMetrics: false, certificateLifetime: 10s}\n\
         kubeAPIServerOverride: 198.18.0.10:6443\nfeatureGates: {AntreaPolicy: false, Egress: false}\n\
         tlsMinVersion: VersionTLS13",
    );
    assert_eq!(load(release.controller_config()), tuned());
    let port = &release.controller_pod()["spec"]["containers"][0]["ports"][0];
    assert_eq!(port["containerPort"], 10400);
    assert_eq!(port["hostPort"], 10400);
}

#[test]
fn a_request_for_a_missing_feature_is_refused_by_name() {
    for (path, value) in [
        ("clientCAFile", "/etc/ca.crt"),
        ("clientConnection.qps", "50"),
        ("featureGates.AdminNetworkPolicy", "true"),
        ("featureGates.L7NetworkPolicy", "true"),
        ("multicluster.enableStretchedNetworkPolicy", "true"),
        ("nodeIPAM.enableNodeIPAM", "true"),
        ("selfSignedCert", "false"),
        ("tlsCipherSuites", "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"),
        ("tlsMinVersion", "VersionTLS12"),
    ] {
        assert_refused(path, value, "Seine does not implement");
    }
}

#[test]
fn what_asks_for_nothing_loads() {
    for file in [
        "apiPort: 0",
        "tlsMinVersion: VersionTLS13",
        "nodeIPAM: {clusterCIDRs: [10.244.0.0/16]}",
        "nodeIPAM: {enableNodeIPAM: true}\nfeatureGates: {NodeIPAM: false}",
        "featureGates: {AntreaProxy: false, CleanupStaleUDPSvcConntrack: false}",
    ] {
        assert_eq!(load(file), ControllerConfig::default(), "{file}");
    }
}

#[test]
fn a_bad_value_or_name_is_refused_with_what_was_expected() {
    for (path, value, cause) in [
        ("apiPort", "65536", "from 0 to 65535"),
        ("certificateLifetime", "9s", "between 10s and 87600h"),
        ("certificateLifetime", "1y", "such as 90s"),
        ("data", "{}", "antrea-controller.conf"),
        ("nodeIPAM.enable", "true", "unknown key"),
        (
            "selfSignedCerts",
            "true",
            "the nearest known name is selfSignedCert",
        ),
        ("tunnelType", "vxlan", "unknown key"),
    ] {
        assert_refused(path, value, cause);
    }
}
