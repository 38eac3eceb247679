//! Sends one write to the API server.

use std::time::Duration;

use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::core::Request;
use kube::{Client, Resource};
use seine_api::crd::{Egress, ExternalIpPool};
use seine_api::egress::IP_ALLOCATED;
use seine_kubernetes::Guarded;
use serde_json::{Value, json};

use super::allocator::{Edit, Outcome, Subject, Write};
use super::grant::ANNOTATION;
use crate::events;
use crate::request::{Failure, within};

/// Longer than the API server waits for a webhook, so that its error is the one logged.
const REQUEST_LIMIT: Duration = Duration::from_secs(15);
pub const FIELD_MANAGER: &str = "seine-controller";
/// Holds the version that was fenced, and so always changes.
const FENCE: &str = "seine.internal/fence";

pub async fn write(client: &Client, write: &Write) -> Outcome {
    match within(REQUEST_LIMIT, send(client, write)).await {
        Ok(after) if after.resource_version.as_ref() == Some(&write.version) => Outcome::Refused(
            "the write changed nothing: does a webhook or the CRD's schema drop it?".to_owned(),
        ),
        Ok(after) => {
            log(write);
            if let Edit::Conditions(conditions) = &write.edit {
                let ours = conditions.iter().filter(|it| it.type_ == IP_ALLOCATED);
                events::warn_of(client, "Egress", &after, ours);
            }
            Outcome::Superseded
        }
        Err(Failure::Conflict | Failure::Refused { code: 404, .. }) => Outcome::Superseded,
        Err(
            failure @ Failure::Refused {
                code: 400 | 403 | 413 | 422,
                ..
            },
        ) => Outcome::Refused(failure.to_string()),
        Err(failure) => Outcome::Unknown(failure.to_string()),
    }
}

fn log(write: &Write) {
    match (&write.subject, &write.edit) {
        (Subject::Egress(egress), Edit::Grant(grant)) => {
            tracing::info!(%egress, address = %grant.address, "allocated an Egress IP");
        }
        (Subject::Egress(egress), Edit::Disown | Edit::Withdraw) => {
            tracing::info!(%egress, "released an Egress IP");
        }
        _ => {}
    }
}

/// Gives the object's metadata after the write.
async fn send(client: &Client, write: &Write) -> kube::Result<ObjectMeta> {
    let (path, name) = match &write.subject {
        Subject::Egress(name) => (Egress::url_path(&(), None), name),
        Subject::Pool(name) => (ExternalIpPool::url_path(&(), None), name),
    };
    let params = PatchParams {
        field_manager: Some(FIELD_MANAGER.to_owned()),
        ..PatchParams::default()
    };
    let (collection, patch) = (Request::new(path), Patch::Merge(patch(write)));
    let request = match write.edit {
        Edit::Conditions(_) | Edit::Usage(_) => {
            collection.patch_subresource("status", name, &params, &patch)
        }
        _ => collection.patch(name, &params, &patch),
    };
    // Either kind will do for the metadata, which is kept even of what cannot be read.
    let answer = client.request::<Guarded<Egress>>(request.map_err(kube::Error::BuildRequest)?);
    Ok(answer.await?.meta().clone())
}

/// A merge patch.
pub fn patch(write: &Write) -> Value {
    let annotated = |annotations: Value| json!({"metadata": {"annotations": annotations}});
    let mut patch = match &write.edit {
        Edit::Grant(grant) => annotated(json!({ANNOTATION: grant.encode(), FENCE: null})),
        Edit::Disown | Edit::Withdraw => annotated(json!({ANNOTATION: null})),
        Edit::Fence => annotated(json!({FENCE: write.version})),
        Edit::Conditions(conditions) => json!({"status": {"conditions": conditions}}),
        Edit::Usage(status) => json!({"status": status}),
    };
    match &write.edit {
        // One that was asked for keeps its spelling.
        Edit::Grant(grant) if grant.automatic => patch["spec"] = json!({"egressIP": grant.address}),
        Edit::Withdraw => patch["spec"] = json!({"egressIP": null}),
        _ => {}
    }
    patch["metadata"]["resourceVersion"] = write.version.as_str().into();
    patch
}
