//! The spec of a ClusterGroup or a Group.

use super::json::object;
use super::{IpBlock, LabelSelector, ObjectReference};

object! {
    /// One way of selecting members. Only podSelector and namespaceSelector go together.
    pub struct GroupSpec {
        /// Pods with these labels.
        pub pod_selector: Option<LabelSelector>,
        /// Pods in the Namespaces with these labels.
        pub namespace_selector: Option<LabelSelector>,
        /// The addresses of the Nodes with these labels.
        pub node_selector: Option<LabelSelector>,
        /// Not supported yet.
        pub external_entity_selector: Option<LabelSelector>,
        /// Ranges of addresses.
        pub ip_blocks: Option<Vec<IpBlock>>,
        /// The Pods that this Service selects.
        pub service_reference: Option<ObjectReference>,
        /// The members of these groups, which may not have children themselves.
        pub child_groups: Option<Vec<String>>,
    }
}
