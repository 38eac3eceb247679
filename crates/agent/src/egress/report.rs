//! What the gossip thread tells the rest of the agent.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use seine_membership::{Counters, MemberState, NoOwner};
use seine_model::{MacAddr, WriteError};

/// What this Node knows of an address. One that is another Node's affair has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Held,
    /// Its row is on the way to the kernel.
    Pending,
    Failing(WriteError),
    /// This Node should hold it, and another host answers for it.
    Contested(MacAddr),
    /// This Node should hold it, and has no key to gossip with.
    NoKey,
    NoOwner(NoOwner),
    /// Only this other Node can hold it, and its agent has long been silent.
    OwnerAway(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// Of the last [`super::keeper::Wanted`] that it reflects.
    pub revision: u64,
    pub addresses: BTreeMap<IpAddr, Standing>,
    /// Empty unless this agent gossips, and has for long enough to know them.
    pub members: BTreeMap<String, MemberState>,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub view: View,
    /// These two change without notice.
    pub checked: Option<Instant>,
    pub figures: Figures,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub held: usize,
    pub keys: usize,
    pub members: [(&'static str, usize); 4],
    pub deaths: u64,
    pub datagrams: Counters,
}

pub const STATES: [MemberState; 4] = [
    MemberState::Alive,
    MemberState::Silent,
    MemberState::Lapsed,
    MemberState::Gone,
];

pub fn state_name(state: MemberState) -> &'static str {
    match state {
        MemberState::Alive => "alive",
        MemberState::Silent => "silent",
        MemberState::Lapsed => "lapsed",
        MemberState::Gone => "gone",
    }
}

impl Figures {
    pub fn refused(&self) -> [(&'static str, u64); 4] {
        let counts = &self.datagrams;
        [
            ("malformed", counts.malformed),
            ("unauthentic", counts.unauthentic),
            ("misdirected", counts.misdirected),
            ("replayed", counts.replayed),
        ]
    }
}
