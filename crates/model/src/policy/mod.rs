//! Network policy as one Node knows it: no labels and no selectors, only ids and addresses.
//!
//! The controller sends each Node a [`View`]. The agent joins that with its Pods' links into
//! [`PolicyRows`], which a datapath enforces.
//!
//! A new connection is judged twice: by the egress rules of the Pod that opens it, then by the
//! ingress rules of the Pod that receives it. On each side the matching rule that comes first by
//! [`Rule::order`] decides. If that is a Pass, the first that is not [`Rank::Tiered`] decides. A
//! connection that no rule decides is allowed.

mod id;
mod rows;
mod rule;
mod view;

pub use id::{GroupId, Groups, PodId, PolicyId, RuleId};
pub use rows::{Member, NamedPort, PolicyRows, Selection, Subject};
pub use rule::{
    Action, Direction, InvalidPortRange, InvalidPriority, Log, Peers, Policy, PolicyKind,
    PolicyName, Port, PortPrefix, PortRange, Priority, Rank, Rule, Traffic,
};
pub use view::{Delta, LocalPod, View};
