//! The leader creates the default Tiers whenever they are missing. Nothing waits for that: their
//! priorities hold without them, and a creation needs our own webhook to be reachable.

use std::collections::HashSet;
use std::convert::Infallible;
use std::iter;
use std::time::Duration;

use futures::FutureExt;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::watcher;
use kube::{Api, Client};
use seine_api::crd::{Tier, TierSpec};
use seine_kubernetes::{Change, Retry, Watch};
use seine_model::WriteError;
use seine_policy::DEFAULT_TIERS;
use tokio::time::sleep;

use crate::leadership::Leadership;
use crate::request::{Failure, within};

/// Longer than the API server waits for the webhook, so that its error is the one logged.
const REQUEST_LIMIT: Duration = Duration::from_secs(15);

pub async fn keep(client: Client, mut leadership: Leadership) -> Infallible {
    let api = Api::<Tier>::all(client.clone());
    let mut tiers = Watch::new(Api::all(client), watcher::Config::default(), |_: Tier| {
        Some(())
    });
    let mut present = HashSet::new();
    let mut retry = Retry::default();
    let mut changes = tiers.next().await;
    loop {
        let ready = iter::from_fn(|| tiers.next().now_or_never()).flatten();
        for Change { name, now } in changes.into_iter().chain(ready) {
            match now {
                Some(()) => present.insert(name.name().to_owned()),
                None => present.remove(name.name()),
            };
        }
        let term = leadership.term();
        let mut failure = None;
        for (name, priority) in DEFAULT_TIERS {
            if present.contains(name) || leadership.term().is_none() {
                continue;
            }
            match create(&api, name, priority).await {
                Ok(()) | Err(Failure::Conflict) => {}
                Err(error) => failure = failure.or(Some(WriteError::from(error))),
            }
        }
        match &failure {
            Some(error) if retry.is_news(error) => {
                tracing::warn!(%error, "cannot create the default Tiers; will retry");
            }
            Some(_) => {}
            None => retry.succeeded(),
        }
        let pause = failure.map(|_| retry.pause());
        changes = tokio::select! {
            changes = tiers.next() => changes,
            _ = leadership.change_from(term) => Vec::new(),
            () = sleep(pause.unwrap_or_default()), if pause.is_some() => Vec::new(),
        };
    }
}

async fn create(api: &Api<Tier>, name: &str, priority: u8) -> Result<(), Failure> {
    let tier = Tier {
        metadata: ObjectMeta {
            name: Some(name.to_owned()),
            ..ObjectMeta::default()
        },
        spec: TierSpec {
            priority,
            description: "A default Tier, kept by Seine's controller.".to_owned(),
        },
    };
    within(REQUEST_LIMIT, api.create(&PostParams::default(), &tier)).await?;
    tracing::info!(tier = name, "created a default Tier");
    Ok(())
}
