//! What the gossip thread tells the rest of the agent.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use seine_api::egress::KEY_SECRET;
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

impl Standing {
    /// What an operator must act on.
    pub fn trouble(&self) -> Option<String> {
        Some(match self {
            Self::Held | Self::Pending => return None,
            Self::Failing(error) => format!("it cannot be put on this Node: {error}"),
            Self::Contested(mac) => {
                format!(
                    "the host at {mac} answers for it: take it out of the pool, or off that host"
                )
            }
            Self::NoKey => format!("there is no key to gossip with: see the Secret {KEY_SECRET}"),
            Self::NoOwner(reason) => format!("no Node can hold it: {reason}"),
            Self::OwnerAway(owner) => format!("only {owner} can hold it, and its agent is away"),
        })
    }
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
    /// Addresses taken from a Node that was not alive.
    pub failovers: u64,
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
