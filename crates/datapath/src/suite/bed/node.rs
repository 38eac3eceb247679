//! A Node: its namespace, its Pods, and the part of an agent that turns rows into writes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use seine_model::policy::{PolicyRows, Selection, Subject};
use seine_model::{
    DesiredState, DualStack, Family, Kind, NodeNetwork, Outcome, PodLink, Reconciler, RowKey,
    Sandbox, Update, WriteError, Writer, Writers,
};

use super::namespace::Namespace;
use super::stack::Stack;
use super::wait::{comes_true, eventually};
use crate::suite::Difference;
use crate::suite::{Backend, Daemons};
use crate::{
    Condition, Connection, ConnectionLimits, Counters, Datapath, DropReason, Event, Events, Judged,
};

pub struct Node {
    pub network: NodeNetwork,
    /// The one that its daemons belong to.
    pub backend: Backend,
    // These three end in this order.
    agent: Mutex<Option<Agent>>,
    /// They run until this is dropped.
    _daemons: Mutex<Daemons>,
    stack: Stack,
    pods_made: AtomicU8,
    drops_seen: Mutex<BTreeMap<DropReason, u64>>,
}

struct Agent {
    host: Box<dyn Writer + Send>,
    datapath: Box<dyn Datapath>,
    reconciler: Reconciler,
}

pub struct Pod {
    stack: Stack,
    pub link: PodLink,
}

impl Deref for Node {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}

impl Deref for Pod {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}

impl Node {
    pub(super) fn new(stack: Stack, network: NodeNetwork, backend: Backend) -> Self {
        Self {
            _daemons: Mutex::new(stack.run(backend.start_daemons)),
            stack,
            network,
            backend,
            agent: Mutex::default(),
            pods_made: AtomicU8::default(),
            drops_seen: Mutex::default(),
        }
    }

    pub fn gateway(&self, family: Family) -> IpAddr {
        self.network.pod_cidrs.get(family).unwrap().gateway()
    }

    /// Starts an agent that wants `state`, and has no kind in sync yet.
    pub fn open(
        &self,
        backend: Backend,
        limits: ConnectionLimits,
        state: &DesiredState,
    ) -> Result<(), WriteError> {
        let mut agent = self.run(|| -> Result<_, WriteError> {
            Ok(Agent {
                host: (backend.open_host)()?,
                datapath: (backend.open_datapath)(limits)?,
                reconciler: Reconciler::default(),
            })
        })?;
        rows(state.clone()).for_each(|update| agent.reconciler.update(update));
        *self.agent.lock().unwrap() = Some(agent);
        Ok(())
    }

    /// Declares these kinds in sync, and returns the rows that needed a write.
    #[track_caller]
    pub fn sync(&self, kinds: &[Kind]) -> Vec<RowKey> {
        written(self.try_sync(kinds))
    }

    pub fn try_sync(&self, kinds: &[Kind]) -> Vec<Outcome> {
        self.reconcile(|reconciler| {
            for &kind in kinds {
                reconciler.mark_in_sync(kind);
                reconciler.resync(kind);
            }
        })
    }

    pub fn wanted(&self) -> DesiredState {
        self.with_agent(|agent| agent.reconciler.state().clone())
    }

    /// Ends the agent, and returns what it wanted.
    pub fn stop(&self) -> DesiredState {
        let agent = self.agent.lock().unwrap().take().unwrap();
        self.run(move || agent.reconciler.state().clone())
    }

    #[track_caller]
    pub fn restart(&self, backend: Backend, limits: ConnectionLimits) {
        self.open(backend, limits, &self.stop()).unwrap();
        self.sync(&Kind::ALL);
    }

    #[track_caller]
    pub fn apply(&self, updates: impl IntoIterator<Item = Update>) {
        written(self.try_apply(updates));
    }

    /// Writes the rows, even those that are unchanged.
    pub fn try_apply(&self, updates: impl IntoIterator<Item = Update>) -> Vec<Outcome> {
        let updates = Vec::from_iter(updates);
        self.reconcile(|reconciler| {
            for update in updates {
                reconciler.rewrite(update.key());
                reconciler.update(update);
            }
        })
    }

    /// Writes rows of a kind that is not in sync.
    #[track_caller]
    pub fn apply_piecemeal(&self, kind: Kind, updates: impl IntoIterator<Item = Update>) {
        self.with_agent(|agent| agent.reconciler.write_piecemeal(kind));
        let updates = Vec::from_iter(updates);
        let keys = Vec::from_iter(updates.iter().map(Update::key));
        assert_eq!(written(self.try_apply(updates)), keys);
    }

    fn reconcile(&self, change: impl FnOnce(&mut Reconciler) + Send) -> Vec<Outcome> {
        self.with_agent(|agent| {
            change(&mut agent.reconciler);
            let mut writers = Writers {
                host: &mut *agent.host,
                datapath: &mut *agent.datapath,
            };
            // The clock stands still, so a row that fails is not retried here.
            let now = Instant::now();
            let mut outcomes = Vec::new();
            while agent.reconciler.next_due(now).is_some_and(|due| due <= now) {
                outcomes.extend(agent.reconciler.pass(&mut writers, now));
            }
            outcomes
        })
    }

    fn with_agent<T: Send>(&self, work: impl FnOnce(&mut Agent) -> T + Send) -> T {
        self.run(|| work(self.agent.lock().unwrap().as_mut().expect("no agent runs")))
    }

    pub fn pod(&self) -> Pod {
        let index = self.pods_made.load(Ordering::Relaxed).into();
        let cidrs = self.network.pod_cidrs.iter();
        self.pod_at(cidrs.map(|cidr| cidr.pod_address(index)).collect())
    }

    pub fn pod_at(&self, addresses: DualStack<IpAddr>) -> Pod {
        let link = PodLink::new([0, 0, 0, 0, self.pods_made.fetch_add(1, Ordering::Relaxed)]);
        let stack = Stack::new(Namespace::new(), addresses);
        let sandbox = Some(Sandbox {
            netns: stack.path().into(),
            interface: "eth0".parse().unwrap(),
        });
        let row = seine_model::Pod {
            addresses,
            sandbox,
            host_ports: Vec::new(),
        };
        let open = Subject::Selected(Selection::default());
        self.apply([
            Update::Subject(link, Some(open)),
            Update::Pod(link, Some(row)),
        ]);
        Pod { stack, link }
    }

    pub fn remove(&self, pod: &Pod) {
        self.apply([Update::Pod(pod.link, None), Update::Subject(pod.link, None)]);
    }

    pub fn expire(&self) {
        self.with_agent(|agent| agent.datapath.expire()).unwrap();
    }

    pub fn condition(&self) -> Condition {
        self.with_agent(|agent| agent.datapath.condition())
    }

    pub fn counters(&self) -> Counters {
        self.with_agent(|agent| agent.datapath.counters()).unwrap()
    }

    pub fn events(&self) -> Box<dyn Events> {
        self.with_agent(|agent| agent.datapath.events()).unwrap()
    }

    pub fn watch(&self, on: bool) {
        self.with_agent(|agent| agent.datapath.watch(on)).unwrap();
    }

    pub fn connections(&self) -> Vec<Connection> {
        self.with_agent(|agent| agent.datapath.connections())
            .unwrap()
    }

    /// Since the Node started.
    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.counters().drops.get(&reason).copied().unwrap_or(0)
    }

    /// Those that no assertion has accounted for. Every Pod's kernel sends some multicast when it
    /// likes, so that is left out.
    pub fn new_drops(&self) -> BTreeMap<DropReason, u64> {
        let mut drops = self.counters().drops;
        let seen = self.drops_seen.lock().unwrap();
        drops.retain(|reason, count| {
            *count -= seen.get(reason).unwrap_or(&0);
            *count > 0 && self.accounts_for(*reason)
        });
        drops
    }

    pub fn forget_drops(&self) {
        *self.drops_seen.lock().unwrap() = self.counters().drops;
    }

    fn accounts_for(&self, reason: DropReason) -> bool {
        match reason {
            DropReason::NotUnicast => false,
            DropReason::OrphanFragment => !self.backend.has(Difference::Reassembles),
            _ => true,
        }
    }

    /// Waits until exactly these were dropped since the last call.
    #[track_caller]
    pub fn assert_drops(&self, expected: &[(DropReason, u64)]) {
        let mut expected = BTreeMap::from_iter(expected.iter().copied());
        expected.retain(|reason, _| self.accounts_for(*reason));
        let mut found = BTreeMap::new();
        comes_true(|| {
            found = self.new_drops();
            found.values().sum::<u64>() >= expected.values().sum()
        });
        assert_eq!(found, expected);
        let mut seen = self.drops_seen.lock().unwrap();
        for (reason, count) in found {
            *seen.entry(reason).or_default() += count;
        }
    }
}

/// Waits for at least one.
#[track_caller]
pub fn next_events(events: &mut dyn Events) -> Vec<Judged> {
    let mut found = Vec::new();
    eventually("an event is there", || {
        found = events.receive(Duration::from_millis(100)).unwrap();
        !found.is_empty()
    });
    let logged = |event| match event {
        Event::Logged(it) => it,
        Event::Seen(it) => panic!("nobody watches, but {it:?} was seen"),
    };
    found.into_iter().map(logged).collect()
}

/// The updates that build `state`.
pub fn rows(state: DesiredState) -> impl Iterator<Item = Update> {
    let node = state.node.into_iter().map(|row| Update::Node(row.into()));
    let peers = state.peers.into_iter();
    let (egress_ips, exemptions) = (state.egress_ips.into_iter(), state.exemptions.into_iter());
    let (pods, services) = (state.pods.into_iter(), state.services.into_iter());
    let node_port_addresses = state.node_port_addresses.into_iter();
    node.chain(peers.map(|(key, row)| Update::Peer(key, Some(row))))
        .chain(egress_ips.map(|(key, row)| Update::EgressIp(key, Some(row))))
        .chain(exemptions.map(|net| Update::Exemption(net, true)))
        .chain(policy_rows(state.policy))
        .chain(pods.map(|(key, row)| Update::Pod(key, Some(row))))
        .chain(node_port_addresses.map(|address| Update::NodePortAddress(address, true)))
        .chain(services.map(|(key, row)| Update::Service(key, Some(row))))
}

fn policy_rows(rows: PolicyRows) -> impl Iterator<Item = Update> {
    let (members, policies) = (rows.members.into_iter(), rows.policies.into_iter());
    let subjects = rows.subjects.into_iter();
    members
        .map(|(key, row)| Update::Member(key, Some(row)))
        .chain(policies.map(|(key, row)| Update::Policy(key, Some(row))))
        .chain(subjects.map(|(key, row)| Update::Subject(key, Some(row))))
}

#[track_caller]
fn written(outcomes: Vec<Outcome>) -> Vec<RowKey> {
    let mut rows = Vec::new();
    for outcome in outcomes {
        match outcome {
            Outcome::Written(row) => rows.push(row),
            failure => panic!("{failure:?}"),
        }
    }
    rows
}
