//! The rows of [`crate::Kind::Policy`].

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;

use super::{Groups, Policy, PolicyId, Rule};
use crate::{DualStack, Exit, Frontend, PodLink, Protocol};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PolicyRows {
    /// The groups that hold each member. Never none.
    pub members: BTreeMap<Member, Groups>,
    pub policies: BTreeMap<PolicyId, Arc<Policy>>,
    /// A Pod's link that has no row here opens and accepts no connection, as if isolated.
    pub subjects: BTreeMap<PodLink, Subject>,
}

/// What a group of peers consists of. A connection's peer is in the groups of every member that
/// matches it: a prefix inside another does not hide that one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Member {
    /// One address, or a block with its host bits zero. It matches its own family only.
    Addresses(IpNet),
    /// A connection's destination after Service translation. For named ports in egress rules.
    Endpoint(Frontend),
    /// A connection's destination as it was dialled. For `toServices` in egress rules.
    Service(Frontend),
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Addresses(net) => net.fmt(f),
            Self::Endpoint(endpoint) => write!(f, "endpoint {endpoint}"),
            Self::Service(frontend) => write!(f, "Service {frontend}"),
        }
    }
}

/// What governs the connections of one Pod's link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    /// Its policies are unknown. It gets no new connection but those from its own Node.
    Isolated,
    Selected(Selection),
}

/// The default is a Pod that no policy or Egress selects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selection {
    /// The groups that hold the Pod, of those that rules are applied to.
    pub groups: Groups,
    /// In ascending order. Two containers may give one name to different ports.
    pub ports: Arc<[NamedPort]>,
    /// For each family, that of the oldest Egress that selects the Pod and has one.
    pub exits: DualStack<Exit>,
}

impl Selection {
    pub fn is_subject_to(&self, rule: &Rule) -> bool {
        self.groups.overlaps(&rule.applied_to)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamedPort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub number: u16,
}
