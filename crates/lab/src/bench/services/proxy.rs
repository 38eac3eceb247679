//! Stops a Node's Service proxy, and starts it on a kernel that knows no Service.

use serde_json::{Value, json};

use super::NODE;
use crate::api::Session;
use crate::component::{Component, Components};
use crate::site::Lock;
use crate::usage::{Process, settle};
use crate::wait::PATIENCE;
use crate::{Error, KubeProxy, Lab, Result, node, start, wait_for};

const AGENTS: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/seine-agent";

#[derive(Clone, Copy)]
pub enum Proxy {
    Seine,
    Kube(KubeProxy),
}

impl Proxy {
    /// Reboots the Node without the proxy, and starts that once all else is at rest.
    pub fn start_cold(self, lab: &Lab) -> Result<()> {
        match self {
            Self::Seine => {
                remove_agent(lab)?;
                lab.reboot(NODE)?;
                wait_for("the controller", PATIENCE, || {
                    Component::Controller.pid(lab, NODE)
                })?;
                settle()?;
                place_agents(lab, Value::Null)
            }
            Self::Kube(mode) => {
                let _lock = Lock::wait()?;
                // The mode decides which iptables the Node boots with.
                let mut with_proxy = lab.clone();
                with_proxy.options.kube_proxy = mode;
                lab.power_off(NODE)?;
                node::boot(&with_proxy, NODE)?;
                start::join_nodes(lab, &[NODE])?;
                settle()?;
                node::start_kube_proxy(&with_proxy, NODE, &["--iptables-min-sync-period=0s"])
            }
        }
    }

    pub fn process(self, lab: &Lab) -> Result<Process> {
        let pid = match self {
            Self::Seine => lab.agent_pid(NODE),
            Self::Kube(_) => lab.pid_of(NODE, "kube-proxy"),
        };
        pid.map(Process)
    }

    pub fn stop(self, lab: &Lab) -> Result<()> {
        match self {
            Self::Seine => remove_agent(lab),
            Self::Kube(_) => lab.machine(NODE).stop("kube-proxy"),
        }
    }
}

fn remove_agent(lab: &Lab) -> Result<()> {
    place_agents(lab, "nowhere".into())?;
    wait_for(
        "the agent's Pod to go",
        PATIENCE,
        || match Components::fetch(lab)?.on(Component::Agent, NODE) {
            Some(agent) => Err(Error::Failed(format!("{} is there", agent.pod))),
            None => Ok(()),
        },
    )
}

fn place_agents(lab: &Lab, host: Value) -> Result<()> {
    let pod = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": host}}});
    Session::open(lab)?.merge(AGENTS, &json!({"spec": {"template": pod}}))
}
