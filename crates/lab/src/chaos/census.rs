//! Finds the run's Pods and Services as they come and go, and counts every Pod's addresses.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope};
use std::time::Duration;

use nix::unistd::Pid;
use serde_json::Value;

use super::policy::Role;
use super::record::Count;
use super::{Check, Run, probes};
use crate::api::Session;
use crate::{Lab, Namespace, Node, Result, echo};

const INTERVAL: Duration = Duration::from_millis(400);

/// One sandbox of a Pod.
pub struct Member {
    pub name: String,
    pub node: Node,
    pub role: Role,
    pub addresses: Vec<IpAddr>,
    pub network: Namespace,
    /// Of the container through which its network was found.
    container: String,
    pub is_gone: AtomicBool,
    /// Its Node's init.
    boot: Pid,
}

impl Member {
    /// While anything holds the namespaces of a Node that lost power, its Pods still reach each other.
    pub fn is_of_an_earlier_boot(&self, lab: &Lab) -> bool {
        lab.machine(self.node).pid().ok() != Some(self.boot)
    }
}

#[derive(Default)]
pub struct Census(Mutex<Known>);

#[derive(Default)]
pub struct Known {
    pub pods: BTreeMap<String, Arc<Member>>,
    pub cluster_ips: BTreeMap<String, Vec<IpAddr>>,
    /// This and the next lead to the echo server. By Service.
    pub node_ports: BTreeMap<String, u16>,
    /// By Pod, from NodePortLocal's annotation.
    pub local_ports: BTreeMap<String, SocketAddr>,
}

impl Census {
    pub fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn container(pod: &Value) -> String {
    text(&pod["status"]["containerStatuses"][0]["containerID"])
}

fn member(run: &Run<'_>, pod: &Value) -> Option<Member> {
    let node = text(&pod["spec"]["nodeName"]).parse().ok()?;
    let boot = run.lab.machine(node).pid().ok()?;
    let network = run.lab.pod_namespace(pod).ok()??;
    let addresses = routable(&network);
    (!addresses.is_empty()).then_some(Member {
        name: text(&pod["metadata"]["name"]),
        node,
        boot,
        role: Role(text(&pod["metadata"]["labels"]["role"]).parse().ok()?),
        addresses,
        network,
        container: container(pod),
        is_gone: AtomicBool::new(false),
    })
}

fn by_name<T>(list: &Value, of: impl Fn(&Value) -> Option<T>) -> BTreeMap<String, T> {
    let entry = |it: &Value| Some((text(&it["metadata"]["name"]), of(it)?));
    items(&list["items"]).filter_map(entry).collect()
}

fn node_port(service: &Value) -> Option<u16> {
    let port = items(&service["spec"]["ports"]).find(|it| it["port"] == echo::PORT)?;
    port["nodePort"].as_u64()?.try_into().ok()
}

fn local_port(pod: &Value) -> Option<SocketAddr> {
    let annotation = text(&pod["metadata"]["annotations"]["nodeportlocal.antrea.io"]);
    let entries = serde_json::from_str(&annotation).ok()?;
    let entry = items(&entries).find(|it| it["podPort"] == echo::PORT)?;
    let port = entry["nodePort"].as_u64()?.try_into().ok()?;
    Some(SocketAddr::new(text(&entry["nodeIP"]).parse().ok()?, port))
}

/// IPv4 first.
fn routable(network: &Namespace) -> Vec<IpAddr> {
    let mut addresses = network.addresses().unwrap_or_default();
    addresses.retain(|it| {
        !it.is_loopback() && !matches!(it, IpAddr::V6(it) if it.is_unicast_link_local())
    });
    addresses.sort();
    addresses
}

/// Each new sandbox gets its probes, on a thread of `scope`.
pub fn keep<'s>(run: &'s Run<'_>, scope: &'s Scope<'s, '_>) -> Result<()> {
    let api = Session::open(run.lab)?;
    let list = |kind| api.get(&format!("/api/v1/namespaces/{}/{kind}", run.namespace));
    while run.is_probing() {
        if let Ok(pods) = list("pods") {
            let mut old = run.census.known().pods.clone();
            let mut now = BTreeMap::new();
            for pod in items(&pods["items"]).filter(|it| !container(it).is_empty()) {
                let name = text(&pod["metadata"]["name"]);
                let found = match old.get(&name) {
                    Some(known) if known.container == container(pod) => old.remove(&name),
                    _ => member(run, pod).map(Arc::new).inspect(|new| {
                        let (addresses, new) = (&new.addresses, new.clone());
                        run.record
                            .trace(format_args!("{name} runs at {addresses:?}"));
                        scope.spawn(move || probes::act(run, &new));
                    }),
                };
                now.extend(found.map(|it| (name, it)));
            }
            (old.values()).for_each(|it| it.is_gone.store(true, Ordering::Relaxed));
            run.census.known().pods = now;
            run.census.known().local_ports = by_name(&pods, local_port);
        }
        if let Ok(services) = list("services") {
            let addresses = |service: &Value| {
                let listed = items(&service["spec"]["clusterIPs"]);
                listed.map(|it| text(it).parse().ok()).collect()
            };
            run.census.known().cluster_ips = by_name(&services, addresses);
            run.census.known().node_ports = by_name(&services, node_port);
        }
        count_addresses(run);
        thread::sleep(INTERVAL);
    }
    run.census.known().pods.clear();
    Ok(())
}

/// It asks the sandboxes themselves, and not Seine's record of them.
fn count_addresses(run: &Run<'_>) {
    let mut holders = BTreeMap::<IpAddr, (Node, Namespace)>::new();
    for node in run.lab.nodes() {
        let folder = run.lab.node_root(node).map(|it| it.join("run/netns"));
        let entries = folder
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        for network in entries.filter_map(|it| Namespace::open(&it.path()).ok()) {
            for address in routable(&network) {
                // The first may have lost it since it was asked.
                if let Some((other, first)) = holders.insert(address, (node, network.clone()))
                    && routable(&first).contains(&address)
                {
                    let what = format!("sandboxes on {other} and {node} both have {address}");
                    run.record.fail(Check::Address, what);
                }
            }
        }
    }
    (run.record).count(Count::AddressCensuses, (!holders.is_empty()).into());
}
