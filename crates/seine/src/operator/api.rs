//! Requests to the API server that end in time, with errors that say what to do.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::StreamExt;
use futures::stream::LocalBoxStream;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{
    ApiResource, AttachParams, DeleteParams, DynamicObject, GroupVersionKind, ListMeta, ListParams,
    LogParams, PostParams,
};
use kube::core::Request;
use kube::{Client, Resource};
use seine_api::query::{self, AnswerError};
use seine_kubernetes::Guarded;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

const PAGE: u32 = 500;

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    pub patience: Duration,
    /// The API server's, for errors.
    pub url: String,
    /// What to do about a lack of rights.
    pub remedy: &'static str,
}

/// The API server's refusal of a request.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    pub code: u16,
    message: String,
}

pub fn code_of(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Refused>().map(|it| it.code)
}

pub fn resource<K: Resource<DynamicType = ()>>() -> ApiResource {
    ApiResource::erase::<K>(&())
}

/// By its `apiVersion` and `kind`, with the usual plural.
pub fn resource_of(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// Which objects of a kind. The default is all.
#[derive(Clone, Copy, Default)]
pub struct Among<'a> {
    pub namespace: Option<&'a str>,
    pub name: Option<&'a str>,
    pub labels: Option<&'a str>,
    pub node: Option<&'a str>,
}

impl<'a> Among<'a> {
    pub fn namespace(namespace: &'a str) -> Self {
        let namespace = Some(namespace);
        Self {
            namespace,
            ..Self::default()
        }
    }

    pub fn named(self, name: &'a str) -> Self {
        let name = Some(name);
        Self { name, ..self }
    }

    pub fn labelled(self, labels: &'a str) -> Self {
        let labels = Some(labels);
        Self { labels, ..self }
    }

    fn params(self) -> ListParams {
        let name = self.name.map(|it| format!("metadata.name={it}"));
        let node = self.node.map(|it| format!("spec.nodeName={it}"));
        let fields = Vec::from_iter(name.into_iter().chain(node));
        ListParams {
            label_selector: self.labels.map(str::to_owned),
            field_selector: (!fields.is_empty()).then(|| fields.join(",")),
            ..ListParams::default()
        }
    }
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Option<Vec<Guarded<Value>>>,
}

fn collection(resource: &ApiResource, namespace: Option<&str>) -> Request {
    Request::new(DynamicObject::url_path(resource, namespace))
}

impl Api {
    pub async fn call<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let (url, patience) = (&self.url, self.patience);
        let Ok(answer) = timeout(patience, request).await else {
            return Err(anyhow!(
                "no answer came through {url} in {patience:?}; raise --request-timeout to wait longer"
            ));
        };
        answer.map_err(|error| match error {
            kube::Error::Api(status) => {
                let message = match status.code {
                    401 => "the API server does not accept your credentials; log in again".to_owned(),
                    403 => format!("{}; {}", status.message, self.remedy),
                    _ => status.message,
                };
                let code = status.code;
                Refused { code, message }.into()
            }
            kube::Error::Service(_) | kube::Error::HyperError(_) => {
                let error = anyhow::Error::from(error);
                let cause = error.root_cause();
                anyhow!("cannot reach the API server at {url}: {cause}; see that `kubectl get nodes` works")
            }
            other => other.into(),
        })
    }

    /// Passes each object to `take`, with its `apiVersion` and `kind`. A kind that the server does
    /// not have has none.
    pub async fn visit(
        &self,
        resource: &ApiResource,
        among: Among<'_>,
        take: &mut dyn FnMut(Value),
    ) -> Result<()> {
        let mut params = among.params().limit(PAGE);
        loop {
            let request = collection(resource, among.namespace).list(&params)?;
            let page = match self.call(self.client.request::<Page>(request)).await {
                Err(error) if code_of(&error) == Some(404) => return Ok(()),
                page => page?,
            };
            for object in page.items.into_iter().flatten() {
                let mut object = object.into_inner().unwrap_or_else(|it| it.json);
                if let Some(fields) = object.as_object_mut() {
                    fields.insert("apiVersion".into(), resource.api_version.as_str().into());
                    fields.insert("kind".into(), resource.kind.as_str().into());
                    take(object);
                }
            }
            params.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    pub async fn list_json(&self, resource: &ApiResource, among: Among<'_>) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        self.visit(resource, among, &mut |it| all.push(it)).await?;
        Ok(all)
    }

    /// Leaves out what cannot be read, as agents and controllers do.
    pub async fn list<K>(&self, among: Among<'_>) -> Result<Vec<K>>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        let mut all = Vec::new();
        // From a reference, as the programs' watches do, so that the code is there once.
        let mut take = |object: Value| all.extend(K::deserialize(&object));
        self.visit(&resource::<K>(), among, &mut take).await?;
        Ok(all)
    }

    /// Needs only the right to get it.
    pub async fn get(
        &self,
        resource: &ApiResource,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<Value>> {
        let request = collection(resource, namespace).get(name, &Default::default())?;
        match self
            .call(self.client.request::<Guarded<Value>>(request))
            .await
        {
            Err(error) if code_of(&error) == Some(404) => Ok(None),
            object => Ok(Some(object?.into_inner().unwrap_or_else(|it| it.json))),
        }
    }

    pub async fn create(&self, object: &Value) -> Result<Value> {
        let text = |key: &str| object[key].as_str().unwrap_or_default();
        let resource = resource_of(text("apiVersion"), text("kind"));
        let collection = collection(&resource, object["metadata"]["namespace"].as_str());
        let request = collection.create(&PostParams::default(), serde_json::to_vec(object)?)?;
        self.call(self.client.request(request)).await
    }

    /// One that is not there is no error.
    pub async fn delete(
        &self,
        resource: &ApiResource,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<()> {
        let request = collection(resource, namespace).delete(name, &DeleteParams::default())?;
        match self.call(self.client.request_text(request)).await {
            Err(error) if code_of(&error) != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn log(&self, namespace: &str, pod: &str, params: &LogParams) -> Result<String> {
        use futures::AsyncReadExt;
        let request = collection(&resource::<Pod>(), Some(namespace)).logs(pod, params)?;
        let mut stream = Box::pin(self.call(self.client.request_stream(request)).await?);
        let (mut log, mut chunk) = (Vec::new(), vec![0; 1 << 16]);
        loop {
            match timeout(self.patience, stream.read(&mut chunk)).await?? {
                0 => return Ok(String::from_utf8_lossy(&log).into_owned()),
                length => log.extend_from_slice(&chunk[..length]),
            }
        }
    }

    /// Runs `seine` in a container, with arguments that make it print a [`query::answer`]. Its
    /// standard input ends when the stream is dropped.
    pub async fn run<T: DeserializeOwned + 'static>(
        &self,
        at: Container<'_>,
        arguments: &[&str],
    ) -> Result<LocalBoxStream<'static, Result<T>>> {
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), at.namespace);
        let params = AttachParams::default()
            .container(at.name)
            .stdin(true)
            .stderr(false);
        let params = params.max_stdout_buf_size(1 << 16);
        let command = [&["/usr/local/bin/seine"], arguments].concat();
        let mut process = self.call(pods.exec(at.pod, command, &params)).await?;
        let output = process
            .stdout()
            .expect("it was asked for, and is taken once");
        let state = (Box::pin(query::answer(output)), process);
        let items = futures::stream::unfold(state, async |(mut items, mut process)| {
            let item = match items.next().await? {
                // Perhaps it never started.
                Err(error @ AnswerError::BrokeOff) => {
                    let status = futures::future::OptionFuture::from(process.take_status()).await;
                    let message = status.flatten().and_then(|it| it.message);
                    Err(message.map_or_else(|| error.into(), |it| anyhow!(it)))
                }
                item => item.map_err(Into::into),
            };
            Some((item, (items, process)))
        });
        Ok(items.boxed_local())
    }
}

#[derive(Clone, Copy)]
pub struct Container<'a> {
    pub namespace: &'a str,
    pub pod: &'a str,
    pub name: &'a str,
}
