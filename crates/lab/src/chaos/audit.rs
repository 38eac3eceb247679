//! The checks that come once the faults have stopped.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::census::items;
use super::disk::{self, StateDisks};
use super::kernel::{self, Snapshot};
use super::record::{Count, Record};
use super::{Check, Run, watches};
use crate::component::Component;
use crate::error::Context;
use crate::plan::API_PORT;
use crate::usage::{MIB, Process};
use crate::wait::PATIENCE;
use crate::{Datapath, Error, Host, Lab, Node, Result, api, files, wait_for};

/// A change says nothing while it is on its way to an agent, whose watch may pause for 3 s after a failure.
const STILLNESS: Duration = Duration::from_secs(4);
/// How long a kernel may go on differing.
const GRACE: Duration = Duration::from_secs(20);
/// What a program that has lived through the run may have beyond a fresh one.
const SPARE_DESCRIPTORS: usize = 12;
/// A burst of status writes leaves one pool full, and one of token reviews another.
const SPARE_API_CONNECTIONS: usize = 2 * seine_kubernetes::IDLE_CONNECTIONS;
const SPARE_MEMORY: u64 = 16 << 20;
const DIFFERENCES_SHOWN: usize = 12;

type Snapshots = BTreeMap<Node, Snapshot>;

fn snapshots(lab: &Lab) -> Result<Snapshots> {
    let take = |node| {
        kernel::require_caught_up(lab, node)?;
        Ok((node, kernel::snapshot(lab, node)?))
    };
    lab.nodes().into_iter().map(take).collect()
}

/// As for a while after a reboot.
fn has_outdated_status(lab: &Lab, pod: &serde_json::Value) -> bool {
    let is_at_its_address = || {
        let addresses = lab.pod_namespace(pod).ok()??.addresses().ok()?;
        let named = pod["status"]["podIP"].as_str()?.parse().ok()?;
        Some(addresses.contains(&named))
    };
    pod["status"]["phase"] == "Running" && is_at_its_address() != Some(true)
}

/// Stops kube-controller-manager until it is dropped.
///
/// An EndpointSlice that it wrote late would make the fresh agents differ from the old.
struct Standstill(Pid);

impl Standstill {
    fn begin(lab: &Lab) -> Result<Self> {
        let pid = lab
            .machine(Host::ControlPlane)
            .pid_of("kube-controller-manager")?;
        kill(pid, Signal::SIGSTOP).could_not("stop kube-controller-manager")?;
        Ok(Self(pid))
    }
}

impl Drop for Standstill {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGCONT);
    }
}

/// Waits until no Pod is starting or ending, and no kernel changes.
fn still(lab: &Lab) -> Result<Snapshots> {
    let mut last = None;
    wait_for("the Nodes to come to rest", PATIENCE, || {
        let pods = api::get(lab, "/api/v1/pods")?;
        let is_moving = |pod: &&serde_json::Value| {
            let is_starting =
                pod["status"]["phase"] == "Pending" && pod["spec"]["nodeName"].is_string();
            is_starting || pod["metadata"]["deletionTimestamp"].is_string()
        };
        if let Some(pod) = items(&pods["items"]).find(is_moving) {
            return Err(Error::Failed(format!(
                "{} is starting or ending",
                pod["metadata"]["name"]
            )));
        }
        if let Some(pod) = items(&pods["items"]).find(|it| has_outdated_status(lab, it)) {
            let name = &pod["metadata"]["name"];
            return Err(Error::Failed(format!("{name} is not at its address yet")));
        }
        let now = snapshots(lab)?;
        last.take_if(|(_, before)| *before != now);
        match last.get_or_insert((Instant::now(), now)) {
            (since, snapshots) if since.elapsed() >= STILLNESS => Ok(snapshots.clone()),
            _ => Err(Error::Failed("they are changing".into())),
        }
    })
}

fn shown(differences: &[String]) -> Result<()> {
    let first = &differences[..differences.len().min(DIFFERENCES_SHOWN)];
    match differences.len() {
        0 => Ok(()),
        count => Err(Error::Failed(format!(
            "{count} differences:\n{}",
            first.join("\n")
        ))),
    }
}

struct Use {
    /// Without the next.
    descriptors: usize,
    api_connections: usize,
    memory: u64,
}

fn uses(lab: &Lab) -> Result<Vec<(Component, Node, Use)>> {
    let mut all = Vec::new();
    for node in lab.nodes() {
        for component in [Component::Agent, Component::Controller] {
            if let Ok(process) = component.pid(lab, node).map(Process) {
                let api_connections = process.connections_to(API_PORT)?;
                let used = Use {
                    descriptors: process.descriptors()?.len().saturating_sub(api_connections),
                    api_connections,
                    memory: process.private_bytes()?,
                };
                all.push((component, node, used));
            }
        }
    }
    Ok(all)
}

/// Leaves the Pods' links, and what says who has which address, port and alias: those are
/// choices, and no agent could make them again.
fn wipe(lab: &Lab, node: Node) -> Result<()> {
    let protocol = kernel::ROUTE_PROTOCOL;
    let list = |set| kernel::run_on(lab, node, &format!("nft list map inet seine {set}"));
    let aliases = lab.site.path("aliases.nft");
    files::write(&aliases, list("services_v4")? + &list("services_v6")?)?;
    let mut lines = vec![
        "nft delete table inet seine".to_owned(),
        format!("nft -f {}", aliases.display()),
        format!("ip -4 route flush proto {protocol}"),
        format!("ip -6 route flush proto {protocol}"),
    ];
    match lab.options.datapath {
        Datapath::Ebpf => {
            files::remove_tree(&lab.node_root(node)?.join(kernel::BPFFS).join("seine"))?
        }
        Datapath::Ovs => lines.extend(
            ["del-flows", "del-groups"].map(|it| format!("ovs-ofctl -O OpenFlow15 {it} br-int")),
        ),
    }
    (lines.iter()).try_for_each(|line| kernel::run_on(lab, node, line).map(drop))?;
    for file in ["policy.view", "egress.json"] {
        // A fault may have taken it.
        let _ = std::fs::remove_file(disk::underneath(lab, node).join(file));
    }
    Ok(())
}

/// Empties each Node's kernel, and starts new agents and controllers to fill it.
pub fn compare_with_fresh(run: &Run<'_>, disks: StateDisks<'_>) -> Result<()> {
    let (lab, record) = (run.lab, run.record);
    let _standstill = Standstill::begin(lab)?;
    wait_for("every watch to catch up", PATIENCE, || {
        watches::require_current(lab)
    })?;
    let (aged, aged_uses) = (still(lab)?, uses(lab)?);
    record.note("comparing each Node with what a fresh agent builds");
    for controller in lab.controllers()? {
        let _ = kill(controller.pid, Signal::SIGKILL);
    }
    disk::between_agents(lab, |node| {
        disks.unmount(node).and_then(|()| wipe(lab, node))
    })?;
    let equal = wait_for("the same state", GRACE, || {
        let fresh = snapshots(lab)?;
        let of_node = |(node, aged)| {
            let all = kernel::differences(&fresh[node], aged).into_iter();
            all.map(move |it| format!("{node} had {it}"))
        };
        shown(&Vec::from_iter(aged.iter().flat_map(of_node)))
    });
    let entries = aged.values().flat_map(BTreeMap::values).flatten();
    record.count(Count::EntriesCompared, entries.count() as u64);
    if let Err(error) = equal {
        record.fail(Check::State, error);
    }

    let fresh = uses(lab)?;
    for (component, node, aged) in aged_uses {
        // Either controller may lead now.
        let alike = || {
            fresh.iter().filter(|it| {
                it.0 == component && (it.1 == node || component == Component::Controller)
            })
        };
        let descriptors = alike().map(|it| it.2.descriptors).max().unwrap_or_default();
        let api_connections = alike()
            .map(|it| it.2.api_connections)
            .max()
            .unwrap_or_default();
        let memory = alike().map(|it| it.2.memory).max().unwrap_or_default();
        let figures = format!(
            "the {component} on {node} had {} connections to the API server, {} other descriptors and {:.1} MiB, \
             and a fresh one has {api_connections}, {descriptors} and {:.1}",
            aged.api_connections,
            aged.descriptors,
            aged.memory as f64 / MIB,
            memory as f64 / MIB,
        );
        match aged.descriptors > descriptors + SPARE_DESCRIPTORS
            || aged.api_connections > api_connections + SPARE_API_CONNECTIONS
            || aged.memory > memory + SPARE_MEMORY
        {
            true => record.fail(Check::Leak, figures),
            false => record.note(figures),
        }
    }
    Ok(())
}

/// The Nodes before the run's objects exist.
pub struct Baseline(Snapshots);

impl Baseline {
    pub fn take(lab: &Lab) -> Result<Self> {
        still(lab).map(Self)
    }

    /// It compares only sizes, since a reboot gives other Pods of the lab new links.
    pub fn require_again(&self, lab: &Lab, namespace: &str, record: &Record<'_>) {
        record.note("deleting the run's objects, which must leave nothing");
        let emptied = wait_for(
            "the run's Pods and Services to be deleted",
            PATIENCE,
            || {
                ["pods", "services"].into_iter().try_for_each(|kind| {
                    let left = api::list(lab, &format!("/api/v1/namespaces/{namespace}/{kind}"))?;
                    match left.len() {
                        0 => Ok(()),
                        count => Err(Error::Failed(format!("{count} {kind} are left"))),
                    }
                })
            },
        );
        let gone = emptied.and_then(|()| still(lab)).and_then(|_| {
            wait_for("the Nodes to be as they were", GRACE, || {
                let mut extra = Vec::new();
                for (node, mut now) in snapshots(lab)? {
                    let before = &self.0[&node];
                    now.retain(|part, lines| lines.len() > before.get(part).map_or(0, Vec::len));
                    let all = kernel::differences(before, &now).into_iter();
                    extra.extend(
                        all.filter(|it| it.starts_with('+'))
                            .map(|it| format!("{node} has {it}")),
                    );
                }
                shown(&extra)
            })
        });
        if let Err(error) = gone {
            record.fail(Check::Leak, error);
        }
    }
}
