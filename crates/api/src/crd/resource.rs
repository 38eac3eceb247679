//! The kinds, as objects that a client can read and write.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::{ClusterResourceScope, Metadata, NamespaceResourceScope, Resource};
use schemars::JsonSchema;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use super::json::or_default;
use super::{
    EgressSpec, EgressStatus, ExternalIpPoolSpec, GroupSpec, GroupStatus, PolicySpec, PolicyStatus,
    PoolStatus, TierSpec,
};

// kube's derive needs a type of spec for each kind, and cannot read an object that has no spec.
macro_rules! resource {
    ($(#[$doc:meta])* $kind:ident, $name:literal, $plural:literal, $scope:ty, $spec:ty $(, $field:ident: $status:ty)?) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
        pub struct $kind {
            #[serde(default)]
            #[schemars(skip)]
            pub metadata: ObjectMeta,
            #[serde(default, deserialize_with = "or_default")]
            pub spec: $spec,
            $(pub $field: Option<$status>,)?
        }

        impl Resource for $kind {
            const API_VERSION: &'static str = "crd.antrea.io/v1beta1";
            const GROUP: &'static str = "crd.antrea.io";
            const KIND: &'static str = $name;
            const VERSION: &'static str = "v1beta1";
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = $scope;
        }

        impl Metadata for $kind {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }

        impl Serialize for $kind {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let mut map = serializer.serialize_map(None)?;
                map.serialize_entry("apiVersion", Self::API_VERSION)?;
                map.serialize_entry("kind", Self::KIND)?;
                map.serialize_entry("metadata", &self.metadata)?;
                map.serialize_entry("spec", &self.spec)?;
                $(if let Some(status) = &self.$field {
                    map.serialize_entry("status", status)?;
                })?
                map.end()
            }
        }
    };
}

resource!(
    /// Ordered rules for Pods of any Namespace.
    ClusterNetworkPolicy, "ClusterNetworkPolicy", "clusternetworkpolicies", ClusterResourceScope,
    PolicySpec, status: PolicyStatus
);
resource!(
    /// Ordered rules for Pods of one Namespace.
    NetworkPolicy, "NetworkPolicy", "networkpolicies", NamespaceResourceScope, PolicySpec,
    status: PolicyStatus
);
resource!(
    /// A layer of policies. All of its rules come before those of the next Tier.
    Tier, "Tier", "tiers", ClusterResourceScope, TierSpec
);
resource!(
    /// A named set of Pods, Nodes or addresses, for use in ClusterNetworkPolicies.
    ClusterGroup, "ClusterGroup", "clustergroups", ClusterResourceScope, GroupSpec,
    status: GroupStatus
);
resource!(
    /// A named set of Pods or addresses, for use in the NetworkPolicies of its Namespace.
    Group, "Group", "groups", NamespaceResourceScope, GroupSpec, status: GroupStatus
);
resource!(
    /// The address from which chosen Pods' connections leave the cluster.
    Egress, "Egress", "egresses", ClusterResourceScope, EgressSpec, status: EgressStatus
);
resource!(
    /// Addresses for Egresses, and the Nodes that may hold them.
    ExternalIpPool, "ExternalIPPool", "externalippools", ClusterResourceScope, ExternalIpPoolSpec,
    status: PoolStatus
);
