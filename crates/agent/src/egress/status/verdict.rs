//! What this agent has to say in an Egress's status, if anything. No I/O.
//!
//! A holder speaks for itself, also to say that it has let go. Where there is none, one of the live
//! agents speaks, chosen by the Egress's name.

use std::net::IpAddr;

use ipnet::IpNet;
use seine_api::crd::{Condition, EgressStatus};
use seine_api::egress::{ASSIGNED, ASSIGNMENT_ERROR, IP_ASSIGNED, KEY_SECRET, MAX_IPS_ANNOTATION};
use seine_membership::{MemberState, NoOwner};
use seine_model::{MacAddr, WriteError};

use crate::egress::plan::Source;
use crate::egress::report::{Standing, View};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Assigned(IpAddr),
    Failing(Source, WriteError),
    Contested(IpAddr, MacAddr),
    NoKey,
    NoOwner(NoOwner),
    OwnerAway(String),
    Reserved(IpAddr, IpNet),
    /// This Node has let a pool address go, and no other has said that it took it.
    Released(IpAddr),
    NotHeld(IpAddr),
    Unallocated,
}

pub struct Judge<'a> {
    node: &'a str,
    view: &'a View,
    alive: Vec<&'a str>,
}

/// The Node that a status names.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Named {
    This,
    Alive,
    /// Its agent is away or out of hearing, and its kernel may well hold the address.
    Quiet,
    /// None, or one that is dead or deleted.
    Nobody,
}

impl<'a> Judge<'a> {
    pub fn new(node: &'a str, view: &'a View) -> Self {
        let members = view.members.iter();
        let alive = members.filter(|(_, state)| **state == MemberState::Alive);
        let alive = alive.map(|(name, _)| name.as_str()).collect();
        Self { node, view, alive }
    }

    pub fn verdict(&self, egress: &str, source: Source, status: &EgressStatus) -> Option<Verdict> {
        let named = self.named(&status.egress_node);
        let speaks = named == Named::This || named != Named::Alive && self.is_chosen(egress);
        let address = match source {
            Source::Static(address) | Source::Pool(address) => address,
            Source::Reserved(address, subnet) => {
                return speaks.then_some(Verdict::Reserved(address, subnet));
            }
            Source::Unallocated => return speaks.then_some(Verdict::Unallocated),
        };
        let unclaimed = matches!(named, Named::This | Named::Nobody);
        let (verdict, stands) = match (self.view.addresses.get(&address), source) {
            (Some(Standing::Held), _) => (Verdict::Assigned(address), true),
            (Some(Standing::Pending), _) => return None,
            (Some(Standing::Failing(error)), _) => {
                (Verdict::Failing(source, error.clone()), unclaimed)
            }
            (Some(Standing::Contested(mac)), _) => (Verdict::Contested(address, *mac), unclaimed),
            (Some(Standing::NoKey), _) => (Verdict::NoKey, unclaimed),
            (Some(Standing::NoOwner(reason)), _) => (Verdict::NoOwner(*reason), speaks),
            (Some(Standing::OwnerAway(owner)), _) => {
                (Verdict::OwnerAway(owner.clone()), speaks && unclaimed)
            }
            (None, Source::Static(_)) => (Verdict::NotHeld(address), speaks && unclaimed),
            (None, _) => (Verdict::Released(address), named == Named::This),
        };
        stands.then_some(verdict)
    }

    fn named(&self, name: &str) -> Named {
        match self.view.members.get(name) {
            _ if name == self.node => Named::This,
            Some(MemberState::Alive) => Named::Alive,
            Some(MemberState::Silent | MemberState::Lapsed) => Named::Quiet,
            None if self.view.members.is_empty() && !name.is_empty() => Named::Quiet,
            Some(MemberState::Gone) | None => Named::Nobody,
        }
    }

    fn is_chosen(&self, egress: &str) -> bool {
        let mut hash = flate2::Crc::new();
        hash.update(egress.as_bytes());
        let index = (hash.sum() as usize).checked_rem(self.alive.len());
        index.is_some_and(|index| self.alive[index] == self.node)
    }
}

impl Verdict {
    /// Whether an operator must act. The controller tells of an Egress that has no address.
    pub fn is_trouble(&self) -> bool {
        !matches!(
            self,
            Self::Assigned(_) | Self::Released(_) | Self::Unallocated
        )
    }

    /// `status` with this verdict of `node` in it. `now` is in the form of RFC 3339.
    pub fn render(&self, node: &str, status: &EgressStatus, now: &str) -> EgressStatus {
        let (egress_node, egress_ip) = match self {
            Self::Assigned(address) => (node, address.to_string()),
            // Or the others would say that no Node has the address.
            Self::Failing(Source::Static(_), _) => (node, String::new()),
            _ => ("", String::new()),
        };
        let (truth, reason) = match self {
            Self::Assigned(_) => ("True", ASSIGNED),
            _ => ("False", ASSIGNMENT_ERROR),
        };
        // A move to another Node is a transition too.
        let before = status.condition(IP_ASSIGNED);
        let before = before.filter(|it| it.status == truth && status.egress_node == egress_node);
        let since = before.map(|it| it.last_transition_time.as_str());
        let condition = Condition {
            type_: IP_ASSIGNED.to_owned(),
            status: truth.to_owned(),
            last_transition_time: since.filter(|it| !it.is_empty()).unwrap_or(now).to_owned(),
            reason: reason.to_owned(),
            message: self.message(node),
        };
        let mut conditions = status.conditions.clone();
        let place = conditions.iter().position(|it| it.type_ == IP_ASSIGNED);
        conditions.retain(|it| it.type_ != IP_ASSIGNED);
        conditions.insert(place.unwrap_or(conditions.len()), condition);
        EgressStatus {
            egress_node: egress_node.to_owned(),
            egress_ip,
            conditions,
        }
    }

    /// What any agent might write names no writer, so that a change of writer changes nothing.
    fn message(&self, node: &str) -> String {
        match self {
            Self::Assigned(address) => format!("Node {node} holds {address}"),
            Self::Failing(_, error) => format!("Node {node} cannot set the address up: {error}"),
            Self::Contested(address, mac) => format!(
                "another host, {mac}, answers for {address}: take the address off that host, or choose another"
            ),
            Self::NoKey => format!(
                "the agents have no key to gossip with: check the Secret {KEY_SECRET} in Seine's Namespace"
            ),
            Self::NoOwner(reason @ NoOwner::NoneSelected) => {
                format!("{reason}: label a Node, or change the pool's nodeSelector")
            }
            Self::NoOwner(reason @ NoOwner::NoneAlive) => {
                format!("{reason}: bring one back, or let the pool's nodeSelector match more")
            }
            Self::NoOwner(reason @ NoOwner::AllFull) => format!(
                "{reason}: raise egress.maxEgressIPsPerNode or {MAX_IPS_ANNOTATION}, or select more Nodes"
            ),
            Self::OwnerAway(owner) => format!(
                "Node {owner} should hold the address, and its agent does not answer: start it, and let gossip reach it"
            ),
            Self::Reserved(address, subnet) => format!(
                "{address} is the network or broadcast address of the Nodes' subnet {subnet}: set egressIP to another"
            ),
            Self::Released(address) => {
                format!("Node {node} has let {address} go, and no Node has taken it yet")
            }
            Self::NotHeld(address) => format!(
                "no Node holds the static address {address}: add it to a Node's interface, or set externalIPPool"
            ),
            Self::Unallocated => {
                "no address is allocated: the IPAllocated condition says why, if a controller runs"
                    .to_owned()
            }
        }
    }
}
