//! The part of a container runtime: sandboxes on a Node, and calls of the `seine-cni` installed there.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use seine_lab::{Namespace, Node};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::{merge, unique};
use crate::{Cluster, Stack, program};

/// What the plugin prints when it fails.
#[derive(Debug, Deserialize, thiserror::Error)]
#[error("CNI error {code}: {msg}: {details}")]
pub struct CniError {
    pub code: u32,
    pub msg: String,
    #[serde(default)]
    pub details: String,
}

impl CniError {
    /// The plugin's error in a result that should be one.
    pub fn of<T>(result: Result<T>) -> Result<Self> {
        result.err().context("the plugin succeeded")?.downcast()
    }
}

/// The plugin, with a network name of its own, so that its GC spares other tests.
pub struct Plugin<'a> {
    cluster: &'a Cluster,
    node: Node,
    config: Value,
}

/// A network namespace on the Node.
pub struct Sandbox {
    pub id: String,
    pub path: String,
    /// It has addresses after ADD.
    pub stack: Stack,
    /// That of ADD.
    pub result: Value,
}

impl<'a> Plugin<'a> {
    pub fn new(cluster: &'a Cluster, node: Node, version: &str) -> Self {
        let config = json!({"cniVersion": version, "name": unique("net"), "type": "seine-cni"});
        Self {
            cluster,
            node,
            config,
        }
    }

    pub fn sandbox(&self) -> Result<Sandbox> {
        let (lab, id) = (&self.cluster.lab, unique("sandbox"));
        program::run(
            lab.node_command(self.node, "ip")?
                .args(["netns", "add", &id]),
            "",
        )?;
        let file = lab.node_root(self.node)?.join("run/netns").join(&id);
        Ok(Sandbox {
            path: format!("/run/netns/{id}"),
            stack: Stack {
                name: id.clone(),
                node: Some(self.node),
                addresses: Vec::new(),
                namespace: Namespace::open(&file)?,
            },
            id,
            result: Value::Null,
        })
    }

    /// A new sandbox, after ADD.
    pub fn attached(&self) -> Result<Sandbox> {
        let mut sandbox = self.sandbox()?;
        self.add(&mut sandbox)?;
        Ok(sandbox)
    }

    pub fn add(&self, sandbox: &mut Sandbox) -> Result<()> {
        self.add_with(sandbox, json!({}))
    }

    /// `overlay` is written over the config.
    pub fn add_with(&self, sandbox: &mut Sandbox, overlay: Value) -> Result<()> {
        let result = self.call("ADD", Some(sandbox), overlay)?;
        let address =
            |entry: &Value| -> Result<IpAddr> { Ok(IpNet::deserialize(&entry["address"])?.addr()) };
        let ips = result["ips"].as_array().context("the result has no ips")?;
        sandbox.stack.addresses = ips.iter().map(address).collect::<Result<_>>()?;
        sandbox.result = result;
        Ok(())
    }

    pub fn del(&self, sandbox: &Sandbox) -> Result<()> {
        self.call("DEL", Some(sandbox), json!({})).map(drop)
    }

    pub fn check(&self, sandbox: &Sandbox) -> Result<()> {
        let previous = json!({"prevResult": sandbox.result});
        self.call("CHECK", Some(sandbox), previous).map(drop)
    }

    pub fn status(&self) -> Result<()> {
        self.call("STATUS", None, json!({})).map(drop)
    }

    /// `overlay` is written over the config. All of a plugin's sandboxes are of the same Pod.
    pub fn call(&self, command: &str, sandbox: Option<&Sandbox>, overlay: Value) -> Result<Value> {
        let mut plugin = self
            .cluster
            .lab
            .node_command(self.node, "/opt/cni/bin/seine-cni")?;
        plugin
            .env("CNI_COMMAND", command)
            .env("CNI_PATH", "/opt/cni/bin");
        if let Some(sandbox) = sandbox {
            let pod = self.config["name"].as_str().unwrap_or_default();
            plugin
                .env("CNI_CONTAINERID", &sandbox.id)
                .env("CNI_NETNS", &sandbox.path)
                .env("CNI_IFNAME", "eth0")
                .env(
                    "CNI_ARGS",
                    format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={pod};K8S_POD_UID={pod}"),
                );
        }
        let mut config = self.config.clone();
        merge(&mut config, overlay);
        let output = program::output(&mut plugin, &config.to_string())?;
        let unreadable = || format!("{command} gave {output:?}");
        if !output.status.success() {
            let error: CniError =
                serde_json::from_slice(&output.stdout).with_context(unreadable)?;
            return Err(error.into());
        }
        if output.stdout.is_empty() {
            return Ok(Value::Null);
        }
        serde_json::from_slice(&output.stdout).with_context(unreadable)
    }
}

impl Sandbox {
    pub fn has_interface(&self) -> Result<bool> {
        Ok(self.stack.run("ip -oneline link")?.contains(": eth0"))
    }
}
