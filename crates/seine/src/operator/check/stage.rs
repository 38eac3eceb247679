//! The Namespace, Pods and Service on which `check installation` sends its packets.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use serde_json::{Value, json};

use super::probe::{Dialled, How};
use super::{doomed, within};
use crate::operator::api::{Api, Container, resource};

pub const PORT: u16 = 8080;
/// The servers have it too, and no Service has.
pub const OTHER_PORT: u16 = 8081;
pub const SERVICE_PORT: u16 = 80;

/// For names that no other run has.
pub fn suffix() -> String {
    // The standard library keys its hashers from the system's random source.
    format!("{:08x}", RandomState::new().hash_one(()) as u32)
}

pub struct Actor {
    pub name: &'static str,
    pub node: String,
    pub addresses: Vec<IpAddr>,
    pub node_addresses: Vec<IpAddr>,
}

pub struct Cast {
    pub client: Actor,
    /// On the client's Node.
    pub near: Actor,
    /// On another, if there is one.
    pub far: Actor,
    /// On the network of the client's Node.
    pub host: Actor,
    pub cluster_ips: Vec<IpAddr>,
    pub node_port: u16,
}

pub struct Stage<'a> {
    pub api: &'a Api,
    pub namespace: String,
    pub image: String,
    pub patience: Duration,
}

fn addresses(list: &Value) -> Vec<IpAddr> {
    let entries = list.as_array().into_iter().flatten();
    entries
        .filter_map(|it| it.as_str().or(it["ip"].as_str())?.parse().ok())
        .collect()
}

impl Stage<'_> {
    pub fn metadata(&self, name: &str) -> Value {
        json!({"namespace": self.namespace, "name": name})
    }

    pub async fn open(&self, home: &str, away: &str) -> Result<Cast> {
        // For the Pod on the host network.
        let labels =
            json!({"app": "seine-check", "pod-security.kubernetes.io/enforce": "privileged"});
        let metadata = json!({"name": self.namespace, "labels": labels});
        self.api
            .create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))
            .await?;
        // The default one comes a moment after its Namespace.
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": self.metadata("probe")});
        self.api.create(&account).await?;
        let mut metadata = self.metadata("server");
        metadata["annotations"] = json!({"nodeportlocal.antrea.io/enabled": "true"});
        let service = |metadata, type_| {
            let port = |name, protocol| json!({"name": name, "protocol": protocol, "port": SERVICE_PORT, "targetPort": PORT});
            let spec = json!({
                "type": type_,
                "ipFamilyPolicy": "PreferDualStack",
                "selector": {"role": "server"},
                "ports": [port("tcp", "TCP"), port("udp", "UDP")],
            });
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
        };
        let inner = self.api.create(&service(metadata, "ClusterIP")).await?;
        let outer = self
            .api
            .create(&service(self.metadata("exposed"), "NodePort"))
            .await?;
        let node_port = outer["spec"]["ports"][0]["nodePort"]
            .as_u64()
            .and_then(|it| it.try_into().ok());
        let (client, near, far, host) = tokio::try_join!(
            self.start("client", "client", home),
            self.start("near", "server", home),
            self.start("far", "server", away),
            self.start("host", "host", home),
        )?;
        Ok(Cast {
            client,
            near,
            far,
            host,
            cluster_ips: addresses(&inner["spec"]["clusterIPs"]),
            node_port: node_port.context("the Service got no NodePort")?,
        })
    }

    async fn start(&self, name: &'static str, role: &str, node: &str) -> Result<Actor> {
        let ports = [PORT, OTHER_PORT].map(|it| it.to_string());
        let mut arguments = vec!["probe", "serve"];
        arguments.extend(
            ports
                .iter()
                .filter(|_| role == "server")
                .map(String::as_str),
        );
        let mut metadata = self.metadata(name);
        metadata["labels"] = json!({"role": role, "name": name});
        let spec = json!({
            "nodeName": node,
            "hostNetwork": role == "host",
            "serviceAccountName": "probe",
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "tolerations": [{"operator": "Exists"}],
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "probe",
                "image": self.image,
                "imagePullPolicy": "IfNotPresent",
                "command": ["/usr/local/bin/seine"],
                "args": arguments,
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        });
        self.api
            .create(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
            .await?;
        let running = within(self.patience, async || {
            let pod = self.pod(name).await?;
            let has_started =
                pod["status"]["phase"] == "Running" && pod["status"]["podIPs"].is_array();
            ensure!(
                has_started || doomed(&pod).is_some(),
                "the Pod {name} did not start on {node}: see `seine status`"
            );
            Ok(pod)
        });
        let pod = running.await?;
        if let Some(reason) = doomed(&pod) {
            bail!(reason);
        }
        Ok(Actor {
            name,
            node: node.to_owned(),
            addresses: addresses(&pod["status"]["podIPs"]),
            node_addresses: addresses(&pod["status"]["hostIPs"]),
        })
    }

    pub async fn pod(&self, name: &str) -> Result<Value> {
        let pod = self
            .api
            .get(&resource::<Pod>(), Some(&self.namespace), name)
            .await?;
        pod.with_context(|| format!("the Pod {name} has been deleted"))
    }

    pub async fn dial(
        &self,
        from: &Actor,
        how: How,
        to: SocketAddr,
        size: usize,
    ) -> Result<Dialled> {
        let at = Container {
            namespace: &self.namespace,
            pod: from.name,
            name: "probe",
        };
        let (how, to, size) = (
            format!("{how:?}").to_lowercase(),
            to.to_string(),
            size.to_string(),
        );
        let mut answer = self
            .api
            .run(at, &["probe", "dial", &how, &to, &size])
            .await?;
        let dialled = tokio::time::timeout(self.api.patience, answer.try_next()).await;
        dialled
            .context("the probe did not end")??
            .context("the probe said nothing")
    }

    /// All else that was made is in the Namespace, or owned by it.
    pub async fn close(&self) -> Result<()> {
        let (api, namespaces) = (self.api, resource::<Namespace>());
        api.delete(&namespaces, None, &self.namespace).await?;
        within(self.patience, async || {
            let left = api.get(&namespaces, None, &self.namespace).await?;
            ensure!(left.is_none(), "it is still terminating");
            Ok(())
        })
        .await
    }
}
