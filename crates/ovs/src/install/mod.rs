//! What the switch is believed to hold, and the bundle that takes it to what is wanted. No I/O.
//!
//! Only cookies and digests are kept, never flows. After a restart, and to repair drift, the belief
//! is made afresh from the switch's own [`ledger`].

mod bundle;
mod change;
mod ledger;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use seine_model::Kind;

pub use self::bundle::{Bundle, Strays};
pub use self::change::Change;
use self::ledger::{Entry, Found};
use crate::openflow::{Cookie, GroupId, Table};
use crate::pipeline::table;
use crate::render::Owner;

/// A flow as the switch lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub table: Table,
    pub priority: u16,
    pub cookie: Cookie,
    pub expires: bool,
    pub packets: u64,
    pub bytes: u64,
    /// Empty unless its first action is one.
    pub note: Vec<u8>,
}

/// What a reading of the switch found beside the entries.
#[derive(Debug, Default)]
pub struct Survey {
    pub memos: Vec<(Owner, Vec<u8>)>,
    unowned: Strays,
}

impl Survey {
    /// Those that the resync of `kind` removes. Flows that no agent made go with the Node's, and
    /// groups with the Services'.
    pub fn strays(&self, kind: Kind, wanted: &[Change]) -> Strays {
        let mut strays = self.unowned.clone();
        let is_ours = |cookie: Cookie| cookie.kind().unwrap_or(Kind::Node) == kind;
        strays.flows.retain(|(_, cookie)| is_ours(*cookie));
        strays.groups.retain(|_| kind == Kind::Service);
        if strays != Strays::default() {
            let entries = || wanted.iter().map(|change| &change.entry);
            let cookies: HashSet<_> = entries().flat_map(|it| &it.cookies).collect();
            strays.flows.retain(|(_, cookie)| !cookies.contains(cookie));
            for (id, _) in entries().flat_map(|entry| &entry.groups) {
                strays.groups.remove(id);
            }
        }
        strays
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Installed {
    entries: BTreeMap<Owner, Entry>,
    flows: Holders<Cookie>,
    groups: Holders<GroupId>,
    learns: Holders<Table>,
}

impl Installed {
    /// Believes of `kinds` only what the switch lists. `flows` has all of theirs.
    pub fn survey(
        &mut self,
        kinds: &[Kind],
        flows: &[Listed],
        groups: &BTreeSet<GroupId>,
    ) -> Survey {
        for owner in Vec::from_iter(kinds.iter().flat_map(|kind| self.owners(*kind))) {
            self.set(owner, Entry::default());
        }
        let present: HashSet<_> = flows.iter().map(|flow| flow.cookie).collect();
        let pages = flows.iter().filter(|flow| flow.table == table::LEDGER);
        let mut survey = Survey::default();
        for found in ledger::read(pages.map(|flow| (flow.cookie, &flow.note[..]))) {
            let Found {
                owner,
                mut entry,
                memo,
            } = found;
            if !kinds.contains(&owner.kind()) {
                continue;
            }
            entry.cookies.retain(|cookie| present.contains(cookie));
            entry.groups.retain(|(id, _)| groups.contains(id));
            self.set(owner, entry);
            if !memo.is_empty() {
                survey.memos.push((owner, memo));
            }
        }
        for flow in flows {
            let is_learned = flow.expires && self.is_learned_into(flow.table);
            if !is_learned && self.flows.count(flow.cookie) == 0 {
                survey.unowned.flows.insert((flow.table, flow.cookie));
            }
        }
        let unowned = groups.iter().filter(|id| self.groups.count(**id) == 0);
        survey.unowned.groups.extend(unowned);
        survey
    }

    pub fn owners(&self, kind: Kind) -> impl Iterator<Item = Owner> {
        let owners = self.entries.keys().copied();
        owners.filter(move |owner| owner.kind() == kind)
    }

    pub fn held_by(&self, owner: Owner) -> (&[Cookie], &[(GroupId, u64)]) {
        let entry = self.entries.get(&owner);
        entry.map_or((&[], &[]), |it| (&it.cookies, &it.groups))
    }

    pub fn flow_count(&self) -> usize {
        self.flows.0.len()
    }

    pub fn is_learned_into(&self, table: Table) -> bool {
        self.learns.count(table) > 0
    }

    pub fn differs(&self, change: &Change) -> bool {
        let entry = self.entries.get(&change.owner);
        entry.map_or(!change.is_removal(), |entry| *entry != change.entry)
    }

    /// No owner may have two of the `changes`.
    pub fn plan<'a>(&self, changes: &'a [Change], strays: &Strays) -> Bundle<'a> {
        let mut bundle = Bundle {
            strays: strays.clone(),
            ..Bundle::default()
        };
        let nothing = Entry::default();
        let (mut flows, mut groups) = (HashMap::<_, i64>::new(), HashMap::<_, i64>::new());
        let mut sent_groups = HashSet::new();
        for change in changes {
            let (old, new) = (self.entries.get(&change.owner), &change.entry);
            let old = old.unwrap_or(&nothing);
            // Even a flow that another owner holds is sent: that owner may be of an old round, whose
            // flow has since been replaced.
            for (cookie, text) in &change.flows {
                if old.cookies.binary_search(cookie).is_err() {
                    bundle.flows.insert(*cookie, text);
                    *flows.entry(*cookie).or_default() += 1;
                }
            }
            for cookie in &old.cookies {
                if !change.flows.contains_key(cookie) {
                    *flows.entry(*cookie).or_default() -= 1;
                }
            }
            for (group, text) in new.groups.iter().zip(&change.groups) {
                *groups.entry(group.0).or_default() += 1;
                if !old.groups.contains(group) && sent_groups.insert(group.0) {
                    bundle.groups.push(text);
                }
            }
            for (id, _) in &old.groups {
                *groups.entry(*id).or_default() -= 1;
            }
        }
        bundle.deleted_flows.extend(self.flows.let_go(flows));
        bundle.strays.groups.extend(self.groups.let_go(groups));
        bundle
    }

    /// For changes whose bundle was committed.
    pub fn record(&mut self, changes: &[Change]) {
        for change in changes {
            self.set(change.owner, change.entry.clone());
        }
    }

    fn set(&mut self, owner: Owner, entry: Entry) {
        if let Some(old) = self.entries.remove(&owner) {
            self.hold(&old, -1);
        }
        if !entry.cookies.is_empty() {
            self.hold(&entry, 1);
            self.entries.insert(owner, entry);
        }
    }

    fn hold(&mut self, entry: &Entry, step: i32) {
        self.flows.add(entry.cookies.iter().copied(), step);
        self.groups.add(entry.groups.iter().map(|it| it.0), step);
        self.learns.add(entry.learns.iter().copied(), step);
    }
}

/// How many owners have each of something.
#[derive(Debug, PartialEq, Eq)]
struct Holders<T>(BTreeMap<T, u32>);

impl<T> Default for Holders<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Copy + Ord> Holders<T> {
    fn count(&self, held: T) -> u32 {
        self.0.get(&held).copied().unwrap_or(0)
    }

    fn add(&mut self, all: impl Iterator<Item = T>, step: i32) {
        for held in all {
            match self.count(held).saturating_add_signed(step) {
                0 => self.0.remove(&held),
                count => self.0.insert(held, count),
            };
        }
    }

    /// Those that would have none left after these steps.
    fn let_go(&self, steps: HashMap<T, i64>) -> impl Iterator<Item = T> {
        let steps = steps.into_iter();
        steps.filter_map(|(held, step)| (i64::from(self.count(held)) + step <= 0).then_some(held))
    }
}
