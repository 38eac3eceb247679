//! Services, Pods and sandboxes in; rows, annotations and the file out. No I/O.
//!
//! An input only marks Pods dirty. [`Index::settle`] then works each of them out afresh.

mod adoption;
mod chores;
mod leases;
mod pool;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use seine_kubernetes::{Change, ObjectName};
use seine_model::policy::PortRange;
use seine_model::{DualStack, Frontend, PodLink, PodPort};

use super::annotation::Entry;
use super::objects::{PodInfo, Selection, ServiceInfo, Target};
use crate::cni::Running;
use crate::policy::Identity;
use chores::Publication;
pub use chores::{Chore, Job, Lack};
use leases::Leases;
pub use pool::{Refusal, Reserve, Shortage};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    /// Ports of the range that are held.
    pub ports: usize,
    /// Pods' ports that have none.
    pub lacking: usize,
}

pub struct Index {
    node: DualStack<IpAddr>,
    /// By Namespace.
    selections: BTreeMap<String, BTreeMap<ObjectName, Selection>>,
    node_ports: BTreeMap<ObjectName, Vec<Frontend>>,
    pods: BTreeMap<ObjectName, LocalPod>,
    sandboxes: BTreeMap<PodLink, Running>,
    leases: Leases,
    dirty: BTreeSet<ObjectName>,
    lacks: BTreeMap<ObjectName, Lack>,
    chores: BTreeSet<(ObjectName, Job)>,
}

struct LocalPod {
    info: PodInfo,
    publication: Publication,
}

impl Index {
    pub fn new(range: PortRange) -> Self {
        Self {
            node: DualStack::default(),
            selections: BTreeMap::new(),
            node_ports: BTreeMap::new(),
            pods: BTreeMap::new(),
            sandboxes: BTreeMap::new(),
            leases: Leases::new(range),
            dirty: BTreeSet::new(),
            lacks: BTreeMap::new(),
            chores: BTreeSet::new(),
        }
    }

    pub fn set_node(&mut self, addresses: DualStack<IpAddr>) {
        if self.node != addresses {
            self.node = addresses;
            self.dirty.extend(self.pods.keys().cloned());
        }
    }

    pub fn set_service(&mut self, Change { name, now }: Change<ServiceInfo>) {
        let (selection, node_ports) =
            now.map_or_else(Default::default, |now| (now.selection, now.node_ports));
        let before = self.node_ports.remove(&name).unwrap_or_default();
        self.move_bars(before, node_ports.iter().copied());
        if !node_ports.is_empty() {
            self.node_ports.insert(name.clone(), node_ports);
        }

        let namespace = name.namespace().unwrap_or_default();
        let mut selections = self.selections.remove(namespace).unwrap_or_default();
        let before = selections.remove(&name);
        if before != selection {
            let affected = self.pods.iter().filter(|(pod, LocalPod { info, .. })| {
                pod.namespace() == name.namespace()
                    && before.iter().chain(&selection).any(|it| it.selects(info))
            });
            self.dirty.extend(affected.map(|(pod, _)| pod.clone()));
        }
        selections.extend(selection.map(|selection| (name.clone(), selection)));
        if !selections.is_empty() {
            self.selections.insert(namespace.to_owned(), selections);
        }
    }

    pub fn set_pod(&mut self, Change { name, now }: Change<PodInfo>) {
        let before = self.pods.remove(&name);
        let host_ports = |pod: Option<&PodInfo>| pod.map(|pod| pod.host_ports.clone());
        self.move_bars(
            host_ports(before.as_ref().map(|pod| &pod.info)).unwrap_or_default(),
            host_ports(now.as_ref()).unwrap_or_default(),
        );
        let same = |pod: &LocalPod| {
            now.as_ref()
                .is_some_and(|it| it.runtime_uid == pod.info.runtime_uid)
        };
        let mut publication = match before.filter(same) {
            Some(before) => before.publication,
            None => {
                self.leases.abandon(&name);
                self.forget_chores(&name);
                Publication::default()
            }
        };
        if let Some(info) = now {
            publication.heard();
            self.pods
                .insert(name.clone(), LocalPod { info, publication });
            self.dirty.insert(name);
        }
    }

    pub fn set_sandbox(&mut self, link: PodLink, now: Option<Running>) {
        let before = self.sandboxes.remove(&link);
        let host_ports = |sandbox: &Option<Running>| {
            let ports = sandbox.iter().flat_map(|sandbox| &sandbox.host_ports);
            Vec::from_iter(ports.map(|port| port.frontend.widened()))
        };
        self.move_bars(host_ports(&before), host_ports(&now));
        let affected = self.pods.iter().filter(|(name, pod)| {
            let mut sandboxes = before.iter().chain(&now);
            sandboxes.any(|sandbox| belongs(sandbox, name, &pod.info))
        });
        self.dirty.extend(affected.map(|(name, _)| name.clone()));
        match now {
            Some(sandbox) => drop(self.sandboxes.insert(link, sandbox)),
            None => self.leases.link_gone(link),
        }
    }

    /// Takes the outcome of an attempt to write a row.
    pub fn row_tried(&mut self, port: Frontend, row: Option<PodPort>, written: bool) {
        self.leases.tried(port, row, written);
        self.dirty.extend(self.leases.holder(port).cloned());
    }

    /// Nothing tells when another process lets go of a port.
    pub fn retry_lacking(&mut self) {
        self.dirty.extend(self.lacks.keys().cloned());
    }

    /// Returns the rows to write. Each needs an answer through [`Self::row_tried`].
    pub fn settle(&mut self, sockets: &mut impl Reserve) -> BTreeMap<Frontend, Option<PodPort>> {
        loop {
            while let Some(pod) = self.dirty.pop_first() {
                self.review(&pod, sockets);
            }
            if !self.leases.free_unused(sockets) {
                return self.leases.take_rows();
            }
            self.retry_lacking();
        }
    }

    pub fn holds(&self, port: Frontend) -> bool {
        self.leases.contains(port)
    }

    pub fn figures(&self) -> Figures {
        Figures {
            ports: self.leases.count(),
            lacking: self.lacks.values().map(|lack| lack.targets.len()).sum(),
        }
    }

    fn review(&mut self, name: &ObjectName, sockets: &mut impl Reserve) {
        let Some(LocalPod { info: pod, .. }) = self.pods.get(name) else {
            return;
        };
        let sandbox = newest_sandbox(&self.sandboxes, name, pod);
        let (mut rows, mut direct, mut lack) = (BTreeMap::new(), Vec::new(), None);
        for target in self.targets(name, pod) {
            let node_ip = self.node.get(target.family);
            let entry = |node_port| node_ip.map(|node_ip| entry(target, node_ip, node_port));
            let lacks_family = |it: DualStack<IpAddr>| it.get(target.family).is_none();
            if pod.host_network {
                direct.extend(entry(target.port).filter(|_| !lacks_family(pod.addresses)));
                continue;
            }
            if let Some((_, sandbox)) = sandbox {
                if lacks_family(sandbox.occupant.addresses) {
                    continue;
                }
                if let Some(host_port) = host_port(sandbox, target, node_ip) {
                    direct.extend(entry(host_port));
                    continue;
                }
            }
            // Between two sandboxes a Pod keeps the ports that it has, closed, and gets no others.
            let row = sandbox.zip(node_ip).map(|((link, _), _)| PodPort {
                pod: link,
                port: target.port,
            });
            let port = match self.leases.find(name, target) {
                Some(port) => Ok(port),
                None if row.is_some() => self.leases.allocate(name, target, sockets),
                None => continue,
            };
            match port {
                Ok(port) => drop(rows.insert(port, row)),
                Err(shortage) => {
                    let targets = Vec::new();
                    let lack = lack.get_or_insert(Lack { targets, shortage });
                    lack.targets.push(target);
                }
            }
        }
        self.leases.want(name, &rows);
        self.plan_annotation(name, direct);
        self.plan_warning(name, lack);
    }

    fn targets(&self, name: &ObjectName, pod: &PodInfo) -> BTreeSet<Target> {
        let selections = self.selections.get(name.namespace().unwrap_or_default());
        let selections = selections.into_iter().flat_map(BTreeMap::values);
        selections.flat_map(|it| it.targets(pod)).collect()
    }

    /// A hostPort or a node port is its author's choice and ours is not, so ours gives way.
    fn move_bars(&mut self, from: Vec<Frontend>, to: impl IntoIterator<Item = Frontend>) {
        for port in to {
            if self.leases.pool.bar(port) {
                self.dirty.extend(self.leases.holder(port).cloned());
            }
        }
        for port in from {
            if self.leases.pool.unbar(port) {
                self.retry_lacking();
            }
        }
    }
}

fn entry(target: Target, node_ip: IpAddr, node_port: u16) -> Entry {
    Entry {
        pod_port: target.port,
        node_ip,
        node_port,
        protocol: target.protocol,
    }
}

/// A hostPort that leads from `node_ip` to `target` already.
fn host_port(sandbox: &Running, target: Target, node_ip: Option<IpAddr>) -> Option<u16> {
    let mut ports = sandbox.host_ports.iter();
    let found = ports.find(|port| {
        let frontend = port.frontend;
        (frontend.family(), frontend.protocol) == (target.family, target.protocol)
            && port.port == target.port
            && (frontend.is_on_node() || Some(frontend.address.ip()) == node_ip)
    });
    found.map(|port| port.frontend.address.port())
}

fn newest_sandbox<'a>(
    sandboxes: &'a BTreeMap<PodLink, Running>,
    name: &ObjectName,
    pod: &PodInfo,
) -> Option<(PodLink, &'a Running)> {
    let own = sandboxes.iter().filter(|(_, it)| belongs(it, name, pod));
    // One without a record is from before this agent.
    let newest = own.max_by_key(|(_, it)| (it.occupant.pod != Identity::Lost, it.occupant.serial));
    newest.map(|(link, sandbox)| (*link, sandbox))
}

fn belongs(sandbox: &Running, name: &ObjectName, pod: &PodInfo) -> bool {
    match &sandbox.occupant.pod {
        Identity::Named(it) => {
            (name.namespace(), name.name()) == (Some(&it.namespace), &it.name)
                && it.uid.as_ref().is_none_or(|uid| *uid == pod.runtime_uid)
        }
        Identity::Nameless => false,
        Identity::Lost => {
            let mut addresses = sandbox.occupant.addresses.iter();
            !pod.finished && addresses.any(|it| pod.addresses.iter().any(|own| own == it))
        }
    }
}
