//! A Node's Open vSwitch, and the ways in which it can be lost.

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use seine_lab::Node;

use crate::log::container_log;
use crate::{Cluster, eventually};

pub struct Switch<'a> {
    cluster: &'a Cluster,
    node: Node,
}

impl<'a> Switch<'a> {
    pub(crate) fn new(cluster: &'a Cluster, node: Node) -> Self {
        Self { cluster, node }
    }

    /// Runs one of Open vSwitch's tools in the container, as an operator would.
    pub fn run(&self, line: &str) -> Result<String> {
        let pods = self.cluster.get(&format!(
            "--namespace=kube-system pods --selector=component=seine-ovs \
             --field-selector=spec.nodeName={}",
            self.node
        ))?;
        let pod = pods["items"][0]["metadata"]["name"].as_str();
        let pod = pod.with_context(|| format!("{} has no seine-ovs Pod", self.node))?;
        self.cluster
            .kubectl(&format!("exec --namespace=kube-system {pod} -- {line}"))
    }

    /// The process of `ovs-vswitchd` or `ovsdb-server`.
    pub fn pid(&self, daemon: &str) -> Result<Pid> {
        Ok(self.cluster.lab.pid_of(self.node, daemon)?)
    }

    /// Kills one daemon, and waits until the container has started another.
    pub fn kill_daemon(&self, daemon: &str) -> Result<()> {
        self.replace(daemon, self.pid(daemon)?)
    }

    /// Kills the container, and waits until kubelet has started another.
    pub fn kill(&self) -> Result<()> {
        self.replace("ovs-vswitchd", self.cluster.lab.switch_pid(self.node)?)
    }

    fn replace(&self, daemon: &str, victim: Pid) -> Result<()> {
        let old = self.pid(daemon)?;
        kill(victim, Signal::SIGKILL)?;
        eventually(&format!("a new {daemon} on {}", self.node), || {
            ensure!(self.pid(daemon)? != old, "the old one is there");
            Ok(())
        })
    }

    /// What kubelet keeps of the logs of this Node's switches, oldest line first.
    pub fn log(&self) -> String {
        container_log(&self.cluster.lab, self.node, "seine-ovs")
    }
}
