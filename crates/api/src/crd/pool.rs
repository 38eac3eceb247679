//! The spec and status of an ExternalIPPool.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::egress::address;
use super::json::{object, optional_integer, or_default};
use super::{Integer, LabelSelector};

// Not an `object!`, which would leave out the required fields when they are empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("required" = ["ipRanges", "nodeSelector"]))]
pub struct ExternalIpPoolSpec {
    /// The addresses. They overlap no other pool's, and can be added to but not taken away.
    #[serde(deserialize_with = "or_default")]
    pub ip_ranges: Vec<IpRange>,
    /// Not supported yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subnet_info: Option<SubnetInfo>,
    /// The Nodes that may hold the addresses. If it is empty, all may.
    #[serde(deserialize_with = "or_default")]
    pub node_selector: LabelSelector,
}

object! {
    /// Either cidr, or start and end.
    pub struct IpRange {
        /// Such as 192.0.2.0/28. Its network address and its IPv4 broadcast address are left out.
        #[schemars(extend("format" = "cidr"))]
        pub cidr: String,
        /// The first address.
        #[schemars(schema_with = "address")]
        pub start: String,
        /// The last address.
        #[schemars(schema_with = "address")]
        pub end: String,
    }
}

object! {
    #[schemars(extend("required" = ["gateway", "prefixLength"]))]
    pub struct SubnetInfo {
        #[schemars(schema_with = "address")]
        pub gateway: String,
        #[schemars(extend("minimum" = 1, "maximum" = 127))]
        pub prefix_length: Option<Integer>,
        #[schemars(extend("minimum" = 0, "maximum" = 4094))]
        pub vlan: Option<Integer>,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PoolStatus {
    #[serde(deserialize_with = "or_default")]
    pub usage: PoolUsage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PoolUsage {
    /// How many addresses the pool has, or 9223372036854775807 if it has more.
    #[serde(deserialize_with = "optional_integer")]
    pub total: Option<i64>,
    /// How many of them are allocated.
    #[serde(deserialize_with = "optional_integer")]
    pub used: Option<i64>,
}

impl PoolStatus {
    /// Saturates: an IPv6 /64 has more addresses than the API server's integers can count.
    pub fn new(total: u128, used: usize) -> Self {
        let usage = PoolUsage {
            total: Some(total.try_into().unwrap_or(i64::MAX)),
            used: Some(used.try_into().unwrap_or(i64::MAX)),
        };
        Self { usage }
    }
}
