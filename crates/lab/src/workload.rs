//! Pods and Services for the tour and the benchmarks, in a Kubernetes namespace of their own.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::error::Context;
use crate::image::TOOLBOX;
use crate::wait::PATIENCE;
use crate::{Error, Lab, Namespace, Node, Result, wait_for};

/// Deletes its namespace when dropped.
pub struct Workload<'a> {
    lab: &'a Lab,
    pub namespace: String,
}

pub struct PodSpec<'a> {
    pub name: &'a str,
    pub node: Node,
    /// The label by which a Service selects it.
    pub app: &'a str,
}

pub struct Pod {
    pub name: String,
    pub node: Node,
    /// One for each IP family, IPv4 first.
    pub addresses: Vec<IpAddr>,
    pub network: Namespace,
}

impl<'a> Workload<'a> {
    pub fn new(lab: &'a Lab, purpose: &str) -> Result<Self> {
        // A new name each time, since the last run's namespace may still be terminating.
        let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"generateName": format!("{purpose}-")}});
        let create = [
            "create",
            "--filename=-",
            "--output=jsonpath={.metadata.name}",
        ];
        let workload = Self {
            lab,
            namespace: lab.kubectl().run_with_input(create, &object.to_string())?,
        };
        wait_for("the default ServiceAccount", PATIENCE, || {
            workload.get("serviceaccount/default")
        })?;
        Ok(workload)
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        self.lab
            .kubectl()
            .json(["get", "--namespace", &self.namespace, what])
    }

    pub fn create(&self, object: &Value) -> Result<Value> {
        let create = [
            "create",
            "--namespace",
            &self.namespace,
            "--filename=-",
            "--output=json",
        ];
        let created = self
            .lab
            .kubectl()
            .run_with_input(create, &object.to_string())?;
        serde_json::from_str(&created).could_not("parse kubectl's output")
    }

    /// Starts idle Pods and waits until they are Ready.
    pub fn pods<const N: usize>(&self, specs: [PodSpec; N]) -> Result<[Pod; N]> {
        for spec in &specs {
            self.create(&json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": spec.name, "labels": {"app": spec.app}},
                "spec": {
                    "nodeName": spec.node.to_string(),
                    "terminationGracePeriodSeconds": 1,
                    "containers": [{"name": "toolbox", "image": TOOLBOX}],
                },
            }))?;
        }
        let pods: Vec<_> = specs
            .iter()
            .map(|spec| self.started(spec))
            .collect::<Result<_>>()?;
        pods.try_into()
            .map_err(|_| Error::Failed("a Pod is missing".into()))
    }

    fn started(&self, spec: &PodSpec) -> Result<Pod> {
        let name = spec.name;
        wait_for(&format!("Pod {name} to start"), PATIENCE, || {
            let pod = self.get(&format!("pod/{name}"))?;
            let network = match pod["status"]["containerStatuses"][0]["ready"].as_bool() {
                Some(true) => self.lab.pod_namespace(&pod)?,
                _ => None,
            };
            let ips = pod["status"]["podIPs"].as_array().into_iter().flatten();
            Ok::<_, Error>(Pod {
                name: name.into(),
                node: spec.node,
                addresses: ips
                    .filter_map(|entry| entry["ip"].as_str()?.parse().ok())
                    .collect(),
                network: network.ok_or_else(|| Error::Failed("it is not running".into()))?,
            })
        })
        .map_err(|error| Error::Failed(format!("{error}{}", self.last_event(name))))
    }

    fn last_event(&self, name: &str) -> String {
        let about = format!("--field-selector=involvedObject.name={name}");
        let events =
            self.lab
                .kubectl()
                .items(["get", "events", "--namespace", &self.namespace, &about]);
        let event = events.unwrap_or_default().pop().unwrap_or_default();
        event["message"]
            .as_str()
            .map(|message| format!(": {message}"))
            .unwrap_or_default()
    }

    /// Creates a Service for the Pods of `app`, and returns its ClusterIP in each IP family.
    pub fn service(&self, app: &str, tcp_ports: &[u16]) -> Result<Vec<IpAddr>> {
        let ports: Vec<_> = tcp_ports
            .iter()
            .map(|port| json!({"name": format!("p{port}"), "port": port}))
            .collect();
        let mut service = self.create(&json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": app},
            "spec": {"selector": {"app": app}, "ipFamilyPolicy": "PreferDualStack", "ports": ports},
        }))?;
        serde_json::from_value(service["spec"]["clusterIPs"].take()).could_not("read a ClusterIP")
    }
}

impl Drop for Workload<'_> {
    fn drop(&mut self) {
        // Kubernetes finishes the deletion by itself. A lab that cannot even start it has already
        // given the caller a better error.
        let _ = self
            .lab
            .kubectl()
            .run(["delete", "namespace", "--wait=false", &self.namespace]);
    }
}
