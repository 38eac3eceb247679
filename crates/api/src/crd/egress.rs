//! The spec and status of an Egress.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::json::{is_default, object, or_default};
use super::{AppliedTo, Condition};

// Not an `object!`, which would leave out the required field when it is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("required" = ["appliedTo"]))]
pub struct EgressSpec {
    /// The Pods whose connections leave from the address. With neither selector, no Pod.
    #[serde(rename = "appliedTo", deserialize_with = "or_default")]
    pub applied_to: AppliedTo,
    /// With externalIPPool, an address of that pool, which is filled in if it is left out. Without, an address that you have put on a Node.
    #[serde(rename = "egressIP", deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(schema_with = "address")]
    pub egress_ip: String,
    /// The ExternalIPPool that gives the address, and the Nodes that may hold it.
    #[serde(rename = "externalIPPool", deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "is_default")]
    pub external_ip_pool: String,
    /// Not supported yet.
    #[serde(rename = "egressIPs", deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(extend("items" = {"type": "string",
        "oneOf": [{"maxLength": 0}, {"format": "ipv4"}, {"format": "ipv6"}]}))]
    pub egress_ips: Vec<String>,
    /// Not supported yet.
    #[serde(rename = "externalIPPools", deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "is_default")]
    pub external_ip_pools: Vec<String>,
    /// Not supported yet.
    #[serde(skip_serializing_if = "is_default")]
    pub bandwidth: Option<Bandwidth>,
}

pub(super) fn address(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
}

object! {
    #[schemars(extend("required" = ["rate", "burst"]))]
    pub struct Bandwidth {
        pub rate: String,
        pub burst: String,
    }
}

// Empty fields are written, so that a merge patch clears them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EgressStatus {
    /// The Node that holds the address.
    #[serde(rename = "egressNode", deserialize_with = "or_default")]
    pub egress_node: String,
    /// The address in effect. Empty while no Node holds it.
    #[serde(rename = "egressIP", deserialize_with = "or_default")]
    pub egress_ip: String,
    /// IPAllocated says whether the Egress has an address, and IPAssigned whether a Node holds it.
    #[serde(deserialize_with = "or_default")]
    pub conditions: Vec<Condition>,
}

impl EgressStatus {
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|it| it.type_ == type_)
    }
}
