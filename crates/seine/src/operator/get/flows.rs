//! `seine get ovsflows`.

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::Result;
use seine_api::query::{FlowLine, FlowsOf, Name, PolicyRef, Request};
use seine_model::policy::PolicyKind;

use super::policies::Type;
use crate::operator::output::clean;
use crate::operator::session::Session;
use crate::operator::{Ending, Misuse};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("of").args(["pod", "service", "networkpolicy"]))]
pub struct Args {
    /// Only those of this Pod
    #[arg(short, long, value_name = "NAME")]
    pod: Option<String>,
    /// Only those of this Service
    #[arg(short = 'S', long, value_name = "NAME")]
    service: Option<String>,
    /// Only those of this policy
    #[arg(short = 'N', long, value_name = "NAME", requires = "type_")]
    networkpolicy: Option<String>,
    /// The kind of that policy
    #[arg(long = "type", value_name = "TYPE", ignore_case = true)]
    type_: Option<Type>,
    /// Only the flows of these tables, by number
    #[arg(short = 'T', long, value_name = "NUMBERS", value_delimiter = ',')]
    table: Vec<u8>,
    /// Only these groups, by number, or `all`
    #[arg(
        short = 'G',
        long,
        value_name = "NUMBERS",
        value_delimiter = ',',
        conflicts_with = "table"
    )]
    groups: Vec<String>,
}

impl Args {
    fn of(&self, home: &str) -> Result<Option<FlowsOf>, String> {
        let name = |text| Name::within(home, text);
        Ok(
            match (
                &self.pod,
                &self.service,
                self.networkpolicy.as_ref().zip(self.type_),
            ) {
                (Some(pod), ..) => Some(FlowsOf::Pod(name(pod)?)),
                (_, Some(service), _) => Some(FlowsOf::Service(name(service)?)),
                (.., Some((policy, type_))) => {
                    let (Name { namespace, name }, kind) = (name(policy)?, type_.kind());
                    let namespace = (kind != PolicyKind::Cluster).then_some(namespace);
                    Some(FlowsOf::Policy(PolicyRef {
                        kind,
                        namespace,
                        name,
                    }))
                }
                _ => None,
            },
        )
    }

    fn keeps(&self, line: &FlowLine) -> bool {
        match line {
            FlowLine::Flow(flow) => {
                let is_in = |table: &u8| flow.contains(&format!(" table={table},"));
                self.groups.is_empty() && (self.table.is_empty() || self.table.iter().any(is_in))
            }
            FlowLine::Group(group) => {
                let is_it =
                    |id: &String| id == "all" || group.starts_with(&format!("group_id={id},"));
                self.table.is_empty() && (self.groups.is_empty() || self.groups.iter().any(is_it))
            }
        }
    }
}

pub async fn run(session: &Session, args: Args) -> Result<Ending> {
    let of = args.of(session.globals.home()).map_err(Misuse)?;
    let is_named = of.is_some();
    let (mut lines, ending) = session
        .of_agents::<FlowLine>(&Request::Flows { of })
        .await?;
    lines.retain(|it| args.keeps(&it.item));
    if lines.is_empty() {
        eprintln!("Nothing was found.");
    }
    session.globals.output.show(&lines, |lines| {
        let several = BTreeSet::from_iter(lines.iter().map(|it| &it.node)).len() > 1;
        let mut text = String::new();
        for line in lines {
            let (FlowLine::Flow(own) | FlowLine::Group(own)) = &line.item;
            let _ = match several {
                true => writeln!(text, "{}: {}", line.node, clean(own)),
                false => writeln!(text, "{}", clean(own)),
            };
        }
        text
    })?;
    Ok(ending.max(Ending::bad_if(is_named && lines.is_empty())))
}
