//! A small cluster for examples. Every verdict is asked of both the views and the reference.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use seine_model::policy::{Action, Delta, PodId, View};
use seine_model::{Exit, Family, Frontend, Protocol};
use seine_policy::reference::{Cluster, Connection, Judgement};
use seine_policy::*;

use crate::build::*;
use crate::verdict::judge;

/// Each has the label `pod` with its name. An `a` is on node1, and a `b` on node2. Their addresses
/// end in 2 in x, 3 in y and 4 in z: y/b has 10.0.2.3 and fd00:0:0:2::3.
pub const PODS: [&str; 6] = ["x/a", "x/b", "y/a", "y/b", "z/a", "z/b"];

#[derive(Default)]
pub struct World {
    pub index: Index,
    /// Those that the last change caused.
    pub deltas: BTreeMap<Name, Delta>,
    views: BTreeMap<Name, View>,
    reference: Cluster,
    pods: BTreeMap<NamespacedName, Pod>,
}

pub fn id(pod: &str) -> PodId {
    let pod = name(pod);
    PodId::of(&pod.namespace, &pod.name, "1")
}

pub fn node(n: usize) -> Input {
    let node = Node {
        labels: labels(&format!("node={n}")),
        addresses: vec![format!("192.168.0.{n}").parse().unwrap()],
        pod_cidrs: cidrs(n),
    };
    Input::Node(format!("node{n}").into(), Some(node))
}

impl World {
    pub fn new() -> Self {
        let mut world = Self::default();
        for n in [1, 2] {
            let name = Name::from(format!("node{n}"));
            world.views.insert(name.clone(), world.index.follow(&name));
            world.put(node(n));
        }
        for namespace in ["x", "y", "z"] {
            world.namespace(namespace, &format!("ns={namespace}"));
        }
        for (index, pod) in PODS.into_iter().enumerate() {
            let (n, host) = (index % 2 + 1, index / 2 + 2);
            world.pod(pod, |pod| {
                pod.node = format!("node{n}").into();
                pod.addresses = addresses(&format!("10.0.{n}.{host} fd00:0:0:{n}::{host}"));
            });
        }
        world
    }

    pub fn with(input: impl Into<Input>) -> Self {
        let mut world = Self::new();
        world.put(input);
        world
    }

    pub fn put(&mut self, input: impl Into<Input>) {
        let input = input.into();
        self.reference.update(input.clone());
        self.index.update(input);
        self.deltas.clear();
        for node in self.index.settle().nodes {
            let delta = self.index.take_delta(&node).unwrap();
            self.views.get_mut(&node).unwrap().apply(delta.clone());
            self.deltas.insert(node, delta);
        }
    }

    pub fn namespace(&mut self, name: &str, text: &str) {
        let namespace = Namespace {
            labels: labels(text),
            logging: false,
        };
        self.put(Input::Namespace(name.into(), Some(namespace)));
    }

    /// A new one starts on node1, without an address.
    pub fn pod(&mut self, text: &str, edit: impl FnOnce(&mut Pod)) {
        let pod = self.pods.entry(name(text)).or_insert_with(|| Pod {
            id: id(text),
            node: "node1".into(),
            labels: labels(&format!("pod={}", name(text).name)),
            service_account: "default".into(),
            addresses: addresses(""),
            ports: [].into(),
            terminating: false,
            created: 0,
        });
        edit(pod);
        let input = Input::Pod(name(text), Some(pod.clone()));
        self.put(input);
    }

    pub fn group(&mut self, name: &str, spec: GroupSpec) {
        self.put(Input::Group(group(name), Some(spec)));
    }

    /// With the frontend 10.96.0.1:80/TCP.
    pub fn service(&mut self, text: &str, pods: Option<&str>) {
        let service = Service {
            selector: pods.map(selector),
            frontends: vec![Frontend {
                address: "10.96.0.1:80".parse().unwrap(),
                protocol: Protocol::Tcp,
            }],
        };
        self.put(Input::Service(name(text), Some(service)));
    }

    pub fn view(&self, node: &str) -> &View {
        &self.views[node]
    }

    /// IPv4 first.
    pub fn exits(&self, pod: &str) -> Vec<Exit> {
        let view = &self.views[&self.pods[&name(pod)].node];
        let exits = view.pods[&id(pod)].selection.exits;
        assert_eq!(exits, self.reference.exits(id(pod)));
        exits.iter().collect()
    }

    pub fn problem(&self, policy: &Written) -> Option<Problem> {
        self.index.standing(&policy.name).unwrap().problem
    }

    /// TCP from port 1000. An end is a Pod or an address, and IPv4 unless an address says otherwise.
    pub fn connection(&self, from: &str, to: &str, port: u16) -> Connection {
        let literal = from.parse().or(to.parse());
        let family = literal.map_or(Family::V4, Family::of);
        let end = |text: &str, port| match text.parse() {
            Ok(address) => (None, SocketAddr::new(address, port)),
            Err(_) => {
                let address = self.pods[&name(text)].addresses.get(family).unwrap();
                (Some(id(text)), SocketAddr::new(address, port))
            }
        };
        let ((from, source), (to, destination)) = (end(from, 1000), end(to, port));
        Connection {
            from,
            to,
            protocol: Protocol::Tcp.number(),
            source,
            dialled: destination,
            destination,
            icmp_type: 0,
            icmp_code: 0,
        }
    }

    pub fn judge(&self, connection: &Connection) -> Judgement {
        let judgement = self.reference.judge(connection);
        assert_eq!(judge(self.views.values(), connection), judgement);
        judgement
    }

    pub fn tcp(&self, from: &str, to: &str, port: u16) -> Action {
        self.judge(&self.connection(from, to, port)).action()
    }

    pub fn over(&self, protocol: u8, from: &str, to: &str, port: u16) -> Action {
        let connection = self.connection(from, to, port);
        self.judge(&Connection {
            protocol,
            ..connection
        })
        .action()
    }

    /// The other Pods that may connect to its port 80.
    pub fn clients(&self, pod: &str) -> String {
        let allowed = |from: &&str| *from != pod && self.tcp(from, pod, 80) == Action::Allow;
        Vec::from_iter(PODS.into_iter().filter(allowed)).join(" ")
    }

    /// The other Pods whose port 80 it may connect to.
    pub fn servers(&self, pod: &str) -> String {
        let allowed = |to: &&str| *to != pod && self.tcp(pod, to, 80) == Action::Allow;
        Vec::from_iter(PODS.into_iter().filter(allowed)).join(" ")
    }
}
