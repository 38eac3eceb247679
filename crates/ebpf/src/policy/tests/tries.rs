//! The maps as plain tries in memory, and a reading of their bytes that follows `bpf/policy.h`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use seine_model::Protocol;
use seine_model::policy::{Action, Direction, RuleId};

use super::probe::{Decided, Met, Probe};
use crate::Error;
use crate::map::Plain;
use crate::policy::store::{Snapshot, Store, Write};
use crate::skeleton::types::{
    policy_constant, policy_entry, policy_key, policy_space, port_entry, port_key, rule_action,
    verdict,
};

/// The length of a prefix, and its bits.
type Bits = (u32, u128, u32);

#[derive(Clone)]
pub struct Trie<K, V> {
    entries: BTreeMap<Bits, (K, V)>,
    lengths: BTreeSet<u32>,
}

impl<K: Plain, V: Plain> Trie<K, V> {
    fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            lengths: BTreeSet::new(),
        }
    }

    fn bits(key: &K) -> Bits {
        let (length, data) = key.bytes().split_first_chunk().unwrap();
        let mut bytes = [0; 20];
        bytes[..data.len()].copy_from_slice(data);
        let high = u128::from_be_bytes(*bytes.first_chunk().unwrap());
        let low = u32::from_be_bytes(*bytes.last_chunk().unwrap());
        Self::cut((0, high, low), u32::from_ne_bytes(*length))
    }

    fn cut((_, high, low): Bits, length: u32) -> Bits {
        let high = high & !u128::MAX.unbounded_shr(length);
        let low = low & !u32::MAX.unbounded_shr(length.saturating_sub(128));
        (length, high, low)
    }

    pub fn set(&mut self, key: K, value: V) {
        let bits = Self::bits(&key);
        self.lengths.insert(bits.0);
        self.entries.insert(bits, (key, value));
    }

    pub fn remove(&mut self, key: &K) {
        self.entries.remove(&Self::bits(key));
    }

    pub fn entries(&self) -> Vec<(K, V)> {
        self.entries.values().copied().collect()
    }

    fn longest(&self, key: &K) -> Option<V> {
        let bits = Self::bits(key);
        let mut lengths = self.lengths.iter().rev();
        lengths.find_map(|length| Some(self.entries.get(&Self::cut(bits, *length))?.1))
    }
}

#[derive(Clone)]
pub struct Tries {
    pub index: Trie<policy_key, policy_entry>,
    pub ports: Trie<port_key, port_entry>,
    pub revision: u64,
    pub counters: BTreeSet<RuleId>,
    pub room_for_counters: usize,
    pub log: Vec<Write>,
    /// Every write after this many fails.
    pub writes_left: usize,
}

/// All that matters of the maps between transactions.
#[derive(Debug, PartialEq)]
pub struct Held {
    index: Vec<(Bits, u64)>,
    ports: Vec<(Bits, Vec<u8>)>,
    counters: BTreeSet<RuleId>,
}

impl Default for Tries {
    fn default() -> Self {
        Self {
            index: Trie::new(),
            ports: Trie::new(),
            revision: 0,
            counters: BTreeSet::new(),
            room_for_counters: usize::MAX,
            log: Vec::new(),
            writes_left: usize::MAX,
        }
    }
}

impl Store for Tries {
    fn read(&self) -> Result<Snapshot, Error> {
        Ok(Snapshot {
            revision: self.revision,
            index: self.index.entries(),
            ports: self.ports.entries(),
            counters: self.counters.iter().copied().collect(),
        })
    }

    fn write(&mut self, write: Write) -> Result<(), Error> {
        let is_full = self.counters.len() >= self.room_for_counters;
        if self.writes_left == 0 || (is_full && matches!(write, Write::Counter(_))) {
            return Err(Error::Map {
                name: "in memory".into(),
                source: libbpf_rs::Error::from_raw_os_error(nix::libc::ENOMEM),
            });
        }
        self.writes_left -= 1;
        self.log.push(write);
        match write {
            Write::Entry(key, entry) => self.index.set(key, entry),
            Write::RemoveEntry(key) => self.index.remove(&key),
            Write::Port(key, entry) => self.ports.set(key, entry),
            Write::RemovePort(key) => self.ports.remove(&key),
            Write::Commit(revision) => self.revision = revision,
            Write::Counter(rule) => assert!(self.counters.insert(rule), "{rule} was reset"),
            Write::RemoveCounter(rule) => drop(self.counters.remove(&rule)),
        }
        Ok(())
    }
}

impl Tries {
    pub fn held(&self) -> Held {
        let index = self.index.entries.iter().map(|(bits, (key, entry))| {
            assert!(entry.revision <= self.revision, "{key:?} is uncommitted");
            (*bits, entry.after)
        });
        let ports = self.ports.entries.iter();
        Held {
            index: index.collect(),
            ports: Vec::from_iter(ports.map(|(bits, (_, it))| (*bits, it.bytes().to_vec()))),
            counters: self.counters.clone(),
        }
    }

    /// Those that count towards the capacity.
    pub fn entries(&self) -> usize {
        let is_subject = |key: &policy_key| key.space == policy_space::POLICY_SUBJECT.0 as u8;
        let index = self.index.entries.values();
        index.filter(|(key, _)| !is_subject(key)).count() + self.ports.entries.len()
    }

    pub fn judge(&self, probe: &Probe) -> Decided {
        let mut mac = [0; 16];
        mac[..6].copy_from_slice(&probe.link.pod_mac().0);
        let is_egress = probe.direction == Direction::Egress;
        let profile = match self.find(policy_space::POLICY_SUBJECT, is_egress.into(), 0, mac) {
            0 => return Decided::Isolated,
            profile => profile,
        };
        let mut first = [None; 2];
        if profile != u64::from(policy_constant::PROFILE_OPEN.0) {
            for class in self.classes(probe).into_iter().chain([0]) {
                let Some(entry) = self.entry(profile, class, probe) else {
                    continue;
                };
                for (first, verdict) in first.iter_mut().zip([entry.tiered, entry.later]) {
                    let both = first.iter().copied().chain([verdict]);
                    *first = both
                        .filter(|it: &verdict| it.rule != 0)
                        .min_by_key(|it| (it.rank, it.index, it.action, it.rule));
                }
            }
        }
        let [tiered, later] = first.map(|verdict| verdict.map(met));
        Decided::By { tiered, later }
    }

    fn classes(&self, probe: &Probe) -> Vec<u64> {
        let peer = octets(probe.peer);
        let family = if probe.peer.is_ipv4() { 4 } else { 6 };
        let mut classes = vec![
            self.find(policy_space::POLICY_HOST, 0, 0, peer),
            self.find(policy_space::POLICY_BLOCK, family, 0, peer),
        ];
        if probe.direction == Direction::Egress && Protocol::from_number(probe.protocol).is_some() {
            let find = |space, to: SocketAddr| {
                self.find(space, probe.protocol, to.port(), octets(to.ip()))
            };
            let endpoint = SocketAddr::new(probe.peer, probe.port);
            classes.push(find(policy_space::POLICY_ENDPOINT, endpoint));
            classes.push(find(policy_space::POLICY_SERVICE, probe.dialled));
        }
        classes.retain(|class| *class != 0);
        classes
    }

    fn entry(&self, profile: u64, class: u64, probe: &Probe) -> Option<port_entry> {
        let pair = [profile.to_ne_bytes(), class.to_ne_bytes()];
        let pair = pair.as_flattened().try_into().unwrap();
        let protocol = match probe.protocol {
            1 | 58 if !probe.is_icmp() => 255,
            protocol => protocol,
        };
        let table = self.find(policy_space::POLICY_PAIR, 0, 0, pair);
        let entry = self.port(table, protocol, probe.port)?;
        self.port(entry.by_source, 0, probe.source_port)
            .or(Some(entry))
    }

    fn find(&self, space: policy_space, variant: u8, port: u16, bytes: [u8; 16]) -> u64 {
        let key = policy_key {
            length: policy_constant::POLICY_KEY_BITS.0,
            space: space.0 as u8,
            variant,
            port: port.to_be(),
            bytes,
        };
        match self.index.longest(&key) {
            Some(entry) if entry.revision <= self.revision => entry.after,
            Some(entry) => entry.before,
            None => 0,
        }
    }

    fn port(&self, table: u64, protocol: u8, port: u16) -> Option<port_entry> {
        let key = port_key {
            length: policy_constant::PORT_KEY_BITS.0,
            table: table.to_ne_bytes(),
            protocol,
            port: port.to_be_bytes(),
            zero: 0,
        };
        (table != 0).then(|| self.ports.longest(&key))?
    }
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn met(verdict: verdict) -> Met {
    let action = match rule_action(verdict.action.into()) {
        rule_action::RULE_DROP => Action::Drop,
        rule_action::RULE_REJECT => Action::Reject,
        rule_action::RULE_PASS => Action::Pass,
        rule_action::RULE_ALLOW => Action::Allow,
        other => panic!("{other:?}"),
    };
    Met {
        rule: RuleId(verdict.rule),
        action,
        log: verdict.log == 1,
    }
}
