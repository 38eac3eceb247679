//! The HTTP answers. Their codes, headers and bodies are those of kube-proxy 1.34.

use std::collections::BTreeMap;

use hyper::StatusCode;
use hyper::header::{HeaderValue, X_CONTENT_TYPE_OPTIONS};
use jiff::Timestamp;
use seine_model::Family;
use serde::Serialize;
use serde_json::Value;

use super::board::{NodeHealth, ServiceHealth};
use crate::http::{self, Answer};

const WEIGHT_HEADER: &str = "x-load-balancing-endpoint-weight";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeBody {
    last_updated: String,
    current_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_eligible: Option<bool>,
    healthy: bool,
    status: BTreeMap<String, FamilyStatus>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyStatus {
    last_updated: String,
    healthy: bool,
}

pub fn node(path: &str, health: &NodeHealth, now: Timestamp) -> Answer {
    // A Node that is leaving must lose its traffic, but is no reason to restart anything.
    let node_eligible = match path {
        "/healthz" => Some(health.eligible),
        "/livez" => None,
        _ => return not_found(),
    };
    let good = health.healthy && node_eligible != Some(false);
    let updated = now.checked_sub(health.lag).unwrap_or(now);
    let status = FamilyStatus {
        last_updated: updated.to_string(),
        healthy: health.healthy,
    };
    let body = NodeBody {
        last_updated: if good { now } else { updated }.to_string(),
        current_time: now.to_string(),
        node_eligible,
        healthy: health.healthy,
        status: (Family::ALL.map(|family| (family.to_string(), status.clone()))).into(),
    };
    json(good, serde_json::to_string(&body).unwrap_or_default())
}

pub fn service(health: &ServiceHealth) -> Answer {
    let ServiceHealth {
        service,
        endpoints,
        proxy_healthy,
    } = health;
    let namespace = Value::from(service.namespace().unwrap_or_default());
    let name = Value::from(service.name());
    // Laid out alike too, for checks that match text.
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
         \t\"localEndpoints\": {endpoints},\n\t\"serviceProxyHealthy\": {proxy_healthy}\n}}"
    );
    let mut answer = json(*endpoints > 0 && *proxy_healthy, body);
    let weight = HeaderValue::from(*endpoints);
    answer.headers_mut().insert(WEIGHT_HEADER, weight);
    answer
}

pub fn not_found() -> Answer {
    unsniffed(http::text(StatusCode::NOT_FOUND, "404 page not found\n"))
}

fn json(good: bool, body: String) -> Answer {
    let status = match good {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    };
    unsniffed(http::response(status, "application/json", body.into()))
}

fn unsniffed(mut answer: Answer) -> Answer {
    let nosniff = HeaderValue::from_static("nosniff");
    answer.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, nosniff);
    answer
}
