//! Label selectors. Unlike Kubernetes' own, these can be stored incomplete or malformed.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::json::object;

const LABEL_VALUE: &str = "^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$";

object! {
    pub struct LabelSelector {
        #[schemars(schema_with = "labels")]
        pub match_labels: Option<MatchLabels>,
        pub match_expressions: Vec<Expression>,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum MatchLabels {
    /// A null stands for the empty value.
    Labels(BTreeMap<String, Option<String>>),
    /// A Group's schema takes any JSON here.
    Malformed(serde_json::Value),
}

fn labels(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "additionalProperties": {"type": "string", "pattern": LABEL_VALUE},
    })
}

object! {
    pub struct Expression {
        pub key: String,
        pub operator: Option<Operator>,
        #[schemars(inner(pattern(LABEL_VALUE)))]
        pub values: Vec<String>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}
