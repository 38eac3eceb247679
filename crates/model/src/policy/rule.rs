//! Policies and their rules, with every selector replaced by groups.

use std::fmt;
use std::sync::Arc;

use super::{Groups, RuleId};
use crate::Protocol;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub name: PolicyName,
    pub generation: i64,
    /// In no particular order. A Node's copy may lack those that apply to none of its Pods.
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PolicyKind {
    /// NetworkPolicy of `networking.k8s.io`.
    Kubernetes,
    /// NetworkPolicy of `crd.antrea.io`.
    Namespaced,
    /// ClusterNetworkPolicy of `crd.antrea.io`.
    Cluster,
}

impl PolicyKind {
    /// As Antrea's logs and commands have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kubernetes => "K8sNetworkPolicy",
            Self::Namespaced => "AntreaNetworkPolicy",
            Self::Cluster => "AntreaClusterNetworkPolicy",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyName {
    pub kind: PolicyKind,
    /// `None` for a [`PolicyKind::Cluster`].
    pub namespace: Option<Arc<str>>,
    pub name: Arc<str>,
}

impl fmt::Display for PolicyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.kind.name())?;
        if let Some(namespace) = &self.namespace {
            write!(f, "{namespace}/")?;
        }
        f.write_str(&self.name)
    }
}

/// Matches a connection of a Pod in `applied_to` if its peer and any of `traffic` match.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    /// Shared by the rules that one written rule became, such as one for each Namespace. They have
    /// the same name, direction, rank, action and log.
    pub id: RuleId,
    /// `None` in a Kubernetes policy.
    pub name: Option<Arc<str>>,
    pub direction: Direction,
    pub rank: Rank,
    pub action: Action,
    pub log: Option<Log>,
    pub applied_to: Groups,
    pub peers: Peers,
    pub traffic: Box<[Traffic]>,
}

impl Rule {
    /// The least comes first. Between equal ranks the stricter action wins, so the id only decides
    /// which rule is counted and logged.
    pub fn order(&self) -> (Rank, Action, RuleId) {
        (self.rank, self.action, self.id)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const ALL: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ingress => "Ingress",
            Self::Egress => "Egress",
        }
    }
}

/// A rule's place. The least comes first. `index` counts the policy's rules of one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rank {
    Tiered {
        tier: u8,
        priority: Priority,
        index: u32,
    },
    /// A rule of a Kubernetes policy, which is always an Allow.
    Kubernetes,
    /// The Drop of all else that a Kubernetes policy implies.
    Isolation,
    Baseline {
        priority: Priority,
        index: u32,
    },
}

/// From the strictest to the most lenient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    Drop,
    Reject,
    /// Only in a rule that is [`Rank::Tiered`].
    Pass,
    Allow,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Drop => "Drop",
            Self::Reject => "Reject",
            Self::Pass => "Pass",
            Self::Allow => "Allow",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Log {
    pub label: Option<Arc<str>>,
}

/// A policy's priority in its Tier, from 1.0 to 10000.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(u64);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("priority {0} is outside 1-10000")]
pub struct InvalidPriority(f64);

impl Priority {
    pub const LAST: Self = Self(10_000.0_f64.to_bits() - 1.0_f64.to_bits());

    pub fn get(self) -> f64 {
        f64::from_bits(self.0 + 1.0_f64.to_bits())
    }

    /// A number below 2^56 that orders as the priority does, without loss.
    pub fn ordinal(self) -> u64 {
        self.0
    }
}

impl TryFrom<f64> for Priority {
    type Error = InvalidPriority;

    fn try_from(priority: f64) -> Result<Self, Self::Error> {
        match priority {
            // Positive floats order as their bits do.
            1.0..=10_000.0 => Ok(Self(priority.to_bits() - 1.0_f64.to_bits())),
            _ => Err(InvalidPriority(priority)),
        }
    }
}

/// The source of an ingress rule, or the destination of an egress rule.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Peers {
    Any,
    /// Any [`super::Member`] of any of these. With no group or no member, it matches nothing.
    In(Groups),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Traffic {
    /// Every IP protocol.
    Any,
    Ports {
        protocol: Protocol,
        /// After Service translation.
        destination: Port,
        source: PortRange,
    },
    /// ICMP over IPv4 and ICMPv6 over IPv6, with the same numbers for both. `None` is any.
    Icmp { kind: Option<u8>, code: Option<u8> },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Port {
    Range(PortRange),
    /// A port of the receiving Pod. A Node knows only its own Pods' ports, so it gets this in
    /// ingress rules alone; an egress rule has a group of [`super::Member::Endpoint`] instead.
    Named(Arc<str>),
}

/// Never empty. Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortRange {
    first: u16,
    last: u16,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}-{1} is not a range of ports")]
pub struct InvalidPortRange(i64, i64);

impl PortRange {
    pub const ALL: Self = Self {
        first: 0,
        last: u16::MAX,
    };

    pub fn new(first: i64, last: i64) -> Result<Self, InvalidPortRange> {
        match (first.try_into(), last.try_into()) {
            (Ok(first), Ok(last)) if first <= last => Ok(Self { first, last }),
            _ => Err(InvalidPortRange(first, last)),
        }
    }

    pub fn one(port: u16) -> Self {
        Self {
            first: port,
            last: port,
        }
    }

    pub fn first(self) -> u16 {
        self.first
    }

    pub fn last(self) -> u16 {
        self.last
    }

    pub fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }

    /// The fewest that make up the range, in order: at most 30.
    pub fn prefixes(self) -> impl Iterator<Item = PortPrefix> {
        let (mut next, end) = (u32::from(self.first), u32::from(self.last) + 1);
        std::iter::from_fn(move || {
            let free_bits = (end - next).checked_ilog2()?.min(next.trailing_zeros());
            let first = next as u16;
            next += 1 << free_bits;
            let mask = (u32::MAX << free_bits) as u16;
            Some(PortPrefix { first, mask })
        })
    }
}

/// The ports that equal `first` under `mask`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortPrefix {
    pub first: u16,
    pub mask: u16,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn priorities_keep_their_value_and_order_in_56_bits() {
        let values = [1.0, 1.0_f64.next_up(), 1.5, 2.0, 9_999.999, 10_000.0];
        let priorities = values.map(|value| Priority::try_from(value).unwrap());
        assert_eq!(priorities.map(Priority::get), values);
        assert!(priorities.is_sorted_by(|a, b| a.ordinal() < b.ordinal()));
        assert!(priorities[5].ordinal() < 1 << 56);
        assert_eq!(priorities[5], Priority::LAST);
        for outside in [0.99, 10_000.1, -1.0, f64::NAN, f64::INFINITY] {
            assert!(Priority::try_from(outside).is_err(), "{outside}");
        }
    }

    #[test]
    fn prefixes_cover_their_range_once_and_nothing_else() {
        let edges = [(0, 65_535), (1, 65_534), (65_535, 65_535), (1024, 2047)];
        let spread = (1..20).map(|nth| (nth * 1237, nth * 3301));
        for (first, last) in edges.into_iter().chain(spread) {
            let range = PortRange::new(first, last).unwrap();
            let all = Vec::from_iter(range.prefixes());
            assert!(all.len() <= 30);
            for port in 0..=u16::MAX {
                let hits = all.iter().filter(|it| port & it.mask == it.first).count();
                assert_eq!(hits, usize::from(range.contains(port)), "{range:?} {port}");
            }
        }
    }

    #[test]
    fn a_range_of_ports_is_neither_reversed_nor_too_wide() {
        assert_eq!(PortRange::new(0, 65_535), Ok(PortRange::ALL));
        for (first, last) in [(81, 80), (-1, 80), (1, 65_536)] {
            assert!(PortRange::new(first, last).is_err(), "{first}-{last}");
        }
    }
}
