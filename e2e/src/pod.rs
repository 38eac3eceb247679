//! Idle Pods, whose network namespaces the tests use.

use anyhow::{Context, Result, anyhow, ensure};
use seine_lab::image::TOOLBOX;
use seine_lab::{Lab, Node};
use serde_json::{Value, json};

use crate::cluster::{merge, unique};
use crate::objects::holds;
use crate::store::Store;
use crate::{Stack, eventually};

/// In the Namespace `default`, unless it says otherwise.
pub struct PodSpec {
    object: Value,
}

impl PodSpec {
    pub fn new(stem: &str, node: Node) -> Self {
        let name = unique(stem);
        let object = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": "default", "name": name},
            "spec": {
                "nodeName": node.to_string(),
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "containers": [{"name": "toolbox", "image": TOOLBOX}],
            },
        });
        Self { object }
    }

    /// Sets the label `app`.
    pub fn app(self, app: &str) -> Self {
        self.with(json!({"metadata": {"labels": {"app": app}}}))
    }

    /// The Namespace and the Pod's ServiceAccount must exist.
    pub fn in_namespace(self, namespace: &str) -> Self {
        self.with(json!({"metadata": {"namespace": namespace}}))
    }

    /// Writes `overlay` over its one container.
    pub fn container(mut self, overlay: Value) -> Self {
        merge(&mut self.object["spec"]["containers"][0], overlay);
        self
    }

    pub fn name(&self) -> &str {
        self.metadata("name")
    }

    pub fn object(&self) -> &Value {
        &self.object
    }

    fn metadata(&self, field: &str) -> &str {
        self.object["metadata"][field].as_str().unwrap_or_default()
    }

    pub fn with(mut self, overlay: Value) -> Self {
        merge(&mut self.object, overlay);
        self
    }
}

pub fn start<const N: usize>(lab: &Lab, store: &Store, specs: [PodSpec; N]) -> Result<[Stack; N]> {
    for spec in &specs {
        store.create(&spec.object)?;
    }
    let pods = specs.iter().map(|spec| {
        running(
            lab,
            store,
            spec.metadata("namespace"),
            spec.metadata("name"),
        )
    });
    let pods = pods.collect::<Result<Vec<_>>>()?;
    pods.try_into().map_err(|_| anyhow!("a Pod is missing"))
}

pub fn running(lab: &Lab, store: &Store, namespace: &str, name: &str) -> Result<Stack> {
    let within = format!("--namespace={namespace}");
    let started = eventually(&format!("Pod {name} to start"), || {
        let pod = store.get(&format!("{within} pod/{name}"))?;
        ensure!(holds(&pod, "Ready"), "it is not Ready");
        let ips = pod["status"]["podIPs"].as_array().context("no address")?;
        let ips = ips.iter().map(|entry| entry["ip"].clone()).collect();
        let stack = Stack {
            name: name.into(),
            node: pod["spec"]["nodeName"]
                .as_str()
                .map(str::parse)
                .transpose()?,
            addresses: serde_json::from_value(ips)?,
            namespace: lab.pod_namespace(&pod)?.context("it does not run")?,
        };
        // After a reboot the status describes the old sandbox for a while.
        let held = stack.run("ip -oneline address")?;
        let has = |address| held.contains(&format!(" {address}/"));
        ensure!(stack.addresses.iter().all(has), "it holds {held}");
        Ok(stack)
    });
    started.with_context(|| {
        let about = format!("--field-selector=involvedObject.name={name}");
        lab.kubectl()
            .run(["get", &within, "events", &about])
            .unwrap_or_default()
    })
}
