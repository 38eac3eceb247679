//! Answers a question from the API server itself. A cache could miss the Tier that the same
//! `kubectl apply` created a moment ago.

use std::sync::Arc;
use std::time::Duration;

use kube::api::{ListParams, ObjectList};
use kube::{Client, Resource};
use seine_api::crd::{
    ClusterGroup, ClusterNetworkPolicy, Egress, ExternalIpPool, Group, NetworkPolicy, Tier,
    TierSpec,
};
use seine_model::WriteError;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use super::Refusal;
use super::question::{self, Other, Question};

const PAGE_SIZE: u32 = 250;
/// Less than the API server waits for a webhook, so that the user learns the cause.
const PATIENCE: Duration = Duration::from_secs(8);
/// Anyone can ask, and must not be able to multiply the load on the API server.
const AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Lookup {
    client: Client,
    turns: Arc<Semaphore>,
}

impl Lookup {
    pub fn new(client: Client) -> Self {
        let turns = Arc::new(Semaphore::new(AT_ONCE));
        Self { client, turns }
    }

    pub async fn settle(&self, question: &Question) -> Result<(), Refusal> {
        let answer = tokio::time::timeout(PATIENCE, async {
            let _turn = self.turns.acquire().await;
            self.answer(question).await
        });
        let late = |_| {
            Err(Refusal::Unchecked(
                "the API server is slow to answer".into(),
            ))
        };
        answer.await.unwrap_or_else(late)
    }

    async fn answer(&self, question: &Question) -> Result<(), Refusal> {
        match question {
            Question::TierExists(name) => question::tier_exists(name, &self.tiers().await?),
            Question::TierFits { name, priority } => {
                question::tier_fits(name, *priority, &self.tiers().await?)
            }
            Question::TierUnused(name) => {
                let check = |policy| question::tier_unused(name, &policy);
                self.each(ClusterNetworkPolicy::url_path(&(), None), check)
                    .await?;
                self.each(NetworkPolicy::url_path(&(), None), check).await
            }
            Question::GroupNests {
                namespace,
                name,
                added,
            } => {
                let path = match namespace.as_deref() {
                    None => ClusterGroup::url_path(&(), None),
                    Some(namespace) if is_path_safe(namespace) => {
                        Group::url_path(&(), Some(namespace))
                    }
                    Some(other) => {
                        return Err(Refusal::Unchecked(format!("{other:?} is no Namespace")));
                    }
                };
                let check = |group| question::group_nests(name, added, &group);
                self.each(path, check).await
            }
            Question::AddressFits(claim) => {
                if claim.pool.is_some() {
                    let check = |pool| claim.is_within(&pool);
                    self.each(ExternalIpPool::url_path(&(), None), check)
                        .await?;
                }
                let check = |egress| claim.avoids(&egress);
                self.each(Egress::url_path(&(), None), check).await
            }
            Question::RangesFit(growth) => {
                let check = |pool| growth.avoids(&pool);
                self.each(ExternalIpPool::url_path(&(), None), check).await
            }
        }
    }

    async fn tiers(&self) -> Result<Vec<Other<TierSpec>>, Refusal> {
        let mut tiers = Vec::new();
        let keep = |tier| {
            tiers.push(tier);
            Ok(())
        };
        self.each(Tier::url_path(&(), None), keep).await?;
        Ok(tiers)
    }

    /// Reads a page at a time, and stops at the first refusal.
    async fn each<S: DeserializeOwned + Clone>(
        &self,
        path: String,
        mut check: impl FnMut(Other<S>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let unchecked =
            |error: kube::Error| Refusal::Unchecked(WriteError::from(error).to_string());
        let collection = kube::core::Request::new(path);
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let request = collection.list(&params);
            let request = request.map_err(|error| unchecked(kube::Error::BuildRequest(error)))?;
            let page = self.client.request::<ObjectList<Other<S>>>(request);
            let page = page.await.map_err(unchecked)?;
            page.items.into_iter().try_for_each(&mut check)?;
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }
}

/// The name goes into a URL that is sent with the controller's credentials.
fn is_path_safe(namespace: &str) -> bool {
    let mut bytes = namespace.bytes();
    !namespace.is_empty() && bytes.all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}
