//! Requests to the API server, for polling and in bulk. Starting kubectl for each would take much of
//! the CPU that the cluster needs.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::error::Context;
use crate::{Lab, Result};

pub const TIMEOUT: Duration = Duration::from_secs(10);
const REQUESTS_AT_ONCE: usize = 8;

pub fn runtime() -> Result<Runtime> {
    let runtime = Builder::new_current_thread().enable_all().build();
    runtime.could_not("start a runtime")
}

/// As the administrator.
pub async fn connect(lab: &Lab) -> Result<kube::Client> {
    let client = seine_kubernetes::connect(Some(&lab.kubeconfig()), &[]).await;
    client.could_not("read the kubeconfig")
}

/// Fails unless the path answers with success.
pub fn check(lab: &Lab, path: &str) -> Result<()> {
    Session::open(lab)?.call(Method::GET, path, None)
}

pub fn get(lab: &Lab, path: &str) -> Result<Value> {
    Session::open(lab)?.get(path)
}

pub fn list(lab: &Lab, path: &str) -> Result<Vec<Value>> {
    serde_json::from_value(get(lab, path)?["items"].take()).could_not(format_args!("parse {path}"))
}

pub fn create(lab: &Lab, path: &str, object: &Value) -> Result<()> {
    Session::open(lab)?.create(path, object)
}

/// Keeps its connections from one request to the next.
pub struct Session {
    client: kube::Client,
    runtime: Runtime,
}

impl Session {
    pub fn open(lab: &Lab) -> Result<Self> {
        let runtime = runtime()?;
        let client = runtime.block_on(connect(lab))?;
        Ok(Self { client, runtime })
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.runtime.block_on(self.json(Method::GET, path, None))
    }

    pub fn merge(&self, path: &str, patch: &Value) -> Result<()> {
        self.call(Method::PATCH, path, Some(patch))
    }

    pub fn create(&self, path: &str, object: &Value) -> Result<()> {
        self.call(Method::POST, path, Some(object))
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        self.call(Method::DELETE, path, None)
    }

    fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<()> {
        self.runtime
            .block_on(self.send(method, path, body))
            .map(drop)
    }

    /// Posts each object to its path, a few at a time, and returns what `keep` finds in each answer.
    pub fn create_all<T>(
        &self,
        objects: impl IntoIterator<Item = (String, Value)>,
        keep: impl Fn(&Value) -> Option<T>,
    ) -> Result<Vec<T>> {
        let create = async |(path, object): (String, Value)| {
            let created = self.json(Method::POST, &path, Some(&object)).await?;
            let kept = keep(&created).ok_or("it lacks a field");
            kept.could_not(format_args!("use the answer to POST {path}"))
        };
        let answers = stream::iter(objects).map(&create);
        self.runtime
            .block_on(answers.buffered(REQUESTS_AT_ONCE).try_collect())
    }

    async fn json(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let text = self.send(method, path, body).await?;
        serde_json::from_str(&text).could_not(format_args!("parse {path}"))
    }

    async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<String> {
        let action = format!("{method} {path}");
        let content = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, content)
            .body(body.map(Value::to_string).unwrap_or_default().into())
            .could_not(&action)?;
        let answer = tokio::time::timeout(TIMEOUT, self.client.request_text(request)).await;
        answer.could_not(&action)?.could_not(&action)
    }
}
