//! Facts about a Pod or a Namespace, by which selectors find objects and objects find selectors.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::definition::{PodSet, Scope};
use crate::{Labels, Name, Operator, Pod, Selector};

/// A hash of one fact. Whatever it finds is then matched in full, so a collision only costs time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Term(u64);

/// Whatever a selector selects has at least one of these terms.
pub type Clause = Box<[Term]>;

#[derive(Clone, Copy, Hash)]
enum Owner {
    Pod,
    Namespace,
}

#[derive(Hash)]
enum Fact<'a> {
    Namespace(&'a str),
    Account(&'a str),
    Key(Owner, &'a str),
    Label(Owner, &'a str, &'a str),
}

impl Term {
    /// Holds for every Pod.
    pub const ANY: Self = Self(0);

    fn of(fact: Fact<'_>) -> Self {
        Self(FixedState::default().hash_one(fact))
    }
}

pub fn of_pod(pod: &Pod) -> impl Iterator<Item = Term> {
    of_labels(Owner::Pod, &pod.labels).chain([Term::of(Fact::Account(&pod.service_account))])
}

pub fn of_namespace(name: &Name, labels: &Labels) -> impl Iterator<Item = Term> {
    of_labels(Owner::Namespace, labels).chain([Term::of(Fact::Namespace(name))])
}

fn of_labels(owner: Owner, labels: &Labels) -> impl Iterator<Item = Term> {
    labels.iter().flat_map(move |(key, value)| {
        [Fact::Key(owner, key), Fact::Label(owner, key, value)].map(Term::of)
    })
}

pub fn pod_clauses(pods: &PodSet) -> impl Iterator<Item = Clause> {
    let account = pods.account.iter();
    let account = account.map(|name| [Term::of(Fact::Account(name))].into());
    clauses(Owner::Pod, &pods.labels).chain(account)
}

pub fn namespace_clauses(scope: &Scope) -> impl Iterator<Item = Clause> {
    let name = scope.name.iter();
    let name = name.map(|name| [Term::of(Fact::Namespace(name))].into());
    name.chain(clauses(Owner::Namespace, &scope.labels))
}

fn clauses(owner: Owner, selector: &Selector) -> impl Iterator<Item = Clause> {
    let requirements = selector.requirements().iter();
    requirements.filter_map(move |requirement| {
        let key = &*requirement.key;
        match &requirement.operator {
            Operator::In(values) => {
                let facts = values.iter().map(|value| Fact::Label(owner, key, value));
                Some(facts.map(Term::of).collect())
            }
            Operator::Exists => Some([Term::of(Fact::Key(owner, key))].into()),
            Operator::NotIn(_) | Operator::DoesNotExist => None,
        }
    })
}
