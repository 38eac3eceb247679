//! A part in the form in which it is compared and sent.

use std::collections::{BTreeMap, BTreeSet};

use super::ledger::{self, Entry};
use crate::openflow::{Action, Cookie, Flow, Table, digest};
use crate::render::{Owner, Part};

/// What an owner is to have from now on. With no flows, it is to be forgotten.
#[derive(Clone, Debug)]
pub struct Change {
    pub owner: Owner,
    /// With the cookies of its pages in the ledger.
    pub(super) entry: Entry,
    pub(super) flows: BTreeMap<Cookie, String>,
    /// In the order of the entry's.
    pub(super) groups: Vec<String>,
}

impl Change {
    pub fn new(owner: Owner, part: Option<&Part>) -> Self {
        let mut change = Self {
            owner,
            entry: Entry::default(),
            flows: BTreeMap::new(),
            groups: Vec::new(),
        };
        let Some(part) = part else { return change };
        let mut learns = BTreeSet::new();
        for group in &part.groups {
            let text = group.to_string();
            change.entry.groups.push((group.id, digest(&text)));
            change.groups.push(text);
            for bucket in &group.buckets {
                find_learns(&bucket.actions, &mut learns);
            }
        }
        for flow in &part.flows {
            find_learns(&flow.actions, &mut learns);
        }
        change.entry.learns = learns.into_iter().collect();
        change.add(&part.flows);
        change.add(&ledger::pages(owner, &change.entry, &part.memo));
        change
    }

    pub fn is_removal(&self) -> bool {
        self.flows.is_empty()
    }

    fn add(&mut self, flows: &[Flow]) {
        for text in flows.iter().map(Flow::to_string) {
            let cookie = Cookie::of(self.owner.kind(), &text);
            self.flows.insert(cookie, text);
        }
        self.entry.cookies = self.flows.keys().copied().collect();
    }
}

fn find_learns(actions: &[Action], tables: &mut BTreeSet<Table>) {
    for action in actions {
        match action {
            Action::Learn(learn) => _ = tables.insert(learn.table),
            Action::Clone(inner) => find_learns(inner, tables),
            _ => {}
        }
    }
}
