//! Fills in a policy's Tier and the names of its rules.

use kube::core::admission::AdmissionResponse;
use seine_api::crd::PolicySpec;
use seine_model::policy::Direction;
use seine_policy::TIER_APPLICATION;
use serde_json::{Value, json};

use super::{Request, keeps_spec, spec_of};
use crate::project::missing_rule_names;

pub fn respond(request: &Request) -> AdmissionResponse {
    let response = || AdmissionResponse::from(request);
    let patch = patch(request);
    if patch.is_empty() {
        return response();
    }
    let patched = serde_json::from_value(patch.into())
        .map_err(|error| error.to_string())
        .and_then(|patch| response().with_patch(patch).map_err(|it| it.to_string()));
    patched.unwrap_or_else(|error| response().deny(error))
}

/// The operations of a JSON patch.
fn patch(request: &Request) -> Vec<Value> {
    let is_policy = matches!(
        &*request.kind.kind,
        "ClusterNetworkPolicy" | "NetworkPolicy"
    );
    // An edit of labels or finalizers must not raise the generation.
    if !is_policy || request.sub_resource.is_some() || keeps_spec(request) {
        return Vec::new();
    }
    // The schema is checked after this webhook, and says better what is wrong.
    let object = request.object.as_ref();
    let object = object.filter(|object| object.data["spec"].is_object());
    let Ok(Some(spec)) = spec_of::<PolicySpec>(object) else {
        return Vec::new();
    };
    let add = |path: &str, value: &str| json!({"op": "add", "path": path, "value": value});
    let names = missing_rule_names(&spec).into_iter();
    let names = names.map(|(direction, index, name)| match direction {
        Direction::Ingress => add(&format!("/spec/ingress/{index}/name"), &name),
        Direction::Egress => add(&format!("/spec/egress/{index}/name"), &name),
    });
    let tier = (spec.tier.is_empty()).then(|| add("/spec/tier", TIER_APPLICATION));
    tier.into_iter().chain(names).collect()
}

/// The spec with the names that this webhook would give it.
pub fn named(mut spec: PolicySpec) -> PolicySpec {
    for (direction, index, name) in missing_rule_names(&spec) {
        match direction {
            Direction::Ingress => spec.ingress[index].name = name,
            Direction::Egress => spec.egress[index].name = name,
        }
    }
    spec
}
