//! What a group selects, in a form in which equal groups have equal ids.

use ipnet::IpNet;
use seine_model::Protocol;
use seine_model::policy::GroupId;

use crate::{Labels, Name, NamespacedName, Namespaces, Operator, PodSelector, Selector};

#[derive(Clone, Debug)]
pub enum Definition {
    /// As a peer, their addresses. No other kind has rules applied to it.
    Pods(PodSet),
    Nodes(Selector),
    /// As [`super::blocks::flatten`] gives them.
    Blocks(Box<[IpNet]>),
    /// Its frontends.
    Service(NamespacedName),
    /// The endpoints at which these Pods have the port.
    PortOfPods(Box<PodSet>, PortName),
    /// The same, of any Pod's addresses in these blocks.
    PortInBlocks(Box<[IpNet]>, PortName),
}

/// The Pods that meet all four conditions.
#[derive(Clone, Debug, Default)]
pub struct PodSet {
    pub scope: Scope,
    pub labels: Selector,
    pub account: Option<Name>,
}

/// The Namespaces that meet both conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope {
    pub name: Option<Name>,
    pub labels: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortName {
    pub name: Name,
    pub protocol: Protocol,
}

impl Scope {
    pub fn named(name: &Name) -> Self {
        Self {
            name: Some(name.clone()),
            labels: Selector::default(),
        }
    }

    pub fn matching(labels: Selector) -> Self {
        Self { name: None, labels }
    }

    pub fn holds(&self, name: &Name, labels: &Labels) -> bool {
        self.name.as_ref().is_none_or(|own| own == name) && self.labels.matches(labels)
    }
}

impl PodSet {
    pub fn new(scope: Scope, labels: &Selector) -> Self {
        Self {
            scope,
            labels: labels.clone(),
            account: None,
        }
    }

    pub fn selected_by(selector: &PodSelector) -> Self {
        let scope = match &selector.namespaces {
            Namespaces::Named(name) => Scope::named(name),
            Namespaces::Matching(labels) => Scope::matching(labels.clone()),
        };
        Self::new(scope, &selector.pods)
    }

    pub fn running_as(account: &NamespacedName) -> Self {
        Self {
            scope: Scope::named(&account.namespace),
            labels: Selector::default(),
            account: Some(account.name.clone()),
        }
    }

    /// Those of these Pods that are in `scope` too. `None` if the two name different Namespaces.
    pub fn within(&self, scope: &Scope) -> Option<Self> {
        let name = match (&self.scope.name, &scope.name) {
            (Some(own), Some(other)) if own != other => return None,
            (own, other) => own.clone().or_else(|| other.clone()),
        };
        let both = [&self.scope.labels, &scope.labels].map(Selector::requirements);
        let labels = both.into_iter().flatten().cloned().collect();
        Some(Self {
            scope: Scope { name, labels },
            ..self.clone()
        })
    }

    /// That of its [`Definition::Pods`].
    pub fn id(&self) -> GroupId {
        Encoding::new("pods").pods(self).id()
    }
}

impl Definition {
    pub fn id(&self) -> GroupId {
        match self {
            Self::Pods(pods) => pods.id(),
            Self::Nodes(labels) => Encoding::new("nodes").selector(labels).id(),
            Self::Blocks(nets) => Encoding::new("blocks").nets(nets).id(),
            Self::Service(service) => {
                let encoding = Encoding::new("service").text(&service.namespace);
                encoding.text(&service.name).id()
            }
            Self::PortOfPods(pods, port) => Encoding::new("pod port").pods(pods).port(port).id(),
            Self::PortInBlocks(nets, port) => {
                Encoding::new("block port").nets(nets).port(port).id()
            }
        }
    }
}

/// Every text and list follows its length, so no two definitions have the same bytes. A change
/// here changes ids, and so rewrites every Node's rules at an upgrade.
struct Encoding(Vec<u8>);

impl Encoding {
    fn new(kind: &str) -> Self {
        Self(Vec::with_capacity(128)).text(kind)
    }

    fn id(self) -> GroupId {
        GroupId::of(&self.0)
    }

    /// As LEB128.
    fn number(mut self, mut number: usize) -> Self {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    fn bytes(mut self, bytes: &[u8]) -> Self {
        self = self.number(bytes.len());
        self.0.extend_from_slice(bytes);
        self
    }

    fn text(self, text: &str) -> Self {
        self.bytes(text.as_bytes())
    }

    fn list<I: ExactSizeIterator>(self, items: I, each: impl Fn(Self, I::Item) -> Self) -> Self {
        let counted = self.number(items.len());
        items.fold(counted, each)
    }

    fn names<'a>(self, names: impl ExactSizeIterator<Item = &'a Name>) -> Self {
        self.list(names, |encoding, name| encoding.text(name))
    }

    fn selector(self, selector: &Selector) -> Self {
        self.list(selector.requirements().iter(), |encoding, requirement| {
            let encoding = encoding.text(&requirement.key);
            match &requirement.operator {
                Operator::In(values) => encoding.number(0).names(values.iter()),
                Operator::NotIn(values) => encoding.number(1).names(values.iter()),
                Operator::Exists => encoding.number(2),
                Operator::DoesNotExist => encoding.number(3),
            }
        })
    }

    fn pods(self, pods: &PodSet) -> Self {
        self.names(pods.scope.name.iter())
            .selector(&pods.scope.labels)
            .selector(&pods.labels)
            .names(pods.account.iter())
    }

    fn nets(self, nets: &[IpNet]) -> Self {
        self.list(nets.iter(), |encoding, net| {
            let encoding = encoding.number(net.prefix_len().into());
            match net {
                IpNet::V4(net) => encoding.bytes(&net.addr().octets()),
                IpNet::V6(net) => encoding.bytes(&net.addr().octets()),
            }
        })
    }

    fn port(self, port: &PortName) -> Self {
        self.text(&port.name).number(port.protocol.number().into())
    }
}
