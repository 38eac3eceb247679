//! A made-up cluster of many small Namespaces, as the inputs of the controller's index.

use std::net::{IpAddr, Ipv4Addr};

use seine_model::policy::{Action, Direction, PodId, PolicyId, PolicyKind, PolicyName};
use seine_policy::{
    AppliedTo, Input, Labels, Name, Namespace, NamespacedName, Namespaces, Node, Operator, Peer,
    Placement, Pod, PodSelector, PolicySpec, Requirement, RuleSpec, Selector,
};

/// Each has a policy, which admits only its own Pods. A third isolates the Namespace.
pub const APPS: [&str; 2] = ["one", "other"];
const PODS_EACH: u32 = 4;
const PODS_A_NODE: u32 = 100;

#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    pub namespaces: u32,
    pub pods: u32,
    pub policies: u32,
    pub nodes: u32,
}

impl Cluster {
    pub fn of(namespaces: u32) -> Self {
        Self {
            namespaces,
            pods: namespaces * PODS_EACH,
            policies: namespaces * (APPS.len() as u32 + 1),
            nodes: (namespaces * PODS_EACH).div_ceil(PODS_A_NODE),
        }
    }

    pub fn node_names(&self) -> impl Iterator<Item = Name> {
        (0..self.nodes).map(node_name)
    }

    /// No two share a text, as when each is parsed from an object of its own.
    pub fn inputs(&self) -> Vec<Input> {
        let node = |name| Input::Node(name, Some(Node::default()));
        let mut inputs = Vec::from_iter(self.node_names().map(node));
        for number in 0..self.namespaces {
            let name = namespace_name(number);
            let labels = Labels::from_iter([("kubernetes.io/metadata.name", &*name)]);
            let logging = false;
            inputs.push(Input::Namespace(name, Some(Namespace { labels, logging })));
            inputs.push(policy(number, None));
            inputs.extend(APPS.map(|app| policy(number, Some(app))));
        }
        inputs.extend((0..self.pods).map(|number| self.pod(number, APPS[number as usize % 2])));
        inputs
    }

    /// A Namespace's Pods are on different Nodes.
    pub fn pod(&self, number: u32, app: &str) -> Input {
        let name = NamespacedName {
            namespace: namespace_name(number / PODS_EACH),
            name: format!("pod-{number}").into(),
        };
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 1).to_bits() + number);
        let pod = Pod {
            id: PodId::of(&name.namespace, &name.name, ""),
            node: node_name(number % self.nodes),
            labels: Labels::from_iter([("app", app)]),
            service_account: "default".into(),
            addresses: [IpAddr::from(address)].into_iter().collect(),
            ports: Default::default(),
            terminating: false,
            created: 0,
        };
        Input::Pod(name, Some(pod))
    }
}

fn node_name(number: u32) -> Name {
    format!("node-{number}").into()
}

fn namespace_name(number: u32) -> Name {
    format!("namespace-{number}").into()
}

fn policy(namespace: u32, app: Option<&str>) -> Input {
    let pods = || PodSelector {
        namespaces: Namespaces::Named(namespace_name(namespace)),
        pods: Selector::from_iter(app.map(|app| Requirement {
            key: "app".into(),
            operator: Operator::In([app].into_iter().collect()),
        })),
    };
    let rule = |_| RuleSpec {
        name: None,
        direction: Direction::Ingress,
        action: Action::Allow,
        log: None,
        applied_to: [].into(),
        peers: [Peer::Pods(pods())].into(),
        traffic: [].into(),
        defective: false,
    };
    let name = PolicyName {
        kind: PolicyKind::Kubernetes,
        namespace: Some(namespace_name(namespace)),
        name: app.unwrap_or("isolate").into(),
    };
    let spec = PolicySpec {
        id: PolicyId::of(&name.to_string()),
        generation: 1,
        placement: Placement::Kubernetes {
            ingress: true,
            egress: app.is_none(),
        },
        applied_to: [AppliedTo::Pods(pods())].into(),
        rules: app.map(rule).into_iter().collect(),
        defects: [].into(),
    };
    Input::Policy(name, Some(spec))
}
