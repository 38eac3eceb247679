//! A policy that does not fit its type, as one stored under another release's CRD may not.
//!
//! It is read piece by piece, so that it fails closed like any other defective policy, and in the
//! same way on a replica that never saw an earlier generation.

use std::slice;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use seine_api::crd;
use seine_policy::PolicySpec;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::field::{Field, in_spec};
use super::{policy, shared};

pub fn unreadable_policy(metadata: &ObjectMeta, spec: &Value) -> PolicySpec {
    // In the order of the projection's rules.
    let mut defective = Vec::new();
    let (readable, defects) = in_spec(|field| {
        let [ingress, egress] = ["ingress", "egress"].map(|name| {
            field.each(name, items(&spec[name]), |json, field| {
                let rule = read(json, field);
                defective.push(rule.is_none());
                rule.unwrap_or_else(|| without_conditions(json, field))
            })
        });
        crd::PolicySpec {
            tier: read(&spec["tier"], field.at("tier")).unwrap_or_default(),
            priority: read(&spec["priority"], field.at("priority")).unwrap_or_default(),
            applied_to: applied_to(spec, field),
            ingress,
            egress,
        }
    });
    let home = metadata.namespace.as_deref().map(shared::name);
    let mut policy = policy::project(metadata, &readable, home.as_ref());
    for (rule, defective) in policy.rules.iter_mut().zip(defective) {
        rule.defective |= defective;
    }
    policy.defects = defects.into_iter().chain(policy.defects).collect();
    policy
}

fn without_conditions(rule: &Value, field: Field) -> crd::Rule {
    crd::Rule {
        name: rule["name"].as_str().unwrap_or_default().to_owned(),
        action: crd::Action::deserialize(&rule["action"]).ok(),
        applied_to: applied_to(rule, field),
        enable_logging: rule["enableLogging"] == true,
        ..crd::Rule::default()
    }
}

fn applied_to(parent: &Value, field: Field) -> Vec<crd::AppliedTo> {
    let entries = field.each("appliedTo", items(&parent["appliedTo"]), read);
    entries.into_iter().flatten().collect()
}

/// What is no list is one item.
fn items(list: &Value) -> &[Value] {
    match list {
        Value::Null => &[],
        Value::Array(items) => items,
        other => slice::from_ref(other),
    }
}

/// `None` if it is absent too, which is no defect.
fn read<T: DeserializeOwned>(json: &Value, field: Field) -> Option<T> {
    Option::deserialize(json)
        .unwrap_or_else(|error| field.refuse(format!("Seine cannot read this: {error}")))
}
