//! The eBPF datapath: fixed programs on each link's ingress, driven by maps that hold the rows.
//!
//! The programs are attached with tc and the maps are pinned, so both outlive the agent.

mod aliases;
mod connections;
mod egress;
mod encode;
mod error;
mod events;
mod exits;
mod fast_path;
#[cfg(test)]
mod format;
mod layout;
mod listing;
mod map;
mod node;
mod node_addresses;
mod peers;
mod pins;
mod pods;
mod policy;
mod programs;
mod removal;
mod services;
mod succession;

#[allow(
    clippy::all,
    clippy::restriction,
    unsafe_op_in_unsafe_fn,
    unused_qualifications
)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/switch.rs"));
}

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use seine_datapath::{Connection, ConnectionLimits, Counters, Datapath, Events, Table};
use seine_model::policy::PolicyRows;
use seine_model::wiring::Needs;
use seine_model::{DesiredState, Failure, Kind, NodeNetwork, RowKey, WriteError, Writer};

use crate::connections::{Connections, Copied};
use crate::egress::Egress;
pub use crate::error::Error;
use crate::exits::Exits;
pub use crate::listing::{Entry, list_pinned};
use crate::node::Node;
use crate::node_addresses::NodeAddresses;
use crate::peers::Peers;
use crate::pins::{Pins, Retiring};
use crate::pods::Pods;
use crate::policy::Policies;
use crate::programs::Programs;
pub use crate::removal::remove_everything;
use crate::services::Services;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// Where the BPF file system is. One is mounted there if none is.
    pub bpffs: PathBuf,
    pub connections: ConnectionLimits,
    pub max_services: u32,
    pub max_endpoints: u32,
    pub max_policy_entries: u32,
    /// Events a second, with a burst of twice as many.
    pub log_rate: u32,
    /// Whether the programs may write and strip the tunnel's headers themselves.
    pub tunnel_fast_path: bool,
}

pub struct Ebpf {
    programs: Programs,
    node: Node,
    peers: Peers,
    egress: Egress,
    exits: Exits,
    policies: Policies,
    pods: Pods,
    node_addresses: NodeAddresses,
    services: Services,
    connections: Connections,
    /// Maps of another capacity or layout, which an earlier agent's programs use until ours replace them.
    retiring: Retiring,
    /// Kept from one attempt at that to the next, which would else bring back connections that have ended.
    copied: Copied,
}

impl Ebpf {
    /// Adopts the pinned maps and loads the programs. Nothing is attached until rows are applied.
    pub fn open(options: &Options) -> Result<Self, Error> {
        let mut pins = Pins::open(&options.bpffs)?;
        let programs = Programs::load(options, &mut pins)?;
        let (maps, retiring) = (programs.maps(), pins.adopt()?);
        events::watch(maps, false)?;
        Ok(Self {
            node: Node::open(maps, options.tunnel_fast_path)?,
            peers: Peers::open(maps)?,
            egress: Egress::open(maps)?,
            exits: Exits::open(maps)?,
            policies: Policies::open(maps, options.max_policy_entries)?,
            pods: Pods::open(maps)?,
            node_addresses: NodeAddresses::open(maps)?,
            services: Services::open(maps, options, &retiring)?,
            connections: Connections::open(maps)?,
            programs,
            retiring,
            copied: Copied::default(),
        })
    }

    /// Also replaces an earlier agent's programs, on all links together, because programs that use
    /// different connection tables cannot carry one connection between them.
    fn write_node(&mut self, network: &NodeNetwork) -> Result<(), Error> {
        // The long first copy is followed by a short one, so that little is out of date at the switch.
        self.import_connections()?;
        self.retiring.catch_up()?;
        self.import_connections()?;
        let links = self.node.write_settings(network)?;
        let is_moving = Connections::is_moving(&self.retiring)?;
        self.node.set_moving_connections(is_moving)?;
        if is_moving {
            self.programs.wait()?;
        }
        // A link that refuses its program must not leave the others on two tables.
        let attached = self.node.attach(network, &links, &self.programs);
        let attached = attached.and(self.pods.attach_all(&self.programs));
        self.programs.take_over(|programs| {
            (self.connections).import(programs, &self.retiring, &mut self.copied)
        })?;
        attached?;
        self.node.set_moving_connections(false)?;
        self.copied = Copied::default();
        self.retiring.unpin()
    }

    fn import_connections(&mut self) -> Result<(), Error> {
        self.connections
            .import(&mut self.programs, &self.retiring, &mut self.copied)
    }

    fn write(&mut self, state: &DesiredState, row: &RowKey) -> Result<(), Error> {
        match row {
            RowKey::Node => state
                .node
                .as_ref()
                .map_or(Ok(()), |network| self.write_node(network)),
            RowKey::Peer(cidr) => self.peers.write(*cidr, state),
            RowKey::EgressIp(address) => self.egress.write_address(*address, state),
            RowKey::Exemption(net) => self.egress.write_exemption(*net, state),
            // Written together, and never one by one.
            RowKey::Member(_) | RowKey::Policy(_) | RowKey::Subject(_) => Ok(()),
            RowKey::Pod(link) => self.pods.write(*link, state.pods.get(link), &self.programs),
            RowKey::NodePortAddress(address) => self.node_addresses.write(*address, state),
            RowKey::LocalPort(_) => Ok(()),
            RowKey::Service(frontend) => {
                self.services.write(*frontend, state.services.get(frontend))
            }
        }
    }

    /// An error fails all the rows.
    fn write_policy(
        &mut self,
        policy: &PolicyRows,
        rows: &[RowKey],
    ) -> Result<Vec<Failure>, Error> {
        let links = rows.iter().filter_map(|row| match row {
            RowKey::Subject(link) => Some(*link),
            _ => None,
        });
        for link in links.clone() {
            self.exits.write(link, policy)?;
        }
        let mut failures = self.policies.write(policy, rows)?;
        for link in links {
            if let Err(error) = self.exits.trim(link, policy) {
                let (row, error) = (RowKey::Subject(link), error.into());
                failures.push(Failure { row, error });
            }
        }
        Ok(failures)
    }

    fn resync_policy(&mut self, policy: &PolicyRows) -> Result<Vec<RowKey>, Error> {
        for link in policy.subjects.keys() {
            self.exits.write(*link, policy)?;
        }
        let refused = self.policies.resync(policy)?;
        self.exits.trim_all(policy)?;
        Ok(refused)
    }

    fn resync_services(&mut self, state: &DesiredState) -> Result<Vec<RowKey>, Error> {
        let mut rows = self.node_addresses.resync(state)?;
        rows.extend(self.services.resync(state)?);
        Ok(rows)
    }
}

fn fail<'a>(rows: impl Iterator<Item = &'a RowKey>, error: &WriteError) -> Vec<Failure> {
    let failure = |row: &RowKey| Failure {
        row: *row,
        error: error.clone(),
    };
    rows.map(failure).collect()
}

impl Writer for Ebpf {
    fn apply(&mut self, state: &DesiredState, rows: &[RowKey]) -> Vec<Failure> {
        let kind = rows.first().map(RowKey::kind);
        let mut failures = match kind {
            // They are the host's alone, and no reason to review connections.
            Some(Kind::LocalPort) => return Vec::new(),
            Some(Kind::Policy) => (self.write_policy(&state.policy, rows))
                .unwrap_or_else(|error| fail(rows.iter(), &error.into())),
            _ => {
                let failure = |row: &RowKey| {
                    let error = self.write(state, row).err()?.into();
                    Some(Failure { row: *row, error })
                };
                rows.iter().filter_map(failure).collect()
            }
        };
        // Leases are renewed every few seconds, which must not have every connection reviewed.
        if kind == Some(Kind::Egress) && !self.egress.unannounced {
            return failures;
        }
        // Until this succeeds, open connections go by the old rows.
        match self.node.raise_epoch() {
            Ok(()) => self.egress.unannounced = false,
            Err(error) => {
                let failed: BTreeSet<_> = failures.iter().map(|failure| failure.row).collect();
                let written = rows.iter().filter(|row| !failed.contains(row));
                failures.extend(fail(written, &error.into()));
            }
        }
        failures
    }

    fn resync(&mut self, state: &DesiredState, kind: Kind) -> Result<Vec<RowKey>, WriteError> {
        let rows = match kind {
            Kind::Node => self.node.resync(state, &self.programs),
            Kind::Peer => self.peers.resync(state),
            // It removes nothing itself, and the Node's resync has come before it.
            Kind::Egress => return Ok(self.egress.resync(state)?),
            Kind::Policy => self.resync_policy(&state.policy),
            Kind::Pod => self.pods.resync(state, &self.programs),
            Kind::Service => self.resync_services(state),
            Kind::LocalPort => return Ok(Vec::new()),
        }?;
        // For the leftovers, and for a change that an earlier agent died before announcing.
        self.node.raise_epoch()?;
        Ok(rows)
    }
}

impl Datapath for Ebpf {
    fn needs(&self) -> Needs {
        Needs::PLAIN
    }

    fn expire(&mut self) -> Result<(), WriteError> {
        Ok(self.connections.sweep(&mut self.programs)?)
    }

    fn counters(&self) -> Result<Counters, WriteError> {
        Ok(Counters {
            drops: self.programs.drops()?,
            tables: BTreeMap::from([
                (Table::Connections, self.connections.table_use()),
                (Table::Services, self.services.frontend_use()),
                (Table::Endpoints, self.services.endpoint_use()),
                (Table::Policy, self.policies.table_use()),
            ]),
            events_lost: events::lost(self.programs.maps())?,
            rules: self.policies.rule_counts()?,
            flows: None,
        })
    }

    fn events(&mut self) -> Result<Box<dyn Events>, WriteError> {
        Ok(Box::new(events::Reader::open(self.programs.maps())?))
    }

    fn watch(&mut self, on: bool) -> Result<u64, WriteError> {
        Ok(events::watch(self.programs.maps(), on)?)
    }

    fn connections(&self) -> Result<Vec<Connection>, WriteError> {
        Ok(self.connections.list()?)
    }
}
