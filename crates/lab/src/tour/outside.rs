//! The tour's steps for clients that are not Pods: a Node, and `outside`.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{PROPAGATION, Tour, expect, greet_at};
use crate::echo::{Greeting, PORT};
use crate::error::Context;
use crate::workload::{Pod, Workload};
use crate::{Error, Host, KubeProxy, Network, Result, wait_for};

const ANNOTATION: &str = "nodeportlocal.antrea.io";

/// An entry of a Pod's NodePortLocal annotation.
#[derive(Deserialize)]
struct Published {
    #[serde(rename = "nodeIP")]
    address: IpAddr,
    #[serde(rename = "nodePort")]
    port: u16,
}

/// `web` has the web Pods' ClusterIPs, and `far` is one of them.
pub fn show(tour: &Tour, workload: &Workload, web: &[IpAddr], far: &Pod) -> Result<()> {
    let by_kube_proxy = tour.lab.options.kube_proxy != KubeProxy::Off;
    if by_kube_proxy || (tour.has_proxy() && tour.values["antreaProxy"]["proxyAll"] == true) {
        let home = tour.client.node;
        tour.each("ClusterIP from a Node", web, |to| {
            let Greeting { server, source } = first_answer(tour, home.into(), (to, PORT).into())?;
            Ok(format!(
                "{home} dialled {to} and reached {server}, as {source}"
            ))
        })?;
        node_ports(tour, workload, far, by_kube_proxy)?;
    } else {
        tour.skip("NodePort", "proxyAll and kube-proxy are both off");
    }

    if tour.lab.options.network == Network::Reference {
        tour.skip("NodePortLocal", "the reference network has none");
    } else if tour.values["nodePortLocal"]["enable"] != true {
        tour.skip("NodePortLocal", "nodePortLocal.enable is off");
    } else if tour.values["featureGates"]["NodePortLocal"] == false {
        tour.skip("NodePortLocal", "the NodePortLocal gate is off");
    } else {
        node_port_local(tour, workload, far)?;
    }
    Ok(())
}

fn first_answer(tour: &Tour, from: Host, to: SocketAddr) -> Result<Greeting> {
    let network = tour.lab.namespace(from)?;
    wait_for(&format!("an answer at {to}"), PROPAGATION, || {
        greet_at(&network, to)
    })
}

/// Creates a Service for the web Pods.
fn service(workload: &Workload, metadata: Value, mut spec: Value) -> Result<Value> {
    spec["selector"] = json!({"app": "web"});
    spec["ipFamilyPolicy"] = "PreferDualStack".into();
    spec["ports"] = json!([{"port": PORT}]);
    workload
        .create(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}))
}

fn node_ports(tour: &Tour, workload: &Workload, far: &Pod, by_kube_proxy: bool) -> Result<()> {
    let ranges = tour.values["antreaProxy"]["nodePortAddresses"].as_array();
    let ranges = ranges.into_iter().flatten();
    let ranges = Vec::from_iter(ranges.filter_map(|range| range.as_str()?.parse::<IpNet>().ok()));
    let mut addresses = tour.lab.addresses(far.node)?;
    if !by_kube_proxy && !ranges.is_empty() {
        addresses.retain(|address| ranges.iter().any(|range| range.contains(address)));
    }
    if addresses.is_empty() {
        tour.skip("NodePort", "nodePortAddresses leaves out the Nodes' eth0");
        return Ok(());
    }

    let own = tour.lab.addresses(Host::Outside)?;
    for (title, policy) in [("NodePort", "Cluster"), ("NodePort, Local", "Local")] {
        let mut created = service(
            workload,
            json!({"name": format!("web-{}", policy.to_lowercase())}),
            json!({"type": "NodePort", "externalTrafficPolicy": policy}),
        )?;
        let port: u16 = serde_json::from_value(created["spec"]["ports"][0]["nodePort"].take())
            .could_not("read a node port")?;
        tour.each(title, &addresses, |address| {
            let to = SocketAddr::new(address, port);
            let Greeting { server, source } = first_answer(tour, Host::Outside, to)?;
            expect(
                own.contains(&source) == (policy == "Local"),
                format!("outside dialled {to} and reached {server}, which saw {source}"),
            )
        })?;
    }
    Ok(())
}

fn node_port_local(tour: &Tour, workload: &Workload, pod: &Pod) -> Result<()> {
    let annotations = json!({format!("{ANNOTATION}/enabled"): "true"});
    let metadata = json!({"name": "web-direct", "annotations": annotations});
    service(workload, metadata, json!({}))?;
    let outside = tour.lab.namespace(Host::Outside)?;
    tour.each("NodePortLocal", &tour.lab.addresses(Host::Outside)?, |own| {
        let to = wait_for(&format!("{}'s annotation", pod.name), PROPAGATION, || {
            let object = workload.get(&format!("pod/{}", pod.name))?;
            let text = object["metadata"]["annotations"][ANNOTATION].as_str();
            let entries: Vec<Published> =
                serde_json::from_str(text.unwrap_or("[]")).could_not("parse it")?;
            let entry = entries.iter().find(|entry| entry.address.is_ipv4() == own.is_ipv4());
            let entry = entry.ok_or_else(|| Error::Failed("it has no port in this family".into()))?;
            Ok::<_, Error>(SocketAddr::new(entry.address, entry.port))
        })?;
        // One attempt: a port is published only once it works.
        let Greeting { server, source } = greet_at(&outside, to)?;
        expect(
            server == pod.name && source == own,
            format!(
                "{}'s annotation names {to}; there outside reached {server}, which saw {source}",
                pod.name
            ),
        )
    })
}
