//! Keeps this Node's AntreaAgentInfo current, and publishes an Event for each lasting problem.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Node, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ListParams, ObjectMeta};
use kube::{Api, Client};
use seine_api::config::DatapathConfig;
use seine_api::crd::{AgentInfo, Heartbeat, InfoReference, NetworkInfo, PolicyCounts};
use seine_api::query::{AgentStatus, Problem, Reason};
use seine_kubernetes::{Beacon, Warning};
use tokio::time::{sleep, timeout};

use super::Inspector;
use crate::Options;
use crate::policy::GroupUse;

const GLANCE: Duration = Duration::from_secs(5);
const TABLE_GLANCE: Duration = Duration::from_mins(1);
/// Restarts and rollouts cause problems that pass sooner.
const LASTING: Duration = Duration::from_secs(20);
/// An Event is kept for an hour.
const REPEAT: Duration = Duration::from_mins(30);
const REQUEST_LIMIT: Duration = Duration::from_secs(10);

/// Every Node may have these at once, and one failure must not make thousands of Events. An Egress
/// gets its own.
fn is_shared(problem: &Problem) -> bool {
    matches!(
        problem.reason,
        Reason::GossipMemberUnreachable | Reason::EgressAddressFailed
    )
}

/// Decides which problems are worth an Event. No I/O.
#[derive(Default)]
struct Reporter {
    since: BTreeMap<Reason, Instant>,
    told: BTreeMap<Reason, Instant>,
}

impl Reporter {
    fn due<'a>(&mut self, problems: &'a [Problem], now: Instant) -> Option<&'a Problem> {
        (self.since).retain(|reason, _| problems.iter().any(|it| it.reason == *reason));
        self.told.retain(|_, at| now < *at + REPEAT);
        let mut due = None;
        for problem in problems.iter().filter(|it| !is_shared(it)) {
            let since = *self.since.entry(problem.reason).or_insert(now);
            let is_due = now >= since + LASTING && !self.told.contains_key(&problem.reason);
            due = due.or(is_due.then_some(problem));
        }
        due
    }
}

/// For as long as the agent waits for its datapath.
pub async fn report_starting(options: &Options, client: Client) -> Infallible {
    let mut publisher = Publisher::new(options, client);
    let status = super::starting(&options.config);
    sleep(LASTING).await;
    loop {
        publisher.publish(&status, publisher.info(&status)).await;
        sleep(GLANCE).await;
    }
}

impl Inspector<'_> {
    pub async fn report(&self, client: Client) -> Infallible {
        let mut publisher = Publisher::new(self.options, client);
        let (mut tables, mut tables_due) = (Vec::new(), Instant::now());
        // A Node's start is busy enough, and says nothing that will last.
        let _ = timeout(LASTING, self.readiness.caught_up()).await;
        loop {
            if Instant::now() >= tables_due {
                (tables, tables_due) = (self.tables().await, Instant::now() + TABLE_GLANCE);
            }
            let status = self.status_with(tables.clone()).await;
            let info = self.completed(publisher.info(&status));
            publisher.publish(&status, info).await;
            sleep(GLANCE).await;
        }
    }

    fn completed(&self, mut info: AgentInfo) -> AgentInfo {
        let counts = &mut info.network_policy_controller_info;
        counts.address_group_num = self.policy.group_count(GroupUse::Peer);
        counts.applied_to_group_num = self.policy.group_count(GroupUse::AppliedTo);
        if let Some(node) = &*self.rows.installed_node().borrow() {
            let addresses = node.transport.addresses.iter();
            info.node_subnets = node.pod_cidrs.iter().map(|it| it.to_string()).collect();
            info.network_info = NetworkInfo {
                transport_interface: node.transport.interface.to_string(),
                transport_interface_mtu: node.transport.mtu.get(),
                pod_mtu: node.mtu.get(),
                transport_interface_ips: addresses.map(|it| it.to_string()).collect(),
            };
        }
        info
    }
}

struct Publisher<'a> {
    options: &'a Options,
    client: Client,
    beacon: Beacon<AgentInfo>,
    reporter: Reporter,
}

impl<'a> Publisher<'a> {
    fn new(options: &'a Options, client: Client) -> Self {
        Self {
            options,
            beacon: Beacon::new(client.clone(), AgentInfo::resource()),
            client,
            reporter: Reporter::default(),
        }
    }

    async fn publish(&mut self, status: &AgentStatus, info: AgentInfo) {
        if self.beacon.is_due(&info) {
            let mut dated = info.clone();
            Heartbeat::date(&mut dated.agent_conditions);
            let metadata = Self::metadata(&self.options.node_name, &self.client);
            self.beacon.write(info, metadata, &dated).await;
        }
        if let Some(problem) = self.reporter.due(&status.problems, Instant::now()) {
            let published = self.warning(problem).publish(self.client.clone());
            match timeout(REQUEST_LIMIT, published).await {
                Ok(Ok(())) => _ = self.reporter.told.insert(problem.reason, Instant::now()),
                failure => tracing::debug!(?failure, "cannot publish an Event; will retry"),
            }
        }
    }

    /// The Node owns the object, which therefore goes with it.
    async fn metadata(name: &str, client: &Client) -> kube::Result<ObjectMeta> {
        let own = ListParams::default().fields(&format!("metadata.name={name}"));
        let nodes = Api::<Node>::all(client.clone());
        let found = nodes.list_metadata(&own.match_any()).await?.items.pop();
        let Some(uid) = found.and_then(|node| node.metadata.uid) else {
            return Err(kube::Error::Service("this Node has no object".into()));
        };
        let owner = OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Node".to_owned(),
            name: name.to_owned(),
            uid,
            ..OwnerReference::default()
        };
        Ok(ObjectMeta {
            name: Some(name.to_owned()),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        })
    }

    fn warning(&self, problem: &Problem) -> Warning {
        let node = &self.options.node_name;
        Warning {
            about: ObjectReference {
                api_version: Some("v1".to_owned()),
                kind: Some("Node".to_owned()),
                name: Some(node.clone()),
                // As the kubelet's Events have it, which `kubectl describe node` looks for.
                uid: Some(node.clone()),
                ..ObjectReference::default()
            },
            reason: format!("{:?}", problem.reason),
            message: problem.message.clone(),
            component: "seine-agent",
            host: Some(node.clone()),
        }
    }

    fn info(&self, status: &AgentStatus) -> AgentInfo {
        let (options, config) = (self.options, &self.options.config);
        let mut healthy = Heartbeat::new("AgentHealthy", true);
        let is_grave = |problem: &&Problem| {
            use Reason::{AgentNotReady, DatapathDown, KernelWriteFailed};
            matches!(
                problem.reason,
                AgentNotReady | DatapathDown | KernelWriteFailed
            )
        };
        if let Some(problem) = status.problems.iter().find(is_grave) {
            healthy = Heartbeat {
                reason: format!("{:?}", problem.reason),
                message: problem.message.clone(),
                ..Heartbeat::new("AgentHealthy", false)
            };
        }
        let connected = Heartbeat::new("ControllerConnectionUp", status.controller_connected);
        let mut info = AgentInfo {
            version: status.version.clone(),
            node_ref: InfoReference::new("Node", "", &options.node_name),
            local_pod_num: status.pods,
            network_policy_controller_info: PolicyCounts {
                network_policy_num: status.policies,
                ..PolicyCounts::default()
            },
            agent_conditions: vec![healthy, connected],
            api_port: config.api_port,
            ..AgentInfo::default()
        };
        if let Some(pod) = &options.pod_name {
            info.pod_ref = InfoReference::new("Pod", &options.namespace, pod);
        }
        if let Some(range) = config.node_port_local {
            info.node_port_local_port_range = format!("{}-{}", range.first(), range.last());
        }
        if let DatapathConfig::Ovs(ovs) = &config.datapath {
            info.ovs_info.bridge_name = ovs.bridge.to_string();
            (info.agent_conditions)
                .push(Heartbeat::new("OpenflowConnectionUp", status.datapath_up));
        }
        info
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_problem_is_told_and_then_seldom() {
        let problem = |reason| Problem {
            reason,
            message: String::new(),
        };
        let problems = [Reason::GossipMemberUnreachable, Reason::DatapathDown].map(problem);
        let (mut reporter, start) = (Reporter::default(), Instant::now());
        assert_eq!(reporter.due(&problems, start), None);
        assert_eq!(reporter.due(&[], start + LASTING / 2), None);
        assert_eq!(reporter.due(&problems, start + LASTING), None);
        let now = start + 2 * LASTING;
        assert_eq!(reporter.due(&problems, now), Some(&problems[1]));
        reporter.told.insert(Reason::DatapathDown, now);
        assert_eq!(reporter.due(&problems, now + REPEAT / 2), None);
        assert_eq!(reporter.due(&problems, now + REPEAT), Some(&problems[1]));
    }
}
