//! Renders transactions on Seine's table for `nft -f`. No I/O.
//!
//! All that is interpolated is numbers, addresses and validated names, so no input becomes syntax.

use std::fmt::Display;

use seine_model::Family;

use super::chains::Chain;
use super::egress_sets::{self, Set};
use super::egress_stuck;
use super::nat_sets::{self, Group, Role};
use super::peer_sets::{Change, Elements};
use super::words::{COUNTERS, EGRESS_REVISION, REVISION, Words, words};

const TABLE: &str = "inet seine";

/// One transaction.
#[derive(Debug, Default)]
pub struct Script(String);

impl Script {
    pub fn text(&self) -> &str {
        &self.0
    }

    fn line(&mut self, verb: &str, rest: impl Display) {
        self.0 += format!("{verb} {TABLE} {rest}").trim_end();
        self.0.push('\n');
    }

    /// Works whether or not there is a table.
    pub fn delete_table(&mut self) {
        self.line("add table", "");
        self.line("delete table", "");
    }

    /// Makes what is missing and replaces every rule. Elements and counts stay.
    pub fn fill_table(&mut self, chains: &[Chain]) {
        self.line("add table", "");
        self.line("flush table", "");
        for counter in COUNTERS {
            self.line("add counter", counter);
        }
        let digests = Group::ALL.map(Group::digest_set);
        for set in [REVISION, EGRESS_REVISION].into_iter().chain(digests) {
            self.line("add set", format_args!("{set} {{ type mark; }}"));
        }
        for set in Set::ALL {
            let verb = format!("add {}", set.keyword());
            self.line(
                &verb,
                format_args!("{} {{ {}; }}", set.name(), set.datatype()),
            );
        }
        for Words {
            datatype,
            peer_cidrs,
            peer_nodes,
            egress_stuck,
            ..
        } in Family::ALL.map(words)
        {
            self.line(
                "add set",
                format_args!("{peer_cidrs} {{ type {datatype}; flags interval; }}"),
            );
            self.line(
                "add set",
                format_args!("{peer_nodes} {{ type {datatype}; }}"),
            );
            self.line(
                "add set",
                format_args!(
                    "{egress_stuck} {{ {} }}",
                    egress_stuck::definition(datatype)
                ),
            );
        }
        for set in nat_sets::Set::all() {
            let verb = format!("add {}", set.keyword());
            self.line(&verb, format_args!("{set} {{ {}; }}", set.definition()));
        }
        for Chain { name, hook, .. } in chains {
            let hook = hook.map(|hook| format!("{{ type {hook}; policy accept; }}"));
            self.line(
                "add chain",
                format_args!("{name} {}", hook.unwrap_or_default()),
            );
        }
        for Chain { name, rules, .. } in chains {
            for rule in rules {
                self.line("add rule", format_args!("{name} {rule}"));
            }
        }
    }

    /// By handle, since the name may be anybody's text.
    pub fn delete_chain(&mut self, handle: u64) {
        self.line("delete chain", format_args!("handle {handle}"));
    }

    pub fn flush_peers(&mut self) {
        for words in Family::ALL.map(words) {
            self.line("flush set", words.peer_cidrs);
            self.line("flush set", words.peer_nodes);
        }
    }

    pub fn change_peers(&mut self, change: &Change, revision: u32) {
        self.elements("delete element", &change.deleted);
        self.elements("add element", &change.added);
        self.revise(REVISION, revision);
    }

    pub fn flush_egress(&mut self) {
        for set in Set::ALL {
            self.line(&format!("flush {}", set.keyword()), set.name());
        }
    }

    pub fn change_egress(&mut self, change: &egress_sets::Change, revision: u32) {
        for (verb, elements) in [
            ("delete element", &change.deleted),
            ("add element", &change.added),
        ] {
            for set in Set::ALL {
                self.list(verb, set.name(), elements.iter().filter(|e| e.set() == set));
            }
        }
        self.revise(EGRESS_REVISION, revision);
    }

    pub fn flush_nat(&mut self, roles: &[Role]) {
        for set in nat_sets::Set::of(roles) {
            self.line(&format!("flush {}", set.keyword()), set);
        }
    }

    pub fn change_nat(&mut self, change: &nat_sets::Change) {
        self.nat_elements("delete element", &change.deleted);
        self.add_nat(&change.added);
    }

    pub fn add_nat(&mut self, elements: &nat_sets::Elements) {
        self.nat_elements("add element", elements);
    }

    pub fn set_digest(&mut self, group: Group, digest: u32) {
        self.revise(group.digest_set(), digest);
    }

    fn nat_elements(&mut self, verb: &str, elements: &nat_sets::Elements) {
        for set in nat_sets::Set::all() {
            let elements = elements.iter().filter(|element| element.set() == set);
            self.list(verb, &set.to_string(), elements);
        }
    }

    fn revise(&mut self, set: &str, revision: u32) {
        self.line("flush set", set);
        self.line("add element", format_args!("{set} {{ {revision} }}"));
    }

    fn elements(&mut self, verb: &str, elements: &Elements) {
        for family in Family::ALL {
            let cidrs = elements.cidrs.iter().filter(|c| c.family() == family);
            self.list(verb, words(family).peer_cidrs, cidrs);
            let nodes = elements.nodes.iter().filter(|n| Family::of(**n) == family);
            self.list(verb, words(family).peer_nodes, nodes);
        }
    }

    fn list(&mut self, verb: &str, set: &str, values: impl Iterator<Item = impl Display>) {
        let values: Vec<_> = values.map(|value| value.to_string()).collect();
        if !values.is_empty() {
            self.line(verb, format_args!("{set} {{ {} }}", values.join(", ")));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_the_peers_names_only_its_own_elements_and_deletes_first() {
        let mut change = Change::default();
        change.added.cidrs.insert("10.244.2.0/23".parse().unwrap());
        change.added.nodes.insert("fd5e::12".parse().unwrap());
        change
            .deleted
            .cidrs
            .insert("10.244.2.0/24".parse().unwrap());
        let mut script = Script::default();
        script.change_peers(&change, 7);
        assert_eq!(
            script.text(),
            "delete element inet seine peer_cidrs_v4 { 10.244.2.0/24 }\n\
             add element inet seine peer_cidrs_v4 { 10.244.2.0/23 }\n\
             add element inet seine peer_nodes_v6 { fd5e::12 }\n\
             flush set inet seine revision\n\
             add element inet seine revision { 7 }\n"
        );
    }
}
