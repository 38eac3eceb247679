//! Policies and groups as their authors wrote them, in one form for all three kinds of policy.

use ipnet::IpNet;
use seine_model::policy::{Action, Direction, Log, PolicyId, Priority, Traffic};

use crate::{Name, NamespacedName, Selector};

pub const TIER_APPLICATION: &str = "application";
/// Comes after Kubernetes policies, whatever its priority.
pub const TIER_BASELINE: &str = "baseline";
/// These priorities hold whether or not the Tiers' objects exist yet.
pub const DEFAULT_TIERS: [(&str, u8); 6] = [
    ("emergency", 50),
    ("securityops", 100),
    ("networkops", 150),
    ("platform", 200),
    (TIER_APPLICATION, 250),
    (TIER_BASELINE, 253),
];

/// The key in the id of a Kubernetes policy's isolation rule. Its other rules have their index
/// among those of their direction, and any other policy's have their name.
pub const ISOLATION_KEY: &str = "isolation";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicySpec {
    pub id: PolicyId,
    pub generation: i64,
    pub placement: Placement,
    /// The policy's own, or none where each rule has its own.
    pub applied_to: Box<[AppliedTo]>,
    /// Those of one direction are in the order written.
    pub rules: Box<[RuleSpec]>,
    /// Every defect of the object, those that its parts carry included. Any makes it Failed.
    pub defects: Box<[Defect]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Placement {
    /// It isolates its Pods in these directions, and has rules for those alone.
    Kubernetes { ingress: bool, egress: bool },
    /// Where no Tier has the name, the policy is Failed: it stands in `application`, and each of
    /// its rules has a defective condition.
    Tier { name: Name, priority: Priority },
}

/// A part of a stored object that cannot be enforced as written, such as a field that Seine lacks.
///
/// A defective peer or traffic matches nothing in an Allow, and everything in a Drop or a Reject.
/// A Pass that has one is a Drop, and so is a Pass in the baseline Tier. A defective `appliedTo`
/// selects no Pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Defect {
    /// Such as `spec.egress[0].to[1].fqdn`.
    pub field: String,
    /// Such as "Seine does not support fqdn yet".
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleSpec {
    /// Unique in the policy. `None` in a Kubernetes policy.
    pub name: Option<Name>,
    pub direction: Direction,
    pub action: Action,
    /// A Kubernetes policy's rules take theirs from its Namespace instead.
    pub log: Option<Log>,
    /// In addition to the policy's.
    pub applied_to: Box<[AppliedTo]>,
    /// Any of these. None at all matches every peer.
    pub peers: Box<[Peer]>,
    /// Any of these. None at all matches all traffic.
    pub traffic: Box<[TrafficSpec]>,
    /// It has a further condition that is defective, such as `l7Protocols`.
    pub defective: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TrafficSpec {
    /// In an egress rule, a named port matches the peers that are Pods with such a port.
    Traffic(Traffic),
    Defective,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodSelector {
    pub namespaces: Namespaces,
    pub pods: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Namespaces {
    Named(Name),
    Matching(Selector),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AppliedTo {
    Pods(PodSelector),
    ServiceAccount(NamespacedName),
    /// Its Pods. A group of Nodes, or a defective one, makes the policy Failed. A Namespace's Group
    /// that could reach beyond that Namespace selects nothing, and leaves the policy Pending.
    Group(GroupName),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    Pods(PodSelector),
    /// `namespaces.match: Self`: these Pods, in the Namespace of the Pod that the rule is applied to.
    SameNamespace(Selector),
    /// `namespaces.sameLabels`: these Pods, in the Namespaces that have the same values for all of
    /// `keys` as that of the Pod that the rule is applied to. Where it lacks one, no Pod;
    /// the rule's other peers and the policy's other rules still apply there.
    SameLabels {
        keys: Box<[Name]>,
        pods: Selector,
    },
    ServiceAccount(NamespacedName),
    Nodes(Selector),
    Block(Block),
    /// A group that does not exist has no members. A defective one is a defective peer.
    Group(GroupName),
    /// An entry of `toServices`.
    Service(NamespacedName),
    Defective,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block {
    /// Host bits are zero, in these and in `except`.
    pub cidr: IpNet,
    pub except: Box<[IpNet]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupName {
    /// `None` for a ClusterGroup.
    pub namespace: Option<Name>,
    pub name: Name,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupSpec {
    Pods(PodSelector),
    Nodes(Selector),
    Blocks(Box<[Block]>),
    /// The Pods that the Service selects.
    Service(NamespacedName),
    /// Groups of the same scope. If one is defective, so is this, though in `appliedTo` the others
    /// still count. If one has children itself, this is defective too, and none counts.
    Children(Box<[Name]>),
    /// It selects nothing.
    Empty,
    Defective(Defect),
}
