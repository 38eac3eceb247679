//! Policy. Each rule, member and subject is a piece of its own, so a change writes only what it touches.

mod flows;
mod index;
mod ladder;
mod numbers;
mod pieces;
mod room;

use std::collections::{BTreeMap, BTreeSet};
use std::{cmp, mem};

use seine_model::policy::{Direction, PolicyRows, RuleId, Subject};
use seine_model::{Failure, PodLink, RowKey, WriteError};

use self::flows::Placed;
pub use self::flows::{LOAD_PORT, counters, fixed, holds_rules};
use self::index::{Index, Known, users};
pub use self::numbers::{Number, Numbers};
pub use self::pieces::owners_of;
use self::pieces::{Instance, Piece};
use self::room::Refusal;
use crate::pipeline::subject_number;
use crate::render::{Owner, Part, Rendered, Renderer, Site};

pub struct Policy {
    most_flows: usize,
    flows_taken: usize,
    numbers: Numbers,
    index: Index,
    written: BTreeMap<Instance, Written>,
    /// Whether each of their ids is logged.
    counted: BTreeMap<RuleId, bool>,
    refused: BTreeMap<(PodLink, Direction), Refusal>,
    /// The priorities that an earlier agent gave.
    adopted: BTreeMap<Instance, u16>,
    has_seen_all: bool,
}

struct Written {
    rule: Known,
    priority: u16,
}

impl Policy {
    pub fn new(most_flows: usize, numbers: Numbers) -> Self {
        Self {
            most_flows,
            flows_taken: 0,
            numbers,
            index: Index::default(),
            written: BTreeMap::new(),
            counted: BTreeMap::new(),
            refused: BTreeMap::new(),
            adopted: BTreeMap::new(),
            has_seen_all: false,
        }
    }

    pub fn flows_taken(&self) -> usize {
        self.flows_taken
    }

    /// A rule cannot stand among an earlier agent's, whose priorities it might share.
    pub fn needs_all(&self, policy: &PolicyRows, rows: &[RowKey]) -> bool {
        let only_subjects = rows.iter().all(|row| matches!(row, RowKey::Subject(_)));
        !(self.has_seen_all || only_subjects && policy.policies.is_empty())
    }

    /// Takes the rows in, and returns their own pieces.
    fn note(&mut self, policy: &PolicyRows, rows: &[RowKey]) -> BTreeSet<Piece> {
        let mut touched = BTreeSet::new();
        for row in rows {
            match *row {
                RowKey::Member(member) => {
                    self.index.set_member(member, policy.members.get(&member));
                    touched.insert(Piece::Member(member));
                }
                RowKey::Policy(id) => self.index.set_policy(id, policy.policies.get(&id)),
                RowKey::Subject(link) => _ = touched.insert(Piece::Subject(link)),
                _ => {}
            }
        }
        touched
    }

    /// Chooses and places the rules, and adds the pieces that this changes.
    fn arrange(&mut self, policy: &PolicyRows, touched: &mut BTreeSet<Piece>) {
        let choice = room::choose(&self.index, &policy.subjects, self.most_flows);
        self.flows_taken = choice.flows;
        let before = mem::replace(&mut self.refused, choice.refused);
        let refused = before.keys().chain(self.refused.keys());
        touched.extend(refused.map(|(link, _)| Piece::Subject(*link)));

        let placed = self.place(&choice.rules);
        let before = mem::replace(&mut self.written, placed);
        for (one, other) in [(&before, &self.written), (&self.written, &before)] {
            for (instance, it) in one {
                let same = |that: &Written| {
                    let is_shared = std::ptr::eq(&*that.rule, &*it.rule);
                    that.priority == it.priority && (is_shared || *that.rule == *it.rule)
                };
                if other.get(instance).is_some_and(same) {
                    continue;
                }
                touched.extend([Piece::Core(*instance), Piece::Counter(it.rule.id)]);
                touched.extend(self.index.members(&it.rule).map(Piece::Member));
                let subjects = policy.subjects.iter().filter(|(_, subject)| {
                    matches!(subject, Subject::Selected(of) if of.is_subject_to(&it.rule))
                });
                touched.extend(subjects.map(|(link, _)| Piece::Subject(*link)));
            }
        }

        self.counted.clear();
        for Written { rule, .. } in self.written.values() {
            *self.counted.entry(rule.id).or_default() |= rule.log.is_some();
        }
    }

    fn place(&self, chosen: &BTreeSet<Instance>) -> BTreeMap<Instance, Written> {
        let mut placed = Vec::new();
        for direction in Direction::ALL {
            let rules = self.index.rules.iter();
            let mut rules = Vec::from_iter(
                rules.filter(|(it, rule)| rule.direction == direction && chosen.contains(it)),
            );
            rules.sort_by_key(|(instance, rule)| cmp::Reverse((rule.order(), **instance)));
            let had = rules.iter().map(|(instance, _)| {
                let written = self.written.get(instance).map(|it| it.priority);
                written.or(self.adopted.get(instance).copied())
            });
            let priorities = ladder::place(&Vec::from_iter(had));
            for ((instance, rule), priority) in rules.into_iter().zip(priorities) {
                let rule = rule.clone();
                placed.push((*instance, Written { rule, priority }));
            }
        }
        placed.into_iter().collect()
    }

    fn placed(&self, instance: Instance) -> Option<Placed<'_>> {
        let Written { rule, priority } = self.written.get(&instance)?;
        Some(Placed {
            rule,
            priority: *priority,
            number: self.numbers.take(rule.id),
        })
    }

    fn part(&self, policy: &PolicyRows, piece: Piece) -> Option<Part> {
        let with_memo = |flows, memo: &[u8]| Part {
            flows,
            groups: Vec::new(),
            memo: memo.into(),
        };
        let part = match piece {
            Piece::Core(instance) => {
                let rule = self.placed(instance)?;
                with_memo(rule.core(), &rule.priority.to_be_bytes())
            }
            Piece::Counter(id) => {
                let (is_logged, number) = (*self.counted.get(&id)?, self.numbers.take(id));
                let mut all = Vec::from(counters(number));
                all.extend(is_logged.then(|| flows::logger(number)));
                with_memo(all, &number.0.to_be_bytes())
            }
            Piece::Member(member) => {
                let rules = users(&self.index.peer_of, policy.members.get(&member)?).into_iter();
                Part::from_iter(rules.filter_map(|it| self.placed(it)?.of_member(member)))
            }
            Piece::Subject(link) => {
                let Subject::Selected(selection) = policy.subjects.get(&link)? else {
                    return None;
                };
                let subject = subject_number(link);
                let fits = |direction: &Direction| !self.refused.contains_key(&(link, *direction));
                let rules = users(&self.index.applied, &selection.groups).into_iter();
                let rules = rules.filter_map(|it| self.placed(it));
                (rules.filter(|it| fits(&it.rule.direction)))
                    .flat_map(|it| it.of_subject(subject, selection))
                    .chain(
                        (Direction::ALL.into_iter().filter(fits))
                            .map(|it| flows::admit(subject, it)),
                    )
                    .collect()
            }
        };
        Some(part).filter(|part| *part != Part::default())
    }

    fn parts(&self, policy: &PolicyRows, touched: BTreeSet<Piece>) -> Vec<(Owner, Option<Part>)> {
        let part = |piece: Piece| (piece.owner(), self.part(policy, piece));
        touched.into_iter().map(part).collect()
    }

    fn finish(&mut self, policy: &PolicyRows, touched: BTreeSet<Piece>) -> Rendered {
        let parts = self.parts(policy, touched);
        // Only now, so that no rule of this change takes the number, and the counts, of another.
        if self.has_seen_all {
            self.numbers.retain(|id| self.counted.contains_key(&id));
        }
        let failures = self.refused.iter().map(|((link, _), refusal)| Failure {
            row: RowKey::Subject(*link),
            error: WriteError::from(*refusal),
        });
        let mut failures = Vec::from_iter(failures);
        failures.dedup_by_key(|failure| failure.row);
        Rendered { parts, failures }
    }
}

impl Renderer for Policy {
    fn adopt(&mut self, owner: Owner, memo: &[u8]) {
        match (Piece::of(owner), memo) {
            (Some(Piece::Core(instance)), &[a, b]) => {
                self.adopted.insert(instance, u16::from_be_bytes([a, b]));
            }
            (Some(Piece::Counter(id)), &[a, b, c, d]) => {
                let number = Number(u32::from_be_bytes([a, b, c, d]));
                self.numbers.adopt(id, number);
            }
            _ => {}
        }
    }

    fn render(&mut self, site: Site<'_>, rows: &[RowKey]) -> Rendered {
        let policy = &site.state.policy;
        let mut touched = self.note(policy, rows);
        // The usual change is of members or subjects alone, and moves no rule.
        if !rows.iter().any(|row| matches!(row, RowKey::Policy(_)))
            && self.refused.is_empty()
            && self.written.len() == self.index.rules.len()
            && let Some(flows) = room::cost_of_all(&self.index, &policy.subjects, self.most_flows)
        {
            self.flows_taken = flows;
            let (parts, failures) = (self.parts(policy, touched), Vec::new());
            return Rendered { parts, failures };
        }
        self.arrange(policy, &mut touched);
        self.finish(policy, touched)
    }

    fn render_all(&mut self, site: Site<'_>) -> Rendered {
        let policy = &site.state.policy;
        let rows = (policy.members.keys().copied().map(RowKey::Member))
            .chain(policy.policies.keys().copied().map(RowKey::Policy))
            .chain(policy.subjects.keys().copied().map(RowKey::Subject));
        self.index = Index::default();
        let mut touched = self.note(policy, &Vec::from_iter(rows));
        self.arrange(policy, &mut touched);
        touched.extend(self.written.keys().copied().map(Piece::Core));
        touched.extend(self.counted.keys().copied().map(Piece::Counter));
        self.adopted.clear();
        self.has_seen_all = true;
        self.finish(policy, touched)
    }
}
