//! An object in which one program says how it is: written on a change, and else once a minute.

use std::time::Duration;

use kube::api::{ApiResource, DynamicObject, ObjectMeta, PostParams};
use kube::{Api, Client};
use seine_model::WriteError;
use serde::Serialize;
use tokio::time::{Instant, timeout};

const HEARTBEAT: Duration = Duration::from_mins(1);
const RETRY: Duration = Duration::from_secs(15);
const REQUEST_LIMIT: Duration = Duration::from_secs(10);

/// For a kind that has no Namespace. `T` is what it says, without the time.
pub struct Beacon<T> {
    api: Api<DynamicObject>,
    resource: ApiResource,
    /// `None` after a failure, when a change is no reason to hurry.
    said: Option<T>,
    due: Instant,
    is_failing: bool,
}

impl<T: PartialEq> Beacon<T> {
    pub fn new(client: Client, resource: ApiResource) -> Self {
        Self {
            api: Api::all_with(client, &resource),
            resource,
            said: None,
            due: Instant::now(),
            is_failing: false,
        }
    }

    pub fn is_due(&self, now: &T) -> bool {
        self.due <= Instant::now() || self.said.as_ref().is_some_and(|said| said != now)
    }

    /// Another writer may have it for a while.
    pub fn forget(&mut self) {
        self.due = Instant::now();
    }

    /// Leaves nothing of an earlier writer's but labels and annotations. A failure is only logged.
    pub async fn write(
        &mut self,
        now: T,
        metadata: impl Future<Output = kube::Result<ObjectMeta>>,
        fields: &impl Serialize,
    ) {
        let written = timeout(REQUEST_LIMIT, async {
            self.send(metadata.await?, fields).await
        });
        let written = match written.await {
            Ok(written) => written.map_err(WriteError::from),
            Err(elapsed) => Err(elapsed.into()),
        };
        if let (Err(error), false) = (&written, self.is_failing) {
            let kind = &self.resource.kind;
            tracing::warn!(%error, "cannot write this program's {kind}; will retry");
        }
        self.is_failing = written.is_err();
        self.said = written.is_ok().then_some(now);
        self.due = Instant::now() + if self.is_failing { RETRY } else { HEARTBEAT };
    }

    async fn send(&self, metadata: ObjectMeta, fields: &impl Serialize) -> kube::Result<()> {
        let name = metadata.name.clone().unwrap_or_default();
        let mut object = DynamicObject::new(&name, &self.resource);
        object.data = serde_json::to_value(fields).map_err(kube::Error::SerdeError)?;
        let params = PostParams::default();
        match self.api.get_metadata_opt(&name).await? {
            Some(found) => {
                object.metadata = ObjectMeta {
                    owner_references: metadata.owner_references,
                    ..found.metadata
                };
                self.api.replace(&name, &params, &object).await.map(drop)
            }
            None => {
                object.metadata = metadata;
                self.api.create(&params, &object).await.map(drop)
            }
        }
    }
}
