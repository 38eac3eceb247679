//! The flows and groups of chosen rows, as `ovs-ofctl` prints them, for an operator to read.

use std::collections::HashSet;

use seine_datapath::{FlowReader, Flows};
use seine_model::{DesiredState, RowKey};

use crate::Ovs;
use crate::openflow::Table;
use crate::pipeline::table;
use crate::render::policy::{holds_rules, owners_of};

#[derive(Default)]
struct Choice {
    cookies: HashSet<String>,
    groups: HashSet<String>,
    /// Whether the flows of a rule's peers and Pods come with the rule's own.
    whole_rules: bool,
}

impl Ovs {
    pub(crate) fn flow_reader(&self, state: &DesiredState, rows: Option<&[RowKey]>) -> FlowReader {
        let choice = rows.map(|rows| {
            let mut choice = Choice {
                whole_rules: rows.iter().any(|row| matches!(row, RowKey::Policy(_))),
                ..Choice::default()
            };
            for owner in rows.iter().flat_map(|row| owners_of(*row, &state.policy)) {
                let (cookies, groups) = self.installed.held_by(owner);
                (choice.cookies).extend(cookies.iter().map(ToString::to_string));
                (choice.groups).extend(groups.iter().map(|(id, _)| id.0.to_string()));
            }
            choice
        });
        let run_dir = self.options.run_dir.clone();
        let socket = run_dir.management_socket(&self.options.bridge);
        Box::new(move || {
            let dump = |what| run_dir.ofctl(&socket, what, None, "");
            let (flows, groups) = (dump("dump-flows")?, dump("dump-groups")?);
            Ok(choose(&flows, &groups, choice.as_ref()))
        })
    }
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    let mut words = line.split([' ', ',']);
    words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn table_of(flow: &str) -> Option<Table> {
    field(flow, "table")?.parse().ok().map(Table)
}

fn choose(flows: &str, groups: &str, choice: Option<&Choice>) -> Flows {
    let flows = flows.lines().map(str::trim);
    let flows = flows.filter(|flow| table_of(flow).is_some_and(|it| it != table::LEDGER));
    let is_chosen = |flow: &str| {
        choice.is_none_or(|it| field(flow, "cookie").is_some_and(|own| it.cookies.contains(own)))
    };
    let rule_of = |flow| {
        let table = table_of(flow).filter(|it| holds_rules(*it))?;
        Some((table.0, field(flow, "priority")?))
    };
    let mut rules = HashSet::new();
    if choice.is_some_and(|it| it.whole_rules) {
        rules.extend(flows.clone().filter(|it| is_chosen(it)).filter_map(rule_of));
    }
    let flows =
        flows.filter(|it| is_chosen(it) || rule_of(it).is_some_and(|it| rules.contains(&it)));
    let groups = groups.lines().map(str::trim).filter(|group| {
        field(group, "group_id").is_some_and(|id| choice.is_none_or(|it| it.groups.contains(id)))
    });
    Flows {
        flows: flows.map(str::to_owned).collect(),
        groups: groups.map(str::to_owned).collect(),
    }
}
