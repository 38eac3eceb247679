//! Nodes, each with an agent that drives membership and a kernel that holds addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use seine_membership::{
    Action, Config, Key, Local, MAX_DATAGRAM, MemberState, Membership, NoOwner, Node, Plan, Pool,
    Row, SavedKeys,
};
use seine_model::MacAddr;

use crate::network::{Network, OUTSIDE};

pub const SECOND: Duration = Duration::from_secs(1);
const FIRST_NODE: u32 = Ipv4Addr::new(198, 18, 0, 0).to_bits();

enum Input {
    Datagram(Vec<u8>),
    Answer(IpAddr, usize),
    Plan(Plan),
    Keys(Vec<Key>),
    Timer,
}

#[derive(Clone, Copy)]
pub struct Lease {
    pub until: Option<Instant>,
    /// When the kernel gets round to removing it.
    removal: Option<Instant>,
}

struct Agent {
    membership: Membership,
    timer: Option<Instant>,
    paused_until: Instant,
    inbox: Vec<Input>,
    /// Rows on their way to the kernel. `None` is a release.
    writes: BTreeMap<IpAddr, Option<Option<Instant>>>,
    write_at: Option<Instant>,
}

#[derive(Default)]
struct Host {
    is_off: bool,
    agent: Option<Agent>,
    saved: SavedKeys,
}

pub struct World {
    pub now: Instant,
    pub seed: u64,
    pub random: fastrand::Rng,
    pub network: Network,
    /// These two take effect with [`World::publish`].
    pub nodes: Vec<Node>,
    pub pool: Pool,
    /// What starting agents read.
    pub keys: Vec<Key>,
    pub subnet: &'static str,
    /// Where the router sends each address.
    pub learnt: BTreeMap<IpAddr, usize>,
    pub sent: Vec<u64>,
    pub probes: u64,
    /// Times that a kernel got an address, and those of them when another had it too.
    pub takes: u64,
    pub overlaps: u64,
    plan: Plan,
    hosts: Vec<Host>,
    leases: BTreeMap<IpAddr, BTreeMap<usize, Lease>>,
    /// The Nodes that have ever probed for an address. No others would act on its announcement.
    listeners: BTreeMap<IpAddr, BTreeSet<usize>>,
    events: BTreeMap<(Instant, u64), (usize, Input)>,
    scheduled: u64,
}

pub fn name(node: usize) -> String {
    format!("node{node:04}")
}

pub fn key(letter: &str) -> Vec<Key> {
    Key::parse_list((letter.repeat(42) + "A=").as_bytes()).unwrap()
}

fn owner(agent: &Membership, address: IpAddr) -> Option<Result<&str, NoOwner>> {
    agent.ownership(address).map(|it| it.owner)
}

pub fn mac(node: usize) -> MacAddr {
    MacAddr([2, 0, 0, 0, (node >> 8) as u8, node as u8])
}

impl World {
    /// One pool on all Nodes, with addresses of both families. No agent runs yet.
    pub fn new(nodes: usize, addresses: usize, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let node = |index: usize| {
            let v4 = Ipv4Addr::from_bits(FIRST_NODE + index as u32);
            Node {
                addresses: [v4.into(), IpAddr::V6(v4.to_ipv6_mapped())]
                    .into_iter()
                    .collect(),
                cordoned: false,
                capacity: 255,
            }
        };
        let first = FIRST_NODE + 0x1_0000 + random.u32(..0x8000);
        let address = |index: usize| {
            let bits = first + index as u32;
            let address = match index % 2 {
                0 => IpAddr::V4(Ipv4Addr::from_bits(bits)),
                _ => IpAddr::V6(Ipv6Addr::from_bits((0xfd << 120) | u128::from(bits))),
            };
            (address, index as i64)
        };
        Self {
            now: Instant::now(),
            seed,
            network: Network::default(),
            nodes: (0..nodes).map(node).collect(),
            pool: Pool {
                nodes: (0..nodes).map(name).collect(),
                addresses: (0..addresses).map(address).collect(),
            },
            random,
            keys: key("a"),
            subnet: "198.18.0.0/16",
            learnt: BTreeMap::new(),
            sent: vec![0; nodes],
            probes: 0,
            takes: 0,
            overlaps: 0,
            plan: Plan::default(),
            hosts: (0..nodes).map(|_| Host::default()).collect(),
            leases: BTreeMap::new(),
            listeners: BTreeMap::new(),
            events: BTreeMap::new(),
            scheduled: 0,
        }
    }

    /// Starts all agents within a second.
    pub fn boot(&mut self) {
        self.publish();
        for node in 0..self.nodes.len() {
            self.start(node);
            self.run(SECOND / self.nodes.len() as u32);
        }
    }

    /// Boots, settles, and counts takes from then on.
    pub fn ready(mut self) -> Self {
        self.boot();
        self.settle();
        self.run(4 * SECOND);
        assert_eq!(self.overlaps, 0, "seed {}", self.seed);
        self.takes = 0;
        self
    }

    pub fn between(&mut self, millis: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.random.u64(millis))
    }

    /// Agents learn of the plan within half a second, in any order.
    pub fn publish(&mut self) {
        let nodes = (0..).map(name).zip(self.nodes.clone());
        self.plan = Plan::new(nodes.collect(), vec![self.pool.clone()]);
        self.events
            .retain(|_, (_, input)| !matches!(input, Input::Plan(_)));
        for node in 0..self.nodes.len() {
            let delay = self.between(0..500);
            self.schedule(delay, node, Input::Plan(self.plan.clone()));
        }
    }

    pub fn give_keys(&mut self, node: usize, keys: Vec<Key>) {
        self.deliver(node, Input::Keys(keys));
    }

    pub fn forget_keys(&mut self, node: usize) {
        self.hosts[node].saved = SavedKeys::default();
    }

    /// Turns the Node on if it is off, and replaces any agent.
    pub fn start(&mut self, node: usize) {
        let held = self
            .leases
            .keys()
            .filter_map(|it| Some((*it, self.lease(*it, node)?.until)));
        let config = Config {
            name: name(node),
            port: 10351,
            held: held.collect(),
            seed: self.random.u64(..),
            keys: self.hosts[node].saved.clone(),
        };
        let mut membership = Membership::new(config, self.now);
        membership.set_subnets(vec![self.subnet.parse().unwrap()]);
        membership.set_keys(self.keys.clone(), self.now);
        self.hosts[node].is_off = false;
        self.hosts[node].agent = Some(Agent {
            membership,
            timer: None,
            paused_until: self.now,
            inbox: Vec::new(),
            writes: BTreeMap::new(),
            write_at: None,
        });
        self.deliver(node, Input::Plan(self.plan.clone()));
    }

    pub fn kill(&mut self, node: usize) {
        self.hosts[node].agent = None;
    }

    pub fn power_off(&mut self, node: usize) {
        self.kill(node);
        self.hosts[node].is_off = true;
        for leases in self.leases.values_mut() {
            leases.remove(&node);
        }
    }

    pub fn pause(&mut self, node: usize, time: Duration) {
        if let Some(agent) = &mut self.hosts[node].agent {
            agent.paused_until = self.now + time;
            self.schedule(time, node, Input::Timer);
        }
    }

    /// Puts an address on a host behind its agent's back, or takes it off.
    pub fn plant(&mut self, address: IpAddr, node: usize, present: bool) {
        self.write(node, address, present.then_some(None));
    }

    pub fn agent(&self, node: usize) -> Option<&Membership> {
        self.hosts[node].agent.as_ref().map(|it| &it.membership)
    }

    pub fn agents(&self) -> impl Iterator<Item = &Membership> {
        (0..self.nodes.len()).filter_map(|node| self.agent(node))
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.pool.addresses.keys().copied().collect()
    }

    pub fn lease(&self, address: IpAddr, node: usize) -> Option<Lease> {
        let lease = *self.leases.get(&address)?.get(&node)?;
        lease
            .removal
            .is_none_or(|at| self.now < at)
            .then_some(lease)
    }

    pub fn holders(&self, address: IpAddr) -> Vec<usize> {
        let nodes = self
            .leases
            .get(&address)
            .into_iter()
            .flat_map(|it| it.keys());
        nodes
            .copied()
            .filter(|it| self.lease(address, *it).is_some())
            .collect()
    }

    /// The Node that the router sends the address to, if that has it.
    pub fn server(&self, address: IpAddr) -> Option<usize> {
        let node = *self.learnt.get(&address)?;
        self.lease(address, node).map(|_| node)
    }

    pub fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(event) = self.events.first_entry().filter(|it| it.key().0 <= end) {
            self.now = event.key().0;
            let (node, input) = event.remove();
            self.deliver(node, input);
        }
        self.now = end;
    }

    /// Returns how long it took.
    #[track_caller]
    pub fn run_until(
        &mut self,
        step: Duration,
        check: impl Fn(&Self) -> Result<(), String>,
    ) -> Duration {
        let start = self.now;
        while let Err(problem) = check(self) {
            let (nodes, seed) = (self.nodes.len(), self.seed);
            assert!(
                self.now < start + 60 * SECOND,
                "{nodes} Nodes, seed {seed}: {problem}"
            );
            self.run(step);
        }
        self.now - start
    }

    #[track_caller]
    pub fn settle(&mut self) -> Duration {
        self.run_until(SECOND / 10, Self::is_settled)
    }

    /// All agents know who is alive and agree on each owner, which alone has the address, and which
    /// the router has learnt.
    pub fn is_settled(&self) -> Result<(), String> {
        let first = self.agents().next().ok_or("no agent runs")?;
        for address in self.addresses() {
            let (holders, server) = (self.holders(address), self.server(address));
            let owner = owner(first, address).and_then(Result::ok);
            let local = server.and_then(|it| Some(self.agent(it)?.ownership(address)?.local));
            if holders != Vec::from_iter(server)
                || server.map(name).as_deref() != owner
                || local != server.map(|_| Local::Held)
            {
                return Err(format!(
                    "{address} is {owner:?}'s, on {holders:?}, and served by {server:?} as {local:?}"
                ));
            }
        }
        for agent in self.agents() {
            for ((node, state), host) in agent.members().zip(&self.hosts) {
                if state != [MemberState::Alive, MemberState::Gone][usize::from(host.is_off)] {
                    return Err(format!("an agent takes {node} for {state:?}"));
                }
            }
        }
        for address in self.addresses() {
            let expected = owner(first, address);
            if expected.is_none() || self.agents().any(|it| owner(it, address) != expected) {
                return Err(format!("the agents disagree about {address}"));
            }
        }
        Ok(())
    }

    fn schedule(&mut self, delay: Duration, node: usize, input: Input) {
        self.scheduled += 1;
        self.events
            .insert((self.now + delay, self.scheduled), (node, input));
    }

    /// One turn of the driver's loop.
    fn deliver(&mut self, node: usize, input: Input) {
        let now = self.now;
        let Some(agent) = &mut self.hosts[node].agent else {
            return;
        };
        match input {
            Input::Timer if agent.timer.is_some_and(|at| now < at) && agent.inbox.is_empty() => {
                return;
            }
            Input::Timer => agent.timer = agent.timer.filter(|at| now < *at),
            input => agent.inbox.push(input),
        }
        if now < agent.paused_until {
            return;
        }
        let mut agent = self.hosts[node].agent.take().unwrap();
        for input in agent.inbox.drain(..) {
            match input {
                Input::Datagram(datagram) => agent.membership.receive(&datagram, now),
                Input::Answer(address, from) => agent.membership.answered(address, mac(from), now),
                Input::Plan(plan) => agent.membership.set_plan(plan),
                Input::Keys(keys) => agent.membership.set_keys(keys, now),
                Input::Timer => {}
            }
        }
        if agent.write_at.take_if(|at| *at <= now).is_some() {
            for (address, write) in mem::take(&mut agent.writes) {
                if let Some(row) = self.write(node, address, write) {
                    agent.membership.written(address, row, now);
                }
            }
        }
        for action in agent.membership.tick(now) {
            self.act(node, &mut agent, action);
        }
        if !agent.writes.is_empty() && agent.write_at.is_none() {
            agent.write_at = Some(now + self.between(5..50));
        }
        let due = agent
            .membership
            .due()
            .into_iter()
            .chain(agent.write_at)
            .min();
        if let Some(due) = due.filter(|due| agent.timer.is_none_or(|at| *due < at)) {
            assert!(due > now, "seed {}: the driver would spin", self.seed);
            agent.timer = Some(due);
            self.schedule(due - now, node, Input::Timer);
        }
        self.hosts[node].agent = Some(agent);
    }

    fn write(
        &mut self,
        node: usize,
        address: IpAddr,
        write: Option<Option<Instant>>,
    ) -> Option<Row> {
        let Some(until) = write else {
            self.leases.entry(address).or_default().remove(&node);
            return Some(Row::Released);
        };
        if until.is_some_and(|it| it < self.now + SECOND) {
            return None;
        }
        let holders = self.holders(address);
        if !holders.contains(&node) {
            self.takes += 1;
            self.overlaps += u64::from(!holders.is_empty());
        }
        // Lifetimes are rounded down, and the kernel's timers are coarse.
        let removal = until.map(|it| it - SECOND + self.between(0..4000));
        self.leases
            .entry(address)
            .or_default()
            .insert(node, Lease { until, removal });
        Some(Row::Held)
    }

    fn act(&mut self, node: usize, agent: &mut Agent, action: Action) {
        let node_at = |address| match address {
            IpAddr::V4(ip) => Some((ip.to_bits() - FIRST_NODE) as usize),
            IpAddr::V6(_) => None,
        };
        match action {
            Action::Send { to, datagram } => {
                assert!(datagram.len() <= MAX_DATAGRAM);
                self.sent[node] += 1;
                let to = node_at(to.ip()).unwrap();
                let delay = self.network.carry(node, to, &mut self.random);
                if let Some(delay) = delay.filter(|_| !self.network.blocks_udp) {
                    self.schedule(delay, to, Input::Datagram(datagram));
                }
            }
            Action::Probe { address, mac: only } => {
                self.probes += 1;
                self.listeners.entry(address).or_default().insert(node);
                let host =
                    node_at(address).filter(|it| self.hosts.get(*it).is_some_and(|it| !it.is_off));
                for host in self.holders(address).into_iter().chain(host) {
                    if host != node
                        && only.is_none_or(|it| it == mac(host))
                        && let Some(there) = self.network.carry(node, host, &mut self.random)
                        && let Some(back) = self.network.carry(host, node, &mut self.random)
                    {
                        self.schedule(there + back, node, Input::Answer(address, host));
                    }
                }
            }
            Action::Announce { address } => {
                if self
                    .network
                    .carry(node, OUTSIDE, &mut self.random)
                    .is_some()
                {
                    self.learnt.insert(address, node);
                }
                for to in self.listeners.get(&address).cloned().unwrap_or_default() {
                    let delay = self.network.carry(node, to, &mut self.random);
                    if let Some(delay) = delay.filter(|_| to != node) {
                        self.schedule(delay, to, Input::Answer(address, node));
                    }
                }
            }
            Action::Hold { address, until } => _ = agent.writes.insert(address, Some(until)),
            Action::Release { address } => _ = agent.writes.insert(address, None),
            Action::SaveKeys(keys) => self.hosts[node].saved = keys,
        }
    }
}
