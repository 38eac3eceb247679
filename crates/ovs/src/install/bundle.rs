//! One atomic change of flows and groups, as `ovs-ofctl bundle` reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::openflow::{Cookie, GroupId, Table};

/// Its steps are in the order of the fields. A flow needs its groups, and is deleted with them. One
/// that is added in another's place keeps that one's counters, and the deletion then finds nothing.
#[derive(Debug, Default)]
pub struct Bundle<'a> {
    pub(super) groups: Vec<&'a str>,
    pub(super) flows: BTreeMap<Cookie, &'a str>,
    pub(super) deleted_flows: BTreeSet<Cookie>,
    pub(super) strays: Strays,
}

/// What belongs to no owner.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Strays {
    pub(super) flows: BTreeSet<(Table, Cookie)>,
    pub(super) groups: BTreeSet<GroupId>,
}

impl Bundle<'_> {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
            && self.flows.is_empty()
            && self.deleted_flows.is_empty()
            && self.strays == Strays::default()
    }
}

impl fmt::Display for Bundle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for group in &self.groups {
            writeln!(f, "group add_or_mod {group}")?;
        }
        for (cookie, flow) in &self.flows {
            writeln!(f, "flow add cookie={cookie},{flow}")?;
        }
        for cookie in &self.deleted_flows {
            writeln!(f, "flow delete cookie={cookie}/-1")?;
        }
        for (table, cookie) in &self.strays.flows {
            writeln!(f, "flow delete table={},cookie={cookie}/-1", table.0)?;
        }
        for group in &self.strays.groups {
            writeln!(f, "group delete group_id={}", group.0)?;
        }
        Ok(())
    }
}
