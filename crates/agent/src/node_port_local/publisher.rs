//! Does the index's chores at the API server, several at once, each Pod at its own pace.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{LocalBoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use seine_kubernetes::{Guarded, ObjectName, Retry, Warning};
use seine_model::WriteError;
use serde_json::json;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{debug, warn};

use super::annotation;
use super::index::{Chore, Index, Job, Lack, Shortage};

const COMPONENT: &str = "seine-agent";
const AT_ONCE: usize = 16;
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
/// In a full range, a Pod that replaces another lacks a port until the other's has been closed.
const WARNING_GRACE: Duration = Duration::from_secs(1);
/// How long a finished job's pace is kept.
const MEMORY: Duration = Duration::from_secs(30);

type Key = (ObjectName, Job);

enum Outcome {
    Done,
    /// The Pod has gone or been replaced, which the watch will show.
    Outdated,
    Failed(WriteError),
}

pub struct Publisher {
    client: Client,
    node: String,
    paces: BTreeMap<Key, Pace>,
    requests: FuturesUnordered<LocalBoxFuture<'static, (Key, Outcome)>>,
    next_due: Option<Instant>,
}

#[derive(Default)]
struct Pace {
    in_flight: bool,
    /// `None` while there is nothing to write.
    due: Option<Instant>,
    last: Option<(Chore, Instant)>,
    retry: Retry,
}

impl Pace {
    /// The same write again, after a failure or an edit by another, waits longer each time.
    fn delay(&mut self, chore: &Chore) -> Duration {
        if self.last.as_ref().is_some_and(|(last, _)| last == chore) {
            return self.retry.pause();
        }
        self.retry.succeeded();
        Duration::ZERO
    }
}

impl Publisher {
    pub fn new(client: Client, node: &str) -> Self {
        Self {
            client,
            node: node.to_owned(),
            paces: BTreeMap::new(),
            requests: FuturesUnordered::new(),
            next_due: None,
        }
    }

    /// Starts the requests that are due. `index` must be settled.
    pub fn review(&mut self, index: &mut Index) {
        let now = Instant::now();
        self.paces.retain(|key, pace| {
            pace.due.take_if(|_| !index.chores().contains(key));
            let recent = pace.last.as_ref().is_some_and(|(_, at)| now < *at + MEMORY);
            pace.in_flight || pace.due.is_some() || recent
        });
        let mut waiting = Vec::new();
        for key @ (name, job) in index.chores() {
            let pace = self.paces.entry(key.clone()).or_default();
            if pace.due.is_none()
                && !pace.in_flight
                && let Some((_, chore)) = index.chore(name, *job)
            {
                let grace = (*job == Job::Warn).then_some(WARNING_GRACE);
                pace.due = Some(now + pace.delay(&chore) + grace.unwrap_or_default());
            }
            waiting.extend(pace.due.map(|due| (due, key.clone())));
        }
        // The longest wait first, so that Pods that keep failing starve no other.
        waiting.sort_unstable();
        self.next_due = None;
        for (due, key) in waiting {
            if self.requests.len() >= AT_ONCE {
                break;
            }
            if due > now {
                self.next_due = Some(due);
                break;
            }
            self.start(key, index, now);
        }
    }

    /// Carries the requests on, and resolves when a review is due, with the job that has ended and
    /// whether it is done. Nothing is lost if it is cancelled.
    pub async fn progress(&mut self) -> Option<(ObjectName, Job, bool)> {
        let (key, outcome) = tokio::select! {
            Some(ended) = self.requests.next() => ended,
            Some(()) = OptionFuture::from(self.next_due.map(sleep_until)) => return None,
            else => std::future::pending().await,
        };
        let pace = self.paces.entry(key.clone()).or_default();
        pace.in_flight = false;
        let (pod, job) = key;
        if let Outcome::Failed(error) = &outcome
            && pace.retry.is_news(error)
        {
            let what = match job {
                Job::Annotate => "write the NodePortLocal annotation",
                Job::Warn => "create an Event",
            };
            warn!(%pod, %error, "cannot {what}; will retry");
        }
        Some((pod, job, matches!(outcome, Outcome::Done)))
    }

    fn start(&mut self, key: Key, index: &mut Index, now: Instant) {
        let (pod, job) = &key;
        let (Some((uid, chore)), Some(pace)) = (index.chore(pod, *job), self.paces.get_mut(&key))
        else {
            return;
        };
        let (client, uid) = (self.client.clone(), uid.to_owned());
        let request = match &chore {
            Chore::Annotate(text) => annotate(client, pod.clone(), uid, text.clone()).boxed_local(),
            Chore::Warn(lack) => {
                if pace.last.as_ref().is_none_or(|(last, _)| *last != chore) {
                    warn!(%pod, "{lack}");
                }
                report(client, event(pod, uid, &self.node, lack)).boxed_local()
            }
        };
        (pace.in_flight, pace.due, pace.last) = (true, None, Some((chore, now)));
        index.begin(pod, *job);
        self.requests.push(Box::pin(async move {
            let outcome = timeout(REQUEST_LIMIT, request).await;
            let outcome = outcome.unwrap_or_else(|elapsed| Outcome::Failed(elapsed.into()));
            (key, outcome)
        }));
    }
}

/// Through `status`, which can change a Pod's annotations and not what it runs.
async fn annotate(client: Client, pod: ObjectName, uid: String, text: Option<String>) -> Outcome {
    // A UID cannot change, so the server refuses this for a newer Pod of the same name.
    let patch = json!({"metadata": {"uid": uid, "annotations": {annotation::KEY: text}}});
    let params = PatchParams {
        field_manager: Some(COMPONENT.to_owned()),
        ..PatchParams::default()
    };
    let pods = Api::<Guarded<Pod>>::namespaced(client, pod.namespace().unwrap_or_default());
    match pods
        .patch_status(pod.name(), &params, &Patch::Merge(patch))
        .await
    {
        Ok(_) => {
            debug!(%pod, annotation = text, "annotated");
            Outcome::Done
        }
        Err(kube::Error::Api(status))
            if matches!(status.code, 404 | 409) || status.message.contains("metadata.uid") =>
        {
            Outcome::Outdated
        }
        Err(error) => Outcome::Failed(error.into()),
    }
}

async fn report(client: Client, warning: Warning) -> Outcome {
    match warning.publish(client).await {
        Ok(()) => Outcome::Done,
        Err(error) => Outcome::Failed(error.into()),
    }
}

fn event(pod: &ObjectName, uid: String, node: &str, lack: &Lack) -> Warning {
    let reason = match lack.shortage {
        Shortage::RangeFull(_) => "NodePortLocalRangeFull",
        Shortage::TooMany => "NodePortLocalTooManyPorts",
        Shortage::CannotReserve(_) => "NodePortLocalReservationFailed",
    };
    Warning {
        about: ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Pod".to_owned()),
            namespace: pod.namespace().map(str::to_owned),
            name: Some(pod.name().to_owned()),
            uid: Some(uid),
            ..ObjectReference::default()
        },
        reason: reason.to_owned(),
        message: lack.to_string(),
        component: COMPONENT,
        host: Some(node.to_owned()),
    }
}
