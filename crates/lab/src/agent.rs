//! What the lab knows of Seine's agents: their processes, their readiness and their logs.

use nix::unistd::Pid;
use serde_json::Value;

use crate::{Error, Lab, Node, Result};

pub fn pid(lab: &Lab, node: Node) -> Result<Pid> {
    let is_agent = |command_line: &str| {
        let mut words = command_line.split('\0');
        words.next().and_then(|path| path.rsplit('/').next()) == Some("seine")
            && words.next() == Some("agent")
    };
    let pid = lab.machine(node).find_process("cmdline", is_agent)?;
    pid.ok_or_else(|| Error::Failed(format!("no agent is running on {node}")))
}

/// An agent's Pod, as its kubelet last reported it.
pub struct Agent {
    pod: String,
    pub node: String,
    pub ready: bool,
    pub restarts: u64,
    /// Why its container is not running.
    waiting: Option<String>,
}

impl Agent {
    fn of(pod: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let container = &pod["status"]["containerStatuses"][0];
        let waiting = &container["state"]["waiting"];
        Self {
            pod: text(&pod["metadata"]["name"]),
            node: text(&pod["spec"]["nodeName"]),
            ready: container["ready"] == true && pod["metadata"]["deletionTimestamp"].is_null(),
            restarts: container["restartCount"].as_u64().unwrap_or_default(),
            waiting: waiting["reason"]
                .as_str()
                .map(|reason| format!("{reason} {}", text(&waiting["message"]))),
        }
    }

    /// Whether a new agent has failed in a way that waiting will not mend.
    pub fn hopeless(&self) -> bool {
        let no_image = self
            .waiting
            .as_ref()
            .is_some_and(|why| why.starts_with("ErrImageNeverPull"));
        !self.ready && (self.restarts >= 3 || no_image)
    }
}

pub struct Agents {
    pub all: Vec<Agent>,
    /// Whether all are of the current template. A Pod's own generation does not tell: a rollback
    /// keeps the Pods that it never reached.
    rolled: bool,
}

impl Agents {
    pub fn fetch(lab: &Lab) -> Result<Self> {
        let get = ["get", "--namespace=kube-system", "daemonsets,pods"];
        let (mut all, mut rolled) = (Vec::new(), false);
        for item in lab.kubectl().items(get)? {
            let metadata = &item["metadata"];
            if item["kind"] == "DaemonSet" && metadata["name"] == "seine-agent" {
                let status = &item["status"];
                rolled = status["observedGeneration"] == metadata["generation"]
                    && status["updatedNumberScheduled"] == status["desiredNumberScheduled"];
            } else if item["kind"] == "Pod" && metadata["labels"]["component"] == "seine-agent" {
                all.push(Agent::of(&item));
            }
        }
        Ok(Self { all, rolled })
    }

    pub fn on(&self, node: Node) -> Option<&Agent> {
        self.all.iter().find(|agent| agent.node == node.to_string())
    }

    /// Why `node` lacks a ready agent of the current template, if it does.
    pub fn unready(&self, lab: &Lab, node: Node) -> Option<String> {
        Some(match self.on(node) {
            None => format!("{node} has no agent Pod"),
            Some(agent) if !agent.ready => format!("the agent on {node} is not ready"),
            Some(_) if !self.rolled => "an agent is yet to be replaced".into(),
            // The Pod's status lags behind a kill or a reboot.
            Some(_) => pid(lab, node).err()?.to_string(),
        })
    }

    /// The state and the end of the log of one agent that is not ready, under a heading.
    pub fn explain(&self, lab: &Lab) -> Option<String> {
        let agent = self
            .all
            .iter()
            .filter(|agent| !agent.ready)
            .max_by_key(|agent| agent.restarts)?;
        let logs = ["logs", "--namespace=kube-system", "--tail=20", &agent.pod];
        let kubectl = lab.kubectl();
        let log = [&[][..], &["--previous"]]
            .into_iter()
            .filter_map(|more| kubectl.run(logs.iter().chain(more)).ok())
            .find(|log| !log.is_empty() && !log.starts_with("unable to retrieve"));
        let why = log.or_else(|| agent.waiting.clone()).unwrap_or_default();
        Some(format!(
            "\n\nthe agent on {}, after {} restarts:\n{}",
            agent.node,
            agent.restarts,
            why.trim_end()
        ))
    }
}
