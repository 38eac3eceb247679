//! What the lab knows of Seine's agents, controllers and switches: their processes, Pods and logs.

use std::fmt::{self, Display};

use nix::unistd::Pid;
use serde_json::Value;

use crate::{Datapath, Error, Lab, Node, Result, api};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Component {
    Agent,
    Controller,
    /// What runs Open vSwitch's daemons.
    Switch,
}

/// As `seine` names its command.
impl Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Agent => "agent",
            Self::Controller => "controller",
            Self::Switch => "ovs",
        })
    }
}

impl Component {
    pub fn pid(self, lab: &Lab, node: Node) -> Result<Pid> {
        let command = self.to_string();
        let is_it = |command_line: &str| {
            let mut words = command_line.split('\0');
            words.next().and_then(|path| path.rsplit('/').next()) == Some("seine")
                && words.next() == Some(&command)
                && words.next() != Some("check")
        };
        let pid = lab.machine(node).find_process("cmdline", is_it)?;
        pid.ok_or_else(|| Error::Failed(format!("no seine-{self} is running on {node}")))
    }

    /// The component that an object belongs to.
    fn of(object: &Value) -> Option<Self> {
        match object["metadata"]["labels"]["component"].as_str()? {
            "seine-agent" => Some(Self::Agent),
            "seine-controller" => Some(Self::Controller),
            "seine-ovs" => Some(Self::Switch),
            _ => None,
        }
    }
}

/// A component's Pod, as its kubelet last reported it.
pub struct Instance {
    pub component: Component,
    pub pod: String,
    /// `None` until it is scheduled.
    pub node: Option<Node>,
    pub api_port: u64,
    pub ready: bool,
    pub restarts: u64,
    /// Why its container is not running.
    waiting: Option<String>,
}

impl Instance {
    fn of(component: Component, pod: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (spec, container) = (&pod["spec"], &pod["status"]["containerStatuses"][0]);
        // A Pod with no container yet has one condition, which is the scheduler's.
        let waiting = match container {
            Value::Null => &pod["status"]["conditions"][0],
            _ => &container["state"]["waiting"],
        };
        Self {
            component,
            pod: text(&pod["metadata"]["name"]),
            node: text(&spec["nodeName"]).parse().ok(),
            api_port: spec["containers"][0]["ports"][0]["containerPort"]
                .as_u64()
                .unwrap_or_default(),
            ready: container["ready"] == true && pod["metadata"]["deletionTimestamp"].is_null(),
            restarts: container["restartCount"].as_u64().unwrap_or_default(),
            waiting: waiting["reason"]
                .as_str()
                .map(|reason| format!("{reason} {}", text(&waiting["message"]))),
        }
    }

    /// Whether a new one has failed in a way that waiting will not mend.
    pub fn hopeless(&self) -> bool {
        let no_image = self
            .waiting
            .as_ref()
            .is_some_and(|why| why.starts_with("ErrImageNeverPull"));
        !self.ready && (self.restarts >= 3 || no_image)
    }

    /// Its state and the end of its log, under a heading.
    fn explain(&self, lab: &Lab) -> String {
        let logs = ["logs", "--namespace=kube-system", "--tail=20", &self.pod];
        let kubectl = lab.kubectl();
        let log = [&[][..], &["--previous"]]
            .into_iter()
            .filter_map(|more| kubectl.run(logs.iter().chain(more)).ok())
            .find(|log| !log.is_empty() && !log.starts_with("unable to retrieve"));
        let why = log.or_else(|| self.waiting.clone()).unwrap_or_default();
        let node = self.node.map_or("no Node".into(), |node| node.to_string());
        format!(
            "\n\nseine-{} on {node}, after {} restarts:\n{}",
            self.component,
            self.restarts,
            why.trim_end()
        )
    }
}

#[derive(Default)]
pub struct Components {
    pub instances: Vec<Instance>,
    /// Those whose Pods are all of the current template. A Pod's own generation does not tell: a
    /// rollback keeps the Pods that it never reached.
    rolled: Vec<Component>,
    /// How many controllers the Deployment asks for.
    pub replicas: usize,
}

impl Components {
    pub fn fetch(lab: &Lab) -> Result<Self> {
        let list = |group: &str, resource: &str| {
            let items = api::list(lab, &format!("{group}/namespaces/kube-system/{resource}"))?;
            let own = items
                .into_iter()
                .filter_map(|item| Some((Component::of(&item)?, item)));
            Ok::<_, Error>(own)
        };
        let count = |field: &Value| field.as_u64().unwrap_or_default() as usize;
        let mut found = Self::default();
        let workloads =
            list("/apis/apps/v1", "daemonsets")?.chain(list("/apis/apps/v1", "deployments")?);
        for (component, workload) in workloads {
            let status = &workload["status"];
            let updated = match component {
                Component::Agent | Component::Switch => {
                    status["updatedNumberScheduled"] == status["desiredNumberScheduled"]
                }
                Component::Controller => {
                    found.replicas = count(&workload["spec"]["replicas"]);
                    [&status["replicas"], &status["updatedReplicas"]].map(count)
                        == [found.replicas; 2]
                }
            };
            if updated && status["observedGeneration"] == workload["metadata"]["generation"] {
                found.rolled.push(component);
            }
        }
        // A Pod that its kubelet refused or evicted stays, and has been replaced.
        found.instances = list("/api/v1", "pods")?
            .filter(|(_, pod)| pod["status"]["phase"] != "Failed")
            .map(|(component, pod)| Instance::of(component, &pod))
            .collect();
        Ok(found)
    }

    pub fn all(&self, component: Component) -> impl Iterator<Item = &Instance> {
        self.instances
            .iter()
            .filter(move |instance| instance.component == component)
    }

    pub fn on(&self, component: Component, node: Node) -> Option<&Instance> {
        self.all(component).find(|one| one.node == Some(node))
    }

    /// Why the lab lacks ready Pods of the current release, if it does.
    pub fn unready(&self, lab: &Lab) -> Option<String> {
        let nodes = lab.nodes();
        let on_nodes = |component| {
            nodes
                .iter()
                .find_map(|&node| self.unready_on(lab, component, node))
        };
        // Agents last, since they wait for the others.
        self.unready_controllers(nodes.len())
            .or_else(|| {
                on_nodes(Component::Switch).filter(|_| lab.options.datapath == Datapath::Ovs)
            })
            .or_else(|| on_nodes(Component::Agent))
    }

    fn unready_controllers(&self, nodes: usize) -> Option<String> {
        let wanted = self.replicas.min(nodes);
        let controllers = || self.all(Component::Controller);
        let ready = controllers().filter(|controller| controller.ready).count();
        if ready < wanted {
            Some(format!("{ready} of {wanted} controllers are ready"))
        } else if !self.rolled.contains(&Component::Controller)
            || controllers().count() > self.replicas
        {
            Some("a controller is yet to be replaced or removed".into())
        } else {
            None
        }
    }

    fn unready_on(&self, lab: &Lab, component: Component, node: Node) -> Option<String> {
        Some(match self.on(component, node) {
            None => format!("{node} has no seine-{component} Pod"),
            Some(one) if !one.ready => format!("seine-{component} on {node} is not ready"),
            Some(_) if !self.rolled.contains(&component) => {
                format!("a seine-{component} Pod is yet to be replaced")
            }
            // The Pod's status lags behind a kill or a reboot.
            Some(_) => component.pid(lab, node).err()?.to_string(),
        })
    }

    /// The logs of the controllers, and of one switch and one agent that are not ready.
    pub fn explain(&self, lab: &Lab) -> String {
        let worst = |component| {
            let unready = self.all(component).filter(|one| !one.ready);
            unready.max_by_key(|one| one.restarts)
        };
        let failing = [Component::Switch, Component::Agent].map(worst);
        let instances = self
            .all(Component::Controller)
            .chain(failing.into_iter().flatten());
        instances.map(|instance| instance.explain(lab)).collect()
    }
}
