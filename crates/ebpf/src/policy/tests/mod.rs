//! The compiler and its transactions, on tries in memory. The datapath's suite tests the kernel's.

mod capacity;
mod probe;
mod random;
mod transactions;
mod tries;
mod verdicts;
mod work;

use std::mem;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnet::IpNet;
use seine_model::policy::{
    Action, Direction, GroupId, Groups, Member, Peers, Policy, PolicyId, PolicyKind, PolicyName,
    Port, PortRange, Priority, Rank, Rule, RuleId, Selection, Subject, Traffic,
};
use seine_model::{DesiredState, Failure, PodLink, Protocol, RowKey, Update};

use self::probe::Probe;
use self::tries::Tries;
use super::store::Write;
use super::{Policies, State};

const ROOMY: u32 = 1 << 19;

struct Node {
    state: DesiredState,
    policies: Policies<Tries>,
}

impl Node {
    fn new(capacity: u32, rows: impl IntoIterator<Item = Update>) -> Self {
        let mut node = Self::inheriting(Tries::default(), DesiredState::default(), capacity);
        node.edit(rows);
        node.resync();
        node.take_log();
        node
    }

    fn inheriting(store: Tries, state: DesiredState, capacity: u32) -> Self {
        let policies = Policies {
            entries: store.entries(),
            store,
            capacity,
            state: State::Inherited,
        };
        Self { state, policies }
    }

    /// Another agent, which has the same rows and a copy of the maps, and has not written yet.
    fn restarted(&self) -> Self {
        let store = Tries {
            log: Vec::new(),
            writes_left: usize::MAX,
            ..self.tries().clone()
        };
        Self::inheriting(store, self.state.clone(), self.policies.capacity)
    }

    fn tries(&self) -> &Tries {
        &self.policies.store
    }

    fn tries_mut(&mut self) -> &mut Tries {
        &mut self.policies.store
    }

    fn take_log(&mut self) -> Vec<Write> {
        mem::take(&mut self.tries_mut().log)
    }

    fn edit(&mut self, updates: impl IntoIterator<Item = Update>) -> Vec<RowKey> {
        let edit = |update: Update| {
            let row = update.key();
            self.state.update(update);
            row
        };
        updates.into_iter().map(edit).collect()
    }

    fn write(&mut self, updates: impl IntoIterator<Item = Update>) -> Vec<Failure> {
        let rows = self.edit(updates);
        let written = self.policies.write(&self.state.policy, &rows);
        written.unwrap_or_else(|error| crate::fail(rows.iter(), &error.into()))
    }

    fn resync(&mut self) -> Vec<RowKey> {
        self.policies.resync(&self.state.policy).unwrap()
    }

    #[track_caller]
    fn assert_obeys(&self, probes: &[Probe], context: &str) {
        for probe in probes {
            let expected = probe.scan(&self.state.policy);
            assert_eq!(self.tries().judge(probe), expected, "{context}: {probe:?}");
        }
    }

    /// The maps hold what they would on a new Node with room for all, and nothing else.
    #[track_caller]
    fn assert_as_from_scratch(&self, context: &str) {
        let mut fresh = Self::inheriting(Tries::default(), self.state.clone(), ROOMY);
        fresh.resync();
        assert_eq!(self.tries().held(), fresh.tries().held(), "{context}");
        let entries = self.policies.table_use().entries;
        assert_eq!(entries as usize, self.tries().entries(), "{context}");
    }
}

fn link(number: u8) -> PodLink {
    PodLink::new([1, 2, 3, 4, number])
}

fn groups(ids: impl IntoIterator<Item = u64>) -> Groups {
    ids.into_iter().map(GroupId).collect()
}

fn policy(rules: Vec<Rule>) -> Arc<Policy> {
    let name = PolicyName {
        kind: PolicyKind::Cluster,
        namespace: None,
        name: "test".into(),
    };
    Arc::new(Policy {
        name,
        generation: 1,
        rules,
    })
}

fn rules(id: u64, rules: impl IntoIterator<Item = Rule>) -> Update {
    Update::Policy(PolicyId(id), Some(policy(rules.into_iter().collect())))
}

/// A link that is in the group `selected`.
fn pod(number: u8, selected: u64) -> Update {
    let selection = Selection {
        groups: groups([selected]),
        ..Selection::default()
    };
    Update::Subject(link(number), Some(Subject::Selected(selection)))
}

fn address(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(10 << 24 | number).into()
}

fn host(number: u32, of: impl IntoIterator<Item = u64>) -> Update {
    Update::Member(Member::Addresses(address(number).into()), Some(groups(of)))
}

fn no_host(number: u32) -> Update {
    Update::Member(Member::Addresses(address(number).into()), None)
}

fn block(first: u32, length: u8, of: impl IntoIterator<Item = u64>) -> Update {
    let net = IpNet::new(address(first), length).unwrap();
    Update::Member(Member::Addresses(net), Some(groups(of)))
}

/// An ingress rule for the Pods of `selected`, from the group `peer` or from anywhere.
fn deny(selected: u64, peer: Option<u64>, port: u16) -> Rule {
    Rule {
        id: RuleId(selected << 48 | peer.unwrap_or(0) << 16 | u64::from(port)),
        name: None,
        direction: Direction::Ingress,
        rank: Rank::Tiered {
            tier: 250,
            priority: Priority::try_from(1.0).unwrap(),
            index: port.into(),
        },
        action: Action::Drop,
        log: None,
        applied_to: groups([selected]),
        peers: peer.map_or(Peers::Any, |peer| Peers::In(groups([peer]))),
        traffic: [tcp(PortRange::one(port), PortRange::ALL)].into(),
    }
}

fn tcp(destination: PortRange, source: PortRange) -> Traffic {
    Traffic::Ports {
        protocol: Protocol::Tcp,
        destination: Port::Range(destination),
        source,
    }
}

/// TCP into a Pod.
fn dial(pod: u8, from: u32, port: u16) -> Probe {
    Probe {
        link: link(pod),
        direction: Direction::Ingress,
        peer: address(from),
        dialled: (address(0), port).into(),
        protocol: Protocol::Tcp.number(),
        port,
        source_port: 40_000,
    }
}
