//! The two ends of a rule: what it is applied to, and its peers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::LabelSelector;
use super::json::object;

object! {
    pub struct AppliedTo {
        /// Pods with these labels.
        pub pod_selector: Option<LabelSelector>,
        /// Pods in the Namespaces with these labels.
        pub namespace_selector: Option<LabelSelector>,
        /// The Pods of the group with this name.
        pub group: String,
        /// The Pods that run as this ServiceAccount.
        #[schemars(extend("required" = ["name", "namespace"]))]
        pub service_account: Option<ObjectReference>,
        /// Not supported yet.
        #[schemars(extend("required" = ["name", "namespace"]))]
        pub service: Option<ObjectReference>,
        /// Not supported yet.
        pub node_selector: Option<LabelSelector>,
        /// Not supported yet.
        pub external_entity_selector: Option<LabelSelector>,
    }
}

object! {
    pub struct Peer {
        /// Pods with these labels.
        pub pod_selector: Option<LabelSelector>,
        /// Pods in the Namespaces with these labels.
        pub namespace_selector: Option<LabelSelector>,
        /// Pods in Namespaces that are chosen by that of the Pod that the rule is applied to.
        pub namespaces: Option<PeerNamespaces>,
        /// A range of addresses. Selectors beside it have no effect.
        pub ip_block: Option<IpBlock>,
        /// The members of the group with this name.
        pub group: String,
        /// The Pods that run as this ServiceAccount.
        #[schemars(extend("required" = ["name", "namespace"]))]
        pub service_account: Option<ObjectReference>,
        /// The addresses of the Nodes with these labels.
        pub node_selector: Option<LabelSelector>,
        /// Not supported yet.
        pub external_entity_selector: Option<LabelSelector>,
        /// Not supported yet.
        pub fqdn: String,
        /// ClusterSet is not supported yet.
        pub scope: Option<Scope>,
    }
}

object! {
    #[schemars(extend("minProperties" = 1, "maxProperties" = 1))]
    pub struct PeerNamespaces {
        /// Self is the same Namespace.
        #[serde(rename = "match")]
        pub match_: Option<NamespaceMatch>,
        /// The Namespaces that have the same values for all of these label keys.
        pub same_labels: Vec<String>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum NamespaceMatch {
    #[serde(rename = "Self")]
    Same,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Scope {
    Cluster,
    ClusterSet,
}

object! {
    pub struct IpBlock {
        /// Such as 10.0.0.0/8 or fd00::/64.
        #[schemars(extend("format" = "cidr"))]
        pub cidr: String,
        /// Smaller ranges inside cidr to leave out.
        #[schemars(extend("items" = {"type": "string", "format": "cidr"}))]
        pub except: Vec<String>,
    }
}

object! {
    pub struct ObjectReference {
        pub name: String,
        pub namespace: String,
    }
}

object! {
    pub struct PeerService {
        pub name: String,
        /// In a NetworkPolicy, the default is the policy's own.
        pub namespace: String,
        /// ClusterSet is not supported yet.
        // No `Scope`, because a NetworkPolicy's schema takes any word here.
        pub scope: String,
    }
}
