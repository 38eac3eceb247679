//! The names of policy's parts, which a restart does not change.

use std::collections::HashMap;

use seine_model::policy::{Member, Policy, PolicyId, PolicyRows, Rank, Rule, RuleId};
use seine_model::{PodLink, RowKey};
use sha2::{Digest, Sha256};

use crate::pipeline::subject_number;
use crate::render::{Owner, Topic};

/// A rule at one place in the order. Several may have one [`RuleId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instance(u64);

impl Instance {
    /// One for each of the policy's rules, in their order.
    pub fn all(id: PolicyId, policy: &Policy) -> impl Iterator<Item = (Self, &Rule)> {
        let mut seen = HashMap::new();
        policy.rules.iter().map(move |rule| {
            let nth = seen.entry(rule.id).and_modify(|it| *it += 1).or_insert(0);
            (Self::of(id, rule, *nth), rule)
        })
    }

    /// `nth` counts the policy's earlier rules with this id.
    fn of(policy: PolicyId, rule: &Rule, nth: u64) -> Self {
        let rank = match rule.rank {
            Rank::Tiered {
                tier,
                priority,
                index,
            } => [tier.into(), priority.ordinal(), index.into()],
            Rank::Kubernetes => [256, 0, 0],
            Rank::Isolation => [257, 0, 0],
            Rank::Baseline { priority, index } => [258, priority.ordinal(), index.into()],
        };
        let words = [policy.0, rule.id.0, nth].into_iter().chain(rank);
        let mut bytes = Vec::from_iter(words.flat_map(u64::to_be_bytes));
        bytes.extend([rule.direction.name(), rule.action.name()].concat().bytes());
        Self(digest(&bytes) as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Piece {
    /// Its memo is the priority.
    Core(Instance),
    /// Its memo is the rule's number.
    Counter(RuleId),
    Member(Member),
    Subject(PodLink),
}

const SORT_AT: u32 = 120;

impl Piece {
    pub fn owner(self) -> Owner {
        let (sort, number): (u128, u128) = match self {
            Self::Core(instance) => (1, instance.0.into()),
            Self::Counter(rule) => (2, rule.0.into()),
            Self::Member(member) => {
                let name = match member {
                    Member::Addresses(net) => format!("addresses {net}"),
                    Member::Endpoint(it) => format!("endpoint {it}"),
                    Member::Service(it) => format!("service {it}"),
                };
                (3, digest(name.as_bytes()) >> 8)
            }
            Self::Subject(link) => (4, subject_number(link)),
        };
        Owner::Piece(Topic::Policy, sort << SORT_AT | number)
    }

    /// Only those that have a memo.
    pub fn of(owner: Owner) -> Option<Self> {
        let Owner::Piece(Topic::Policy, number) = owner else {
            return None;
        };
        match number >> SORT_AT {
            1 => Some(Self::Core(Instance(number as u64))),
            2 => Some(Self::Counter(RuleId(number as u64))),
            _ => None,
        }
    }
}

/// Those that a row has to itself.
pub fn owners_of(row: RowKey, rows: &PolicyRows) -> Vec<Owner> {
    match row {
        RowKey::Member(member) => vec![Piece::Member(member).owner()],
        RowKey::Subject(link) => vec![Piece::Subject(link).owner()],
        RowKey::Policy(id) => {
            let rules = rows.policies.get(&id).into_iter();
            let rules = rules.flat_map(|policy| Instance::all(id, policy));
            let pieces = rules.flat_map(|(it, rule)| [Piece::Core(it), Piece::Counter(rule.id)]);
            pieces.map(Piece::owner).collect()
        }
        _ => vec![Owner::Row(row)],
    }
}

fn digest(bytes: &[u8]) -> u128 {
    let first = Sha256::digest(bytes).into_iter().take(16);
    first.fold(0, |all, byte| all << 8 | u128::from(byte))
}
