//! What an operator is told of the policies that have a status.

use seine_api::crd::Phase;
use seine_api::query::{ControllerStatus, Lag};
use seine_model::policy::PolicyName;

use super::{Statuses, Subject};

impl Statuses {
    /// With nothing but the counts by phase.
    pub fn phases(&self) -> ControllerStatus {
        let mut counts = ControllerStatus::default();
        for (_, phase) in self.stored_phases() {
            *match phase {
                Some(Phase::Realized) => &mut counts.realized,
                Some(Phase::Pending) => &mut counts.pending,
                Some(Phase::Failed) => &mut counts.failed,
                _ => &mut counts.realizing,
            } += 1;
        }
        counts
    }

    /// None on a standby, to which no Node reports.
    pub fn lags(&self) -> Vec<Lag> {
        let unrealized = self.stored_phases();
        let unrealized = unrealized.filter(|(_, it)| self.leading && *it != Some(Phase::Realized));
        let lags = unrealized.flat_map(|(name, _)| {
            self.ledger.lags(name).map(move |(node, reason)| Lag {
                policy: name.into(),
                node: node.to_string(),
                reason,
            })
        });
        lags.collect()
    }

    /// `None` where the status is not about the present generation.
    fn stored_phases(&self) -> impl Iterator<Item = (&PolicyName, Option<Phase>)> {
        self.outbox
            .all()
            .filter_map(|(subject, stored)| match subject {
                Subject::Policy(name) => Some((name, stored.current().and_then(|it| it.phase))),
                Subject::Group(_) => None,
            })
    }
}
