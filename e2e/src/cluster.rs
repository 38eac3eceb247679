//! A running lab, with three Pods that every test may use.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use ipnet::IpNet;
use seine_lab::{Datapath, Host, Lab, Node, Options};
use serde_json::Value;

use crate::grid::Spares;
use crate::log::container_log;
use crate::store::Store;
use crate::{Agent, Controllers, PodSpec, Stack, Switch, pod};

/// The Node of `client` and `near`.
pub const HOME: Node = Node(1);
/// The Node of `far`.
pub const AWAY: Node = Node(2);

const LOG_TAIL: usize = 15;

pub struct Cluster {
    pub lab: Lab,
    pub client: Stack,
    /// `near` and `far` have the label `app=backend`.
    pub near: Stack,
    pub far: Stack,
    pub outside: Stack,
    pub(crate) grids: Spares,
    pub(crate) store: Store,
    /// The Helm values in force, beyond the setup's.
    values: Mutex<Vec<String>>,
}

impl Cluster {
    pub fn start(options: &Options) -> Result<Self> {
        let lab = Lab::start(options)?;
        Self::populate(lab.clone()).map_err(|error| {
            let logs = log_tails(&lab);
            let stopped = Lab::stop().map_or_else(|error| error.to_string(), |_| String::new());
            anyhow::anyhow!("{error:#}\n{logs}{stopped}")
        })
    }

    fn populate(lab: Lab) -> Result<Self> {
        let specs = [
            PodSpec::new("client", HOME),
            PodSpec::new("near", HOME).app("backend"),
            PodSpec::new("far", AWAY).app("backend"),
        ];
        let store = Store::connect(&lab)?;
        let [client, near, far] = pod::start(&lab, &store, specs)?;
        Ok(Self {
            client,
            near,
            far,
            outside: Stack::of_host(&lab, Host::Outside)?,
            lab,
            grids: Spares::default(),
            store,
            values: Mutex::default(),
        })
    }

    /// Starts more Pods, and waits until they are Ready.
    pub fn pods<const N: usize>(&self, specs: [PodSpec; N]) -> Result<[Stack; N]> {
        pod::start(&self.lab, &self.store, specs)
    }

    /// The Pod's present sandbox, once it runs.
    pub fn pod(&self, name: &str) -> Result<Stack> {
        self.pod_in("default", name)
    }

    pub fn pod_in(&self, namespace: &str, name: &str) -> Result<Stack> {
        pod::running(&self.lab, &self.store, namespace, name)
    }

    /// The Node's own network stack.
    pub fn node(&self, node: Node) -> Result<Stack> {
        Stack::of_host(&self.lab, node.into())
    }

    pub fn agent(&self, node: Node) -> Agent<'_> {
        Agent::new(&self.lab, node)
    }

    pub fn datapath(&self) -> Datapath {
        self.lab.options().datapath
    }

    /// A size of many fragments. Open vSwitch's userspace datapath takes no more than 32.
    pub fn huge_datagram(&self) -> usize {
        match self.datapath() {
            Datapath::Ebpf => 60_000,
            Datapath::Ovs => 36_000,
        }
    }

    pub fn switch(&self, node: Node) -> Switch<'_> {
        Switch::new(self, node)
    }

    pub fn controllers(&self) -> Controllers<'_> {
        Controllers::new(self)
    }

    pub fn pod_cidrs(&self, node: Node) -> Result<Vec<IpNet>> {
        let mut object = self.get(&format!("node/{node}"))?;
        Ok(serde_json::from_value(object["spec"]["podCIDRs"].take())?)
    }

    /// Runs kubectl with the words of `line`.
    pub fn kubectl(&self, line: &str) -> Result<String> {
        Ok(self.lab.kubectl().run(line.split_whitespace())?)
    }

    /// An object or a list, named as to kubectl: `--namespace=x pod/a`, `pods --selector=app=a`.
    pub fn get(&self, what: &str) -> Result<Value> {
        self.store.get(what)
    }

    pub fn apply(&self, objects: &[Value]) -> Result<()> {
        let apply = |object| self.store.apply(object).map(drop);
        objects.iter().try_for_each(apply)
    }

    /// Applies a JSON merge patch.
    pub fn patch(&self, what: &str, patch: &Value) -> Result<()> {
        self.store.merge_patch(what, patch).map(drop)
    }

    /// Upgrades to the setup's Helm values plus `values`, and waits for the new agents.
    pub fn configure(&self, values: &[&str]) -> Result<()> {
        if self.begin_upgrade(values)? {
            self.lab.wait_ready()?;
        }
        Ok(())
    }

    /// The same without the wait. Says whether anything changed.
    pub fn begin_upgrade(&self, values: &[&str]) -> Result<bool> {
        let mut present = self.values.lock().unwrap_or_else(PoisonError::into_inner);
        if *present == values {
            return Ok(false);
        }
        *present = values.iter().map(|&value| value.into()).collect();
        self.lab.helm_upgrade(values)?;
        Ok(true)
    }

    pub fn log_tails(&self) -> String {
        log_tails(&self.lab)
    }
}

fn log_tails(lab: &Lab) -> String {
    let tail = |(node, part)| {
        let log = container_log(lab, node, &format!("seine-{part}"));
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_TAIL)..].join("\n");
        format!("\nseine-{part} on {node}:\n{tail}\n")
    };
    let parts = match lab.options().datapath {
        Datapath::Ebpf => &["agent", "controller"][..],
        Datapath::Ovs => &["agent", "ovs", "controller"],
    };
    let nodes = lab.nodes().into_iter();
    let parts = nodes.flat_map(|node| parts.iter().map(move |part| (node, part)));
    parts.map(tail).collect()
}

/// A name that no other object of this run has.
pub fn unique(stem: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("{stem}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Writes `overlay` over `base`: objects are merged, and anything else is replaced.
pub(crate) fn merge(base: &mut Value, overlay: Value) {
    match overlay {
        Value::Object(fields) if base.is_object() => {
            for (key, value) in fields {
                merge(&mut base[key], value);
            }
        }
        overlay => *base = overlay,
    }
}
