//! All that policy depends on, as compact projections of the cluster's objects.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use seine_model::policy::{NamedPort, PodId, PolicyName};
use seine_model::{DualStack, Exit, Frontend, PodCidr};

use crate::{GroupName, GroupSpec, Labels, PodSelector, PolicySpec, Selector};

pub type Name = Arc<str>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespacedName {
    pub namespace: Name,
    pub name: Name,
}

/// An object's new projection; `None` removes it. Any may come before one that it refers to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    Namespace(Name, Option<Namespace>),
    Pod(NamespacedName, Option<Pod>),
    Node(Name, Option<Node>),
    Service(NamespacedName, Option<Service>),
    /// Its priority.
    Tier(Name, Option<u8>),
    Group(GroupName, Option<GroupSpec>),
    Policy(PolicyName, Option<PolicySpec>),
    Egress(Name, Option<Egress>),
    /// The addresses that a Node's agent says it has given to Pods. None means that a Pod's sandbox
    /// is gone. It is believed about that Node's Pods and Pod CIDRs only, and there it overrides
    /// [`Pod::addresses`]: of that Pod, and of any other that still shows the address. It
    /// takes the address from those even while its own Pod is unknown. It outlasts its Node's
    /// object, without effect, until an empty and complete one removes it.
    Attachments {
        node: Name,
        /// The Node has no others.
        complete: bool,
        pods: BTreeMap<PodId, DualStack<IpAddr>>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Namespace {
    pub labels: Labels,
    /// Whether its Kubernetes policies are logged.
    pub logging: bool,
}

/// A Pod that is bound to a Node, is not on the host network, and has not finished. No other is
/// selected by anything. Until its Namespace is known, it is in no view and no group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub id: PodId,
    pub node: Name,
    pub labels: Labels,
    pub service_account: Name,
    /// From its status.
    pub addresses: DualStack<IpAddr>,
    /// In ascending order.
    pub ports: Arc<[NamedPort]>,
    /// Of Pods whose status shows one address, it belongs to one that is not terminating, then to
    /// the one created last, then to the greater id.
    pub terminating: bool,
    /// Seconds since 1970.
    pub created: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub labels: Labels,
    /// Its own and its transport addresses. As a peer it also has each Pod CIDR's gateway.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: DualStack<PodCidr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// `None` where it selects no Pod.
    pub selector: Option<Selector>,
    /// Each port of each ClusterIP.
    pub frontends: Vec<Frontend>,
}

/// In each family, a Pod has the exit of the oldest Egress that selects it and has one there. Of two
/// that are as old, the lesser name counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Egress {
    /// Seconds since 1970.
    pub created: i64,
    /// `None` selects no Pod.
    pub applied_to: Option<PodSelector>,
    pub exits: DualStack<Exit>,
}
