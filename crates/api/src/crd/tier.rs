//! A Tier's spec.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::json::{byte, or_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("required" = ["priority"]))]
pub struct TierSpec {
    /// The lowest comes first. No two Tiers have the same, and it cannot be changed.
    #[serde(default, deserialize_with = "byte")]
    pub priority: u8,
    /// What the Tier is for.
    #[serde(default, deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub description: String,
}
