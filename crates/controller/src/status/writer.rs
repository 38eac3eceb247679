//! Sends one status to the API server.

use std::time::Duration;

use hyper::header::{ACCEPT, HeaderValue};
use kube::api::{Patch, PatchParams};
use kube::core::{DynamicObject, Request};
use kube::{Client, Resource};
use seine_api::crd::{ClusterGroup, ClusterNetworkPolicy, Condition, Group, NetworkPolicy};
use serde_json::json;

use super::{Outcome, Status, Subject, Write};
use crate::events;
use crate::request::{Failure, within};

const REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// The answer would otherwise repeat the whole policy.
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

pub async fn write(client: &Client, write: &Write) -> Outcome {
    match within(REQUEST_LIMIT, send(client, write)).await {
        Ok(object) => {
            let (kind, conditions) = kind_and_conditions(write);
            events::warn_of(client, kind, &object.metadata, conditions);
            Outcome::Written {
                version: object.metadata.resource_version.unwrap_or_default(),
            }
        }
        Err(Failure::Conflict | Failure::Refused { code: 404, .. }) => Outcome::Outdated,
        Err(failure) => Outcome::Failed(failure.to_string()),
    }
}

fn kind_and_conditions(write: &Write) -> (&'static str, &[Condition]) {
    let kind = match &write.subject {
        Subject::Policy(policy) if policy.namespace.is_none() => "ClusterNetworkPolicy",
        Subject::Policy(_) => "NetworkPolicy",
        Subject::Group(group) if group.namespace.is_none() => "ClusterGroup",
        Subject::Group(_) => "Group",
    };
    match &write.status {
        Status::Policy(status) => (kind, &status.conditions),
        Status::Group(status) => (kind, &status.conditions),
    }
}

async fn send(client: &Client, write: &Write) -> kube::Result<DynamicObject> {
    let (path, name) = match &write.subject {
        Subject::Policy(policy) => match policy.namespace.as_deref() {
            None => (ClusterNetworkPolicy::url_path(&(), None), &policy.name),
            namespace => (NetworkPolicy::url_path(&(), namespace), &policy.name),
        },
        Subject::Group(group) => match group.namespace.as_deref() {
            None => (ClusterGroup::url_path(&(), None), &group.name),
            namespace => (Group::url_path(&(), namespace), &group.name),
        },
    };
    // Unlike a merge, this leaves nothing of what someone else put there.
    let operations = json!([
        {"op": "replace", "path": "/metadata/resourceVersion", "value": write.version},
        {"op": "add", "path": "/status", "value": write.status},
    ]);
    let operations = serde_json::from_value(operations).map_err(kube::Error::SerdeError)?;
    let params = PatchParams {
        field_manager: Some("seine-controller".to_owned()),
        ..PatchParams::default()
    };
    let mut request = Request::new(path)
        .patch_subresource("status", name, &params, &Patch::<()>::Json(operations))
        .map_err(kube::Error::BuildRequest)?;
    request
        .headers_mut()
        .insert(ACCEPT, HeaderValue::from_static(METADATA_ONLY));
    client.request(request).await
}
