//! Fills in a policy's Tier and the names of its rules, and keeps an Egress's allocation.

use kube::core::admission::AdmissionResponse;
use seine_api::crd::PolicySpec;
use seine_model::policy::Direction;
use seine_policy::TIER_APPLICATION;
use serde_json::{Value, json};

use super::egress::keep_allocation;
use super::{Request, keeps_spec, spec_of};
use crate::egress::FIELD_MANAGER;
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
    match &*request.kind.kind {
        _ if request.sub_resource.is_some() => Vec::new(),
        "ClusterNetworkPolicy" | "NetworkPolicy" => policy(request),
        "Egress" => egress(request),
        _ => Vec::new(),
    }
}

fn egress(request: &Request) -> Vec<Value> {
    // Not by user name, which a kubeconfig changes: undoing these writes would stop all allocation.
    let options = request.options.as_ref();
    let by_allocator = options.is_some_and(|it| it.0["fieldManager"] == FIELD_MANAGER);
    match (&request.object, &request.old_object) {
        (Some(new), Some(old)) if !by_allocator => keep_allocation(new, old),
        _ => Vec::new(),
    }
}

fn policy(request: &Request) -> Vec<Value> {
    // An edit of labels or finalizers must not raise the generation.
    if keeps_spec(request) {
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
