//! What the controller reports. Anyone may have overwritten it, so what is missing reads as `None`
//! and differs from every status that the controller would write.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::json::{object, optional_integer, or_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyStatus {
    /// Pending, Realizing, Realized or Failed. Realized means in force on every Node that needs it.
    #[schemars(with = "String")]
    pub phase: Option<Phase>,
    /// The generation that this status is about.
    #[serde(deserialize_with = "optional_integer")]
    pub observed_generation: Option<i64>,
    /// How many Nodes enforce that generation.
    #[serde(deserialize_with = "optional_integer")]
    pub current_nodes_realized: Option<i64>,
    /// How many Nodes have a Pod that the policy applies to.
    #[serde(deserialize_with = "optional_integer")]
    pub desired_nodes_realized: Option<i64>,
    /// Whether the policy can be enforced, and what went wrong.
    #[serde(deserialize_with = "or_default")]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Phase {
    Pending,
    Realizing,
    Realized,
    Failed,
    /// Any other word. The controller never writes it.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GroupStatus {
    /// GroupMembersComputed says whether the members are known, and if not, why.
    #[serde(deserialize_with = "or_default")]
    pub conditions: Vec<Condition>,
}

object! {
    pub struct Condition {
        #[serde(rename = "type")]
        pub type_: String,
        /// True, False or Unknown.
        pub status: String,
        /// When status last changed, in the form of RFC 3339.
        pub last_transition_time: String,
        pub reason: String,
        pub message: String,
    }
}
