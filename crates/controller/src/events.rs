//! Events on the objects whose status asks something of their authors.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::api::ObjectMeta;
use seine_api::crd::Condition;
use seine_kubernetes::Warning;

use crate::request::within;

const REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// A status is written again as each Node reports, and says the same each time.
const QUIET: Duration = Duration::from_mins(10);
/// The most Events in that time. The status says it all, so one that is left out loses nothing.
const MOST: usize = 500;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cause {
    uid: Option<String>,
    generation: Option<i64>,
    reason: String,
}

static TOLD: Mutex<BTreeMap<Cause, Instant>> = Mutex::new(BTreeMap::new());

/// Publishes in the background each condition that tells of trouble, unless it has lately.
pub fn warn_of<'a>(
    client: &Client,
    kind: &str,
    object: &ObjectMeta,
    conditions: impl IntoIterator<Item = &'a Condition>,
) {
    let is_trouble = |it: &&Condition| (it.status == "True") == it.type_.ends_with("Failure");
    for condition in conditions.into_iter().filter(is_trouble) {
        let cause = Cause {
            uid: object.uid.clone(),
            generation: object.generation,
            reason: condition.reason.clone(),
        };
        let mut told = TOLD.lock().unwrap_or_else(PoisonError::into_inner);
        told.retain(|_, at| at.elapsed() < QUIET);
        if told.len() >= MOST || told.contains_key(&cause) {
            continue;
        }
        told.insert(cause, Instant::now());
        let warning = Warning {
            about: ObjectReference {
                api_version: Some("crd.antrea.io/v1beta1".to_owned()),
                kind: Some(kind.to_owned()),
                namespace: object.namespace.clone(),
                name: object.name.clone(),
                uid: object.uid.clone(),
                ..ObjectReference::default()
            },
            reason: condition.reason.clone(),
            message: condition.message.clone(),
            component: "seine-controller",
            host: None,
        };
        let published = within(REQUEST_LIMIT, warning.publish(client.clone()));
        tokio::spawn(async {
            if let Err(error) = published.await {
                tracing::warn!(%error, "cannot publish an Event");
            }
        });
    }
}
