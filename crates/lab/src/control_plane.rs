//! etcd, the API server, the controller manager and the scheduler, on a host of their own.

use std::net::{Ipv4Addr, TcpListener};

use crate::error::Context;
use crate::pki::{self, ADMIN, Authority};
use crate::plan::{API_PORT, commas};
use crate::wait::PATIENCE;
use crate::{Error, Host, Lab, Result, api, machine, tools, underlay, wait_for};

/// Returns when the API server is ready.
pub fn start(lab: &Lab) -> Result<()> {
    let family = lab.options.ip_family;
    let host = lab.machine(Host::ControlPlane);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).could_not("listen on loopback")?;
    let forwarded = listener.local_addr().could_not("listen on loopback")?;

    let authority = Authority::load(lab.site)?;
    let dir = host.disk("etc/kubernetes");
    let mut names = [
        "localhost",
        "127.0.0.1",
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
    ]
    .map(String::from)
    .to_vec();
    names.push(family.api_cluster_ip().to_string());
    names.extend(
        Host::ControlPlane
            .addresses(family)
            .iter()
            .map(ToString::to_string),
    );
    authority.issue(&dir, "apiserver", &ADMIN, names)?;
    authority.kubeconfig(
        &dir,
        "local",
        &ADMIN,
        &format!("https://127.0.0.1:{API_PORT}"),
    )?;
    authority.kubeconfig(
        &lab.site.path("admin"),
        "admin",
        &ADMIN,
        &format!("https://{forwarded}"),
    )?;
    pki::write_token_keys(&dir)?;

    host.boot(machine::programs(&tools::ON_CONTROL_PLANE)?, Some(listener))?;
    underlay::plug(lab, Host::ControlPlane)?;
    // In memory: the control plane never reboots, and etcd syncs every write.
    host.start("etcd", &["--data-dir=/run/etcd"])?;
    host.start("kube-apiserver", &api_server_flags(lab))?;

    wait_for("the API server", PATIENCE, || match host.crash_logs() {
        logs if logs.is_empty() => api::check(lab, "/readyz").map(Ok),
        _ => Ok(Err(Error::Failed("the control plane did not start".into()))),
    })??;

    let shared = [
        "--kubeconfig=/etc/kubernetes/local.conf",
        "--leader-elect=false",
        "--secure-port=0",
    ];
    host.start("kube-scheduler", &shared)?;
    host.start(
        "kube-controller-manager",
        &[shared.map(String::from).to_vec(), controller_flags(lab)].concat(),
    )
}

pub fn api_server_flags(lab: &Lab) -> Vec<String> {
    let family = lab.options.ip_family;
    let fixed = [
        "--etcd-servers=http://127.0.0.1:2379",
        "--authorization-mode=Node,RBAC",
        "--enable-admission-plugins=NodeRestriction",
        "--allow-privileged",
        "--enable-aggregator-routing",
        "--client-ca-file=/etc/kubernetes/ca.crt",
        "--tls-cert-file=/etc/kubernetes/apiserver.crt",
        "--tls-private-key-file=/etc/kubernetes/apiserver.key",
        "--kubelet-client-certificate=/etc/kubernetes/local.crt",
        "--kubelet-client-key=/etc/kubernetes/local.key",
        "--kubelet-preferred-address-types=InternalIP",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=/etc/kubernetes/tokens.pub",
        "--service-account-signing-key-file=/etc/kubernetes/tokens.key",
        // Streamed lists hang on etcd 3.4, which Debian ships.
        "--feature-gates=WatchList=false",
    ];
    let mut flags = fixed.map(String::from).to_vec();
    flags.extend([
        format!("--secure-port={API_PORT}"),
        format!(
            "--advertise-address={}",
            Host::ControlPlane.primary_address(family)
        ),
        format!(
            "--service-cluster-ip-range={}",
            commas(family.service_ranges())
        ),
    ]);
    flags
}

fn controller_flags(lab: &Lab) -> Vec<String> {
    let family = lab.options.ip_family;
    let mut flags = vec![
        "--root-ca-file=/etc/kubernetes/ca.crt".into(),
        "--service-account-private-key-file=/etc/kubernetes/tokens.key".into(),
        "--kube-api-qps=200".into(),
        "--kube-api-burst=400".into(),
        "--node-monitor-period=1s".into(),
        "--allocate-node-cidrs".into(),
        format!("--cluster-cidr={}", commas(family.pod_ranges())),
        format!(
            "--service-cluster-ip-range={}",
            commas(family.service_ranges())
        ),
    ];
    flags.extend(family.pick(
        format!("--node-cidr-mask-size-ipv4={}", lab.options.pod_cidr_bits),
        "--node-cidr-mask-size-ipv6=64".into(),
    ));
    flags
}
