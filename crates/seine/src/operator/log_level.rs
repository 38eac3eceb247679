//! `seine log-level`.

use anyhow::{Result, ensure};
use seine_api::query::{LogLevel, Request};
use serde::Serialize;

use super::Ending;
use super::fleet::Role;
use super::output::Table;
use super::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// One of error, warn, info, debug and trace, or a number as in antctl. It lasts until the program restarts
    level: Option<LogLevel>,
    /// Only the agents, or only the controllers
    #[arg(long, value_name = "KIND")]
    component: Option<Role>,
}

#[derive(Serialize)]
struct Level<'a> {
    component: Role,
    node: &'a str,
    level: LogLevel,
}

pub async fn run(session: &Session, args: Args) -> Result<Ending> {
    let mut programs = session.everyone().await?;
    programs.retain(|it| args.component.is_none_or(|role| role == it.role));
    ensure!(
        !programs.is_empty(),
        "no such program is there; `seine status` lists them"
    );
    let request = Request::LogLevel { set: args.level };
    let (levels, ending) = session.gather(&programs, &request).await?;
    let levels = Vec::from_iter(levels.into_iter().map(|(program, level)| Level {
        component: program.role,
        node: &program.node,
        level,
    }));
    session.globals.output.list(&levels, |levels| {
        Table::of(&["COMPONENT", "NODE", "LEVEL"], levels, |table, it| {
            table.row(&[&it.component.name(), &it.node, &it.level]);
        })
    })?;
    Ok(ending)
}
