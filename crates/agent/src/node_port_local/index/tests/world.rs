//! What surrounds the index, as plain data that a test moves one step at a time. Each step checks
//! the rules that must hold throughout.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use seine_api::cni::PodIdentity;
use seine_kubernetes::{Change, ObjectName};
use seine_model::policy::PortRange;
use seine_model::{DualStack, Family, Frontend, HostPort, PodLink, PodPort, Protocol};
use serde_json::{Value, json};

use crate::cni::Running;
use crate::node_port_local::index::{Chore, Index, Job, Refusal, Reserve};
use crate::node_port_local::saved::Saved;
use crate::node_port_local::{annotation, objects};
use crate::policy::{Identity, Occupant};

pub const FIRST: u16 = 61000;

pub fn frontend(port: u16) -> Frontend {
    Frontend::on_node(Family::V4, port, Protocol::Tcp)
}

pub fn named_ports(annotation: &str) -> Vec<HostPort> {
    let entries = annotation::parse(annotation).into_iter();
    entries.map(annotation::Entry::port).collect()
}

fn object_name(name: &str) -> ObjectName {
    let (namespace, name) = name.split_once('/').unwrap_or(("shop", name));
    ObjectName::new(Some(namespace), name)
}

#[derive(Default)]
pub struct Ports {
    pub bound: BTreeSet<Frontend>,
    pub foreign: BTreeSet<Frontend>,
}

impl Reserve for Ports {
    fn reserve(&mut self, port: Frontend) -> Result<(), Refusal> {
        if self.foreign.contains(&port) {
            return Err(Refusal::InUse);
        }
        self.bound.insert(port);
        Ok(())
    }

    fn release(&mut self, port: Frontend) {
        assert!(self.bound.remove(&port));
    }
}

pub struct World {
    pub range: PortRange,
    pub serves_host_ports: bool,
    pub index: Index,
    pub sockets: Ports,
    pub file: Saved,
    pub kernel: BTreeMap<Frontend, PodPort>,
    pub refused_rows: BTreeSet<Frontend>,
    pub refused_pods: BTreeSet<String>,
    pub events: Vec<String>,
    /// Of annotations.
    pub writes: usize,
    pub pods: BTreeMap<String, Value>,
    pub sandboxes: BTreeMap<PodLink, Running>,
    node: DualStack<IpAddr>,
    services: BTreeMap<String, Value>,
    annotations: BTreeMap<String, String>,
    /// Pods whose annotation is not the index's doing.
    edited: BTreeSet<String>,
    dirty_rows: BTreeMap<Frontend, Option<PodPort>>,
    outcomes: VecDeque<(Frontend, Option<PodPort>, bool)>,
    /// Each Pod's write: the UID that guards it, and the text.
    requests: BTreeMap<String, (String, Option<String>)>,
    links_made: u8,
}

impl World {
    pub fn new(size: u16) -> Self {
        let range = PortRange::new(FIRST.into(), (FIRST + size - 1).into()).unwrap();
        let mut world = Self {
            range,
            serves_host_ports: true,
            index: Index::new(range),
            sockets: Ports::default(),
            file: Saved::default(),
            kernel: BTreeMap::new(),
            refused_rows: BTreeSet::new(),
            refused_pods: BTreeSet::new(),
            events: Vec::new(),
            writes: 0,
            pods: BTreeMap::new(),
            sandboxes: BTreeMap::new(),
            node: DualStack::default(),
            services: BTreeMap::new(),
            annotations: BTreeMap::new(),
            edited: BTreeSet::new(),
            dirty_rows: BTreeMap::new(),
            outcomes: VecDeque::new(),
            requests: BTreeMap::new(),
            links_made: 0,
        };
        world.set_node(&[("InternalIP", "198.18.0.1"), ("InternalIP", "fd5e::1")]);
        world
    }

    pub fn set_node(&mut self, addresses: &[(&str, &str)]) {
        let addresses = addresses
            .iter()
            .map(|(kind, ip)| json!({"type": kind, "address": ip}));
        let node = json!({"status": {"addresses": Vec::from_iter(addresses)}});
        self.node = objects::node_addresses(serde_json::from_value(node).unwrap()).unwrap();
        self.index.set_node(self.node);
    }

    pub fn set_service(&mut self, name: &str, object: Option<Value>) {
        self.services.remove(name);
        self.services
            .extend(object.clone().map(|it| (name.to_owned(), it)));
        self.index.set_service(Change {
            name: object_name(name),
            now: object
                .and_then(|it| objects::service(serde_json::from_value(it).unwrap(), self.scope())),
        });
    }

    /// Its UID is its name, unless it has one.
    pub fn set_pod(&mut self, name: &str, mut object: Option<Value>) {
        if let Some(object) = object.as_mut().filter(|it| it["metadata"]["uid"].is_null()) {
            object["metadata"]["uid"] = name.into();
        }
        let uid = |pod: Option<&Value>| pod.map(|pod| pod["metadata"]["uid"].clone());
        if uid(self.pods.remove(name).as_ref()) != uid(object.as_ref()) {
            self.annotations.remove(name);
        }
        self.pods.extend(object.map(|it| (name.to_owned(), it)));
        self.show(name);
    }

    pub fn run(&mut self, name: &str, object: Value) {
        self.set_pod(name, Some(object));
        self.start_sandbox(name, &[]);
        self.converge();
    }

    pub fn edit(&mut self, name: &str, text: Option<String>) {
        self.edited.insert(name.to_owned());
        self.annotate(name, text);
    }

    pub fn start_sandbox(&mut self, name: &str, host_ports: &[(&str, u16)]) -> PodLink {
        self.links_made += 1;
        let (number, uid) = (self.links_made, self.pod(name).map(|pod| pod.runtime_uid));
        let v6 = Ipv6Addr::new(0xfd5e, 0x244, 0, 0, 0, 0, 0, number.into());
        let addresses: [IpAddr; 2] = [Ipv4Addr::new(10, 244, 0, number).into(), v6.into()];
        let occupant = Occupant {
            pod: Identity::Named(PodIdentity {
                namespace: "shop".into(),
                name: name.into(),
                uid,
            }),
            addresses: addresses.into_iter().collect(),
            serial: number.into(),
        };
        let host_ports = host_ports.iter().map(|&(address, port)| {
            let (address, protocol) = (address.parse().unwrap(), Protocol::Tcp);
            let frontend = Frontend { address, protocol };
            HostPort { frontend, port }
        });
        let sandbox = Running {
            occupant,
            host_ports: host_ports.collect(),
        };
        let link = PodLink::new([number; 5]);
        self.sandboxes.insert(link, sandbox.clone());
        self.index.set_sandbox(link, Some(sandbox));
        link
    }

    pub fn stop_sandbox(&mut self, link: PodLink) {
        self.sandboxes.remove(&link);
        self.index.set_sandbox(link, None);
        self.kernel.retain(|_, row| row.pod != link);
    }

    /// As a damaged `pods.json` would, for the next agent. Only the Pods' status tells them apart.
    pub fn lose_records(&mut self) {
        for (link, mut sandbox) in self.sandboxes.clone() {
            let Identity::Named(pod) = std::mem::replace(&mut sandbox.occupant.pod, Identity::Lost)
            else {
                continue;
            };
            let addresses = sandbox
                .occupant
                .addresses
                .iter()
                .map(|ip| json!({"ip": ip}));
            self.pods.get_mut(&pod.name).unwrap()["status"]["podIPs"] = addresses.collect();
            self.sandboxes.insert(link, sandbox);
        }
    }

    pub fn reboot(&mut self) {
        self.sandboxes.clear();
        self.kernel.clear();
        self.restart();
    }

    pub fn restart(&mut self) {
        self.index = Index::new(self.range);
        self.sockets.bound.clear();
        self.outcomes.clear();
        self.requests.clear();
        self.index.set_node(self.node);
        for (name, service) in self.services.clone() {
            self.set_service(&name, Some(service));
        }
        for name in Vec::from_iter(self.pods.keys().cloned()) {
            self.show(&name);
        }
        for (link, sandbox) in &self.sandboxes {
            self.index.set_sandbox(*link, Some(sandbox.clone()));
        }
        let found = self.kernel.iter().map(|(port, row)| {
            let address = self.sandboxes[&row.pod]
                .occupant
                .addresses
                .get(port.family());
            (*port, SocketAddr::new(address.unwrap(), row.port))
        });
        let found = Vec::from_iter(found);
        self.index.adopt(&self.file, &found, &mut self.sockets);
        // A port that could not be adopted stays in its annotation until the first write.
        for (name, text) in &self.annotations {
            let ports = named_ports(text);
            if ports.iter().any(|port| !self.index.holds(port.frontend)) {
                self.edited.insert(name.clone());
            }
        }
        self.dirty_rows = self.kernel.keys().map(|port| (*port, None)).collect();
        self.settle();
    }

    pub fn settle(&mut self) {
        self.dirty_rows.extend(self.index.settle(&mut self.sockets));
        if let Some(saved) = self.index.take_unsaved() {
            self.file = saved;
        }
    }

    pub fn write_rows(&mut self) {
        for (port, row) in std::mem::take(&mut self.dirty_rows) {
            let written = !self.refused_rows.contains(&port)
                && row.is_none_or(|row| self.sandboxes.contains_key(&row.pod));
            match (written, row) {
                (false, _) => drop(self.dirty_rows.insert(port, row)),
                (true, None) => drop(self.kernel.remove(&port)),
                (true, Some(row)) => {
                    assert!(self.sockets.bound.contains(&port), "{port} is not reserved");
                    self.kernel.insert(port, row);
                }
            }
            self.outcomes.push_back((port, row, written));
        }
    }

    pub fn report_rows(&mut self) {
        while let Some((port, row, written)) = self.outcomes.pop_front() {
            self.index.row_tried(port, row, written);
        }
    }

    pub fn send_requests(&mut self) {
        self.settle();
        for (pod, job) in self.index.chores().clone() {
            let name = pod.name().to_owned();
            match self.index.chore(&pod, job).unwrap() {
                (_, Chore::Warn(lack)) => {
                    self.events.push(format!("{name}: {lack}"));
                    self.index.end(&pod, job, true);
                }
                (uid, Chore::Annotate(text)) if !self.requests.contains_key(&name) => {
                    self.requests.insert(name, (uid.to_owned(), text));
                    self.index.begin(&pod, job);
                }
                _ => {}
            }
        }
    }

    pub fn answer_requests(&mut self) {
        for (name, (uid, text)) in std::mem::take(&mut self.requests) {
            let same = self.pod(&name).is_some_and(|pod| pod.uid == uid);
            let done = same && !self.refused_pods.contains(&name);
            if done {
                self.writes += 1;
                self.edited.remove(&name);
                self.annotate(&name, text);
            }
            self.index.end(&object_name(&name), Job::Annotate, done);
        }
        self.check_no_port_is_published_twice();
    }

    pub fn converge(&mut self) {
        for _ in 0..4 {
            self.settle();
            self.write_rows();
            self.report_rows();
            self.send_requests();
            self.answer_requests();
        }
        self.settle();
    }

    pub fn annotation(&self, name: &str) -> Option<String> {
        self.annotations.get(name).cloned()
    }

    pub fn ports(&self, name: &str) -> Vec<u16> {
        let ports = self
            .annotation(name)
            .into_iter()
            .flat_map(|it| named_ports(&it));
        ports.map(|port| port.frontend.address.port()).collect()
    }

    pub fn published(&self, name: &str) -> Vec<String> {
        let entries: Vec<Value> = serde_json::from_str(&self.annotations[name]).unwrap();
        let describe = |it: &Value| {
            let [ip, protocol] = ["nodeIP", "protocol"].map(|key| it[key].as_str().unwrap());
            format!("{ip}:{}/{protocol} {}", it["nodePort"], it["podPort"])
        };
        entries.iter().map(describe).collect()
    }

    /// The same objects and sandboxes, on a Node that has never had an agent.
    pub fn afresh(&self) -> Self {
        let mut fresh = Self::new(1);
        (fresh.range, fresh.node) = (self.range, self.node);
        fresh.services = self.services.clone();
        fresh.pods = self.pods.clone();
        fresh.sandboxes = self.sandboxes.clone();
        fresh.restart();
        fresh.converge();
        fresh
    }

    fn check_no_port_is_published_twice(&self) {
        let mut seen = BTreeSet::new();
        let ours = self
            .annotations
            .iter()
            .filter(|(name, _)| !self.edited.contains(*name));
        for port in ours.flat_map(|(_, text)| named_ports(text)) {
            assert!(seen.insert(port.frontend), "{:?}", self.annotations);
        }
    }

    fn annotate(&mut self, name: &str, text: Option<String>) {
        if self.pods.contains_key(name) && self.annotation(name) != text {
            self.annotations.remove(name);
            self.annotations
                .extend(text.map(|text| (name.to_owned(), text)));
            self.show(name);
        }
    }

    fn pod(&self, name: &str) -> Option<objects::PodInfo> {
        let mut object = self.pods.get(name)?.clone();
        if let Some(text) = self.annotation(name) {
            object["metadata"]["annotations"][annotation::KEY] = text.into();
        }
        objects::pod(serde_json::from_value(object).unwrap(), self.scope())
    }

    fn scope(&self) -> objects::Scope {
        objects::Scope {
            range: self.range,
            host_ports: self.serves_host_ports,
        }
    }

    fn show(&mut self, name: &str) {
        let (name, now) = (object_name(name), self.pod(name));
        self.index.set_pod(Change { name, now });
    }
}
