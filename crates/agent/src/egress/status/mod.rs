//! Writes who holds each Egress's address. Nothing waits for it.

mod pace;
mod verdict;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::future::{Fuse, FusedFuture, LocalBoxFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource};
use seine_api::crd::{Egress, EgressStatus};
use seine_api::egress::IP_ASSIGNED;
use seine_kubernetes::{Change, ObjectName, Retry, Warning};
use seine_membership::MemberState;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{debug, warn};

use super::gossip::LONGEST_WAIT;
use super::objects::Reported;
use super::plan::Source;
use super::report::{Report, View};
use pace::{Outcome, Pace};
use verdict::{Judge, Verdict};

const AT_ONCE: usize = 8;
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
/// An older report is from before a stall of this process.
const FRESH: Duration = Duration::from_secs(1);
/// For gossip to catch up, once a Node that was cut off is back.
const REJOINING: Duration = Duration::from_secs(3);

pub struct Statuses {
    client: Client,
    node: String,
    egresses: BTreeMap<ObjectName, (Reported, Pace)>,
    writes: FuturesUnordered<LocalBoxFuture<'static, (ObjectName, Outcome)>>,
    /// A Node that finds most others gone may be the one that is cut off. It holds its tongue until
    /// it has reached the API server, and gossip has had time to put it right.
    doubt: Option<Fuse<LocalBoxFuture<'static, ()>>>,
    /// The Nodes that were gone at the last review.
    gone: Vec<String>,
    due: Option<Instant>,
}

impl Statuses {
    pub fn new(client: Client, node: &str) -> Self {
        Self {
            client,
            node: node.to_owned(),
            egresses: BTreeMap::new(),
            writes: FuturesUnordered::new(),
            doubt: None,
            gone: Vec::new(),
            due: None,
        }
    }

    pub fn observe(&mut self, Change { name, now }: Change<Reported>) {
        let pace = self.egresses.remove(&name).map(|(_, pace)| pace);
        if let Some(now) = now {
            self.egresses.insert(name, (now, pace.unwrap_or_default()));
        }
    }

    /// Starts the writes that are due. `sources` are of the same objects as `report`.
    pub fn review(&mut self, sources: &BTreeMap<ObjectName, Source>, report: &Report) {
        let now = Instant::now();
        if report.checked.is_none_or(|at| now > at + FRESH) {
            self.due = Some(now + LONGEST_WAIT);
            return;
        }
        self.due = None;
        self.note_gone(&report.view);
        let silent = self.doubts(&report.view);
        let judge = Judge::new(&self.node, &report.view);
        let time = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
        for (name, (Reported { version, status }, pace)) in &mut self.egresses {
            let source = sources.get(name).filter(|_| !silent);
            let verdict = source.and_then(|source| judge.verdict(name.name(), *source, status));
            let wanted = verdict
                .as_ref()
                .map(|it| it.render(&self.node, status, &time));
            let wanted = wanted.filter(|wanted| wanted != status);
            let due = pace.due(verdict.as_ref(), wanted.is_some(), version, now);
            match due.zip(wanted) {
                Some((due, _)) if due > now => {
                    self.due = Some(self.due.map_or(due, |it| it.min(due)))
                }
                Some((_, wanted)) if self.writes.len() < AT_ONCE => {
                    pace.begin(version);
                    let is_trouble = verdict.as_ref().is_some_and(Verdict::is_trouble);
                    let warner = is_trouble.then(|| self.node.clone());
                    let client = self.client.clone();
                    let write = write(client, name.clone(), version.clone(), wanted, warner);
                    self.writes.push(write.boxed_local());
                }
                _ => {}
            }
        }
    }

    /// Carries the writes on, and resolves when a review is due. Nothing is lost if it is cancelled.
    pub async fn progress(&mut self) {
        let doubt = self.doubt.as_mut().filter(|doubt| !doubt.is_terminated());
        let due = self.due.map(|due| sleep_until(due.into()));
        tokio::select! {
            Some((name, outcome)) = self.writes.next() => {
                let pace = self.egresses.get_mut(&name).map(|(_, pace)| pace);
                if let Some(error) = pace.and_then(|pace| pace.end(outcome, Instant::now())) {
                    warn!(egress = %name, %error, "cannot write the status; will retry");
                }
            }
            Some(()) = futures::future::OptionFuture::from(doubt) => {}
            Some(()) = futures::future::OptionFuture::from(due) => self.due = None,
            else => std::future::pending().await,
        }
    }

    /// A truce is for two live holders. What was overwritten across a partition was no quarrel.
    fn note_gone(&mut self, view: &View) {
        let gone = view
            .members
            .iter()
            .filter(|(_, it)| **it == MemberState::Gone);
        let gone = Vec::from_iter(gone.map(|(name, _)| name.clone()));
        if gone != self.gone {
            self.gone = gone;
            for (_, pace) in self.egresses.values_mut() {
                pace.end_truce();
            }
        }
    }

    fn doubts(&mut self, view: &View) -> bool {
        if view.members.is_empty() || 2 * self.gone.len() < view.members.len() {
            self.doubt = None;
            return false;
        }
        let contact = || contact(self.client.clone()).boxed_local().fuse();
        !self.doubt.get_or_insert_with(contact).is_terminated()
    }
}

async fn contact(client: Client) {
    let mut retry = Retry::default();
    while !matches!(
        timeout(REQUEST_LIMIT, client.apiserver_version()).await,
        Ok(Ok(_))
    ) {
        sleep(retry.pause()).await;
    }
    sleep(REJOINING).await;
}

/// `warner` is this Node, if the status is worth an Event too.
async fn write(
    client: Client,
    name: ObjectName,
    version: Box<str>,
    status: EgressStatus,
    warner: Option<String>,
) -> (ObjectName, Outcome) {
    let patch = serde_json::json!({"metadata": {"resourceVersion": version}, "status": status});
    let params = PatchParams {
        field_manager: Some("seine-agent".to_owned()),
        ..PatchParams::default()
    };
    let (api, patch) = (Api::<Egress>::all(client.clone()), Patch::Merge(patch));
    let outcome = match timeout(
        REQUEST_LIMIT,
        api.patch_status(name.name(), &params, &patch),
    )
    .await
    {
        Ok(Ok(egress)) => {
            if let Some((node, condition)) = warner.zip(status.condition(IP_ASSIGNED)) {
                let warning = Warning {
                    about: egress.object_ref(&()),
                    reason: condition.reason.clone(),
                    message: condition.message.clone(),
                    component: "seine-agent",
                    host: Some(node),
                };
                // The status says it all, so one that is lost is no loss.
                tokio::spawn(timeout(REQUEST_LIMIT, warning.publish(client)));
            }
            Outcome::Written
        }
        Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => Outcome::Outdated,
        Ok(Err(error)) => Outcome::Failed(error.into()),
        Err(elapsed) => Outcome::Failed(elapsed.into()),
    };
    debug!(egress = %name, node = status.egress_node, ?outcome, "tried to write the status");
    (name, outcome)
}

#[cfg(test)]
mod tests;
