//! Labels and selectors in, each Node's rules out. No I/O.

mod index;
mod input;
mod selector;
mod spec;

#[cfg(feature = "arbitrary")]
pub mod arbitrary;
pub mod reference;

pub use index::{GroupStanding, Index, Problem, Settled, Standing};
pub use input::{Egress, Input, Name, Namespace, NamespacedName, Node, Pod, Service};
pub use selector::{Labels, Operator, Requirement, Selector, Values};
pub use spec::{
    AppliedTo, Block, DEFAULT_TIERS, Defect, GroupName, GroupSpec, ISOLATION_KEY, Namespaces, Peer,
    Placement, PodSelector, PolicySpec, RuleSpec, TIER_APPLICATION, TIER_BASELINE, TrafficSpec,
};
