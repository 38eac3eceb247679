//! What an entry of `policy_ports` says: the first of the rules that match, in each of two stages.

use seine_model::policy::{Action, Rank, Rule};

use super::digest::TableId;
use crate::skeleton::types::{port_entry, rule_action, verdict};

/// Within a stage, these order as [`Rule::order`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Verdict {
    rank: u64,
    index: u32,
    action: Action,
    rule: u64,
    log: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verdicts {
    tiered: Option<Verdict>,
    later: Option<Verdict>,
}

impl Verdicts {
    pub fn of(rule: &Rule) -> Self {
        let (rank, index) = match rule.rank {
            Rank::Tiered {
                tier,
                priority,
                index,
            } => (u64::from(tier) << 56 | priority.ordinal(), index),
            Rank::Kubernetes => (0, 0),
            Rank::Isolation => (1, 0),
            Rank::Baseline { priority, index } => (2 + priority.ordinal(), index),
        };
        let verdict = Verdict {
            rank,
            index,
            action: rule.action,
            // Zero would be read as no verdict.
            rule: rule.id.0.max(1),
            log: rule.log.is_some(),
        };
        let is_tiered = matches!(rule.rank, Rank::Tiered { .. });
        Self {
            tiered: is_tiered.then_some(verdict),
            later: (!is_tiered).then_some(verdict),
        }
    }

    /// For a packet that both match.
    pub fn and(self, other: Self) -> Self {
        Self {
            tiered: first(self.tiered, other.tiered),
            later: first(self.later, other.later),
        }
    }

    pub fn entry(self, by_source: TableId) -> port_entry {
        port_entry {
            tiered: self.tiered.map(verdict::from).unwrap_or_default(),
            later: self.later.map(verdict::from).unwrap_or_default(),
            by_source,
        }
    }
}

fn first(a: Option<Verdict>, b: Option<Verdict>) -> Option<Verdict> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}

impl From<Verdict> for verdict {
    fn from(verdict: Verdict) -> Self {
        let action = match verdict.action {
            Action::Drop => rule_action::RULE_DROP,
            Action::Reject => rule_action::RULE_REJECT,
            Action::Pass => rule_action::RULE_PASS,
            Action::Allow => rule_action::RULE_ALLOW,
        };
        Self {
            rank: verdict.rank,
            rule: verdict.rule,
            index: verdict.index,
            action: action.0 as u8,
            log: verdict.log.into(),
            zero: [0; 2],
        }
    }
}
