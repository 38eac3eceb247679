//! Plays the container runtime: makes sandboxes on a Node, and times the calls of its CNI plugin.

use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use serde_json::{Value, json};

use super::NODE;
use crate::api::Session;
use crate::error::Context;
use crate::image::TOOLBOX;
use crate::workload::Pod;
use crate::{Error, Lab, Namespace, Result, files, init, process};

const PLUGINS: &str = "/opt/cni/bin";

pub struct Runtime<'a> {
    lab: &'a Lab,
    namespace: &'a str,
    /// Of the network's one plugin.
    config: Value,
    /// Of the Pods, by their numbers.
    uids: Vec<String>,
}

impl<'a> Runtime<'a> {
    /// Takes the Node over from its kubelet, and binds `count` Pods to it.
    pub fn new(lab: &'a Lab, namespace: &'a str, count: usize) -> Result<Self> {
        let host = lab.machine(NODE);
        host.stop("kubelet")?;
        let pod = |number| {
            let pod = json!({
                "metadata": {"name": name(number), "labels": {"number": number.to_string()}},
                "spec": {"nodeName": NODE.to_string(), "containers": [{"name": "toolbox", "image": TOOLBOX}]},
            });
            (format!("/api/v1/namespaces/{namespace}/pods"), pod)
        };
        let uid = |pod: &Value| pod["metadata"]["uid"].as_str().map(String::from);
        let uids = Session::open(lab)?.create_all((0..count).map(pod), uid)?;
        let sandboxes = (0..count).map(|number| format!("netns add {}\n", name(number)));
        process::run(
            host.command("ip")?.args(["-batch", "-"]),
            &String::from_iter(sandboxes),
        )?;
        Ok(Self {
            lab,
            namespace,
            config: only_plugin(&host.disk("etc/cni/net.d"))?,
            uids,
        })
    }

    pub fn add(&self, number: usize) -> Result<(Duration, Pod)> {
        let (time, result) = self.call("ADD", number)?;
        let mut result: Value = serde_json::from_slice(&result).could_not("parse ADD's result")?;
        let address = serde_json::from_value::<IpNet>(result["ips"][0]["address"].take());
        let sandbox = self
            .lab
            .node_root(NODE)?
            .join("run/netns")
            .join(name(number));
        let pod = Pod {
            name: name(number),
            node: NODE,
            addresses: vec![address.could_not("find an address in ADD's result")?.addr()],
            network: Namespace::open(&sandbox)?,
        };
        Ok((time, pod))
    }

    pub fn del(&self, number: usize) -> Result<Duration> {
        Ok(self.call("DEL", number)?.0)
    }

    /// The time is from starting the plugin's process to its end.
    fn call(&self, command: &str, number: usize) -> Result<(Duration, Vec<u8>)> {
        let (namespace, name, uid) = (self.namespace, name(number), &self.uids[number]);
        let program = self.config["type"].as_str().unwrap_or_default();
        let mut plugin = Command::new(Path::new(PLUGINS).join(program));
        plugin
            .env_clear()
            .env("PATH", init::PATH)
            .env("CNI_PATH", PLUGINS)
            .env("CNI_COMMAND", command)
            .env("CNI_CONTAINERID", &name)
            .env("CNI_NETNS", format!("/run/netns/{name}"))
            .env("CNI_IFNAME", "eth0")
            .env(
                "CNI_ARGS",
                format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}"),
            )
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let config = self.config.to_string();
        let timed = self.lab.machine(NODE).inside(|| {
            let start = Instant::now();
            let mut child = plugin.spawn()?;
            let fed = child
                .stdin
                .take()
                .map(|mut stdin| stdin.write_all(config.as_bytes()));
            let output = child.wait_with_output()?;
            fed.transpose()?;
            io::Result::Ok((start.elapsed(), output))
        })?;
        let (time, output) = timed.could_not(format_args!("run {program}"))?;
        if !output.status.success() {
            let why = String::from_utf8_lossy(&output.stdout);
            return Err(Error::Failed(format!(
                "{program} failed {command} for {name}: {why}"
            )));
        }
        Ok((time, output.stdout))
    }
}

fn name(number: usize) -> String {
    format!("pod-{number}")
}

/// Its config as a runtime passes it, from the one list in `folder`.
fn only_plugin(folder: &Path) -> Result<Value> {
    let mut entries = folder
        .read_dir()
        .could_not("list the CNI configs")?
        .flatten();
    let file = entries
        .next()
        .ok_or("there is none")
        .could_not("read a CNI config")?;
    let list: Value = files::read_json(&file.path())?;
    let Some([plugin]) = list["plugins"].as_array().map(Vec::as_slice) else {
        return Err(Error::Failed("the Node's CNI config is a chain".into()));
    };
    let mut config = plugin.clone();
    for key in ["cniVersion", "name"] {
        config[key] = list[key].clone();
    }
    Ok(config)
}
