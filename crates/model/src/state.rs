//! A Node's desired state as rows, and the contract of those who write rows to the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::policy::{Groups, Member, Policy, PolicyId, PolicyRows, Subject};
use crate::{EgressIp, Frontend, NodeNetwork, Peer, Pod, PodCidr, PodLink, PodPort, Service};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DesiredState {
    pub node: Option<NodeNetwork>,
    pub peers: BTreeMap<PodCidr, Peer>,
    pub egress_ips: BTreeMap<IpAddr, EgressIp>,
    /// Destinations that no Egress captures, with their host bits zero. Pod CIDRs, the Nodes'
    /// transport addresses, link-local addresses and the ranges left to kube-proxy need no row.
    pub exemptions: BTreeSet<IpNet>,
    pub policy: PolicyRows,
    pub pods: BTreeMap<PodLink, Pod>,
    pub services: BTreeMap<Frontend, Service>,
    /// Where NodePorts are served. 127.0.0.1 may be among them, for the Node itself.
    pub node_port_addresses: BTreeSet<IpAddr>,
    /// The ports of NodePortLocal.
    pub local_ports: BTreeMap<Frontend, PodPort>,
}

/// The kinds of row, in the order in which they are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Node,
    Peer,
    /// Egress IPs and exemptions.
    Egress,
    /// Members, policies and subjects. All that are dirty are written as one transaction.
    Policy,
    Pod,
    /// Services, and the addresses of NodePorts.
    Service,
    LocalPort,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Node,
        Self::Peer,
        Self::Egress,
        Self::Policy,
        Self::Pod,
        Self::Service,
        Self::LocalPort,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Peer => "peer",
            Self::Egress => "egress",
            Self::Policy => "policy",
            Self::Pod => "pod",
            Self::Service => "service",
            Self::LocalPort => "node_port_local",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RowKey {
    Node,
    Peer(PodCidr),
    EgressIp(IpAddr),
    Exemption(IpNet),
    Member(Member),
    Policy(PolicyId),
    Subject(PodLink),
    Pod(PodLink),
    NodePortAddress(IpAddr),
    Service(Frontend),
    LocalPort(Frontend),
}

impl RowKey {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Node => Kind::Node,
            Self::Peer(_) => Kind::Peer,
            Self::EgressIp(_) | Self::Exemption(_) => Kind::Egress,
            Self::Member(_) | Self::Policy(_) | Self::Subject(_) => Kind::Policy,
            Self::Pod(_) => Kind::Pod,
            Self::NodePortAddress(_) | Self::Service(_) => Kind::Service,
            Self::LocalPort(_) => Kind::LocalPort,
        }
    }
}

impl fmt::Display for RowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind().name())?;
        match self {
            Self::Node => Ok(()),
            Self::Peer(cidr) => write!(f, " {cidr}"),
            Self::EgressIp(address) => write!(f, " IP {address}"),
            Self::Exemption(net) => write!(f, " exemption {net}"),
            Self::Member(member) => write!(f, " peer {member}"),
            Self::Policy(id) => write!(f, " {id}"),
            Self::Subject(link) => write!(f, " of {link}"),
            Self::Pod(link) => write!(f, " {link}"),
            Self::NodePortAddress(address) => write!(f, " NodePort address {address}"),
            Self::Service(frontend) | Self::LocalPort(frontend) => write!(f, " {frontend}"),
        }
    }
}

/// A row's new value; `None` removes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    Node(Box<NodeNetwork>),
    Peer(PodCidr, Option<Peer>),
    EgressIp(IpAddr, Option<EgressIp>),
    /// Whether it is wanted.
    Exemption(IpNet, bool),
    Member(Member, Option<Groups>),
    Policy(PolicyId, Option<Arc<Policy>>),
    Subject(PodLink, Option<Subject>),
    Pod(PodLink, Option<Pod>),
    /// Whether it is wanted.
    NodePortAddress(IpAddr, bool),
    Service(Frontend, Option<Service>),
    LocalPort(Frontend, Option<PodPort>),
}

impl Update {
    pub fn key(&self) -> RowKey {
        match self {
            Self::Node(_) => RowKey::Node,
            Self::Peer(cidr, _) => RowKey::Peer(*cidr),
            Self::EgressIp(address, _) => RowKey::EgressIp(*address),
            Self::Exemption(net, _) => RowKey::Exemption(*net),
            Self::Member(member, _) => RowKey::Member(*member),
            Self::Policy(id, _) => RowKey::Policy(*id),
            Self::Subject(link, _) => RowKey::Subject(*link),
            Self::Pod(link, _) => RowKey::Pod(*link),
            Self::NodePortAddress(address, _) => RowKey::NodePortAddress(*address),
            Self::Service(frontend, _) => RowKey::Service(*frontend),
            Self::LocalPort(frontend, _) => RowKey::LocalPort(*frontend),
        }
    }
}

impl DesiredState {
    /// Returns whether the update changed anything.
    pub fn update(&mut self, update: Update) -> bool {
        match update {
            Update::Node(node) => self.node.replace((*node).clone()).as_ref() != Some(&*node),
            Update::Peer(cidr, peer) => set(&mut self.peers, cidr, peer),
            Update::EgressIp(address, row) => set(&mut self.egress_ips, address, row),
            Update::Exemption(net, true) => self.exemptions.insert(net),
            Update::Exemption(net, false) => self.exemptions.remove(&net),
            Update::Member(member, groups) => set(&mut self.policy.members, member, groups),
            Update::Policy(id, policy) => set(&mut self.policy.policies, id, policy),
            Update::Subject(link, subject) => set(&mut self.policy.subjects, link, subject),
            Update::Pod(link, pod) => set(&mut self.pods, link, pod),
            Update::Service(frontend, service) => set(&mut self.services, frontend, service),
            Update::NodePortAddress(address, true) => self.node_port_addresses.insert(address),
            Update::NodePortAddress(address, false) => self.node_port_addresses.remove(&address),
            Update::LocalPort(frontend, port) => set(&mut self.local_ports, frontend, port),
        }
    }

    pub fn contains(&self, key: &RowKey) -> bool {
        match key {
            RowKey::Node => self.node.is_some(),
            RowKey::Peer(cidr) => self.peers.contains_key(cidr),
            RowKey::EgressIp(address) => self.egress_ips.contains_key(address),
            RowKey::Exemption(net) => self.exemptions.contains(net),
            RowKey::Member(member) => self.policy.members.contains_key(member),
            RowKey::Policy(id) => self.policy.policies.contains_key(id),
            RowKey::Subject(link) => self.policy.subjects.contains_key(link),
            RowKey::Pod(link) => self.pods.contains_key(link),
            RowKey::Service(frontend) => self.services.contains_key(frontend),
            RowKey::NodePortAddress(address) => self.node_port_addresses.contains(address),
            RowKey::LocalPort(frontend) => self.local_ports.contains_key(frontend),
        }
    }

    /// Every wanted row of a kind.
    pub fn rows(&self, kind: Kind) -> Vec<RowKey> {
        fn keys<'a, K: Copy + 'a>(
            keys: impl IntoIterator<Item = &'a K>,
            row: fn(K) -> RowKey,
        ) -> impl Iterator<Item = RowKey> {
            keys.into_iter().copied().map(row)
        }
        let policy = &self.policy;
        match kind {
            Kind::Node => self.node.iter().map(|_| RowKey::Node).collect(),
            Kind::Peer => keys(self.peers.keys(), RowKey::Peer).collect(),
            Kind::Egress => keys(self.egress_ips.keys(), RowKey::EgressIp)
                .chain(keys(&self.exemptions, RowKey::Exemption))
                .collect(),
            Kind::Policy => keys(policy.members.keys(), RowKey::Member)
                .chain(keys(policy.policies.keys(), RowKey::Policy))
                .chain(keys(policy.subjects.keys(), RowKey::Subject))
                .collect(),
            Kind::Pod => keys(self.pods.keys(), RowKey::Pod).collect(),
            Kind::Service => keys(&self.node_port_addresses, RowKey::NodePortAddress)
                .chain(keys(self.services.keys(), RowKey::Service))
                .collect(),
            Kind::LocalPort => keys(self.local_ports.keys(), RowKey::LocalPort).collect(),
        }
    }

    pub fn count(&self, kind: Kind) -> usize {
        match kind {
            Kind::Node => self.node.iter().len(),
            Kind::Peer => self.peers.len(),
            Kind::Egress => self.egress_ips.len() + self.exemptions.len(),
            Kind::Policy => {
                let rows = &self.policy;
                rows.members.len() + rows.policies.len() + rows.subjects.len()
            }
            Kind::Pod => self.pods.len(),
            Kind::Service => self.services.len() + self.node_port_addresses.len(),
            Kind::LocalPort => self.local_ports.len(),
        }
    }
}

pub(crate) fn set<K: Ord, V: PartialEq>(
    rows: &mut BTreeMap<K, V>,
    key: K,
    value: Option<V>,
) -> bool {
    if rows.get(&key) == value.as_ref() {
        return false;
    }
    match value {
        Some(value) => rows.insert(key, value),
        None => rows.remove(&key),
    };
    true
}

/// Something that makes its part of the kernel match the rows: the host, or a datapath.
///
/// A writer adopts what an earlier process left, and touches only the rows or the kind that it is
/// asked about. Other kinds in `state` may be incomplete, because their sources are not in sync yet.
pub trait Writer {
    /// Makes each of `rows` what `state` says, removing those that `state` lacks.
    ///
    /// The rows are of one kind. Writing a row that is already right disturbs no packet. One row's
    /// failure does not stop the others.
    ///
    /// Policy rows take effect together: a connection is judged by the old rows or by the new. If
    /// the kernel refuses that, all of `rows` fail. A subject whose rules do not fit is isolated
    /// instead, and is returned as failed from every call, named in `rows` or not, until they do.
    fn apply(&mut self, state: &DesiredState, rows: &[RowKey]) -> Vec<Failure>;

    /// Reads the kernel afresh, and returns the rows of `kind` that need [`Self::apply`]: those that
    /// are missing, different or no longer wanted. Leftovers that no key names are removed here.
    /// Policy may be written here whole, since its leftovers cannot go apart from the rest.
    fn resync(&mut self, state: &DesiredState, kind: Kind) -> Result<Vec<RowKey>, WriteError>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub row: RowKey,
    pub error: WriteError,
}

/// Why a write failed, as the text of an error and all its causes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WriteError(String);

impl<E: Error> From<E> for WriteError {
    fn from(error: E) -> Self {
        let mut text = error.to_string();
        let mut cause = error.source();
        while let Some(error) = cause {
            text = format!("{text}: {error}");
            cause = error.source();
        }
        Self(text)
    }
}

impl fmt::Display for WriteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
