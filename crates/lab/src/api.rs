//! Single requests to the API server, for polling. Starting kubectl for each would take much of the
//! CPU that the cluster needs to come up.

use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::error::Context;
use crate::{Lab, Result};

pub const TIMEOUT: Duration = Duration::from_secs(10);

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
    send(lab, Method::GET, path, Vec::new()).map(drop)
}

pub fn get(lab: &Lab, path: &str) -> Result<Value> {
    let text = send(lab, Method::GET, path, Vec::new())?;
    serde_json::from_str(&text).could_not(format_args!("parse {path}"))
}

pub fn list(lab: &Lab, path: &str) -> Result<Vec<Value>> {
    serde_json::from_value(get(lab, path)?["items"].take()).could_not(format_args!("parse {path}"))
}

pub fn create(lab: &Lab, path: &str, object: &Value) -> Result<()> {
    send(lab, Method::POST, path, object.to_string().into()).map(drop)
}

fn send(lab: &Lab, method: Method, path: &str, body: Vec<u8>) -> Result<String> {
    let action = format!("{method} {path}");
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(CONTENT_TYPE, "application/json");
    let request = request.body(body).could_not(&action)?;
    runtime()?.block_on(async {
        let client = connect(lab).await?;
        let answer = tokio::time::timeout(TIMEOUT, client.request_text(request)).await;
        answer.could_not(&action)?.could_not(&action)
    })
}
