//! How the agent is, and what is wrong with it.

use std::time::Duration;

use seine_api::config::{AgentConfig, DatapathConfig};
use seine_api::query::{AgentStatus, Gossip, Problem, Reason, TableUse};
use seine_membership::MemberState;
use seine_model::{Kind, Reconciler};
use tokio::time::timeout;

use super::Inspector;
use crate::datapath;

/// Far more than a pass takes.
const PATIENCE: Duration = Duration::from_secs(10);
const ALMOST_FULL_PERCENT: u64 = 90;

fn problem(reason: Reason, message: impl Into<String>) -> Problem {
    let message = message.into();
    Problem { reason, message }
}

fn not_ready(waits: &[String]) -> Option<Problem> {
    let message = || format!("it waits for {}", waits.join("; "));
    (!waits.is_empty()).then(|| problem(Reason::AgentNotReady, message()))
}

fn bare(config: &AgentConfig) -> AgentStatus {
    AgentStatus {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        datapath: match config.datapath {
            DatapathConfig::Ebpf(_) => "ebpf",
            DatapathConfig::Ovs(_) => "ovs",
        }
        .to_owned(),
        ..AgentStatus::default()
    }
}

/// Of an agent that has yet to open its datapath.
pub fn starting(config: &AgentConfig) -> AgentStatus {
    AgentStatus {
        problems: Vec::from_iter(not_ready(&[datapath::AWAITED.into()])),
        ..bare(config)
    }
}

fn failed_writes(reconciler: &Reconciler) -> Vec<Problem> {
    let describe = |kind: Kind| match reconciler.failures(kind)? {
        Err(error) => Some(format!(
            "cannot compare {} rows with the kernel: {error}",
            kind.name()
        )),
        Ok(rows) => {
            let (row, error) = rows.first_key_value()?;
            Some(match rows.len() - 1 {
                0 => format!("cannot write {row}: {error}"),
                more => format!("cannot write {row} and {more} more: {error}"),
            })
        }
    };
    let failures = Kind::ALL.into_iter().filter_map(describe);
    Vec::from_iter(failures.map(|it| problem(Reason::KernelWriteFailed, it)))
}

impl Inspector<'_> {
    pub async fn status(&self) -> AgentStatus {
        let tables = self.tables().await;
        self.status_with(tables).await
    }

    /// None while the datapath cannot be read. It takes as long as there are rules.
    pub(super) async fn tables(&self) -> Vec<TableUse> {
        let counters = timeout(PATIENCE / 2, self.rows.counters()).await;
        let counters = counters.ok().and_then(Result::ok).unwrap_or_default();
        let tables = counters.tables.iter().map(|(table, used)| TableUse {
            name: table.name().to_owned(),
            entries: used.entries,
            capacity: used.capacity,
        });
        tables.collect()
    }

    pub(super) async fn status_with(&self, tables: Vec<TableUse>) -> AgentStatus {
        let failures = timeout(PATIENCE, self.rows.inspect(|it, _| failed_writes(it))).await;
        let (policy, waits) = (self.policy.figures(), self.readiness.waiting_for());
        let mut problems = Vec::from_iter(not_ready(&waits));
        if !policy.connected {
            let message = format!("changes of policy do not arrive: {}", self.policy.outage());
            problems.push(problem(Reason::ControllerUnreachable, message));
        }
        if self.rows.outage().is_some() {
            let message =
                "Open vSwitch is away or waits for its flows: see this Node's seine-ovs Pod";
            problems.push(problem(Reason::DatapathDown, message));
        }
        problems.extend(failures.ok().and_then(Result::ok).unwrap_or_else(|| {
            let message = format!("a write to the kernel has taken over {PATIENCE:?}");
            vec![problem(Reason::KernelWriteFailed, message)]
        }));
        let status = bare(&self.options.config);
        for table in tables
            .iter()
            .filter(|it| it.percent() >= ALMOST_FULL_PERCENT)
        {
            let TableUse {
                name,
                entries,
                capacity,
            } = table;
            let message = format!(
                "the table of {name} has {entries} of {capacity} entries: raise its size under `{}` in the Helm values",
                status.datapath
            );
            problems.push(problem(Reason::TableAlmostFull, message));
        }
        let gossip = self.gossip(&mut problems);
        self.port_problems(&mut problems);
        AgentStatus {
            ready: waits.is_empty(),
            datapath_up: self.rows.outage().is_none(),
            controller_connected: policy.connected,
            pods: policy.pods,
            policies: policy.policies,
            gossip,
            tables,
            problems,
            ..status
        }
    }

    fn gossip(&self, problems: &mut Vec<Problem>) -> Option<Gossip> {
        const NAMED: usize = 5;
        let view = self.egress.view()?;
        for (address, standing) in &view.addresses {
            let trouble = standing
                .trouble()
                .map(|it| format!("Egress IP {address}: {it}"));
            problems.extend(trouble.map(|it| problem(Reason::EgressAddressFailed, it)));
        }
        let unheard = view
            .members
            .iter()
            .filter(|(_, it)| **it != MemberState::Alive);
        let unheard = Vec::from_iter(unheard.map(|(name, _)| name.as_str()));
        if !unheard.is_empty() {
            let port = self.options.config.egress.as_ref()?.cluster_port;
            let names = unheard[..unheard.len().min(NAMED)].join(", ");
            let more = if unheard.len() > NAMED {
                " and others"
            } else {
                ""
            };
            let message = format!(
                "no gossip comes from {names}{more}: are their agents up, and UDP port {port} open?"
            );
            problems.push(problem(Reason::GossipMemberUnreachable, message));
        }
        Some(Gossip {
            alive: view.members.len() - unheard.len(),
            known: view.members.len(),
        })
    }

    fn port_problems(&self, problems: &mut Vec<Problem>) {
        let lacking = self.local_ports.as_ref().map(|it| it.borrow().lacking);
        if let Some(lacking @ 1..) = lacking {
            let message =
                format!("{lacking} ports of Pods have no port of the Node: see those Pods' Events");
            problems.push(problem(Reason::NodePortLocalPortsLacking, message));
        }
        let blocked = self.health_ports.as_ref().map(|it| it.borrow().blocked);
        if let Some(blocked @ 1..) = blocked {
            let message = format!(
                "another program holds {blocked} ports for health checks: if it is kube-proxy, remove it or set antreaProxy.disableServiceHealthCheckServer"
            );
            problems.push(problem(Reason::HealthPortBlocked, message));
        }
    }
}
