//! What policy means, said as plainly as possible: every rule is read afresh for every connection.
//!
//! The index and the datapaths are tested against this, so it shares no logic with them beyond
//! [`crate::Selector::matches`].

mod objects;
mod relations;
mod rules;

use std::net::SocketAddr;

use seine_model::policy::{Action, Direction, Log, PodId, PolicyName, Rank, RuleId};
use seine_model::{DualStack, Exit};

use crate::{Egress, Name};
pub use objects::Cluster;
pub use relations::{Mention, Relations};

/// The first packet of a connection. Ports count only in TCP, UDP and SCTP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The Pod that opens it, whose egress rules apply. As a peer, a Pod is known by address alone.
    pub from: Option<PodId>,
    /// The Pod that receives it, whose ingress rules apply.
    pub to: Option<PodId>,
    /// As in the IP header.
    pub protocol: u8,
    pub source: SocketAddr,
    /// The destination before Service translation.
    pub dialled: SocketAddr,
    /// The destination after it.
    pub destination: SocketAddr,
    /// These two count only in ICMP over IPv4 and ICMPv6 over IPv6.
    pub icmp_type: u8,
    pub icmp_code: u8,
}

/// Each side is judged as if the connection got that far.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Judgement {
    pub egress: Verdict,
    pub ingress: Verdict,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// The Pass that skipped the remaining Tiers.
    pub passed: Option<Match>,
    /// Never a Pass. `None` allows the connection.
    pub decided: Option<Match>,
}

/// A rule that matches a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Match {
    pub policy: PolicyName,
    pub id: RuleId,
    pub name: Option<Name>,
    pub rank: Rank,
    /// As it is enforced: a defective Pass is a Drop.
    pub action: Action,
    pub log: Option<Log>,
}

impl Judgement {
    /// What becomes of the connection: Allow, Drop or Reject.
    pub fn action(&self) -> Action {
        match self.egress.action() {
            Action::Allow => self.ingress.action(),
            refusal => refusal,
        }
    }
}

impl Verdict {
    /// Allow, Drop or Reject.
    pub fn action(&self) -> Action {
        let decided = self.decided.as_ref();
        decided.map_or(Action::Allow, |rule| rule.action)
    }
}

impl Cluster {
    pub fn judge(&self, connection: &Connection) -> Judgement {
        Judgement {
            egress: self.verdict(connection, Direction::Egress),
            ingress: self.verdict(connection, Direction::Ingress),
        }
    }

    /// None for a Pod that is not known.
    pub fn exits(&self, pod: PodId) -> DualStack<Exit> {
        // Collecting keeps the first of each family.
        let egresses = self.egresses_of(pod).into_iter();
        egresses.flat_map(|(_, it)| it.exits.iter()).collect()
    }

    /// Those that select a Pod, the one that counts most first.
    pub fn egresses_of(&self, pod: PodId) -> Vec<(&Name, &Egress)> {
        let pod = self.pod(pod);
        let mut selecting = Vec::from_iter(self.egresses.iter().filter(|(_, egress)| {
            let both = pod.zip(egress.applied_to.as_ref());
            both.is_some_and(|(pod, selector)| pod.is_selected_by(selector))
        }));
        selecting.sort_by_key(|(name, egress)| (egress.created, *name));
        selecting
    }

    /// Whether a Pod must wait to be listed in its Node's view.
    pub fn is_restricted(&self) -> bool {
        !self.policies.is_empty() || !self.egresses.is_empty()
    }

    /// Every rule that matches on one side, in the order in which they are tried.
    pub fn matches(&self, connection: &Connection, direction: Direction) -> Vec<Match> {
        let mut matches = rules::matching(self, connection, direction);
        matches.sort_by_key(|rule| (rule.rank, rule.action, rule.id));
        matches
    }

    pub fn verdict(&self, connection: &Connection, direction: Direction) -> Verdict {
        let mut matches = self.matches(connection, direction).into_iter();
        match matches.next() {
            Some(pass) if pass.action == Action::Pass => Verdict {
                passed: Some(pass),
                decided: matches.find(|rule| !matches!(rule.rank, Rank::Tiered { .. })),
            },
            decided => Verdict {
                passed: None,
                decided,
            },
        }
    }
}
