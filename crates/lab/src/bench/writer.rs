//! Writes policies and watches their status, on connections to the API server that stay open.

use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::LocalBoxStream;
use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams,
    PostParams, WatchEvent, WatchParams,
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::error::Context;
use crate::wait::PATIENCE;
use crate::{Error, Lab, Result, api};

/// For the `crd.antrea.io` NetworkPolicies of one namespace.
pub struct Writer {
    api: Api<DynamicObject>,
    resource: ApiResource,
    events: LocalBoxStream<'static, kube::Result<WatchEvent<DynamicObject>>>,
    /// How many Nodes each policy must be Realized on.
    span: usize,
    runtime: Runtime,
}

impl Writer {
    pub fn connect(lab: &Lab, namespace: &str, span: usize) -> Result<Self> {
        let runtime = api::runtime()?;
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(
            "crd.antrea.io",
            "v1beta1",
            "NetworkPolicy",
        ));
        let (api, events) = runtime.block_on(async {
            let api = Api::namespaced_with(api::connect(lab).await?, namespace, &resource);
            let events = api.watch(&WatchParams::default(), "0").await;
            let events = events.could_not("watch policies")?.boxed_local();
            // The watch keeps its connection. This opens the one that the writes use.
            api.list(&Default::default())
                .await
                .could_not("list policies")?;
            Ok::<_, Error>((api, events))
        })?;
        Ok(Self {
            api,
            resource,
            events,
            span,
            runtime,
        })
    }

    /// Returns the time from sending the policy to seeing it Realized.
    pub fn create(&mut self, name: &str, spec: &Value) -> Result<Duration> {
        let policy = DynamicObject::new(name, &self.resource).data(json!({"spec": spec}));
        let api = self.api.clone();
        self.time(name, api.create(&PostParams::default(), &policy))
    }

    /// Like [`create`](Self::create), for a new spec.
    pub fn edit(&mut self, name: &str, spec: &Value) -> Result<Duration> {
        let patch = Patch::Merge(json!({"spec": spec}));
        let api = self.api.clone();
        self.time(name, api.patch(name, &PatchParams::default(), &patch))
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        let deleted = self
            .runtime
            .block_on(self.api.delete(name, &DeleteParams::default()));
        deleted
            .map(drop)
            .could_not(format_args!("delete the policy {name}"))
    }

    fn time(
        &mut self,
        name: &str,
        write: impl Future<Output = kube::Result<DynamicObject>>,
    ) -> Result<Duration> {
        let mut status = Value::Null;
        let realize = async {
            let start = Instant::now();
            let written = write
                .await
                .could_not(format_args!("write the policy {name}"))?
                .metadata;
            while let Some(event) = self.events.next().await {
                match event.could_not("watch policies")? {
                    WatchEvent::Modified(mut policy) if policy.metadata.uid == written.uid => {
                        status = policy.data["status"].take();
                    }
                    _ => continue,
                }
                if status["observedGeneration"].as_i64() != written.generation {
                    continue;
                }
                if status["phase"] == "Failed" {
                    return Err(Error::Failed(format!("the policy {name} failed: {status}")));
                }
                if status["phase"] == "Realized" && status["currentNodesRealized"] == self.span {
                    return Ok(start.elapsed());
                }
            }
            Err(Error::Failed("the API server ended the watch".into()))
        };
        let outcome = self
            .runtime
            .block_on(async { tokio::time::timeout(PATIENCE, realize).await });
        outcome.map_err(|_| Error::Timeout {
            what: format!("the policy {name} to be Realized"),
            limit: PATIENCE,
            last: format!("its status is {status}"),
        })?
    }
}
