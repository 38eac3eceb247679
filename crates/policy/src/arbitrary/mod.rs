//! Seeded random clusters and connections, over Pods that the caller describes.
//!
//! Names, labels and priorities come from small alphabets, so that rules overlap, tie and match.

mod connections;
mod dice;
mod egresses;
mod policies;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use seine_model::policy::{NamedPort, PodId, PortRange};
use seine_model::{DualStack, Frontend, PodCidr};

use crate::{Input, Name, Namespace, NamespacedName, Node, Pod, Service};
use dice::Dice;

const NAMESPACES: [&str; 3] = ["x", "y", "z"];
const ACCOUNTS: [&str; 2] = ["default", "robot"];
const PORT_NAMES: [&str; 2] = ["http", "dns"];
const TIERS: [&str; 2] = ["first", "second"];
const GROUPS: [&str; 4] = ["g0", "g1", "g2", "g3"];
const POLICIES: usize = 9;

/// What really exists, and so never changes.
#[derive(Clone, Debug)]
pub struct Site {
    /// At least one.
    pub nodes: Vec<SiteNode>,
    /// At least one, each with an address.
    pub pods: Vec<SitePod>,
    /// Addresses that are no Pod's, which connections come from and go to. They may be Nodes'.
    pub outside: Vec<IpAddr>,
    pub services: Vec<SiteService>,
    /// Destination ports, at least one.
    pub ports: Vec<u16>,
    pub source_ports: PortRange,
}

#[derive(Clone, Debug)]
pub struct SiteNode {
    pub name: Name,
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: DualStack<PodCidr>,
}

#[derive(Clone, Debug)]
pub struct SitePod {
    pub node: Name,
    pub addresses: DualStack<IpAddr>,
}

#[derive(Clone, Debug)]
pub struct SiteService {
    /// Each frontend, and the one endpoint that it is translated to.
    pub frontends: Vec<(Frontend, SocketAddr)>,
}

#[derive(Clone, Debug)]
pub struct Generator {
    dice: Dice,
    site: Site,
    /// Of the site's Pods, in order.
    pod_names: Vec<NamespacedName>,
    generation: i64,
}

impl Generator {
    pub fn new(seed: u64, site: Site) -> Self {
        let dice = Dice::new(seed);
        let pod_names = (0..site.pods.len()).map(|index| NamespacedName {
            namespace: dice.name(&NAMESPACES),
            name: format!("pod-{index}").into(),
        });
        Self {
            pod_names: pod_names.collect(),
            dice,
            site,
            generation: 0,
        }
    }

    /// The id of the site's Pod with this index.
    pub fn pod_id(&self, index: usize) -> PodId {
        let name = &self.pod_names[index];
        PodId::of(&name.namespace, &name.name, "1")
    }

    /// A whole cluster. It replaces every object that this generator gave before.
    pub fn cluster(&mut self) -> Vec<Input> {
        self.generation += 1;
        let mut inputs = Vec::from_iter(NAMESPACES.map(|name| self.namespace(name)));
        inputs.extend(self.site.nodes.iter().map(|node| self.node(node)));
        inputs.extend((0..self.site.pods.len()).map(|index| self.pod(index)));
        inputs.extend((0..self.site.services.len()).map(|index| self.service(index)));
        inputs.extend(TIERS.map(|name| self.tier(name)));
        for namespace in NAMESPACES.map(Some).into_iter().chain([None]) {
            inputs.extend(GROUPS.map(|name| self.group(namespace, name)));
        }
        inputs.extend((0..POLICIES).map(|index| self.policy(index)));
        inputs
    }

    /// A change to one object. Namespaces, Nodes and Pods stay, and keep their addresses.
    pub fn edit(&mut self) -> Input {
        self.generation += 1;
        let (dice, site) = (&self.dice, &self.site);
        match dice.below(12) {
            0 | 1 => self.namespace(dice.pick(&NAMESPACES)),
            2 => self.node(&dice.pick(&site.nodes)),
            3..=5 => self.pod(dice.below(site.pods.len())),
            6 if !site.services.is_empty() => self.service(dice.below(site.services.len())),
            7 => self.tier(dice.pick(&TIERS)),
            8 => self.group(
                dice.maybe(50, || dice.pick(&NAMESPACES)),
                dice.pick(&GROUPS),
            ),
            _ => self.policy(dice.below(POLICIES)),
        }
    }

    fn namespace(&self, name: &str) -> Input {
        let namespace = Namespace {
            labels: self.dice.labels(),
            logging: self.dice.chance(30),
        };
        Input::Namespace(name.into(), Some(namespace))
    }

    fn node(&self, node: &SiteNode) -> Input {
        let object = Node {
            labels: self.dice.labels(),
            addresses: node.addresses.clone(),
            pod_cidrs: node.pod_cidrs,
        };
        Input::Node(node.name.clone(), Some(object))
    }

    fn pod(&self, index: usize) -> Input {
        let dice = &self.dice;
        let ports = dice.several(0..=4, || NamedPort {
            name: dice.name(&PORT_NAMES),
            protocol: dice.protocol(),
            number: dice.pick(&self.site.ports),
        });
        let pod = Pod {
            id: self.pod_id(index),
            node: self.site.pods[index].node.clone(),
            labels: dice.labels(),
            service_account: dice.name(&ACCOUNTS),
            addresses: self.site.pods[index].addresses,
            ports: BTreeSet::from_iter(ports).into_iter().collect(),
            terminating: false,
            created: 0,
        };
        Input::Pod(self.pod_names[index].clone(), Some(pod))
    }

    fn service(&self, index: usize) -> Input {
        let frontends = self.site.services[index].frontends.iter();
        let service = self.dice.maybe(90, || Service {
            selector: self.dice.maybe(85, || self.dice.selector()),
            frontends: frontends.map(|(frontend, _)| *frontend).collect(),
        });
        Input::Service(service_name(index), service)
    }

    fn tier(&self, name: &str) -> Input {
        let priority = self.dice.maybe(85, || self.dice.pick(&[10, 50, 120]));
        Input::Tier(name.into(), priority)
    }
}

fn service_name(index: usize) -> NamespacedName {
    NamespacedName {
        namespace: NAMESPACES[index % NAMESPACES.len()].into(),
        name: format!("service-{index}").into(),
    }
}
