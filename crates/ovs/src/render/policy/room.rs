//! Decides whose rules go in when not all fit.
//!
//! The cheapest subjects come first, so a policy that grows isolates its own Pods and no others. The
//! choice follows from the rows alone, so a new agent makes the same.

use std::collections::{BTreeMap, BTreeSet};

use seine_model::PodLink;
use seine_model::policy::{Direction, Selection, Subject};

use super::index::{Index, users};
use super::ladder::MOST_RULES;
use super::pieces::Instance;

type Subjects = BTreeMap<PodLink, Subject>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "its {} rules do not fit, so it is isolated in that direction: they take {flows} flows, \
         and ovs.maxPolicyFlows is {limit} for the whole Node",
        direction.name()
    )]
    Flows {
        direction: Direction,
        flows: usize,
        limit: usize,
    },
    #[error(
        "its {} rules do not fit, so it is isolated in that direction: a Node has priorities for \
         {MOST_RULES} rules",
        .0.name()
    )]
    Priorities(Direction),
}

#[derive(Default)]
pub struct Choice {
    pub rules: BTreeSet<Instance>,
    /// What they cost.
    pub flows: usize,
    pub refused: BTreeMap<(PodLink, Direction), Refusal>,
}

struct Applicant {
    cost: usize,
    link: PodLink,
    direction: Direction,
    rules: Vec<Instance>,
}

fn selections(subjects: &Subjects) -> impl Iterator<Item = (PodLink, &Selection)> {
    subjects.iter().filter_map(|(link, subject)| match subject {
        Subject::Selected(selection) => Some((*link, selection)),
        Subject::Isolated => None,
    })
}

/// What all rules cost together, if they fit.
pub fn cost_of_all(index: &Index, subjects: &Subjects, limit: usize) -> Option<usize> {
    let groups = selections(subjects).flat_map(|(_, selection)| selection.groups.iter());
    let of_subjects = groups.filter_map(|group| Some(index.applied.get(group)?.len()));
    let flows = index.total_cost + of_subjects.sum::<usize>();
    (flows <= limit && index.rules.len() <= MOST_RULES).then_some(flows)
}

pub fn choose(index: &Index, subjects: &Subjects, limit: usize) -> Choice {
    if let Some(flows) = cost_of_all(index, subjects, limit) {
        return Choice {
            rules: index.rules.keys().copied().collect(),
            flows,
            refused: BTreeMap::new(),
        };
    }

    let rule = |instance: &Instance| index.rules.get(instance);
    let cost = |instance: &Instance| rule(instance).map_or(0, |it| index.cost(it));
    let mut applicants = Vec::new();
    for (link, selection) in selections(subjects) {
        let all = users(&index.applied, &selection.groups);
        applicants.extend(Direction::ALL.map(|direction| {
            let here = |it: &Instance| rule(it).is_some_and(|it| it.direction == direction);
            let rules = Vec::from_iter(all.iter().copied().filter(here));
            Applicant {
                cost: rules.len() + rules.iter().map(cost).sum::<usize>(),
                link,
                direction,
                rules,
            }
        }));
    }
    applicants.sort_by_key(|it| (it.cost, it.link, it.direction));

    let mut choice = Choice::default();
    for applicant in applicants {
        let (link, direction) = (applicant.link, applicant.direction);
        let new = || (applicant.rules.iter()).filter(|it| !choice.rules.contains(it));
        let more = applicant.rules.len() + new().map(cost).sum::<usize>();
        let refusal = if choice.flows + more > limit {
            Refusal::Flows {
                direction,
                flows: applicant.cost,
                limit,
            }
        } else if choice.rules.len() + new().count() > MOST_RULES {
            Refusal::Priorities(direction)
        } else {
            choice.flows += more;
            choice.rules.extend(applicant.rules);
            continue;
        };
        choice.refused.insert((link, direction), refusal);
    }
    choice
}
