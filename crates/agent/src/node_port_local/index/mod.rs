//! Services, Pods and sandboxes in; rows, annotations and the file out. No I/O.
//!
//! An input only marks Pods dirty. [`Index::settle`] then works each of them out afresh.

mod adoption;
mod chores;
mod demand;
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
pub use chores::{Chore, Job};
use demand::Demand;
pub use demand::Lack;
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
    /// Of Services, with a port of the range.
    frontends: BTreeMap<ObjectName, Vec<Frontend>>,
    pods: BTreeMap<ObjectName, LocalPod>,
    sandboxes: BTreeMap<PodLink, Running>,
    leases: Leases,
    dirty: BTreeSet<ObjectName>,
    lacks: BTreeMap<ObjectName, Lack>,
    chores: BTreeSet<(ObjectName, Job)>,
}

struct LocalPod {
    info: PodInfo,
    /// `None` if it has to be worked out again.
    demand: Option<Demand>,
    publication: Publication,
}

impl Index {
    pub fn new(range: PortRange) -> Self {
        Self {
            node: DualStack::default(),
            selections: BTreeMap::new(),
            frontends: BTreeMap::new(),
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
            let frontends = Vec::from_iter(self.frontends.values().flatten().copied());
            let before = self.service_bars(&frontends);
            self.node = addresses;
            self.move_bars(before, self.service_bars(&frontends));
            self.dirty.extend(self.pods.keys().cloned());
        }
    }

    pub fn set_service(&mut self, Change { name, now }: Change<ServiceInfo>) {
        let (selection, frontends) =
            now.map_or_else(Default::default, |now| (now.selection, now.frontends));
        let before = self.frontends.remove(&name).unwrap_or_default();
        self.move_bars(self.service_bars(&before), self.service_bars(&frontends));
        if !frontends.is_empty() {
            self.frontends.insert(name.clone(), frontends);
        }

        let namespace = name.namespace().unwrap_or_default();
        let mut selections = self.selections.remove(namespace).unwrap_or_default();
        let before = selections.remove(&name);
        if before != selection {
            for (pod, LocalPod { info, demand, .. }) in &mut self.pods {
                if pod.namespace() == name.namespace()
                    && before.iter().chain(&selection).any(|it| it.selects(info))
                {
                    *demand = None;
                    self.dirty.insert(pod.clone());
                }
            }
        }
        selections.extend(selection.map(|selection| (name.clone(), selection)));
        if !selections.is_empty() {
            self.selections.insert(namespace.to_owned(), selections);
        }
    }

    pub fn set_pod(&mut self, Change { name, now }: Change<PodInfo>) {
        let before = self.pods.remove(&name);
        self.move_bars(
            host_port_bars(before.iter().flat_map(|pod| pod.info.host_ports.clone())),
            host_port_bars(now.iter().flat_map(|pod| pod.host_ports.clone())),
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
            let pod = LocalPod {
                info,
                demand: None,
                publication,
            };
            self.pods.insert(name.clone(), pod);
            self.dirty.insert(name);
        }
    }

    pub fn set_sandbox(&mut self, link: PodLink, now: Option<Running>) {
        let before = self.sandboxes.remove(&link);
        let host_ports = |sandbox: &Option<Running>| {
            let ports = sandbox.iter().flat_map(|sandbox| &sandbox.host_ports);
            host_port_bars(ports.map(|port| port.frontend))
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
        let waiting = self
            .lacks
            .iter()
            .filter(|(_, lack)| lack.shortage != Shortage::TooMany);
        self.dirty.extend(waiting.map(|(pod, _)| pod.clone()));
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
            lacking: self.lacks.values().map(|lack| lack.count).sum(),
        }
    }

    fn review(&mut self, name: &ObjectName, sockets: &mut impl Reserve) {
        let (Some(demand), Some(LocalPod { info: pod, .. })) =
            (self.demand(name), self.pods.get(name))
        else {
            return;
        };
        let sandbox = newest_sandbox(&self.sandboxes, name, pod);
        let held = self.leases.usable(name);
        let (mut rows, mut direct, mut lacks) = (BTreeMap::new(), Vec::new(), Vec::new());
        for target in demand.targets {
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
            let port = match held.get(&target) {
                Some(port) => Ok(*port),
                None if row.is_some() => self.leases.allocate(name, target, sockets),
                None => continue,
            };
            match port {
                Ok(port) => drop(rows.insert(port, row)),
                Err(shortage) => lacks.push(Lack::of(target, shortage)),
            }
        }
        self.leases.want(name, &rows);
        self.plan_annotation(name, direct);
        self.plan_warning(
            name,
            lacks.into_iter().chain(demand.excess).reduce(Lack::and),
        );
    }

    fn demand(&mut self, name: &ObjectName) -> Option<Demand> {
        let LocalPod { info, demand, .. } = self.pods.get_mut(name)?;
        let selections = self.selections.get(name.namespace().unwrap_or_default());
        let selections = selections.into_iter().flat_map(BTreeMap::values);
        Some(
            demand
                .get_or_insert_with(|| Demand::of(info, selections))
                .clone(),
        )
    }

    /// The host translates for a Service first, so one at the published address would take the port.
    fn service_bars(&self, frontends: &[Frontend]) -> Vec<Frontend> {
        let ours =
            |it: &&Frontend| it.is_on_node() || self.node.get(it.family()) == Some(it.address.ip());
        frontends
            .iter()
            .filter(ours)
            .map(|it| it.widened())
            .collect()
    }

    /// A hostPort or a node port is its author's choice and ours is not, so ours gives way.
    fn move_bars(&mut self, from: Vec<Frontend>, to: Vec<Frontend>) {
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

/// One at a loopback address takes nothing that a load balancer sends.
fn host_port_bars(ports: impl Iterator<Item = Frontend>) -> Vec<Frontend> {
    let reachable = ports.filter(|port| !port.address.ip().is_loopback());
    reachable.map(Frontend::widened).collect()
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
