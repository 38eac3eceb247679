//! The status that an object should have, in Antrea's words for phases and conditions.

use std::time::SystemTime;

use k8s_openapi::jiff::Timestamp;
use seine_api::crd::{Condition, GroupStatus, Phase, PolicyStatus};
use seine_policy::{Defect, GroupStanding, Problem};

use super::ledger::Verdict;

const MESSAGE_BYTES: usize = 2048;
const REALIZABLE: &str = "Realizable";
const INVALID: &str = "NetworkPolicyInvalid";

pub fn policy(verdict: &Verdict<'_>, stored: &[Condition], now: SystemTime) -> PolicyStatus {
    let standing = verdict.standing;
    let mut counts = (verdict.realized, standing.span.len());
    let (mut phase, obstacle) = match &standing.problem {
        None if counts.0 == counts.1 && !verdict.lingering => (Phase::Realized, None),
        None => (Phase::Realizing, None),
        Some(Problem::Defects(defects)) => {
            let defects: Vec<_> = defects.iter().map(describe).collect();
            let obstacle = (INVALID, defects.join("; "));
            (Phase::Failed, Some(obstacle))
        }
        Some(Problem::AppliedToUnsupportedGroup(group)) => {
            counts = (0, 0);
            let message = format!(
                "Group {:?} can select Pods outside this Namespace, so it cannot be in appliedTo",
                group.name
            );
            let obstacle = ("NetworkPolicyAppliedToUnsupportedGroup", message);
            (Phase::Pending, Some(obstacle))
        }
    };
    let mut conditions = vec![condition(REALIZABLE, obstacle.is_none(), obstacle)];
    if !verdict.failures.is_empty() {
        phase = Phase::Failed;
        let failures = verdict.failures.iter();
        let failures: Vec<_> = failures
            .map(|(node, why)| format!("{node}: {why}"))
            .collect();
        let nodes = if failures.len() == 1 { "Node" } else { "Nodes" };
        let message = format!("{} {nodes} failed. {}", failures.len(), failures.join("; "));
        let cause = Some(("NetworkPolicyRealizationFailedOnNode", message));
        conditions.push(condition("RealizationFailure", true, cause));
    }
    PolicyStatus {
        phase: Some(phase),
        observed_generation: Some(standing.generation),
        current_nodes_realized: Some(counts.0 as i64),
        desired_nodes_realized: Some(counts.1 as i64),
        conditions: dated(conditions, stored, now),
    }
}

pub fn group(standing: &GroupStanding, stored: &[Condition], now: SystemTime) -> GroupStatus {
    let obstacle = match standing {
        GroupStanding::Computed => None,
        GroupStanding::NestedTooDeep(child) => Some((
            "ChildGroupsNestingExceeded",
            format!("child {child:?} has childGroups itself; list those here instead"),
        )),
        GroupStanding::Defective(defect) => Some(("GroupInvalid", describe(defect))),
    };
    let computed = condition("GroupMembersComputed", obstacle.is_none(), obstacle);
    GroupStatus {
        conditions: dated(vec![computed], stored, now),
    }
}

/// At most `limit` bytes of `text`.
pub fn shorten(text: &str, limit: usize) -> String {
    const MORE: &str = "...";
    match text.len() <= limit {
        true => text.to_owned(),
        false => text[..text.floor_char_boundary(limit - MORE.len())].to_owned() + MORE,
    }
}

fn describe(defect: &Defect) -> String {
    format!("{}: {}", defect.field, defect.reason)
}

pub fn condition(kind: &str, holds: bool, cause: Option<(&str, String)>) -> Condition {
    let (reason, message) = cause.unwrap_or_default();
    Condition {
        type_: kind.to_owned(),
        status: if holds { "True" } else { "False" }.to_owned(),
        last_transition_time: String::new(),
        reason: reason.to_owned(),
        message: shorten(&message, MESSAGE_BYTES),
    }
}

/// Keeps the time of each condition whose status is the stored one.
pub fn dated(
    mut conditions: Vec<Condition>,
    stored: &[Condition],
    now: SystemTime,
) -> Vec<Condition> {
    for new in &mut conditions {
        let unchanged = stored.iter().find(|old| {
            (&old.type_, &old.status) == (&new.type_, &new.status)
                && old.last_transition_time.parse::<Timestamp>().is_ok()
        });
        new.last_transition_time = match unchanged {
            Some(old) => old.last_transition_time.clone(),
            None => format!("{:.0}", Timestamp::try_from(now).unwrap_or_default()),
        };
    }
    conditions
}
