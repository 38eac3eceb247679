//! The policy maps, as something to read whole and to write one entry at a time.

use std::collections::BTreeMap;

use seine_datapath::RuleCounts;
use seine_model::policy::RuleId;

use super::key::Key;
use crate::Error;
use crate::map::Map;
use crate::skeleton::SwitchMaps;
use crate::skeleton::types::{
    policy_entry, policy_key, policy_state, port_entry, port_key, rule_counts,
};

/// One system call. Removing what is absent succeeds.
#[derive(Clone, Copy, Debug)]
pub enum Write {
    Entry(policy_key, policy_entry),
    RemoveEntry(policy_key),
    Port(port_key, port_entry),
    RemovePort(port_key),
    Commit(u64),
    Counter(RuleId),
    RemoveCounter(RuleId),
}

pub struct Snapshot {
    pub revision: u64,
    pub index: Vec<(policy_key, policy_entry)>,
    pub ports: Vec<(port_key, port_entry)>,
    pub counters: Vec<RuleId>,
}

/// Lets tests look at the entries between any two writes, and stop there.
pub trait Store {
    fn read(&self) -> Result<Snapshot, Error>;
    fn write(&mut self, write: Write) -> Result<(), Error>;
}

pub struct Maps {
    index: Map<policy_key, policy_entry>,
    ports: Map<port_key, port_entry>,
    state: Map<u32, policy_state>,
    counts: Map<u64, rule_counts>,
}

impl Maps {
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        Ok(Self {
            index: Map::of(&maps.policy_index)?,
            ports: Map::of(&maps.policy_ports)?,
            state: Map::of(&maps.policy_state)?,
            counts: Map::of(&maps.rule_counts)?,
        })
    }

    /// Those that count towards the capacity.
    pub fn entries(&self) -> Result<usize, Error> {
        let index = self.index.count(|key| !Key::from(*key).is_subject())?;
        Ok(index + self.ports.count(|_| true)?)
    }

    pub fn rule_counts(&self) -> Result<BTreeMap<RuleId, RuleCounts>, Error> {
        let decode = |(rule, counts): (u64, rule_counts)| {
            let counts = RuleCounts {
                connections: counts.connections,
                packets: counts.packets,
                bytes: counts.bytes,
            };
            (RuleId(rule), counts)
        };
        Ok(self.counts.entries()?.map(decode).collect())
    }
}

impl Store for Maps {
    fn read(&self) -> Result<Snapshot, Error> {
        Ok(Snapshot {
            revision: self.state.get(&0)?.unwrap_or_default().revision,
            index: self.index.entries()?.collect(),
            ports: self.ports.entries()?.collect(),
            counters: self.counts.entries()?.map(|(id, _)| RuleId(id)).collect(),
        })
    }

    fn write(&mut self, write: Write) -> Result<(), Error> {
        match write {
            Write::Entry(key, entry) => self.index.set(&key, &entry),
            Write::RemoveEntry(key) => self.index.remove(&key),
            Write::Port(key, entry) => self.ports.set(&key, &entry),
            Write::RemovePort(key) => self.ports.remove(&key),
            Write::Commit(revision) => self.state.set(&0, &policy_state { revision }),
            Write::Counter(rule) => self.counts.set(&rule.0, &rule_counts::default()),
            Write::RemoveCounter(rule) => self.counts.remove(&rule.0),
        }
    }
}
