//! The Open vSwitch datapath.
//!
//! [`render`] turns rows into flows, [`install`] finds what a change must send, and [`switch`] sends
//! it. [`daemon`] runs Open vSwitch itself, in a container apart from the agent's.

mod bridge;
mod conntrack;
mod counters;
pub mod daemon;
mod edge;
mod errands;
mod install;
mod listing;
mod openflow;
mod pipeline;
mod render;
mod switch;
mod watch;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use seine_datapath::{
    Condition, Connection, ConnectionLimits, Counters, Datapath, Events, FlowReader, TableUse,
};
use seine_model::wiring::Needs;
use seine_model::{DesiredState, DualStack, Kind, PodLink, RowKey, WriteError};

use crate::bridge::Bridge;
use crate::daemon::{Error, RunDir};
pub use crate::edge::DatapathType;
use crate::edge::adapter::Adapter;
use crate::errands::Errands;
use crate::install::{Change, Installed};
use crate::openflow::Port;
use crate::render::trap::WATCH_METER;
use crate::render::{Owner, Renderers};
use crate::switch::Switch;
use crate::watch::Watch;

/// Ending one address's connections reads the whole table several times, while rows wait.
const FLUSH_BUDGET: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct Options {
    pub run_dir: RunDir,
    pub bridge: String,
    pub datapath: DatapathType,
    pub connections: ConnectionLimits,
    pub max_policy_flows: u32,
    /// Logged packets a second.
    pub log_rate: u32,
}

pub struct Ovs {
    options: Options,
    bridge: Bridge,
    /// For the userspace datapath.
    adapter: Option<Adapter>,
    /// `None` while no `ovs-vswitchd` is known to hold what `installed` says.
    switch: Option<Switch>,
    /// Of the last `switch`, or of the last attempt to have one.
    was_waiting: bool,
    /// The bridge lacked the Node's ports during this wait, so no connection passes it.
    is_new: bool,
    installed: Installed,
    /// The switch has lost flows that the renderers take for written.
    has_lost_flows: bool,
    renderers: Renderers,
    /// Whether the renderers have been told what an earlier agent left.
    has_adopted: bool,
    /// What was rendered for a bundle that failed.
    unwritten: BTreeMap<Owner, Change>,
    /// The kinds whose rows this process has had in full.
    complete: BTreeSet<Kind>,
    ports: BTreeMap<PodLink, Port>,
    addresses: BTreeMap<PodLink, DualStack<IpAddr>>,
    /// The addresses of Pods that have gone, whose connections are still tracked.
    departed: BTreeSet<IpAddr>,
    connection_use: TableUse,
    errands: Errands,
    watch: Option<Watch>,
}

impl Ovs {
    /// Changes no flow. Open vSwitch need not be running yet: until it is, writes fail.
    pub fn open(options: Options) -> Result<Self, Error> {
        daemon::require_module(options.datapath)?;
        let adapter = (options.datapath == DatapathType::Netdev).then(Adapter::open);
        let adapter = adapter.transpose();
        let renderers = Renderers::new(options.max_policy_flows as usize);
        let mut ovs = Self {
            bridge: Bridge::new(options.run_dir.clone(), &options.bridge, options.datapath),
            adapter: adapter.map_err(Error::failed_to("open the tunnel's adapter"))?,
            switch: None,
            was_waiting: false,
            is_new: false,
            installed: Installed::default(),
            has_lost_flows: false,
            errands: Errands::new(renderers.numbers.clone()),
            renderers,
            has_adopted: false,
            unwritten: BTreeMap::new(),
            complete: BTreeSet::new(),
            ports: BTreeMap::new(),
            addresses: BTreeMap::new(),
            departed: BTreeSet::new(),
            connection_use: TableUse {
                entries: 0,
                capacity: options.connections.capacity,
            },
            watch: None,
            options,
        };
        // An earlier agent's flows are served at once. On a new Node there are none, and no link.
        if let Err(error) = ovs.attach().and_then(|()| ovs.errands.listen()) {
            tracing::debug!(%error, "no switch is forwarding yet");
        }
        Ok(ovs)
    }

    fn switch(&self) -> Result<&Switch, Error> {
        self.switch.as_ref().ok_or(Error::Detached)
    }
}

impl Datapath for Ovs {
    fn needs(&self) -> Needs {
        self.options.datapath.needs()
    }

    fn expire(&mut self) -> Result<(), WriteError> {
        let switch = self.switch()?;
        // As when the bridge is deleted, which leaves `ovs-vswitchd` running.
        if !switch.is_alive() {
            self.watch.iter().for_each(Watch::report);
        }
        let surplus = switch.flow_surplus(&self.installed)?;
        if let Some(watch) = &mut self.watch {
            watch.note_surplus(surplus);
        }
        let tracker = conntrack::Tracker::of(&self.options);
        let start = Instant::now();
        while start.elapsed() < FLUSH_BUDGET
            && let Some(&address) = self.departed.first()
        {
            tracker.end_streams_of(address)?;
            self.departed.remove(&address);
        }
        self.connection_use = tracker.table_use()?;
        Ok(())
    }

    fn counters(&self) -> Result<Counters, WriteError> {
        Ok(self.read_counters()?)
    }

    fn connections(&self) -> Result<Vec<Connection>, WriteError> {
        let pods = Vec::from_iter(self.ports.keys().copied());
        Ok(conntrack::Tracker::of(&self.options).list(&pods)?)
    }

    fn events(&mut self) -> Result<Box<dyn Events>, WriteError> {
        Ok(Box::new(self.errands.events()))
    }

    fn watch(&mut self, on: bool) -> Result<u64, WriteError> {
        self.renderers.is_watched = on;
        self.write_watch()?;
        let over_rate = self.switch()?.meters()?.remove(&WATCH_METER);
        Ok(over_rate.unwrap_or(0) + self.errands.unseen())
    }

    fn flows(&self, state: &DesiredState, rows: Option<&[RowKey]>) -> Option<FlowReader> {
        Some(self.flow_reader(state, rows))
    }

    fn condition(&self) -> Condition {
        let switch = self.switch.as_ref();
        // A write that failed leaves no `switch`, though one may be running.
        let answers = || self.options.run_dir.connect().is_ok();
        if switch.map_or(self.was_waiting, |it| it.is_waiting) {
            Condition::Waiting
        } else if switch.map_or_else(answers, Switch::is_alive) {
            Condition::Forwarding
        } else {
            Condition::Away
        }
    }

    fn on_loss(&mut self, resync_all: Box<dyn Fn() + Send + Sync>) {
        let run_dir = self.options.run_dir.clone();
        self.watch = Some(Watch::start(run_dir, Arc::from(resync_all)));
    }
}
