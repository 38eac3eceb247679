//! The API server without kubectl: for many requests in a row, and for what kubectl does not show.

use anyhow::{Context, Result, anyhow, bail};
use futures::TryStreamExt;
use hyper::header::CONTENT_TYPE;
use kube::api::{
    ApiResource, DynamicObject, GroupVersionKind, PostParams, WatchEvent, WatchParams,
};
use kube::config::Kubeconfig;
use kube::{Client, ResourceExt};
use seine_lab::Node;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::Cluster;

/// The status of a request that a CRD's schema or CEL rules refuse.
const UNPROCESSABLE: u16 = 422;

/// What came of a request to create an object.
#[derive(Debug)]
pub enum Admission {
    /// As it would be stored.
    Admitted(Value),
    RefusedByCrd(String),
    RefusedByWebhook(String),
}

pub struct Api {
    client: Client,
    runtime: Runtime,
}

impl Api {
    pub fn connect(cluster: &Cluster) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let kubeconfig = cluster.lab.kubeconfig();
        let client = runtime.block_on(seine_kubernetes::connect(Some(&kubeconfig), &[]));
        let client = client.map_err(|error| anyhow!(error))?;
        Ok(Self { client, runtime })
    }

    /// As the bearer of `token`, and not as the administrator.
    pub fn with_token(cluster: &Cluster, token: &str) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let file = Kubeconfig::read_from(cluster.lab.kubeconfig())?;
        let client = runtime.block_on(async {
            let mut config =
                kube::Config::from_custom_kubeconfig(file, &Default::default()).await?;
            config.auth_info = serde_json::from_value(serde_json::json!({"token": token}))?;
            anyhow::Ok(config.try_into()?)
        })?;
        Ok(Self { client, runtime })
    }

    /// Patches the status of a Pod in `default`, and stores nothing.
    pub fn try_status_of_pod(&self, name: &str, patch: &Value) -> Result<()> {
        self.try_status(&format!("namespaces/default/pods/{name}"), patch)
    }

    pub fn try_status_of_node(&self, node: Node, patch: &Value) -> Result<()> {
        self.try_status(&format!("nodes/{node}"), patch)
    }

    fn try_status(&self, object: &str, patch: &Value) -> Result<()> {
        let request = hyper::Request::patch(format!("/api/v1/{object}/status?dryRun=All"))
            .header(CONTENT_TYPE, "application/merge-patch+json")
            .body(patch.to_string().into())?;
        let answer = self.runtime.block_on(self.client.request_text(request));
        Ok(answer.map(drop)?)
    }

    /// Takes one YAML document through admission, and stores nothing. A webhook that the API
    /// server cannot call is an error.
    pub fn dry_run(&self, document: &str) -> Result<Admission> {
        let object: Value = serde_saphyr::from_str(document)?;
        let object = serde_json::from_value(object)?;
        let params = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        let api = self.collection_of(&object)?;
        match self.runtime.block_on(api.create(&params, &object)) {
            Ok(stored) => Ok(Admission::Admitted(serde_json::to_value(stored)?)),
            Err(kube::Error::Api(status)) if status.message.contains("denied the request") => {
                Ok(Admission::RefusedByWebhook(status.message))
            }
            Err(kube::Error::Api(status)) if status.code == UNPROCESSABLE => {
                Ok(Admission::RefusedByCrd(status.message))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Every version that the object has had since it was `old`, however briefly, oldest first.
    pub fn versions_since(&self, old: &Value) -> Result<Vec<Value>> {
        let old: DynamicObject = serde_json::from_value(old.clone())?;
        let (api, name) = (self.collection_of(&old)?, old.name_any());
        let mut reached = old.resource_version().context("no resourceVersion")?;
        self.runtime.block_on(async {
            let last = api.get(&name).await?.resource_version();
            let params = WatchParams::default().fields(&format!("metadata.name={name}"));
            let mut events = Box::pin(api.watch(&params.disable_bookmarks(), &reached).await?);
            let mut versions = Vec::new();
            while Some(&reached) != last.as_ref() {
                let version = match events.try_next().await? {
                    Some(WatchEvent::Modified(version)) => version,
                    other => bail!("the watch of {name} gave {other:?}"),
                };
                reached = version.resource_version().context("no resourceVersion")?;
                versions.push(serde_json::to_value(version)?);
            }
            Ok(versions)
        })
    }

    fn collection_of(&self, object: &DynamicObject) -> Result<kube::Api<DynamicObject>> {
        let kind = GroupVersionKind::try_from(object.types.as_ref().context("no kind")?)?;
        let (client, resource) = (self.client.clone(), ApiResource::from_gvk(&kind));
        Ok(match &object.metadata.namespace {
            Some(namespace) => kube::Api::namespaced_with(client, namespace, &resource),
            None => kube::Api::all_with(client, &resource),
        })
    }
}
