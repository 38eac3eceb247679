//! Kubernetes objects in, the policy index's inputs out. No I/O, and nothing fails: what cannot be
//! enforced as written becomes a `Defect` that names the field.

mod block;
mod cluster;
mod group;
mod kubernetes;
mod peer;
mod policy;
mod rule_name;
mod traffic;
mod unreadable;

use seine_api::project::{field, selector, shared};

pub use cluster::{namespace, node, pod, service, tier};
pub use group::{cluster_group, group, group_defects, unreadable_group};
pub use kubernetes::kubernetes_policy;
pub use policy::{cluster_policy, namespaced_policy, policy_defects, tier_name};
pub use rule_name::missing_rule_names;
pub use unreadable::unreadable_policy;

#[cfg(test)]
mod tests;
