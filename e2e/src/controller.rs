//! The controllers, and the ways in which they can be lost.

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use seine_lab::{Controller, Node};

use crate::log::container_log;
use crate::{Cluster, eventually};

const PODS: &str = "--namespace=kube-system pods --selector=component=seine-controller";

pub struct Controllers<'a> {
    cluster: &'a Cluster,
}

impl<'a> Controllers<'a> {
    pub(crate) fn new(cluster: &'a Cluster) -> Self {
        Self { cluster }
    }

    /// Waits until the Lease names one that has a process.
    pub fn leader(&self) -> Result<Controller> {
        eventually("a leader", || Ok(self.cluster.lab.leader()?))
    }

    /// Waits until another process than `old` leads. It may be of the same Pod.
    pub fn successor(&self, old: &Controller) -> Result<Controller> {
        eventually("another leader", || {
            let leader = self.cluster.lab.leader()?;
            ensure!(leader.pid != old.pid, "{} still leads", old.pod);
            Ok(leader)
        })
    }

    /// Waits until one runs that does not lead.
    pub fn standby(&self) -> Result<Controller> {
        eventually("a standby", || {
            let leader = self.cluster.lab.leader()?;
            let mut all = self.cluster.lab.controllers()?.into_iter();
            all.find(|one| *one != leader).context("there is none")
        })
    }

    /// Asks for that many, and does not wait.
    pub fn scale(&self, replicas: usize) -> Result<()> {
        let deployment = "--namespace=kube-system deployment/seine-controller";
        let line = format!("scale {deployment} --replicas={replicas}");
        self.cluster.kubectl(&line).map(drop)
    }

    /// Scales to none, and waits until their Pods are gone.
    pub fn stop(&self) -> Result<()> {
        self.scale(0)?;
        eventually("the controllers to go", || {
            let left = self.cluster.kubectl(&format!("get {PODS} --output=name"))?;
            ensure!(left.is_empty(), "there is still {left}");
            Ok(())
        })
    }

    /// Scales to the chart's two, and waits until the whole lab is ready.
    pub fn start(&self) -> Result<()> {
        self.scale(2)?;
        Ok(self.cluster.lab.wait_ready()?)
    }

    /// Stops the process where it is. Its kernel still accepts connections.
    pub fn freeze(&self, controller: &Controller) -> Result<()> {
        Ok(kill(controller.pid, Signal::SIGSTOP)?)
    }

    pub fn thaw(&self, controller: &Controller) -> Result<()> {
        Ok(kill(controller.pid, Signal::SIGCONT)?)
    }

    /// Kills the process, and does not wait. kubelet starts another in the same Pod.
    pub fn kill(&self, controller: &Controller) -> Result<()> {
        Ok(kill(controller.pid, Signal::SIGKILL)?)
    }

    /// What kubelet keeps of the logs of the controllers on a Node, oldest line first.
    pub fn log(&self, node: Node) -> String {
        container_log(&self.cluster.lab, node, "seine-controller")
    }
}
